"""Measuring sharded tensors on real ranks."""

import logging

import pytest
import torch
from torch import nn
from torch.distributed._shard import sharded_tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import qcomm
from tests.metrics.truth import assert_describes, decoded


def _fsdp_gradients(rank, world):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(40, 5), nn.Linear(5, 1, bias=False))
    x = torch.randn(8, 40)
    whole = torch.autograd.grad(model(x).square().sum(), list(model.parameters()))
    fully_shard(model, mesh=init_device_mesh("cpu", (world,)))
    model(x).square().sum().backward()  # the mean of two equal gradients is exact
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    if rank == 0:  # alone, so a collective would hang
        qcomm.compare_formats(gradients, formats="int4")
    comparison = qcomm.compare_formats(gradients, formats="mx4")
    assert not comparison.skipped
    for (name, gradient), truth in zip(gradients.items(), whole, strict=True):
        report = comparison.tensors[name]["mx4"]
        if len(shard := truth[3 * rank : 3 * rank + 3]):
            assert_describes(report, shard, decoded(shard, "mx4"))
            assert report.bits_per_value == 8 * len(qcomm.encode(shard, "mx4")) / shard.numel()
            assert qcomm.measure_error(gradient, "mx4") == report
            assert qcomm.compare_formats(gradient, formats="mx4").totals["mx4"] == report

    lines, logger = [], logging.getLogger("qcomm.quantize_utils")
    logger.setLevel(logging.INFO)
    logger.addFilter(lambda record: lines.append(record.getMessage()))
    qcomm.quantize_utils.measure_fp16_quant_error(gradients["0.weight"])
    assert f"max={whole[0][3 * rank : 3 * rank + 3].max().item()} " in lines[1]
    return [qcomm.measure_error(parameter, "mx4").numel for parameter in model.parameters()]


def test_each_rank_measures_its_own_shard_of_a_dtensor(ranks):
    assert ranks(2).run(_fsdp_gradients) == [[120, 3, 5], [80, 2, 0]]


def _table(rank, world):
    torch.manual_seed(rank)
    mine = torch.randn(3, 40)
    shard = sharded_tensor.Shard.from_tensor_and_offsets(mine, [3 * rank, 0], rank)
    table = sharded_tensor.init_from_local_shards([shard], 6, 40)
    comparison = qcomm.compare_formats({"table": table}, formats="mx4")
    assert_describes(comparison.tensors["table.0"]["mx4"], mine, decoded(mine, "mx4"))
    with pytest.raises(TypeError, match=r"x is a ShardedTensor; pass one of x.local_shards\(\)"):
        qcomm.measure_error(table, "mx4")


def test_and_of_the_sharded_tensors_in_torchrecs_state_dicts(ranks):
    ranks(2).run(_table)
