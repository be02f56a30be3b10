"""The staged kernels that walk over tiles `first` to `last`, and find each group's body.

A row has `length` words. `per_value` and `mantissa` are its `Words`, and a `base` of 0 is none.
"""

from qcomm.cpu.lossless.bodies import keep_base, read_body, write_body
from qcomm.cpu.lossless.entries import entry_of
from qcomm.cpu.lossless.groups import Tile
from qcomm.cpu.lossless.planes import REACH
from qcomm.cpu.lossless.words import Code
from qcomm.cpu.simd.flow import Pointer, Variable, either, loop, stack, when
from qcomm.cpu.simd.vector import I32, I64, U16, Vector, constant, maximum, minimum, where
from qcomm.formats.lossless import GROUP, SIZE


def measure(*arguments: Vector) -> None:
    first, last, length, per_value, mantissa, x, base, table = arguments
    for number in loop(first, last):
        tile = Tile(number, length, per_value, mantissa)
        for index, group in tile.groups(tile.load(x), tile.load(base)):
            Pointer(table, I32).store(index, entry_of(group, has_base=base != 0).to(I32))


def write(*arguments: Vector) -> None:
    first, last, length, per_value, mantissa, x, base, table, bodies = arguments
    entries = Pointer(table, I32)
    start = Variable(_sum_sizes(entries, first * per_value))
    for number in loop(first, last):
        tile = Tile(number, length, per_value, mantissa)
        with when(_sum_sizes(entries + number * per_value, per_value) > 0):
            for index, group in tile.groups(tile.load(x), tile.load(base)):
                entry, body = entries.load(index).to(I64), Pointer(bodies, I32) + start.get()
                size = entry & SIZE
                with when(size > 0):
                    for is_raw in either(size >= group.raw_size):
                        if is_raw:
                            body.copy_from(group.words.view(I32), group.raw_size)
                        else:
                            written = write_body(group, Code(group.layout, entry))
                            body.copy_from(written.view(I32), size)
                start.set(start.get() + size)


def decode(*arguments: Vector) -> None:
    """Tiles are counted through all rows."""
    first, last, length, per_value, mantissa = arguments[:5]
    messages, message_stride, room, base, base_stride, out, out_stride = arguments[5:]
    tiles = (length - 1) // (per_value * GROUP) + 1
    for row in loop(first // tiles, (last - 1) // tiles + 1):
        message = Pointer(messages, I32) + row * message_stride
        begin, end = maximum(first - row * tiles, 0), minimum(last - row * tiles, tiles)
        start = Variable(tiles * per_value + _sum_sizes(message, begin * per_value))
        for number in loop(begin, end):
            tile = Tile(number, length, per_value, mantissa)
            old = tile.load(base + 2 * row * base_stride)
            with tile.storing(out + 2 * row * out_stride) as new:
                for index, group in tile.groups(new, old):
                    entry = message.load(index).to(I64)
                    size = entry & SIZE
                    with when(size == 0):
                        keep_base(group)
                    with when(size > 0):
                        body = _body(message, start.get(), room)
                        for is_raw in either(size >= group.raw_size):
                            if is_raw:
                                group.words.copy_from(body.view(U16), GROUP)
                            else:
                                read_body(body, group, Code(group.layout, entry))
                    start.set(start.get() + size)


def _body(message: Pointer, start: Vector, room: Vector) -> Pointer:
    """Return `REACH` int32 from `start` on, with zeros in place of any past the message's end."""
    padded, is_near_end = stack(I32, REACH), room - start < REACH
    with when(is_near_end, likely=False):
        padded.clear(REACH)
        padded.copy_from(message + minimum(start, room), maximum(room - start, 0))
    return Pointer(where(is_near_end, padded.address, (message + start).address), I32)


def _sum_sizes(entries: Pointer, count: Vector) -> Vector:
    total = Variable(constant(0, I64))
    for index in loop(0, count):
        total.set(total.get() + (entries.load(index) & SIZE).to(I64))
    return total.get()
