"""Moves, loads, stores, atomics and branches."""

import numpy as np

from tests.ptx.instructions.integers import OPERATIONS
from tests.ptx.instructions.table import TYPES, handles

_DATA = r"(\.v[24])?\.[bsuf](8|16|32|64)"


@handles(r"selp\.[bsuf](16|32|64)")
def _select(m, parts, d, a, b, c):
    m.put(d, np.where(m.get(c, "pred"), m.get(a, parts[-1]), m.get(b, parts[-1])))


@handles(r"mov\.(pred|[bsuf](16|32|64))")
def _move(m, parts, d, a):
    kind = parts[-1]
    if isinstance(a, list):
        pieces = [m.get(source, f"b{int(kind[1:]) // len(a)}") for source in a]
        m.put(d, np.stack(pieces, 1).view(TYPES[kind])[:, 0])
    elif isinstance(d, list):
        columns = m.get(a, kind).view(f"u{int(kind[1:]) // 8 // len(d)}").reshape(-1, len(d))
        for target, column in zip(d, columns.T, strict=True):
            m.put(target, column)
    else:
        m.put(d, m.get(a, kind))


def _listed(operand):
    return operand if isinstance(operand, list) else [operand]


@handles(r"ld\.param(::entry)?\.[bsuf](8|16|32|64)")
def _load_parameter(m, parts, d, a):
    name, _, offset = a[1:-1].partition("+")
    value = np.frombuffer(m.parameters[name], TYPES[parts[-1]], 1, int(offset or "0"))
    m.put(d, m.spread(value, parts[-1]))


@handles(rf"ld\.(global|shared(::cta)?){_DATA}")
def _load(m, parts, d, a):
    targets, dtype = _listed(d), TYPES[parts[-1]]
    data = m.load(parts[1].removesuffix("::cta"), m.address(a), len(targets) * dtype.itemsize)
    for target, column in zip(targets, data.view(dtype).T, strict=True):
        m.put(target, column)


@handles(rf"st\.(global|shared(::cta)?){_DATA}")
def _store(m, parts, a, b):
    data = np.stack([m.get(source, parts[-1]) for source in _listed(b)], 1).view(np.uint8)
    m.store(parts[1].removesuffix("::cta"), m.address(a), data)


@handles(r"atom\.global\.(cta|gpu)\.relaxed\.(add\.u|or\.b)(32|64)")
def _atomic(m, parts, d, a, b):
    operation, values = OPERATIONS[parts[-2]], m.get(b, parts[-1])
    m.put(d, m.update(m.address(a), operation, values, scope=parts[2]))


@handles(r"bra(\.uni)?|ret")
def _branch(m, parts, label=None):
    m.jump(label)
