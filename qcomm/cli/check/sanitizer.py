"""Run the collectives and hooks under torch's stream sanitizer, once it has caught planted races.

The sanitizer sees only the dispatcher's ops, so a run in which it saw no qcomm kernel fails. No
values are read during a run, since waiting for them would synchronize the streams and hide races.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist

import qcomm
from qcomm import _torch
from qcomm.cli.check import collectives, hooks
from qcomm.cli.check.case import Case, Mismatch, needs_gpu
from qcomm.cli.check.ranks import FORMAT, Nodes, Ranks, group_on

_TIMED_STEPS = 10  # DDP times its first steps, and waits for the GPU to do so


def sanitizer(ranks: Ranks) -> Iterator[Case]:
    here, nodes = needs_gpu(ranks.device), ranks.nodes
    on_a_stream = ranks.needs_nccl("on gloo this runs on a thread, which it does not follow")
    for name, run, skip in (
        ("catches a planted race between kernels", _unordered_kernels, here),
        ("catches a planted missing wait()", partial(_missing_wait, nodes), on_a_stream),
        ("on the collectives", partial(_collectives, False, nodes), here),
        ("on the collectives with async_op", partial(_collectives, True, nodes), on_a_stream),
        ("on the DDP hook", partial(_hook, "DDP", nodes), on_a_stream),
        ("on the FSDP2 hook", partial(_hook, "FSDP2", nodes), here),
    ):
        yield Case(f"stream sanitizer {name}", run, skip)


def _races(step: Callable[[], object], warm_up: int = 1) -> list[tuple[str, str]]:
    """Return the races in three steps after warm-up, including those between steps."""
    for _ in range(warm_up):
        step()
    torch.cuda.synchronize()
    with _torch.cuda.stream_sanitizer() as seen:
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    if not any(op.startswith("qcomm::") for op in seen.ops):
        raise Mismatch("it saw none of qcomm's kernels, so it could find no race of theirs")
    return seen.races


def _must_catch(step: Callable[[], object], earlier: str, later: str) -> None:
    races = _races(step)
    if not any(a.startswith(earlier) and b.startswith(later) for a, b in races):
        raise Mismatch(f"it missed the race of {earlier} and {later}; it found {set(races)}")


def _must_be_clean(step: Callable[[], object], warm_up: int = 1) -> None:
    if races := _races(step, warm_up):
        pairs = (f"{later} does not wait for {earlier}" for earlier, later in dict.fromkeys(races))
        raise Mismatch(f"{len(races)} races: {'; '.join(pairs)}")


def _unordered_kernels(device: torch.device) -> None:
    x, side = torch.ones(4096, device=device), torch.cuda.Stream()
    payload = qcomm.encode(x, FORMAT)

    def step() -> None:
        with torch.cuda.stream(side):
            qcomm.encode(x, FORMAT, out=payload)
        qcomm.decode(payload, FORMAT)

    _must_catch(step, "qcomm::encode", "qcomm::decode")


def _missing_wait(nodes: Nodes, device: torch.device) -> None:
    x = torch.zeros(4096, device=device)

    def step() -> None:
        work = qcomm.all_reduce(x, group=group, async_op=True, format=FORMAT)
        x.mul_(2)
        if work:
            work.wait()

    with group_on(nodes) as group:
        _must_catch(step, "qcomm::", "aten::mul_")


def _collectives(async_op: bool, nodes: Nodes, device: torch.device) -> None:
    calls = [call for name in collectives.NAMES for call in collectives.calls(name, nodes)]
    inputs = [call.input.to(device) for call in calls]

    def step() -> None:
        for call, x in zip(calls, inputs, strict=True):
            collectives.run(call, group, async_op, x)

    with group_on(nodes) as group:
        _must_be_clean(step)


def _hook(kind: str, nodes: Nodes, device: torch.device) -> None:
    inputs = [torch.ones(dist.get_world_size(), length, device=device) for length in hooks.LENGTHS]
    with group_on(nodes) as group:
        step = hooks.training_step(kind, True, False, group, device)
        _must_be_clean(partial(step, inputs), _TIMED_STEPS + 1)
