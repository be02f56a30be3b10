"""Time the norms, forward plus backward, beside torch and beside moving their bytes.

python -m benchmarks.norm [--avx2] [--only layer] [--dtype bf16] [--no-compile] [--device cuda]

Parameters are fp32. Where torch has no kernel for that pairing (RMS norm, and layer and group norm
on a GPU), it gets parameters of the input's dtype, which is its fastest path.

"Moving" makes just the five passes that any norm must, with the same threads, into new tensors:
`x.clone()` reads x and writes y, and an integer `x ^ dy` reads both and writes dx. The norms' times
include Python and autograd, and that of moving does not.

Channels-last batch norm must make eight passes, because it needs sums over the whole tensor before
it can write. "Of memory" is the time of those passes, as the quickest of four compiled loops that
do no other work, over the norm's time. The loops too leave out Python and autograd.

On one CPU thread, channels-last bf16 batch norm is to be three times as fast as eager torch, or to
reach 85% of memory. Any other bf16 norm is to be twice as fast as eager torch, or to take at most
1.3 times as long as moving. Other dtypes are to be no slower than eager torch.
"""

import argparse
import copy
import functools
import inspect
import itertools
import operator
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator

import torch
from torch import nn

from benchmarks.timing import best_seconds, print_table, verdict
from qcomm import norm
from qcomm.cpu import jit
from qcomm.cpu.simd.caches import NEAR_LEVEL, prefetch_page
from qcomm.cpu.simd.flow import Pointer, Variable, fence, loop
from qcomm.cpu.simd.vector import I64, Vector, constant

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
IMAGES, TOKENS = (32, 64, 56, 56), (4096, 1024)
CASES = {
    "batch NCHW": (functools.partial(nn.BatchNorm2d, 64), IMAGES),
    "batch NHWC": (functools.partial(nn.BatchNorm2d, 64), IMAGES),
    "group NCHW": (functools.partial(nn.GroupNorm, 32, 64), IMAGES),
    "group NHWC": (functools.partial(nn.GroupNorm, 32, 64), IMAGES),
    "layer": (functools.partial(nn.LayerNorm, 1024), TOKENS),
    "rms": (functools.partial(nn.RMSNorm, 1024), TOKENS),
}
# torch (with Inductor), oneDNN and Numba read these as they load.
AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c",
}


def move(x: torch.Tensor, grad: torch.Tensor) -> Callable[[], object]:
    bits, grad_bits = (t.view({2: torch.int16, 4: torch.int32}[t.itemsize]) for t in (x, grad))
    return lambda: (bits.clone(), bits ^ grad_bits)


def sum_then_write(
    streams: bool, prefetches: bool, inputs: int, out: Vector, size: Vector, *addresses: Vector
) -> None:
    """Read the first `inputs` tensors of `size` words, and then write their XOR to `out`."""
    tensors, target = [Pointer(address, I64) for address in addresses[:inputs]], Pointer(out, I64)

    def lines(*written: Pointer) -> Iterator[tuple[Vector, Vector]]:
        for first in loop(0, size, 128):
            for tensor in (*tensors, *written) if prefetches else ():
                prefetch_page(tensor + first)
            for at in (first + offset for offset in range(0, 128, 8)):
                for tensor in tensors if prefetches else ():
                    tensor.prefetch(at + 1536 // inputs, NEAR_LEVEL)  # 12 KiB are in flight
                yield at, functools.reduce(operator.xor, (each.load(at, 8) for each in tensors))

    seen = Variable(constant([0] * 8, I64))
    for _, line in lines():
        seen.set(seen.get() ^ line)
    for at, line in lines(target):  # using `seen` keeps the compiler from dropping the first pass
        (target.stream if streams else target.store)(at, line ^ seen.get())
    fence()


@functools.cache
def compile_passes(*variant: object) -> Callable[[tuple[int, ...]], None]:
    key = f"{variant}{inspect.getsource(sum_then_write)}"  # the cache sees only qcomm's own edits
    return jit.kernel(key, functools.partial(sum_then_write, *variant), [I64] * 4)


def eight_passes(x: torch.Tensor, grad: torch.Tensor, *variant: bool) -> Callable[[], object]:
    kernels = [compile_passes(*variant, inputs) for inputs in (1, 2)]
    arguments = (x.nbytes // 8, x.data_ptr(), grad.data_ptr())
    outputs = [torch.empty_like(x) for _ in kernels]
    return lambda: [
        kernel((out.data_ptr(), *arguments)) for kernel, out in zip(kernels, outputs, strict=True)
    ]


def step(module: nn.Module, x: torch.Tensor, grad: torch.Tensor) -> Callable[[], object]:
    inputs = (x, *module.parameters())
    return lambda: torch.autograd.grad(module(x), inputs, grad)


def measure(case: str, dtype: torch.dtype, device: str, compiled: bool) -> dict[str, float]:
    build, shape = CASES[case]
    layout = torch.channels_last if "NHWC" in case else torch.contiguous_format
    x, grad = (torch.randn(shape, device=device).to(dtype, memory_format=layout) for _ in range(2))
    theirs = build(device=device)
    ours = norm.convert(copy.deepcopy(theirs))
    if case == "rms" or (device != "cpu" and "batch" not in case):
        theirs.to(dtype)
    rivals = {"moving": move(x, grad)}
    x.requires_grad_()
    rivals |= {"qcomm": step(ours, x, grad), "eager": step(theirs, x, grad)}
    if compiled:
        torch.compiler.reset()
        rivals["compiled"] = step(torch.compile(theirs, dynamic=False), x, grad)
    has_floor = case == "batch NHWC" and device == "cpu" and torch.get_num_threads() == 1
    variants = list(itertools.product((False, True), repeat=2)) if has_floor else []
    for variant in variants:  # like qcomm, each loop starts with the cache as moving leaves it
        rivals[f"before {variant}"] = rivals["moving"]
        rivals[f"passes {variant}"] = eight_passes(x, grad, *variant)
    times = best_seconds(rivals, device, rounds=80, calls=1 if device == "cpu" else 20)
    if has_floor:
        times["memory"] = min(times[f"passes {variant}"] for variant in variants)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--only", default="", help="run the cases whose names hold this")
    parser.add_argument("--dtype", choices=DTYPES, nargs="+", default=list(DTYPES))
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--runs", type=int, default=1, help="give the median of so many")
    parser.add_argument("--avx2", action="store_true", help="keep torch and qcomm to AVX2")
    args = parser.parse_args()
    if torch.device(args.device).type == "cuda" and not torch.cuda.is_available():
        parser.error(f"--device {args.device}: torch sees no GPU")
    if args.avx2 and not AVX2.items() <= os.environ.items():
        if (capability := torch.backends.cpu.get_cpu_capability()) not in ("AVX2", "AVX512"):
            parser.error(f"--avx2: torch finds only {capability} here; leave the option out")
        command = [sys.executable, "-m", "benchmarks.norm", *sys.argv[1:]]
        sys.exit(subprocess.call(command, env=os.environ | AVX2))
    torch.set_num_threads(args.threads)

    rows = []
    for name, case in itertools.product(args.dtype, (c for c in CASES if args.only in c)):
        runs = [
            measure(case, DTYPES[name], args.device, not args.no_compile) for _ in range(args.runs)
        ]
        ours = statistics.median(run["qcomm"] for run in runs)
        ratios = {
            key: statistics.median(run[key] / run["qcomm"] for run in runs) for key in runs[0]
        }
        speedup, cost = ratios["eager"], 1 / ratios["moving"]
        if name != "bf16":
            met = speedup >= 1
        elif "memory" in ratios:
            met = speedup >= 3 or ratios["memory"] >= 0.85
        else:
            met = speedup >= 2 or cost <= 1.3
        has_target = args.device == "cpu" and args.threads == 1
        rows.append(
            [
                case,
                name,
                f"{ours * 1e3:.2f}",
                f"{cost:.2f}",
                f"{ratios['memory']:.0%}" if "memory" in ratios else "-",
                f"{speedup:.2f}",
                f"{ratios['compiled']:.1f}" if "compiled" in ratios else "-",
                verdict(met) if has_target else "-",
            ]
        )
    header = ["norm", "input", "ms", "time over moving", "of memory", "x eager", "x compiled"]
    print_table([*header, "target"], rows)


if __name__ == "__main__":
    main()
