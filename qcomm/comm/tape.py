"""Record a collective's launches, copies, NCCL calls and scratch memory, and replay them.

On a GPU the kernels take less time than the Python that cuts buffers for them. So an algorithm
passes all that it does to tensors through `do` or `launch`, and takes all its memory from a
`Scratch`. It must not look at values or draw random numbers. Making views needs no recording.

A recording touches nothing but what it was given, so a replay can overlap the parts of a buffer.
"""

import functools
import math
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from qcomm._torch.tensors import is_intercepted, is_wrapped, mark_written
from qcomm.codec import backends, launches
from qcomm.comm import streams
from qcomm.formats import round_up

_Part = TypeVar("_Part")
_CACHE_LINE = 128  # bytes: one line of a GPU, and two of a CPU


class _View(NamedTuple):
    """An argument that is part of one of the caller's tensors, which differ from run to run."""

    place: int  # among the step's arguments
    tensor: int  # among the caller's
    geometry: tuple[Sequence[int], Sequence[int], int] | None  # None is the tensor itself


class Recording:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors  # held only while recording
        self._steps: list[tuple[Callable[..., object], list[Any], list[_View]]] = []
        # Views outlast a storage's memory, so torch's allocator can have that back between runs.
        self._block = torch.empty(0, dtype=torch.uint8, device=tensors[0].device)
        self._storage, self._nbytes = self._block.untyped_storage(), 0

    def block(self, nbytes: int) -> Tensor:
        """Return the scratch memory, grown to at least `nbytes`."""
        if nbytes > self._nbytes:
            self._nbytes = nbytes
            self._block.resize_(nbytes)
        return self._block

    def add(self, function: Callable[..., object], arguments: Sequence[Any], whole: bool) -> None:
        """Record a call. If not `whole`, `function` reads only the addresses of its tensors."""
        found = [self._find(place, value, whole) for place, value in enumerate(arguments)]
        views = [view for view in found if view]
        kept = [None if view else value for view, value in zip(found, arguments, strict=True)]
        self._steps.append((function, kept, views))

    def release(self) -> None:
        self.tensors = ()
        self._storage.resize_(0)

    def play(self, tensors: Sequence[Tensor]) -> None:
        self._storage.resize_(self._nbytes)
        try:
            for function, arguments, views in self._steps:
                if views:
                    arguments = arguments.copy()
                    for place, index, geometry in views:
                        arguments[place] = _view(tensors[index], geometry)
                function(*arguments)
        finally:
            self._storage.resize_(0)

    def _find(self, place: int, value: Any, whole: bool) -> _View | None:
        if not isinstance(value, Tensor):
            return None
        for index, tensor in enumerate(self.tensors):
            distance = value.data_ptr() - tensor.data_ptr()
            if 0 <= distance < tensor.nbytes:
                is_it = distance == 0 and (not whole or value.is_set_to(tensor))
                geometry = value.shape, value.stride(), distance // tensor.itemsize
                return _View(place, index, None if is_it else geometry)
        return None


def _view(tensor: Tensor, geometry: tuple[Sequence[int], Sequence[int], int] | None) -> Tensor:
    if geometry is None:
        return tensor
    shape, strides, start = geometry
    return tensor.as_strided(shape, strides, tensor.storage_offset() + start)


def _play_in_turns(parts: Sequence[Recording], *tensors: Tensor) -> None:
    streams.in_turns([functools.partial(part.play, tensors) for part in parts], tensors[0].device)


class _Thread(threading.local):
    recording: Recording | None = None


current = _Thread()


def do(function: Callable[..., object], *arguments: Any) -> None:
    """Call `function`, which writes its result into one of its arguments."""
    function(*arguments)
    if current.recording:
        current.recording.add(function, arguments, whole=True)


def launch(launcher: Callable[..., Any], *arguments: Any) -> None:
    """Call a kernel's launcher. If it returns a function that launches again, record that."""
    again = launcher(*arguments)
    if current.recording and again:
        tensors = [value for value in arguments if isinstance(value, Tensor)]
        current.recording.add(again, tensors, whole=False)
    elif current.recording:
        current.recording.add(launcher, arguments, whole=True)


class Tape:
    """Records the second of several runs in a row that are alike, and plays it for the rest."""

    def __init__(self) -> None:
        self.erase()

    def erase(self) -> None:
        self._case: object = None
        self._matches: launches.Matcher | None = None
        self._recording: Recording | None = None

    def run(self, key: Hashable, function: Callable[..., None], *tensors: Tensor) -> None:
        """Call `function(*tensors)`, which writes its result into the first tensor.

        The tensors are contiguous, and only the first two may overlap. `key` holds everything else
        that `function` depends on. Any other tensor that it uses must stay the same object.
        """
        if not self.play(key, tensors):
            self.record(key, function, tensors)

    def play(self, key: Hashable, tensors: tuple[Tensor, ...]) -> bool:
        """The first half of `run`: play the recording if it fits, and return whether it did."""
        # A dispatch mode would not see the kernels of a replay.
        if not (self._recording and self._is_alike(key, tensors)) or is_intercepted():
            return False
        self._recording.play(tensors)
        mark_written(tensors[:1])
        return True

    def record(
        self, key: Hashable, function: Callable[..., None], tensors: tuple[Tensor, ...]
    ) -> None:
        """The second half of `run`: call `function`, and record it if the last run was alike."""
        settings = backends.settings()
        if settings is None or any(is_wrapped(tensor) or tensor.is_neg() for tensor in tensors):
            self.erase()
            function(*tensors)
        elif self._is_alike(key, tensors):
            self._recording = _recorded(tensors, function, *tensors)
        else:
            self._case, self._matches = (key, settings), launches.matcher(tensors)
            self._recording = None
            function(*tensors)

    def _is_alike(self, key: Hashable, tensors: tuple[Tensor, ...]) -> bool:
        matches = self._matches
        return matches is not None and (key, backends.settings()) == self._case and matches(tensors)


def _recorded(
    tensors: Sequence[Tensor], function: Callable[..., None], *arguments: Any
) -> Recording:
    outer = current.recording
    current.recording = recording = Recording(tensors)
    try:
        function(*arguments)
    finally:
        current.recording = outer
        recording.release()
    return recording


class Scratch:
    """Lends uninitialised tensors until the end of the `with` block that they are taken in.

    Page faults on fresh CPU memory cost several times what the kernels do. So CPU tensors are cut
    from one block, which grows to the most that was ever needed at once. On a GPU torch's allocator
    caches memory already. A recording has a block of its own, so that its replays can reuse views.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._on_cpu = device, device.type == "cpu"
        self._block = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._used = self._most = 0
        self._marks: list[int] = []  # the value of `_used` when each open `with` began

    def take(self, *shape: int, dtype: torch.dtype = torch.uint8) -> Tensor:
        recording = current.recording
        if recording or self._on_cpu:
            start, nbytes = self._used, math.prod(shape) * dtype.itemsize
            self._used += round_up(nbytes, _CACHE_LINE)
            block = recording.block(self._used) if recording else self._block
            if self._used <= len(block):
                return block[start : start + nbytes].view(dtype).view(shape)
        return torch.empty(shape, dtype=dtype, device=self._device)

    def for_each(self, parts: Sequence[_Part], function: Callable[[_Part], None]) -> None:
        """Call `function` on each part of a buffer, in a `with` block of its own.

        A replay runs the parts two at a time, so none may write what another reads or writes.
        """

        def run(part: _Part) -> None:
            with self:
                function(part)

        outer = current.recording
        if not outer or len(parts) < 2:
            for part in parts:
                run(part)
            return
        used, self._used = self._used, 0  # each part's recording has a block of its own
        try:
            recordings = [_recorded(outer.tensors, run, part) for part in parts]
        finally:
            self._used = used
        outer.add(_play_in_turns, (recordings, *outer.tensors), whole=True)

    def __enter__(self) -> None:
        self._marks.append(self._used)

    def __exit__(self, *exception: object) -> None:
        self._most, self._used = max(self._most, self._used), self._marks.pop()
        if self._on_cpu and not self._marks and self._most > len(self._block):
            with torch.inference_mode(False):  # a later user may be outside inference mode
                self._block = torch.empty(self._most, dtype=torch.uint8, device="cpu")
