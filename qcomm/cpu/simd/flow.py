"""Memory and run-time control flow for staged code (see `vector.py`)."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from qcomm.cpu.simd.vector import I32, I64, U8, Lane, Operand, Vector, broadcast, builder


class Pointer:
    """The address of an array of one lane type. Accesses need no alignment and are unchecked."""

    def __init__(self, address: Vector | Any, lane: Lane) -> None:
        kind = lane.llvm().as_pointer()
        if isinstance(address, Vector):
            self.value = builder().inttoptr(address.value, kind)
        else:
            self.value = builder().bitcast(address, kind)
        self.lane = lane

    def __add__(self, index: Operand) -> "Pointer":
        return Pointer(builder().gep(self.value, [broadcast(index, I64).value]), self.lane)

    @property
    def address(self) -> Vector:
        return Vector(builder().ptrtoint(self.value, I64.llvm()), I64)

    def view(self, lane: Lane) -> "Pointer":
        return Pointer(self.value, lane)

    def where(self, condition: Vector, other: "Pointer") -> "Pointer":
        """This pointer if a scalar condition holds, and else `other`."""
        return Pointer(builder().select(condition.value, self.value, other.value), self.lane)

    def _at(self, index: Operand, lanes: int) -> Any:
        return builder().bitcast((self + index).value, self.lane.llvm(lanes).as_pointer())

    def load(self, index: Operand = 0, lanes: int = 1) -> Vector:
        return Vector(builder().load(self._at(index, lanes), align=1), self.lane)

    def store(self, index: Operand, x: Vector) -> None:
        builder().store(broadcast(x, self.lane, x.lanes).value, self._at(index, x.lanes), align=1)

    def stream(self, index: Operand, x: Vector) -> None:
        """Bypass the cache to store at an aligned address. Other threads see it after `fence`."""
        align = min(x.lanes * x.lane.bits // 8, 64)
        store = builder().store(x.value, self._at(index, x.lanes), align=align)
        store.set_metadata("nontemporal", builder().module.add_metadata([I32.llvm()(1)]))

    def copy_from(self, source: "Pointer", count: Operand) -> None:
        """Copy `count` elements from an array that does not overlap this one."""
        length = broadcast(count, I64).value
        cgutils.raw_memcpy(builder(), self.value, source.value, length, self.lane.bits // 8)

    def clear(self, count: Operand) -> None:
        size = broadcast(count, I64) * (self.lane.bits // 8)
        cgutils.memset(builder(), self.value, size.value, 0)

    def fetch_add(self, amount: Operand) -> Vector:
        """Add to the first element atomically, and return its old value."""
        addend = broadcast(amount, self.lane).value
        return Vector(builder().atomic_rmw("add", self.value, addend, "seq_cst"), self.lane)

    def prefetch(self, index: Operand, level: int = 2) -> None:
        """Prefetch a cache line. This is a hint, not an access, so any address is safe.

        `level` is the cache to fill. The first is up to a third slower than the second on Zen 4.
        """
        address = (self + index).view(U8).value
        kind = ir.FunctionType(ir.VoidType(), [address.type] + [I32.llvm()] * 3)
        function = cgutils.get_or_insert_function(builder().module, kind, "llvm.prefetch.p0")
        flags = (0, 4 - level, 1)  # for reading, with this locality, into the data cache
        builder().call(function, [address] + [I32.llvm()(flag) for flag in flags])


def stack(lane: Lane, count: int) -> Pointer:
    """An array on the stack that lasts for the whole function. Every call starts by zeroing it."""
    memory = cgutils.alloca_once(builder(), ir.ArrayType(lane.llvm(), count))
    memory.align = 64
    with builder().goto_entry_block():
        return Pointer(memory, lane)


def scratch(lane: Lane, count: int) -> Pointer:
    """Like `stack`, but never zeroed, for short routines. Write each element before reading it."""
    with builder().goto_entry_block():
        memory = builder().alloca(ir.ArrayType(lane.llvm(), count))
        memory.align = 64
        return Pointer(memory, lane)


def zeros(lane: Lane, count: int) -> Pointer:
    """A constant array of zeros."""
    name = builder().module.get_unique_name("zeros")
    values = ir.Constant(ir.ArrayType(lane.llvm(), count), None)
    memory = cgutils.global_constant(builder(), name, values)
    memory.align = 64
    return Pointer(memory, lane)


class Variable:
    """A Vector that can change inside `loop` or `when`. It lives in registers."""

    def __init__(self, first: Vector) -> None:
        self._slot, self._lane = cgutils.alloca_once(builder(), first.value.type), first.lane
        self.set(first)

    def get(self) -> Vector:
        return Vector(builder().load(self._slot), self._lane)

    def set(self, x: Vector) -> None:
        builder().store(x.value, self._slot)


def fence() -> None:
    builder().fence("seq_cst")


def call(address: Vector, *arguments: Vector) -> None:
    """Call a C function that returns nothing."""
    kind = ir.FunctionType(ir.VoidType(), [x.value.type for x in arguments])
    builder().call(
        builder().inttoptr(address.value, kind.as_pointer()), [x.value for x in arguments]
    )


def loop(start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Vector]:
    """`for i in loop(...)` emits its body once, as a run-time loop over a 64-bit index."""
    bounds = [broadcast(x, I64).value for x in (start, stop, step)]
    with cgutils.for_range_slice(builder(), *bounds) as (index, _):
        yield Vector(index, I64)


@contextmanager
def until(condition: Callable[[], Vector]) -> Iterator[None]:
    """`with until(...)` runs its body once, and then again until a condition holds at run time."""
    body, end = builder().append_basic_block(), builder().append_basic_block()
    builder().branch(body)
    builder().position_at_end(body)
    yield
    builder().cbranch(condition().value, end, body)
    builder().position_at_end(end)


def either(condition: Vector) -> Iterator[bool]:
    """`for holds in either(...)` emits its body for True and for False, and runs one of the two."""
    with builder().if_else(condition.value) as branches:
        for holds, branch in zip((True, False), branches, strict=True):
            with branch:
                yield holds


def when(condition: Vector, likely: bool | None = None) -> AbstractContextManager[Any]:
    """`with when(...)` runs its body only if a scalar condition holds at run time."""
    return builder().if_then(condition.value, likely=likely)
