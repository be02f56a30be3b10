"""A test for each name in qcomm/_torch/groups.py. A failure means that torch has changed."""

import os
import types
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from qcomm import _torch
from tests.private_api.names import public_names

CPU = torch.device("cpu")


def test_every_name_has_a_test():
    assert not [name for name in public_names(_torch.groups) if f"test_{name}" not in globals()]


def test_premultiplier():
    assert _torch.groups.premultiplier(dist._make_nccl_premul_sum(0.25)) == 0.25
    assert _torch.groups.premultiplier(dist._make_nccl_premul_sum(torch.tensor([0.5]))) == 0.5


def _ranks_in_options(rank, world, level):
    os.environ["TORCH_DISTRIBUTED_DEBUG"] = level
    dist.set_debug_level_from_env()
    try:
        return _torch.groups.backend_options(dist.new_group([0, 1]), CPU).global_ranks_in_group
    finally:
        dist.set_debug_level(dist.DebugLevel.OFF)
        del os.environ["TORCH_DISTRIBUTED_DEBUG"]


@pytest.mark.parametrize("level", ["OFF", "DETAIL"])
def test_backend_options(ranks, level):
    assert ranks(2).run(_ranks_in_options, level) == [[0, 1]] * 2


def _timeouts(rank, world):
    group = dist.new_group(timeout=timedelta(seconds=77))
    options = _torch.groups.backend_options(group, CPU)
    before = _torch.groups.timeout_of(options)
    group.set_timeout(timedelta(seconds=33))
    return before.seconds, _torch.groups.timeout_of(options).seconds


def test_timeout_of(ranks):
    assert ranks(2).run(_timeouts) == [(77, 33)] * 2


def _sum_on_new_backend(rank, world, installed):
    parent = dist.group.WORLD
    store = dist.PrefixStore(f"test {installed}", parent.get_group_store())
    group = backend = _torch.groups.gloo_backend(
        _torch.groups.backend_options(parent, CPU), store, rank, [0, 1], "ours"
    )
    if installed:
        group = dist.ProcessGroup(store, rank, world)
        _torch.groups.install_backend(group, "gloo", CPU, backend, "ours")
        assert (group.group_name, group.group_desc) == ("ours", "qcomm")
    group.allreduce([x := torch.tensor([rank + 1.0])]).wait()
    dist.barrier()
    return x.item(), _torch.groups.timeout_of(backend.options).seconds


def test_gloo_backend(ranks):
    assert ranks(2).run(_sum_on_new_backend, False) == [(3, 120)] * 2


def test_install_backend(ranks):
    assert ranks(2).run(_sum_on_new_backend, True) == [(3, 120)] * 2


def _sum_without_gloos_options(rank, world):
    """Under TorchComms, a group's options are of a class that has little but a timeout."""
    parent = types.SimpleNamespace(_timeout=timedelta(seconds=77))
    store = dist.PrefixStore("test foreign", dist.group.WORLD.get_group_store())
    backend = _torch.groups.gloo_backend(parent, store, rank, [0, 1], "ours")
    backend.allreduce([x := torch.tensor([rank + 1.0])]).wait()
    dist.barrier()
    return x.item(), _torch.groups.timeout_of(backend.options).seconds


def test_a_parent_with_options_of_another_kind(ranks):
    assert ranks(2).run(_sum_without_gloos_options) == [(3, 77)] * 2


@pytest.mark.skipif(not dist.is_nccl_available(), reason="this build of torch has no NCCL")
def test_nccl_backend():
    parent = dist.ProcessGroupNCCL.Options()
    parent._timeout, parent.config.max_ctas = timedelta(seconds=77), 5
    if not torch.cuda.is_available():  # the options were still made, and accepted
        with pytest.raises(ValueError, match="no GPUs found"):
            _torch.groups.nccl_backend(parent, dist.HashStore(), 0, [3], "ours")
        return
    options = _torch.groups.nccl_backend(parent, dist.HashStore(), 0, [3], "ours").options
    assert (_torch.groups.timeout_of(options).seconds, options.config.max_ctas) == (77, 5)
