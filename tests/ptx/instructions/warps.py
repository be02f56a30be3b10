"""Instructions that the threads of a warp or a block execute together."""

import functools

import numpy as np

from tests.ptx.instructions.integers import OPERATIONS
from tests.ptx.instructions.table import handles
from tests.ptx.memory import WARP, Fault


def _require_whole_warps(m, members="-1"):
    warps = m.active.reshape(-1, WARP)
    if (warps.any(1) != warps.all(1)).any() or (m.get(members, "s32")[m.active] != -1).any():
        raise Fault("only part of a warp takes part")


@handles(r"bar\.sync", "block")
@handles(r"bar\.warp\.sync", "warp")
def _barrier(m, parts, operand):
    m.synced["warp"][m.active] = m.time
    if "warp" in parts:
        _require_whole_warps(m, operand)
    else:
        m.synced["block"][m.active] = m.time


@handles(r"shfl\.sync\.(up|down|bfly|idx)\.b32", "warp")
def _shuffle(m, parts, d, a, b, c, members):
    _require_whole_warps(m, members)
    lane, value, control = m.lanes % WARP, m.get(b, "s32") & 31, m.get(c, "s32")
    segment = control >> 8 & 31
    limit = lane & segment | control & 31 & ~segment
    indexed = lane & segment | value & ~segment
    source = {"up": lane - value, "down": lane + value, "bfly": lane ^ value}.get(parts[2], indexed)
    source = np.where(source >= limit if parts[2] == "up" else source <= limit, source, lane)
    m.put(d, m.get(a, "b32")[m.lanes - lane + source])


@handles(r"redux\.sync\.((add|min|max)\.[su]|(and|or|xor)\.b)32", "warp")
def _reduce(m, parts, d, a, members):
    _require_whole_warps(m, members)
    columns = m.get(a, parts[-1]).reshape(-1, WARP).T
    m.put(d, functools.reduce(OPERATIONS[parts[2]], columns).repeat(WARP))


@handles(r"(ld|st)matrix\.sync\.aligned\.m8n8\.x[124](\.trans)?\.shared(::cta)?\.b16", "warp")
def _matrix(m, parts, first, second):
    """Lane 8i + r gives the address of row r of matrix i. Lane 4r + c holds that row's pair c."""
    _require_whole_warps(m)
    loading = parts[0] == "ldmatrix"
    registers, operand = (first, second) if loading else (second, first)
    address, lane = m.address(operand), m.lanes % WARP
    if (address[m.active & (lane < 8 * len(registers))] % 16).any():
        raise Fault("a misaligned row of a matrix")
    for number, register in enumerate(registers):
        places = []
        for half in (0, 1):
            row, column = lane // 4, lane % 4 * 2 + half
            row, column = (column, row) if "trans" in parts else (row, column)
            places.append(address[m.lanes - lane + 8 * number + row] + 2 * column)
        if loading:
            halves = np.hstack([m.load("shared", place, 2) for place in places])
            m.put(register, halves.view(np.uint32)[:, 0])
        else:
            data = m.get(register, "b32").view(np.uint8).reshape(-1, 2, 2)
            for half, place in enumerate(places):
                m.store("shared", place, data[:, half])
