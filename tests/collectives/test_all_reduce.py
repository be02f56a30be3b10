import itertools
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch.distributed.device_mesh import init_device_mesh

import qcomm
from tests.collectives.truth import (
    WIRE_FORMATS,
    all_reduced,
    assert_identical,
    data,
    relative_error,
    rounded,
)
from tests.ranks import device

AVG, SUM = dist.ReduceOp.AVG, dist.ReduceOp.SUM


def _reduce(rank, world, parts, format, average=False, options=None):
    x = parts[rank].clone()
    work = qcomm.all_reduce(x, AVG if average else SUM, format=format, **(options or {}))
    assert work is None
    return x


def _against_truth(rank, world, format, gather_format, sizes, dtype=torch.float32):
    for numel, average in zip(sizes, itertools.cycle([False, True])):
        parts = data(world, numel, dtype=dtype)
        actual = _reduce(rank, world, parts, format, average, {"gather_format": gather_format})
        assert torch.equal(actual, all_reduced(parts, format, average, gather_format)), numel


@pytest.mark.parametrize(
    ("world", "transport"), [(2, "gloo"), (3, "gloo"), (2, "native"), (3, "native")]
)
@pytest.mark.parametrize("format", [*WIRE_FORMATS, "int8:group_size=30", "mx4:group_size=6"])
def test_it_rounds_each_part_then_the_sum(ranks, world, transport, format):
    # In one phase, through one owner, and in two phases.
    ranks(world, transport).run(_against_truth, format, None, [0, 1, 31, 33, 1001, 4096, 300_001])


@pytest.mark.parametrize(
    ("format", "gather_format"),
    [("mx4", None), ("mx4", "int8"), ("int4", "bf16"), ("int8:group_size=50", "mx4:group_size=14")],
)
def test_slices_and_gather_formats_change_nothing_else(ranks, format, gather_format):
    ranks(3).run(_against_truth, format, gather_format, [77, 2_100_003])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_dtypes_are_narrowed_once(ranks, dtype):
    ranks(3).run(_against_truth, "int8", None, [1001, 1002], dtype)


@pytest.mark.parametrize("format", WIRE_FORMATS)
@pytest.mark.parametrize("bad", [float("nan"), float("inf"), float("-inf")])
def test_a_non_finite_value_reaches_every_rank(ranks, format, bad):
    parts, size = data(3, 700), max(qcomm.get_format(format).group_size, 32)
    parts[1][260] = bad
    for result in ranks(3).run(_reduce, parts, format, True):
        assert not result[260].isfinite()
        assert result[:256].isfinite().all()
        assert result[256 + size :].isfinite().all()


@pytest.mark.parametrize("format", [*WIRE_FORMATS, "mx4:stochastic_casting=true"])
def test_ranks_agree_where_the_order_of_the_sum_matters(ranks, format):
    parts = [torch.cat([torch.tensor([v]), torch.randn(999)]) for v in (2.0**24, 1.0, -(2.0**24))]
    assert_identical(ranks(3).run(_reduce, parts, format))


@pytest.mark.parametrize(
    ("format", "values", "average", "expected"),
    [
        pytest.param("fp16", [40000.0] * 2, True, 40000, id="the-sum-would-overflow"),
        pytest.param("fp16", [2.0**-24] * 3, True, 2.0**-24, id="a-third-would-underflow"),
        pytest.param("fp16", [40000.0] * 2, False, float("inf"), id="overflow-is-not-clamped"),
        *[("bf16", order, False, 258) for order in set(itertools.permutations([256.0, 1.0, 1.0]))],
    ],
    ids=str,
)
def test_sums_and_means_are_taken_in_fp32(ranks, format, values, average, expected):
    parts = [torch.tensor([value]) for value in values]
    assert ranks(len(parts)).run(_reduce, parts, format, average) == [expected] * len(parts)


def _strided(rank, world, async_op):
    parts = data(world, 4, 6, 5, 14)
    with torch.inference_mode():
        layout = torch.channels_last if rank else torch.contiguous_format
        memory = parts[rank].clone(memory_format=layout)
        work = qcomm.all_reduce(memory[..., ::2], format="mx4", async_op=async_op)
    if async_op:
        work.wait()
    assert torch.equal(memory[..., ::2], all_reduced([p[..., ::2] for p in parts], "mx4"))
    assert torch.equal(memory[..., 1::2], parts[rank][..., 1::2])


@pytest.mark.parametrize("async_op", [False, True])
def test_ranks_may_hold_different_strides(ranks, async_op):
    ranks(2).run(_strided, async_op)


def _lazy_views(rank, world):
    parts = data(world, 1000)

    def negated(x):
        """`x`, in memory that holds its negative."""
        return torch._neg_view(-x)

    for x in (negated(parts[rank]), torch.complex(parts[rank], -parts[rank]).conj().imag):
        assert x.is_neg()
        qcomm.all_reduce(x, format="int8")
        assert torch.equal(x, all_reduced(parts, "int8"))

    expected = torch.stack([rounded(part, "int8") for part in parts])
    out = negated(torch.zeros(world, 1000, device=device()))
    qcomm.all_gather_into_tensor(out, negated(parts[rank]), async_op=True, format="int8").wait()
    assert torch.equal(out, expected)
    out = negated(torch.zeros(1000, device=device()))
    assert torch.equal(qcomm.decode(qcomm.encode(parts[0], "int8"), "int8", out=out), expected[0])

    # Neither of these has memory of its own.
    out = torch.ones(world, 1000, device=device())
    qcomm.all_gather_into_tensor(
        out, torch._efficientzerotensor(1000, device=device()), format="int8"
    )
    assert not out.any()
    pending = funcol.all_reduce(parts[rank], "sum", dist.group.WORLD)
    qcomm.all_gather_into_tensor(out, pending, format="int8")
    assert torch.equal(out[0], rounded(sum(parts), "int8"))


def test_lazy_views(ranks):
    ranks(2).run(_lazy_views)


def _in_subgroup(rank, world):
    group, parts = dist.new_group([0, 2]), data(world, 100)
    x = torch.nn.Parameter(parts[rank].clone())
    if rank == 1:
        with pytest.warns(UserWarning, match="outside its group"):
            qcomm.all_reduce(x, AVG, group, format="int8")
    else:
        qcomm.all_reduce(x, AVG, group, format="int8")
    assert torch.equal(x, parts[1] if rank == 1 else all_reduced(parts[::2], "int8", True))


def test_any_group(ranks):
    ranks(3).run(_in_subgroup)


def _waiting_in_any_order(rank, world):
    inputs = [[part + k for part in data(world, 300_000)] for k in range(6)]
    tensors = [parts[rank].clone() for parts in inputs]
    works = [qcomm.all_reduce(x, async_op=True, format="int8") for x in tensors]
    for work in works[:: -1 if rank else 1]:
        assert isinstance(work, dist.Work)
        assert work.wait(timedelta(seconds=60))
    for work, x, parts in zip(works, tensors, inputs, strict=True):
        assert torch.equal(x, all_reduced(parts, "int8"))  # for which the host waits for a GPU
        assert work.is_completed()
        assert work.is_success()
        assert work.get_future().value()[0] is work.result()[0] is x


def test_ranks_may_wait_in_different_orders(ranks):
    ranks(3).run(_waiting_in_any_order)


def _never_waiting(rank, world):
    x = torch.ones(1000, device=device())
    work = qcomm.all_reduce(x, async_op=True, format="bf16")
    future = work.get_future().then(lambda done: float(done.value()[0].sum()))
    while not future.done():
        time.sleep(0.01)
    return future.value()


def test_the_future_completes_without_wait(ranks):
    assert ranks(2).run(_never_waiting) == [2000, 2000]


def _compiled(rank, world):
    @torch.compile(backend="aot_eager")
    def step(x):
        y = x * 2
        qcomm.all_reduce(y, format="mx4")
        return y + 1

    parts = data(world, 100)
    assert torch.equal(step(parts[rank]), all_reduced([2 * p for p in parts], "mx4") + 1)


def test_inside_a_compiled_function(ranks):
    ranks(2).run(_compiled)


def _noise_averages_out(rank, world):
    torch.manual_seed(0)
    x = torch.tensor([6.0] + [1.25] * 31, device=device()).repeat(200)
    qcomm.all_reduce(x, format="mx4:stochastic_casting=true", gather_format="fp32")
    return float((x.view(-1, 32)[:, 1:] == 2.5).float().mean())


def test_ranks_with_one_seed_draw_different_noise(ranks):
    # Each 1.25 becomes 1 or 1.5. Two ranks differ half the time; the deviation is 0.006.
    assert ranks(2).run(_noise_averages_out)[0] == pytest.approx(0.5, abs=0.03)


def _two_levels(rank, world, shape):
    mesh = init_device_mesh(device().type, shape)
    for numel, dtype in [(1, torch.float32), (1001, torch.bfloat16), (3_000_001, torch.float32)]:
        parts = data(world, numel, dtype=dtype)
        nodes = [sum(node.float()) for node in torch.stack(parts).view(*shape, -1)]
        if len(nodes) == 1:
            expected = nodes[0] / world
        else:
            expected = rounded(sum(rounded(node, "mx4") for node in nodes) / world, "int8")
        x = parts[rank].clone()
        qcomm.all_reduce(x, AVG, mesh, True, format="mx4", gather_format="int8").wait()
        assert torch.equal(x, expected.to(dtype))


@pytest.mark.parametrize("shape", [(2, 2), (1, 4), (4, 1)])
def test_a_mesh_is_exact_inside_a_node(ranks, shape):
    ranks(4).run(_two_levels, shape)


def _on_the_wire(rank, world, format):
    """The bytes that torch.distributed is given for other ranks, in bits for each value."""
    x = data(world, 2**18)[rank]
    with torch.profiler.profile(record_shapes=True) as profile:
        qcomm.all_reduce(x, format=format)
    sent = sum(event.input_shapes[0][0] for event in profile.events() if event.name == "gloo:send")
    return 8 * sent * world / (2 * (world - 1) * 2**18), x


@pytest.mark.parametrize(("format", "bits"), [("fp16", 16), ("int8", 10), ("mx4", 4.25)])
@pytest.mark.on_cpu
def test_the_backend_is_given_only_the_encoded_bytes(ranks, format, bits):
    assert ranks(2).run(_on_the_wire, format)[0][0] == pytest.approx(bits, abs=0.01)


@pytest.mark.parametrize("world", [2, 4, 8])
@pytest.mark.on_cpu
def test_bytes_and_error_do_not_grow_with_the_ranks(ranks, world):
    bits, result = ranks(world).run(_on_the_wire, "mx4")[0]
    assert bits == pytest.approx(4.25, abs=0.01)
    # Two independent roundings of Gaussian values, each at 19 dB.
    assert relative_error(result, sum(data(world, 2**18))) < 1.05 * 2**0.5 * 10 ** (-19 / 20)


def test_one_rank_sends_nothing_so_rounds_nothing(ranks):
    parts = data(1, 100)
    assert torch.equal(ranks(1).run(_reduce, parts, "int4", True)[0], parts[0])
