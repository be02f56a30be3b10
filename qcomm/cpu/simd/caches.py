"""Staged prefetching for kernels that stream through memory a few KiB behind their prefetches."""

from qcomm.cpu.simd.flow import Pointer
from qcomm.cpu.simd.vector import U8, processor

LINE, PAGE = 64, 4096  # bytes in a cache line, and in a page
# On Zen 5, prefetching into the first-level cache makes a pass that only reads a fifth faster.
NEAR_LEVEL = 1 if processor() == "znver5" else 2

_PAGES_AHEAD = 5


def prefetch_page(position: Pointer) -> None:
    """Prefetch one line of a page a little beyond `position`. Call this at least once a page.

    That walks the page tables early. Otherwise a streamed store to a new page waits for the walk,
    which on a virtual machine can make a pass take half as long again.
    """
    Pointer((position.address + _PAGES_AHEAD * PAGE) | (PAGE - 1), U8).prefetch(0)
