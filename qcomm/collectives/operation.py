"""Drive a collective's slices to the end: at once, in the background, or a step at a time."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from qcomm.collectives.link import Filler, Transfer


class Arrival(NamedTuple):
    """A slice's last transfer, and what decodes it. Decoding issues no collective."""

    transfer: Transfer
    unpack: Filler

    def land(self) -> None:
        self.unpack(self.transfer.wait())
        self.transfer.release()

    def land_after(self, done: Future[Any]) -> None:
        done.value()  # raises if the transfer failed
        self.unpack(self.transfer.arrived())
        self.transfer.release()


# One slice's part in a collective. It yields None after starting a transfer that it will wait for
# when resumed, and finally its Arrival.
Steps = Iterator[Arrival | None]


class Operation:
    """Slices that move in step, so that one's kernels overlap with another's transfer.

    Only `advance` issues collectives, and only on its caller's thread, so that their order is the
    same on all ranks. It also reads all the input before anything is written.
    """

    def __init__(
        self, slices: Iterable[Steps], result: Tensor, epilogue: Callable[[], object] | None = None
    ) -> None:
        self.result = result
        self._slices, self._epilogue = list(slices), epilogue
        self._arrivals: list[Arrival] = []

    def advance(self) -> bool:
        """Take every slice one step on. True once no collective is left to issue."""
        if not self._arrivals:
            self._arrivals = [step for step in map(next, self._slices) if step is not None]
        return len(self._arrivals) == len(self._slices)

    def issue(self) -> None:
        while not self.advance():
            pass

    def finish(self) -> None:
        """Run to the end on this thread and the current stream."""
        self.issue()
        for arrival in self._arrivals:
            arrival.land()
        if self._epilogue:
            self._epilogue()

    def future(self) -> Future[Tensor]:
        """Issue what is left, and decode in the background. On a GPU, call this `aside`."""
        self.issue()
        result, epilogue = self.result, self._epilogue
        if not result.is_cpu:
            self.finish()
            future = new_future(result.device)
            future.set_result(result)  # records an event on the current stream
            return future

        def complete(landed: Future[Any]) -> Tensor:
            for part in landed.value():
                part.value()
            if epilogue:
                epilogue()
            return result

        landings = [a.transfer.work.get_future().then(a.land_after) for a in self._arrivals]
        return torch.futures.collect_all(landings).then(complete)


def new_future(device: torch.device) -> Future[Tensor]:
    return Future(devices=None if device.type == "cpu" else [device])


@contextlib.contextmanager
def aside(*tensors: Tensor) -> Iterator[None]:
    """On a GPU, work on a side stream, so that waiting for the network never stalls compute.

    The side stream first waits for all that the current one has been given, and `tensors` are kept
    from reuse until it is done with them.
    """
    if not tensors[0].is_cuda:
        yield
        return
    stream = _side_stream(tensors[0].device)
    stream.wait_stream(torch.cuda.current_stream(tensors[0].device))
    for tensor in tensors:
        tensor.detach().record_stream(stream)
    with torch.cuda.stream(stream):
        yield


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


class Work(dist.Work):
    """The handle that `async_op=True` gives. Its future holds a list of the one output tensor."""

    def __init__(self, operation: Operation) -> None:
        super().__init__()
        self._future = operation.future().then(lambda done: [done.value()])
        self._done = done = threading.Event()
        self._future.add_done_callback(lambda _: done.set())
        self._event = None
        if operation.result.is_cuda:
            self._event = torch.cuda.current_stream(operation.result.device).record_event()

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Block until the output is ready; on a GPU, make the current stream wait instead."""
        if timeout and not self._done.wait(timeout.total_seconds()):
            raise RuntimeError(f"the collective did not finish within timeout={timeout}")
        self._future.wait()
        return True

    def get_future(self) -> Future[list[Tensor]]:
        return self._future

    def result(self) -> list[Tensor]:
        return self._future.wait()

    def is_completed(self) -> bool:
        return self._future.done() and (self._event is None or self._event.query())

    def exception(self) -> Exception | None:
        try:
            if self._future.done():
                self._future.value()
        except Exception as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None
