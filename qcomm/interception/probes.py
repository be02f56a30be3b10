"""Measure what an estimate needs to know of a machine: its links, its host and its kernels."""

import functools
import math
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook

from qcomm.collectives.encoder import Encoder, decode
from qcomm.comm.lane import Lane, lane_of
from qcomm.comm.private_groups import backend_name
from qcomm.formats import Format

EFFICIENCY = 0.95  # the share of a network link's speed that is left after packet headers

# Between nodes, each rank's message doubles in size until an exchange takes long enough.
_FIRST_PROBE_BYTES, _MAX_PROBE_BYTES = 1 << 18, 1 << 26
_PROBE_SECONDS = 0.25  # a shorter exchange would measure latency and bursts
_REPEATS = 3  # the best counts, so the first may open connections or load kernels
_HOOK_OVER_TORCHS = 5  # the DDP hook's host time for a bucket, over that of torch's bf16 hook


class _Sizes(NamedTuple):
    in_a_row: int  # runs that are queued before one wait
    intranode_bytes: int  # of the buffer that a node sums
    kernel_values: int


# A GPU needs more work than a CPU to hide the time of launching it and of waiting for it.
_ON_CPU, _ON_GPU = _Sizes(1, 1 << 23, 1 << 22), _Sizes(8, 1 << 25, 1 << 25)


class Measured(NamedTuple):
    """The slowest rank's figures. One that does not apply is None."""

    gbits: float  # of payload, out of a node
    intranode_gbits: float | None  # from a rank to the others on its node
    host_seconds: float | None  # to queue one compressed call on a GPU


def measure(device: torch.device) -> Measured:
    """Measure the links and the host. Every rank must call it, and all get the same result."""
    return _world_lane(device).run(
        lambda lane: Measured(
            _between_nodes(lane) * 8 / 1e9,
            _inside_nodes(lane) * 8 / 1e9 if lane.route.size > lane.route.nodes else None,
            None if device.type == "cpu" else _host_seconds(lane),
        )
    )


def measure_link(device: torch.device) -> float:
    """Measure the bytes per second that leave the slowest node. Every rank must call it."""
    return _world_lane(device).run(_between_nodes)


@functools.cache
def round_trip(fmt: Format, device: torch.device) -> float:
    """Time the encoding and decoding of one value, without using torch's generator."""
    in_a_row, _, numel = _sizes(device)
    values = torch.arange(numel, dtype=torch.float32, device=device).sin_()
    payload, best = values.new_empty(fmt.nbytes(numel), dtype=torch.uint8), math.inf
    for _ in range(1 + _REPEATS):
        start = time.perf_counter()
        for _ in range(in_a_row):
            Encoder().encode(values, payload, fmt)
            decode(payload, values, fmt)
        values[0].item()  # waits for a GPU
        best = min(best, time.perf_counter() - start)
    return best / in_a_row / numel


def _between_nodes(lane: Lane) -> float:
    route, nbytes, rates = lane.route, _FIRST_PROBE_BYTES, list[float]()

    def exchange() -> None:
        if route.across:
            route.across.all_to_all(inbox, outbox).send().wait()

    while len(rates) < _REPEATS:
        share = nbytes // route.nodes // 16 * 16
        outbox = torch.zeros(route.nodes, share, dtype=torch.uint8, device=lane.device)
        inbox = torch.zeros_like(outbox)
        seconds = _slowest(lane, _timed(lane, exchange))
        if seconds * _sizes(lane.device).in_a_row >= _PROBE_SECONDS or nbytes == _MAX_PROBE_BYTES:
            rates.append(route.carriers * (route.nodes - 1) * share / seconds)
        else:
            nbytes *= 2
    return max(rates)


def _inside_nodes(lane: Lane) -> float:
    """The bytes per second that a rank sends in its node's sum and gather, on the slowest node."""
    inside, ranks = lane.route.inside, lane.route.node_size
    width = _sizes(lane.device).intranode_bytes // ranks // 16 * 4
    rows = torch.zeros(ranks, width, dtype=torch.float32, device=lane.device)
    share, sent = torch.zeros_like(rows[0]), 2 * (ranks - 1) * rows[0].nbytes

    def sum_and_gather() -> None:
        if inside:
            inside.sum_rows(share, rows, rows.new_empty)
            inside.all_gather(rows).send().wait()

    seconds = min(_timed(lane, sum_and_gather) for _ in range(_REPEATS))
    return 1 / _slowest(lane, seconds / sent if sent else 0)  # a rank may be alone on its node


def _host_seconds(lane: Lane) -> float:
    """Scale the host's time for torch's bf16 hook, which needs no model, plan or compilation."""
    rows = torch.zeros(_ON_GPU.in_a_row, 1024, dtype=torch.float32, device=lane.device)
    buckets: list[Any] = [SimpleNamespace(buffer=lambda row=row: row) for row in rows]
    best = math.inf
    for _ in range(_REPEATS):
        start = time.perf_counter()
        queued = [bf16_compress_hook(lane.groups[0], bucket) for bucket in buckets]
        best = min(best, time.perf_counter() - start)
        for future in queued:
            future.wait()
    return _HOOK_OVER_TORCHS * _slowest(lane, best / len(buckets))


def _timed(lane: Lane, work: Callable[[], None]) -> float:
    """The seconds of one run of `work` on this rank, when all ranks start together."""
    in_a_row = _sizes(lane.device).in_a_row
    lane.route.links[0].gather_ints(0)
    start = time.perf_counter()
    for _ in range(in_a_row):
        work()
    torch.zeros((), device=lane.device).item()  # waits for a GPU's current stream
    return (time.perf_counter() - start) / in_a_row


def _slowest(lane: Lane, seconds: float) -> float:
    """The most `seconds` of any rank. Femtoseconds resolve a byte on NVLink, and hold two hours."""
    return max(lane.route.links[0].gather_ints(round(seconds * 1e15))) / 1e15


def _sizes(device: torch.device) -> _Sizes:
    return _ON_CPU if device.type == "cpu" else _ON_GPU


def _world_lane(device: torch.device) -> Lane:
    world: Any = dist.group.WORLD
    if backend_name(world, device) == "none":  # the calls used a CPU group in a job on NCCL
        device = torch.device("cuda", torch.cuda.current_device())
    return lane_of([world], device)
