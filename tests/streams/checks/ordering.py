"""In steady state nothing races, the host never waits, and NCCL gets what it moves fastest."""

import functools
from unittest import mock

import torch
import torch.distributed as dist

import qcomm
from qcomm.comm import meter
from qcomm.integrations.trainer_logs import Log
from tests.streams.log import Kind
from tests.streams.trace import watch
from tests.streams.workloads import (
    FORMAT,
    HOOKS,
    HUGE,
    RANKS,
    SETTLING,
    SMALL,
    cases,
    collectives,
    fsdp_step,
    reuse_memory,
    values,
)

ALIGNMENT = 16  # bytes: NCCL copies anything less aligned in narrower words
LARGE_PAYLOAD = 64 * 1024  # bytes, to or from one rank
AWKWARD = RANKS * 32 * 8193  # each rank's part is an odd number of groups of an odd size


def assert_clean(step, *, warm_up=1, repeats=SETTLING + 1):
    """Returns the trace."""
    for _ in range(warm_up):
        step()
    with watch() as trace:
        for _ in range(repeats):
            step()
    assert trace.of(Kind.NCCL), "no NCCL call was made"
    assert not trace.races, trace.races[:5]
    assert not trace.dangling, trace.dangling[:5]
    assert not trace.host_syncs, f"the host waited {trace.host_syncs} times"
    return trace


def assert_aligned(trace):
    calls = trace.of(Kind.NCCL)
    large = [(call, span) for call in calls for span in call.payloads if span[1] >= LARGE_PAYLOAD]
    assert large, f"no payload has {LARGE_PAYLOAD} bytes"
    misaligned = [(call, span) for call, span in large if (span.start | span.nbytes) % ALIGNMENT]
    assert not misaligned, f"{len(misaligned)} of {len(large)}, such as {misaligned[0]}"


@cases({"sync": False, "async": True})
def check_collectives_are_clean_and_aligned(async_op):
    def step():
        for numel in (SMALL, AWKWARD, HUGE):
            collectives(numel, async_op=async_op)

    assert_aligned(assert_clean(step, repeats=1))


@cases({name: HOOKS[name] for name in ("ddp-two-nodes", "fsdp")})
def check_a_trainers_log_never_makes_the_host_wait(make_step):
    step, logged = make_step(), []
    with mock.patch.object(meter.stopwatch, "is_on", False):
        log = Log()
        assert_clean(lambda: (step(), logged.append(log.scalars())), warm_up=11)  # DDP's timers
        assert meter.stopwatch._pending, "the stubs finish no job until the host waits"
        torch.cuda.synchronize()
        meter.stopwatch.seconds()
        assert not meter.stopwatch._pending
    sent = [each["qcomm/bytes_sent"] for each in logged]
    assert sent == sorted(set(sent))


def check_mx4_payloads_are_aligned():
    assert_aligned(assert_clean(lambda: collectives(AWKWARD, format="mx4"), repeats=1))


def check_sync_and_async_calls_on_one_group_do_not_race():
    """The calls are alike, so they would share any memory that a plan keeps."""
    tensors = [values(SMALL) for _ in range(3)]

    def step():
        first = qcomm.all_reduce(tensors[0], format=FORMAT, async_op=True)
        qcomm.all_reduce(tensors[1], format=FORMAT)
        last = qcomm.all_reduce(tensors[2], format=FORMAT, async_op=True)
        first.wait()
        last.wait()

    assert_clean(step)


def check_a_sync_call_comes_after_an_async_one_on_the_same_tensor():
    x = values(SMALL)

    def step():
        work = qcomm.all_reduce(x, format=FORMAT, async_op=True)
        qcomm.all_reduce(x, format=FORMAT)
        work.wait()

    assert_clean(step)


def check_calls_on_two_streams_do_not_race():
    tensors = {torch.cuda.Stream(): values(SMALL) for _ in range(2)}

    def step():
        for stream, x in tensors.items():
            with torch.cuda.stream(stream):
                qcomm.all_reduce(x, format=FORMAT)

    assert_clean(step)


def check_unusual_handles_are_clean():
    """Drop one handle unwaited, and follow another's future. That one's tensor is strided."""

    def step():
        qcomm.all_to_all_single(values(SMALL), values(SMALL).fill_(1), format=FORMAT, async_op=True)
        reuse_memory([SMALL])
        strided = values(SMALL).fill_(1).view(64, -1).t()
        future = qcomm.all_reduce(strided, format=FORMAT, async_op=True).get_future()
        future.then(lambda done: done.value()[0].mul_(2)).wait().add_(1)

    assert_clean(step)


@cases(HOOKS)
def check_hook_is_clean_and_aligned(make_step):
    # DDP times its first ten steps, whatever the sample rate, and waits for those timers.
    trace = assert_clean(make_step(AWKWARD), warm_up=11)
    if getattr(make_step, "func", make_step) is fsdp_step:  # on one node, torch gathers the weights
        trace.launches = [each for each in trace.launches if each.name != "ncclAllGather"]
    assert_aligned(trace)


@cases({"torch": dist.all_reduce, "qcomm": functools.partial(qcomm.all_reduce, format=FORMAT)})
def check_a_group_does_not_wait_for_another(all_reduce):
    groups = [dist.new_group(list(range(RANKS))) for _ in range(2)]
    x, y = values(SMALL), values(SMALL)
    for group in groups:
        all_reduce(x, group=group, async_op=True).wait()
    with watch(expect_triton=False) as trace:
        first = all_reduce(x, group=groups[0], async_op=True)
        all_reduce(y, group=groups[1], async_op=True).wait()
        y.add_(1)
        first.wait()
    calls = trace.of(Kind.NCCL)
    firsts = [call for call in calls if call.communicator == calls[0].communicator]
    seconds = [call for call in calls if call not in firsts]
    assert seconds, "the second group made no NCCL call"
    use = trace.of(Kind.TORCH_KERNEL)[-1]
    assert all(map(use.waits_for, seconds))
    waiting = [launch for launch in (*seconds, use) if any(map(launch.waits_for, firsts))]
    assert not waiting, waiting
