"""Ranks on several nodes sum inside each, and compress between them, with no option set."""

import os
import socket
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.device_mesh import init_device_mesh

import qcomm
from qcomm.collectives import slicing
from qcomm.comm.lane import lane_of
from qcomm.comm.link import Link
from qcomm.comm.tape import Scratch
from qcomm.training.gradients import Reducer, Reduction
from qcomm.training.layout import Segment
from qcomm.training.policy import Policy
from tests.collectives.truth import (
    WIRE_FORMATS,
    all_reduced,
    balanced,
    data,
    divided,
    keeping_zeros,
    node_sums,
    relative_error,
    rounded,
    total,
)
from tests.integrations.models import Table, compress, gradients_of, wrap
from tests.ranks import device

AVG = dist.ReduceOp.AVG


def _against_truth(
    rank, world, layout, format, width, dtype=torch.float32, group=None, gather=None
):
    """`layout` has a letter for each rank of the group. Each part has a row for each."""
    parts, async_op = data(world, world, width, dtype=dtype), width % 2 == 1
    sums, options = (
        node_sums(parts, layout, average=True),
        {"group": group, "format": format, "async_op": async_op},
    )
    reduced, scattered = parts[rank].clone(), torch.empty(width, dtype=dtype, device=device())
    gathered, x = torch.empty_like(reduced), parts[rank].clone()
    works = [
        qcomm.all_reduce(reduced, AVG, gather_format=gather, **options),
        qcomm.reduce_scatter_tensor(scattered, x, AVG, **options),
        qcomm.all_gather_into_tensor(gathered, x[0], **options),
    ]
    for work in filter(None, works):
        work.wait()
    assert torch.equal(
        reduced, rounded(divided(total(sums, format), world), gather or format).to(dtype)
    )
    assert torch.equal(
        scattered, divided(total([node[rank] for node in sums], format), world).to(dtype)
    )
    assert torch.equal(
        gathered, torch.stack([rounded(part[0], format) for part in parts]).to(dtype)
    )
    assert torch.equal(x, parts[rank])


# With two ranks in a node, the order of a native sum cannot matter.
LAYOUTS = [("aabb", None), ("abba", "gloo"), ("aaabbb", None), ("abcabc", "native")]
LAYOUTS += [("aaabbc", None), ("abacb", "native"), ("aaabb", None)]
layouts = pytest.mark.parametrize(("layout", "transport"), LAYOUTS)


@pytest.mark.parametrize(
    ("layout", "transport", "format"),
    [(*each, name) for index, each in enumerate(LAYOUTS) for name in WIRE_FORMATS[index % 2 :: 2]],
)
def test_each_node_is_summed_exactly_and_rounded_once(ranks, layout, transport, format):
    for width in (0, 1, 33, 4096):
        ranks(layout, transport).run(_against_truth, layout, format, width)


def _in_slices(rank, world, *args):
    with mock.patch.multiple(slicing, _SMALL_SLICE=16 << 10, _LARGE_SLICE=64 << 10):
        _against_truth(rank, world, *args)


@layouts
def test_slices_change_nothing(ranks, layout, transport):
    ranks(layout, transport).run(_in_slices, layout, "int8", 70_001)


def _in_windows(rank, world, window, *args):
    with mock.patch.object(slicing, "WINDOW", window):
        _against_truth(rank, world, *args)


@pytest.mark.parametrize(("layout", "transport"), [*LAYOUTS[1::2], LAYOUTS[-1]])
@given(
    window=st.sampled_from([1000, 5000, 2**25]),
    formats=st.tuples(*[st.sampled_from([*WIRE_FORMATS, "int8:group_size=30"])] * 2),
    width=st.integers(1, 3000),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
)
def test_any_size_window_and_dtype(ranks, layout, transport, window, formats, width, dtype):
    format, gather = formats
    ranks(layout, transport).run(_in_windows, window, layout, format, width, dtype, None, gather)


def _reduce(rank, world, values, dtype, format):
    x = torch.tensor([values[rank]], dtype=dtype, device=device()).repeat(world)
    out = torch.empty(1, dtype=dtype, device=device())
    qcomm.reduce_scatter_tensor(out, x, AVG, format=format)
    qcomm.all_reduce(x, AVG, format=format)
    return x[0].item(), out.item()


@pytest.mark.parametrize(
    ("values", "dtype", "format", "mean"),
    [
        pytest.param([40000.0] * 4, torch.float16, "fp32", 40000, id="a-node's-sum-passes-fp16"),
        pytest.param([256, 1, -256, 1], torch.bfloat16, "fp32", 0.5, id="bf16-has-no-257"),
        pytest.param(
            [2**30 + 1, -(2**30), 3, 0], torch.float64, "bf16", 1, id="fp32-has-no-2**30+1"
        ),
    ],
)
@pytest.mark.on_cpu
def test_gloo_rounds_nothing_inside_a_node(ranks, values, dtype, format, mean):
    assert ranks("aabb").run(_reduce, values, dtype, format) == [(mean, mean)] * 4


@pytest.mark.parametrize(
    ("values", "dtype", "mean"),
    [
        pytest.param([256, 1, 0, 0], torch.bfloat16, 64, id="inside-a-node-bf16-has-no-257"),
        pytest.param([256, 1, -256, 1], torch.bfloat16, 0.25, id="but-it-has-255"),
        pytest.param([40000.0] * 4, torch.float16, 40000, id="the-mean-of-fp16-cannot-overflow"),
    ],
)
def test_nccl_sums_a_node_in_the_tensors_dtype(ranks, values, dtype, mean):
    assert ranks("aabb", "native").run(_reduce, values, dtype, "fp32") == [(mean, mean)] * 4


def test_nccl_sums_between_nodes_in_fp32(ranks):
    values = [256, 1, -256] + [0] * 3
    results = ranks("abcabc", "native").run(_reduce, values, torch.bfloat16, "bf16")
    assert results == [(torch.tensor(1 / 6).bfloat16().item(),) * 2] * 6


def _summed_with_no_nan(rank, world, layout):
    """`TORCH_NCCL_NAN_CHECK=1` looks at all that a rank gives NCCL, padding included."""
    take, sum_rows, seen = Scratch.take, Link.sum_rows, []

    def poisoned(scratch, *shape, **options):
        tensor = take(scratch, *shape, **options)
        return tensor.fill_(float("nan")) if tensor.is_floating_point() else tensor

    def checked(link, out, rows, take):
        seen.append(bool(rows.isnan().any()))
        sum_rows(link, out, rows, take)

    with mock.patch.object(Scratch, "take", poisoned), mock.patch.object(Link, "sum_rows", checked):
        _against_truth(rank, world, layout, "rot5", 37)
    return seen


def test_the_padding_of_a_sum_holds_no_nan(ranks):
    seen = ranks("abacb", "native").run(_summed_with_no_nan, "abacb")
    assert seen == [[False] * 2] * 3 + [[], [False] * 2]


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
@pytest.mark.parametrize("format", ["bf16", "int8", "mx4"])
def test_a_non_finite_value_reaches_every_node(ranks, format, bad):
    results = ranks("aabb").run(_reduce, [1, 1, 1, bad], torch.float32, format)
    assert not torch.tensor(results).isfinite().any()


def _in_subgroups(rank, world):
    """Only a group's members take part in finding its nodes, and no other rank is asked."""
    before = _count_groups()
    for members, layout in [([0, 1, 3, 5], "aabb"), ([0, 1, 2], "abc"), ([2, 4], "ab")]:
        group = dist.new_group(members)
        if rank in members:
            _against_truth(members.index(rank), len(members), layout, "mx4", 999, group=group)
    # A mesh decides, whatever the nodes.
    x, parts = data(world, 999)[rank], data(world, 999)
    qcomm.all_reduce(x, group=init_device_mesh(device().type, (3, 2)), format="mx4")
    assert torch.equal(x, all_reduced(node_sums(parts, "aabbcc"), "mx4"))
    # torch names such a group by how many each rank has, which qcomm's own must not change.
    return _count_groups() - before


def test_subgroups_and_meshes(ranks):
    assert ranks("aaabbb").run(_in_subgroups) == [4, 4, 4, 3, 3, 3]


def _count_groups():
    return len(dist.distributed_c10d._world.pg_names)


def _uneven(rank, world, kind, format, options):
    model = wrap(Table({"a": (1536, 512)}, torch.bfloat16), kind)
    state = compress(model, format, **options)
    parts = data(world, 1536, 512, dtype=torch.bfloat16)
    loss = model({"a": parts[rank]})  # which gathers FSDP2's weights
    sent, saved = state.bytes_sent, state.bytes_saved
    loss.backward()
    sent, saved = state.bytes_sent - sent, state.bytes_saved - saved
    error = relative_error(gradients_of(model)["a"], sum(part.float() for part in parts) / world)
    return error, sent, sent + saved


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
@pytest.mark.parametrize(
    ("format", "options", "bits", "bound"),
    [("rot6", {}, 6.25, 0.04), ("int8", {}, 10, 0.01), ("rot6", {"start_step": 1}, 16, 0.004)],
)
def test_unequal_nodes_get_the_formats_saving(ranks, kind, format, options, bits, bound):
    errors, sent, plain = zip(*ranks("aaabbc").run(_uneven, kind, format, options), strict=True)
    assert max(errors) < bound  # two roundings, or for bf16 three
    for node in (slice(0, 3), slice(3, 5), slice(5, 6)):
        # Each of three nodes must send two thirds of the values twice, or its peers' shards once.
        share = 4 / 3 if kind == "ddp" else 1 - (node.stop - node.start) / 6
        assert sum(plain[node]) == pytest.approx(2 * 1536 * 512 * share, abs=3)
        assert bits <= 16 * sum(sent[node]) / sum(plain[node]) + 1e-4 < bits * 1.02


def _named(rank, world, hosts, agents, override, layout):
    environment = {"QCOMM_NODE": override and override[rank], "GROUP_RANK": agents[rank]}
    with (
        mock.patch.dict(os.environ, environment),
        mock.patch.object(socket, "gethostname", return_value=hosts[rank]),
    ):
        _against_truth(rank, world, layout, "mx4", 100, group=dist.new_group())


@pytest.mark.parametrize(
    ("hosts", "agents", "override", "layout"),
    [
        pytest.param("xyxy", "0000", "", "abab", id="host-names"),
        pytest.param("xxxx", "0011", "", "aabb", id="two-agents-on-a-host"),
        pytest.param("wxyz", "0123", "pqqp", "abba", id="QCOMM_NODE-wins"),
        pytest.param("xxxx", "0000", "", "abcd", id="one-node-is-flat"),
    ],
)
def test_what_makes_a_node(ranks, hosts, agents, override, layout):
    ranks("aabb").run(_named, hosts, agents, override, layout)


def _segments(rank, world, layout):
    formats = [
        ("int8", "int8", 50),
        ("int8", "int8", 27),
        ("fp32", "fp32", 5),
        ("mx4", "bf16", 1000),
    ]
    segments = [
        Segment.of(str(index), torch.empty(width), *map(qcomm.get_format, both))
        for index, (*both, width) in enumerate(formats)
    ]
    runs = [
        (slice(0, 50), "int8", "int8"),
        (slice(50, 77), "int8", "int8"),
        (slice(77, 82), "fp32", "fp32"),
        (slice(82, None), "mx4", "bf16"),
    ]
    parts, lane = balanced(data(world, world, 1082)), lane_of([dist.group.WORLD], device())
    sums, reducer = node_sums(parts, layout), Reducer(Policy(error_feedback=True))
    reduced, scattered = parts[rank][0].clone(), torch.empty(1082, device=device())
    reduction, rows = Reduction(segments, 1.0, {}), parts[rank].view(-1)
    lane.run(lambda lane: reducer.all_reduce(lane.route, reduced, reduction))
    lane.run(lambda lane: reducer.reduce_scatter(lane.route, scattered, rows, reduction))
    for span, *both in runs:
        first, second = map(keeping_zeros, both)
        assert torch.equal(
            reduced[span], all_reduced([s[0, span] for s in sums], first, False, second)
        )
        assert torch.equal(scattered[span], total([s[rank, span] for s in sums], first))


@layouts
def test_a_reducer_gives_each_segment_its_own_formats(ranks, layout, transport):
    ranks(layout, transport).run(_segments, layout)
