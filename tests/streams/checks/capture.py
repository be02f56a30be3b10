"""`torch.cuda.graph` captures the kernels and the synchronous collectives, safely for replay."""

import functools

import torch

import qcomm
from tests.streams import memory
from tests.streams.log import Kind
from tests.streams.trace import watch
from tests.streams.workloads import (
    COLLECTIVES,
    FORMAT,
    NORMS,
    RANKS,
    SMALL,
    STOCHASTIC,
    cases,
    forward_and_backward,
    values,
)

# Each of these gives a call, and the user's tensors that it may touch.


def encode(format=FORMAT):
    x = values(SMALL)
    return lambda: qcomm.encode(x, format), [x]


def decode():
    payload = qcomm.encode(values(SMALL), FORMAT)
    return lambda: qcomm.decode(payload, FORMAT, SMALL), [payload]


def norm(name):
    make_norm, shape = NORMS[name]
    module, x, gradient = make_norm().cuda(), values(8, *shape), values(8, *shape)
    tensors = [x, gradient, *module.parameters(), *module.buffers()]
    return lambda: forward_and_backward(module, x, gradient), tensors


def collective(name, numel=SMALL, format=FORMAT, nodes=1):
    function, parts = COLLECTIVES[name]
    tensors = [values(numel // RANKS * count) for count in parts]
    mesh = (
        torch.distributed.init_device_mesh("cuda", (nodes, RANKS // nodes)) if nodes > 1 else None
    )
    return lambda: function(*tensors, group=mesh, format=format), tensors


def ragged_all_to_all():
    sent, received = [3, 0, 7, 1, 9, 4, 4, 2], [3, 5, 0, 8, 2, 2, 6, 1]
    tensors = [values(sum(received), 5), values(sum(sent), 5)]
    return lambda: qcomm.all_to_all_single(*tensors, received, sent, format=FORMAT), tensors


CALLS = {
    "encode": encode,
    "decode": decode,
    **{f"{name}-norm": functools.partial(norm, name) for name in NORMS},
    **{name: functools.partial(collective, name) for name in COLLECTIVES},
    "small-all_reduce": functools.partial(collective, "all_reduce", 1024),
    "all_reduce-on-two-nodes": functools.partial(collective, "all_reduce", nodes=2),
    "ragged-all_to_all": ragged_all_to_all,
}


def capture(call, *, on_the_same_stream=True):
    """Warm up on a side stream, as torch asks. Returns the graph and the trace of its capture."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(side), watch():
        for _ in range(3):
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
