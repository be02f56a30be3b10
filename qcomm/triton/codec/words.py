"""Move a tile's groups in aligned 128-bit accesses, whatever their size and their address.

A tile's groups are one contiguous byte range. Its aligned 16-byte chunks move whole, and its two
ends in narrower pieces, so nothing outside it is touched. A `tl.gather` of 32-bit words maps chunks
to groups and back; on a flat tensor, that gather is staged through shared memory.

`payload` points to the first of `count` groups, and `F` is a `wire.Wire` with `staged` set.
"""

import triton
import triton.language as tl

from qcomm.triton.codec.payloads import unsigned

_THREADS = tl.constexpr(256)  # the most threads in a program: four 64-wide AMD warps


@triton.jit
def load_staged(
    payload: tl.tensor, count: tl.tensor, GROUPS: tl.constexpr, LANES: tl.constexpr, F: tl.constexpr
) -> "tuple[tl.tensor, tl.tensor]":
    """Load the code and the scale of each value in a tile. A thread gets SHARE words of codes."""
    WORDS: tl.constexpr = LANES * F.code_bits // 32
    VALUES: tl.constexpr = min(max(GROUPS * LANES // _THREADS, F.per_thread), LANES, 16)
    SHARE: tl.constexpr = VALUES * F.code_bits // 32
    SPARE: tl.constexpr = max(4 * WORDS - F.code_bytes, 0) + 8  # unused lanes, plus two words
    words, skew = load_words(payload, count, GROUPS * F.group_bytes + SPARE, F)

    start = skew + tl.arange(0, GROUPS)[:, None] * F.group_bytes + spread(GROUPS, WORDS // SHARE)
    code = (start >> 2) + SHARE * tl.arange(0, WORDS // SHARE)[None, :]
    for level in tl.static_range(log2(SHARE)):
        code = tl.interleave(code, code + (SHARE >> (level + 1)))
        start = tl.interleave(start, start)
    index = tl.join(code, (start + F.code_bytes) >> 2)
    low, high = tl.split(pick_words(words, tl.join(index, index + 1)))
    codes, scales = tl.split(_skip(low, high, tl.join(start, start) & 3))
    codes = codes.to(tl.int32)
    if F.scale_bytes < 8:
        scales = (scales & (256**F.scale_bytes - 1)).to(tl.int32)
    for level in tl.static_range(log2(32 // F.code_bits)):
        codes, scales = tl.interleave(codes, codes >> (16 >> level)), tl.interleave(scales, scales)
    return codes, scales


@triton.jit
def load_words(
    payload: tl.tensor, count: tl.tensor, ROOM: tl.constexpr, F: tl.constexpr
) -> "tuple[tl.tensor, tl.tensor]":
    """Load the chunks that cover the groups. Return (words, byte offset of the first group).

    At least ROOM bytes of `words` follow that offset.
    """
    skew = _low_bits(payload, F)
    return _load_chunks(payload - skew, skew, skew + count * F.group_bytes, 15 + ROOM), skew


@triton.jit
def store_staged(
    payload: tl.tensor, count: tl.tensor, words: tl.tensor, scales: tl.tensor, F: tl.constexpr
) -> None:
    """Store a tile's packed codes and its [groups, 1] scales."""
    SIZE: tl.constexpr = words.shape[0] * F.group_bytes
    # A tile is often just over a power of two; rounding that up would double the work.
    CHUNKS: tl.constexpr = power_of_two((SIZE * 4 // 5 + 15) // 16)
    table = _tabulate(words, scales, F)

    nbytes = count * F.group_bytes
    head = -_low_bits(payload, F) & 15
    chunks = tl.minimum(tl.maximum(nbytes - head, 0) >> 4, CHUNKS)
    chunk = tl.arange(0, CHUNKS)[:, None]
    word = 4 * chunk + tl.arange(0, 4)[None, :]
    at = tl.multiple_of((payload + head).to(tl.pointer_type(tl.uint32)), 16) + word
    tl.store(at, _look_up(table, head + 4 * word, F), chunk < chunks)

    # Store the bytes before and after the chunks, coalesced. Each end may have 15 unaligned bytes.
    PIECE: tl.constexpr = min(F.code_alignment, 4)
    byte = PIECE * tl.arange(0, power_of_two(max(SIZE - 16 * CHUNKS, 30)) // PIECE)
    byte += tl.where(byte < head, 0, 16 * chunks)
    at = (payload + byte).to(tl.pointer_type(unsigned(PIECE)))
    tl.store(at, _look_up(table, byte, F).to(unsigned(PIECE)), byte < nbytes)


@triton.jit
def _low_bits(payload: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Return the address modulo 16, masked so that the compiler knows which bits are zero."""
    return payload.to(tl.int64).to(tl.int32) & (16 - F.code_alignment)


@triton.jit
def _load_chunks(
    origin: tl.tensor, start: tl.tensor, stop: tl.tensor, REACH: tl.constexpr
) -> tl.tensor:
    """Load [chunks, 4] words that span REACH bytes from `origin`, reading only [start, stop)."""
    chunk = tl.arange(0, power_of_two(REACH) // 16)[:, None]
    word = 4 * chunk + tl.arange(0, 4)[None, :]
    at = tl.multiple_of(origin.to(tl.pointer_type(tl.uint32)), 16) + word
    words = tl.load(at, (16 * chunk >= start) & (chunk < stop >> 4))
    if (start | stop) & 15 != 0:  # if the payload is aligned, only the last tile gets here
        byte = tl.arange(0, 32)
        byte += tl.where(byte < 16, 0, (stop & -16) - 16)
        ends = tl.load(origin + byte, (byte >= start) & (byte < stop), 0).to(tl.uint32)
        ends = tl.sum(tl.reshape(ends << (8 * (byte & 3)).to(tl.uint32), (2, 4, 4)), 2)
        first, last = tl.split(tl.permute(ends, (1, 0)))
        words = tl.where(chunk == 0, first[None, :], words)
        words = tl.where(chunk == stop >> 4, last[None, :], words)
    return words


@triton.jit
def spread(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """Return zeros, one per thread, that pin the layout of whatever they are added to.

    Triton propagates a layout from a load or a reordering reshape, but not from a gather, which
    would scatter a group's values over threads. Literal zeros would be constant-folded away.
    """
    zeros = tl.arange(0, ROWS * COLUMNS) // (ROWS * COLUMNS)
    return tl.reshape(zeros, (ROWS, COLUMNS), can_reorder=True)


@triton.jit
def pack(codes: tl.tensor, F: tl.constexpr) -> tl.tensor:
    return join_parts((codes & (2**F.code_bits - 1)).to(tl.uint32), F.code_bits)


@triton.jit
def join_parts(parts: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Pack BITS-wide fields into 32-bit words, pairwise, so each thread's shifts are constant."""
    for level in tl.static_range(log2(32 // BITS)):
        pairs = tl.reshape(parts, (parts.shape[0], parts.shape[1] // 2, 2))
        parts = tl.sum(pairs << ((BITS << level) * tl.arange(0, 2)[None, None, :]), 2)
    return parts


@triton.jit
def _tabulate(words: tl.tensor, scales: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Build the [words, groups, 2] table that `_look_up` reads: (word of codes, word of scale).

    A scale of whole words is paired with the first codes. For a smaller scale, the group's last
    four bytes are paired with the last codes. Groups are the second axis to avoid bank conflicts.
    """
    if F.scale_bytes < 4:
        others = _skip(words, scales.to(tl.uint32), tl.full((), F.scale_bytes, tl.int32))
    else:
        others = scales >> (32 * (tl.arange(0, words.shape[1])[None, :] & 1))
    return tl.permute(tl.join(words, others.to(tl.uint32)), (1, 0, 2))


@triton.jit
def _look_up(table: tl.tensor, byte: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Return the payload's four bytes at each offset `byte`. Offsets past the tile wrap around."""
    ROW: tl.constexpr = 2 * table.shape[1]
    WORDS: tl.constexpr = F.code_bytes // 4
    if F.scale_bytes < 4:
        # The bytes end in a word of codes, and start in the previous word or the previous group.
        group, place = _find(byte + 4, F)
        high = (place >> 2) * ROW + 2 * group
        low = high + tl.where(place < 4, (WORDS - 1) * ROW - 1, -ROW)
        low, high = tl.split(pick_words(table, tl.join(low, high) & (table.numel - 1)))
        words = _skip(low, high, place & 3).to(tl.uint32)
    else:
        UNIT: tl.constexpr = min(F.scale_alignment, 8)  # bytes that share one index computation
        group, place = _find(byte & -UNIT, F)
        index = (place >> 2) * ROW + 2 * group - tl.where(place < F.code_bytes, 0, WORDS * ROW - 1)
        index &= table.numel - 1 - (UNIT // 4 - 1) * ROW
        words = pick_words(table, index + ((byte & (UNIT - 1)) >> 2) * ROW)
    return words


@triton.jit
def _find(byte: tl.tensor, F: tl.constexpr) -> "tuple[tl.tensor, tl.tensor]":
    """Return a byte's (group, offset in the group). Exact for bytes below 2**32 / group_bytes."""
    reciprocal = tl.full((), 2**32 // F.group_bytes + 1, tl.uint32)
    group = tl.umulhi(byte.to(tl.uint32), reciprocal).to(tl.int32)
    return group, byte - group * F.group_bytes


@triton.jit
def pick_words(words: tl.tensor, index: tl.tensor) -> tl.tensor:
    """`words.flatten()[index]`"""
    flat = tl.gather(tl.reshape(words, (words.numel,)), tl.reshape(index, (index.numel,)), 0)
    return tl.reshape(flat, index.shape)


@triton.jit
def _skip(low: tl.tensor, high: tl.tensor, nbytes: tl.tensor) -> tl.tensor:
    """Join two words into an int64, and shift out its low `nbytes` bytes."""
    both = high.to(tl.uint64) << 32 | low.to(tl.uint64)
    return (both >> (8 * nbytes).to(tl.uint64)).to(tl.int64)


@triton.constexpr_function
def log2(power: int) -> int:
    return power.bit_length() - 1


@triton.constexpr_function
def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
