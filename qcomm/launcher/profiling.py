"""`qcomm run --profile`: find a job's steps, and run a profile around a few of them."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from qcomm import _torch
from qcomm._torch.compiler import never_compiled
from qcomm.formats import Format
from qcomm.interception import dispatch, engines, patches, suggestions
from qcomm.interception.profiles import Traffic
from qcomm.launcher import WhenImported
from qcomm.launcher.messages import Messages

# The first steps compile, and let DDP and ZeRO-3 settle on their order. The profile follows them.
_SKIPPED, _PROFILED = 2, 3


class Profiler:
    """All ranks must find the same steps, because ending the profile is a collective.

    A step ends when the first optimizer that has stepped does so again, after autograd has
    recorded something. ZeRO calls it several times in a row. In a program with no optimizer, a
    step ends when a forward pass finds that the first trained parameter has changed.
    """

    def __init__(self, fmt: Format | None, messages: Messages, when_imported: WhenImported) -> None:
        self._traffic = Traffic(fmt, None, show=True, trainer=suggestions.LAUNCHER)
        self._messages, self._steps = messages, 0
        self._optimizer: weakref.ref[Optimizer] | None = None
        self._node = -1  # autograd's next node, as the latest step ended
        # Until an optimizer steps: the first module that ran, its parameter and that one's version.
        self._module: Callable[[], nn.Module | None] = lambda: None
        self._parameter: Callable[[], Tensor | None] = lambda: None
        self._version = 0
        # These last from now to the end, since adding or removing one makes Dynamo compile again.
        patches.apply(dispatch.install())
        when_imported("deepspeed", lambda _: patches.apply(engines.needed_patches()))
        _torch.autograd.hook_every_module(self._before_forward, slot=1)
        register_optimizer_step_post_hook(self._after_optimizer)
        messages.at_exit(self._say_if_unfinished)

    @never_compiled
    def _after_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        if _torch.autograd.in_backward():  # a profile that began there would end with the node
            return
        if self._optimizer is None and self._steps < _SKIPPED:
            self._steps = 0  # so far it was start-up that changed the weights
        first = self._optimizer() if self._optimizer else None
        node = _torch.autograd.next_node_number()
        if first in (None, optimizer) and node != self._node:
            self._optimizer, self._node = weakref.ref(optimizer), node
            self._end_step()

    @_torch.c10d.never_traced
    def _before_forward(self, module: nn.Module, inputs: object) -> None:
        if torch.compiler.is_compiling() or self._optimizer or not torch.is_grad_enabled():
            return
        parameter = self._parameter()
        if parameter is None and isinstance(module, Hashable):  # as `parameters()` needs
            parameter = next((each for each in module.parameters() if each.requires_grad), None)
            if parameter is not None and not nn.parameter.is_lazy(parameter):
                self._parameter, self._module = weakref.ref(parameter), weakref.ref(module)
                self._version = _torch.tensors.version(parameter)
        elif parameter is not None and module is self._module():
            before, self._version = self._version, _torch.tensors.version(parameter)
            if before != self._version:
                self._end_step()

    def _end_step(self) -> None:
        self._steps += 1
        if self._steps == _SKIPPED:
            self._traffic.__enter__()
        elif self._steps == _SKIPPED + _PROFILED:
            self._messages.say(f"profiled steps {_SKIPPED + 1} to {self._steps}. The job goes on.")
            try:
                self._traffic.__exit__(None)
            except RuntimeError as error:  # a profile must not end the job
                self._messages.say(f"there is no verdict, since {error}.")

    def _say_if_unfinished(self) -> None:
        if self._steps < _SKIPPED + _PROFILED:
            self._messages.say(
                f"there is no verdict, since a profile needs {_SKIPPED + _PROFILED} optimizer "
                f"steps, and rank 0 was seen to take {self._steps}."
            )
