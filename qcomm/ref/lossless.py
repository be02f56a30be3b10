"""The lossless code in plain torch. `codec/lossless.py` has the kernels' contract.

Each word becomes a quotient, which is coded in unary, and a remainder of a width that the decoder
can work out: a Rice code. A group's body is a series of *planes*. A plane holds one bit for each
word that the earlier planes leave undecided, so that no step of either direction is serial.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from qcomm.formats.lossless import (
    ESCAPE,
    FRESH,
    GROUP,
    INTEGER,
    MULTIPLIER,
    POSITION_STEP,
    SCALE,
    SCALE_SHIFT,
    SIZE,
    SPANS,
    SPARSE,
    WEIGHT_BITS,
    Words,
)

_BATCH = 256  # groups of each significance at once, which bounds memory


class _Groups(NamedTuple):
    """Groups of one significance, a row for each. Words are unsigned, and zero past the end."""

    entries: slice  # of the table
    span: slice  # of the tensor's words
    base: Tensor
    real: Tensor  # False past the tensor's end
    mantissa: int

    def exponents(self, words: Tensor) -> Tensor:
        return (words & 0x7FFF) >> self.mantissa

    def ordinals(self, words: Tensor) -> Tensor:
        """Map floats to integers in the order of their values, modulo 2**16, or map those back."""
        return words if self.mantissa == INTEGER else words ^ (words >> 15) * 0x7FFF

    def distances(self, words: Tensor) -> Tensor:
        """Return each word's distance from the base in ulps, as 0, -1, 1, -2, ... -> 0, 1, 2, 3."""
        return _zigzag((self.ordinals(words) - self.ordinals(self.base)).to(torch.int16).int())

    def widths(self, entries: Tensor) -> Tensor:
        of_distance = (_scale(entries) - self.exponents(self.base)).clamp(0, self.mantissa + 1)
        return torch.where(entries & FRESH != 0, self.mantissa + 2, of_distance).clamp(max=15)

    @property
    def raw_sizes(self) -> Tensor:
        return (_count(self.real) + 1) // 2


def measure(x: Tensor, base: Tensor | None, table: Tensor, words: Words) -> None:
    for groups in _batches(x, base, words):
        new = _rows(x[groups.span])
        entries = _choose(groups, new, has_base=base is not None)
        length = sum(_count(present) for _, present in _planes(groups, new, entries))
        size, raw = (length + 31) // 32, groups.raw_sizes
        entries = torch.where(size < raw, entries | size, raw)
        table[groups.entries] = torch.where(_count(new != groups.base) > 0, entries, 0)[:, 0]


def _choose(groups: _Groups, new: Tensor, has_base: bool) -> Tensor:
    """Return each group's entry, less its size. Only integers are used, so all backends agree."""
    distances, is_changed = groups.distances(new), new != groups.base
    count, changed = _count(groups.real), _count(is_changed)
    is_float = groups.mantissa != INTEGER

    # A remainder should be as wide as the group's mean change, in the ulps of its own word.
    exponents = groups.exponents(groups.base)
    top = exponents.amax(1, keepdim=True)
    weights = 2**WEIGHT_BITS >> (top - exponents).clamp(max=15)
    total = (distances.clamp(max=2 ** (groups.mantissa + 1) - 1) * weights).sum(1, keepdim=True)
    among = _bit_length(count if is_float else changed) + WEIGHT_BITS
    scale = (top + _bit_length(total + (total >> 2)) - among).clamp(min=0)
    by_distance = scale << SCALE_SHIFT | (5 * changed < count) * SPARSE
    if not is_float:
        return by_distance.int()

    # The commonest exponents of a bell curve are the two or three above their mean.
    total = (groups.exponents(new) * is_changed).sum(1, keepdim=True)
    scale = (4 * total + 5 * changed) // (4 * changed).clamp(min=1)
    fresh = scale << SCALE_SHIFT | FRESH | (16 * (count - changed) >= count) * SPARSE
    far = _count(distances >= 4 << groups.mantissa)  # two binades away, or of the other sign
    return (torch.where(8 * far > changed, fresh, by_distance) if has_base else fresh).int()


def _planes(groups: _Groups, new: Tensor, entries: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each plane's bits, and a mask of those that the body holds."""
    is_sparse, is_fresh = entries & SPARSE != 0, entries & FRESH != 0
    present = is_sparse
    for span in SPANS:
        bits = (new != groups.base).unflatten(1, (-1, span)).any(2)
        yield bits, _spread(present, bits.shape[1])
        present = bits & is_sparse
    coded = torch.where(is_sparse, present, groups.real)

    widths, distances = groups.widths(entries), groups.distances(new) - is_sparse.int()
    ranks = _zigzag(groups.exponents(new) - _scale(entries))
    fresh = (ranks << groups.mantissa | new & 2**groups.mantissa - 1) << 1 | new >> 15
    codes = torch.where(is_fresh, fresh, distances)
    quotients = codes >> widths
    for level in range(ESCAPE):
        yield quotients > level, coded & (quotients >= level)
    escapes = coded & (quotients >= ESCAPE)
    for bit in range(min(groups.mantissa + 2, 15)):
        yield codes >> bit & 1 != 0, coded & ~escapes & (widths > bit)
    yield _bits(new, 16), _spread(escapes, 16 * GROUP)


def write(x: Tensor, base: Tensor | None, table: Tensor, body: Tensor, words: Words) -> None:
    starts = _starts(table)
    for groups in _batches(x, base, words):
        new, entries = _rows(x[groups.span]), table[groups.entries, None]
        planes = zip(*_planes(groups, new, entries), strict=True)
        bits, present = (torch.cat(each, 1) for each in planes)
        sizes, room = entries & SIZE, 16 * GROUP
        places = torch.where(present, present.cumsum(1) - 1, room).clamp(max=room)
        packed = bits.new_zeros(len(bits), room + 1).scatter_(1, places, bits)[:, :room]
        packed = torch.where(sizes >= groups.raw_sizes, _bits(new, 16), packed)
        columns = torch.arange(GROUP // 2, device=x.device)
        is_used = columns < sizes
        body[(starts[groups.entries, None] + columns)[is_used]] = _numbers(packed, 32)[is_used]


def decode(messages: Tensor, base: Tensor | None, out: Tensor, words: Words) -> None:
    count = words.groups(out.shape[1])
    for row, message in enumerate(messages):
        table = message[:count]
        starts = _starts(table) + count
        for groups in _batches(out[row], None if base is None else base[row], words):
            places = starts[groups.entries, None] + torch.arange(GROUP // 2, device=out.device)
            bits = _bits(message[places.clamp(max=len(message) - 1)], 32)
            new = _decoded(groups, table[groups.entries, None], bits)
            target = out[row, groups.span]
            target.copy_(new.view(-1)[: len(target)])


def _decoded(groups: _Groups, entries: Tensor, bits: Tensor) -> Tensor:
    position = torch.zeros_like(entries)

    def read(present: Tensor) -> Tensor:
        places = position + present.cumsum(1) - 1
        position.add_(_count(present))
        return bits.gather(1, places.clamp(0, bits.shape[1] - 1)) & present

    is_sparse, is_fresh = entries & SPARSE != 0, entries & FRESH != 0
    present = is_sparse
    for span in SPANS:
        present = read(_spread(present, GROUP // span))
    coded = escapes = torch.where(is_sparse, present, groups.real)

    quotients, remainders = torch.zeros_like(groups.base), torch.zeros_like(groups.base)
    for _ in range(ESCAPE):
        escapes = read(escapes)
        quotients += escapes
    widths = groups.widths(entries)
    for bit in range(min(groups.mantissa + 2, 15)):
        remainders |= read(coded & ~escapes & (widths > bit)).int() << bit

    codes = quotients << widths | remainders
    moved = groups.ordinals(groups.ordinals(groups.base) + _unzigzag(codes + is_sparse) & 0xFFFF)
    exponents = _unzigzag(codes >> groups.mantissa + 1) + _scale(entries)
    fresh = codes << 15 | exponents << groups.mantissa | codes >> 1 & 2**groups.mantissa - 1
    new = torch.where(coded, torch.where(is_fresh, fresh, moved), groups.base)
    new = torch.where(escapes, _numbers(read(_spread(escapes, 16 * GROUP)), 16), new)
    new = torch.where(entries & SIZE >= groups.raw_sizes, _numbers(bits, 16), new)
    return torch.where(entries & SIZE == 0, groups.base, new).to(torch.int16)


def checksum(rows: Tensor) -> Tensor:
    total = rows.new_zeros(len(rows), dtype=torch.int64)
    step, multiplier = (each - 2**64 for each in (POSITION_STEP, MULTIPLIER))
    for start in range(0, rows.shape[1], _BATCH * GROUP):
        part = rows[:, start : start + _BATCH * GROUP]
        mixed = total.new_zeros(len(rows), (part.shape[1] + 3) // 4)
        mixed.view(torch.int16)[:, : part.shape[1]] = part
        mixed += (torch.arange(mixed.shape[1], device=rows.device) + start // 4 + 1) * step
        for _ in range(2):
            mixed = (mixed ^ mixed >> 32 & 0xFFFFFFFF) * multiplier
        total += (mixed ^ mixed >> 32 & 0xFFFFFFFF).sum(1)
    return total


def _batches(x: Tensor, base: Tensor | None, words: Words) -> Iterator[_Groups]:
    stride = words.per_value
    for first in range(0, words.groups(len(x)), _BATCH * stride):
        last = first + _BATCH * stride
        for place in range(stride):
            span = slice(first * GROUP + place, last * GROUP, stride)
            real = _rows(torch.ones_like(x[span])) != 0
            old = torch.zeros_like(real, dtype=torch.int32) if base is None else _rows(base[span])
            yield _Groups(
                slice(first + place, last, stride), span, old, real, words.mantissa_of(place)
            )


def _rows(words: Tensor) -> Tensor:
    return pad(words.int() & 0xFFFF, (0, -len(words) % GROUP)).view(-1, GROUP)


def _starts(table: Tensor) -> Tensor:
    return (table & SIZE).cumsum(0) - (table & SIZE)


def _scale(entries: Tensor) -> Tensor:
    return entries >> SCALE_SHIFT & SCALE


def _count(mask: Tensor) -> Tensor:
    return mask.sum(1, keepdim=True, dtype=torch.int32)


def _spread(mask: Tensor, width: int) -> Tensor:
    return mask.repeat_interleave(width // mask.shape[1], 1)


def _bits(numbers: Tensor, width: int) -> Tensor:
    """[rows, n] -> [rows, n * width], the lowest bit first."""
    shifts = torch.arange(width, dtype=torch.int32, device=numbers.device)
    return (numbers[:, :, None] >> shifts & 1 != 0).flatten(1)


def _numbers(bits: Tensor, width: int) -> Tensor:
    shifts = torch.arange(width, dtype=torch.int32, device=bits.device)
    return (bits.unflatten(1, (-1, width)).int() << shifts).sum(2, dtype=torch.int32)


def _bit_length(numbers: Tensor) -> Tensor:
    return _count(numbers.long() >> torch.arange(48, device=numbers.device) != 0)


def _zigzag(signed: Tensor) -> Tensor:
    return signed << 1 ^ signed >> 31


def _unzigzag(ranks: Tensor) -> Tensor:
    return ranks >> 1 ^ -(ranks & 1)
