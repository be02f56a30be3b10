"""Find out whether NCCL lets ranks share a GPU.

NCCL rejects two ranks of one host on one GPU. If each rank has its own `NCCL_HOSTID`, NCCL treats
them as separate hosts and connects them by sockets. That can hang where it does not work, so a
trial runs first, in subprocesses that execute this file.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

_RANKS = 2


def pose_as_host(rank: int, one_machine: bool = True) -> None:
    """Make NCCL treat this rank as its own host. NCCL reads the variables once, on first use."""
    os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-rank-{rank}"
    if one_machine:
        os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket", NCCL_IB_DISABLE="1")


def obstacle(backend: str, device: str, seconds: float = 45) -> str:
    """Return why two ranks of `backend` cannot share `device`, or "" if they can."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-P", __file__, backend, device, folder, str(seconds)]
        trials = [
            subprocess.Popen(
                [*command, str(rank)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )
            for rank in range(_RANKS)
        ]
        try:
            deadline = time.monotonic() + seconds
            while None in (codes := [trial.poll() for trial in trials]) and not any(codes):
                if time.monotonic() > deadline:
                    return f"its trial did not finish in {seconds:g} seconds"
                time.sleep(0.05)
        finally:
            for trial in trials:
                trial.kill()
                trial.wait()
        for rank, code in enumerate(codes):
            if code:
                note = Path(folder, str(rank))
                return note.read_text() if note.exists() else f"its trial ended with status {code}"
    return ""


def _trial(backend: str, device: torch.device, folder: str, rank: int) -> None:
    """Run an all-to-all and an all-reduce, because NCCL connects peers and rings separately."""
    pose_as_host(rank)
    store = Path(folder, "store").as_uri()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    bound = device if backend == "nccl" else None
    dist.init_process_group(backend, store, world_size=_RANKS, rank=rank, device_id=bound)
    total = torch.full((_RANKS, 2**16), rank + 1.0, device=device)
    swapped = torch.empty_like(total)
    dist.all_to_all_single(swapped, total)
    dist.all_reduce(total, group=dist.new_group())
    if not (bool((total == 3).all()) and swapped.mean(1).tolist() == [1, 2]):
        raise RuntimeError("its trial delivered wrong values")
    dist.barrier()


def _main(backend: str, device: str, folder: str, seconds: str, rank: str) -> int:
    signal.alarm(int(float(seconds)) + 5)  # end this process even if its parent has died
    try:
        _trial(backend, torch.device(device), folder, int(rank))
    except Exception as error:
        Path(folder, rank).write_text(" ".join(f"{type(error).__name__}: {error}".split())[:400])
        return 1
    return 0


if __name__ == "__main__":
    os._exit(_main(*sys.argv[1:]))  # NCCL's teardown would wait for a peer that failed
