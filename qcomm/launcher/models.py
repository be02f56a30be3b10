"""Give each model its hook, and put all other sums under a region's rule.

A model gets its hook as late as its first forward pass or checkpoint, so that the program can give
it another first.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from qcomm import _torch
from qcomm.comm import scope, topology
from qcomm.formats import Format
from qcomm.integrations import ddp_guard, trainers
from qcomm.integrations.ddp import HookState, allreduce_hook
from qcomm.integrations.deepspeed import compress_engine, state_of
from qcomm.integrations.fsdp import compress_fsdp
from qcomm.integrations.trainers import DDP, DEEPSPEED, FSDP2
from qcomm.interception import patches, regions, rules
from qcomm.interception.rules import Rule
from qcomm.launcher import WhenImported
from qcomm.launcher.messages import Messages
from qcomm.launcher.savings import Savings
from qcomm.metrics import text
from qcomm.metrics.advice import DEFAULT_SCHEDULE
from qcomm.training.state import HookedState

_HAS_HOOK = "it has a hook already"


class _Covered:
    """The groups that the rule covers: all but those that a program's own hook may sum over."""

    def __init__(self) -> None:
        self.spared: set[frozenset[int]] = set()

    def __contains__(self, ranks: Any) -> bool:
        return not any(ranks <= each for each in self.spared)


class Models:
    """The models of one process. On rank 0, `nodes` has the node of each rank."""

    def __init__(self, fmt: Format | None, nodes: Sequence[int], messages: Messages) -> None:
        self.fmt, self._messages, self._savings = fmt, messages, Savings(nodes)
        counts = text.counted(len(nodes), "rank"), text.counted(len(set(nodes)), "node")
        self._where = " on ".join(counts)
        self._states: weakref.WeakKeyDictionary[nn.Module, Callable[[], HookedState | None]]
        self._states = weakref.WeakKeyDictionary()
        self._hooked: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # every module of FSDP2's
        self._covered, self._has_hooked = _Covered(), False
        others = fmt or rules.DEFAULT_FORMAT
        line = f"found sums of gradients, with {self._where}. They travel as {others.spec}."
        self._rule = Rule(others, self._covered, collectives=rules.SUMS)
        self._rule.on_use = functools.partial(messages.say, line)
        self._rule.on_exact = self._savings.count_exact if nodes else None

    def watch(self, when_imported: WhenImported) -> None:
        regions.enter_for_good(self._rule)
        patches.wrap((DistributedDataParallel, "forward"), self._before_forward)
        patches.wrap(_torch.ddp.WITHOUT_DATA, self._without_data)
        patches.wrap(_torch.fsdp.root_method(), self._before_root)
        when_imported("deepspeed.runtime.engine", self._watch_engines)
        self._messages.at_exit(
            lambda: self._messages.say(self._savings.line(self._has_hooked, self._rule.reasons))
        )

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
        name = text.plain(type(_torch.modules.uncompiled(getattr(model, "module", model))).__name__)
        try:
            wrapper = trainers.wrapper_of(model)
            if wrapper is None:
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
        if wrapper == DEEPSPEED:
            of_engine = compress_engine(model, self.fmt)
            of_engine.count_own_steps()
            return of_engine
        if wrapper == FSDP2:
            # The model keeps its state alive, since a table that did would never free the model.
            model.qcomm_state = compress_fsdp(model, self.fmt)
            return model.qcomm_state
        if _torch.ddp.delayed_parameters(model) or not _torch.ddp.has_buckets(model):
            raise NotImplementedError("DDP delays some of its sums, or leaves them to the compiler")
        ddp_guard.lenient.add(model)
        # Unlike `compress_ddp` this sends nothing, so one rank may run a forward pass alone.
        model.register_comm_hook(state := HookState(self.fmt), allreduce_hook)
        return state

    def _obstacle(self, model: Any, wrapper: str) -> str:
        """Say why a model gets no hook, if it does not. The sums of its own hook stay exact."""
        now = scope.current()
        if now and any(each is not self._rule for each in now.rules):
            return "it runs in a region of the program's"
        if wrapper == DEEPSPEED:
            return _HAS_HOOK if state_of(model) else ""
        if wrapper == DDP:
            groups, device = [model.process_group], model.device
            spared = {topology.ranks_of(groups[0])} if _torch.ddp.hook_name(model) else set()
        else:
            sharded = _torch.fsdp.sharded_groups(model)
            meshes, device = dict.fromkeys(each.mesh for each in sharded), sharded[0].device
            groups = [group for mesh in meshes for group in mesh.get_all_groups()]
            spared = {
                frozenset(each.mesh.mesh.flatten().tolist())
                for each in sharded
                if not _torch.fsdp.is_default_reduce_scatter(each.collectives[0])
            }
        self._covered.spared |= spared
        if spared:
            return _HAS_HOOK
        # A hook cannot tell that the job has further nodes, and would quantize between ranks.
        if all(g.size() == 1 or topology.is_inside_one_of_several_nodes(g, device) for g in groups):
            return "its gradients stay inside a node"
        return ""
