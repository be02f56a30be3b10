"""On NCCL, a step that rounds nothing is torch's own. Gloo stands in for NCCL on the CPU."""

import math

import pytest
import torch

import qcomm
from tests.collectives.truth import data, relative_error
from tests.integrations.models import Table, arriving, assert_equal, compress, wrap

SHAPES = {"weight": (48, 40), "bias": (7,)}


def _given(rank, world, dtype):
    return {name: data(world, *shape, dtype=dtype)[rank] for name, shape in SHAPES.items()}


def _beside_torch(rank, world, kind, dtype, format, options):
    plain, model = (wrap(Table(SHAPES, dtype), kind) for _ in range(2))
    state, given = compress(model, format, **options), _given(rank, world, dtype)
    for _ in range(4):  # a tape plays from the fourth
        assert_equal(arriving(model, given), arriving(plain, given))
    return state.bytes_sent, state.bytes_saved


@pytest.mark.parametrize(
    ("kind", "dtype", "format", "options"),
    [
        ("ddp", torch.bfloat16, "rot5", {"start_step": 9}),
        ("ddp", torch.bfloat16, "bf16", {}),
        ("ddp", torch.float64, "rot5", {"start_step": 9, "error_feedback": True}),
        ("fsdp", torch.bfloat16, "fp32", {}),
        ("hsdp", torch.float32, "fp32", {"error_feedback": True}),
    ],
    ids=str,
)
def test_the_bits_are_torchs(ranks, kind, dtype, format, options):
    counts = ranks("aabb", "native").run(_beside_torch, kind, dtype, format, options)
    if kind == "ddp":  # in each of 4 steps, 2 ranks share the sending of 1,927 values
        assert (
            counts == [(4 * 1927 * dtype.itemsize // 2, 4 * 1927 * (2 - dtype.itemsize) // 2)] * 4
        )


def _monitored(rank, world):
    model, monitor = wrap(Table(SHAPES), "ddp"), qcomm.Monitor(every=1)
    compress(model, "rot5", start_step=1, monitor=monitor)
    arriving(model, _given(rank, world, torch.float32))
    return {name: math.isnan(each.snr_db) for name, each in monitor.latest.parameters.items()}


def test_a_monitor_has_nothing_to_measure(ranks):
    assert ranks("aabb", "native").run(_monitored) == [dict.fromkeys(SHAPES, True)] * 4


def _drifted(rank, world):
    """The parameters' formats agree, but rank 0's step is no longer one that rounds nothing."""
    model, given = wrap(Table(SHAPES), "ddp", 1e-5), _given(rank, world, torch.float32)
    compress(model, {0: "fp32", 3: "rot5"}, overrides=dict.fromkeys(SHAPES, "fp32"))
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    for _ in range(2):
        arriving(model, given)
        optimizer.step()
    arriving(model, given)
    if rank == 0:
        optimizer.step()
    with pytest.raises(ValueError, match="ranks disagree"):
        arriving(model, given)


@pytest.mark.on_cpu
def test_ranks_agree_on_whose_collective_runs(ranks):
    ranks("aabb", "native").run(_drifted)


def _error(rank, world, dtype, format, options):
    model = wrap(Table(SHAPES, dtype), "ddp")
    compress(model, format, **options)
    mean = sum(_given(each, world, dtype)["weight"].double() for each in range(world)) / world
    return relative_error(arriving(model, _given(rank, world, dtype))["weight"], mean)


@pytest.mark.parametrize(
    ("dtype", "format", "options"),
    [
        (torch.float32, "bf16", {}),
        (torch.float32, "fp32", {"gather_format": "bf16"}),
        (torch.float32, "fp32", {"overrides": {"weight": "bf16"}}),
    ],
    ids=str,
)
def test_a_step_that_rounds_anything_is_not(ranks, dtype, format, options):
    errors = ranks("aabb", "native").run(_error, dtype, format, options)
    assert all(2**-11 < error < 2**-8 for error in errors)  # bf16 has 8 bits
