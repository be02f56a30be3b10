"""A kept launch or plan gives the driver and NCCL just what the ordinary path would."""

import functools

import pytest
import torch

import qcomm
from tests.streams import memory
from tests.streams.arguments import assert_same, run
from tests.streams.caches import forget_launches
from tests.streams.workloads import (
    COLLECTIVES,
    FORMAT,
    HOOKS,
    NORMS,
    RANKS,
    SETTLING,
    SMALL,
    STOCHASTIC,
    cases,
    ddp_step,
    forward_and_backward,
    values,
)


def run_on(stream, call, tensors):
    with torch.cuda.stream(stream):
        return run(call, *tensors)


def assert_same_on(tensors, ours, expected):
    lasting = list(map(memory.storage_of, tensors))
    assert_same(ours, expected, lasting)
    assert_same(expected, ours, lasting)


def assert_repeats_as_triton_would(call, make_tensors, offsets):
    """`offsets` has each tensor's offset, for each call. Launches are kept for the first."""
    streams = [torch.cuda.default_stream(), torch.cuda.Stream()]
    calls = [(stream, call, make_tensors(*each)) for stream in streams for each in offsets]
    expected = []
    for each in calls:
        forget_launches()
        expected.append(first := run_on(*each))
        assert first.ordinary == len(first.names), "`forget_launches` misses a cache"

    forget_launches()
    for _ in range(SETTLING):
        run(call, *make_tensors(*offsets[0]))
    repeated = [run_on(*each) for each in calls]
    for (_, _, tensors), ours, theirs in zip(calls, repeated, expected, strict=True):
        assert_same_on(tensors, ours, theirs)
    assert not repeated[0].ordinary, "a call just like the last took the ordinary path"


def check_a_stale_argument_is_noticed():
    stream, x, y = torch.cuda.default_stream(), values(SMALL), values(SMALL)
    encode = functools.partial(qcomm.encode, format=FORMAT)
    right = run_on(stream, encode, [x])
    for name, wrong in (
        ("%input", run_on(stream, encode, [y])),
        ("stream", run_on(torch.cuda.Stream(), encode, [x])),
        ("dimensions", run_on(stream, encode, [x[: SMALL // 2]])),
        ("function", run_on(stream, encode, [values(SMALL, offset=1)])),
    ):
        with pytest.raises(AssertionError, match=f"has {name}"):
            assert_same_on([x, y], wrong, right)


@cases({"int8": FORMAT, "mx4": "mx4"})
def check_codecs_repeat_as_triton_would(format):
    def make_tensors(offset, payload_offset):
        payload = values(
            qcomm.encoded_size(SMALL, format), dtype=torch.uint8, offset=payload_offset
        )
        return values(SMALL, offset=offset), payload

    for call in (
        lambda x, payload: qcomm.encode(x, format, out=payload),
        lambda x, payload: qcomm.encode(x, format),
        lambda x, payload: qcomm.decode(payload, format, out=x),
        lambda x, payload: qcomm.decode(payload, format, SMALL),
    ):
        assert_repeats_as_triton_would(call, make_tensors, [(0, 0), (4, 16), (1, 0), (0, 1)])


@cases(NORMS)
def check_norm_repeats_as_triton_would(case):
    make_norm, shape = case
    norm = make_norm().cuda()
    names = [name for name, _ in norm.named_parameters()]

    def make_tensors(offset, gradient_offset, weight_offset):
        x, gradient = (values(8, *shape, offset=each) for each in (offset, gradient_offset))
        return x, gradient, *(values(*p.shape, offset=weight_offset) for p in norm.parameters())

    def call(x, gradient, *parameters):
        for name, parameter in zip(names, parameters, strict=True):
            setattr(norm, name, torch.nn.Parameter(parameter))
        forward_and_backward(norm, x, gradient)

    offsets = [(0, 0, 0), (4, 8, 4), (1, 0, 0), (0, 1, 0), (0, 0, 1)]
    assert_repeats_as_triton_would(call, make_tensors, offsets)


@cases(COLLECTIVES)
def check_collective_repeats_its_first_call(case):
    """No other check has this size, so the first call has no plan."""
    function, parts = case
    call, stream = functools.partial(function, format=FORMAT), torch.cuda.Stream()
    tensors = [values((SMALL // RANKS + 64) * count) for count in parts]
    others = [values(len(tensor)) for tensor in tensors]
    first = run_on(stream, call, tensors)
    assert first.ordinary, "the first call had a plan"
    for _ in range(SETTLING):
        run(call, *others)
    assert_same_on(tensors + others, run_on(stream, call, tensors), first)


@cases({**HOOKS, "ddp-stochastic": functools.partial(ddp_step, format=STOCHASTIC)})
def check_hook_repeats_its_first_settled_step(make_step):
    step = make_step()
    step()  # DDP rebuilds its buckets after this one
    first = run(step)
    if "ncclSend" in first.names:  # residuals went to their ranks in the new buckets
        first = run(step)
    assert first.ordinary, "the first settled step had a plan"
    lasting, later = set(memory.allocations()), []
    for _ in range(SETTLING + 1):
        later.append(run(step))
        lasting &= set(memory.allocations())
    for each in later:
        assert_same(each, first, lasting, ignored=["stream"])  # buckets take turns on two


def check_tritons_launch_hooks_see_replays():
    """Profilers such as Proton follow kernels through those hooks."""
    from triton import knobs

    x, stream, seen = values(2**22), torch.cuda.Stream(), []

    def calls():
        with torch.cuda.stream(stream):
            qcomm.encode(x, FORMAT)  # from the cache of launches
            qcomm.all_reduce(x, format=FORMAT)  # from a tape

    def enter(launch):
        seen.append(("enter", launch.get()["name"], launch.get()["stream"]))

    def leave(launch):
        seen.append(("exit", launch.get()["name"], launch.get()["stream"]))

    for _ in range(SETTLING):
        run(calls)
    knobs.runtime.launch_enter_hook.add(enter)  # only now, as when a profile starts in mid-run
    knobs.runtime.launch_exit_hook.add(leave)
    try:
        replayed = run(calls)
    finally:
        knobs.runtime.launch_enter_hook.remove(enter)
        knobs.runtime.launch_exit_hook.remove(leave)
    assert not replayed.ordinary, "a launch was not a replay"
    launched = [name for name in replayed.names if not name.startswith("nccl")]
    assert len(launched) >= 4
    events = ("enter", "exit")
    assert seen == [(event, name, stream.cuda_stream) for name in launched for event in events]
