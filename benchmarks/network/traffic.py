"""The bytes that cross between nodes, by the counters of the interface in GLOO_SOCKET_IFNAME."""

import contextlib
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import qcomm
from benchmarks.network import rivals
from benchmarks.network.parts import MIB, show
from benchmarks.timing import verdict

NUMEL = 25 * MIB
REPEATS = 3


class Meter:
    """Adds up what this node sends inside `counting`, and what a hook says that this rank did."""

    def __init__(self, counter, state=None):
        self._counter, self._state = counter, state
        self.interface = self.sent = self.saved = 0

    @contextlib.contextmanager
    def counting(self):
        self._add(-1)
        yield
        self._add(1)

    def _add(self, sign):
        dist.barrier()
        self.interface += sign * int(self._counter.read_text())
        dist.barrier()
        if self._state:
            self.sent += sign * self._state.bytes_sent
            self.saved += sign * self._state.bytes_saved


def repeat(call, counter, state=None):
    meter = Meter(counter, state)
    call()
    with meter.counting():
        for _ in range(REPEATS):
            call()
    return meter


def _collective(workload):
    def measure(rival, counter, device, node_size):
        formats = [] if rival in rivals.TORCH else [rival]
        calls, _ = rivals.calls(workload, NUMEL, formats, device)
        return repeat(calls[rival], counter)

    return measure


def _ddp(rival, counter, device, node_size):
    step, state = rivals.training(NUMEL, rival, device)
    return repeat(step, counter, state)


def _sharded(hybrid=False):
    """Gradients alone are counted in backward, with the parameters kept from forward."""

    def measure(rival, counter, device, node_size):
        world, (model, x) = dist.get_world_size(), rivals.mlp(NUMEL, device)
        x = x[:1]  # since some processors multiply bf16 very slowly
        shape = (world // node_size, node_size) if hybrid else (world,)
        mesh = init_device_mesh(device.type, shape, mesh_dim_names=("copy", "shard")[-len(shape) :])
        policy = MixedPrecisionPolicy(torch.bfloat16 if rival == rivals.BF16 else None)
        for module in (*model, model):
            fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
        state = None if rival in rivals.TORCH else qcomm.compress_fsdp(model, rival)
        meter = Meter(counter, state)
        for _ in range(REPEATS):
            loss = model(x).float().square().mean()
            with meter.counting():
                loss.backward()
        return meter

    return measure


# name: (what measures it, the times that the values cross between nodes)
WORKLOADS = {
    "All-reduce": (_collective("all_reduce"), 2),
    "Reduce-scatter": (_collective("reduce_scatter"), 1),
    "All-gather": (_collective("all_gather"), 1),
    "DDP step": (_ddp, 2),
    "HSDP step": (_sharded(hybrid=True), 2),
    "FSDP2's gradients": (_sharded(), 1),
}


def interface_counter():
    name = os.environ.get("GLOO_SOCKET_IFNAME", "?")
    counter = Path("/sys/class/net", name, "statistics/tx_bytes")
    return counter if counter.exists() else None


def traffic(device, args):
    """Each workload's bytes, beside the fewest that plain bf16 could send."""
    counter = interface_counter()
    if counter is None:
        return
    world, rows, reported = dist.get_world_size(), [], []
    nodes = world // args.node_size
    for workload, (measure, passes) in WORKLOADS.items():
        best = passes * 2 * NUMEL * (nodes - 1) / nodes
        row, fewer = [workload, f"{best / 1e6:.1f}"], {}
        for rival in (rivals.FP32, rivals.BF16, *args.formats):
            meter = measure(rival, counter, device, args.node_size)
            totals = torch.tensor([meter.interface / args.node_size, meter.sent, meter.saved])
            dist.all_reduce(totals := totals.to(device))
            interface, sent, saved = (totals / nodes / REPEATS).tolist()
            fewer[rival] = best / interface
            ratios = f" ({fewer[rival]:.2f})" * (rival in args.formats)
            row.append(f"{interface / 1e6:.1f}{ratios}")
            if sent:
                errors = [sent / interface - 1, saved / (best - interface) - 1]
                cells = [f"{error:+.1%}" for error in errors]
                reported.append([workload, rival, *cells, verdict(max(map(abs, errors)) < 0.1)])
        rows.append([*row, verdict(fewer["int8"] >= 1.5) if "int8" in fewer else ""])
    title = "25 MiB of fp32: MB that leave a node (times fewer than bf16 at best)"
    show(
        title,
        ["", "bf16 at best", rivals.FP32, rivals.BF16, *args.formats, "int8: 1.5 times"],
        rows,
    )
    header = ["", "", "bytes_sent", "bytes_saved", "Within 10%"]
    show("The hooks' counters beside the interface's", header, reported)
