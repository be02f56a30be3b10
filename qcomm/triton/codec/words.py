"""Move a tile's groups in aligned 128-bit accesses, whatever their size and their address.

A tile's groups are one run of bytes. The aligned 16-byte chunks inside it move whole, and only the
bytes around them in narrower pieces, so nothing outside the run is touched. Between the chunks and
the groups lies one `tl.gather` of 32-bit words, which for a flat tensor goes through shared memory.

`payload` points to the first of `count` groups, and `F` is a `wire.Wire` that is `staged`.
"""

import triton
import triton.language as tl
import os
PT = tl.constexpr(int(os.environ.get('PT', 16)))


@triton.jit
def load_staged(
    payload: tl.tensor, count: tl.tensor, GROUPS: tl.constexpr, LANES: tl.constexpr, F: tl.constexpr
) -> "tuple[tl.tensor, tl.tensor]":
    """The code and the scale of each value in a tile."""
    RUN: tl.constexpr = min(PT, LANES) * F.code_bits // 32  # a thread's words in a group
    RUNS: tl.constexpr = LANES * F.code_bits // 32 // RUN
    skew = payload.to(tl.int64).to(tl.int32) & 15
    # The last read starts before this many bytes, and may take in the word after.
    REACH: tl.constexpr = 15 + GROUPS * F.group_bytes + LANES * F.code_bits // 8 - F.code_bytes
    words = _load_chunks(payload, skew, count * F.group_bytes, _power_of_two(REACH + 12) // 16)

    start = skew + tl.arange(0, GROUPS)[:, None] * F.group_bytes + _one_for_each_thread(GROUPS, RUNS)
    code = (start >> 2) + RUN * tl.arange(0, RUNS)[None, :]
    scale = start + F.code_bytes >> 2
    shift = (start & 3) * 8 if F.code_alignment < 4 else tl.zeros_like(start)
    for level in tl.static_range(_log2(RUN)):
        code = tl.interleave(code, code + (RUN >> level + 1))
        scale, shift = tl.interleave(scale, scale), tl.interleave(shift, shift)
    low, high = _gather_pairs(words, tl.join(code, scale), tl.join(code + 1, scale + 1))
    codes, scales = tl.split((_pair(low, high) >> shift.to(tl.uint64)[:, :, None]))
    codes = codes.to(tl.int32)
    if F.scale_bytes < 4:
        scales = scales.to(tl.int32) & 256**F.scale_bytes - 1
    else:
        scales = scales.to(tl.int64)
    for level in tl.static_range(_log2(32 // F.code_bits)):
        codes, scales = tl.interleave(codes, codes >> (16 >> level)), tl.interleave(scales, scales)
    return codes, scales


@triton.jit
def store_staged(
    payload: tl.tensor, count: tl.tensor, codes: tl.tensor, scales: tl.tensor, finite: tl.tensor, F: tl.constexpr
) -> None:
    """Store a tile of codes, and its column of scales."""
    SIZE: tl.constexpr = codes.shape[0] * F.group_bytes
    CHUNKS: tl.constexpr = _chunks(SIZE)
    PIECE: tl.constexpr = min(F.code_alignment, 4)
    table = _table(tl.where(finite, _pack(codes, F), 0), scales, F)

    nbytes = count * F.group_bytes
    head = tl.minimum(-payload.to(tl.int64).to(tl.int32) & 15, nbytes)
    chunks = tl.minimum((nbytes - head) >> 4, CHUNKS)
    chunk = tl.arange(0, CHUNKS)[:, None]
    word = 4 * chunk + tl.arange(0, 4)[None, :]
    at = tl.multiple_of((payload + head).to(tl.pointer_type(tl.uint32)), 16) + word
    tl.store(at, _read(table, head + 4 * word, 0, F), chunk < chunks)

    rest = PIECE * tl.arange(0, _power_of_two(max(SIZE - 16 * CHUNKS, 32)) // PIECE)
    rest += tl.where(rest < head, 0, 16 * chunks)
    piece: tl.constexpr = unsigned(PIECE)
    at = (payload + rest).to(tl.pointer_type(piece))
    tl.store(at, _read(table, rest, 0, F).to(piece), rest < nbytes)


@triton.jit
def _load_chunks(
    payload: tl.tensor, skew: tl.tensor, nbytes: tl.tensor, CHUNKS: tl.constexpr
) -> tl.tensor:
    """The words from `skew` bytes before the run on. Those outside it are undefined."""
    origin, end = payload - skew, skew + nbytes
    chunk, column = tl.arange(0, CHUNKS)[:, None], tl.arange(0, 4)[None, :]
    at = tl.multiple_of(origin.to(tl.pointer_type(tl.uint32)), 16) + (4 * chunk + column)
    words = tl.load(at, (16 * chunk >= skew) & (chunk < end >> 4))
    if (skew | end) & 15 != 0:
        byte = tl.arange(0, 32)
        byte += tl.where(byte < 16, 0, (end & -16) - 16)
        edges = tl.load(origin + byte, (byte >= skew) & (byte < end), 0).to(tl.uint32)
        edges = tl.sum(tl.reshape(edges << ((byte & 3) * 8).to(tl.uint32), (2, 4, 4)), 2)
        first, last = tl.split(tl.permute(edges, (1, 0)))
        words = tl.where(chunk == 0, first[None, :], words)
        words = tl.where(chunk == end >> 4, last[None, :], words)
    return words


@triton.jit
def _one_for_each_thread(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """Zeros that make Triton deal whatever is computed from them to consecutive threads.

    Triton carries a layout forward only from a load or from a reshape that may reorder. Without
    one it would give each value of a group to another thread. A constant would be folded too soon.
    """
    zeros = tl.arange(0, ROWS * COLUMNS) // (ROWS * COLUMNS)
    return tl.reshape(zeros, (ROWS, COLUMNS), can_reorder=True)


@triton.jit
def _pack(codes: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Codes as words. Joining them two at a time keeps the shifts within a thread constant."""
    words = (codes & 2**F.code_bits - 1).to(tl.uint32)
    for level in tl.static_range(_log2(32 // F.code_bits)):
        pairs = tl.reshape(words, (words.shape[0], words.shape[1] // 2, 2))
        words = tl.sum(pairs << (F.code_bits << level) * tl.arange(0, 2)[None, None, :], 2)
    return words


@triton.jit
def _table(words: tl.tensor, scales: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """[words, groups, 2]: each word of codes, and beside it one that holds scale bytes.

    For a scale under 4 bytes, that is the group's last word, if the codes are its last.
    """
    if F.scale_bytes < 4:
        ends = _pair(words, scales.to(tl.uint32)) >> 8 * F.scale_bytes
    else:
        ends = scales >> 32 * (tl.arange(0, words.shape[1])[None, :] & 1)
    return tl.permute(tl.join(words, ends.to(tl.uint32)), (1, 0, 2))


@triton.jit
def _read(table: tl.tensor, byte: tl.tensor, LIMIT: tl.constexpr, F: tl.constexpr) -> tl.tensor:
    """The four bytes of the run from each `byte` on, which is under LIMIT."""
    GROUPS: tl.constexpr = table.shape[1]
    ROW: tl.constexpr = 2 * GROUPS
    WORDS: tl.constexpr = F.code_bytes // 4
    byte = byte.to(tl.uint32) + (4 if F.scale_bytes < 4 else 0)
    group = tl.umulhi(byte, tl.full((), 2**32 // F.group_bytes + 1, tl.uint32))
    place = byte - group * F.group_bytes
    index = (place >> 2) * ROW + 2 * group
    if F.scale_bytes < 4:
        low = index + tl.where(place < 4, (WORDS - 1) * ROW - 1, -ROW).to(tl.uint32)
        low, high = _gather_pairs(table, low % table.numel, index % table.numel)
        word = (_pair(low, high) >> ((place & 3) * 8).to(tl.uint64)).to(tl.uint32)
    else:
        index -= tl.where(place < F.code_bytes, 0, WORDS * ROW - 1).to(tl.uint32)
        word = _gather(table, index % table.numel)
    return word


@triton.jit
def _gather(words: tl.tensor, index: tl.tensor) -> tl.tensor:
    flat = tl.reshape(index.to(tl.int32), (index.numel,))
    return tl.reshape(tl.gather(tl.reshape(words, (words.numel,)), flat, 0), index.shape)


@triton.jit
def _gather_pairs(words: tl.tensor, low: tl.tensor, high: tl.tensor) -> "tuple[tl.tensor, tl.tensor]":
    return tl.split(_gather(words, tl.join(low, high)))


@triton.jit
def _pair(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return high.to(tl.uint64) << 32 | low.to(tl.uint64)


@triton.constexpr_function
def unsigned(size: int) -> tl.dtype:
    return getattr(tl, f"uint{8 * size}")


@triton.constexpr_function
def _log2(power: int) -> int:
    return power.bit_length() - 1


@triton.constexpr_function
def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@triton.constexpr_function
def _chunks(size: int) -> int:
    """The power of two of chunks that leaves at most a fifth of `size` bytes."""
    return 1 << max((size * 4 // 5 - 1) // 16, 0).bit_length()
