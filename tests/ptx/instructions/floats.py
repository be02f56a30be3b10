"""Floating-point arithmetic, conversions and comparisons."""

import operator
from fractions import Fraction

import numpy as np

from tests.ptx.instructions.table import TYPES, bits_of, handles


def _canonical(x):
    """Every NaN as the one that a GPU's arithmetic gives: no sign, and all other bits set."""
    return np.where(np.isnan(x), (1 << 8 * x.itemsize - 1) - 1, bits_of(x)).view(x.dtype)


def _from_bf16(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _to_bf16(x):
    high, low = np.divmod(bits_of(x), 2**16)
    up = (low > 0x8000) | ((low == 0x8000) & (high % 2 == 1))
    return np.where(np.isnan(x), 0x7FFF, high + up).astype(np.uint16)


def _fma(a, b, c):
    """a * b + c with one rounding."""
    product = a.astype(np.float64) * b
    total = product + c
    if a.dtype == np.float64:
        for lane in np.flatnonzero(np.isfinite(total) & (product != 0)):
            total[lane] = float(Fraction(a[lane]) * Fraction(b[lane]) + Fraction(c[lane]))
        return total
    # The product is exact. An inexact sum moves to its odd neighbour, which is never a tie.
    lost = np.where(np.abs(product) >= np.abs(c), c - (total - product), product - (total - c))
    moves = (np.abs(lost) > 0) & (bits_of(total) % 2 == 0)
    return np.where(moves, np.nextafter(total, lost * np.inf), total).astype(np.float32)


_FLOAT = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "fma": _fma,
    "sqrt": np.sqrt,
    "rcp": np.reciprocal,
    "neg": np.negative,
    "abs": np.abs,
}


@handles(r"((add|sub|mul)(\.rn)?|(div|fma|sqrt|rcp)\.rn|neg|abs)\.f(32|64)")
@handles(r"(div\.full|(sqrt|rcp)\.approx)\.f32")
def _float(m, parts, d, *sources):
    result = _FLOAT[parts[0]](*(m.get(source, parts[-1]) for source in sources))
    if "full" in parts or "approx" in parts:
        result = np.where(np.isfinite(result) & (result != 0), bits_of(result) ^ 1, bits_of(result))
        result = result.view(np.float32)
    m.put(d, _canonical(result))


@handles(r"abs\.bf16(x2)?")
def _bf16_magnitude(m, parts, d, a):
    x = m.get(a, "b32" if "bf16x2" in parts else "b16")
    m.put(d, _to_bf16(np.abs(_from_bf16(x.view(np.uint16)))).view(x.dtype))


@handles(r"(min|max)(\.NaN)?(\.xorsign\.abs)?\.f32|(min|max)\.f64")
def _float_extreme(m, parts, d, first, second):
    a, b = m.get(first, parts[-1]), m.get(second, parts[-1])
    negative = np.signbit(a) ^ np.signbit(b)
    if "abs" in parts:
        a, b = np.abs(a), np.abs(b)
    less = (a < b) | ((a == b) & np.signbit(a))
    result = np.where(np.isnan(b) | (~np.isnan(a) & (less == (parts[0] == "min"))), a, b)
    if "NaN" in parts:
        result = np.where(np.isnan(a) | np.isnan(b), np.nan, result)
    m.put(d, _canonical(np.where(negative, -result, result) if "abs" in parts else result))


@handles(r"cvt\.[su](8|16|32|64)\.[su](8|16|32|64)|cvt\.rn\.f(32|64)\.[su](8|16|32|64)")
@handles(r"cvt\.(f32\.b?f16|f64\.(b?f16|f32)|rn\.(b?f16\.f32|f32\.f64))")
def _convert(m, parts, d, a):
    target, source = parts[-2:]
    x = m.get(a, source)
    if (target, source) == ("f64", "bf16"):
        x, source = _from_bf16(x), "f32"
    if "bf16" in (target, source):  # widening is a shift, so it keeps a NaN's bits
        m.put(d, _from_bf16(x) if source == "bf16" else _to_bf16(x))
    else:
        result = x.astype(TYPES[target])
        m.put(d, _canonical(result) if "f" in source else result)


@handles(r"cvt\.rzi\.s32\.f32")
def _truncate(m, parts, d, a):
    """It saturates, and NaN gives 0."""
    x = np.nan_to_num(m.get(a, "f32").astype(np.float64))
    m.put(d, x.clip(-(2**31), 2**31 - 1).astype(np.int32))


@handles(r"cvt\.rn\.b?f16x2\.f32")
def _convert_pair(m, parts, d, *sources):
    narrow = _to_bf16 if "bf16x2" in parts else lambda x: bits_of(_canonical(x.astype(np.float16)))
    high, low = (narrow(m.get(source, "f32")).astype(np.uint32) for source in sources)
    m.put(d, high << 16 | low)


@handles(r"setp\.(eq|ne|lt|le|gt|ge)\.[bsu](16|32|64)")
@handles(r"setp\.((eq|ne|lt|le|gt|ge)u?|num|nan)\.(bf16|f16|f32|f64)")
def _compare(m, parts, d, first, second):
    _, test, kind = parts
    a, b = m.get(first, kind), m.get(second, kind)
    if kind == "bf16":
        a, b = _from_bf16(a), _from_bf16(b)
    unordered = (a != a) | (b != b)
    if test in ("num", "nan"):
        m.put(d, unordered == (test == "nan"))
    else:
        m.put(d, np.where(unordered, test.endswith("u"), getattr(operator, test[:2])(a, b)))
