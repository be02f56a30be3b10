"""The lossless code's size and speed, beside zstd on XORed byte planes.

    python -m benchmarks.lossless [--device cuda] [--only weights dtypes small]

Times are in copies: the time of `Tensor.copy_` on as many fp32 values, taken in the same rounds.
"""

import argparse
import functools
import importlib.util

import numpy as np
import torch

from benchmarks.codec import in_copies
from benchmarks.timing import best_seconds, print_table, verdict
from qcomm import lossless

SIGMA = 0.02
STEPS = (1, 10, 100)
MOST_BITS = {"No base": 11.6, 3e-4: 3.5, 1e-6: 0.35, "Unchanged": 0.05}  # for a bf16 value
MOST_COPIES = 5  # each way, on one CPU thread
ZSTD_LEVELS = (1, 3)


def adamw_steps(weights, lr, steps=STEPS):
    """Yield (step, the fp32 master weights after it, those before it), on Gaussian gradients."""
    master = weights.clone()
    optimizer = torch.optim.AdamW([master], lr=lr, fused=True)
    for step in range(1, max(steps) + 1):
        before = master.clone() if step in steps else None
        master.grad = torch.randn_like(master)
        optimizer.step()
        if step in steps:
            yield step, master.clone(), before


def as_integers(x):
    return x.view(getattr(torch, f"int{8 * x.itemsize}")).numpy()


def zstd(x, base, level):
    """Return the bytes that zstd takes, a call that encodes `x`, and one that decodes it.

    Each plane holds one byte of every value. The calls allocate nothing but zstd's results.
    """
    import zstandard

    compressor, decompressor = zstandard.ZstdCompressor(level), zstandard.ZstdDecompressor()
    new, old = as_integers(x), None if base is None else as_integers(base)
    out, spare, plane = np.empty_like(new), np.empty_like(new), np.empty(len(new), np.uint8)

    def encode():
        change, frames = new if old is None else np.bitwise_xor(new, old, out=spare), []
        for byte in range(x.itemsize):
            shifted = np.right_shift(change, 8 * byte, out=out) if byte else change
            np.copyto(plane, shifted, casting="unsafe")
            frames.append(compressor.compress(plane))
        return frames

    def decode(frames):
        for byte, frame in enumerate(frames):
            values = np.frombuffer(decompressor.decompress(frame), np.uint8)
            np.copyto(spare if byte else out, values, casting="unsafe")
            if byte:
                np.bitwise_or(out, np.left_shift(spare, 8 * byte, out=spare), out=out)
        return out if old is None else np.bitwise_xor(out, old, out=out)

    frames = encode()
    assert np.array_equal(decode(frames), new)
    return sum(map(len, frames)), encode, functools.partial(decode, frames)


def qcomm(x, base):
    payload, out = lossless.encode(x, base), torch.empty_like(x)
    decode = functools.partial(lossless.decode, payload, base, out=out)
    assert torch.equal(decode().view(torch.uint8), x.view(torch.uint8))
    return len(payload), functools.partial(lossless.encode, x, base), decode


def coders(device):
    """zstd runs only on the CPU, and only if the package `zstandard` is installed."""
    levels = ZSTD_LEVELS if device.type == "cpu" and importlib.util.find_spec("zstandard") else ()
    return {"qcomm": qcomm} | {f"zstd {n}": functools.partial(zstd, level=n) for n in levels}


def compare(x, base):
    """Return each coder's bits a value, and its copies to encode and to decode. qcomm is first."""
    sizes, rivals = {}, {}
    for name, coder in coders(x.device).items():
        sizes[name], rivals[name, "encode"], rivals[name, "decode"] = coder(x, base)
    cost, _ = in_copies(rivals, torch.ones_like(x, dtype=torch.float32), rounds=20)
    return [(8 * sizes[n] / x.numel(), cost[n, "encode"], cost[n, "decode"]) for n in sizes]


def cells(results):
    return [f"{bits:.3f}; {encode:.1f} / {decode:.1f}" for bits, encode, decode in results]


def weights(master):
    """bf16 weights, against the bounds on size and speed."""

    def cases():
        yield "No base", MOST_BITS["No base"], master, None
        for lr in (3e-4, 1e-6):
            for step, *pair in adamw_steps(master, lr):
                yield f"AdamW at {lr:g}, step {step}", MOST_BITS[lr], *pair
        yield "Unchanged", MOST_BITS["Unchanged"], master, master

    rows, is_bounded = [], master.is_cpu and torch.get_num_threads() == 1
    for name, most_bits, x, base in cases():
        results = compare(x.bfloat16(), None if base is None else base.bfloat16())
        (bits, *copies), *peers = results
        is_smaller = all(bits < peer[0] for peer in peers)
        is_faster = all(copies[0] < encode and copies[1] < decode for _, encode, decode in peers)
        verdicts = [
            f"{most_bits} {verdict(bits <= most_bits)}",
            verdict(max(copies) <= MOST_COPIES) if is_bounded else "",
            *(verdict(met) if peers else "" for met in (is_smaller, is_faster)),
        ]
        rows.append([name, *cells(results), *verdicts])
    targets = ["Bits", f"{MOST_COPIES} copies", "Smaller than zstd", "Faster than zstd"]
    print_table(["bf16", *coders(master.device), *targets], rows)


def dtypes(master):
    """Other dtypes. The integers are the weights in fixed point, with 8 bits for one sigma."""
    ((_, after, before),) = adamw_steps(master, 3e-4, steps=[10])
    rows = []
    for dtype in (torch.float16, torch.float32, torch.int16, torch.int32):
        scale = 1 if dtype.is_floating_point else 2**8 / SIGMA
        x, base = ((each * scale).to(dtype) for each in (after, before))
        name = str(dtype).removeprefix("torch.")
        rows.append([f"{name}, no base", *cells(compare(x, None))])
        rows.append([f"{name}, AdamW at 0.0003, step 10", *cells(compare(x, base))])
    print_table(["Dtype", *coders(master.device)], rows)


def small(master):
    """Whole calls on few values, where Python takes most of the time."""
    ((_, after, before),) = adamw_steps(master[: 2**16], 3e-4, steps=[10])
    rows = []
    for numel in (2**6, 2**12, 2**16):
        _, encode, decode = qcomm(after[:numel].bfloat16(), before[:numel].bfloat16())
        seconds = best_seconds({"encode": encode, "decode": decode}, master.device, calls=20)
        rows.append([f"{numel:,}", *(f"{taken * 1e6:.0f}" for taken in seconds.values())])
    print_table(["bf16 values", "Encode, µs", "Decode, µs"], rows)


PARTS = {part.__name__: part for part in (weights, dtypes, small)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--mib", type=int, default=25, help="of fp32 weights")
    parser.add_argument("--threads", type=int, default=1, help="of qcomm's; zstd has one")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    master = torch.randn(args.mib * 2**18, device=args.device) * SIGMA
    print(f"{len(master):,} weights of sigma {SIGMA} on {args.device}, {args.threads} thread(s)")
    print("A coder's cell has its bits a value; and then its copies to encode / decode.\n")
    for part in args.only:
        PARTS[part](master)


if __name__ == "__main__":
    main()
