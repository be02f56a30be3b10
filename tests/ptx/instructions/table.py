"""PTX's types, and which handler an opcode has."""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tests.ptx.memory import Fault

TYPES = {"pred": np.dtype(bool), "bf16": np.dtype("u2")} | {
    f"{kind}{8 * size}": np.dtype(f"{code}{size}")
    for kind, code in ("bu", "uu", "si", "ff")
    for size in (1, 2, 4, 8)
    if (kind, size) != ("f", 1)
}

HANDLERS = []


class Handler(NamedTuple):
    function: Callable
    parts: list[str]  # of the opcode
    gathers: str | None  # "warp" or "block", if it waits for all their threads


def handles(pattern, gathers=None):
    """The pattern spells out every modifier that the handler implements, so others are refused."""

    def register(function):
        HANDLERS.append((re.compile(pattern), function, gathers))
        return function

    return register


@functools.cache
def find(opcode):
    for pattern, function, gathers in HANDLERS:
        if pattern.fullmatch(opcode):
            return Handler(function, opcode.split("."), gathers)
    raise Fault(f"unknown instruction {opcode}; add it to tests/ptx/instructions")


def bits_of(x):
    return x.view(f"u{x.itemsize}")
