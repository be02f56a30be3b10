"""A kept launch or plan gives the driver and NCCL just what the ordinary path would."""

import contextlib
import functools
import sys

import torch

import qcomm
from tests.streams import memory, triton_kernels
from tests.streams.log import Kind
from tests.streams.trace import watch
from tests.streams.workloads import (
    COLLECTIVES,
    FORMAT,
    HOOKS,
    NORMS,
    RANKS,
    SMALL,
    STOCHASTIC,
    cases,
    ddp_step,
    forward_and_backward,
    values,
)

HEADER_BYTES = 1024  # the most that ranks exchange to check that they agree


def forget_launches():
    """Empty the caches of launches and plans: those of `functools`, and private dictionaries."""
    for name, module in list(sys.modules.items()):
        if name.startswith(("qcomm.eager", "qcomm.functional", "qcomm.norm", "qcomm.triton")):
            for key, value in vars(module).items():
                if isinstance(value, functools._lru_cache_wrapper):
                    value.cache_clear()
                elif isinstance(value, dict) and key[0] == "_" and key[1:2].islower():
                    value.clear()


def describe(launches, known):
    """Each launch's arguments. An address outside `known` memory differs from call to call, so
    it gives way to its alignment and, if it is read, its place in what an earlier launch wrote."""
    described = []

    def place(address, is_read, earlier):
        if not address or memory.find(address, known):
            return hex(address)
        for index, launch in reversed(list(enumerate(earlier if is_read else []))):
            if span := memory.find(address, launch.writes):
                return f"{address - span.start} bytes into the output of launch {index}"
        return f"{address % 16} modulo 16"

    for index, launch in enumerate(launches):
        earlier = launches[:index]
        if launch.kind is Kind.NCCL:
            what = [launch.communicator, [span.nbytes for span in launch.payloads]]
            what += [place(span.start, True, earlier) for span in launch.reads]
            what += [place(span.start, False, earlier) for span in launch.writes]
        else:
            function, dimensions, parameters = launch.call
            what = [function, dimensions]
            for each, value in parameters:
                what += [
                    each.name,
                    place(value, not each.is_written, earlier) if each.is_pointer else value,
                ]
        described.append((launch.name, launch.stream, *what))
    return described


def assert_same(ours, expected):
    assert [each[0] for each in ours] == [each[0] for each in expected], (ours, expected)
    for index, pair in enumerate(zip(ours, expected, strict=True)):
        assert pair[0] == pair[1], f"launch {index} is\n{pair[0]}, not\n{pair[1]}"


def run(call, tensors, stream):
    """The launches of a call, and how many took Triton's ordinary path."""
    before = triton_kernels.counts["ordinary"]
    with torch.cuda.stream(stream), watch(torch_too=False) as trace:
        call(*tensors)
    assert not trace.dangling, trace.dangling
    launches = describe(trace.of(Kind.TRITON_KERNEL), list(map(memory.storage_of, tensors)))
    return launches, triton_kernels.counts["ordinary"] - before


def assert_repeats_as_triton_would(call, make_tensors, offsets):
    """`offsets` has each tensor's offset, for each call. The first are aligned."""
    streams = [torch.cuda.default_stream(), torch.cuda.Stream()]
    calls = [(make_tensors(*each), stream) for stream in streams for each in offsets]
    expected = []
    for tensors, stream in calls:
        forget_launches()
        launches, ordinary = run(call, tensors, stream)
        assert ordinary == len(launches), "a launch was kept where `forget_launches` does not look"
        expected.append(launches)

    forget_launches()
    for _ in range(2):
        call(*make_tensors(*offsets[0]))
    for index, (tensors, stream) in enumerate(calls):
        launches, ordinary = run(call, tensors, stream)
        assert_same(launches, expected[index])
        assert index or not ordinary, "a call just like the last took the ordinary path"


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


def work_of(step):
    """A step's kernels and NCCL calls, less the checks that only early steps make."""
    with watch(torch_too=False) as trace:
        step()
    assert not trace.dangling, trace.dangling
    return [
        launch
        for launch in trace.of(Kind.TRITON_KERNEL, Kind.NCCL)
        if launch.call or max(span.nbytes for span in launch.payloads) > HEADER_BYTES
    ]


@cases(COLLECTIVES)
def check_collective_repeats_its_first_call(case):
    """A new group has no plans, and neither has this size."""
    collective, parts = case
    tensors = [values((SMALL // RANKS + 64) * count) for count in parts]
    others = [values(len(tensor)) for tensor in tensors]

    def launches(tensors, stream=None):
        with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
            work = work_of(lambda: collective(*tensors, format=FORMAT))
        return describe(work, list(map(memory.storage_of, tensors)))

    stream = torch.cuda.Stream()
    first = launches(tensors, stream)
    for _ in range(3):
        launches(others)
    assert_same(launches(tensors, stream), first)


@cases({**HOOKS, "ddp-stochastic": functools.partial(ddp_step, format=STOCHASTIC)})
def check_hook_repeats_its_first_settled_step(make_step):
    step = make_step()
    step()  # DDP rebuilds its buckets after this one
    lasting = set(memory.allocations())
    steps = []
    for _ in range(4):
        steps.append(work_of(step))
        held = set(memory.allocations())
        lasting = held if len(steps) == 1 else lasting & held
    first, *later = (describe(launches, lasting) for launches in steps)
    assert {Kind.NCCL, Kind.TRITON_KERNEL} == {launch.kind for launch in steps[0]}
    for launches in later:
        assert_same(launches, first)
