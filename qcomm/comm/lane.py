"""A lane runs the collectives of one process group and device, in the order of the calls.

A job is a plain function of a `Network`, which may block. A synchronous job runs on the caller's
thread and stream. An asynchronous one is kept from holding the caller up: on gloo by the lane's
thread, and on a GPU by its side stream.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent import futures
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from qcomm.comm import scope
from qcomm.comm.agreement import Disagreement
from qcomm.comm.scope import Errand
from qcomm.comm.topology import Network

_Result = TypeVar("_Result")
Job = Callable[[Network], object]


class Work(dist.Work):
    """The handle that `async_op=True` gives. Its future holds a list of the outputs.

    If it is `bare`, the future holds the one output itself, as DDP wants.
    """

    def __init__(self, outputs: list[Tensor], bare: bool = False) -> None:
        super().__init__()
        self._outputs, self._bare, first = outputs, bare, outputs[0]
        self._future: Future[Any] = Future(devices=[first.device] if first.is_cuda else None)
        self._running = threading.Lock()  # unlike the future, it takes a timeout and Ctrl-C
        self._running.acquire()
        self._error: Exception | None = None
        self._event: torch.Event | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Block until the output is ready; on NCCL, make the current stream wait instead."""
        if not self._future.done():
            if not self._running.acquire(timeout=timeout.total_seconds() if timeout else -1):
                raise RuntimeError(f"the collective did not finish within timeout={timeout}")
            self._running.release()
        self._future.wait()
        return True

    def get_future(self) -> Future[Any]:
        return self._future

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def is_completed(self) -> bool:
        return self._future.done() and (self._event is None or self._event.query())

    def exception(self) -> Exception | None:
        return self._error

    def is_success(self) -> bool:
        return self._error is None

    def finish(self, error: Exception | None, stream: torch.Stream | None) -> None:
        """Called by the lane, on the stream that wrote the output."""
        self._error = error
        if stream is not None and not self._bare:
            self._event = stream.record_event()
        self._running.release()
        if error is None:
            self._future.set_result(self._outputs[0] if self._bare else self._outputs)
        else:
            self._future.set_exception(error)


class Lane:
    def __init__(
        self, groups: Sequence[dist.ProcessGroup], device: torch.device, channel: str
    ) -> None:
        self.device, self._network = device, Network(groups, device, channel)
        self._stream = torch.Stream(device, priority=-1) if device.type == "cuda" else None
        # Python waits for an executor's jobs before it exits, and the peers may need ours.
        self._thread = futures.ThreadPoolExecutor(1, "qcomm") if self._network.on_gloo else None
        self._thread_id: int | None = None
        self._last: futures.Future[None] = futures.Future()
        self._last.set_result(None)
        self._turn = threading.Lock()
        self._failure = ""
        self._has_started = False  # anything on the side stream

    def run(self, job: Callable[[Network], _Result], errand: Errand | None = None) -> _Result:
        """Run `job` here, after all earlier ones."""
        self.join()
        return self._execute(self._scoped(job, errand))

    def start(
        self,
        job: Job,
        outputs: list[Tensor],
        *inputs: Tensor,
        bare: bool = False,
        errand: Errand | None = None,
    ) -> Work:
        """Queue `job`, which writes `outputs`. It may hold `inputs` once the caller drops them."""
        job, work, ready = self._scoped(job, errand), Work(outputs, bare), None
        if self._stream is not None:
            self._has_started = True
            ready = torch.accelerator.current_stream(outputs[0].get_device()).record_event()
            for tensor in (*outputs, *inputs):
                if not tensor.is_sparse:
                    (tensor.detach() if tensor.requires_grad else tensor).record_stream(
                        self._stream
                    )
        if self._thread is None or self._in_callback():
            self._complete(job, work, ready)
        else:
            self._last = self._thread.submit(self._serve, job, work, ready)
        return work

    def drain(self) -> None:
        """Wait until the thread has run all that it was given."""
        if self._thread and not self._in_callback():
            self._last.result()

    def join(self) -> None:
        """`drain`, and make the current stream wait for the side stream."""
        self.drain()
        stream = self._stream
        if stream is None or not self._has_started:
            return
        # A graph cannot wait for work from before its capture, which begins once that is done.
        if torch.cuda.is_current_stream_capturing():
            with stream:
                if not torch.cuda.is_current_stream_capturing():
                    return
        torch.accelerator.current_stream(stream.device_index).wait_stream(stream)

    def shut_down(self) -> None:
        """Shut the private groups down, once the jobs that are queued have run."""
        network = self._network
        self._last.add_done_callback(lambda _: network.shut_down())

    def _in_callback(self) -> bool:
        """A future's callbacks run on the lane's thread, between two jobs."""
        return threading.get_ident() == self._thread_id

    def _scoped(
        self, job: Callable[[Network], _Result], errand: Errand | None
    ) -> Callable[[Network], _Result]:
        """`job`, out of the reach of the caller's regions, and in sight of its profiles."""
        outer = scope.current()
        if outer is None:
            return job
        return scope.entered(outer.of_job(self._network.groups, errand))(job)

    def _serve(self, job: Job, work: Work, ready: torch.Event | None) -> None:
        self._thread_id = threading.get_ident()
        self._complete(job, work, ready)

    def _complete(self, job: Job, work: Work, ready: torch.Event | None) -> None:
        stream = self._stream
        if stream is None or ready is None:
            self._finish(job, work)
            return
        # `torch.cuda.stream` takes ten times as long, and `with stream` is not for several threads.
        with torch.accelerator.device_index(stream.device_index):
            callers = torch.accelerator.current_stream(stream.device_index)
            torch.accelerator.set_stream(stream)
            try:
                stream.wait_event(ready)
                self._finish(job, work)
            finally:
                torch.accelerator.set_stream(callers)

    def _finish(self, job: Job, work: Work) -> None:
        try:
            self._execute(job)
        except Exception as error:
            work.finish(error, self._stream)
        else:
            work.finish(None, self._stream)

    def _execute(self, job: Callable[[Network], _Result]) -> _Result:
        with self._turn:
            if self._failure:
                raise RuntimeError(
                    "an earlier collective on this group failed part way, so its ranks are out of "
                    f"step; make a new group. The failure was {self._failure}"
                )
            try:
                for family in self._network.families:
                    family.follow_timeout()
                return job(self._network)
            except Disagreement:  # which all ranks raise at the same point
                raise
            except BaseException as error:
                # Gloo would hand this job's messages to the next, or make each wait out a timeout.
                self._failure = repr(error) if self._thread else ""
                raise


_lanes: dict[tuple[object, ...], Lane] = {}


def lane_of(groups: Sequence[dist.ProcessGroup], device: torch.device, channel: str = "") -> Lane:
    """The lane of one group, or of a mesh's. It goes when any of the groups does.

    One with a `channel` has connections of its own, to the ranks that name the same channel.
    """
    key = (device, channel, *map(id, groups))
    lane = _lanes.get(key)
    if lane is None:
        lane = _lanes[key] = Lane(groups, device, channel)
        for group in groups:
            weakref.finalize(group, _close, key, weakref.ref(group))
    return lane


def _close(key: tuple[object, ...], group: weakref.ref[dist.ProcessGroup]) -> None:
    """This also runs at exit, so that gloo's threads end before Python does."""
    lane = _lanes.pop(key, None)
    # Shutting NCCL down waits for the peers, which a rank that exits on an error must not.
    if lane and (group() is None or not dist.is_initialized()):
        lane.shut_down()
