"""Record a collective's launches, copies, NCCL calls and scratch memory, and replay them.

On a GPU the kernels take less time than the Python that cuts buffers for them. So an algorithm
passes all that it does to tensors through `do` or `launch`, and takes all its memory from a
`Scratch`. It must not look at values or draw random numbers. Making views needs no recording.
"""

import math
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qcomm import _torch
from qcomm.codec import backends, launches
from qcomm.formats import round_up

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
        _torch.tensors.mark_written(tensors[:1])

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
        settings = backends.settings()
        case = key, settings
        alike = self._matches is not None and case == self._case and self._matches(tensors)
        # A dispatch mode would not see the kernels of a replay.
        if alike and self._recording and not _torch.tensors.is_intercepted():
            self._recording.play(tensors)
        elif settings is None or any(_torch.tensors.is_wrapped(t) or t.is_neg() for t in tensors):
            self.erase()
            function(*tensors)
        elif alike:
            current.recording = recording = Recording(tensors)
            try:
                function(*tensors)
            finally:
                current.recording = None
                recording.release()
            self._recording = recording
        else:
            self._case, self._matches, self._recording = case, launches.matcher(tensors), None
            function(*tensors)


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

    def __enter__(self) -> None:
        self._marks.append(self._used)

    def __exit__(self, *exception: object) -> None:
        self._most, self._used = max(self._most, self._used), self._marks.pop()
        if self._on_cpu and not self._marks and self._most > len(self._block):
            with torch.inference_mode(False):  # a later user may be outside inference mode
                self._block = torch.empty(self._most, dtype=torch.uint8, device="cpu")
