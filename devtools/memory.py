"""Measure memory."""

import ctypes
import re
from collections.abc import Callable
from pathlib import Path

import torch


def peak_bytes(
    call: Callable[[], object], device: torch.device | str = "cpu", warm: bool = True
) -> int:
    """The most memory that a call takes beyond what was in use before it.

    On the CPU this is Linux's peak resident set, which sees every allocator.
    """
    if warm:
        call()
    if torch.device(device).type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    before = resident_bytes()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    call()
    return max(0, _status("VmHWM") - before)


def resident_bytes() -> int:
    """The memory in use, once malloc has given back what it holds free."""
    ctypes.CDLL(None).malloc_trim(0)
    return _status("VmRSS")


def _status(field: str) -> int:
    (kib,) = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(kib) * 1024
