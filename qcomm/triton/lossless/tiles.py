"""Move words between memory, where accesses are coalesced, and the threads that own them.

A *tile* is the PLACES groups that hold the words of 1,024 values. A thread keeps its words of a
group in 16 registers, where number i holds words i and i + 16, and those of a tile group by group.
"""

import triton
import triton.language as tl

from qcomm.formats import lossless
from qcomm.triton.codec.words import log2
from qcomm.triton.lossless.planes import Body, anywhere
from qcomm.triton.lossless.slices import Slices, repeat

GROUP = tl.constexpr(lossless.GROUP)


@triton.jit
def locate(
    first: tl.tensor, tiles: tl.tensor, length: tl.tensor, PLACES: tl.constexpr, TILES: tl.constexpr
) -> "tuple[tl.tensor, ...]":
    """Return each thread's row, its tile in that row, and the number of words in the tile.

    The launch starts at tile `first` of `tiles`, and each row has `length` words.
    """
    number = first + tl.program_id(0) * TILES + tl.arange(0, 32 * TILES) // 32
    per_row = tl.cdiv(length, GROUP * PLACES).to(tl.uint32)
    row, tile = number.to(tl.uint32) // per_row, number.to(tl.uint32) % per_row
    count = tl.minimum(length - tile.to(tl.int64) * (GROUP * PLACES), GROUP * PLACES)
    return row.to(tl.int64), tile.to(tl.int64), tl.where(number < tiles, count.to(tl.int32), 0)


@triton.jit
def thread_in_group(like: tl.tensor) -> tl.tensor:
    return tl.arange(0, like.numel) % 32


@triton.jit
def load_tile(start: tl.tensor, count: tl.tensor, PLACES: tl.constexpr) -> Slices:
    """Load the `count` words at `start`, and fill the rest of the tile with zeros."""
    if _is_wide(start, count, PLACES):
        pairs = tl.load(_wide(start, PLACES))
    else:
        index = _indices(count, 32 * PLACES)
        words = tl.load(start[:, None] + index, index < count[:, None], 0).to(tl.uint16)
        low, high = tl.split(tl.reshape(words, (count.numel, 16 * PLACES, 2)))
        pairs = high.to(tl.uint32) << 16 | low
    return _to_registers(pairs)


@triton.jit
def store_tile(start: tl.tensor, count: tl.tensor, registers: Slices) -> None:
    PLACES: tl.constexpr = len(registers) // 16
    pairs = _from_registers(registers)
    if _is_wide(start, count, PLACES):
        tl.store(_wide(start, PLACES), pairs)
    else:
        index = _indices(count, 32 * PLACES)
        words = tl.interleave(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
        tl.store(start[:, None] + index, words, index < count[:, None])


@triton.jit
def load_raw(body: Body) -> Slices:
    address, size = body
    index = _indices(size, 16)
    return _to_registers(tl.load(address[:, None] + index, index < size[:, None], 0).to(tl.uint32))


@triton.jit
def store_raw(body: Body, registers: Slices) -> None:
    address, size = body
    index, pairs = _indices(size, 16), _from_registers(registers).to(tl.int32)
    tl.store(address[:, None] + index, pairs, index < size[:, None])


@triton.jit
def _is_wide(start: tl.tensor, count: tl.tensor, PLACES: tl.constexpr) -> tl.tensor:
    """Return whether the program's tiles are all whole, and start at multiples of 16 bytes."""
    return not anywhere(start.to(tl.int64).to(tl.int32) & 15 | count ^ GROUP * PLACES)


@triton.jit
def _wide(start: tl.tensor, PLACES: tl.constexpr) -> tl.tensor:
    pairs = tl.multiple_of(start.to(tl.pointer_type(tl.uint32)), 16)
    return pairs[:, None] + _indices(start, 16 * PLACES)


@triton.jit
def _indices(like: tl.tensor, EACH: tl.constexpr) -> tl.tensor:
    """Return [threads, EACH] indices, which give each thread of a group EACH consecutive ones."""
    return thread_in_group(like)[:, None] * EACH + tl.arange(0, EACH)[None, :]


@triton.jit
def _to_registers(pairs: tl.tensor) -> Slices:
    """Take apart [threads, 16 * PLACES] pairs of words, which are in the order of memory."""
    PLACES: tl.constexpr = pairs.shape[1] // 16
    columns = (pairs,)
    for _ in tl.static_range(log2(16 * PLACES)):
        evens, odds = (), ()
        for index in tl.static_range(len(columns)):
            even, odd = tl.split(
                tl.reshape(columns[index], (pairs.shape[0], 16 * PLACES // len(columns) // 2, 2))
            )
            evens, odds = evens + (even,), odds + (odd,)
        columns = evens + odds
    registers = ()
    for index in tl.static_range(16 * PLACES):
        registers += (
            tl.reshape(
                _halves(
                    columns[(index % 16 * PLACES + index // 16) // 2],
                    columns[(index % 16 * PLACES + index // 16) // 2 + 8 * PLACES],
                    (index % 16 * PLACES + index // 16) % 2,
                ),
                (pairs.shape[0],),
            ),
        )
    return registers


@triton.jit
def _from_registers(registers: Slices) -> tl.tensor:
    PLACES: tl.constexpr = len(registers) // 16
    columns = ()
    for word in tl.static_range(0, 32 * PLACES, 2):
        columns += (
            _halves(
                registers[word % PLACES * 16 + word // PLACES % 16],
                registers[(word + 1) % PLACES * 16 + (word + 1) // PLACES % 16],
                word // (16 * PLACES),
            )[:, None],
        )
    for _ in tl.static_range(log2(16 * PLACES)):
        joined = ()
        for index in tl.static_range(len(columns) // 2):
            joined += (tl.interleave(columns[index], columns[index + len(columns) // 2]),)
        columns = joined
    return columns[0]


@triton.jit
def _halves(a: tl.tensor, b: tl.tensor, UPPER: tl.constexpr) -> tl.tensor:
    """Pair the lower halves of `a` and `b`, or their upper halves."""
    return a >> 16 | b & 0xFFFF0000 if UPPER else a & 0xFFFF | b << 16


@triton.jit
def load_base(
    start: tl.tensor, count: tl.tensor, has_base: tl.tensor, PLACES: tl.constexpr
) -> Slices:
    registers = repeat(tl.full(count.shape, 0, tl.uint32), 16 * PLACES)
    if has_base != 0:
        registers = load_tile(start, count, PLACES)
    return registers
