"""A test for each name in qcomm/_torch/collectives.py. A failure means that torch has changed."""

import torch
import torch.distributed as dist

from qcomm._torch import collectives
from tests.private_api.names import public_names


def test_every_name_has_a_test():
    assert not [name for name in public_names(collectives) if f"test_{name}" not in globals()]


def _call(rank, world, name, length, *arguments):
    """Rank 0 holds 1 and 2, and rank 1 holds 10 and 20."""
    tensors = [torch.empty(length)] * bool(length) + [torch.tensor([1.0, 2.0]) * 10**rank]
    getattr(collectives, name)(*tensors, *arguments, dist.group.WORLD)
    return tensors[0].tolist()


def test_all_reduce(ranks):
    assert ranks(2).run(_call, "all_reduce", 0, dist.ReduceOp.SUM) == [[11, 22]] * 2
    assert ranks(2).run(_call, "all_reduce", 0, dist.ReduceOp.MAX) == [[10, 20]] * 2


def test_reduce_scatter(ranks):
    assert ranks(2).run(_call, "reduce_scatter", 1, dist.ReduceOp.AVG) == [[5.5], [11]]


def test_all_gather(ranks):
    assert ranks(2).run(_call, "all_gather", 4) == [[1, 2, 10, 20]] * 2


def test_all_to_all(ranks):
    assert ranks(2).run(_call, "all_to_all", 2, (), ()) == [[1, 10], [2, 20]]
