"""Note what each of DDP's gradients held before this rank's own backward passes were added to it.

Without `no_sync`, that is the average of the earlier microbatches, which must not be rounded again;
see `collectives/accumulation.py`. It is copied just before autograd first adds to it, so it is what
the user left there, by whatever means. A job that sets its gradients to None copies nothing.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge
from torch.utils.hooks import RemovableHandle

from qcomm.distributed.api import never_compiled
from qcomm.integrations.ddp_parameters import bucket_layout
from qcomm.training.accumulation import ROW_BYTES, checksum


class Accumulation:
    """`starts_step` runs before each gradient is added to, and says if the step has had no sum."""

    def __init__(self, starts_step: Callable[[], bool]) -> None:
        self._starts_step = starts_step
        self.syncs = False  # whether a forward pass has said that the coming backward pass reduces
        # A node lasts only while it is held.
        self._hooks: dict[Tensor, tuple[Node, RemovableHandle]] = {}
        self._earlier: dict[Tensor, Tensor | None] = {}  # of those added to since their last bucket
        self._expected: dict[Tensor, Tensor] = {}  # checksums, after a pass under `no_sync`

    def watch(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            if parameter not in self._hooks and parameter.requires_grad:
                node = get_gradient_edge(parameter).node
                hook = functools.partial(_before_adding, weakref.ref(self), parameter)
                self._hooks[parameter] = node, node.register_prehook(hook)

    def take(self, parameters: Sequence[Tensor], bucket: Tensor, packed: bool) -> Tensor | None:
        """The earlier values of a bucket's gradients, laid out as it is, unless all are zeros."""
        found = []
        for parameter in parameters:
            if parameter in self._hooks:
                self._note(parameter)  # this rank's pass may not have reached it
            found.append(self._earlier.pop(parameter, None))
        self.watch(parameters)
        if all(each is None for each in found):
            return None

        flat = bucket.new_zeros(len(bucket) + -len(bucket) % (ROW_BYTES // bucket.element_size()))
        start = 0
        for parameter, earlier in zip(parameters, found, strict=True):
            like = bucket_layout(parameter, packed)
            if earlier is not None:
                earlier = torch.view_as_real(earlier) if earlier.is_complex() else earlier
                flat.as_strided(like.shape, like.stride(), start).copy_(earlier)
            start += like.numel()
        return flat

    def before_adding(self, parameter: Tensor, new: Tensor | None) -> None:
        if self._starts_step() and not self.syncs:
            self._earlier[parameter] = None  # what a new step starts from is not worth holding
        self._note(parameter)
        gradient = parameter.grad
        if not self.syncs and self._earlier[parameter] is not None and gradient is not None:
            self._expected[parameter] = _checksum(gradient if new is None else gradient + new)

    def forget(self) -> None:
        """Drop what was noted of gradients whose buckets were never taken."""
        self._earlier, self._expected = {}, {}

    def close(self) -> None:
        for _, handle in self._hooks.values():
            handle.remove()
        self._hooks = {}
        self.forget()

    def _note(self, parameter: Tensor) -> None:
        gradient, expected = parameter.grad, self._expected.pop(parameter, None)
        if gradient is None or gradient.is_sparse:
            self._earlier[parameter] = None
        elif parameter not in self._earlier:
            is_zero = gradient.is_cpu and not gradient.count_nonzero()
            self._earlier[parameter] = None if is_zero else gradient.detach().clone()
        elif expected is not None and (earlier := self._earlier[parameter]) is not None:
            earlier.masked_fill_(_checksum(gradient) != expected, 0)  # the user has changed it


@never_compiled
def _before_adding(owner: "weakref.ref[Accumulation]", parameter: Tensor, new: Any) -> None:
    if (accumulation := owner()) is not None:
        accumulation.before_adding(parameter, new[0])


def _checksum(gradient: Tensor) -> Tensor:
    return checksum(gradient.detach().flatten().clone())  # a copy starts at a whole word
