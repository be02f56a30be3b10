"""Launch the lossless code's kernels. Sizes, strides and addresses never select a kernel."""

import functools
from typing import Any

import torch
import triton
from torch import Tensor

from qcomm.formats.lossless import SIZE, Words
from qcomm.triton import INTERPRETED
from qcomm.triton.lossless.checksums import checksum_kernel
from qcomm.triton.lossless.decoder import decode_kernel
from qcomm.triton.lossless.encoder import measure_kernel, write_kernel
from qcomm.triton.runtime import launch, power_of_two

MAX_PROGRAMS = 2**23 - 1  # per launch: AMD allows fewer than 2**32 threads in a grid

_INTERPRETED_GROUPS = 1024  # the interpreter's run time grows with the number of programs
_CHECKSUM_WORDS = 2**16 if INTERPRETED else 2**13  # for each program

_OPTIONS = {"sanitize_overflow": False}  # masks and hashes wrap on purpose, under TRITON_DEBUG too


def measure(x: Tensor, base: Tensor | None, table: Tensor, words: Words) -> None:
    _over_groups(measure_kernel, x, words, x, *_base_or(base, x), table)


def write(x: Tensor, base: Tensor | None, table: Tensor, body: Tensor, words: Words) -> None:
    if len(body):
        inputs = x, *_base_or(base, x), table, _ends(table)
        _over_groups(write_kernel, x, words, *inputs, body, len(body))


def decode(messages: Tensor, base: Tensor | None, out: Tensor, words: Words) -> None:
    ends = _ends(messages[:, : words.groups(out.shape[1])])
    base, has_base = _base_or(base, out)
    tensors = messages, ends, base, out
    strides = messages.stride(0), base.stride(0), out.stride(0)
    _over_groups(decode_kernel, out, words, *tensors, *strides, messages.shape[1], has_base)


def checksum(rows: Tensor) -> Tensor:
    sums, length = rows.new_zeros(len(rows), dtype=torch.int64), rows.shape[1]
    programs = len(rows) * -(-length // _CHECKSUM_WORDS)
    arguments = length, rows, rows.stride(0), sums, _CHECKSUM_WORDS
    _launch(checksum_kernel, rows, programs, 1, *arguments, num_warps=8)
    return sums


def _base_or(base: Tensor | None, unread: Tensor) -> tuple[Tensor, int]:
    """Return a kernel's `base` and `has_base`. None would take kernels of its own."""
    return (unread, 0) if base is None else (base, 1)


def _ends(tables: Tensor) -> Tensor:
    """Return the running sum of all the sizes. torch scans one long row faster than several."""
    sizes = tables.new_empty(tables.shape, dtype=torch.int64)
    return torch.bitwise_and(tables, SIZE, out=sizes).view(-1).cumsum_(0)


def _over_groups(kernel: Any, rows: Tensor, words: Words, *arguments: Any) -> None:
    length = rows.shape[-1]
    total = rows.numel() // length * words.groups(length)
    each = _groups_per_program(total)
    _launch(kernel, rows, total, each, total, length, *arguments, *words, each, num_warps=1)


def _launch(kernel: Any, rows: Tensor, total: int, each: int, *args: Any, num_warps: int) -> None:
    """Give a program `each` of `total` parts. A kernel first takes its launch's first part."""
    for first in range(0, total, MAX_PROGRAMS * each):
        grid = (min(-((first - total) // each), MAX_PROGRAMS),)
        launch(kernel, grid, rows.get_device(), first, *args, num_warps=num_warps, **_OPTIONS)


def _groups_per_program(total: int) -> int:
    if INTERPRETED:
        return min(power_of_two(total), _INTERPRETED_GROUPS)
    return _warp_size(triton.runtime.driver.active.get_current_device()) // 32


@functools.cache
def _warp_size(current_device: int) -> int:
    return triton.runtime.driver.active.get_current_target().warp_size
