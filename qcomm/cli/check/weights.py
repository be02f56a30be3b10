"""Check that FSDP2's copy of the weights and weight sync deliver every bit, in fewer bytes."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import qcomm
from qcomm.cli.check import hooks, lossless
from qcomm.cli.check.case import Case, Mismatch, random, same_bits
from qcomm.cli.check.ranks import Nodes, Ranks, group_on

_STEPS = 4  # a GPU measures all modules ahead of their gathers from the second step on
_ROWS = 16  # for each rank
_LENGTHS = (1001, 4096)
# With no base, bf16 weights take about 11 of their 16 bits. So only changes fit in half.
_MOST_SENT = 1 / 2


def weights(ranks: Ranks) -> Iterator[Case]:
    for layout, nodes in ranks.layouts().items():
        # "auto" keeps no copy for the GPUs of one node.
        for place in ("auto", "device") if len(nodes) > 1 else ("host",):
            name = f"FSDP2's weights with weight_copy={place!r}, {layout}"
            yield Case(name, partial(_weight_copy, place, nodes))
        yield Case(f"weight sync, {layout}", partial(_weight_sync, nodes))


def _weight_copy(place: Any, nodes: Nodes, device: torch.device) -> None:
    """Compare what forward and backward compute with against torch's own gather of the shards."""
    world, rank = dist.get_world_size(), dist.get_rank()
    shapes = [(world * _ROWS, length) for length in _LENGTHS]
    model = hooks.Model([0.02 * random(0, *shape).to(device) for shape in shapes])
    in_forward: list[Tensor] = []
    in_backward: list[Any] = []
    shards, counts = [], []
    with group_on(nodes) as group:
        hooks.shard(model, torch.bfloat16, group, device)
        state = qcomm.compress_fsdp(model, weight_copy=place)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
        layer: Any
        for layer in model.layers:  # these hooks run after FSDP2's, which gather
            layer.register_forward_pre_hook(lambda m, _: in_forward.append(m.weight.data.clone()))
        inputs = [random(1 + rank, *shape).to(device, torch.bfloat16) for shape in shapes]
        for _ in range(_STEPS):
            parameters: list[Any] = list(model.parameters())
            shards += [each.detach().to_local().bfloat16() for each in parameters]
            leaves = [x.clone().requires_grad_() for x in inputs]
            before = _count(state)
            loss = model(*leaves)
            counts.append(_count(state) - before)  # forward sends nothing but weights
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            in_backward += [x.grad for x in leaves]
        expected = [_gathered(each, group) for each in shards]
        total = _gathered(torch.stack(counts)[None].to(device), group).sum(0)

    for index, truth in enumerate(expected):
        step = index // len(shapes)
        same_bits(f"bytes of the weights in step {step}'s forward", in_forward[index], truth)
        same_bits(f"bytes of the weights in step {step}'s backward", in_backward[index], truth)
        if step and torch.equal(truth, expected[index - len(shapes)]):
            raise Mismatch(f"step {step - 1} changed no weight, so a stale copy would pass")
    _require_few_bytes(total)


def _weight_sync(nodes: Nodes, device: torch.device) -> None:
    """The last rank is the source, and the others start from weights of their own."""
    source, rank = dist.get_world_size() - 1, dist.get_rank()

    def model(seed: int, step: int) -> list[Tensor]:
        return [lossless.weights(seed, step, 4 * _ROWS, length) for length in _LENGTHS]

    tensors, results, counts = [x.to(device) for x in model(rank, 0)], [], []
    with group_on(nodes) as group:
        sync = qcomm.WeightSync(group)
        for step in range(_STEPS):
            if rank == source:
                tensors = [x.to(device) for x in model(source, step)]
            before = _count(sync)
            sync.broadcast(tensors, source)
            counts.append(_count(sync) - before)
            results.append([x.clone() for x in tensors])
        total = _gathered(torch.stack(counts)[None].to(device), group).sum(0)

    for step, received in enumerate(results):
        for actual, truth in zip(received, model(source, step), strict=True):
            same_bits(f"bytes of the weights of step {step}", actual, truth)
    _require_few_bytes(total)


def _count(state: qcomm.FSDPState | qcomm.WeightSync) -> Tensor:
    return torch.tensor([state.bytes_sent, state.bytes_saved])


def _gathered(ours: Tensor, group: dist.ProcessGroup) -> Tensor:
    parts = [torch.empty_like(ours) for _ in range(group.size())]
    dist.all_gather(parts, ours, group)
    return torch.cat(parts).cpu()


def _require_few_bytes(counts: Tensor) -> None:
    """`counts` has all ranks' bytes sent and saved in each step. The first sends whole weights."""
    for step, (sent, saved) in enumerate(counts.tolist()):
        if step and dist.get_world_size() > 1 and not 0 < sent <= _MOST_SENT * (sent + saved):
            raise Mismatch(
                f"step {step} sent {sent} bytes, which is not just the change of weights that take "
                f"{sent + saved} in bf16"
            )
