"""The collectives and a DDP step beside torch in fp32 and 16 bits, on a link of known speed.

    sudo python -m benchmarks.network [--gbits 1 10 0] [--node-size 4] [--only targets traffic]
    torchrun ... -m benchmarks.network --link 25

Alone, it joins two network namespaces with a rate-limited link, runs a node of ranks in each, and
removes them afterwards. Under torchrun it measures the network that the ranks have.
"""

import argparse
import contextlib
import datetime
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.accuracy.workloads import DistilGPT2
from benchmarks.network import namespaces
from benchmarks.network.fine_tuning import fine_tuning
from benchmarks.network.layouts import estimates, layouts
from benchmarks.network.parts import memory, small, sweep, targets, transformer
from benchmarks.network.rivals import WORKLOADS
from benchmarks.network.traffic import traffic
from benchmarks.network.weights import pretrained_weights, sharded_steps
from qcomm.cli import launch

PARTS = {
    part.__name__: part
    for part in (
        targets,
        small,
        transformer,
        traffic,
        layouts,
        estimates,
        fine_tuning,
        sharded_steps,
        pretrained_weights,
        memory,
        sweep,
    )
}


def measure(device, args):
    torch.set_num_threads(args.threads)
    if dist.get_rank() == 0:
        link = f"{args.link:g} Gbit/s" if args.link else "no stated limit"
        nodes = f"{dist.get_world_size() // args.node_size} nodes of {args.node_size}"
        print(f"## {nodes} {dist.get_backend()} ranks, {link}\n", flush=True)
    for part in args.only:
        PARTS[part](device, args)


def in_namespaces(gbits, node_size):
    with contextlib.ExitStack() as stack:
        names = stack.enter_context(namespaces.joined(gbits))
        store = Path(stack.enter_context(tempfile.TemporaryDirectory()), "store").as_uri()
        ranks = []
        for rank in range(len(names) * node_size):
            name = names[rank // node_size]
            command = ["ip", "netns", "exec", name, sys.executable, "-m", "benchmarks.network"]
            command += [*sys.argv[1:], "--link", str(gbits), "--as-rank", str(rank), store]
            environment = {
                **os.environ,
                "GLOO_SOCKET_IFNAME": namespaces.INTERFACE,
                "QCOMM_NODE": name,
                "HF_HUB_OFFLINE": "1",  # a namespace reaches nothing but the other
            }
            ranks.append(stack.enter_context(subprocess.Popen(command, env=environment)))
            stack.callback(ranks[-1].kill)
        if any(rank.wait() for rank in ranks):
            sys.exit("a rank failed")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--gbits", nargs="+", type=float, default=[1, 10, 0], help="rates to shape; 0 is no limit")
    add("--link", type=float, default=0, help="under torchrun, the network's Gbit/s")
    add(
        "--node-size",
        type=int,
        default=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        help="ranks in a node",
    )
    add("--only", nargs="+", choices=PARTS, default=PARTS)
    add("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    add("--formats", nargs="+", default=["int8", "rot6", "rot4"])
    add(
        "--kib", nargs="+", type=int, default=[4**k for k in range(1, 10)], help="the sweep's sizes"
    )
    add("--budget", type=float, default=1.5, help="seconds to spend on each figure")
    add("--batches", nargs="+", type=int, default=[2, 4, 8], help="the transformer's, by rank")
    add("--threads", type=int, default=1)
    add("--save", type=Path, help="a JSON file for benchmarks.network.plot")
    add("--as-rank", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()

    if args.as_rank:
        rank, store = args.as_rank
        timeout = datetime.timedelta(minutes=2)
        dist.init_process_group(
            "gloo", store, timeout, world_size=2 * args.node_size, rank=int(rank)
        )
        measure(torch.device("cpu"), args)
        dist.barrier()
        dist.destroy_process_group()
    elif launch.under_torchrun():
        launch.join_torchrun(measure, args)
    else:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the clean-up runs
        if {"fine_tuning", "pretrained_weights"} & set(args.only):
            DistilGPT2().model()  # downloads it for the ranks
        try:
            for gbits in args.gbits:
                in_namespaces(gbits, args.node_size)
        except namespaces.NoNamespaces as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
