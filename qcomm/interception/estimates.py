"""Estimate from a profile what compression would save, and say how to turn it on.

A node's link is busy for its bytes divided by its speed. The job waits for part of that time, and
computes during the rest. Compression shortens the wait in proportion to the bytes, and adds the
time of the kernels. This module measures both the kernels and the link.
"""

import dataclasses
import functools
import math
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from qcomm.collectives.encoder import Encoder, decode
from qcomm.comm.lane import Lane, lane_of
from qcomm.comm.private_groups import backend_name
from qcomm.formats import Format, get_format
from qcomm.integrations.trainers import DDP, DEEPSPEED, FSDP2
from qcomm.interception import rules
from qcomm.interception.ledger import COMPRESSED, COULD
from qcomm.interception.summary import Node, Row
from qcomm.metrics.advice import DEFAULT_SCHEDULE

WORTHWHILE = 1.05  # the least speed-up that justifies quantizing
EFFICIENCY = 0.95  # the share of a link's speed that is left after packet headers
# Gloo's time over the link's time, for the collectives that it copies through new buffers.
_SLOW_ON_GLOO = {"all_gather": 1.4, "reduce_scatter": 1.4}
# The fixed cost that is assumed for a compressed call. On a CPU it is Python and the check that
# ranks agree. On a GPU the host only queues kernels.
_CPU_CALL_SECONDS, _GPU_CALL_SECONDS = 5e-4, 1e-4
# The cost of balancing a hook's gradients, and of finding the blocks of a flat buffer that need
# more bits, in round trips of the codec.
_BALANCING_TRIPS, _FLAT_BUFFER_TRIPS = 1, 3
# The change of a bf16 weight after an AdamW step at 3e-4, in bits and in round trips of the codec.
# The further bits of a wider dtype travel whole.
_CHANGE_BITS, _CHANGE_TRIPS = 3.5, 2
_SAMPLE = 1 << 22  # the number of values on which the kernels are timed

# To measure the link, each rank's message doubles in size until an exchange takes long enough.
_FIRST_PROBE_BYTES, _MAX_PROBE_BYTES = 1 << 18, 1 << 26
_PROBE_SECONDS = 0.25  # a shorter exchange would measure latency and bursts
_PROBE_REPEATS = 3  # at the final size

_HOOK_FORMAT = get_format(DEFAULT_SCHEDULE[max(DEFAULT_SCHEDULE)])  # the default, after warm-up
LAUNCHER = "qcomm run"  # in place of a trainer, for a job that it started
# The first of these modules that is on the stack names the trainer.
_TRAINER_MODULES = ("transformers.trainer", "lightning.pytorch", "pytorch_lightning", "accelerate")
# The sums that end with the owners of shards. FSDP2's all-reduce is between replicas.
_SHARDS_SUMS = {("reduce_scatter", FSDP2), ("reduce_scatter", DEEPSPEED), ("all_reduce", DEEPSPEED)}
_HOOK_LINES = {
    DDP: "qcomm.compress_ddp(model{})",
    FSDP2: "qcomm.compress_fsdp(model{})",
    DEEPSPEED: "qcomm.integrations.deepspeed.compress_engine(engine{})",
}
_TRAINER_LINES = {
    "transformers": "qcomm.integrations.transformers.compress_trainer(trainer{})",
    "accelerate": "qcomm.integrations.accelerate.compress_prepared(accelerator, model{})",
    "lightning": "Trainer(callbacks=[qcomm.integrations.lightning.CompressionCallback({})])",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Estimate:
    """What `Traffic.estimate` returns. Printing it shows the gain, and the code to add.

    Attributes:
        gbits: the speed of each node's link, in Gbit/s.
        bytes_before, bytes_after: the most bytes that leave any node, as profiled and compressed.
        bytes_in_bf16: `bytes_after` if the compressed calls went as plain bf16, in the fewest bytes
            that any algorithm could send. It is 0 in an estimate that an earlier release pickled.
        seconds_before, seconds_after: the time of the profiled steps on that link.
        speedup: `seconds_before / seconds_after`.
        pays: whether `speedup` is at least 1.05.
        lines: the code that turns this compression on.
        caveat: why the estimate is only a best case, or an empty string.
    """

    gbits: float
    bytes_before: int
    bytes_after: int
    bytes_in_bf16: int
    seconds_before: float
    seconds_after: float
    speedup: float
    pays: bool
    lines: tuple[str, ...]
    caveat: str

    def to_dict(self) -> dict[str, Any]:
        """Every field, as plain Python values."""
        return {**dataclasses.asdict(self), "lines": list(self.lines)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"bytes_in_bf16": 0, **state})  # release 1a8ee1b did not count it

    def __str__(self) -> str:
        if not self.bytes_before:
            return "Compression will not pay: no bytes leave a node."
        if not self.lines:
            return "More compression will not pay: no other gradients leave a node."
        fewer = (self.bytes_in_bf16 or self.bytes_before) / max(1, self.bytes_after)
        than = " than plain bf16 at its best" if self.bytes_in_bf16 else ""
        text = [f"{fewer:.2f} times fewer bytes{than} would leave a node with:"]
        text += [f"    {line}" for line in self.lines]
        times = f"{self.seconds_before:.3g} s would become {self.seconds_after:.3g} s"
        verdict = f"{self.speedup:.2f} times as fast" if self.pays else "compression will not pay"
        caveat = f", at best: {self.caveat}" if self.caveat and self.pays else ""
        text.append(f"At {self.gbits:.3g} Gbit/s for each node, {times}: {verdict}{caveat}.")
        return "\n".join(text)


def estimate(
    nodes: Sequence[Node], fmt: Format | None, gbits: float, device: torch.device, trainer: str
) -> Estimate:
    """Estimate the gain from `fmt`. If that is None, hooks use their default and regions rot8."""
    on_cpu, rate = device.type == "cpu", gbits * 1e9 / 8 * EFFICIENCY
    after = {row: each for node in nodes for row, each in _compressed(node, fmt, device)}

    def link_seconds(row: Row) -> float:
        on_gloo = on_cpu and row.status != COMPRESSED
        return row.link_bytes / rate * (_SLOW_ON_GLOO.get(row.collective, 1) if on_gloo else 1)

    def compressed_link_seconds(row: Row) -> float:
        return after[row].nbytes / rate if row in after else link_seconds(row)

    def most(measure: Callable[[Row], float]) -> float:
        return max(sum(map(measure, node.rows)) for node in nodes)

    before, seconds, idle = most(link_seconds), nodes[0].seconds, nodes[0].idle_seconds
    waited, caveat = min(before, idle), ""
    if reached_gbits(nodes) > gbits:
        waited, caveat = before, "the job ran on a faster link, so overlap is not counted"
        seconds += waited - idle * on_cpu
    elif not on_cpu:
        caveat = "what a GPU already hides behind its work is counted as waiting"
    saved = waited * (1 - most(compressed_link_seconds) / before) if before else 0
    shortened = seconds - saved + most(lambda row: after[row].seconds if row in after else 0)

    def in_bf16(row: Row) -> float:
        return 2 * row.link_values if row in after else row.bytes_between_nodes

    return Estimate(
        gbits=gbits,
        bytes_before=round(most(lambda row: row.bytes_between_nodes)),
        bytes_after=round(most(lambda r: after[r].nbytes if r in after else r.bytes_between_nodes)),
        bytes_in_bf16=round(most(in_bf16)),
        seconds_before=seconds,
        seconds_after=shortened,
        speedup=seconds / shortened,
        pays=seconds / shortened >= WORTHWHILE,
        lines=tuple(_lines(list(after), fmt, trainer)),
        caveat=caveat,
    )


def reached_gbits(nodes: Sequence[Node]) -> float:
    """The mean speed at which bytes left the busiest node."""
    most = max(sum(row.bytes_between_nodes for row in node.rows) for node in nodes)
    return most * 8 / 1e9 / nodes[0].seconds


class _Compressed(NamedTuple):
    nbytes: float  # on the link
    seconds: float  # that compression adds


def _compressed(
    node: Node, fmt: Format | None, device: torch.device
) -> Iterator[tuple[Row, _Compressed]]:
    """Yield each row of which fewer bytes would leave the node, with what it would then take."""
    per_call = _CPU_CALL_SECONDS if device.type == "cpu" else _GPU_CALL_SECONDS
    rows = [row for row in node.rows if row.status == COULD and row.link_bytes + row.link_values]

    # A profile that release 1a8ee1b pickled marks all gathers and sends as COULD too.
    for row in (row for row in rows if row.collective in rules.SUMS):
        chosen = fmt or (_HOOK_FORMAT if row.detail else rules.DEFAULT_FORMAT)
        if fmt is None or fmt.bits_per_value < _bits(row):
            trips = 1.5 if row.collective == "all_reduce" else 1  # its own share is coded twice
            trips += _BALANCING_TRIPS if row.detail else _FLAT_BUFFER_TRIPS
            seconds = trips * row.values * _round_trip(chosen, device) + row.calls * per_call
            yield row, _Compressed(row.link_values * chosen.bits_per_value / 8, seconds)

    # A weight changes at most once for each sum of its gradient, however often it is gathered.
    sharded = [row for row in rows if row.detail in (FSDP2, DEEPSPEED)]
    gathers = [row for row in sharded if row.collective == "all_gather"]
    sums = [row for row in sharded if (row.collective, row.detail) in _SHARDS_SUMS]
    gathered, summed = (sum(row.link_values for row in some) for some in (gathers, sums))
    for row in gathers if gathered else ():
        changed, bits = min(summed / gathered, 1), _CHANGE_BITS + max(_bits(row) - 16, 0)
        seconds = _CHANGE_TRIPS * changed * row.values * _round_trip(_HOOK_FORMAT, device)
        yield row, _Compressed(changed * row.link_values * bits / 8, seconds + row.calls * per_call)


def _bits(row: Row) -> int:
    return 8 * getattr(torch, row.dtype).itemsize


@functools.cache
def _round_trip(fmt: Format, device: torch.device) -> float:
    """Time the encoding and decoding of one value, without using torch's generator."""
    values = torch.arange(_SAMPLE, dtype=torch.float32, device=device).sin_()
    payload, best = values.new_empty(fmt.nbytes(_SAMPLE), dtype=torch.uint8), math.inf
    for _ in range(4):  # the first round loads the kernels
        start = time.perf_counter()
        Encoder().encode(values, payload, fmt)
        decode(payload, values, fmt)
        values[0].item()  # waits for a GPU
        best = min(best, time.perf_counter() - start)
    return best / _SAMPLE


def _lines(rows: Sequence[Row], fmt: Format | None, trainer: str) -> list[str]:
    """The lines of code that would compress these rows."""
    if trainer == LAUNCHER:
        return [f"qcomm run {f'--format {fmt.spec} ' if fmt else ''}COMMAND..."] * bool(rows)
    wrappers, option = {row.detail for row in rows}, f', "{fmt.spec}"' if fmt else ""
    lines = [
        _TRAINER_LINES.get(trainer, line).format(option).replace("(, ", "(")
        for wrapper, line in _HOOK_LINES.items()
        if wrapper in wrappers
    ]
    if wrappers - _HOOK_LINES.keys():
        lines.append(f'with qcomm.compress("{(fmt or rules.DEFAULT_FORMAT).spec}"):')
    return list(dict.fromkeys(lines))


def running_trainer(thread: int) -> str:
    """The trainer that a thread is running: "transformers", "lightning", "accelerate" or "".

    It only chooses the line of code that a profile suggests. Whether a trainer has been imported
    would not tell, so this looks for its modules on the thread's stack.
    """
    innermost = sys._current_frames()[thread]  # noqa: SLF001
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(innermost)]
    for prefix in _TRAINER_MODULES:
        if any(f"{name}.".startswith(f"{prefix}.") for name in modules):
            return prefix.partition(".")[0].removeprefix("pytorch_")
    return ""


def measure_link(device: torch.device) -> float:
    """Measure the bytes per second that leave the slowest node. Every rank must call it."""
    world: Any = dist.group.WORLD
    if backend_name(world, device) == "none":  # the calls used a CPU group in a job on NCCL
        device = torch.device("cuda", torch.cuda.current_device())
    return lane_of([world], device).run(_probe)


def _probe(lane: Lane) -> float:
    route, nbytes, rates = lane.route, _FIRST_PROBE_BYTES, list[float]()
    while len(rates) < _PROBE_REPEATS:
        share = nbytes // route.nodes // 16 * 16
        outbox = torch.zeros(route.nodes, share, dtype=torch.uint8, device=lane.device)
        inbox = torch.zeros_like(outbox)
        route.links[0].gather_ints(0)  # makes all ranks start together
        start = time.perf_counter()
        if route.across:
            route.across.all_to_all(inbox, outbox).send().wait()
        inbox[0, 0].item()  # waits for a GPU
        seconds = max(route.links[0].gather_ints(round((time.perf_counter() - start) * 1e9))) / 1e9
        if seconds >= _PROBE_SECONDS or nbytes == _MAX_PROBE_BYTES:
            rates.append(route.carriers * (route.nodes - 1) * share / seconds)
        else:
            nbytes *= 2
    return max(rates)
