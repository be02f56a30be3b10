"""Count what the Triton kernels compile to for sm_90, beside FBGEMM's. Needs no GPU.

    python -m benchmarks.triton_static

Instructions are counted once each, as they stand in the machine code. So decode and recode are
counted for one payload, unless the compiler unrolls that loop, as it does for fp32 and fp16. The
slow path of a division counts whether or not it runs. The lossless code's kernels are counted for
bf16, with all their branches, and with each loop over planes once.
"""

import importlib.util
import warnings
from unittest import mock

import torch

from benchmarks.timing import print_table, verdict
from devtools import gpu_launches as launches
from devtools.gpu_compiler import Compiler, compile_launches
from qcomm.formats import format_names

TARGET = "sm_90"
MX4_ENCODE_LIMIT = 30
HEADER = ("kernel", "instructions per value", "registers", "spills", "load bits", "store bits")


def fbgemm_mx4(direction):
    """FBGEMM's kernel, and the values that one pass through the loop of one program handles."""
    from fbgemm_gpu.triton import RoundingMode, quantize

    x = torch.empty(launches.NUMEL)
    payload = torch.empty(launches.NUMEL // 32 * 17, dtype=torch.uint8)

    def launch():
        if direction == "encode":
            quantize.triton_quantize_mx4(x, rounding_mode=RoundingMode.even)
        else:
            quantize.triton_dequantize_mx4(payload)

    with mock.patch("triton.JITFunction.run") as run:
        launch()
    with warnings.catch_warnings(action="ignore"):  # about its own source
        (kernel,) = compile_launches(TARGET, launch)
    return kernel, run.call_args.kwargs["GROUP_LOAD"] * 32


def row(name, kernel, values_per_program=None):
    values = values_per_program or launches.NUMEL / kernel.grid[0]
    per_value = len(kernel.instructions) * kernel.threads / values
    widths = [
        ", ".join(map(str, sorted(set(bits)))) for bits in (kernel.load_bits, kernel.store_bits)
    ]
    return name, round(per_value, 1), kernel.registers, kernel.spill_bytes, *widths


def main():
    rows = []
    with Compiler() as compiler:
        for launcher in (launches.encode, launches.decode, launches.recode):
            for format in format_names():
                (kernel,) = compiler.compile(TARGET, launcher, format)
                rows.append(row(f"{launcher.__name__} {format}", kernel))
        for format in ("int8", "mx4"):
            (kernel,) = compiler.compile(TARGET, launches.encode, format, torch.bfloat16)
            rows.append(row(f"encode {format} from bf16", kernel))
            (kernel,) = compiler.compile(TARGET, launches.encode, format, feedback=True)
            rows.append(row(f"encode {format} with residual", kernel))
        for name in ("measure", "write", "decode", "checksum"):
            (kernel,) = compiler.compile(TARGET, launches.lossless_kernel, name)
            rows.append(row(f"lossless {name}", kernel))
        peers = []
        if importlib.util.find_spec("fbgemm_gpu"):
            for direction in ("encode", "decode"):
                peers.append(row(f"FBGEMM {direction} mx4", *compiler.call(fbgemm_mx4, direction)))
        else:
            print("FBGEMM is not installed, so its rows are left out.\n")
    print_table(HEADER, rows + peers)

    mx4 = next(cells[1] for cells in rows if cells[0] == "encode mx4")
    wide = all(cells[4] == "128" for cells in rows if cells[0].startswith("encode"))
    print(f"MX4 encode within {MX4_ENCODE_LIMIT} instructions: {verdict(mx4 <= MX4_ENCODE_LIMIT)}")
    costs = {tuple(cells[0].split()): cells[1] for cells in rows}
    rot = [cost <= costs[key[0], "int4"] for key, cost in costs.items() if "rot" in key[1]]
    print(f"rot within int4's instructions: {verdict(all(rot))}")
    print(f"no spills: {verdict(not any(cells[3] for cells in rows))}")
    print(f"128-bit loads of the input: {verdict(wide)}")


if __name__ == "__main__":
    main()
