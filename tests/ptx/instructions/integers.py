"""Integer arithmetic, logic, and the instructions that move bits within a thread."""

import operator

import numpy as np

from tests.ptx.instructions.table import TYPES, handles

_INT = r"\.[su](16|32|64)"
OPERATIONS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "mad": lambda a, b, c: a * b + c,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,  # towards zero
    "rem": np.fmod,
    "min": np.minimum,
    "max": np.maximum,
    "neg": np.negative,
    "abs": np.abs,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
}


@handles(rf"(add|sub|mul\.lo|mad\.lo|div|rem|min|max|neg|abs){_INT}")
@handles(r"(and|or|xor|not)\.(pred|b16|b32|b64)")
def _integer(m, parts, d, *sources):
    values = [m.get(source, parts[-1]) for source in sources]
    result = OPERATIONS[parts[0]](*values)
    m.put(d, np.where(values[1] == 0, 0x5A5A, result) if parts[0] in ("div", "rem") else result)


@handles(r"(add|min|max)\.[su]16x2")
def _pairs(m, parts, d, *sources):
    halves = (m.get(source, "b32").view(TYPES[parts[-1][:3]]) for source in sources)
    m.put(d, OPERATIONS[parts[0]](*halves).view(np.uint32))


@handles(rf"(mul|mad)\.wide\.[su](16|32)|mul\.hi{_INT}")
def _long_product(m, parts, d, a, b, c="0"):
    kind, width = parts[-1], int(parts[-1][1:])
    double = f"{kind[0]}{2 * width}"
    x, y = (m.get(source, kind).astype(TYPES.get(double, object)) for source in (a, b))
    wide = parts[1] == "wide"
    m.put(d, x * y + m.get(c, double) if wide else (x * y >> width).astype(TYPES[kind]))


@handles(r"shl\.b(16|32|64)|shr\.[bsu](16|32|64)")
def _shift(m, parts, d, a, b):
    x, count = m.get(a, parts[-1]), m.get(b, "u32")
    width, shift = 8 * x.itemsize, np.left_shift if parts[0] == "shl" else np.right_shift
    result = shift(x, np.minimum(count, width - 1).astype(x.dtype))
    m.put(d, shift(result, (count >= width).astype(x.dtype)))


@handles(r"shf\.[lr]\.(wrap|clamp)\.b32")
def _funnel_shift(m, parts, d, *sources):
    low, high, count = (m.get(source, "u32").astype(np.uint64) for source in sources)
    both, count = high << 32 | low, count & 31 if "wrap" in parts else np.minimum(count, 32)
    m.put(d, both << count >> 32 if parts[1] == "l" else both >> count)


@handles(r"bfe\.[su](32|64)")
def _extract(m, parts, d, a, b, c):
    x = m.get(a, parts[-1])
    width = 8 * x.itemsize
    start, length = ((m.get(source, "u32") & 0xFF).astype(np.int64) for source in (b, c))
    stop = np.minimum(start + length, width)  # the field goes to the top, and then back down
    down = np.minimum(width - stop + start, width - 1)
    result = x << (width - stop).astype(x.dtype) >> down.astype(x.dtype)
    m.put(d, np.where((length == 0) | ((start >= width) & (x.dtype.kind == "u")), 0, result))


@handles(r"popc\.b(32|64)")
def _count_ones(m, parts, d, a):
    bits = np.unpackbits(m.get(a, parts[-1])[:, None].view(np.uint8), axis=1)
    m.put(d, bits.sum(1, dtype=np.uint32))


@handles(r"prmt\.b32")
def _permute(m, parts, d, a, b, c):
    table = np.stack([m.get(a, "u32"), m.get(b, "u32")], 1).view(np.uint8)
    choice = m.get(c, "u32")[:, None] >> np.arange(0, 16, 4)
    picked = np.take_along_axis(table, choice & 7, 1)
    m.put(d, np.where(choice & 8, (picked >> 7) * 255, picked).view(np.uint32)[:, 0])
