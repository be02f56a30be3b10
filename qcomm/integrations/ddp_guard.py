"""Refuse a parameter that DDP would not average, which would let the replicas drift in silence.

DDP hooks the autograd node of each parameter that needs a gradient as it wraps the model. It never
learns of a later parameter, nor of the new node that a cast or a parametrisation gives an old one.
"""

from collections.abc import Set

from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from qcomm import _torch_ddp

_NAMED = 4  # the most parameters that an error names


class Guard:
    def __init__(self, model: DistributedDataParallel) -> None:
        # Of every parameter that has been seen to need a gradient.
        self._nodes: dict[Tensor, Node] = {p: get_gradient_edge(p).node for p in _trained(model)}
        self._passed: object = None  # a summary of the parameters, as they last passed the check

    def check(self, model: DistributedDataParallel, arrived: Set[Tensor]) -> None:
        """`arrived` are those that the hook has had. This must not run inside it."""
        trained = _trained(model)
        # Finding a node takes far longer than noticing the changes that come with a new one.
        summary = len(arrived), [(n, id(p), p.dtype, p.data_ptr()) for p, n in trained.items()]
        if summary == self._passed:
            return

        wrapped, count = _torch_ddp.wrapped_parameters(model)
        nodes = {parameter: get_gradient_edge(parameter).node for parameter in trained}
        hooked = self._nodes if _torch_ddp.hooks_autograd_nodes(model) else {}
        renewed = {p for p, node in nodes.items() if hooked.get(p, node) is not node}
        suspects = [p for p in trained if p not in wrapped or p in renewed]
        if not suspects and len(nodes.keys() | (wrapped & arrived)) > count:
            suspects = [p for p in trained if p not in self._nodes]
            suspects = suspects or [p for p in trained if p not in arrived]
        if suspects:
            names = [trained[parameter] for parameter in suspects]
            listed = ", ".join(names[:_NAMED]) + ", ..." * (len(names) > _NAMED)
            raise RuntimeError(
                f"a parameter ({listed}) was added, replaced, cast or unfrozen after the model was "
                "wrapped in DistributedDataParallel, which will not average its gradient; wrap and "
                "compress the model again. If you average it yourself, add its name to "
                "model.parameters_to_ignore"
            )
        self._nodes |= nodes
        self._passed = summary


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
