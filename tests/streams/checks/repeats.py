"""A kept launch or plan gives the driver and NCCL just what the ordinary path would."""

import functools
import sys

import pytest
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
    SETTLING,
    SMALL,
    STOCHASTIC,
    cases,
    ddp_step,
    forward_and_backward,
    values,
)

READ, WRITTEN = "read", "written"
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


def arguments(launch):
    """By name, with whether each is an address that is read, one that is written, or neither."""
    yield "stream", launch.stream, None
    if launch.kind is Kind.NCCL:
        yield "communicator", launch.communicator, None
        yield "bytes", [span.nbytes for span in launch.payloads], None
        yield from (("source", span.start, READ) for span in launch.reads)
        yield from (("target", span.start, WRITTEN) for span in launch.writes)
        return
    yield "function", launch.call.function, None
    yield "dimensions", launch.call.dimensions, None
    for each, value in launch.call.values:
        is_address = each.is_pointer and value
        yield each.name, value, (WRITTEN if each.is_written else READ) if is_address else None


def role(address, use, earlier):
    """What stands for a temporary's address: its alignment, and which launch wrote what is read."""
    writers = [i for i, each in enumerate(earlier) if address in (s.start for s in each.writes)]
    return {"modulo 16": address % 16, "written by": writers[-1:] if use is READ else []}


def assert_same(launches, expected, lasting):
    """Arguments must be equal, but for addresses outside the `lasting` memory."""
    assert repr(launches) == repr(expected), f"{launches} are not {expected}"
    for index, pair in enumerate(zip(launches, expected, strict=True)):
        for (name, ours, use), (_, theirs, _) in zip(*map(arguments, pair), strict=True):
            if use and not memory.find(ours, lasting):
                ours, theirs = (
                    role(ours, use, launches[:index]),
                    role(theirs, use, expected[:index]),
                )
            assert ours == theirs, f"launch {index}, {pair[0]}, has {name} {ours}, not {theirs}"


def storages(tensors):
    return list(map(memory.storage_of, tensors))


def run(call, tensors, stream):
    """The launches of a call, and how many took Triton's ordinary path."""
    before = triton_kernels.counts["ordinary"]
    with torch.cuda.stream(stream), watch(torch_too=False) as trace:
        call(*tensors)
    assert not trace.dangling, trace.dangling
    return trace.of(Kind.TRITON_KERNEL), triton_kernels.counts["ordinary"] - before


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
    for _ in range(SETTLING):
        call(*make_tensors(*offsets[0]))
    for index, (tensors, stream) in enumerate(calls):
        launches, ordinary = run(call, tensors, stream)
        assert_same(launches, expected[index], storages(tensors))
        assert_same(expected[index], launches, storages(tensors))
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


def check_a_stale_argument_is_noticed():
    stream = torch.cuda.default_stream()
    x, y = values(SMALL), values(SMALL)
    encode = functools.partial(qcomm.encode, format=FORMAT)
    right, _ = run(encode, [x], stream)
    for name, tensor, wrong_stream in (
        ("%input", y, stream),
        ("stream", x, torch.cuda.Stream()),
        ("dimensions", x[: SMALL // 2], stream),
    ):
        wrong, _ = run(encode, [tensor], wrong_stream)
        with pytest.raises(AssertionError, match=f"has ({name}|function)"):
            assert_same(wrong, right, storages([x, y]))


@cases(COLLECTIVES)
def check_collective_repeats_its_first_call(case):
    """No other check has this size, so the first call has no plan."""
    collective, parts = case
    tensors = [values((SMALL // RANKS + 64) * count) for count in parts]
    others = [values(len(tensor)) for tensor in tensors]
    collective(*(values(64 * count) for count in parts), format=FORMAT)  # finds the nodes

    stream = torch.cuda.Stream()

    def launches():
        with torch.cuda.stream(stream):
            return work_of(lambda: collective(*tensors, format=FORMAT))

    first = launches()
    for _ in range(SETTLING):
        collective(*others, format=FORMAT)
    later = launches()
    assert_same(later, first, storages(tensors + others))
    assert_same(first, later, storages(tensors + others))


@cases({**HOOKS, "ddp-stochastic": functools.partial(ddp_step, format=STOCHASTIC)})
def check_hook_repeats_its_first_settled_step(make_step):
    step = make_step()
    step()  # DDP rebuilds its buckets after this one
    first = work_of(step)
    assert {launch.kind for launch in first} == {Kind.NCCL, Kind.TRITON_KERNEL}
    lasting, later = set(memory.allocations()), []
    for _ in range(SETTLING + 1):
        later.append(work_of(step))
        lasting &= set(memory.allocations())
    for launches in later:
        assert_same(launches, first, lasting)
