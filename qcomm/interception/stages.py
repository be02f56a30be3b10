"""The model of time: how long a row of a profile keeps each stage busy, plain and compressed.

The stages are the network, the links inside a node, the kernels and the host. On a GPU, NCCL
overlaps the first two, qcomm overlaps all four, and a node sums in the tensor's dtype.
On a CPU, a node sums in fp32, and every stage but the network takes the cores from the job.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from qcomm.formats import Format, get_format
from qcomm.integrations.trainers import DEEPSPEED, FSDP2
from qcomm.interception import rules
from qcomm.interception.ledger import COMPRESSED, COULD
from qcomm.interception.probes import EFFICIENCY
from qcomm.interception.summary import Node, Row
from qcomm.metrics.advice import HOOK_FORMAT

# Gloo's time over the link's time, for the collectives that it copies through new buffers.
_SLOW_ON_GLOO = {"all_gather": 1.4, "reduce_scatter": 1.4}
# The host's time for a compressed call, where it was not measured. On a CPU it is Python and the
# check that ranks agree. For a GPU it is what the DDP hook takes over stubs of CUDA.
_CPU_CALL_SECONDS, _GPU_CALL_SECONDS = 5e-4, 3e-4
# The cost of balancing a hook's gradients, and of finding the blocks of a flat buffer that need
# more bits, in round trips of the codec.
_BALANCING_TRIPS, _FLAT_BUFFER_TRIPS = 1, 3
# The change of a bf16 weight after an AdamW step at 3e-4, in bits and in round trips of the codec.
# The further bits of a wider dtype travel whole.
_CHANGE_BITS, _CHANGE_TRIPS = 3.5, 2

_HOOK_FORMAT = get_format(HOOK_FORMAT)
# The sums that end with the owners of shards. FSDP2's all-reduce is between replicas.
_SHARDS_SUMS = {("reduce_scatter", FSDP2), ("reduce_scatter", DEEPSPEED), ("all_reduce", DEEPSPEED)}


class Machine(NamedTuple):
    """The speeds that an estimate is for."""

    on_cpu: bool
    gbits: float  # out of each node, packet headers included
    intranode_gbits: float | None  # from each rank to the others on its node; None takes no time
    host_seconds: float | None  # for a compressed call; None takes a constant
    round_trip: Callable[[Format], float]  # the seconds to encode and decode one value

    def on_network(self, nbytes: float) -> float:
        return nbytes * 8 / 1e9 / (self.gbits * EFFICIENCY)

    def inside_node(self, nbytes: float) -> float:
        return nbytes * 8 / 1e9 / self.intranode_gbits if self.intranode_gbits else 0

    def on_host(self, calls: int) -> float:
        assumed = _CPU_CALL_SECONDS if self.on_cpu else _GPU_CALL_SECONDS
        return calls * (self.host_seconds or assumed)


class Stages(NamedTuple):
    """The seconds for which each stage is busy. `Estimate.limit` is the name of a field."""

    network: float = 0
    intranode: float = 0
    kernels: float = 0
    host: float = 0


class Cost(NamedTuple):
    """What the calls of one row take."""

    nbytes: float  # that leave the node
    stages: Stages
    in_series: bool = False  # whether the stages other than the network are the job's own work

    @property
    def busy_seconds(self) -> float:
        """The time that the job's computation can overlap."""
        return self.stages.network if self.in_series else max(self.stages)

    @property
    def added_seconds(self) -> float:
        """The time that nothing can hide."""
        return sum(self.stages) - self.stages.network if self.in_series else 0


def as_profiled(row: Row, machine: Machine) -> Cost:
    """A row that stays inside a node counts as computation, and so does gloo's loopback."""
    on_gloo = machine.on_cpu and row.status != COMPRESSED
    network = machine.on_network(row.link_bytes)
    network *= _SLOW_ON_GLOO.get(row.collective, 1) if on_gloo else 1
    is_stage = row.spans_nodes and not machine.on_cpu
    intranode = machine.inside_node(row.intranode_bytes) if is_stage else 0
    return Cost(row.bytes_between_nodes, Stages(network, intranode))


def compressed(node: Node, fmt: Format | None, machine: Machine) -> Iterator[tuple[Row, Cost]]:
    """Yield each row of which fewer bytes would leave the node, with what it would then take."""
    rows = [row for row in node.rows if row.status == COULD and row.link_bytes + row.link_values]

    # A profile that release 1a8ee1b pickled marks all gathers and sends as COULD too.
    for row in (row for row in rows if row.collective in rules.SUMS):
        if fmt is None or fmt.bits_per_value < _bits(row):
            chosen = fmt or (_HOOK_FORMAT if row.detail else rules.DEFAULT_FORMAT)
            yield row, _of_sum(row, chosen, machine)

    # A weight changes at most once for each sum of its gradient, however often it is gathered.
    sharded = [row for row in rows if row.detail in (FSDP2, DEEPSPEED)]
    gathers = [row for row in sharded if row.collective == "all_gather"]
    sums = [row for row in sharded if (row.collective, row.detail) in _SHARDS_SUMS]
    gathered, summed = (sum(row.link_values for row in some) for some in (gathers, sums))
    for row in gathers if gathered else ():
        yield row, _of_weights(row, min(summed / gathered, 1), machine)


def _of_sum(row: Row, fmt: Format, machine: Machine) -> Cost:
    """A node reduce-scatters first, so each of its ranks encodes only a share."""
    intranode_bits = max(_bits(row), 32) if machine.on_cpu else float(_bits(row))
    trips = 1 / row.ranks_on_node + (_BALANCING_TRIPS if row.detail else _FLAT_BUFFER_TRIPS)
    if row.collective == "all_reduce":  # the node gathers the encoded shares, and decodes them all
        intranode_bits, trips = intranode_bits + fmt.bits_per_value, trips + 0.5
    kernels = trips * row.values * machine.round_trip(fmt)
    return _cost(row, fmt.bits_per_value, intranode_bits, kernels, machine)


def _of_weights(row: Row, changed: float, machine: Machine) -> Cost:
    """Each rank applies a share of the changes, and the node gathers the weights whole."""
    bits = changed * (_CHANGE_BITS + max(_bits(row) - 16, 0))
    trips = changed * _CHANGE_TRIPS / row.ranks_on_node
    kernels = trips * row.values * machine.round_trip(_HOOK_FORMAT)
    return _cost(row, bits, _bits(row), kernels, machine)


def _cost(row: Row, bits: float, intranode_bits: float, kernels: float, machine: Machine) -> Cost:
    """A value takes `bits` between nodes, and `intranode_bits` on its way round its own node."""
    nbytes, others = row.link_values * bits / 8, 1 - 1 / row.ranks_on_node
    stages = Stages(
        network=machine.on_network(nbytes),
        intranode=machine.inside_node(others * row.values * intranode_bits / 8),
        kernels=kernels,
        host=machine.on_host(row.calls),
    )
    return Cost(nbytes, stages, in_series=machine.on_cpu)


def _bits(row: Row) -> int:
    return 8 * getattr(torch, row.dtype).itemsize
