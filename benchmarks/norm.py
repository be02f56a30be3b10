"""Time the norms, forward plus backward, beside eager and compiled torch.

python -m benchmarks.norm [--device cuda] [--only layer] [--dtype bf16] [--no-compile]

Parameters are fp32. Where torch has no kernel for that pairing (RMS norm, and layer and group norm
on a GPU), it gets parameters of the input's dtype, which is its fastest path. "Bandwidth" is
a share of a copy's, counting the five passes over the input that forward and backward must make.
"""

import argparse
import copy
import functools
import itertools
import statistics
from collections.abc import Callable

import torch
from torch import nn

from benchmarks.timing import best_seconds, print_table, verdict
from qcomm import norm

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


def step(module: nn.Module, x: torch.Tensor, grad: torch.Tensor) -> Callable[[], object]:
    inputs = (x, *module.parameters())
    return lambda: torch.autograd.grad(module(x), inputs, grad)


def measure(case: str, dtype: torch.dtype, device: str, compiled: bool) -> dict[str, float]:
    build, shape = CASES[case]
    layout = torch.channels_last if "NHWC" in case else torch.contiguous_format
    x, grad, spare = (
        torch.randn(shape, device=device).to(dtype, memory_format=layout) for _ in range(3)
    )
    theirs = build(device=device)
    ours = norm.convert(copy.deepcopy(theirs))
    if case == "rms" or (device != "cpu" and "batch" not in case):
        theirs.to(dtype)
    rivals = {"copy": functools.partial(spare.copy_, x.detach())}
    x.requires_grad_()
    rivals |= {"qcomm": step(ours, x, grad), "eager": step(theirs, x, grad)}
    if compiled:
        torch.compiler.reset()
        rivals["compiled"] = step(torch.compile(theirs, dynamic=False), x, grad)
    return best_seconds(rivals, device, rounds=80, calls=1 if device == "cpu" else 20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--only", default="", help="run the cases whose names hold this")
    parser.add_argument("--dtype", choices=DTYPES, nargs="+", default=list(DTYPES))
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--runs", type=int, default=1, help="give the median of so many")
    args = parser.parse_args()
    if torch.device(args.device).type == "cuda" and not torch.cuda.is_available():
        parser.error(f"--device {args.device}: torch sees no GPU")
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
        speedup = ratios["eager"]
        target = 1 if name != "bf16" else 2 if case == "group NCHW" else 3
        has_target = args.device == "cpu" and args.threads == 1
        rows.append(
            [
                case,
                name,
                f"{ours * 1e3:.2f}",
                f"{2.5 * ratios['copy']:.0%}",
                f"{speedup:.1f}",
                f"{ratios['compiled']:.1f}" if "compiled" in ratios else "-",
                f"{target}: {verdict(speedup >= target)}" if has_target else "-",
            ]
        )
    print_table(["norm", "input", "ms", "bandwidth", "x eager", "x compiled", "target"], rows)


if __name__ == "__main__":
    main()
