"""What a case of `qcomm check` is, how it compares values, and how it is counted."""

import collections
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qcomm.cli import launch

Run = Callable[[torch.device], None]  # raises if the case fails. It is pickled, to reach the ranks


class Case(NamedTuple):
    name: str
    run: Run
    skip: str = ""  # why it cannot run here


class Mismatch(Exception):
    """A result that differs from the reference. Ranks raise it after their last collective."""


class Tally:
    """Counts the cases' results, and prints a line for each."""

    def __init__(self) -> None:
        self.counts = collections.Counter[str]()

    def add(self, status: str, name: str, note: str = "") -> None:
        self.counts[status] += 1
        note = " ".join(note.split())[:400]
        launch.say(f"{status}  {name}: {note}" if note else f"{status}  {name}")

    def run(self, cases: Sequence[Case], fault_of: Callable[[Run], str]) -> None:
        for case in cases:
            if case.skip:
                self.add("skip", case.name, case.skip)
            else:
                fault = fault_of(case.run)
                self.add("FAIL" if fault else "pass", case.name, fault)

    def __str__(self) -> str:
        return "{pass} passed, {FAIL} failed, {skip} skipped".format_map(self.counts)


def mismatch(run: Run, device: torch.device) -> str:
    """Run a case. Return the message of its `Mismatch`, or "" if it passes."""
    try:
        run(device)
    except Mismatch as error:
        return str(error)
    return ""


def fault(run: Run, device: torch.device) -> str:
    """Like `mismatch`, but any other exception also becomes a message."""
    try:
        return mismatch(run, device)
    except Exception as error:
        sys.stderr.write(traceback.format_exc())
        return f"{type(error).__name__}: {error}"


def first_of_ranks(faults: Sequence[str]) -> str:
    """Return the first failing rank's message, or "" if the case passed on every rank."""
    return next((f"rank {rank}: {fault}" for rank, fault in enumerate(faults) if fault), "")


def needs_gpu(device: torch.device) -> str:
    return "" if device.type == "cuda" else "it needs a GPU"


def random(seed: int, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def same(what: str, actual: Tensor, expected: Tensor) -> None:
    """Raise `Mismatch` unless the tensors are bitwise equal. Any NaN equals any other."""
    actual = actual.to(expected.device)
    equal = (actual == expected) & (actual.signbit() == expected.signbit())
    require(what, equal | (actual.isnan() & expected.isnan()), actual, expected)


def same_bits(what: str, actual: Tensor, expected: Tensor) -> None:
    """Raise `Mismatch` unless the tensors have the same bytes, so NaN must keep its bits too."""
    actual, expected = (x.cpu().contiguous().view(-1).view(torch.uint8) for x in (actual, expected))
    if len(actual) != len(expected):
        raise Mismatch(f"there are {len(actual)} {what}, not {len(expected)}")
    require(what, actual == expected, actual, expected)


def require(what: str, right: Tensor, actual: Tensor, expected: Tensor) -> None:
    wrong = (~right).flatten().nonzero()
    if len(wrong):
        at = int(wrong[0])
        raise Mismatch(
            f"{len(wrong)} of {right.numel()} {what} are wrong, the first at {at}: "
            f"{actual.flatten()[at].item()} for {expected.flatten()[at].item()}"
        )
