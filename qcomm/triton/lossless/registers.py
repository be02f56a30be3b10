"""Move a group between memory, where accesses are coalesced, and the threads that own its words.

A thread keeps its 32 words in 16 *registers*, of which number i holds words i and i + 16. In
memory a group's words are PLACES apart, because each value has a word in PLACES groups.
"""

import triton
import triton.language as tl

from qcomm.triton.codec.payloads import unsigned
from qcomm.triton.lossless.groups import GROUP, Group, thread_in_group
from qcomm.triton.lossless.planes import Body, anywhere
from qcomm.triton.lossless.slices import Slices, repeat


@triton.jit
def load(row: tl.tensor, group: Group, PLACES: tl.constexpr, WIDE: tl.constexpr) -> Slices:
    """Words past the row's end are zero. WIDE allows reading the values' other words too."""
    start = row + group.offset
    if _is_wide(start, group, PLACES) & WIDE:
        if PLACES == 1:
            pairs = tl.load(_aligned(start, tl.uint32) + _indices(start, 16))
        else:
            values = tl.load(_aligned(start, unsigned(2 * PLACES)) + _indices(start, 32))
            pairs = _pair_up(values >> (16 * group.place)[:, None])
    else:
        at, is_real = _each_word(start, group, PLACES)
        pairs = _pair_up(tl.reshape(tl.load(at, is_real, 0), (start.numel, 32)))
    return _to_registers(pairs)


@triton.jit
def load_base(
    row: tl.tensor, has_base: tl.tensor, group: Group, PLACES: tl.constexpr, WIDE: tl.constexpr
) -> Slices:
    registers = repeat(tl.full(group.numel.shape, 0, tl.uint32), 16)
    if has_base != 0:
        registers = load(row, group, PLACES, WIDE)
    return registers


@triton.jit
def store(row: tl.tensor, group: Group, registers: Slices, PLACES: tl.constexpr) -> None:
    start, pairs = row + group.offset, _from_registers(registers)
    if _is_wide(start, group, PLACES) & (PLACES == 1):
        tl.store(_aligned(start, tl.uint32) + _indices(start, 16), pairs)
    else:
        at, is_real = _each_word(start, group, PLACES)
        words = tl.interleave(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
        tl.store(at, tl.reshape(words, at.shape), is_real)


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
def _is_wide(start: tl.tensor, group: Group, PLACES: tl.constexpr) -> tl.tensor:
    """Return whether the program's groups all have 1,024 whole values, aligned to 16 bytes."""
    is_short = group.rest < GROUP * PLACES
    return ~anywhere(is_short | (start.to(tl.int64) & 15 != 0))


@triton.jit
def _aligned(start: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`dtype` is wider than a word. Triton 3.8 drops a cast that changes nothing, and its hint."""
    return tl.multiple_of(start.to(tl.pointer_type(dtype)), 16)[:, None]


@triton.jit
def _each_word(
    start: tl.tensor, group: Group, PLACES: tl.constexpr
) -> "tuple[tl.tensor, tl.tensor]":
    """Return flat addresses and their mask. Given two axes, Triton 3.6 coalesces the wrong one."""
    # Added apart, the threads' offsets compile into constants, which take no registers.
    own = start + group.place + thread_in_group(start) * (32 * PLACES)
    at = own[:, None] + tl.arange(0, 32)[None, :] * PLACES
    is_real = _indices(start, 32) < group.numel[:, None]
    return tl.reshape(at, (at.numel,)), tl.reshape(is_real, (at.numel,))


@triton.jit
def _indices(like: tl.tensor, EACH: tl.constexpr) -> tl.tensor:
    """Return [threads, EACH] indices, which give each thread of a group EACH consecutive ones."""
    return thread_in_group(like)[:, None] * EACH + tl.arange(0, EACH)[None, :]


@triton.jit
def _pair_up(words: tl.tensor) -> tl.tensor:
    low, high = tl.split(tl.reshape(words.to(tl.uint16), (words.shape[0], 16, 2)))
    return high.to(tl.uint32) << 16 | low


@triton.jit
def _to_registers(pairs: tl.tensor) -> Slices:
    """Take apart [threads, 16] pairs of neighbouring words."""
    columns = _unstack(tl.trans(pairs))
    registers: Slices = ()
    for word in tl.static_range(16):
        registers += (_halves(columns[word // 2], columns[word // 2 + 8], word % 2),)
    return registers


@triton.jit
def _from_registers(registers: Slices) -> tl.tensor:
    columns: Slices = ()
    for word in tl.static_range(0, 32, 2):
        columns += (_halves(registers[word % 16], registers[word % 16 + 1], word // 16),)
    return tl.trans(_stack(columns))


@triton.jit
def _halves(a: tl.tensor, b: tl.tensor, UPPER: tl.constexpr) -> tl.tensor:
    """Pair the lower halves of `a` and `b`, or their upper halves."""
    return a >> 16 | b & 0xFFFF0000 if UPPER else a & 0xFFFF | b << 16


# Triton spreads a tensor's last axis over threads. `_unstack` and `_stack` keep the threads on that
# axis, so that words pass between threads only once, next to the load or the store.
@triton.jit
def _unstack(rows: tl.tensor) -> Slices:
    if rows.shape[0] == 1:
        parts = (tl.reshape(rows, (rows.numel,)),)
    else:
        halves = tl.reshape(rows, (2, rows.shape[0] // 2, rows.shape[1]))
        first, second = tl.split(tl.permute(halves, (1, 2, 0)))
        parts = _unstack(first) + _unstack(second)
    return parts


@triton.jit
def _stack(parts: Slices) -> tl.tensor:
    if len(parts) == 1:
        rows = parts[0][None, :]
    else:
        halves = tl.join(_stack(parts[: len(parts) // 2]), _stack(parts[len(parts) // 2 :]))
        rows = tl.reshape(tl.permute(halves, (2, 0, 1)), (len(parts), parts[0].numel))
    return rows
