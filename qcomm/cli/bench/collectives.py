"""The collectives that are timed: torch's function and qcomm's, and the shapes that they take."""

from collections.abc import Callable
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

import qcomm
from qcomm.comm.link import all_gather_single, reduce_scatter_single
from qcomm.formats import Format


class Collective(NamedTuple):
    """Both functions take (output, input), and `ours` also takes `format`.

    A collective's size is that of its *whole* tensor, which has one *share* for each rank.
    """

    name: str
    theirs: Callable[[Tensor, Tensor], object]
    ours: Callable[..., object]
    sums: bool = False
    in_place: bool = False  # the output is the input
    whole_input: bool = True
    same_output: bool = False  # every rank gets the same whole tensor, and not shares of its own

    @property
    def passes(self) -> int:
        """The times that a value travels between ranks, and so is quantized."""
        return 2 if self.sums and self.same_output else 1

    def lengths(self, share: int, ranks: int) -> tuple[int, int]:
        """Return the lengths of the output and the input."""
        whole_output = self.same_output or not self.sums
        return share * (ranks if whole_output else 1), share * (ranks if self.whole_input else 1)


def _their_all_reduce(output: Tensor, _: Tensor) -> None:
    dist.all_reduce(output)


def _our_all_reduce(output: Tensor, _: Tensor, format: str | Format) -> None:
    qcomm.all_reduce(output, format=format)


_ALL = (
    Collective(
        "all_reduce", _their_all_reduce, _our_all_reduce, sums=True, in_place=True, same_output=True
    ),
    Collective("reduce_scatter", reduce_scatter_single, qcomm.reduce_scatter_tensor, sums=True),
    Collective(
        "all_gather",
        all_gather_single,
        qcomm.all_gather_into_tensor,
        whole_input=False,
        same_output=True,
    ),
    Collective("all_to_all", dist.all_to_all_single, qcomm.all_to_all_single),
)
COLLECTIVES = {each.name: each for each in _ALL}
