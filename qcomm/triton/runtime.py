"""What the codec and norm launchers share."""

from typing import Any

import torch

from qcomm.triton import INTERPRETED


def launch(kernel: Any, grid: tuple[int, ...], device: int, *args: Any, **options: Any) -> None:
    """Queue `kernel` on the current stream of `device`, a tensor's `get_device()`.

    Triton itself launches on the current device, wherever the tensors are.
    """
    if INTERPRETED:
        import numpy as np  # a machine that runs the kernels on a GPU can do without it

        with np.errstate(all="ignore"):  # a GPU overflows and makes NaN without a warning
            kernel.run(*args, grid=grid, warmup=False, **options)
    elif device < 0 or device == torch.cuda.current_device():
        kernel.run(*args, grid=grid, warmup=False, **options)
    else:
        with torch.cuda.device(device):
            kernel.run(*args, grid=grid, warmup=False, **options)


def power_of_two(least: int) -> int:
    """The first from `least` up. Triton's own function takes microseconds on the host."""
    return 1 << (least - 1).bit_length()
