"""The lines of code that a profile suggests, for the job's wrappers and trainer."""

import sys
import traceback
from collections.abc import Sequence

from qcomm.formats import Format
from qcomm.integrations.trainers import DDP, DEEPSPEED, FSDP2
from qcomm.interception import rules
from qcomm.interception.summary import Row

LAUNCHER = "qcomm run"  # in place of a trainer, for a job that it started
# The first of these modules that is on the stack names the trainer.
_TRAINER_MODULES = ("transformers.trainer", "lightning.pytorch", "pytorch_lightning", "accelerate")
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


def lines_for(rows: Sequence[Row], fmt: Format | None, trainer: str) -> list[str]:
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
