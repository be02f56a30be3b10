"""Explicit vectors for Numba, which LLVM lowers to AVX-512, AVX2, SSE or NEON.

A *staged* function is plain Python that runs once, when `jit.py` compiles it. Each operation on a
`Vector` emits one instruction, so Python's own `if` and `for` specialise and unroll, while `loop`
and `when` (in `flow.py`) branch at run time. Every float operation is one IEEE operation: nothing
is fused or reordered unless it says `fma`.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target


@dataclass(frozen=True)
class Lane:
    """The type of one lane: kind "f" (float), "i" (signed) or "u" (unsigned), and its width."""

    kind: str
    bits: int

    def llvm(self, lanes: int = 1) -> Any:
        floats = {16: ir.HalfType, 32: ir.FloatType, 64: ir.DoubleType}
        lane = floats[self.bits]() if self.kind == "f" else ir.IntType(self.bits)
        return lane if lanes == 1 else ir.VectorType(lane, lanes)


F16, F32, F64 = (Lane("f", bits) for bits in (16, 32, 64))
I8, I16, I32, I64 = (Lane("i", bits) for bits in (8, 16, 32, 64))
BOOL, U8, U16, U32, U64 = (Lane("u", bits) for bits in (1, 8, 16, 32, 64))

Operand: TypeAlias = "Vector | int | float"

_builders: list[Any] = []  # Numba's compiler lock keeps other threads out


@contextlib.contextmanager
def emitting(target: Any) -> Iterator[None]:
    """Send the instructions of staged code to an LLVM builder."""
    _builders.append(target)
    try:
        yield
    finally:
        _builders.pop()


def builder() -> Any:
    return _builders[-1]


def _arithmetic(floats: str, signed: str, unsigned: str = "", flip: bool = False) -> Any:
    def apply(self: "Vector", other: Operand) -> "Vector":
        a, b = _alike(other, self) if flip else _alike(self, other)
        name = {"f": floats, "i": signed, "u": unsigned or signed}[a.lane.kind]
        return Vector(getattr(builder(), name)(a.value, b.value), a.lane)

    return apply


def _comparison(symbol: str) -> Any:
    def apply(self: "Vector", other: Operand) -> "Vector":
        a, b = _alike(self, other)
        floats = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
        name = {"f": floats, "i": "icmp_signed", "u": "icmp_unsigned"}[a.lane.kind]
        return Vector(getattr(builder(), name)(symbol, a.value, b.value), BOOL)

    return apply


class Vector:
    """Lanes of one type in registers. A one-lane Vector is a scalar, and broadcasts."""

    def __init__(self, value: Any, lane: Lane) -> None:
        self.value, self.lane = value, lane
        self.lanes: int = value.type.count if isinstance(value.type, ir.VectorType) else 1

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", flip=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", ""), _arithmetic("fdiv", "", flip=True)
    __floordiv__, __mod__ = _arithmetic("", "sdiv", "udiv"), _arithmetic("", "srem", "urem")
    __and__, __or__ = _arithmetic("", "and_"), _arithmetic("", "or_")
    __xor__ = _arithmetic("", "xor")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "ashr", "lshr")
    __lt__, __le__, __eq__ = _comparison("<"), _comparison("<="), _comparison("==")
    __gt__, __ge__, __ne__ = _comparison(">"), _comparison(">="), _comparison("!=")

    def __neg__(self) -> "Vector":
        negate = builder().fneg if self.lane.kind == "f" else builder().neg
        return Vector(negate(self.value), self.lane)

    def __invert__(self) -> "Vector":
        return self ^ (2**self.lane.bits - 1)

    def __bool__(self) -> bool:
        raise TypeError("a Vector has no value until the kernel runs; use where() or when()")

    def __getitem__(self, lanes: int | slice | Sequence[int]) -> "Vector":
        """One lane, or a shuffle."""
        if isinstance(lanes, slice):
            lanes = range(self.lanes)[lanes]
        return shuffle(self, self, [lanes] if isinstance(lanes, int) else lanes)

    def view(self, lane: Lane) -> "Vector":
        """The same bits as lanes of another type."""
        kind = lane.llvm(self.lanes * self.lane.bits // lane.bits)
        return Vector(builder().bitcast(self.value, kind), lane)

    def to(self, lane: Lane) -> "Vector":
        """Convert each lane as C would: floats narrow by RNE, and truncate to integers."""
        old, wider = self.lane, lane.bits > self.lane.bits
        if old.kind == "f" and lane.kind == "f":
            name = "fpext" if wider else "fptrunc"
        elif "f" in (old.kind, lane.kind):
            names = {"fi": "fptosi", "fu": "fptoui", "if": "sitofp", "uf": "uitofp"}
            name = names[old.kind + lane.kind]
        else:
            name = ("sext" if old.kind == "i" else "zext") if wider else "trunc"
        return Vector(getattr(builder(), name)(self.value, lane.llvm(self.lanes)), lane)


def constant(values: float | Sequence[float], lane: Lane) -> Vector:
    """A scalar, or a vector with one lane for each value."""
    convert = float if lane.kind == "f" else int
    numbers = [convert(v) for v in (values if isinstance(values, Sequence) else [values])]
    kind = lane.llvm(len(numbers))
    return Vector(ir.Constant(kind, numbers if len(numbers) > 1 else numbers[0]), lane)


def broadcast(x: Operand, lane: Lane, lanes: int = 1) -> Vector:
    if not isinstance(x, Vector):
        return constant([x] * lanes, lane)
    if x.lane != lane or x.lanes not in (1, lanes):
        raise TypeError(f"{x.lanes} lanes of {x.lane} do not mix with {lanes} of {lane}")
    return x if x.lanes == lanes else x[[0] * lanes]


def _alike(*operands: Operand, lanes: int = 1) -> list[Vector]:
    vectors = [x for x in operands if isinstance(x, Vector)]
    lanes = max(lanes, *(x.lanes for x in vectors))
    return [broadcast(x, vectors[0].lane, lanes) for x in operands]


def _index(position: int) -> Any:
    return I32.llvm()(position)


def shuffle(a: Vector, b: Vector, picks: Sequence[int]) -> Vector:
    """Select the lanes `picks` from the concatenation of `a` and `b`."""

    def boxed(x: Vector) -> Any:
        empty = ir.Constant(ir.VectorType(x.lane.llvm(), 1), None)
        return x.value if x.lanes > 1 else builder().insert_element(empty, x.value, _index(0))

    mask = ir.Constant(ir.VectorType(I32.llvm(), len(picks)), list(picks))
    value = builder().shuffle_vector(boxed(a), boxed(b), mask)
    return Vector(value if len(picks) > 1 else builder().extract_element(value, _index(0)), a.lane)


def has_feature(name: str) -> bool:
    """Whether Numba compiles for a processor with this LLVM feature, such as "avx2"."""
    return f"+{name}" in cpu_target.target_context.codegen().magic_tuple()[2].split(",")


def processor() -> str:
    """LLVM's name for the processor that Numba compiles for, such as "znver4"."""
    return str(cpu_target.target_context.codegen().magic_tuple()[1])


def lookup(table: Sequence[int], index: Vector) -> Vector:
    """Signed bytes from a table of 16, for byte indices from 0 to 15."""
    if index.lanes == 32 and has_feature("avx2"):
        return intrinsic("llvm.x86.avx2.pshuf.b", constant([*table, *table], I8), index)
    if index.lanes > 16:
        half = index.lanes // 2
        return shuffle(lookup(table, index[:half]), lookup(table, index[half:]), range(2 * half))
    entries, result = constant(table, I8).value, constant([0] * 16, I8).value
    for lane in range(index.lanes):  # LLVM folds this into a byte shuffle where it can
        entry = builder().extract_element(entries, index[lane].value)
        result = builder().insert_element(result, entry, _index(lane))
    return Vector(result, I8)[: index.lanes]


def lookup_words(table: Sequence[int], index: Vector) -> Vector:
    """Up to 32 lanes of 16 bits from a table of 32. Only for processors with "avx512bw"."""
    full = index[[lane % index.lanes for lane in range(32)]]
    found = intrinsic("llvm.x86.avx512.permvar.hi.512", constant(table, index.lane), full)
    return found[: index.lanes]


def interleave(a: Vector, b: Vector, run: int, span: int) -> tuple[Vector, Vector]:
    """Alternate runs of lanes from `a` and `b`, within each `span` lanes.

    The first result takes the lower half of each span, and the second takes the upper half.
    """
    picks = [
        side + start + at + lane
        for start in range(0, a.lanes, span)
        for at in range(0, span // 2, run)
        for side in (0, a.lanes)
        for lane in range(run)
    ]
    return shuffle(a, b, picks), shuffle(a, b, [pick + span // 2 for pick in picks])


def pack_bytes(a: Vector, b: Vector, c: Vector, d: Vector) -> Vector:
    """Clamp four vectors of int32 to between 0 and 255, and pack them into one of bytes.

    The order is x86's: four lanes of `a`, of `b`, of `c` and of `d`, and then the next four.
    """
    for lanes, feature, name in ((16, "avx512bw", "avx512.{}.512"), (8, "avx2", "avx2.{}")):
        if a.lanes == lanes and has_feature(feature):
            to_words, to_bytes = (f"llvm.x86.{name.format(op)}" for op in ("packssdw", "packuswb"))
            halves = intrinsic(to_words, a, b, result=I16), intrinsic(to_words, c, d, result=I16)
            return intrinsic(to_bytes, *halves, result=U8)
    if a.lanes > 4:
        half = a.lanes // 2
        low, high = (pack_bytes(*(x[at : at + half] for x in (a, b, c, d))) for at in (0, half))
        return shuffle(low, high, range(4 * a.lanes))
    # LLVM turns each of these clamps into one instruction that narrows with saturation.
    both = (shuffle(x, y, range(8)) for x, y in ((a, b), (c, d)))
    first, second = (minimum(maximum(x, -(2**15)), 2**15 - 1).to(I16) for x in both)
    return minimum(maximum(shuffle(first, second, range(16)), 0), 255).to(U8)


def dot_pairs(x: Vector, weights: Vector | Sequence[int]) -> Vector:
    """Multiply lanes of int16 by `weights`, and add each adjacent pair into an int32."""
    weights = weights if isinstance(weights, Vector) else constant(weights, I16)
    if x.lanes == 32 and has_feature("avx512bw"):
        return intrinsic("llvm.x86.avx512.pmaddw.d.512", x, weights, result=I32)
    if x.lanes == 16 and has_feature("avx2"):
        return intrinsic("llvm.x86.avx2.pmadd.wd", x, weights, result=I32)
    products = x.to(I32) * weights.to(I32)
    return products[0::2] + products[1::2]


def where(mask: Vector, yes: Operand, no: Operand) -> Vector:
    a, b = _alike(yes, no, lanes=mask.lanes)
    return Vector(builder().select(mask.value, a.value, b.value), a.lane)


def any_lane(mask: Vector) -> Vector:
    return mask.view(Lane("u", mask.lanes)) != 0


def minimum(x: Vector, limit: Operand) -> Vector:
    """The smaller of the two, lane by lane. A NaN in `x` stays."""
    return where(x > limit, limit, x)


def maximum(x: Vector, limit: Operand) -> Vector:
    """The larger of the two, lane by lane. A NaN in `x` stays."""
    return where(x < limit, limit, x)


def reduce(x: Vector, combine: Callable[[Vector, Vector], Vector], lanes: int = 1) -> Vector:
    """Fold a vector in halves until `lanes` lanes are left."""
    while x.lanes > lanes:
        x = combine(x[: x.lanes // 2], x[x.lanes // 2 :])
    return x


def intrinsic(symbol: str, *args: Vector, result: Lane | None = None) -> Vector:
    """Call an LLVM intrinsic whose result has its arguments' width and, by default, their type."""
    lane = result or args[0].lane
    returned = lane.llvm(args[0].lanes * args[0].lane.bits // lane.bits)
    kind = ir.FunctionType(returned, [x.value.type for x in args])
    function = cgutils.get_or_insert_function(builder().module, kind, symbol)
    return Vector(builder().call(function, [x.value for x in args]), lane)


def _math(name: str, *operands: Operand) -> Vector:
    args = _alike(*operands)
    lane, lanes = args[0].lane, args[0].lanes
    return intrinsic(f"llvm.{name}.{f'v{lanes}' if lanes > 1 else ''}f{lane.bits}", *args)


def fma(a: Operand, b: Operand, c: Operand) -> Vector:
    """a * b + c with one rounding, on every processor."""
    return _math("fma", a, b, c)


def multiply_add(a: Operand, b: Operand, c: Operand) -> Vector:
    """a * b + c, fused only where the processor makes that faster."""
    return _math("fmuladd", a, b, c)


def sqrt(x: Vector) -> Vector:
    return _math("sqrt", x)


def floor(x: Vector) -> Vector:
    return _math("floor", x)
