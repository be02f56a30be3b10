"""One kernel launch in a norm's plan, cached so that it is cheap to repeat."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from qcomm.triton.runtime import launch

_ON_AMD = torch.version.hip is not None  # AMD's grid limit counts threads, not programs


class Step:
    """A kernel with its grid and scalar arguments bound. `run` takes the leading tensors, or Nones.

    The first run goes through Triton, which finds or compiles the code. Later runs relaunch it.
    """

    def __init__(self, kernel: Any, programs: int, *numbers: float, **options: Any) -> None:
        self._kernel, self._programs = kernel, programs
        # An FMA fused into a cross-thread reduction leaves the threads with different totals, and
        # any one of them may be stored.
        self._numbers, self._options = numbers, {**options, "enable_fp_fusion": False}
        self._repeat: tuple[Callable[..., None], Callable[..., Any]] | None = None

    def run(self, *tensors: Any) -> None:
        if self._repeat:
            again, present = self._repeat
            again(*present(tensors))
            return
        # A warp has 64 threads on AMD.
        most = (2**32 - 1) // (64 * self._options["num_warps"]) if _ON_AMD else 2**31 - 1
        if self._programs > most:
            raise ValueError(
                f"this norm needs {self._programs} programs, and the GPU takes {most}; "
                "split the batch"
            )
        places = [place for place, tensor in enumerate(tensors) if tensor is not None]
        grid, device = (self._programs,), tensors[places[0]].get_device()
        again = launch(self._kernel, grid, device, *tensors, *self._numbers, **self._options)
        self._repeat = again, operator.itemgetter(*places)  # two or more places, so a tuple
