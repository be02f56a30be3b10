"""The kernel that decodes messages."""

import triton
import triton.language as tl

from qcomm.triton.lossless import groups, registers, slices
from qcomm.triton.lossless.groups import ESCAPE, FRESH, SIZE, SPARSE
from qcomm.triton.lossless.planes import Body, anywhere, read_bits, read_plane, share_out
from qcomm.triton.lossless.slices import Slices, invert, mask_of


@triton.jit(do_not_specialize=range(12))
def decode_kernel(
    first: tl.int32,
    total: tl.int32,
    length: tl.int64,
    messages: tl.tensor,
    ends: tl.tensor,
    base: tl.tensor,
    out: tl.tensor,
    messages_row: tl.int64,
    base_row: tl.int64,
    out_row: tl.int64,
    room: tl.int64,
    has_base: tl.int32,
    PLACES: tl.constexpr,
    M: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """Decode rows of `length` words from messages of `room` int32.

    `ends` is the running sum of the groups' sizes, over the tables of all rows.
    """
    group = groups.locate(first, total, length, PLACES, M, GROUPS)
    messages += group.row * messages_row
    base += group.row * base_row
    out += group.row * out_row
    entry = tl.load(messages + group.number, group.exists, 0)
    is_in_place = (base.to(tl.int64) == out.to(tl.int64)) & (has_base != 0)
    if not anywhere((entry & SIZE != 0) | ~is_in_place):
        return

    entries = groups.table_length(length, PLACES)
    ends += group.row * entries
    earlier_rows = tl.load(ends - 1, group.exists & (group.row > 0), 0)
    end = entries + tl.load(ends + group.number, group.exists, 0) - earlier_rows
    raw, coded = groups.bodies(messages, room, end, entry, group)

    has_base &= anywhere(raw[1] == 0).to(tl.int32)  # a raw group needs none
    # In place, other programs store a value's other words, so this one must not load those.
    words = registers.load_base(base, has_base, group, PLACES, PLACES == 1)
    if anywhere(coded[1]):
        entry, real = tl.where(coded[1] > 0, entry, 0), group.real & mask_of(coded[1] > 0)
        old = slices.transpose(words)
        new = _decode(coded, entry, old, real, group.floats, M, groups.widest(PLACES, M))
        words = slices.transpose(new)
    if anywhere(raw[1]):
        words = slices.select(mask_of(raw[1] > 0), registers.load_raw(raw), words)
    registers.store(out, group, words, PLACES)


@triton.jit
def _decode(
    body: Body,
    entry: tl.tensor,
    base: Slices,
    coded: tl.tensor,
    floats: tl.tensor,
    M: tl.constexpr,
    WIDEST: tl.constexpr,
) -> Slices:
    """Return the new words. `coded` starts as all of them, and a sparse group's bitmap thins it."""
    position, zero = tl.zeros_like(entry), tl.zeros_like(coded)
    sparse = mask_of(entry & SPARSE != 0)
    if anywhere(sparse):
        present = sparse & groups.sixty_fours(sparse)
        for level in range(4):
            present, position = read_plane(body, position, present)
            present = groups.parts_of(present, level)
        coded = slices.blend(sparse, present, coded)

    escapes, quotients, level = coded, slices.repeat(zero, 3), 0
    while (level < ESCAPE) & anywhere(escapes):
        escapes, position = read_plane(body, position, escapes)
        quotients = slices.add(quotients, slices.repeat(zero, 3), escapes)
        level += 1

    widths = groups.widths(base, entry, floats, M)
    present, left, remainders = coded & invert(escapes), widths, slices.repeat(zero, WIDEST)
    for _ in range(WIDEST):  # registers have no run-time index, so planes enter a queue
        present &= slices.nonzero(left)
        bits = zero
        if anywhere(present):
            bits, position = read_plane(body, position, present)
            left = slices.decrement(left, present)
        remainders = remainders[1:] + (bits,)  # noqa: RUF005 (Triton cannot unpack)

    codes = slices.shift(slices.field(quotients, 0, 16), widths, -1)
    codes = slices.xor(codes, slices.field(remainders, 0, 16))
    new = groups.ordinals(_move(groups.ordinals(base, floats), codes, sparse), floats)
    fresh = mask_of(entry & FRESH != 0) & floats
    if anywhere(fresh):
        exponents = _move(groups.scales(entry, 16), slices.field(codes, M + 1, 4), zero)
        whole = codes[1 : M + 1] + exponents[: 15 - M] + codes[:1]
        new = slices.select(fresh, whole, new)
    new = slices.select(coded, new, base)

    if anywhere(escapes):
        position, _end = share_out(position, 16 * slices.popcount(escapes))
        while anywhere(escapes):  # each thread takes its first escape that is left
            rest = escapes & escapes - 1
            word = slices.constant(read_bits(body, position).to(tl.int32), 16)
            new = slices.select(escapes ^ rest, word, new)
            escapes, position = rest, position + 16
    return new


@triton.jit
def _move(origins: Slices, codes: Slices, skips_zero: tl.tensor) -> Slices:
    """Add 0, -1, 1, -2, ... for codes 0, 1, 2, 3, ..., or -1, 1, -2, ... where zero is skipped."""
    steps = slices.flip(slices.field(codes, 1, len(origins)), codes[0] ^ skips_zero)
    return slices.add(origins, steps, codes[0] & skips_zero)
