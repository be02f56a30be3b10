"""The staged kernels, which walk over tiles `first` to `last` and find each group's body.

Tensors are passed as addresses, and strides in elements. `shape` is as in `Tile`.
"""

from qcomm.cpu.lossless.bodies import read_body, write_body
from qcomm.cpu.lossless.entries import entry_of
from qcomm.cpu.lossless.groups import LANES, Tile
from qcomm.cpu.lossless.planes import REACH
from qcomm.cpu.lossless.words import Code
from qcomm.cpu.simd.flow import Pointer, Variable, either, loop, stack, when
from qcomm.cpu.simd.vector import I32, I64, U16, Vector, constant, maximum, minimum
from qcomm.formats.lossless import GROUP, SIZE


def measure(
    first: Vector, last: Vector, x: Vector, base: Vector, table: Vector, *shape: Vector
) -> None:
    entries, (_, per_value, _) = Pointer(table, I32), shape
    (entries + first * per_value).clear((last - first) * per_value)
    for number in loop(first, last):
        tile = Tile(number, x, base, *shape)
        with when(tile.may_differ()):
            for index, group in tile.inputs():
                entries.store(index, entry_of(group, has_base=base != 0).to(I32))


def write(first: Vector, last: Vector, *arguments: Vector) -> None:
    x, base, table, bodies, *shape = arguments
    entries, (_, per_value, _) = Pointer(table, I32), shape
    start = Variable(_sum_sizes(entries, first * per_value))
    for number in loop(first, last):
        with when(_sum_sizes(entries + number * per_value, per_value) > 0):
            for index, group in Tile(number, x, base, *shape).inputs():
                entry, body = entries.load(index).to(I64), Pointer(bodies, I32) + start.get()
                size = entry & SIZE
                with when(size >= group.raw_size):
                    for i in loop(0, GROUP, LANES):
                        group.prefetch(i)
                    body.copy_from(group.words.view(I32), group.raw_size)
                with when((size > 0) & (size < group.raw_size)):
                    body.copy_from(write_body(group, Code(group.layout, entry)).view(I32), size)
                start.set(start.get() + size)


def decode(first: Vector, last: Vector, *arguments: Vector) -> None:
    """Tiles are counted through all rows. A row of `messages` has `room` int32."""
    messages, message_stride, room, base, base_stride, out, out_stride, *shape = arguments
    length, per_value, _ = shape
    tiles = (length - 1) // (per_value * GROUP) + 1
    for row in loop(first // tiles, (last - 1) // tiles + 1):
        message = Pointer(messages, I32) + row * message_stride
        rows = out + 2 * row * out_stride, base + 2 * row * base_stride
        begin, end = maximum(first - row * tiles, 0), minimum(last - row * tiles, tiles)
        start = Variable(tiles * per_value + _sum_sizes(message, begin * per_value))
        for number in loop(begin, end):
            tile = Tile(number, *rows, *shape)
            for is_unchanged in either(_sum_sizes(message + number * per_value, per_value) == 0):
                if is_unchanged:
                    tile.keep_base()
                    continue
                for index, group in tile.outputs():
                    entry = message.load(index).to(I64)
                    body, size = _body(message, start.get(), room), entry & SIZE
                    for is_coded in either((size > 0) & (size < group.raw_size)):
                        if is_coded:
                            read_body(body, group, Code(group.layout, entry))
                        else:
                            group.fill(group.base.where(size == 0, body.view(U16)))
                    start.set(start.get() + size)


def _body(message: Pointer, start: Vector, room: Vector) -> Pointer:
    """Return `REACH` int32 from `start` on, with zeros in place of any past the message's end."""
    padded, is_near_end = stack(I32, REACH), room - start < REACH
    with when(is_near_end, likely=False):
        padded.clear(REACH)
        padded.copy_from(message + minimum(start, room), maximum(room - start, 0))
    return padded.where(is_near_end, message + start)


def _sum_sizes(entries: Pointer, count: Vector) -> Vector:
    total = Variable(constant(0, I64))
    for index in loop(0, count):
        total.set(total.get() + (entries.load(index) & SIZE).to(I64))
    return total.get()
