"""`QuantizedCommCodec`, encode plus decode, beside FBGEMM's.

    python -m benchmarks.dropin [--device cuda] [--mib 25] [--formats int8 mx4 ...]

The target is FBGEMM's time or less, for every format that it runs on the device.
"""

import argparse
import importlib

import torch

from benchmarks.timing import best_seconds, print_table, verdict
from qcomm import quantize_comm
from qcomm.formats import format_names

SMALL = 4096  # values; the cost of a call outweighs the work

# Each format as FBGEMM's codec is asked for it: a SparseType's name, and keywords.
CASES = [
    ("fp32", "FP32", {}),
    ("fp16", "FP16", {}),
    ("fp16", "FP16", {"loss_scale": 1024.0}),
    ("bf16", "BF16", {}),
    ("int8", "INT8", {}),
    ("hfp8", "FP8", {}),
    ("fp8", "FP8", {"row_dim": 32}),
    ("mx4", "MX4", {}),
]


def round_trip(module, precision, options, x):
    codec = module.QuantizedCommCodec(module.SparseType[precision], **options)
    context = codec.create_context()
    return lambda: codec.decode(codec.encode(x, context), context)


def compare(fbgemm, precision, options, x):
    """The table's cells for one tensor, and whether qcomm kept up (None: nothing to compare)."""
    rivals = {"qcomm": round_trip(quantize_comm, precision, options, x)}
    if fbgemm is not None:
        peer = round_trip(fbgemm, precision, options, x)
        try:
            peer()
            rivals["peer"] = peer
        except RuntimeError:  # FBGEMM has no rowwise FP8 on the CPU
            pass
    rounds, calls = (400, 10) if x.numel() <= SMALL else (40, 1)
    seconds = best_seconds(rivals, x.device, rounds=rounds, calls=calls)
    ours = f"{seconds['qcomm'] * 1e6:,.1f}"
    if "peer" not in seconds:
        return [ours, "-", "-"], None
    gain = seconds["peer"] / seconds["qcomm"]
    return [ours, f"{seconds['peer'] * 1e6:,.1f}", f"{gain:.2f}"], gain >= 1


def drop_in(x, formats):
    try:
        fbgemm = importlib.import_module("fbgemm_gpu.quantize_comm")
    except (ImportError, OSError) as error:
        fbgemm = None
        print(f"FBGEMM does not run here: {str(error).splitlines()[0]}\n")
    # FBGEMM's unscaled FP8 takes only two dimensions on the CPU.
    tensors = [torch.randn(SMALL, device=x.device).view(-1, 64), x.view(-1, 64)]
    rows = []
    for format, precision, options in CASES:
        if format in formats:
            results = [compare(fbgemm, precision, options, tensor) for tensor in tensors]
            kept_up = [met for _, met in results if met is not None]
            label = ", ".join([precision, *(f"{key}={value:g}" for key, value in options.items())])
            cells = [cell for cells, _ in results for cell in cells]
            rows.append([label, *cells, verdict(all(kept_up)) if kept_up else "no peer"])
    sizes = (f"{SMALL:,} values", f"{x.nbytes / 2**20:g} MiB")
    header = [name for size in sizes for name in (f"qcomm, {size}", "FBGEMM", "Speed-up")]
    print_table(["Encode + decode, us", *header, "At least as fast"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--mib", type=int, default=25, help="of fp32 input")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--formats", nargs="+", choices=format_names(), default=format_names())
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    drop_in(torch.randn(args.mib * 2**18, device=args.device), args.formats)


if __name__ == "__main__":
    main()
