"""Execute a grid on CPU tensors, and do so for every launch that Triton makes."""

import contextlib
import math
from typing import NamedTuple

import numpy as np
import torch

from devtools.gpu_compiler import divert_launches
from tests.ptx.machine import BUFFER_BITS, Machine
from tests.ptx.memory import WARP, Fault, Memory
from tests.ptx.parsing import parse

_LANES_AT_ONCE = 2**14
_SCRATCH = [("u64", 0)] * 2  # the pointers that Triton adds to every kernel, and ours do not use


class Executed(NamedTuple):
    name: str
    buffers: dict[int, Memory]  # by the address of a storage

    def memory_of(self, tensor):
        return self.buffers[tensor.untyped_storage().data_ptr()]


@contextlib.contextmanager
def executing(edit=str):
    """Compile and execute every Triton launch, and list them. `edit` may plant a fault in PTX."""
    executed = []

    def receive(launch):
        ptx, metadata = edit(launch.compiled.asm["ptx"]), launch.compiled.metadata
        sizes = (launch.grid, metadata.num_warps * WARP, metadata.shared)
        executed.append(execute(ptx, launch.arguments + _SCRATCH, *sizes))

    with divert_launches("sm_90", receive):
        yield executed
    assert executed, "no kernel was launched"


def execute(ptx, arguments, grid, block_size, shared_bytes):
    """Each argument comes with its Triton type, as ("*fp32", tensor) or ("i64", 5)."""
    program, buffers = parse(ptx), {}
    values = [_as_bytes(kind, value, buffers) for kind, value in arguments]
    if [len(value) for value in values] != list(program.parameters.values()):
        raise Fault(f"the arguments of {program.name} do not fit its parameters")
    parameters = dict(zip(program.parameters, values, strict=True))
    memories, grid = list(buffers.values()), (*grid, 1, 1)[:3]
    blocks, step = range(math.prod(grid)), max(_LANES_AT_ONCE // block_size, 1)
    with np.errstate(all="ignore"):
        for first in blocks[::step]:
            batch = blocks[first : first + step]
            Machine(program, parameters, memories, grid, batch, block_size, shared_bytes).run()
    return Executed(program.name, buffers)


def _as_bytes(kind, value, buffers):
    if kind.startswith("*"):
        storage = value.untyped_storage()
        key = storage.data_ptr()
        if key not in buffers:
            base = (len(buffers) + 1 << BUFFER_BITS) + key % 512  # as aligned as the storage is
            data = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
            buffers[key] = Memory("global", data, base)
        return buffers[key].admit(value).to_bytes(8, "little")
    if kind in ("fp32", "fp64"):
        return np.array(value, f"float{kind[2:]}").tobytes()
    return int(value).to_bytes(max(int(kind[1:]) // 8, 1), "little", signed=kind[0] == "i")
