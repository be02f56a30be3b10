"""The kernels that `Monitor` adds to a bucket, counted over the stubs on any machine."""

import os

import torch

import qcomm
from benchmarks.host.cuda import FORMAT, RANKS, step
from benchmarks.timing import print_table, verdict
from devtools import stub_cuda
from devtools.stub_cuda import models

BUCKETS = 2
# A bucket's MiB and parameters. All hold matrices, whose balancing takes some of the kernels.
CASES = [(1, 4), (25, 4), (100, 4), (25, 40), (25, 100)]


def launched() -> int:
    return sum(stub_cuda.counter(f"{by}_launches").value for by in ("runtime", "driver"))


def kernels(mib: int, parameters: int, monitor: qcomm.Monitor | None) -> float:
    """In a settled step, for each bucket."""
    model = models.ddp(BUCKETS, models.uneven(parameters, mib * 2**20 // 4))
    qcomm.compress_ddp(model, FORMAT, monitor=monitor)
    for _ in range(3):
        before = launched()
        step(model)
    return (launched() - before) / BUCKETS


if __name__ == "__main__":
    stub_cuda.be_rank_0(RANKS)
    print(f"Kernels that `Monitor` adds to a bucket, over the stubs. torch {torch.__version__}\n")
    added = {
        case: kernels(*case, qcomm.Monitor(every=1, min_snr_db=None)) - kernels(*case, None)
        for case in CASES
    }
    least = added[CASES[0]]
    print_table(
        ["MiB", "Parameters", "Kernels", "Ratio to the first", "Does not grow"],
        [[*case, f"{n:g}", f"{n / least:.1f}", verdict(n <= least)] for case, n in added.items()],
    )
    os._exit(0)
