"""Compare two runs by what they gave the driver and NCCL."""

from typing import NamedTuple

from tests.streams import memory, triton_kernels
from tests.streams.log import Kind
from tests.streams.trace import watch

HEADER_BYTES = 1024  # the most that ranks exchange to check that they agree


class Argument(NamedTuple):
    name: str
    value: object
    role: str | None = None  # what stands for an address, if it is a temporary's


class Run(NamedTuple):
    names: list[str]
    arguments: list[list[Argument]]
    ordinary: int  # how many launches searched for their compiled code


def run(call, *args):
    """Its Triton kernels and NCCL calls, less the checks that only early calls make."""
    before = triton_kernels.counts["ordinary"]
    with watch() as trace:
        call(*args)
    assert not trace.dangling, trace.dangling
    names, arguments, writers = [], [], {}
    for launch in trace.launches:
        if launch.kind is Kind.COPY:
            _follow(launch, writers)
        elif launch.kind is Kind.TORCH_KERNEL:
            writers = {at: by for at, by in writers.items() if not memory.find(at, launch.writes)}
        elif launch.call or max(span.nbytes for span in launch.payloads) > HEADER_BYTES:
            arguments.append(list(_arguments(launch, writers)))
            writers |= {span.start: len(names) for span in launch.writes}
            names.append(launch.name)
    return Run(names, arguments, triton_kernels.counts["ordinary"] - before)


def assert_same(ours, expected, lasting, ignored=()):
    """Arguments must be equal, but an address outside the `lasting` memory only in its role."""
    assert ours.names == expected.names, f"{ours.names} are not {expected.names}"
    for index, name in enumerate(ours.names):
        for one, other in zip(ours.arguments[index], expected.arguments[index], strict=True):
            is_temporary = one.role and not memory.find(one.value, lasting)
            got, wanted = (one.role, other.role) if is_temporary else (one.value, other.value)
            assert got == wanted or one.name in ignored, (
                f"launch {index}, {name}, has {one.name} {got}, not {wanted}"
            )


def _arguments(launch, writers):
    def address(name, value, is_written):
        source = "" if is_written else f", written by launch {writers.get(value)}"
        return Argument(name, value, f"{value % 16} modulo 16{source}")

    yield Argument("stream", launch.stream)
    if launch.kind is Kind.NCCL:
        yield Argument("communicator", launch.communicator)
        yield Argument("bytes", [span.nbytes for span in launch.payloads])
        yield from (address("source", span.start, False) for span in launch.reads)
        yield from (address("target", span.start, True) for span in launch.writes)
        return
    yield Argument("function", launch.call.function)
    yield Argument("dimensions", launch.call.dimensions)
    for each, value in launch.call.values:
        is_address = each.is_pointer and value
        yield (
            address(each.name, value, each.is_written) if is_address else Argument(each.name, value)
        )


def _follow(copy, writers):
    """What a launch wrote moves with a copy, as when scratch memory grows."""
    for source, target in zip(copy.reads, copy.writes, strict=False):
        shift = target.start - source.start
        writers |= {start + shift: by for start, by in writers.items() if source.holds(start)}
