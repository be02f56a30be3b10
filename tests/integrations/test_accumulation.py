"""The error does not grow with the microbatches, however they are added up and zeroed."""

import contextlib
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qcomm.comm import agreement
from qcomm.training.accumulation import checksum
from tests.collectives.truth import assert_identical, relative_error
from tests.integrations.models import Table, compress, drawn, gradients_of, wrap
from tests.ranks import device

SHAPES = {"weight": (64, 64), "bias": (64,), "filters": (8, 6, 3, 3)}
# Two roundings of 33.4 dB make 3%. Powers of two for units can add a quarter, and a tensor as small
# as the bias strays a third from that.
ONE_PASS = 0.05
PASSES = 32


def _each_gradient(change):
    def between(model, rank, index):
        for parameter in model.parameters():
            change(parameter.grad, rank)

    return between


def _first_to_none(model, rank, index):
    next(model.parameters()).grad = None


def _twice(between):
    return lambda model, rank, index: index in (5, 7) and between(model, rank, index)


def _nothing(model, rank, index):
    pass


# What the user does after a pass.
BETWEEN = {
    "nothing": _nothing,
    "set to None": _twice(lambda model, *_: model.zero_grad()),
    "zero in place": _twice(lambda model, *_: model.zero_grad(set_to_none=False)),
    "zero through data": _twice(_each_gradient(lambda grad, _: grad.data.zero_())),
    "one to None": _twice(_first_to_none),
    "decay": _each_gradient(lambda grad, _: grad.mul_(0.99)),
    "a term of each rank's own": _twice(_each_gradient(lambda grad, rank: grad.data.add_(rank))),
}


def _accumulated(rank, kind, format, between, syncs=lambda index: True, dtype=None, **options):
    module = Table(SHAPES, dtype or torch.float32)
    if kind == "ddp":
        module.to(memory_format=torch.channels_last)
    model = wrap(module, kind, bucket_cap_mb=0.01, **options)
    if format:
        compress(model, format)
    for index in range(PASSES):
        given = {name: each.to(dtype) for name, each in drawn(SHAPES, rank, index).items()}
        if options.get("find_unused_parameters") and index % 3 == rank:
            del given["weight"]
        with contextlib.nullcontext() if syncs(index) else model.no_sync():
            model(given).backward()
        between(model, rank, index)
    return gradients_of(model)


def _beside_plain(rank, *args, kind="ddp", format="rot6", bound=ONE_PASS, **options):
    actual, expected = (_accumulated(rank, kind, f, *args, **options) for f in (format, None))
    errors = {name: relative_error(actual[name], expected[name]) for name in SHAPES}
    assert all(0 < error < bound for error in errors.values()), errors
    return actual


def _under_ddp(rank, world, name, as_views):
    # A rank's own term is rounded along with the sum so far, in the two passes that follow one.
    bound = ONE_PASS * (1.5 if "own" in name else 1)
    return _beside_plain(rank, BETWEEN[name], bound=bound, gradient_as_bucket_view=as_views)


@pytest.mark.parametrize("as_views", [False, True], ids=["copies", "bucket-views"])
@pytest.mark.parametrize("name", BETWEEN)
def test_whatever_is_done_between_passes(ranks, name, as_views):
    assert_identical(ranks(2).run(_under_ddp, name, as_views))


def _variants(rank, world):
    return [
        _beside_plain(rank, _nothing, lambda index: index % 2),
        _beside_plain(rank, _nothing, lambda index: index % 2, gradient_as_bucket_view=True),
        _beside_plain(rank, _nothing, find_unused_parameters=True),
        _beside_plain(rank, _nothing, lambda index: index % 2, find_unused_parameters=True),
        _beside_plain(rank, _nothing, dtype=torch.bfloat16),
        _beside_plain(rank, _nothing, format="mx4", bound=0.2),  # two roundings of 19 dB are 16%
        _beside_plain(rank, _nothing, format="bf16", bound=0.004),
    ]


@pytest.mark.parametrize(("layout", "transport"), [(2, None), ("aab", "native")])
def test_with_no_sync_unused_parameters_and_other_formats(ranks, layout, transport):
    assert_identical(ranks(layout, transport).run(_variants))


def _checked_on_the_device(rank, world):
    """The middle rank's values are the mean of the others', and none may be taken out."""
    steps = _twice(_each_gradient(lambda grad, rank: grad.view(torch.int32).add_(rank << 14)))
    with mock.patch.object(agreement, "wanted", return_value=False):
        return [
            _beside_plain(rank, _nothing),
            _beside_plain(rank, BETWEEN["one to None"]),
            _beside_plain(rank, steps, bound=ONE_PASS * 1.5),
        ]


@pytest.mark.on_cpu
def test_votes_that_travel_with_a_gpus_check(ranks):
    assert_identical(ranks("aab", "native").run(_checked_on_the_device))


def _sharded(rank, world, kind):
    return _beside_plain(rank, _nothing, kind=kind)


@pytest.mark.parametrize("kind", ["fsdp", "hsdp"])
def test_under_fsdp2(ranks, kind):
    assert_identical(ranks("aabb").run(_sharded, kind))


def _discarded(rank, world, past_ddp):
    """A huge sum, then a pass that does not reduce, and then both are thrown away unseen."""
    model = wrap(Table(SHAPES), "ddp")
    compress(model, "rot6")
    model({name: 1e6 * each for name, each in drawn(SHAPES, rank).items()}).backward()
    with model.no_sync():
        (model.module if past_ddp else model)(drawn(SHAPES, rank, 1)).backward()
    for parameter in model.parameters():
        parameter.grad.data.zero_()
    model(drawn(SHAPES, rank, 2)).backward()
    for name, gradient in gradients_of(model).items():
        mean = sum(drawn(SHAPES, other, 2)[name] for other in range(world)) / world
        assert relative_error(gradient, mean) < ONE_PASS


@pytest.mark.parametrize("past_ddp", [False, True])
def test_what_was_zeroed_leaves_no_error_behind(ranks, past_ddp):
    ranks(2).run(_discarded, past_ddp)


def _joined(rank, world):
    def last_rank_alone(format):
        model = wrap(Table(SHAPES), "ddp")
        if format:
            compress(model, format)
        with model.join(divide_by_initial_world_size=False):
            for index in range(PASSES if rank else 2):
                model(drawn(SHAPES, rank, index)).backward()
        return model.module.weight.grad

    return relative_error(last_rank_alone("rot6"), last_rank_alone(None))


def test_after_a_rank_has_joined(ranks):
    assert ranks(2).run(_joined)[1] < ONE_PASS


@given(
    length=st.sampled_from([2, 5, 2048, 2049, 3_000_000]),
    places=st.tuples(st.floats(0, 0.49), st.floats(0.5, 0.999)),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_a_checksum_sees_signs_and_places(length, places, dtype):
    x, (a, b) = torch.zeros(length, dtype=dtype, device=device()), (int(p * length) for p in places)
    sums = [int(checksum(x))]
    for x[a], x[b] in [(1, 0), (0, 1), (1, 2), (2, 1), (-1, -2), (-1, 2), (1, 1), (-1, -1)]:
        sums.append(int(checksum(x)))
    assert sums[0] == 0
    assert len(set(sums)) == len(sums)
