"""What a parameter gets depends on it alone, idle rows stay zero, and a skipped step is gone."""

import contextlib
import math
import os
from unittest import TestCase, mock

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import qcomm
from qcomm.collectives import slicing
from qcomm.training.layout import Layout, Segment
from tests.collectives.truth import WIRE_FORMATS, assert_identical, relative_error
from tests.integrations.models import (
    INT8_ERROR,
    Table,
    arriving,
    assert_equal,
    compress,
    drawn,
    still_owed,
    wrap,
)
from tests.ranks import device

STOCHASTIC = "mx4:stochastic_casting=true:rounding=stochastic"
wrappers = pytest.mark.parametrize(
    ("kind", "layout", "transport"),
    [
        ("ddp", 3, None),
        ("fsdp", 3, None),
        ("ddp", "abab", None),
        ("fsdp", "abab", None),
        ("hsdp", "aabb", "native"),
    ],
)
SHAPES = {"a": (7,), "b": (9, 50), "c": (2,), "d": (6, 128), "e": (5, 3, 3, 3), "f": (1001,)}
SIZES = {"a": 1e3, "b": 1e-3, "c": 1e3, "d": 1e-3, "e": 1e3, "f": 1e-3}


def _steps(kind, rank, names, format, steps=3, bucket_cap_mb=25, **options):
    model = wrap(Table({name: SHAPES[name] for name in names}), kind, bucket_cap_mb)
    compress(model, format, **options)
    given = ({n: SIZES[n] * drawn(SHAPES, rank, step)[n] for n in names} for step in range(steps))
    return [arriving(model, each) for each in given]


def _half(choices, world, kind):
    """DDP and FSDP2 each meet every choice, on three ranks or on four."""
    return choices[(world + (kind == "fsdp")) % 2 :: 2]


def _among_others(rank, world, kind):
    choices = [(format, {}) for format in (*WIRE_FORMATS, STOCHASTIC, "int8:group_size=20")]
    choices += [(format, {"error_feedback": True}) for format in ("int8", "int4", STOCHASTIC)]
    if kind == "ddp":
        choices.append(("mx4", {"gather_format": "int8:group_size=48", "error_feedback": True}))
    for format, options in _half(choices, world, kind):
        if format == "fp32" and device().type != "cpu":
            continue  # that step is NCCL's own, whose order of addition follows the buckets
        options["steps"] = 3 if options else 2  # DDP changes its buckets after the first
        together = _steps(kind, rank, "abcdef", format, **options)
        apart = _steps(kind, rank, "fbda", format, bucket_cap_mb=1e-3, **options)
        assert_equal(apart, [{name: step[name] for name in "fbda"} for step in together])

    for name, gradient in _steps(kind, rank, "abcdef", "int8", steps=1)[0].items():
        mean = SIZES[name] * sum(drawn(SHAPES, other)[name] for other in range(world)) / world
        assert relative_error(gradient, mean) < INT8_ERROR


@wrappers
def test_a_parameter_gets_the_same_bits_among_any_others(ranks, kind, layout, transport):
    ranks(layout, transport).run(_among_others, kind)


def _in_windows(rank, world, kind):
    expected = _steps(kind, rank, "abcdef", "int4", error_feedback=True)
    before, slicing.WINDOW = slicing.WINDOW, 600
    try:
        assert_equal(_steps(kind, rank, "abcdef", "int4", error_feedback=True), expected)
    finally:
        slicing.WINDOW = before


@wrappers
def test_a_large_buffer_goes_in_parts_with_the_same_bits(ranks, kind, layout, transport):
    ranks(layout, transport).run(_in_windows, kind)


TABLES = {f"width_{width}": (9, width) for width in (1, 2, 7, 50, 128, 300)}
TABLES |= {"bias": (2,), "positions": (1, 9, 5), "filters": (9, 3, 2, 2), "unused": (40,)}


def _only_rows(gradients, rows):
    """Zeros of either sign elsewhere."""
    keep = torch.zeros(9, device=device()).index_fill_(0, torch.tensor(rows, device=device()), 1)
    factors = {"bias": 1, "unused": 0, "positions": keep[:, None], "filters": keep.view(9, 1, 1, 1)}
    return {name: each * factors.get(name, keep[:, None]) for name, each in gradients.items()}


def _idle_rows(rank, world, kind):
    for format in _half([*WIRE_FORMATS, STOCHASTIC], world, kind):
        for feedback in (False, True):
            module = Table(TABLES)
            if kind == "ddp":  # FSDP takes only contiguous parameters
                module.width_7.data = module.width_7.data.t().contiguous().t()
                module.to(memory_format=torch.channels_last)
            model = wrap(module, kind, bucket_cap_mb=0.004)
            compress(model, format, error_feedback=feedback)
            # Rows fall idle that have residuals, and one rank alone has row 8.
            for step in range(1 + feedback):
                given = _only_rows(drawn(TABLES, rank, step), [2 * step + 1, 8 if rank == 1 else 2])
                used = _only_rows(drawn(TABLES, 0), [2 * step + 1, 2, 8])
                for name, gradient in arriving(model, given).items():
                    assert not gradient[used[name] == 0].any(), (format, feedback, step, name)
                    if name == "width_50":
                        assert gradient[8].any()


@wrappers
def test_a_row_that_is_zero_on_every_rank_arrives_as_zeros(ranks, kind, layout, transport):
    ranks(layout, transport).run(_idle_rows, kind)


def _train_embedding(rank, world, kind, format):
    torch.manual_seed(0)
    table = nn.Embedding(8, 50, padding_idx=0).to(device())
    start, model = table.weight.detach().clone(), wrap(table, kind)
    compress(model, format)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for step in range(50):
        optimizer.zero_grad()
        (
            model(torch.arange(3, device=device())) * drawn({"x": (3, 50)}, rank, step)["x"]
        ).sum().backward()
        optimizer.step()
    end = table.weight.full_tensor() if kind == "fsdp" else table.weight
    return (end != start).any(1).tolist()


@pytest.mark.parametrize(("kind", "format"), [("ddp", "int8"), ("fsdp", "int4")])
def test_adam_leaves_untouched_embedding_rows_alone(ranks, kind, format):
    assert ranks(3).run(_train_embedding, kind, format) == [[False, True, True] + [False] * 5] * 3


def _after_overflow(rank, world, kind, where):
    """The steps after a skipped one are those of a run that starts there."""
    scaler = torch.amp.GradScaler(device().type, init_scale=4.0)
    options = {"error_feedback": True, "grad_scaler": None if where == "no scaler" else scaler}
    model, twin = (wrap(Table(SHAPES), kind, bucket_cap_mb=1e-3) for _ in range(2))
    state, _ = compress(model, "mx4", **options), compress(twin, "mx4", **options)
    other = nn.Parameter(torch.zeros((), device=device()))  # which qcomm never sees
    optimizers = [torch.optim.SGD(each, 0.1) for each in (model.parameters(), [other])]

    for step in range(3):
        optimizers[0].zero_grad(), optimizers[1].zero_grad()
        for microbatch in range(1 + (where == "first microbatch")):
            given = {name: 100 * each for name, each in drawn(SHAPES, rank, step).items()}
            if (step, microbatch, rank) == (2, 0, world - 1) and where != "elsewhere":
                given["b"][0, 0] = math.inf
            spoilt = math.inf if (step, where) == (2, "elsewhere") else 1
            scaler.scale(model(given) + other * spoilt).backward()
        if (rank, step) == (0, 1):
            assert any(owed.any() for owed in still_owed(state.state_dict()).values())
        scaler.step(optimizers[0]), scaler.step(optimizers[1]), scaler.update()
    assert scaler.get_scale() == 2
    if rank == 0:  # saving must see it too, and change nothing
        assert not any(owed.any() for owed in still_owed(state.state_dict()).values())
    for step in range(3, 5):
        given = drawn(SHAPES, rank, step)
        assert_equal(arriving(model, given, scaler.scale), arriving(twin, given, scaler.scale))


@wrappers
@pytest.mark.parametrize("where", ["one value", "no scaler", "first microbatch", "elsewhere"])
def test_nothing_of_a_skipped_step_is_replayed(ranks, kind, layout, transport, where):
    ranks(layout, transport).run(_after_overflow, kind, where)


def _with_a_spike(rank, world):
    """It is large enough for some gradients to overflow, and not all."""
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)), "ddp")
    scaler = torch.amp.GradScaler(device().type, init_scale=1024)
    compress(model, "mx4", error_feedback=True, grad_scaler=scaler)
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.2), []
    for step in range(46):
        x = drawn({"x": (16, 64)}, rank, step)["x"] * (150 if (step, rank) == (40, 1) else 1)
        with torch.autocast(device().type, torch.float16):
            loss = (model(x).float() - x / 2).square().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer), scaler.update()
        losses.append(loss.item())
    assert scaler.get_scale() == 512
    assert max(losses[41:]) < 1.2 * max(losses[35:40])


def test_training_goes_on_after_one_rank_meets_a_spike(ranks):
    ranks(3).run(_with_a_spike)


def _tensor_parallel(rank, world, format, options):
    mesh = init_device_mesh(device().type, (2, 2), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(80, 40), nn.Tanh(), nn.Linear(40, 80), nn.LayerNorm(80))
    parallelize_module(
        model.to(device()), mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()}
    )
    fully_shard(model, mesh=mesh["dp"])
    torch.manual_seed(rank)
    qcomm.compress_fsdp(model, format, **options)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, foreach=False)
    for step in range(10):
        x = drawn({"x": (4, 80)}, rank // 2, step)["x"]
        with contextlib.ExitStack() as stack:
            if step == 4:  # only one tensor-parallel rank's gradients overflow
                model.unshard()
                spoil = model[0].weight.register_hook(lambda g: g * [1, math.inf][rank % 2])
                stack.callback(spoil.remove)
            optimizer.zero_grad()
            (model(x) - x).square().mean().backward()
        if step != 4:
            optimizer.step()
    return [each.to_local().detach() for each in (model[3].weight, model[3].bias, model[2].bias)]


@pytest.mark.parametrize(
    ("format", "options"),
    [("int4", {}), (STOCHASTIC, {}), ("int4", {"error_feedback": True})],
)
def test_parameters_that_tensor_parallelism_replicates_stay_identical(ranks, format, options):
    results = ranks("aabb", "native").run(_tensor_parallel, format, options)
    assert_identical(results[:2]), assert_identical(results[2:])
    assert (results[0][0] != 1).all()


def _launches(rank, world, kind, count):
    shapes = {f"p{index}": (5, 7) for index in range(count)}
    model = wrap(Table(shapes), kind)
    compress(model, "int8", error_feedback=True)
    for step in range(3):
        with mock.patch.dict(os.environ, QCOMM_LOG="1"), TestCase().assertLogs("qcomm") as log:
            model(drawn(shapes, rank, step)).backward()
    return [record.args[0] for record in log.records]


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_launches_do_not_grow_with_the_parameters(ranks, kind):
    few, many = (ranks(3).run(_launches, kind, count)[0] for count in (20, 200))
    assert few == many
    assert few.count("measure") == few.count("pad") == few.count("unpad") == 1


def _gpt2():
    transformers = pytest.importorskip("transformers")
    return transformers.GPT2LMHeadModel(transformers.GPT2Config())


def _resnet50():
    transformers = pytest.importorskip("transformers")
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))


@pytest.mark.parametrize(("build", "millions"), [(_gpt2, 124), (_resnet50, 25)])
def test_padding_is_under_one_percent_and_exponents_under_two(build, millions):
    with torch.device("meta"):
        parameters = dict(build().named_parameters())
    assert sum(map(torch.numel, parameters.values())) // 10**6 == millions
    fmt = qcomm.get_format("rot5")
    # DDP, FSDP2 and HSDP. A reduce-scatter sends its values once, but its exponents twice.
    for shards, height, passes in ((1, 1, 1), (8, 8, 2), (8, 1, 1)):
        segments = [
            Segment.of(name, each.chunk(shards)[0], fmt, fmt, 0, shards)
            for name, each in parameters.items()
        ]
        layout = Layout(segments, torch.device("meta"), height)
        plain = height * sum(segment.width for segment in segments) * fmt.bits_per_value / 8
        assert 1 <= height * fmt.nbytes(layout.width) / plain < 1.01
        assert 0 < passes * layout.exponent_count / plain < 0.02
