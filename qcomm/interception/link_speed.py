"""Measure the link between nodes, for a profile that is not given its speed."""

import time
from typing import Any

import torch
import torch.distributed as dist

from qcomm.comm.lane import Lane, lane_of
from qcomm.comm.private_groups import backend_name

_LONG_ENOUGH = 0.25  # seconds; a shorter exchange shows latency and bursts
_FIRST, _MOST = 1 << 18, 1 << 26  # bytes that a rank sends in one exchange
_REPEATS = 3  # of the largest


def measure(device: torch.device) -> float:
    """The bytes a second that leave the slowest of several nodes. Every rank calls it."""
    world: Any = dist.group.WORLD
    if backend_name(world, device) == "none":  # the calls were on the CPU, in a group of their own
        device = torch.device("cuda", torch.cuda.current_device())
    return lane_of([world], device).run(_measure)


def _measure(lane: Lane) -> float:
    route, nbytes, rates = lane.route, _FIRST, list[float]()
    while len(rates) < _REPEATS:
        share = nbytes // route.nodes // 16 * 16
        outbox = torch.zeros(route.nodes, share, dtype=torch.uint8, device=lane.device)
        inbox = torch.zeros_like(outbox)
        route.links[0].gather_ints(0)  # so that all start together
        start = time.perf_counter()
        if route.across:
            route.across.all_to_all(inbox, outbox).send().wait()
        inbox[0, 0].item()  # which waits for a GPU
        seconds = max(route.links[0].gather_ints(round((time.perf_counter() - start) * 1e9))) / 1e9
        if seconds >= _LONG_ENOUGH or nbytes == _MOST:
            rates.append(route.carriers * (route.nodes - 1) * share / seconds)
        else:
            nbytes *= 2
    return max(rates)
