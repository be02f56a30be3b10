"""Quantize only what is new in a bucket that also holds the average of earlier backward passes.

Without `no_sync`, quantizing that average again in each pass would make the error grow with the
number of passes. So `Accumulation` copies each gradient just before autograd first adds to it, and
`Earlier` takes the copy out of the bucket for the all-reduce. A job that sets its gradients to None
copies nothing.

That is right only if every rank takes out the same values, and the user may have changed them. So
ranks compare checksums, without the host waiting, and take out nothing unless all match.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge
from torch.utils.hooks import RemovableHandle

from qcomm._torch.compiler import never_compiled
from qcomm.comm import agreement
from qcomm.training import overflow
from qcomm.training.layout import bucket_layout

_WORDS = 1024  # 64-bit words in each row that a checksum folds into one word
_ROW_BYTES = 8 * _WORDS
_MIXERS = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D  # odd, with bits that look random
_UNSEEN: Any = object()  # in place of the copy of a gradient that no pass has reached


class Earlier(NamedTuple):
    """What this rank's bucket held before its own passes were added."""

    values: Tensor | None = None  # flat, with zeros after them; None stands for all zeros
    abstains: bool = False  # this rank's bucket is not averaged, so it agrees with any values
    share: float = 1  # the fraction of `values` in the bucket, if DDP has divided it already

    def vote(self, device: torch.device) -> Tensor | None:
        """Return a checksum and the number of abstentions, for `agreement.check` to add up."""
        if self.values is None and not (self.abstains or agreement.wanted(device)):
            return None
        vote = torch.zeros(2, dtype=torch.int64, device=device)
        if self.values is not None:
            vote[0] = _scrambled(checksum(self.values))
        elif self.abstains:
            vote[1].fill_(1)
        return vote

    @contextlib.contextmanager
    def taken_out(self, buffer: Tensor, vote: Tensor, totals: Tensor, ranks: int) -> Iterator[None]:
        """Subtract the values for the block, if the `totals` show that all votes equal this one."""
        values = cast(Tensor, self.values)[: len(buffer)]
        values.masked_fill_(totals[0] != (ranks - totals[1]) * vote[0], 0)
        buffer.sub_(values, alpha=self.share)
        yield
        buffer.add_(values)


class Accumulation:
    """Copies DDP's gradients before a backward pass adds to them.

    `starts_step()` runs before each gradient is added to. It returns whether this step has not yet
    had an all-reduce.
    """

    def __init__(self, starts_step: Callable[[], bool]) -> None:
        self._starts_step = starts_step
        self.syncs = False  # whether the coming backward pass reduces, as its forward pass said
        # These go by a parameter's id, since hashing a tensor calls Python. An autograd node, and
        # so its hook, lasts only while something holds it. A hook holds its parameter.
        self._hooks: dict[int, tuple[Node, RemovableHandle]] = {}
        self._earlier: dict[int, Tensor | None] = {}  # copies, until their bucket is taken
        self._expected: dict[int, Tensor] = {}  # gradients' checksums after a `no_sync` pass

    def watch(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            if id(parameter) not in self._hooks and parameter.requires_grad:
                node = get_gradient_edge(parameter).node
                hook = functools.partial(_before_adding, weakref.ref(self), parameter)
                self._hooks[id(parameter)] = node, node.register_prehook(hook)

    def take(
        self, parameters: Sequence[Tensor], bucket: Tensor, is_row_major: bool
    ) -> Tensor | None:
        """Return the copies of a bucket's gradients, laid out as it is; None if all are zeros."""
        pop = self._earlier.pop
        noted = [pop(id(parameter), _UNSEEN) for parameter in parameters]
        if all(each is None for each in noted):
            return None
        found = []
        for parameter, copy in zip(parameters, noted, strict=True):
            if copy is not _UNSEEN:
                self._earlier[id(parameter)] = copy
            if id(parameter) in self._hooks:
                self._note(parameter)  # this rank's pass may not have reached it
            found.append(pop(id(parameter), None))
        self.watch(parameters)
        if all(each is None for each in found):
            return None

        flat = bucket.new_zeros(len(bucket) + -len(bucket) % (_ROW_BYTES // bucket.element_size()))
        start = 0
        for parameter, earlier in zip(parameters, found, strict=True):
            like = bucket_layout(parameter, is_row_major)
            if earlier is not None:
                earlier = torch.view_as_real(earlier) if earlier.is_complex() else earlier
                flat.as_strided(like.shape, like.stride(), start).copy_(earlier)
            start += like.numel()
        return flat

    def before_adding(self, parameter: Tensor, new: Tensor | None) -> None:
        key = id(parameter)
        if self._starts_step() and not self.syncs:
            self._earlier[key] = None  # a new step starts from zeros, so make no copy
        self._note(parameter)
        gradient = parameter.grad
        if not self.syncs and self._earlier[key] is not None and gradient is not None:
            self._expected[key] = _gradient_checksum(gradient if new is None else gradient + new)

    def forget(self) -> None:
        """Drop what was noted of gradients whose buckets were never taken."""
        self._earlier, self._expected = {}, {}

    def close(self) -> None:
        for _, handle in self._hooks.values():
            handle.remove()
        self._hooks = {}
        self.forget()

    def _note(self, parameter: Tensor) -> None:
        key = id(parameter)
        gradient, expected = parameter.grad, self._expected.pop(key, None)
        if gradient is None or gradient.is_sparse:
            self._earlier[key] = None
        elif key not in self._earlier:
            is_zero = gradient.is_cpu and not overflow.peak(gradient.detach())
            self._earlier[key] = None if is_zero else gradient.detach().clone()
        elif expected is not None and (earlier := self._earlier[key]) is not None:
            earlier.masked_fill_(
                _gradient_checksum(gradient) != expected, 0
            )  # the user has changed it


@never_compiled
def _before_adding(owner: "weakref.ref[Accumulation]", parameter: Tensor, new: Any) -> None:
    if (accumulation := owner()) is not None:
        accumulation.before_adding(parameter, new[0])


def _gradient_checksum(gradient: Tensor) -> Tensor:
    return checksum(gradient.detach().flatten().clone())  # a copy starts at a whole word


def checksum(values: Tensor) -> Tensor:
    """Hash every bit of the flat `values`, and its place, into one int64. Zeros give 0."""
    while True:
        data = values.view(torch.uint8)
        if len(data) % _ROW_BYTES:
            data = torch.nn.functional.pad(data, (0, -len(data) % _ROW_BYTES))
        words = data.view(torch.int64).view(-1, _WORDS)
        values = (words >> 32).bitwise_xor_(words).mul_(_weights(words.device)).sum(1)
        if len(values) <= 1:
            return values.sum()


def _scrambled(word: Tensor) -> Tensor:
    """A checksum is nearly linear, so that of one rank could be the mean of unequal others."""
    for mixer in _MIXERS:
        word = (word >> 31).bitwise_xor_(word).mul_(mixer)
    return (word >> 31).bitwise_xor_(word)


def _weights(device: torch.device) -> Tensor:
    """The weights are made anew in each call, since a kept tensor would belong to one stream."""
    spread = torch.arange(1, _WORDS + 1, device=device).mul_(_MIXERS[0])
    return (spread >> 31).bitwise_xor_(spread).mul_(_MIXERS[1]).bitwise_or_(1)
