"""Run the collectives and hooks under torch's stream sanitizer, once it has caught planted races.

The sanitizer sees only the dispatcher's ops, so a run in which it saw no qcomm kernel fails. No
values are read during a run, since waiting for them would synchronize the streams and hide races.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch

import qcomm
from qcomm import _torch
from qcomm.cli.check import collectives, hooks
from qcomm.cli.check.case import Case, Mismatch, Run, needs_gpu
from qcomm.cli.check.ranks import FORMAT, Nodes, Ranks, group_on, has_two_levels

_TIMED_STEPS = 10  # DDP times its first steps, and waits for the GPU to do so


def sanitizer(ranks: Ranks) -> Iterator[Case]:
    here = needs_gpu(ranks.device)
    on_a_stream = ranks.needs_nccl("on gloo this runs on a thread, which it does not follow")
    cases: list[tuple[str, Run, str]] = [
        ("catches a planted race between kernels", _unordered_kernels, here),
        ("catches a planted missing wait()", partial(_missing_wait, ranks.nodes), on_a_stream),
    ]
    for layout, nodes in ranks.main_layouts().items():
        for how, async_op, skip in (("", False, here), (" with async_op", True, on_a_stream)):
            run = partial(_collectives, async_op, nodes)
            cases.append((f"on the collectives{how}, {layout}", run, skip))
        for kind, skip in (("DDP", on_a_stream), ("FSDP2", here)):
            training = hooks.Training(kind, format=FORMAT, error_feedback=True)
            cases.append((f"on the {kind} hook, {layout}", partial(_hook, training, nodes), skip))
            if has_two_levels(nodes):
                size, training = hooks.large(kind, ranks.device, nodes)
                run = partial(_hook, training, nodes)
                cases.append((f"on the {kind} hook {size}, {layout}", run, skip))
    for name, check, skip in cases:
        yield Case(f"stream sanitizer {name}", check, skip)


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


def _hook(training: hooks.Training, nodes: Nodes, device: torch.device) -> None:
    inputs = [torch.ones(shape, dtype=training.dtype, device=device) for shape in training.shapes]
    with group_on(nodes) as group:
        step = hooks.training_step(training, group, device)
        _must_be_clean(partial(step, inputs), _TIMED_STEPS + 1)
