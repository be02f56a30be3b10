"""The codec kernels beside a copy, FBGEMM and torchao.

    python -m benchmarks.codec [--device cuda] [--only speed peers ...]

Times are in copies: the time of `Tensor.copy_` on as many fp32 values, taken in the same rounds.
"""

import argparse
import functools
import importlib
import subprocess
import sys

import torch

import qcomm
from benchmarks.dropin import drop_in
from benchmarks.timing import kernel_timings, print_table, verdict
from devtools.memory import peak_bytes
from qcomm.codec import ops
from qcomm.formats import format_names


def target_copies(format, device):
    if device.type == "cpu":
        from qcomm.cpu.simd.vector import has_feature  # a GPU's report runs without Numba

        if not has_feature("avx512bw"):
            return 1.3 if format.startswith("rot") else 4 if format == "int4" else 2.5
    return 2 if format == "int4" else 1.2


def in_copies(rivals, x, rounds=40):
    twin = torch.empty_like(x)
    timings = kernel_timings({"copy": lambda: twin.copy_(x), **rivals}, x.device, rounds)
    seconds = {name: timing.seconds for name, timing in timings.items()}
    copy = seconds.pop("copy")
    return {name: taken / copy for name, taken in seconds.items()}, copy


def into_buffers(x, format):
    """encode and decode, each into a buffer that already exists."""
    payload, out = qcomm.encode(x, format), torch.empty_like(x)
    return (
        functools.partial(qcomm.encode, x, format, out=payload),
        functools.partial(qcomm.decode, payload, format, out=out),
    )


def speed(x, formats):
    rows = []
    for format in formats:
        encode, decode = into_buffers(x, format)
        encode_bf16, decode_bf16 = into_buffers(x.bfloat16(), format)
        rivals = {"e": encode, "d": decode, "e16": encode_bf16, "d16": decode_bf16}
        cost, copy = in_copies(rivals, x)
        target = target_copies(format, x.device)
        met = verdict(max(cost.values()) <= target)
        rows.append([format, *(f"{c:.2f}" for c in cost.values()), f"{copy * 1e3:.2f}"])
        rows[-1].append(f"{target} {met}")
    header = ["Format", "Encode", "Decode", "Encode bf16", "Decode bf16", "Copy, ms", "Target"]
    print_table(header, rows)


def bandwidth(x, formats):
    """Each kernel's bytes read and written in a second, as a share of a copy's."""
    rows = []
    for format in formats:
        spec, numel, seed = qcomm.get_format(format).spec, x.numel(), x.new_ones(()).long()
        payload, residual = qcomm.encode(x, format), torch.zeros_like(x)
        pair = torch.stack([payload, qcomm.encode(x.flip(0), format)])
        encode, decode = into_buffers(x, format)
        feedback = functools.partial(ops.encode, x, payload, spec, numel, 1, residual, seed=seed)
        recode = functools.partial(ops.recode, pair, payload, spec, spec, numel, 2.0, seed=seed)
        kernels = {  # with the tensors of fp32 and the payloads that each moves
            "Encode": (encode, 1, 1),
            "Decode": (decode, 1, 1),
            "Encode with residual": (feedback, 3, 1),
            "Recode of 2": (recode, 0, 3),
            "Recode with residual": (functools.partial(recode, residual=residual), 2, 3),
        }
        cost, _ = in_copies({name: kernel[0] for name, kernel in kernels.items()}, x, rounds=20)
        rows.append([format])
        for name, (_, tensors, payloads) in kernels.items():
            moved = (tensors * x.nbytes + payloads * payload.nbytes) / (2 * x.nbytes)
            rows[-1].append(f"{moved / cost[name]:.0%} ({cost[name]:.2f})")
    target = "90%" if x.is_cuda else "77%, or 1.3 times the cost of the bytes"
    print(f"Share of a copy's bandwidth (and copies). The target is {target}.\n")
    print_table(["Format", *kernels], rows)


def recoding(x, formats):
    """The rot formats' recode of two payloads, beside int4's in the same rounds."""

    def recode(format):
        out = qcomm.encode(x, format)
        pair = torch.stack([out, qcomm.encode(x.flip(0), format)])
        return functools.partial(ops.recode, pair, out, format, format, x.numel(), 2.0)

    names = ["int4", *(format for format in formats if format.startswith("rot"))]
    cost, _ = in_copies({name: recode(name) for name in names}, x, rounds=20)
    rows = [[name, f"{cost[name]:.2f}", verdict(cost[name] <= cost["int4"])] for name in names[1:]]
    print_table(["Format", f"Recode; int4 takes {cost['int4']:.2f}", "No slower"], rows)


def group_sizes(x, formats):
    sizes, rows = (16, 32, 64, 128, 256), []
    for format in formats:
        if "group_size" in qcomm.get_format(format).options:
            rivals = {}
            for size in sizes:
                calls = into_buffers(x, qcomm.get_format(format, group_size=size))
                rivals["e", size], rivals["d", size] = calls
            cost, _ = in_copies(rivals, x, rounds=15)
            rows.append([format, *(f"{cost['e', s]:.2f} / {cost['d', s]:.2f}" for s in sizes)])
    print_table(["Encode / decode at group size", *map(str, sizes)], rows)


def fbgemm_codecs():
    comm = importlib.import_module("fbgemm_gpu.quantize_comm")
    for name in ("fp16", "bf16", "int8", "mx4"):
        codec = comm.QuantizedCommCodec(getattr(comm.SparseType, name.upper()))
        context = codec.create_context()
        encode = functools.partial(codec.encode, ctx=context)
        yield name, encode, functools.partial(codec.decode, ctx=context)


def torchao_codecs():
    mx = importlib.import_module("torchao.prototype.mx_formats.mx_tensor")
    for name, element in (("mx4", torch.float4_e2m1fn_x2), ("mxfp8", torch.float8_e4m3fn)):
        yield (
            name,
            lambda x, element=element: mx.to_mx(x, element, 32),
            lambda pair, element=element: mx.to_dtype(*pair[::-1], element, 32, torch.float32),
        )


def peers(x, formats):
    """Peers cannot write into a buffer, so here qcomm is also timed making its own."""
    rows = []
    for peer, codecs in (("FBGEMM", fbgemm_codecs), ("torchao", torchao_codecs)):
        try:
            for format, encode, decode in (c for c in codecs() if c[0] in formats):
                rivals = dict(zip("ed", into_buffers(x, format), strict=True))
                rivals["new e"] = functools.partial(qcomm.encode, x, format)
                rivals["new d"] = functools.partial(qcomm.decode, qcomm.encode(x, format), format)
                rivals["peer e"] = functools.partial(encode, x)
                rivals["peer d"] = functools.partial(decode, encode(x))
                cost, _ = in_copies(rivals, x, rounds=15)
                pairs = [
                    f"{cost[w + 'e']:.2f} / {cost[w + 'd']:.2f}" for w in ("", "new ", "peer ")
                ]
                rows.append([format, *pairs, peer])
        except (ImportError, OSError, NotImplementedError) as error:
            print(f"{peer} does not run here: {str(error).splitlines()[0]}\n")
    print_table(["Encode / decode", "qcomm, out=", "qcomm", "Peer", "Which"], rows)


def memory(x, formats):
    rows = []
    for format in formats:
        strided = x.bfloat16().view(2, -1).t()
        calls = (*into_buffers(x, format), into_buffers(strided, format)[0])
        peaks = [peak_bytes(call, x.device) for call in calls]
        met = verdict(max(peaks) < x.nbytes / 100)
        rows.append([format, *(f"{peak / 1024:.0f}" for peak in peaks), met])
    print_table(["KiB allocated", "Encode", "Decode", "Encode strided bf16", "Under 1%"], rows)


def start_up(x, formats):
    script = (
        "import time, torch; start = time.perf_counter(); import qcomm; "
        "imported = time.perf_counter(); "
        f"qcomm.encode(torch.ones(64, device='{x.device}'), 'mx4'); "
        "print(imported - start, time.perf_counter() - imported)"
    )
    runs = [subprocess.check_output([sys.executable, "-c", script]).split() for _ in range(3)]
    imported, first = (min(map(float, column)) for column in zip(*runs, strict=True))
    rows = [
        ["import qcomm, after torch", f"{imported:.3f}", f"0.2 {verdict(imported < 0.2)}"],
        ["first call, warm cache", f"{first:.3f}", f"1.5 {verdict(first < 1.5)}"],
    ]
    print_table(["Start-up", "Seconds", "Target"], rows)


PARTS = {
    p.__name__: p
    for p in (speed, peers, drop_in, bandwidth, recoding, group_sizes, memory, start_up)
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--mib", type=int, default=25, help="of fp32 input")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--formats", nargs="+", default=format_names())
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    x = torch.randn(args.mib * 2**18, device=args.device)
    print(f"{args.mib} MiB of fp32 on {args.device}, {args.threads} thread(s), in copies\n")
    for part in args.only:
        PARTS[part](x, args.formats)


if __name__ == "__main__":
    main()
