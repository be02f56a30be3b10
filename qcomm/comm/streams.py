"""The CUDA streams on which the stages of collectives overlap.

A bucket or a window passes through the node's links, the kernels and the network, in series on one
stream. Consecutive ones take turns on two streams, so that one is on the network while its
neighbour is in another stage. NCCL keeps each communicator's calls in the order in which the host
made them, on whichever streams they are.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import accelerator


class SideStreams:
    """The two streams of a lane's asynchronous jobs. A job runs alone, or beside its neighbours."""

    def __init__(self, device: torch.device) -> None:
        self._latest, self._other = (_new_stream(device) for _ in range(2))
        self._is_alone = True  # whether the latest job comes after all the other stream's work
        self._is_used = False

    def take(self, overlaps: bool) -> torch.Stream:
        """Return the next job's stream. A job that `overlaps` still follows one that ran alone."""
        self._is_used = True
        if not overlaps or torch.cuda.is_current_stream_capturing():
            self.run_alone()
            return self._latest
        self._latest, self._other = self._other, self._latest
        if self._is_alone:
            self._latest.wait_stream(self._other)
            self._is_alone = False
        return self._latest

    def run_alone(self) -> None:
        """Put the rest of the latest job after all earlier jobs, and before all later ones."""
        # A CUDA graph cannot wait for work from before its capture. Capturing synchronises the
        # device first, so that work is done.
        if not self._is_alone and not torch.cuda.is_current_stream_capturing():
            self._latest.wait_stream(self._other)
        self._is_alone = True

    def join(self) -> None:
        """Make the current stream wait for all the jobs."""
        if not self._is_used:
            return
        self.run_alone()
        if torch.cuda.is_current_stream_capturing():
            with self._latest:
                if not torch.cuda.is_current_stream_capturing():
                    return
        accelerator.current_stream(self._latest.device_index).wait_stream(self._latest)


def in_turns(parts: Sequence[Callable[[], None]], device: torch.device) -> None:
    """Call the independent `parts`, every second one on a helper of the current stream."""
    if device.type != "cuda":
        for part in parts:
            part()
        return
    with accelerator.device_index(device.index):
        main = accelerator.current_stream(device.index)
        helper = _helper_of(main)
        helper.wait_stream(main)
        try:
            for index, part in enumerate(parts):
                accelerator.set_stream(helper if index % 2 else main)
                part()
        finally:
            accelerator.set_stream(main)
            main.wait_stream(helper)


@functools.cache
def _helper_of(stream: torch.Stream) -> torch.Stream:
    return _new_stream(stream.device)


def _new_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device, priority=-1)  # so that a collective does not queue behind backward
