"""Tell from the stack who makes a call, so that a profile can name the line to add."""

import itertools
import sys
from collections.abc import Iterator
from types import FrameType

from qcomm import _torch_c10d

DDP, FSDP2, OTHER = "DDP", "FSDP2", ""

# DDP's reducer is C++, which autograd's engine or `Join` calls.
_AROUND_DDP = ("torch.autograd.graph", "torch.nn.parallel.distributed")
_NEAR = 4  # frames between FSDP2 and a collective
_TRAINERS = ("transformers.trainer", "lightning.pytorch", "pytorch_lightning", "accelerate")


def wrapper(collective: str) -> str:
    """The one that starts the call that is being intercepted, if qcomm has a hook for it."""
    modules = list(itertools.islice(_modules(_torch_c10d.caller()), _NEAR))
    if any(name.startswith("torch.distributed.fsdp._fully_shard") for name in modules):
        return FSDP2
    is_reducer = not modules or modules[0] in _AROUND_DDP
    return DDP if is_reducer and collective == "all_reduce" else OTHER


def trainer(thread: int) -> str:
    """The framework that a thread is in, if any: "transformers", "lightning" or "accelerate"."""
    modules = list(_modules(sys._current_frames().get(thread)))  # noqa: SLF001
    for prefix in _TRAINERS:
        if any(f"{name}.".startswith(f"{prefix}.") for name in modules):
            return prefix.partition(".")[0].removeprefix("pytorch_")
    return ""


def _modules(frame: FrameType | None) -> Iterator[str]:
    while frame is not None:
        yield frame.f_globals.get("__name__", "")
        frame = frame.f_back
