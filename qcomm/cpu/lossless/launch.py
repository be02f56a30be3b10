"""Launch the lossless kernels. Each is compiled once, and takes the dtype's layout at run time."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from qcomm.cpu import jit, threads
from qcomm.cpu.lossless import checksums, tiles
from qcomm.cpu.simd.vector import I64
from qcomm.formats.lossless import Words


def measure(x: Tensor, base: Tensor | None, table: Tensor, words: Words) -> None:
    _walk(tiles.measure, 1, x.numel(), words, x.data_ptr(), _address(base), table.data_ptr())


def write(x: Tensor, base: Tensor | None, table: Tensor, body: Tensor, words: Words) -> None:
    addresses = x.data_ptr(), _address(base), table.data_ptr(), body.data_ptr()
    _walk(tiles.write, 1, x.numel(), words, *addresses)


def decode(messages: Tensor, base: Tensor | None, out: Tensor, words: Words) -> None:
    rows, length = out.shape
    of_messages = messages.data_ptr(), messages.stride(0), messages.shape[1]
    of_base = (0, 0) if base is None else (base.data_ptr(), base.stride(0))
    _walk(tiles.decode, rows, length, words, *of_messages, *of_base, out.data_ptr(), out.stride(0))


def checksum(rows: Tensor) -> Tensor:
    height, count = rows.shape
    totals = rows.new_zeros(height, dtype=torch.int64)
    arguments = (count, rows.data_ptr(), rows.stride(0), totals.data_ptr())
    _launch(checksums.add_up, height * -(-count // checksums.PIECE), height * count, arguments)
    return totals


def _address(base: Tensor | None) -> int:
    return 0 if base is None else base.data_ptr()


def _walk(body: jit.Staged, rows: int, length: int, words: Words, *arguments: int) -> None:
    count = rows * words.groups(length) // words.per_value
    _launch(body, count, rows * length, (*arguments, length, *words))


def _launch(body: jit.Staged, items: int, values: int, arguments: tuple[int, ...]) -> None:
    """Share `items` among threads, each of which runs `body(first, last, *arguments)`."""
    kernel = _kernel(body, 2 + len(arguments))
    threads.run(lambda first, last: kernel((first, last, *arguments)), items, values)


@functools.cache
def _kernel(body: jit.Staged, parameters: int) -> Callable[[tuple[int, ...]], None]:
    return jit.kernel(f"lossless {body.__name__}", body, [I64] * parameters)
