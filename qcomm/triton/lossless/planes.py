"""Read and write a group's planes, and add up values over its 32 threads.

A thread's part of a plane has a bit for each one in its mask `present`, and starts where the parts
of the threads before it end. A `body` is (the address of a group's body, its length in int32), and
nothing outside it is touched. Positions count bits from its start.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from qcomm.triton.lossless.slices import blend, invert, popcount

Body: TypeAlias = tl.tuple


@triton.jit
def anywhere(x: tl.tensor) -> tl.tensor:
    """Return whether any thread of the program has a mask or a condition that is not zero."""
    return tl.max(x.to(tl.uint32)) != 0


@triton.jit
def _by_group(x: tl.tensor) -> tl.tensor:
    return tl.reshape(x, (x.numel // 32, 32))


@triton.jit
def _by_thread(x: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.broadcast_to(x[:, None], (x.numel, 32)), (x.numel * 32,))


@triton.jit
def group_sum(x: tl.tensor) -> tl.tensor:
    return _by_thread(tl.sum(_by_group(x), 1))


@triton.jit
def group_max(x: tl.tensor) -> tl.tensor:
    return _by_thread(tl.max(_by_group(x), 1))


@triton.jit
def pair_max(x: tl.tensor) -> tl.tensor:
    """Return the larger of each even thread's value and the next thread's, to both."""
    larger = tl.max(tl.reshape(x, (x.numel // 2, 2)), 1)
    return tl.reshape(tl.broadcast_to(larger[:, None], (x.numel // 2, 2)), x.shape)


@triton.jit
def share_out(position: tl.tensor, count: tl.tensor) -> "tuple[tl.tensor, tl.tensor]":
    """Return where each thread's `count` bits start, and where those of the last thread end."""
    ends = tl.reshape(tl.cumsum(_by_group(count), 1), count.shape)
    return position + ends - count, position + group_sum(count)


@triton.jit
def read_plane(
    body: Body, position: tl.tensor, present: tl.tensor
) -> "tuple[tl.tensor, tl.tensor]":
    """Return the plane as a mask, and the position after it."""
    start, position = share_out(position, popcount(present))
    return _deposit(read_bits(body, start), present), position


@triton.jit
def write_plane(body: Body, position: tl.tensor, bits: tl.tensor, present: tl.tensor) -> tl.tensor:
    """Return the position after the plane."""
    start, position = share_out(position, popcount(present))
    write_bits(body, start, _extract(bits, present))
    return position


@triton.jit
def read_bits(body: Body, position: tl.tensor) -> tl.tensor:
    """Return the 32 bits from `position` on. Those past the body are zero."""
    address, size = body
    index = position >> 5
    low = tl.load(address + index, index < size, 0).to(tl.uint32)
    high = tl.load(address + index + 1, index < size - 1, 0).to(tl.uint32)
    return ((high.to(tl.uint64) << 32 | low) >> (position & 31).to(tl.uint64)).to(tl.uint32)


@triton.jit
def write_bits(body: Body, position: tl.tensor, bits: tl.tensor) -> None:
    """OR `bits` into a body that was zeroed. Threads share its int32, so the ORs are atomic."""
    address, size = body
    both = bits.to(tl.uint64) << (position & 31).to(tl.uint64)
    for half in tl.static_range(2):
        index, part = (position >> 5) + half, (both >> 32 * half).to(tl.int32)
        tl.atomic_or(address + index, part, (part != 0) & (index < size), "relaxed", "cta")


@triton.jit
def _deposit(bits: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Spread the lowest bits over the ones of `mask`, as x86's PDEP does.

    Each byte takes its bits, and then all four bytes open a gap at each zero of the mask.
    """
    spread = bits & 0xFF
    for byte in range(8, 32, 8):
        spread |= (bits >> popcount(mask << 32 - byte).to(tl.uint32) & 0xFF) << byte
    for bit in range(7):
        spread = blend(_from_gap(mask, bit), spread << 1, spread)
    return spread & mask


@triton.jit
def _extract(bits: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Gather the bits at the ones of `mask`, as x86's PEXT does. This undoes `_deposit`."""
    bits &= mask
    for bit in range(6, -1, -1):
        bits -= (bits & _from_gap(mask, bit)) >> 1
    packed = bits & 0xFF
    for byte in range(8, 32, 8):
        packed |= (bits >> byte & 0xFF) << popcount(mask << 32 - byte).to(tl.uint32)
    return packed


@triton.jit
def _from_gap(mask: tl.tensor, bit: tl.tensor) -> tl.tensor:
    """Return ones from `bit` upwards in each byte where `mask` has a zero at `bit`."""
    return (invert(mask) & 0x01010101 << bit) * (0xFF >> bit)
