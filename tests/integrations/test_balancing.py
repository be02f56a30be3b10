"""Zeros arrive as zeros, and rows and columns of any size get an error that is small for them."""

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard

import qcomm
from tests.collectives.truth import WIRE_FORMATS, assert_identical
from tests.integrations.models import Table, arriving, compress, drawn, normal, whole, wrap
from tests.ranks import device

FORMATS = [*WIRE_FORMATS, "rot2", "int8:group_size=100"]
wrappers = pytest.mark.parametrize(
    ("kind", "layout", "transport"),
    [
        ("ddp", 2, None),
        ("fsdp", 2, None),
        ("hsdp", "aabb", "native"),
        ("ddp", "aab", "native"),
        ("fsdp", "aab", None),
    ],
)
SHAPES = {"matrix": (64, 64), "table": (301,), "long": (70_000,), "adapter": (4, 500)}
SHAPES |= {"narrow": (500, 3), "filters": (12, 8, 3, 3)}


def _used(rank, step):
    """Each rank uses a fifth of the values, scattered, and none above the matrix's diagonal."""
    used = {name: each > 0.84 for name, each in drawn(SHAPES, rank, 50 + step).items()}
    used["adapter"][:, ::2] = False
    return used | {"matrix": torch.ones_like(used["matrix"]).tril()}


def _zeros(rank, world, kind):
    results = []
    choices = [(format, {}) for format in FORMATS]
    choices += [(format, {"error_feedback": True}) for format in ("rot4", "mx4", "bf16")]
    choices += [("mx4", {"gather_format": "rot8"})] * (kind == "ddp")
    for format, options in choices:
        model = wrap(Table(SHAPES), kind, bucket_cap_mb=0.02)
        compress(model, format, **options)
        arriving(model, drawn(SHAPES, rank))  # the zeros begin in a later step, and then move
        for step in range(1 + bool(options)):
            given = {n: x * _used(rank, step)[n] for n, x in drawn(SHAPES, rank, step).items()}
            everyones = [_used(other, step) for other in range(world)]
            results.append(arriving(model, given))
            for name, gradient in results[-1].items():
                used = torch.stack([each[name] for each in everyones]).any(0)
                assert not gradient[~used].any(), (format, options, name)
                assert gradient[used].count_nonzero() > used.sum() / 3
    return results


@wrappers
def test_a_value_that_is_zero_on_every_rank_arrives_as_zero(ranks, kind, layout, transport):
    assert_identical(ranks(layout, transport).run(_zeros, kind))


def _many_tiles(rank, world, dtype):
    shapes = SHAPES | {"large": (700, 1001), "convolution": (64, 300, 3, 3)}
    sizes = {name: 4**each for name, each in drawn(shapes, 99).items()}
    model = wrap(Table(shapes, dtype), "ddp")
    compress(model, "int8:group_size=100", gather_format="rot3", overrides={"table": "mx4"})
    torch.set_num_threads(2)
    given = {name: (each * sizes[name]).to(dtype) for name, each in drawn(shapes, rank).items()}
    gradients = arriving(model, given)
    torch.set_num_threads(1)
    return gradients


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_balancing_tile_by_tile_on_gloo_gives_the_same_bits(ranks, dtype):
    assert_identical([ranks(2, each).run(_many_tiles, dtype)[0] for each in ("gloo", "native")])


SIZED = {"aligned": (96, 128), "ragged": (90, 50), "adapter": (300, 12), "filters": (48, 40, 3, 3)}
SIZED |= {"vector": (60, 50)}  # which is flattened
# The error of one rounding of Gaussian values, from docs/formats.md.
SNR_DB = {
    "fp16": 74,
    "int8": 46.7,
    "fp8": 32.5,
    "mxfp8": 31.5,
    "rot6": 33.4,
    "int4": 21.7,
    "mx4": 19,
}


def _mixed_sizes(rank, world, kind, options):
    """Rows and columns each range over 10**6, and the smallest values are under fp16's range."""
    sizes = {}
    for name, (rows, columns, *taps) in SIZED.items():
        of_rows, of_columns = (10 ** (6 * normal(n, n).sin().abs() - 6) for n in (rows, columns))
        sizes[name] = (of_rows[:, None] * of_columns).view(rows, columns, *[1] * len(taps))
    shapes = SIZED | {"vector": (3000,)}
    parts = [drawn(SIZED, other) for other in range(world)]
    for format, snr_db in SNR_DB.items():
        model = wrap(Table(shapes), kind, **options)
        compress(model, format)
        given = {name: (parts[rank][name] * sizes[name]).view(shapes[name]) for name in SIZED}
        for name, gradient in arriving(model, given).items():
            mean = sum(part[name] for part in parts) / world
            errors = (gradient.view_as(mean) / sizes[name] - mean).square() / mean.square().mean()
            # At most three roundings, a factor of 2 for units that are powers of two, and as much
            # for the worst of some hundred rows of as few as 12 values.
            bound = 4 * 3**0.5 * 10 ** (-snr_db / 20)
            for dim in (0, 1):
                worst = errors.transpose(0, dim).flatten(1).mean(1).max().sqrt()
                assert worst < bound, (format, name, dim, worst / bound)


@wrappers
def test_each_row_and_column_gets_an_error_that_is_small_for_it(ranks, kind, layout, transport):
    ranks(layout, transport).run(_mixed_sizes, kind, {})


def _by_columns(parameter):
    return Shard(int(parameter.dim() > 1))


def test_so_do_those_of_shards_that_are_cut_by_columns(ranks):
    ranks(2).run(_mixed_sizes, "fsdp", {"shard_placement_fn": _by_columns})


def _shrinking(rank, world, kind):
    """A column falls by 10**9 from one step to the next, and keeps the first one's residual."""
    shapes = {"matrix": (64, 64)}
    model = wrap(Table(shapes), kind)
    compress(model, "rot6", error_feedback=True)
    first = drawn(shapes, rank)
    first["matrix"][:, 5] *= 1e9
    arriving(model, first)
    mean = sum(drawn(shapes, other, 1)["matrix"] for other in range(world)) / world
    return float((arriving(model, drawn(shapes, rank, 1))["matrix"] - mean)[:, 6:].std())


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_large_residual_does_not_swamp_its_neighbours(ranks, kind):
    # At most 16 units join a block of 32, whose root mean square is then 3. The error is 3%.
    assert max(ranks(2).run(_shrinking, kind)) < 0.15


def _final_loss(rank, world, kind, compressed):
    """Two of 64 inputs are 1,000 times the rest. Masked weights and idle inputs must stay put."""
    size, truth = torch.ones(64, device=device()), normal((64, 32), 0) / 8
    size[::32], truth[::32], size[50:] = 1000, truth[::32] / 1000, 0
    mask = torch.ones(32, 64, device=device()).triu()
    layer = nn.Linear(64, 32)
    nn.init.zeros_(layer.weight), nn.init.zeros_(layer.bias)
    layer.forward = lambda x: nn.functional.linear(x, layer.weight * mask, layer.bias)
    model = wrap(layer, kind)
    if compressed:
        (qcomm.compress_ddp if kind == "ddp" else qcomm.compress_fsdp)(model)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 300)

    def loss(count, seed):
        x = normal((count, 64), seed) * size
        return (
            (model(x) - x @ (truth * mask.t()) - 0.1 * normal((count, 32), -seed)).square().mean()
        )

    for step in range(300):
        optimizer.zero_grad()
        loss(256, 2 + world * step + rank).backward()
        optimizer.step(), schedule.step()
    assert not whole(layer.weight.detach())[mask * size == 0].any()
    return loss(4096, 1).item()


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_the_default_trains_inputs_of_mixed_size_under_adam(ranks, kind):
    ours, plain = (ranks(2).run(_final_loss, kind, each)[0] for each in (True, False))
    assert plain < 0.03  # the noise in the targets is 0.01
    assert ours == pytest.approx(plain, rel=0.1)
