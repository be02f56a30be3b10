"""Check the collectives against what the reference codec gives for every rank's values."""

import functools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import qcomm
from qcomm.cli.check import ways
from qcomm.cli.check.case import Case, same
from qcomm.cli.check.ranks import (
    FORMAT,
    Nodes,
    Ranks,
    every_ranks_values,
    group_on,
    in_order,
    node_sums,
    rounded,
)
from qcomm.comm.link import all_gather_single, reduce_scatter_single
from qcomm.metrics.advice import HOOK_FORMAT

NAMES = (
    "all_reduce",
    "reduce_scatter_tensor",
    "all_gather_into_tensor",
    "all_to_all_single",
    "all_to_all_single with splits",
)


class Call(NamedTuple):
    function: Callable[..., Any]  # takes (output, input, **options)
    input: Tensor
    expected: Tensor
    format: str


def collectives(ranks: Ranks) -> Iterator[Case]:
    for layout, nodes in ranks.layouts().items():
        for name in NAMES:
            yield Case(f"collective {name}, {layout}", partial(_sync_and_async, name, nodes))
        yield Case(f"torch's collectives in a region, {layout}", partial(_in_a_region, nodes))


def graphs(ranks: Ranks) -> Iterator[Case]:
    skip = ranks.needs_nccl("gloo works on the host, which a graph cannot replay")
    for layout, nodes in ranks.main_layouts().items():
        for name in NAMES[:4]:  # splits are numbers on the host
            yield Case(f"CUDA graph of {name}, {layout}", partial(_replayed, name, nodes), skip)


@functools.lru_cache(maxsize=20)  # a layout's cases share these, and the reference is slow
def calls(name: str, nodes: Nodes, step: int = 0) -> list[Call]:
    """Return a call that fits one message, and two that are cut among ranks. All end mid-group."""
    world, found = dist.get_world_size(), []
    for length, dtype, format in (
        (1001, torch.float32, FORMAT),
        (300_000 // world | 1, torch.float32, FORMAT),
        (40_000 // world | 1, torch.bfloat16, HOOK_FORMAT),
    ):
        values = every_ranks_values(length, step, dtype, nodes)
        function, input, expected = _call(name, nodes, values, partial(rounded, format=format))
        found.append(Call(function, input.to(dtype), expected.to(dtype), format))
    return found


def _call(
    name: str, nodes: Nodes, values: list[Tensor], sent: Callable[[Tensor], Tensor]
) -> tuple[Callable[..., Any], Tensor, Tensor]:
    """Return the function, this rank's input, and its output if `sent` is what a format does."""
    world, rank = dist.get_world_size(), dist.get_rank()
    ours, sums = values[rank], node_sums(values, nodes)
    if name == "all_reduce":
        return _average, ours, sent(in_order(list(map(sent, sums))) / torch.tensor(float(world)))
    if name == "reduce_scatter_tensor":
        total = in_order([sent(each[rank]) for each in sums])
        return qcomm.reduce_scatter_tensor, ours.flatten(), total
    if name == "all_gather_into_tensor":
        return qcomm.all_gather_into_tensor, ours[0], torch.cat([sent(v[0]) for v in values])
    if name == "all_to_all_single":
        return qcomm.all_to_all_single, ours, torch.stack([sent(v[rank]) for v in values])

    def split(sender: int, receiver: int) -> Tensor:
        row = values[sender][receiver]
        return row[: len(row) * ((2 * sender + receiver + 1) % 4) // 3]  # from none of it to all

    outgoing = [split(rank, peer) for peer in range(world)]
    received = [split(peer, rank) for peer in range(world)]
    exchange = partial(
        qcomm.all_to_all_single,
        output_split_sizes=list(map(len, received)),
        input_split_sizes=list(map(len, outgoing)),
    )
    return exchange, torch.cat(outgoing), torch.cat(list(map(sent, received)))


def _average(out: Tensor, x: Tensor, **options: Any) -> Any:
    return qcomm.all_reduce(out.copy_(x), dist.ReduceOp.AVG, **options)


def run(call: Call, group: dist.ProcessGroup, async_op: bool, x: Tensor) -> list[Tensor]:
    """Run the collective between a kernel that writes its input and one that reads its output."""
    out = x.new_full(call.expected.shape, torch.nan)
    work = call.function(out, x * 1, group=group, async_op=async_op, format=call.format)
    if async_op:
        work.wait()
    return [out * 1]


class _Layer(torch.nn.Module):
    def forward(self, x: Tensor, send: Callable[[Tensor], Any]) -> Any:
        return send(x)


def _in_a_region(nodes: Nodes, device: torch.device) -> None:
    def average(out: Tensor, x: Tensor, **options: Any) -> Any:
        return dist.all_reduce(out.copy_(x), dist.ReduceOp.AVG, **options)

    def through(function: Any, out: Tensor, x: Tensor, format: str, **options: Any) -> Any:
        layer, also = _Layer(), ("all_gather", "all_to_all")
        with qcomm.compress(format, options["group"], layers=layer, also=also, min_numel=0):
            return layer(x, partial(function, out, **options))

    torchs = (average, reduce_scatter_single, all_gather_single, dist.all_to_all_single)
    for name, function in zip(NAMES, torchs, strict=False):
        _sync_and_async(name, nodes, device, function=partial(through, function))


def _sync_and_async(name: str, nodes: Nodes, device: torch.device, **changes: Any) -> None:
    """Run each mode twice on new values, since a later call reuses an earlier call's plan."""
    with group_on(nodes) as group:
        results = [
            (
                call,
                async_op,
                run(call._replace(**changes), group, async_op, call.input.to(device))[0],
            )
            for step, async_op in enumerate((False, True, True, False))
            for call in calls(name, nodes, step)
        ]
    for call, async_op, actual in results:
        same(f"{call.format} values" + " with async_op" * async_op, actual, call.expected)


def _replayed(name: str, nodes: Nodes, device: torch.device) -> None:
    with group_on(nodes) as group:
        results = [
            (call, ways.replayed(partial(run, call, group, False), call.input.to(device))[0])
            for call in calls(name, nodes)
        ]
    for call, actual in results:
        same("values", actual, call.expected)
