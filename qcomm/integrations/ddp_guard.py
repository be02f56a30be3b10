"""Refuse a parameter that DDP would not average, which would let the replicas drift in silence.

DDP hooks the autograd node of each parameter that needs a gradient as it wraps the model. It never
learns of a later parameter, nor of the new node that a cast or a parametrisation gives an old one.
Such a parameter does no harm while no gradient reaches it, so backward raises when one does.
"""

import functools
import warnings
import weakref
from collections.abc import Iterable, Set
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from qcomm import _torch

_NAMED = 4  # the most parameters that an error names
# The models of `qcomm run`, whose programs cannot be edited. These get a warning instead.
lenient: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()


class Guard:
    def __init__(self, model: DistributedDataParallel) -> None:
        # The autograd node of every parameter that has been seen to need a gradient.
        self._nodes: dict[Tensor, Node] = {p: get_gradient_edge(p).node for p in _trained(model)}
        self._passed: _Snapshot | None = None
        self._traps: list[tuple[Node, RemovableHandle]] = []  # a node lasts while it is held

    def check(self, model: DistributedDataParallel, arrived: Set[Tensor]) -> None:
        """`arrived` are the parameters that the hook has seen. Never call this inside the hook."""
        if self._passed and self._passed.holds(model, arrived):
            return

        trained = _trained(model)
        wrapped, count = _torch.ddp.wrapped_parameters(model)
        nodes = {parameter: get_gradient_edge(parameter).node for parameter in trained}
        hooked = self._nodes if _torch.ddp.hooks_autograd_nodes(model) else {}
        renewed = {p for p, node in nodes.items() if hooked.get(p, node) is not node}
        suspects = [p for p in trained if p not in wrapped or p in renewed]
        averaged = (nodes.keys() - set(suspects)) | (wrapped & arrived)
        for known in (self._nodes, arrived):  # DDP says how many it averages, but not which
            if len(averaged) > count:
                suspects += [p for p in trained if p in averaged and p not in known]
                averaged -= set(suspects)
        for _, handle in self._traps:
            handle.remove()
        refuse = functools.partial(_refuse, weakref.ref(model), [trained[p] for p in suspects])
        self._traps = [(nodes[p], nodes[p].register_prehook(refuse)) for p in suspects]
        self._nodes |= {p: nodes[p] for p in averaged & nodes.keys()}
        self._passed = _Snapshot(model, trained, arrived)


def _refuse(model: "weakref.ref[DistributedDataParallel]", names: list[str], new: Any) -> None:
    if new[0] is None or model() is None:
        return
    listed = ", ".join(names[:_NAMED]) + ", ..." * (len(names) > _NAMED)
    fault = (
        f"a parameter ({listed}) was added, replaced, cast or unfrozen after the model was "
        "wrapped in DistributedDataParallel, which will not average its gradient"
    )
    if model() not in lenient:
        raise RuntimeError(
            f"{fault}; wrap and compress the model again. If you average it yourself, add its name "
            "to model.parameters_to_ignore"
        )
    drift = "Unless the program does, the replicas drift apart, with or without qcomm"
    warnings.warn(f"{fault}. {drift}", RuntimeWarning, stacklevel=1)


class _Snapshot:
    """A cheap summary of a model that changes whenever a parameter gets a new autograd node."""

    def __init__(
        self, model: DistributedDataParallel, trained: Iterable[Tensor], arrived: Set[Tensor]
    ) -> None:
        self._modules, self._trained = list(model.module.modules()), list(trained)
        # The members are held so that their ids are not reused.
        self._members = _torch.modules.own_members(self._modules)
        self._parameters = [each for each in self._members if isinstance(each, Tensor)]
        self._summary = self._summarise(model, arrived)

    def holds(self, model: DistributedDataParallel, arrived: Set[Tensor]) -> bool:
        return self._summarise(model, arrived) == self._summary

    def _summarise(self, model: DistributedDataParallel, arrived: Set[Tensor]) -> object:
        return (
            (id(model.module), len(arrived), set(model.parameters_to_ignore)),
            list(map(id, _torch.modules.own_members(self._modules))),
            [each.requires_grad for each in self._parameters],
            [each.dtype for each in self._trained],
            [each.data_ptr() for each in self._trained],
        )


def _trained(model: DistributedDataParallel) -> dict[Tensor, str]:
    ignored = model.parameters_to_ignore
    return {
        parameter: name
        for name, parameter in model.module.named_parameters()
        if parameter.requires_grad
        and isinstance(parameter, nn.Parameter)  # not a stand-in, as from functional_call
        and name not in ignored
        and f".{name}" not in ignored  # DDP's name for one that the outermost module holds
    }
