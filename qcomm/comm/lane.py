"""A lane runs the collectives of one process group and device, in the order of the calls.

A *job* is a plain function that takes the lane, communicates over its links, and may block. A
synchronous job runs on the caller's thread and stream. An asynchronous job runs on the lane's
thread on gloo, and on one of its side streams on a GPU.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from concurrent import futures
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from qcomm.comm import agreement, scope, topology
from qcomm.comm.link import Link
from qcomm.comm.meter import stopwatch
from qcomm.comm.private_groups import PrivateGroups
from qcomm.comm.route import Route
from qcomm.comm.scope import JobLabel
from qcomm.comm.streams import SideStreams
from qcomm.comm.tape import Scratch

_Result = TypeVar("_Result")
Job = Callable[["Lane"], object]

_MOST_CACHED = 512  # tapes and reducers of direct calls, on each lane


class Work(dist.Work):
    """The handle that `async_op=True` gives. Its future holds a list of the outputs.

    The future of a `bare` handle holds the one output itself, as DDP wants.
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
        """Complete the future. The lane calls this on the stream that wrote the output."""
        self._error = error
        if stream is not None and not self._bare:
            self._event = stream.record_event()
        self._running.release()
        if error is None:
            self._future.set_result(self._outputs[0] if self._bare else self._outputs)
        else:
            self._future.set_exception(error)


class Lane:
    """Its links connect on first use, which blocks, so only a job may use them."""

    def __init__(
        self, groups: Sequence[dist.ProcessGroup], device: torch.device, channel: str
    ) -> None:
        self.device, self.scratch, self._channel = device, Scratch(device), channel
        self.is_mesh = len(groups) > 1
        self.is_on_one_node = False  # known once `route` has been found
        # `cached(new, *key)` keeps one `new()` for each key, such as the tape of a direct call.
        self.cached = functools.lru_cache(_MOST_CACHED)(lambda new, *key: new())
        self.agreed: set[Hashable] = set()  # the settings that ranks have agreed on, less lengths
        self._users = [Link(group, device) for group in groups]
        self._private = [PrivateGroups(group, device, channel) for group in groups]
        # Not cached_property: in Python 3.11, all lanes would wait for their peers under one lock.
        self._links: list[Link] | None = None
        self._route: Route | None = None

        on_gloo = any(private.backend == "gloo" for private in self._private)
        self._streams = SideStreams(device) if device.type == "cuda" else None
        # Python waits for an executor's jobs before it exits, and the peers may need ours.
        self._thread = futures.ThreadPoolExecutor(1, "qcomm") if on_gloo else None
        self._thread_id: int | None = None
        self._last: futures.Future[None] = futures.Future()
        self._last.set_result(None)
        self._turn = threading.Lock()
        self._failure = ""

    @property
    def groups(self) -> list[dist.ProcessGroup]:
        """The user's process groups, outermost first."""
        return [link.group for link in self._users]

    @property
    def links(self) -> list[Link]:
        """A link for each of `groups` that has several ranks.

        Gloo matches collectives by the order of the calls, so there the lane's thread cannot share
        the user's group.
        """
        if self._links is None:
            self._links = [
                topology.open_link(private, "all", range(link.size))
                if self._channel or private.backend == "gloo"
                else link
                for private, link in zip(self._private, self._users, strict=True)
                if link.size > 1
            ]
        return self._links

    @property
    def route(self) -> Route:
        """Finding the route can be a collective, so check that ranks agree first."""
        if self._route is None:
            if self.links and not self.is_mesh:
                found = topology.find_route(self.scratch, self.links[0], self._private[0])
                self._route, self.is_on_one_node = found
            else:
                shape = self._users[0].size, self._users[-1].size
                self._route = topology.mesh_route(
                    self.scratch, self.links, self._private[-1], *shape
                )
        return self._route

    def agree(self, settings: agreement.Settings, splits: agreement.Splits | None = None) -> int:
        """Check that ranks agree on a direct call. A GPU's host waits only for new settings.

        Returns the most values that any rank sends in an all-to-all, where that is known.
        """
        kind = tuple(value for key, value in settings.items() if key != "length")
        most_sent = agreement.check(self.links, settings, kind not in self.agreed, splits)
        self.agreed.add(kind)
        return most_sent

    def call(
        self, job: Job, outputs: list[Tensor], *inputs: Tensor, label: JobLabel, async_op: bool
    ) -> Work | None:
        """`start` or `run` a job, and return what a collective of torch's would."""
        if async_op:
            return self.start(job, outputs, *inputs, label=label)
        self.run(job, label)
        return None

    def run(self, job: Callable[["Lane"], _Result], label: JobLabel | None = None) -> _Result:
        """Run `job` on the caller's thread and stream, after all earlier jobs."""
        self.join()
        return self._execute(self._scoped(job, label))

    def start(
        self,
        job: Job,
        outputs: list[Tensor],
        *inputs: Tensor,
        bare: bool = False,
        overlaps: bool = False,
        label: JobLabel | None = None,
    ) -> Work:
        """Queue `job`. The memory of `outputs` and `inputs` is not reused until it has run.

        On NCCL, jobs that are marked `overlaps` may run side by side. Such a job must call
        `run_alone` before it touches memory that another of them does.
        """
        job, work, stream, ready = self._scoped(job, label), Work(outputs, bare), None, None
        if self._streams:
            stream = self._streams.take(overlaps and self._thread is None)
            ready = torch.accelerator.current_stream(outputs[0].get_device()).record_event()
            for tensor in (*outputs, *inputs):
                if not tensor.is_sparse:
                    (tensor.detach() if tensor.requires_grad else tensor).record_stream(stream)
        if self._thread is None or self._in_callback():
            self._complete(job, work, stream, ready)
        else:
            self._last = self._thread.submit(self._serve, job, work, stream, ready)
        return work

    def run_alone(self) -> None:
        """From inside a job: overlap no further with the jobs before it and after it."""
        if self._streams:
            self._streams.run_alone()

    def join(self) -> None:
        """Wait for the thread's jobs, and make the current stream wait for the side streams."""
        if self._thread and not self._in_callback():
            self._last.result()
        if self._streams:
            self._streams.join()

    def _in_callback(self) -> bool:
        """A future's callbacks run on the lane's thread, between two jobs."""
        return threading.get_ident() == self._thread_id

    def _scoped(
        self, job: Callable[["Lane"], _Result], label: JobLabel | None
    ) -> Callable[["Lane"], _Result]:
        """Wrap `job` so that the caller's regions leave it alone, and its profiles count it."""
        if label and stopwatch.is_on:
            job = functools.partial(stopwatch.run, job, self.device)
        outer = scope.current()
        if outer is None:
            return job
        return scope.entered(outer.of_job(self.groups, label))(job)

    def _serve(self, *arguments: Any) -> None:
        self._thread_id = threading.get_ident()
        self._complete(*arguments)

    def _complete(
        self, job: Job, work: Work, stream: torch.Stream | None, ready: torch.Event | None
    ) -> None:
        if stream is None or ready is None:
            self._finish(job, work, None)
            return
        # `torch.cuda.stream` takes ten times as long, and `with stream` is not for several threads.
        with torch.accelerator.device_index(stream.device_index):
            callers = torch.accelerator.current_stream(stream.device_index)
            torch.accelerator.set_stream(stream)
            try:
                stream.wait_event(ready)
                self._finish(job, work, stream)
            finally:
                torch.accelerator.set_stream(callers)

    def _finish(self, job: Job, work: Work, stream: torch.Stream | None) -> None:
        try:
            self._execute(job)
        except Exception as error:
            work.finish(error, stream)
        else:
            work.finish(None, stream)

    def _execute(self, job: Callable[["Lane"], _Result]) -> _Result:
        with self._turn:
            if self._failure:
                raise RuntimeError(
                    "an earlier collective on this group failed part way, so its ranks are out of "
                    f"step; make a new group. The failure was {self._failure}"
                )
            try:
                for private in self._private:
                    private.follow_timeout()
                return job(self)
            except agreement.Disagreement:  # all ranks raise it at once, so they stay in step
                raise
            except BaseException as error:
                # Gloo would hand this job's messages to the next, or make each wait out a timeout.
                self._failure = repr(error) if self._thread else ""
                raise


_lanes: dict[tuple[object, ...], Lane] = {}


def lane_of(groups: Sequence[dist.ProcessGroup], device: torch.device, channel: str = "") -> Lane:
    """Return the lane of one group, or of a mesh's groups. It lasts as long as all of them.

    A lane with a `channel` has connections of its own, to the ranks that name the same channel.
    """
    key = (device, channel, *map(id, groups))
    lane = _lanes.get(key)
    if lane is None:
        lane = _lanes[key] = Lane(groups, device, channel)
        for group in groups:
            # This also runs at exit, so that gloo's threads end before Python does.
            weakref.finalize(group, _lanes.pop, key, None)
    return lane
