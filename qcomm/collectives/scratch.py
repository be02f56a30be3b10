"""Buffers for encoded bytes, reused between calls.

Page faults on fresh CPU memory cost several times what the kernels do. GPUs need no help, since
torch's allocator already caches their memory.
"""

import bisect
import threading

import torch
from torch import Tensor

_WORTH_KEEPING = 1 << 16  # bytes; malloc reuses smaller blocks by itself

_free: list[Tensor] = []  # smallest first
_lock = threading.Lock()


class Lease:
    """`nbytes` of uninitialised memory. One that is never released is simply collected."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self._block = _take(nbytes) if device.type == "cpu" and nbytes >= _WORTH_KEEPING else None
        if self._block is None:
            self.bytes = torch.empty(nbytes, dtype=torch.uint8, device=device)
        else:
            self.bytes = self._block[:nbytes]

    def release(self) -> None:
        """Hand the memory back, once nothing reads or writes it any more."""
        block, self._block = self._block, None
        if block is not None:
            with _lock:
                bisect.insort(_free, block, key=Tensor.numel)


def _take(nbytes: int) -> Tensor:
    with _lock:
        fitting = bisect.bisect_left(_free, nbytes, key=Tensor.numel)
        if fitting < len(_free):
            return _free.pop(fitting)
        # The new block replaces ones that are too small, so varying sizes do not pile up.
        dropped = 0
        while _free and dropped < nbytes:
            dropped += _free.pop().numel()
    with torch.inference_mode(False):  # a later user may be outside inference mode
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu")
