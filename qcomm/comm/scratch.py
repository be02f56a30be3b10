"""Working memory for a lane's collectives, reused between calls.

Page faults on fresh CPU memory cost several times what the kernels do. GPUs need no help, since
torch's allocator already caches their memory. A tape's recording has a block of its own.
"""

import math

import torch
from torch import Tensor

from qcomm.comm import tape
from qcomm.formats import round_up

_CACHE_LINE = 128  # bytes: one line of a GPU, and two of a CPU


class Scratch:
    """Lends uninitialised tensors until the end of the `with` block that they are taken in.

    The tensors are cut from one block, which grows to the most that was ever needed at once.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._on_cpu = device, device.type == "cpu"
        self._block = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._used = self._most = 0
        self._marks: list[int] = []  # the value of `_used` when each open `with` began

    def take(self, *shape: int, dtype: torch.dtype = torch.uint8) -> Tensor:
        recording = tape.current.recording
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
