"""Compile what a launcher would launch, for a named GPU, on a machine that has none.

    def launch_encode():                      # at module level, so that it pickles
        codec.encode(torch.empty(4096), ...)  # CPU or meta tensors; nothing runs

    with Compiler() as compiler:              # a process without TRITON_INTERPRET
        (kernel,) = compiler.compile("sm_90", launch_encode)
    assert kernel.spill_bytes == 0

A process that has no TRITON_INTERPRET itself can call `compile_launches` directly. Triton's own
launch path binds and specialises the arguments, so the code is what that GPU would be given.
`divert_launches` hands over each launch with its arguments, for `tests/ptx` to execute.
"""

import contextlib
import functools
import multiprocessing
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self
from unittest import mock


class Target(NamedTuple):
    backend: str
    arch: int | str
    warp_size: int


Launcher = Callable[..., object]

TARGETS = {
    "sm_80": Target("cuda", 80, 32),
    "sm_90": Target("cuda", 90, 32),
    "sm_100": Target("cuda", 100, 32),
    "gfx942": Target("hip", "gfx942", 64),
}


@dataclass(frozen=True)
class Kernel:
    """One launch, compiled."""

    name: str
    target: str
    key: str  # equal for two launches exactly when the second needs no compilation
    grid: tuple[int, ...]
    threads: int  # in a program
    ttgir: str
    assembly: str  # PTX, or AMDGCN
    instructions: tuple[str, ...]  # SASS or AMDGCN, without predicates and padding
    registers: int  # for each thread
    spill_bytes: int  # for each thread
    shared_bytes: int

    def count(self, pattern: str) -> int:
        """The number of machine instructions that start with a regular expression."""
        return sum(bool(re.match(pattern, line)) for line in self.instructions)

    @property
    def load_bits(self) -> list[int]:
        """The width of each load from global memory."""
        return self._widths(r"LDG\b|(global|buffer|flat)_load")

    @property
    def store_bits(self) -> list[int]:
        """The width of each store to global memory."""
        return self._widths(r"STG\b|(global|buffer|flat)_store")

    def _widths(self, pattern: str) -> list[int]:
        opcodes = [line.split()[0] for line in self.instructions if re.match(pattern, line)]
        return [_width(opcode) for opcode in opcodes]


class Launch(NamedTuple):
    """What Triton would hand to the GPU's driver."""

    compiled: Any  # Triton's CompiledKernel
    grid: tuple[int, ...]
    arguments: list[tuple[str, Any]]  # those that are not compiled in, as ("*fp32", tensor)


def compile_launches(target: str, launcher: Launcher, *args: Any, **kwargs: Any) -> list[Kernel]:
    """Call `launcher`, and return a `Kernel` for each launch that it makes. None of them runs."""
    launches: list[Launch] = []
    with divert_launches(target, launches.append):
        launcher(*args, **kwargs)
    return [_describe(launch.compiled, target, launch.grid) for launch in launches]


@contextlib.contextmanager
def divert_launches(target: str, receive: Callable[[Launch], object]) -> Iterator[None]:
    """Compile every Triton launch for `target`, and pass it to `receive` in place of a GPU."""
    import triton
    from triton.backends.compiler import GPUTarget

    if triton.knobs.runtime.interpret:
        raise RuntimeError("TRITON_INTERPRET is set, so nothing compiles here; use a Compiler")
    run = triton.JITFunction.run

    def divert(function: Any, *args: Any, grid: Any, warmup: bool, **options: Any) -> Any:
        compiled = run(function, *args, grid=grid, warmup=True, **options)
        if not warmup:
            named = {name: options[name] for name in function.arg_names if name in options}
            bound = function.signature.bind(*args, **named)
            bound.apply_defaults()
            types = tuple(compiled.src.signature[name] for name in bound.arguments)
            arguments = list(_flatten(types, tuple(bound.arguments.values())))
            sizes = grid(bound.arguments) if callable(grid) else grid
            receive(Launch(compiled, tuple(sizes), arguments))
        return compiled

    driver = mock.Mock()
    driver.get_current_device.return_value = target  # Triton keeps its kernels by device
    driver.get_current_target.return_value = GPUTarget(*TARGETS[target])
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.JITFunction, "run", divert),
    ):
        yield


class Compiler:
    """A process in which kernels are compiled, while this one interprets them."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pool = ProcessPoolExecutor(1, context, initializer=_leave_interpreter)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run any module-level function in the compiling process."""
        return self._pool.submit(_report_as_text, function, *args, **kwargs).result()

    def compile(self, target: str, launcher: Launcher, *args: Any, **kwargs: Any) -> list[Kernel]:
        """Run `compile_launches` in the compiling process.

        Let `launcher` make its own tensors, since pickling would change their addresses.
        """
        return self.call(compile_launches, target, launcher, *args, **kwargs)


def _leave_interpreter() -> None:
    os.environ.pop("TRITON_INTERPRET", None)


def _report_as_text(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except Exception as error:  # Triton's errors do not all survive pickling
        raise RuntimeError(f"{type(error).__name__}: {error}") from error


def _flatten(kind: Any, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(kind, tuple):
        for pair in zip(kind, value, strict=True):
            yield from _flatten(*pair)
    elif kind != "constexpr":
        yield kind, value


def _describe(compiled: Any, target: str, grid: tuple[int, ...]) -> Kernel:
    return replace(_disassemble(compiled, target), grid=grid)


@functools.cache  # Triton returns the same object for each launch of a kernel
def _disassemble(compiled: Any, target: str) -> Kernel:
    read = _read_cubin if "cubin" in compiled.asm else _read_amdgcn
    return Kernel(
        name=compiled.name,
        target=target,
        key=compiled.hash,
        grid=(),
        threads=compiled.metadata.num_warps * TARGETS[target].warp_size,
        ttgir=compiled.asm["ttgir"],
        shared_bytes=compiled.metadata.shared,
        **read(compiled),
    )


def _read_cubin(compiled: Any) -> dict[str, Any]:
    import triton

    tools = triton.knobs.nvidia
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([tools.cuobjdump.path, "-res-usage", file.name], text=True)
        listing = [tools.nvdisasm.path, "-c", "-ndf", file.name]
        sass = subprocess.run(listing, capture_output=True, check=True, text=True).stdout
    lines = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?(.*?)\s*;", sass)
    return {
        "assembly": compiled.asm["ptx"],
        "instructions": tuple(line for line in lines if line != "NOP"),
        "registers": _number(r"REG:(\d+)", usage),
        "spill_bytes": _number(r"STACK:(\d+)", usage) + _number(r"LOCAL:(\d+)", usage),
    }


def _read_amdgcn(compiled: Any) -> dict[str, Any]:
    text = compiled.asm["amdgcn"]
    lines = re.findall(r"^\t((?:[sv]|ds|global|buffer|flat|scratch)_[^;\n]*)", text, re.MULTILINE)
    return {
        "assembly": text,
        "instructions": tuple(line.strip() for line in lines if not line.startswith("s_nop")),
        "registers": _number(r"\.vgpr_count:\s+(\d+)", text),
        "spill_bytes": _number(r"\.private_segment_fixed_size:\s+(\d+)", text),
    }


def _number(pattern: str, text: str) -> int:
    return int(re.findall(pattern, text)[0])


def _width(opcode: str) -> int:
    if match := re.search(r"\.[US]?(8|16|64|128|256)\b", opcode):
        return int(match[1])
    if match := re.search(r"dwordx(\d)", opcode):
        return 32 * int(match[1])
    return 8 if "byte" in opcode else 16 if "short" in opcode else 32
