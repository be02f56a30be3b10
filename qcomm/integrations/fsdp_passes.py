"""Find where an FSDP2 backward pass ends, and whether its gradients overflowed on any rank."""

import warnings
import weakref
from collections.abc import Sequence

from torch import Tensor, nn

from qcomm import _torch
from qcomm._torch.fsdp import ShardedGroup
from qcomm.integrations.fsdp_collectives import ReduceScatter
from qcomm.training import overflow
from qcomm.training.gradients import Reducer
from qcomm.training.steps import Steps


class Passes:
    """A pass ends once every group that reduced in it has finished."""

    def __init__(
        self, reducer: Reducer, steps: Steps, model: nn.Module, groups: Sequence[ShardedGroup]
    ) -> None:
        self._reducer, self._steps, self._groups = reducer, steps, groups
        self._model_to_search: weakref.ref[nn.Module] | None = weakref.ref(model)
        self._unfinished: set[ReduceScatter] = set()
        sharded = {parameter: None for group in groups for parameter in group.parameters}
        self._ignored = [parameter for parameter in model.parameters() if parameter not in sharded]
        self._levels = overflow.levels_of(dict.fromkeys(each.device_mesh for each in sharded))

    def begin(self, scatter: ReduceScatter, indices: list[int]) -> None:
        self._steps.before_gradients()
        self._reducer.begin_pass(scatter.sharded.device)
        self._unfinished.add(scatter)
        scatter.expect(indices)

    def finish(self, scatter: ReduceScatter) -> None:
        self._unfinished.discard(scatter)
        if self._unfinished or not self._reducer.in_pass:
            return
        # FSDP may yet reduce a module whose inputs needed no gradient.
        if _torch.autograd.in_backward():
            _torch.autograd.after_backward(self._end)
        else:  # as in a pipeline's schedule
            self._end()

    def _end(self) -> None:
        if self._reducer.in_pass and not self._unfinished:
            self._reducer.end_pass(self._overflowed() if self._reducer.residuals else None)
            self._steps.after_pass()
            self._warn_of_later_sharding()

    def _overflowed(self) -> Tensor:
        """The accumulated gradients also show an overflow in an earlier microbatch."""
        gradients = [gradient for group in self._groups for gradient in group.gradients]
        others = [each.grad for each in self._ignored if each.grad is not None]
        gradients += [each.to_local() if hasattr(each, "to_local") else each for each in others]
        return overflow.on_any_rank(
            overflow.in_any(gradients, self._groups[0].device), self._levels
        )

    def _warn_of_later_sharding(self) -> None:
        """Search the model once, after its first pass."""
        model = self._model_to_search() if self._model_to_search else None
        self._model_to_search = None
        later = 0 if model is None else len(_torch.fsdp.sharded_groups(model)) - len(self._groups)
        if later > 0:
            warnings.warn(
                f"qcomm does not compress {later} modules that were sharded after compress_fsdp; "
                "call it after the last fully_shard",
                RuntimeWarning,
                stacklevel=2,
            )
