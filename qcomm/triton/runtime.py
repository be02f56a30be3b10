"""Launch a kernel, and relaunch it without Triton's argument binding and cache lookup."""

from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

from qcomm.triton import INTERPRETED


def launch(
    kernel: Any, grid: tuple[int, ...], device: int, *args: Any, **options: Any
) -> Callable[..., None]:
    """Queue `kernel` on the current stream of `device`, a tensor's `get_device()`.

    Returns a function that does so again, with other tensors in place of those in `args`, in
    order. It reads only their addresses and checks nothing: each must have the dtype, the device
    and the address modulo 16 of the one that it replaces. It keeps no tensor alive.
    """
    compiled = _run(kernel, grid, device, args, options)
    places = [place for place, value in enumerate(args) if isinstance(value, Tensor)]
    kept = list(args)
    for place in places:
        kept[place] = None

    def slowly(*tensors: Tensor) -> None:
        values = kept.copy()
        for place, tensor in zip(places, tensors, strict=True):
            values[place] = tensor
        _run(kernel, grid, device, values, options)

    if INTERPRETED or device < 0:
        return slowly

    # Indexing a compiled kernel gives Triton's own launcher, which calls a profiler's hooks. It
    # takes a grid of three dimensions, and every parameter by position, the constants too.
    start = compiled[(*grid, 1, 1)[:3]]
    template = kept + [options.get(each.name, each.default) for each in kernel.params[len(args) :]]
    current_stream = triton.runtime.driver.active.get_current_stream
    current_device = torch.accelerator.current_device_index

    def again(*tensors: Tensor) -> None:
        if current_device() != device:
            return slowly(*tensors)
        values = template.copy()
        for index, place in enumerate(places):
            values[place] = tensors[index].data_ptr()  # a tensor would cost a driver query
        start(*values, stream=current_stream(device))

    return again


def _run(kernel: Any, grid: tuple[int, ...], device: int, args: Any, options: Any) -> Any:
    """Launch on `device`. Triton alone would use the current device, wherever the tensors are."""
    if INTERPRETED:
        import numpy as np  # imported here, since only the interpreter needs NumPy

        with np.errstate(all="ignore"):  # a GPU overflows and makes NaN without a warning
            return kernel.run(*args, grid=grid, warmup=False, **options)
    if device < 0 or device == torch.cuda.current_device():
        return kernel.run(*args, grid=grid, warmup=False, **options)
    with torch.cuda.device(device):
        return kernel.run(*args, grid=grid, warmup=False, **options)


def power_of_two(least: int) -> int:
    """Round up to a power of two. `triton.next_power_of_2` takes microseconds on the host."""
    return 1 << (least - 1).bit_length()
