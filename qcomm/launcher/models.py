"""Give each model its hook, put all other sums under a region's rule, and report the bytes.

A model gets its hook as late as its first forward pass or checkpoint, so that the program can give
it another first.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from qcomm import _torch
from qcomm.comm import meter, scope, topology
from qcomm.formats import Format
from qcomm.integrations import trainers
from qcomm.integrations.ddp import HookState, allreduce_hook
from qcomm.integrations.deepspeed import state_of
from qcomm.integrations.trainers import DDP, DEEPSPEED, FSDP2
from qcomm.interception import patches, regions, rules
from qcomm.interception.rules import Rule
from qcomm.launcher import WhenImported
from qcomm.launcher.messages import Messages
from qcomm.metrics import text
from qcomm.metrics.advice import DEFAULT_SCHEDULE
from qcomm.training.state import HookedState


class _Covered:
    """The groups that the rule covers: all but those that a program's own hook may sum over."""

    def __init__(self) -> None:
        self.spared: set[frozenset[int]] = set()

    def __contains__(self, ranks: Any) -> bool:
        return not any(ranks <= each for each in self.spared)


class Models:
    """The models of one process."""

    def __init__(self, fmt: Format | None, ranks: int, nodes: int, messages: Messages) -> None:
        self.fmt, self._messages = fmt, messages
        self._where = f"{text.counted(ranks, 'rank')} on {text.counted(nodes, 'node')}"
        self._others = "other nodes" if nodes > 1 else "other ranks"
        self._states: weakref.WeakKeyDictionary[nn.Module, Callable[[], HookedState | None]]
        self._states = weakref.WeakKeyDictionary()
        self._hooked: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # every module of FSDP2's
        self._covered, self._has_hooked = _Covered(), False
        others = fmt or rules.DEFAULT_FORMAT
        line = f"sums of gradients that no hook sees travel as {others.spec}, among {self._where}."
        self._rule = Rule(others, self._covered, collectives=rules.SUMS)
        self._rule.on_use = functools.partial(messages.say, line)

    def watch(self, when_imported: WhenImported) -> None:
        regions.enter_for_good(self._rule)
        patches.wrap((DistributedDataParallel, "forward"), self._before_forward)
        patches.wrap(_torch.ddp.WITHOUT_DATA, self._without_data)
        patches.wrap(_torch.fsdp.root_method(), self._before_root)
        when_imported("deepspeed.runtime.engine", self._watch_engines)
        self._messages.at_exit(self._sum_up)

    @_torch.c10d.never_traced
    def hook(self, model: nn.Module) -> HookedState | None:
        """Hook a model at the first call, and return the state. None means that it was left."""
        if model not in self._states:
            with torch.inference_mode(False):
                state = self._attach(model)
            self._states[model] = weakref.ref(state) if state else lambda: None
        return self._states[model]()

    def _before_forward(self, method: Callable[..., Any], model: Any, /, *a: Any, **k: Any) -> Any:
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            self.hook(model)
        return method(model, *a, **k)

    def _without_data(self, method: Callable[..., Any], model: Any) -> None:
        """Under `Join`, a rank may sum gradients with no forward pass at all."""
        self.hook(model)
        method(model)

    def _before_root(self, method: Callable[..., Any], state: Any) -> None:
        if (root := _torch.fsdp.new_root(state)) is not None:
            self.hook(root)
        method(state)

    def _watch_engines(self, module: Any) -> None:
        for name in ("forward", "backward", "load_checkpoint"):
            patches.wrap(
                (module.DeepSpeedEngine, name), functools.partial(self._before_engine, name)
            )

    def _before_engine(self, name: str, method: Any, engine: Any, /, *a: Any, **k: Any) -> Any:
        is_new = engine not in self._states
        if is_new and self.hook(engine) and name in vars(engine):  # the hook has replaced it
            return vars(engine)[name](*a, **k)
        return method(engine, *a, **k)

    def _attach(self, model: Any) -> HookedState | None:
        name = text.plain(type(getattr(model, "module", model)).__name__)
        try:
            wrapper = trainers.wrapper_of(model)
            if wrapper is None or (wrapper == DDP and model.process_group.size() == 1):
                return None
            if wrapper == FSDP2 and any(each in self._hooked for each in model.modules()):
                return None  # a trainer's model and FSDP2's root may hold one another
            if obstacle := self._obstacle(model, wrapper):
                self._messages.say(f"{name} under {wrapper} is left alone, since {obstacle}.")
                return None
            state = self._compress(model, wrapper)
        except NotImplementedError as error:
            self._messages.say(f"{name} gets no hook: {error}.")
            return None
        (_, warm_up), (steps, later) = DEFAULT_SCHEDULE.items()
        format = self.fmt.spec if self.fmt else f"{later} after {steps} steps in {warm_up}"
        weights = "" if wrapper == DDP else ", and weights losslessly"
        self._messages.say(
            f"hooked {name} under {wrapper}, with {self._where}. Gradients travel as {format}"
            f"{weights}."
        )
        self._has_hooked = True
        self._hooked.update(model.modules() if wrapper == FSDP2 else ())
        return state

    def _compress(self, model: Any, wrapper: str) -> HookedState:
        if wrapper != DDP:
            # The model keeps its state alive, since a table that did would never free the model.
            model.qcomm_state = trainers.HOOKS[wrapper](model, self.fmt)
            return model.qcomm_state
        if _torch.ddp.delayed_parameters(model):
            raise NotImplementedError("DDP sends delay_all_reduce_named_params past any hook")
        # Unlike `compress_ddp` this sends nothing, so one rank may run a forward pass alone.
        model.register_comm_hook(state := HookState(self.fmt), allreduce_hook)
        return state

    def _obstacle(self, model: Any, wrapper: str) -> str:
        """Say why a model is the program's own business. Its hook's sums then stay exact."""
        now = scope.current()
        if now and any(each is not self._rule for each in now.rules):
            return "it runs in a region of the program's"
        ranks: set[frozenset[int]] = set()
        if wrapper == DEEPSPEED and state_of(model):
            return "it has a hook already"
        if wrapper == DDP and _torch.ddp.hook_name(model):
            ranks = {topology.ranks_of(model.process_group)}
        if wrapper == FSDP2:
            ranks = {
                frozenset(group.mesh.mesh.flatten().tolist())
                for group in _torch.fsdp.sharded_groups(model)
                if not _torch.fsdp.is_default_reduce_scatter(group.collectives[0])
            }
        self._covered.spared |= ranks
        return "it has a hook already" if ranks else ""

    def _sum_up(self) -> None:
        sent, plain = meter.total.sent, meter.total.plain
        compared = f"It sent {text.size(sent)} to {self._others}, and plain bf16 at its best "
        compared += f"sends {text.size(plain)}"
        if sent < plain:
            fewer = f"{plain / max(sent, 1):.2f} times fewer bytes"
            line = f"rank 0 saved {text.size(plain - sent)}. {compared}: {fewer}."
        elif sent:
            why = "The format is too wide, or the run or its tensors are too small"
            line = f"rank 0 saved no bytes. {compared}. {why}."
        elif self._has_hooked:
            line = f"rank 0 saved no bytes, since no hooked model sent any to {self._others}."
        else:
            reasons = "; ".join(sorted(self._rule.reasons))
            why = f"Its calls stayed exact: {reasons}" if reasons else "It ran no collective"
            line = f"rank 0 saved no bytes, and hooked no model. {why}."
        self._messages.say(line)
