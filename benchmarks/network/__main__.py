"""The collectives and a DDP step beside torch in fp32 and 16 bits, on a shaped or real link.

    sudo python -m benchmarks.network [--gbits 1 10 0] [--node-size 4] [--only targets traffic]
    torchrun ... -m benchmarks.network

Alone, it joins two network namespaces with a rate-limited link, runs a node of ranks in each, and
removes them afterwards. Under torchrun it measures the network that the ranks have.
"""

import argparse
import contextlib
import datetime
import json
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
from qcomm.cli import launch, options
from qcomm.cli.bench.sweep import link_gbits
from qcomm.cli.errors import UsageError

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
    if args.link is None:
        args.link = link_gbits(device)
    if dist.get_rank() == 0:
        link = f"{args.link:.3g} Gbit/s" if args.link else "no limit"
        nodes = f"{dist.get_world_size() // args.node_size} nodes of {args.node_size}"
        print(f"## {nodes} {dist.get_backend()} ranks, {link}\n", flush=True)
    for part in args.only:
        PARTS[part](device, args)


def in_namespaces(gbits, node_size, reports):
    with contextlib.ExitStack() as stack:
        names = stack.enter_context(namespaces.joined(gbits))
        store = Path(stack.enter_context(tempfile.TemporaryDirectory()), "store").as_uri()
        ranks = []
        for rank in range(len(names) * node_size):
            name = names[rank // node_size]
            command = ["ip", "netns", "exec", name, sys.executable, "-m", "benchmarks.network"]
            command += [*sys.argv[1:], "--as-rank", str(rank), store, str(gbits), str(reports)]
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
    add(
        "--node-size",
        type=int,
        default=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        help="ranks in a node",
    )
    add("--only", nargs="+", choices=PARTS, default=PARTS)
    add("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    add("--formats", nargs="+", default=["int8", "rot6", "rot4"])
    add("--kib", nargs="+", type=int, default=[4**k for k in range(1, 9)], help="the sweep's sizes")
    add("--budget", type=float, default=1.5, help="seconds to spend on each figure")
    add("--batches", nargs="+", type=int, default=[2, 4, 8], help="the transformer's, by rank")
    add("--threads", type=int, default=1)
    add("--plot", type=Path, help="draw the sweep, with a row for each of --gbits")
    add("--as-rank", nargs=4, help=argparse.SUPPRESS)
    parser.set_defaults(link=None, reports=None)
    args = parser.parse_args()
    if args.plot and not args.as_rank:
        if launch.under_torchrun() or "sweep" not in args.only:
            parser.error("--plot draws the sweep in namespaces; under torchrun, use qcomm bench")
        try:
            options.check_plot(args.plot)
        except UsageError as error:
            parser.error(str(error))

    if args.as_rank:
        rank, store, link, reports = args.as_rank
        args.link, args.reports = float(link), Path(reports)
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
        with tempfile.NamedTemporaryFile("r") as reports:
            try:
                for gbits in args.gbits:
                    in_namespaces(gbits, args.node_size, reports.name)
            except namespaces.NoNamespaces as error:
                sys.exit(str(error))
            if args.plot:
                from qcomm.cli.bench import plot

                plot.save(list(map(json.loads, reports)), args.plot)


if __name__ == "__main__":
    main()
