"""`torch.cuda.graph` captures the kernels and the synchronous collectives, safely for replay."""

import functools

import torch

import qcomm
from tests.streams import memory
from tests.streams.log import Kind
from tests.streams.trace import watch
from tests.streams.workloads import (
    CALLS,
    COLLECTIVES,
    FORMAT,
    SETTLING,
    SMALL,
    STOCHASTIC,
    cases,
    collective,
    encode,
    values,
)


def capture(call, *, on_the_same_stream=True):
    """Warm up on a side stream, as torch asks. Returns the graph and the trace of its capture."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(side), watch():
        for _ in range(SETTLING):
            call()
    with torch.cuda.graph(graph, stream=side if on_the_same_stream else None), watch() as trace:
        call()
    return graph, trace


def touching(launches, spans):
    """The launches that touch any of this memory."""
    return [
        launch
        for launch in launches
        if any(memory.find(span.start, spans) for span in launch.reads + launch.writes)
    ]


def foreign(graph, trace, tensors):
    """The launches that touch memory which neither the graph nor the user holds."""
    held = memory.pool_of(graph) + list(map(memory.storage_of, tensors))
    return [
        launch
        for launch in trace.launches
        if not all(memory.find(span.start, held) for span in launch.reads + launch.writes)
    ]


def check_shared_scratch_is_noticed():
    x = values(SMALL)
    scratch = qcomm.encode(x, FORMAT)
    graph, trace = capture(lambda: qcomm.encode(x, FORMAT, out=scratch))
    assert foreign(graph, trace, [x]) == trace.launches
    assert not foreign(graph, trace, [x, scratch])


@cases(CALLS)
def check_captures(make_call):
    call, tensors = make_call()
    for on_the_same_stream in (True, False):
        graph, trace = capture(call, on_the_same_stream=on_the_same_stream)
        assert not trace.refused, trace.refused
        assert not trace.races, trace.races
        assert not trace.dangling, trace.dangling
        escaped = [launch for launch in trace.launches if not launch.capture]
        assert not escaped, f"{escaped} ran at once, and are not in the graph"
        outside = foreign(graph, trace, tensors)
        assert not outside, f"{outside} touch memory that may be freed or in use at a replay"

        graph.replay()
        with (
            torch.cuda.stream(torch.cuda.ExternalStream(trace.launches[0].stream)),
            watch() as eager,
        ):
            call()
        intruding = touching(eager.launches, memory.pool_of(graph))
        assert not intruding, f"{intruding} touch the graph's memory in a later call"
        names = [[each.name for each in one.launches] for one in (trace, eager)]
        assert names[0] == names[1], f"the graph holds {names[0]}, but a call makes {names[1]}"


@cases(
    {
        "encode": functools.partial(encode, STOCHASTIC),
        **{name: functools.partial(collective, name, format=STOCHASTIC) for name in COLLECTIVES},
    }
)
def check_each_replay_draws_new_noise(make_call):
    """The seed must come from a captured draw, whose place in the generator each replay moves."""
    call, tensors = make_call()
    graph, trace = capture(call)
    assert not foreign(graph, trace, tensors), foreign(graph, trace, tensors)
    drawn, seeded = [], []  # memory that depends on the draw; kernels that read their seed there
    for launch in trace.launches:
        if launch.kind is Kind.TRITON_KERNEL:
            seeds = [value for each, value in launch.call.values if "seed" in each.name]
            assert all(memory.find(seed, drawn) for seed in seeds), f"{launch} has a fixed seed"
            seeded += seeds
            assert seeds or not launch.name.startswith(("encode", "recode")), f"{launch} has none"
        elif "rand" in launch.name or touching([launch], drawn):
            drawn += launch.writes
    assert seeded, "no kernel takes a seed"

    generator, offsets = torch.cuda.default_generators[0], set()
    for _ in range(3):
        graph.replay()
        offsets.add(generator.get_offset())
    assert len(offsets) == 3, offsets
