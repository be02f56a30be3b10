"""Tell from the stack which trainer runs a job, so that a profile can name the line to add."""

import sys
import traceback

_TRAINERS = ("transformers.trainer", "lightning.pytorch", "pytorch_lightning", "accelerate")


def trainer(thread: int) -> str:
    """The framework that a thread is in, if any: "transformers", "lightning" or "accelerate"."""
    innermost = sys._current_frames()[thread]  # noqa: SLF001
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(innermost)]
    for prefix in _TRAINERS:
        if any(f"{name}.".startswith(f"{prefix}.") for name in modules):
            return prefix.partition(".")[0].removeprefix("pytorch_")
    return ""
