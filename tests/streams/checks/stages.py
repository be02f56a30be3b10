"""On two nodes: what each stage sends, and that the stages of neighbouring parts can overlap."""

import functools
import itertools
from unittest import mock

import pytest
import torch

import qcomm
from devtools.stub_cuda import models
from qcomm.collectives import slicing
from qcomm.comm.lane import Lane
from qcomm.comm.streams import SideStreams
from qcomm.training import handover
from tests.streams.checks.ordering import AWKWARD, LARGE_PAYLOAD, assert_clean
from tests.streams.log import Kind
from tests.streams.trace import watch
from tests.streams.workloads import (
    COLLECTIVES,
    FORMAT,
    RANKS,
    SETTLING,
    cases,
    ddp_step,
    fsdp_step,
    training_step,
    values,
)

NODES, NODE_SIZE = 2, RANKS // 2
BF16 = torch.bfloat16
DDP_TIMERS = 11  # steps in which DDP waits for its own timers


def settled(step, warm_up=DDP_TIMERS):
    """The trace of one step. Tapes are recorded again once they are watched."""
    assert_clean(step, warm_up=warm_up, repeats=SETTLING)
    return assert_clean(step, warm_up=0, repeats=1)


def _keep_own(link, parcels, homes):
    return [parcel for rank, parcel in handover._cut(parcels, homes) if rank == 0]


# The peers would echo residuals that are not this rank's.
without_echoes = mock.patch.object(handover, "_deliver", _keep_own)


def payload_calls(trace):
    return [each for each in trace.of(Kind.NCCL) if each.payloads[0].nbytes >= LARGE_PAYLOAD // 2]


def stages_of(trace):
    """The launches inside the node, between the nodes and in the codec, each in order."""
    inside, across = [], []
    for call in payload_calls(trace):
        ranks = max(sum(span.nbytes for span in spans) for spans in (call.reads, call.writes))
        (inside if ranks // call.payloads[0].nbytes == NODE_SIZE else across).append(call)
    codec = [each for each in trace.of(Kind.TRITON_KERNEL) if "code" in each.name]
    return inside, across, codec


def by_part(launches, parts):
    assert launches
    assert len(launches) % parts == 0, launches
    each = len(launches) // parts
    return [launches[start : start + each] for start in range(0, len(launches), each)]


def assert_stages_overlap(trace, parts):
    """While a part is on the network, the next can be prepared, and the one before finished."""
    inside, across, codec = stages_of(trace)
    in_order = trace.launches.index
    local = by_part(sorted(inside + codec, key=in_order), parts)
    pairs = itertools.pairwise(zip(local, by_part(across, parts), strict=True))
    for (ours, sent), (theirs, sent_next) in pairs:
        before = [each for each in theirs if in_order(each) < in_order(sent_next[0])]
        after = [each for each in ours if in_order(each) > in_order(sent[-1])]
        assert before
        assert after
        for launch, calls in [*((each, sent) for each in before), *((e, sent_next) for e in after)]:
            assert all(map(launch.can_overlap, calls)), f"{launch} is in series with {calls}"


def large_call(name, async_op):
    """A call of four windows."""
    (function, parts), group = COLLECTIVES[name], models.group_on_nodes(NODES)
    tensors = [values((2 * slicing.WINDOW // RANKS - 24) * count, dtype=BF16) for count in parts]

    def call():
        tensors[-1].fill_(1)
        if work := function(*tensors, group=group, format=FORMAT, async_op=async_op):
            work.wait()
        tensors[0].add_(1)

    return call


@cases(
    {
        "all_reduce": ("all_reduce", False),
        "async-all_reduce": ("all_reduce", True),
        "reduce_scatter": ("reduce_scatter", False),
        "all_gather": ("all_gather", False),
    }
)
def check_windows_overlap(case):
    assert_stages_overlap(settled(large_call(*case), warm_up=1), 4)


@cases({"found": {}, "mesh": {"by_mesh": True}, "feedback": {"error_feedback": True}})
@without_echoes
def check_buckets_overlap(options):
    step = ddp_step(AWKWARD, nodes=NODES, dtype=BF16, **options)
    assert_stages_overlap(settled(step), 3)


def check_stages_in_series_are_noticed():
    step, take = ddp_step(AWKWARD, nodes=NODES, dtype=BF16), SideStreams.take
    with mock.patch.object(SideStreams, "take", lambda streams, _: take(streams, False)):
        trace = settled(step)
    with pytest.raises(AssertionError, match="in series"):
        assert_stages_overlap(trace, 3)


@cases({"ddp": ddp_step, "fsdp": fsdp_step})
def check_a_hooks_large_buffer_does_not_race(make_step):
    """Its parameters are padded in several parts, and the largest has several windows."""
    with mock.patch.object(slicing, "WINDOW", AWKWARD // 2):
        trace = assert_clean(make_step(AWKWARD, nodes=NODES, dtype=BF16), warm_up=DDP_TIMERS)
    inside, across, _ = stages_of(trace)
    assert any(first.can_overlap(second) for first in inside for second in across)


@without_echoes
def races_as_formats_change():
    """Buckets hand their residuals over, in DDP's second step and at each change."""
    model = models.ddp(3, models.uneven(4, AWKWARD), process_group=models.group_on_nodes(NODES))
    model._set_ddp_runtime_logging_sample_rate(10**9)
    state, step = qcomm.compress_ddp(model, FORMAT, error_feedback=True), training_step(model)
    with watch() as trace:
        for format in (FORMAT, "fp32", FORMAT):
            state.set_format(format)
            for _ in range(SETTLING + 1):
                step()
    assert not trace.dangling, trace.dangling[:5]
    return trace.races


def check_buckets_that_share_memory_take_no_turns():
    assert not races_as_formats_change()
    with mock.patch.object(Lane, "run_alone"):
        assert races_as_formats_change()


@cases({"ddp": ddp_step, "fsdp": fsdp_step})
def check_a_node_sums_in_the_tensors_own_dtype(make_step):
    step = make_step(AWKWARD, nodes=NODES, dtype=BF16)
    calls = payload_calls(settled(step))
    sums = [each.reads[0].nbytes for each in calls if each.name == "ncclReduceScatter"]
    assert len(sums) == 3
    assert all(2 * AWKWARD <= nbytes < 2.02 * AWKWARD for nbytes in sums), sums


@cases(
    {
        "ddp": (ddp_step, "ncclAllReduce"),
        "ddp-mesh": (functools.partial(ddp_step, by_mesh=True), "ncclAllReduce"),
        "fsdp": (fsdp_step, "ncclReduceScatter"),
    }
)
def check_a_step_that_rounds_nothing_is_torchs_own(case):
    make_step, collective = case
    step = make_step(AWKWARD, nodes=NODES, dtype=BF16, format="fp32")
    for _ in range(DDP_TIMERS):
        step()
    with watch(expect_triton=False) as trace:
        step()
    assert not trace.of(Kind.TRITON_KERNEL)
    assert not trace.races
    assert not trace.host_syncs
    calls = [each for each in payload_calls(trace) if each.name != "ncclAllGather"]  # of weights
    assert [each.name for each in calls] == [collective] * 3
    assert all(2 * AWKWARD <= each.reads[0].nbytes < 2.01 * AWKWARD for each in calls)
