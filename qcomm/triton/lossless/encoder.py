"""The kernels that measure and write a message."""

import triton
import triton.language as tl

from qcomm.triton.lossless import groups, registers, slices
from qcomm.triton.lossless.groups import (
    ESCAPE,
    FOURS,
    FRESH,
    SCALE_SHIFT,
    SIXTEENS,
    SIZE,
    SPARSE,
    WEIGHT_BITS,
    Group,
    thread_in_group,
)
from qcomm.triton.lossless.planes import (
    Body,
    anywhere,
    group_max,
    group_sum,
    pair_max,
    share_out,
    write_bits,
    write_plane,
)
from qcomm.triton.lossless.slices import Slices, invert, mask_of, popcount


@triton.jit(do_not_specialize=range(7))
def measure_kernel(
    first: tl.int32,
    total: tl.int32,
    length: tl.int64,
    x: tl.tensor,
    base: tl.tensor,
    has_base: tl.int32,
    table: tl.tensor,
    PLACES: tl.constexpr,
    M: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    group = groups.locate(first, total, length, PLACES, M, GROUPS)
    new = registers.load(x, group, PLACES, True)
    old = registers.load_base(base, has_base, group, PLACES, True)
    entry = tl.zeros_like(group.numel)  # that of an unchanged group
    if anywhere(slices.nonzero(slices.xor(new, old))):
        entry = _measure(slices.transpose(new), slices.transpose(old), has_base, group, M)
    tl.store(table + group.number, entry, group.exists & (thread_in_group(entry) == 0))


@triton.jit
def _measure(
    new: Slices, base: Slices, has_base: tl.tensor, group: Group, M: tl.constexpr
) -> tl.tensor:
    """Return the group's entry. The thresholds are those of `_choose` in `ref/lossless.py`."""
    count, floats = group.numel, group.floats
    changes = slices.nonzero(slices.xor(new, base))
    changed, distances = group_sum(popcount(changes)), _distances(new, base, floats)
    far = group_sum(popcount(slices.nonzero(slices.field(distances, M + 2, 14))))
    is_fresh = (floats != 0) & ((8 * far > changed) | (has_base == 0))

    entry = tl.zeros_like(count)
    if anywhere(is_fresh):
        exponents = slices.keep(groups.exponents(new, floats, M), changes)
        scale = (4 * group_sum(slices.total(exponents)) + 5 * changed) // tl.maximum(4 * changed, 1)
        entry = scale << SCALE_SHIFT | FRESH | tl.where(16 * (count - changed) >= count, SPARSE, 0)
    if anywhere(~is_fresh):
        scale = _scale_of(distances, base, tl.where(floats != 0, count, changed), floats, M)
        by_distance = scale << SCALE_SHIFT | tl.where(5 * changed < count, SPARSE, 0)
        entry = tl.where(is_fresh, entry, by_distance)

    sparse = mask_of(entry & SPARSE != 0)
    coded = slices.blend(sparse, changes, group.real)
    _codes, widths, quotients, escapes = _split(new, base, distances, entry, coded, floats, M)
    top, sixteens, fours = _bitmap(changes & sparse)
    bits = 4 * (popcount(top) + popcount(sixteens) + popcount(fours))
    bits += popcount(sparse & groups.sixty_fours(sparse))
    bits += (ESCAPE + 16) * popcount(escapes)
    coded ^= escapes
    bits += slices.total(slices.keep(quotients, coded)) + popcount(coded)
    bits += slices.total(slices.keep(widths, coded))
    size, raw = group_sum(bits) + 31 >> 5, groups.raw_size(group)
    return tl.where(changed == 0, 0, tl.where(size < raw, entry | size, raw))


@triton.jit
def _scale_of(
    distances: Slices, base: Slices, among: tl.tensor, floats: tl.tensor, M: tl.constexpr
) -> tl.tensor:
    """Return the scale that makes a remainder as wide as the mean change of `among` words.

    Each distance is clamped to M + 1 bits if it is a float's, and weighted by 2**`weights`.
    """
    exponents = groups.exponents(base, floats, M)
    top = group_max(slices.largest(exponents))
    weights = slices.subtract(exponents, slices.constant(top - WEIGHT_BITS, len(exponents)))
    too_far = slices.nonzero(slices.field(distances, M + 1, 15)) & floats
    limit = slices.field(slices.repeat(too_far, M + 1), 0, 16)
    upper = slices.keep(distances, invert(floats))
    clamped = slices.select(too_far, limit, distances[: M + 1] + upper[M + 1 :])
    clamped = slices.keep(clamped, invert(weights[len(weights) - 1]))
    weighted = slices.shift(slices.field(clamped, 0, 16 + WEIGHT_BITS), weights[:4], -1)
    total = group_sum(slices.total(weighted))
    mean_bits = _bit_length(total + (total >> 2)) - _bit_length(among) - WEIGHT_BITS
    return tl.maximum(top + mean_bits, 0)


@triton.jit
def _bit_length(number: tl.tensor) -> tl.tensor:
    """Read it from the exponent of a float64, which is exact below 2**53 and has a bias of 1023."""
    exponent = number.to(tl.float64).to(tl.int64, bitcast=True) >> 52
    return tl.maximum(exponent.to(tl.int32) - 1022, 0)


@triton.jit(do_not_specialize=range(10))
def write_kernel(
    first: tl.int32,
    total: tl.int32,
    length: tl.int64,
    x: tl.tensor,
    base: tl.tensor,
    has_base: tl.int32,
    table: tl.tensor,
    ends: tl.tensor,
    bodies: tl.tensor,
    room: tl.int64,
    PLACES: tl.constexpr,
    M: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """`ends` is the running sum of the table's sizes, and `bodies` has `room` int32."""
    group = groups.locate(first, total, length, PLACES, M, GROUPS)
    entry = tl.load(table + group.number, group.exists, 0)
    if not anywhere(entry & SIZE):
        return

    end = tl.load(ends + group.number, group.exists, 0)
    raw, coded = groups.bodies(bodies, room, end, entry, group)
    words = registers.load(x, group, PLACES, True)
    if anywhere(raw[1]):
        registers.store_raw(raw, words)
    if anywhere(coded[1]):
        old = slices.transpose(registers.load_base(base, has_base, group, PLACES, True))
        new = slices.transpose(words)
        _write(coded, entry, new, old, group.real, group.floats, M, groups.widest(PLACES, M))


@triton.jit
def _write(
    body: Body,
    entry: tl.tensor,
    new: Slices,
    base: Slices,
    real: tl.tensor,
    floats: tl.tensor,
    M: tl.constexpr,
    WIDEST: tl.constexpr,
) -> None:
    address, size = body
    index = thread_in_group(size)
    while anywhere(index < size):
        tl.store(address + index, 0, index < size)
        index += 32
    tl.debug_barrier()  # other threads OR their bits into these zeros

    position, sparse = tl.zeros_like(entry), mask_of(entry & SPARSE != 0)
    coded = real & mask_of(size > 0)
    if anywhere(sparse):
        changes = slices.nonzero(slices.xor(new, base)) & sparse
        top, sixteens, fours = _bitmap(changes)
        levels, present = (top, sixteens, fours, changes), sparse & groups.sixty_fours(sparse)
        for level in range(4):
            position = write_plane(body, position, levels[0], present)
            present = groups.parts_of(levels[0], level)
            levels = levels[1:] + levels[:1]
        coded = slices.blend(sparse, changes, coded)

    distances = _distances(new, base, floats)
    codes, widths, quotients, escapes = _split(new, base, distances, entry, coded, floats, M)
    present, level = coded, 0
    while (level < ESCAPE) & anywhere(present):
        more = present & (slices.nonzero(quotients) | escapes)
        position = write_plane(body, position, more, present)
        present, quotients = more, slices.decrement(quotients, more)
        level += 1

    present, remainders = (coded ^ escapes) & slices.nonzero(widths), codes[:WIDEST]
    while anywhere(present):
        position = write_plane(body, position, remainders[0], present)
        remainders, widths = slices.field(remainders, 1, WIDEST), slices.decrement(widths, present)
        present &= slices.nonzero(widths)

    position, _end = share_out(position, 16 * popcount(escapes))
    while anywhere(escapes):  # each thread takes its first escape that is left
        rest = escapes & escapes - 1
        write_bits(body, position, slices.pick(new, escapes ^ rest))
        escapes, position = rest, position + 16


@triton.jit
def _bitmap(changes: tl.tensor) -> "tuple[tl.tensor, tl.tensor, tl.tensor]":
    """Return which spans of 64 words, of 16 and of 4 have a change."""
    top = pair_max((changes != 0).to(tl.uint32)) & groups.sixty_fours(changes)
    twos = changes | changes >> 1
    fours = (twos | twos >> 2) & FOURS
    eights = fours | fours >> 4
    return top, (eights | eights >> 8) & SIXTEENS, fours


@triton.jit
def _zigzag(signed: Slices) -> Slices:
    sign = signed[len(signed) - 1 :]
    return sign + slices.flip(signed[: len(signed) - 1], sign[0])


@triton.jit
def _distances(new: Slices, base: Slices, floats: tl.tensor) -> Slices:
    return _zigzag(slices.subtract(groups.ordinals(new, floats), groups.ordinals(base, floats)))


@triton.jit
def _split(
    new: Slices,
    base: Slices,
    distances: Slices,
    entry: tl.tensor,
    coded: tl.tensor,
    floats: tl.tensor,
    M: tl.constexpr,
) -> "tuple[Slices, Slices, Slices, tl.tensor]":
    """Return (codes, widths, quotients, escapes). A remainder is the lowest bits of its code."""
    codes = slices.field(slices.decrement(distances, mask_of(entry & SPARSE != 0)), 0, 17)
    fresh = mask_of(entry & FRESH != 0) & floats
    if anywhere(fresh):
        exponents = groups.exponents(new, floats, M)
        ranks = _zigzag(slices.subtract(exponents, groups.scales(entry, len(exponents))))
        codes = slices.select(fresh, (new[15:] + new[:M] + ranks)[:17], codes)
    widths = groups.widths(base, entry, floats, M)
    quotients = slices.shift(codes, widths, 1)
    return codes, widths, quotients[:3], slices.nonzero(quotients[3:]) & coded
