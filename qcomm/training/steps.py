"""Count a model's optimizer steps, which its formats follow. DDP and FSDP2 show only passes.

A step ends when a `torch.optim.Optimizer` that holds any of the model's parameters steps after a
backward pass. A program may have no optimizer, and update the weights by itself. So until an
optimizer has stepped, a step also ends where gradients were cleared, or weights changed, between
two passes. Ranks that run the same program count alike.
"""

import functools
import weakref
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from qcomm import _torch
from qcomm._torch.compiler import never_compiled
from qcomm.training.gradients import Reducer

# A program that changes weights and gradients only through `.data` shows no sign of a step. After
# so many passes with none, each pass counts as a step.
_MOST_PASSES = 1024


class _Snapshot(NamedTuple):
    """A parameter and its gradient, as a backward pass left them."""

    parameter: Tensor
    gradient: weakref.ref[Tensor]
    versions: tuple[int, int]

    def has_changed(self, parameters: Collection[Tensor]) -> bool:
        if not any(each is self.parameter for each in parameters):
            return True
        gradient = self.parameter.grad
        if gradient is None or _torch.tensors.version(self.parameter) != self.versions[0]:
            return True
        # DDP may have moved the gradient to a new bucket, which is no change.
        return gradient is self.gradient() and _torch.tensors.version(gradient) != self.versions[1]


class Steps:
    """Advances a reducer's step. `parameters()` gives the parameters that the reducer serves."""

    def __init__(self, reducer: Reducer, parameters: Callable[[], Collection[Tensor]]) -> None:
        self._reducer, self._parameters = reducer, parameters
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # those known to serve
        self._has_optimizer = self._counts_passes = self._stepped_in_pass = False
        self._snapshot: _Snapshot | None = None
        self._inferred = 0  # steps counted without an optimizer; its first step takes them back
        _counters().add(self)

    @property
    def next(self) -> int:
        """The next step. With no optimizer, the latest pass is taken to have ended its step."""
        return self._reducer.step + (self._reducer.passes > 0 and not self._has_optimizer)

    def go_to(self, step: int) -> None:
        self._reducer.go_to(step)
        self._snapshot, self._inferred = None, 0

    def infer_step(self) -> None:
        """Between passes: end the step if the program has updated the model by itself."""
        snapshot = self._snapshot
        if snapshot and (self._counts_passes or snapshot.has_changed(self._parameters())):
            self._reducer.go_to(self._reducer.step + 1)
            self._snapshot, self._inferred = None, self._inferred + 1

    def before_gradients(self) -> bool:
        """Call this before a backward pass first changes a gradient. Further calls do no harm.

        Returns whether no pass of this step has reduced yet.
        """
        if self._snapshot:
            self.infer_step()
            self._snapshot = None
        return not self._reducer.passes

    def after_pass(self) -> None:
        """Call this once a pass that reduced has put its averages in the gradients."""
        if self._stepped_in_pass:
            self._stepped_in_pass = False
            self._end_step()
        elif not self._has_optimizer:
            self._counts_passes |= self._reducer.passes >= _MOST_PASSES
            for parameter in self._parameters():
                if (gradient := parameter.grad) is not None:
                    versions = _torch.tensors.version(parameter), _torch.tensors.version(gradient)
                    self._snapshot = _Snapshot(parameter, weakref.ref(gradient), versions)
                    break

    def after_optimizer(self, optimizer: Optimizer) -> None:
        reducer = self._reducer
        if not (reducer.passes or reducer.in_pass):
            return
        if optimizer not in self._optimizers:
            ours = set(self._parameters())
            if not any(p in ours for group in optimizer.param_groups for p in group["params"]):
                return
            self._optimizers.add(optimizer)
        if reducer.in_pass:  # the optimizer runs inside backward, and formats change between passes
            self._stepped_in_pass = True
        else:
            self._end_step()

    def _end_step(self) -> None:
        self._has_optimizer = True
        self.go_to(self._reducer.step - self._inferred + 1)


@functools.cache
def _counters() -> "weakref.WeakSet[Steps]":
    """Return all live `Steps`. The first call registers one hook on all optimizers for them."""
    register_optimizer_step_post_hook(_after_step)
    return weakref.WeakSet()


@never_compiled
def _after_step(optimizer: Optimizer, *_: Any) -> None:
    """dill reaches torch's global hooks from any optimizer, and would pickle a closure's cells."""
    for each in list(_counters()):
        each.after_optimizer(optimizer)
