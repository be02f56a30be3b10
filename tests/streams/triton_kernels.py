"""Log Triton's kernels as the driver gets them, however they were launched.

The driver sees only addresses. So a kernel counts as touching all of each tensor that Triton was
given in an ordinary launch with the same numbers, and its IR says which of them it writes.
"""

import collections
import ctypes
import itertools
import re
from typing import NamedTuple

from torch import Tensor

from tests.streams import log, memory, torch_kernels

counts = collections.Counter()  # of "compiled" kernels, and of Triton's "ordinary" launches
heads = []  # of the IR of each kernel that was loaded
_loaded = {}  # by the driver's handle: a kernel's name and parameters
_given = []  # the arguments of the ordinary launch that is under way
_extents = collections.defaultdict(set)  # by a launch's numbers and a pointer's name, from there


class Parameter(NamedTuple):
    name: str
    nbytes: int
    is_pointer: bool
    is_written: bool


class Call(NamedTuple):
    """What `cuLaunchKernelEx` is given, less the stream."""

    function: int
    dimensions: tuple[int, ...]  # of the grid and the block, then the bytes of shared memory
    values: tuple[tuple[Parameter, int], ...]


class _Config(ctypes.Structure):
    _fields_ = (("dimensions", ctypes.c_uint * 7), ("stream", ctypes.c_uint64))


@ctypes.CFUNCTYPE(None, ctypes.POINTER(_Config), ctypes.c_uint64, ctypes.POINTER(ctypes.c_void_p))
def _on_launch(config, function, addresses):
    name, parameters = _loaded[function]
    values = tuple(
        (each, int.from_bytes(ctypes.string_at(addresses[index], each.nbytes), "little"))
        for index, each in enumerate(parameters)
    )
    numbers = function, *config.contents.dimensions, *(v for e, v in values if not e.is_pointer)
    pointers = [(each, address) for each, address in values if each.is_pointer and address]
    for (each, address), tensor in itertools.product(pointers, _given):
        if tensor.data_ptr() == address:
            found = [(span.start - address, span.nbytes) for span in torch_kernels.spans(tensor)]
            _extents[numbers, each.name].update(found)
    if not log.integer("watching"):
        return
    held, reads, writes, dangling = memory.allocations(), [], [], []
    for each, address in pointers:
        allocation = memory.find(address, held)
        rest = allocation.stop - address if allocation else 1
        for offset, nbytes in sorted(_extents.get((numbers, each.name)) or [(0, rest)]):
            span = log.Span(address + offset, max(min(nbytes, rest - offset), 0))
            (writes if each.is_written else reads).append(span)
        dangling += [] if allocation else [each.name]
    call = Call(function, tuple(config.contents.dimensions), values)
    fields = {"name": name, "call": call, "dangling": dangling}
    log.add_kernel(log.Kind.TRITON_KERNEL, config.contents.stream, reads, writes, **fields)


def install():
    from triton.backends.nvidia.compiler import CUDABackend
    from triton.compiler import CompiledKernel
    from triton.runtime.jit import JITFunction

    add_stages, load, run = CUDABackend.add_stages, CompiledKernel._init_handles, JITFunction.run

    def stop_at_the_ir(backend, stages, *options):
        add_stages(backend, stages, *options)
        for stage in stages.keys() - {"ttir"}:
            del stages[stage]
        stages["cubin"] = _no_machine_code

    def load_and_describe(kernel):
        if kernel.module is None:
            load(kernel)
            heads.append(re.sub(r' loc\(".*?\)\)', "", _header(kernel.asm["ttir"])))
            _loaded[kernel.function] = kernel.name, parameters_in(kernel.asm["ttir"])

    def count_and_run(kernel, *args, **options):
        counts["ordinary"] += 1
        _given[:] = [each for each in args if isinstance(each, Tensor)]
        try:
            return run(kernel, *args, **options)
        finally:
            _given.clear()

    CUDABackend.add_stages = stop_at_the_ir
    CompiledKernel._init_handles = load_and_describe
    JITFunction.run = count_and_run
    hook = ctypes.c_void_p.in_dll(log.stubs, "stub_on_launch")
    hook.value = ctypes.cast(_on_launch, ctypes.c_void_p).value


def _no_machine_code(module, metadata):
    """The stubs would not run it, and making it takes most of the compiler's time."""
    counts["compiled"] += 1
    metadata.update(name=module.get_entry_func_name(), shared=0, tensordesc_meta=[])
    for scratch in ("global_scratch", "profile_scratch"):
        metadata.update({f"{scratch}_size": 0, f"{scratch}_align": 1})
    return b"none"


_VALUE = r"%[\w.$#-]+"
_DERIVED = re.compile(
    rf"({_VALUE}) = (?:tt\.(?:addptr|bitcast|broadcast|expand_dims|reshape|splat|trans) )?"
    rf"({_VALUE})?"
)
_STORE = re.compile(rf"\btt\.(?:store|atomic_\w+|descriptor_store) [^%]*({_VALUE})")


def _header(ttir):
    return next(line.strip() for line in ttir.splitlines() if "tt.func public" in line)


def parameters_in(ttir):
    """A store that cannot be traced back to one parameter counts against them all."""
    declared = re.findall(rf"({_VALUE}): (?:!tt\.ptr|[a-z]+(\d+))", _header(ttir))
    origin, written = {name: name for name, bits in declared if not bits}, set()
    for line in ttir.splitlines():
        if store := _STORE.search(line):
            written.add(origin.get(store[1]))
        elif "!tt.ptr" in line and re.search(r"\btt\.(call|elementwise_inline_asm)\b", line):
            written.add(None)
        for value, source in _DERIVED.findall(line):  # `%a = %b` carries a value into a loop
            origin[value] = origin.get(source)
    return [
        Parameter(
            name, -(-int(bits or 64) // 8), not bits, not bits and bool({name, None} & written)
        )
        for name, bits in declared
    ]
