"""The peak memory of `qcomm report` on a large checkpoint of each kind, in tensors.

    python -m benchmarks.report_memory [KIND ...] [--gib 3]

The peak is the resident set, with mapped pages, beyond that for a tiny checkpoint of the same kind.
The target is under 1.5 tensors. torch's reader of distributed checkpoints copies each chunk, so
there it is one chunk more. Each checkpoint is written to a temporary folder, and then deleted.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from benchmarks.timing import print_table, verdict
from qcomm.cli import launch

MIB = 2**20
TENSOR_MIB = 256


def save_ckpt(tensors, folder):
    torch.save({"state_dict": tensors, "args": argparse.Namespace(out=folder)}, folder / "a.ckpt")


def save_safetensors(tensors, folder):
    from safetensors.torch import save_file

    save_file(tensors, folder / "model.safetensors")


def save_shards(tensors, folder, safe=True):
    from huggingface_hub import save_torch_state_dict

    half = sum(x.nbytes for x in tensors.values()) // 2
    save_torch_state_dict(tensors, folder, max_shard_size=half, safe_serialization=safe)


def save_distributed(tensors, folder):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    shards = {name: DTensor.from_local(x, mesh, [Shard(0)]) for name, x in tensors.items()}
    dcp.save(shards, checkpoint_id=folder)


# How each kind is saved, by how many ranks, and the target.
KINDS = {
    "ckpt": (save_ckpt, 1, 1.5),
    "safetensors": (save_safetensors, 1, 1.5),
    "safetensors-shards": (save_shards, 1, 1.5),
    "bin-shards": (lambda tensors, folder: save_shards(tensors, folder, safe=False), 1, 1.5),
    "npz": (lambda tensors, folder: np.savez(folder / "a.npz", **tensors), 1, 1.5),
    "distributed-1": (save_distributed, 1, 1.5 + 1),
    "distributed-4": (save_distributed, 4, 1.5 + 1 / 4),
}


def write(device, kind, jobs):
    x = torch.randn(max(nbytes for _, _, nbytes in jobs) // 4 // dist.get_world_size())
    for folder, count, nbytes in jobs:
        part = x[: nbytes // 4 // dist.get_world_size()]
        KINDS[kind][0]({f"layer.{n}": part + n for n in range(count)}, folder)


def peak_of_report(folder):
    """In a process of its own. Linux starts its count at this one's, which holds no tensors."""
    command = [sys.executable, "-m", "qcomm", "report", folder, "--formats", "int8"]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    return usage.ru_maxrss * 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=f"any of {', '.join(KINDS)}")
    parser.add_argument("--gib", type=int, default=3, help="of each checkpoint")
    args = parser.parse_args()
    if unknown := set(args.kinds) - set(KINDS):
        parser.error(f"unknown kind {unknown.pop()!r}; use any of {', '.join(KINDS)}")
    count, nbytes, rows = args.gib * 1024 // TENSOR_MIB, TENSOR_MIB * MIB, []
    for kind in args.kinds or KINDS:
        _, world, target = KINDS[kind]
        with tempfile.TemporaryDirectory() as tiny, tempfile.TemporaryDirectory() as large:
            jobs = [(Path(tiny), 2, 4096), (Path(large), count, nbytes)]
            launch.start_ranks(world, write, kind, jobs)
            base = min(peak_of_report(tiny) for _ in range(2))  # the first may compile kernels
            ratio = (peak_of_report(large) - base) / nbytes
        rows.append([kind, f"{base / MIB:.0f}", f"{ratio:.2f}", target, verdict(ratio < target)])
    title = f"{args.gib} GiB in tensors of {TENSOR_MIB} MiB"
    print_table([title, "Tiny, MiB", "Beyond that, tensors", "Under", ""], rows)


if __name__ == "__main__":
    main()
