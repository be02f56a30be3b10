"""Add to each trainer the adapter that its line would add, unless the program has that line."""

import functools
import importlib
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import nn

from qcomm.integrations.trainer_files import Load, load_or_warm_up
from qcomm.integrations.trainers import Compression
from qcomm.interception import patches
from qcomm.launcher import WhenImported
from qcomm.launcher.models import Models
from qcomm.training.state import HookedState

_prepared: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class _Automatic(Compression):
    """Takes the hook from `models`, and lets it count its own steps.

    A run that resumes without a state that fits then warms up again, as a new run does. Its
    optimizer may be new too.
    """

    def __init__(self, models: Models) -> None:
        super().__init__(models.fmt, {})
        self._models = models

    def __reduce__(self) -> tuple[Any, ...]:
        return Compression, (self._format, {})

    def _attach(self, model: nn.Module, scaler: object) -> HookedState | None:
        return self._models.hook(model)

    def _go_to(self, state: HookedState, step: int, rewound: bool) -> None:
        if rewound or step == 0:
            state.follow_trainer(0, rewound=True)

    def _load(self, state: HookedState, load: Load, step: int) -> None:
        load_or_warm_up(state, load)


def watch(models: Models, when_imported: WhenImported) -> None:
    def wrap(module: str, kind: str, method: str, wrapper: Callable[..., Any]) -> None:
        def patch(loaded: ModuleType) -> None:
            owner = getattr(loaded, kind) if kind else loaded
            patches.wrap((owner, method), functools.partial(wrapper, models))

        when_imported(module, patch)

    # Each of these runs after the trainer has made its process group, and before it resumes.
    wrap("transformers.trainer", "Trainer", "train", _before_train)
    for method in ("prepare", "prepare_model"):
        wrap("accelerate.accelerator", "Accelerator", method, _after_prepare)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        wrap(f"{package}.trainer.call", "", "_call_setup_hook", _before_setup)


def _before_train(models: Models, method: Any, trainer: Any, /, *args: Any, **options: Any) -> Any:
    adapter = _adapter("transformers")
    if not adapter.is_compressed(trainer):
        adapter.TrainerCompression(trainer, _Automatic(models))
    return method(trainer, *args, **options)


def _after_prepare(models: Models, method: Any, accelerator: Any, /, *a: Any, **k: Any) -> Any:
    result = method(accelerator, *a, **k)
    for each in result if isinstance(result, tuple) else [result]:
        if isinstance(each, nn.Module) and each not in _prepared:
            _prepared.add(each)
            _adapter("accelerate").Prepared(accelerator, each, _Automatic(models))
    return result


def _before_setup(models: Models, method: Any, trainer: Any) -> None:
    adapter = _adapter("lightning")
    if not any(isinstance(each, adapter.CompressionCallback) for each in trainer.callbacks):
        # Lightning keeps its checkpoint callbacks last, so that they save the others' latest state.
        trainer.callbacks.insert(0, adapter.callback_for(_Automatic(models)))
    method(trainer)


def _adapter(framework: str) -> Any:
    return importlib.import_module(f"qcomm.integrations.{framework}")
