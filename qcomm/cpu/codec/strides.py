"""Copy values between a tile and a tensor of any strides, by their row-major positions."""

import array
from typing import Any

import numba
import numpy as np
from torch import Tensor

from qcomm.cpu import jit
from qcomm.cpu.jit import pointer


def layout(tensor: Tensor) -> "array.array[int]":
    """Describe a tensor to `move`: its number of dimensions, then (size, stride), last first."""
    dims = [
        (size, stride)
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        if size > 1
    ]
    return array.array("q", [len(dims), *(number for dim in reversed(dims) for number in dim)])


@jit.helper
def move(side: Any, position: int, count: int, staging: int, gather: bool) -> None:
    """Copy `count` elements of a `tiles.Side`, from `position` on, to or from `staging`."""
    dims = pointer(side.layout, np.int64)
    size, step = dims[1], dims[2]  # of the last dimension
    itemsize = side.groups.nbytes
    while count:
        offset, rest = 0, position
        for dim in range(dims[0]):
            offset += rest % dims[2 * dim + 1] * dims[2 * dim + 2]
            rest //= dims[2 * dim + 1]
        run = min(count, size - position % size)
        address = side.address + offset * itemsize
        if itemsize == 2:
            _copy(pointer(address, np.int16), step, pointer(staging, np.int16), run, gather)
        elif itemsize == 4:
            _copy(pointer(address, np.int32), step, pointer(staging, np.int32), run, gather)
        else:
            _copy(pointer(address, np.int64), step, pointer(staging, np.int64), run, gather)
        position, count, staging = position + run, count - run, staging + run * itemsize


@numba.njit(inline="always")
def _copy(strided: Any, step: int, dense: Any, count: int, gather: bool) -> None:
    if gather:
        for i in range(count):
            dense[i] = strided[i * step]
    else:
        for i in range(count):
            strided[i * step] = dense[i]
