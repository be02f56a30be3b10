"""Staged prefetching for kernels that stream through memory a few KiB behind their prefetches."""

from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target

from qcomm.cpu.simd.flow import Pointer
from qcomm.cpu.simd.vector import I32, U8, builder

PAGE = 4096  # bytes

_PAGES_AHEAD = 5


def prefetch_near(line: Pointer) -> None:
    """Prefetch a cache line that is read soon, into the cache that serves this processor best.

    On Zen 5 that is the first-level cache, which makes a pass that only reads a fifth faster.
    Other processors get `Pointer.prefetch`, which fills the second-level cache.
    """
    if cpu_target.target_context.codegen().magic_tuple()[1] != "znver5":
        line.prefetch(0)
        return
    address = line.view(U8).value
    kind = ir.FunctionType(ir.VoidType(), [address.type] + [I32.llvm()] * 3)
    function = cgutils.get_or_insert_function(builder().module, kind, "llvm.prefetch.p0")
    flags = (0, 3, 1)  # for reading, with the highest locality, into the data cache
    builder().call(function, [address] + [I32.llvm()(flag) for flag in flags])


def prefetch_page(position: Pointer) -> None:
    """Prefetch one line of a page a little beyond `position`. Call this at least once a page.

    That walks the page tables early. Otherwise a streamed store to a new page waits for the walk,
    which on a virtual machine can make a pass take half as long again.
    """
    Pointer((position.address + _PAGES_AHEAD * PAGE) | (PAGE - 1), U8).prefetch(0)
