"""Steps that send weights: FSDP2 and weight sync, each beside plain bf16."""

import contextlib
import itertools
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import qcomm
from benchmarks.accuracy.training import validation_loss
from benchmarks.accuracy.workloads import DistilGPT2
from benchmarks.network.parts import show
from benchmarks.network.traffic import Meter, interface_counter
from benchmarks.timing import verdict
from qcomm.cli.language_model import python_manual
from qcomm.comm.topology import node_name

WIDTH, LAYERS, LORA_RANK = 1024, 4, 8
STEPS, MEASURED = 24, 5  # the last steps are measured, after the default format's warm-up


def _measured(step, counter, state=None, before=lambda: None, steps=STEPS):
    """The medians of a late step: seconds, the busiest node's bytes, and bf16's fewest from it."""
    taken = []
    for _ in range(steps):
        before()
        with (meter := Meter(counter, state)).counting():
            start = time.perf_counter()
            step()
            seconds = time.perf_counter() - start
        everyones = [None] * dist.get_world_size()
        dist.all_gather_object(everyones, (node_name(), meter.sent + meter.saved))
        best = sum(nbytes for node, nbytes in everyones if node == node_name())
        dist.all_reduce(most := torch.tensor([seconds, meter.interface, best]), dist.ReduceOp.MAX)
        taken.append(most.tolist())
    return list(map(statistics.median, zip(*taken[-MEASURED:], strict=True)))


def _shard(model, layers):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*layers, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))


def _stepper(optimizer, loss):
    def step():
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


def _stack():
    """Return layers whose weights have the size usual in large models, and a noisy loss."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
    for layer in model:
        nn.init.normal_(layer.weight, std=0.02)
    torch.manual_seed(dist.get_rank())
    return model, lambda: (model(torch.randn(8, WIDTH)) * torch.randn(8, WIDTH)).sum()


def sharded_steps(device, args):
    """A whole FSDP2 step's bytes, at several learning rates."""
    counter, rows = interface_counter(), []
    if device.type != "cpu" or counter is None:
        return
    nodes = dist.get_world_size() // args.node_size
    best = 3 * 2 * LAYERS * WIDTH**2 * (nodes - 1) / nodes  # two gathers and a sum
    for format, lr in itertools.product(("rot6", "rot5"), (3e-4, 1e-5)):
        model, loss = _stack()
        _shard(model, list(model))
        qcomm.compress_fsdp(model, format)
        step = _stepper(torch.optim.AdamW(model.parameters(), lr), loss)
        _, nbytes, _ = _measured(step, counter, steps=10 + MEASURED // 2)
        sizes = f"{best / 1e6:.1f}", f"{nbytes / 1e6:.2f}", f"{best / nbytes:.2f}"
        rows.append([format, lr, *sizes, verdict(best / nbytes >= 4.5)])
    header = ["Gradients", "AdamW at", "bf16 at best", "qcomm", "Times fewer", "4.5 times"]
    show("FSDP2 at about step 10: MB that leave a node in a step", header, rows)


class _Lora(nn.Module):
    def __init__(self, layer):
        super().__init__()
        inputs, outputs = layer.weight.shape
        self.layer, self.down = layer, nn.Linear(inputs, LORA_RANK, bias=False)
        self.up = nn.Linear(LORA_RANK, outputs, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.layer(x) + self.up(self.down(x))


def _fine_tune(workload, counter, compressed, lora):
    torch.manual_seed(0)
    model = workload.model().train()
    blocks = next(each for each in model.modules() if isinstance(each, nn.ModuleList))
    if lora:
        model.requires_grad_(False)
        for block in blocks:
            block.attn.c_attn = _Lora(block.attn.c_attn)
    _shard(model, blocks)
    state = qcomm.compress_fsdp(model) if compressed else None
    lr = 3e-4 if lora else workload.learning_rate
    optimizer = torch.optim.AdamW(model.parameters(), lr, fused=True)
    generator = torch.Generator().manual_seed(dist.get_rank())
    step = _stepper(optimizer, lambda: model(workload.batch(generator)))
    figures = _measured(step, counter, state)
    return *figures, f"{validation_loss(workload, model):.4f}"


def _sync(workload, counter, compressed):
    """Rank 0 trains at a rate usual in RL, and sends its weights in bf16 after each step."""
    served = workload.model().bfloat16()
    weights, sync = [each.detach() for each in served.parameters()], qcomm.WeightSync()
    train = contextlib.nullcontext
    if dist.get_rank() == 0:
        model, generator = workload.model().train(), torch.Generator().manual_seed(0)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)
        step = _stepper(optimizer, lambda: model(workload.batch(generator)))

        def train():
            step()
            served.load_state_dict(model.state_dict())

    def plainly():
        for work in [dist.broadcast(each, 0, async_op=True) for each in weights]:
            work.wait()

    send = (lambda: sync.broadcast(weights, 0)) if compressed else plainly
    return *_measured(send, counter, sync, train, steps=10 + MEASURED // 2), ""


def pretrained_weights(device, args):
    """DistilGPT2 under FSDP2 with qcomm's default line, and its weight sync."""
    counter, rows = interface_counter(), []
    if device.type != "cpu" or counter is None:
        return
    text = python_manual().decode()
    workload = DistilGPT2((text[: len(text) * 9 // 10], text[len(text) * 9 // 10 :]))
    jobs = {
        "Full fine-tuning": lambda compressed: _fine_tune(workload, counter, compressed, False),
        "LoRA": lambda compressed: _fine_tune(workload, counter, compressed, True),
        "Weight sync": lambda compressed: _sync(workload, counter, compressed),
    }
    for name, job in jobs.items():
        seconds, nbytes, (_, best), losses = zip(job(False), job(True), strict=True)
        sizes = [f"{each / 1e6:.2f}" for each in (nbytes[0], best, nbytes[1])]
        times = (f"{each:.3f}" for each in seconds)
        rows.append([name, *sizes, f"{best / nbytes[1]:.1f}", *times, *losses])
    header = ["", "MB: gloo in bf16", "bf16 at best", "qcomm", "Times fewer"]
    header += ["Seconds: bf16", "qcomm", "Loss: bf16", "qcomm"]
    show("DistilGPT2: medians of a late step", header, rows)
