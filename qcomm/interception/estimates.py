"""Estimate from a profile what compression would save, and word the verdict.

`stages.py` gives the time for which the collectives are busy. The job waits for part of that time,
and computes during the rest. Compression changes the wait in proportion, and on a CPU adds work.
Pickled estimates name `Estimate`, so keep it in this module.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

from qcomm.formats import Format
from qcomm.interception import stages, suggestions
from qcomm.interception.stages import Cost, Machine, Stages
from qcomm.interception.summary import Node, Row

WORTHWHILE = 1.05  # the least speed-up that justifies quantizing

_LIMITS = {
    "intranode": "the links inside each node, not by the network.",
    "kernels": "qcomm's kernels, not by the network.",
    "host": "the host's time for each, not by the network. Larger buckets would help.",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Estimate:
    """What `Traffic.estimate` returns. Printing it shows the gain, and the code to add.

    Attributes:
        gbits: the speed of each node's link, in Gbit/s.
        intranode_gbits: the speed at which each rank sends to the others on its node, in Gbit/s.
            It is None if it was neither measured nor given.
        bytes_before, bytes_after: the most bytes that leave any node, as profiled and compressed.
        bytes_in_bf16: `bytes_after` if the compressed calls went as plain bf16, in the fewest bytes
            that any algorithm could send. It is 0 in an estimate that an earlier release pickled.
        seconds_before, seconds_after: the estimated time of the profiled steps on those links.
        speedup: `seconds_before / seconds_after`.
        pays: whether `speedup` is at least 1.05.
        limit: what the compressed calls would spend the most time on: "network", "intranode",
            "kernels" or "host". It is empty if there are none, or an earlier release pickled it.
        lines: the code that turns this compression on.
        caveat: why the estimate is only a best case, or an empty string.
    """

    gbits: float
    intranode_gbits: float | None
    bytes_before: int
    bytes_after: int
    bytes_in_bf16: int
    seconds_before: float
    seconds_after: float
    speedup: float
    pays: bool
    limit: str
    lines: tuple[str, ...]
    caveat: str

    def to_dict(self) -> dict[str, Any]:
        """Every field, as plain Python values."""
        return {**dataclasses.asdict(self), "lines": list(self.lines)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release 1a8ee1b lacked three fields."""
        vars(self).update({"bytes_in_bf16": 0, "intranode_gbits": None, "limit": "", **state})

    def __str__(self) -> str:
        if not self.bytes_before:
            return "Compression will not pay: no bytes leave a node."
        if not self.lines:
            return "More compression will not pay: no other gradients leave a node."
        fewer = (self.bytes_in_bf16 or self.bytes_before) / max(1, self.bytes_after)
        than = " than plain bf16 at its best" if self.bytes_in_bf16 else ""
        text = [f"{fewer:.2f} times fewer bytes{than} would leave a node with:"]
        text += [f"    {line}" for line in self.lines]
        if self.limit in _LIMITS:
            text.append(f"Those calls would be limited by {_LIMITS[self.limit]}")
        links = f"{_figure(self.gbits)} Gbit/s for each node"
        if self.intranode_gbits:
            links += f" and {_figure(self.intranode_gbits)} inside it"
        times = f"{self.seconds_before:.3g} s would become {self.seconds_after:.3g} s"
        verdict = f"{self.speedup:.2f} times as fast" if self.pays else "compression will not pay"
        caveat = f", at best: {self.caveat}" if self.caveat and self.pays else ""
        opening = "By estimate, at" if self.limit else "At"  # an old pickle keeps its text
        text.append(f"{opening} {links}, {times}: {verdict}{caveat}.")
        return "\n".join(text)


def estimate(
    nodes: Sequence[Node],
    fmt: Format | None,
    machine: Machine,
    trainer: str,
    ran_on: Machine | None = None,
) -> Estimate:
    """Estimate the gain on `machine`. `ran_on` is the job's own, if its links were measured.

    If `fmt` is None, hooks use their default and regions rot8.
    """
    changed = dict(each for node in nodes for each in stages.compressed(node, fmt, machine))
    before = {row: stages.as_profiled(row, machine) for node in nodes for row in node.rows}
    after = before | changed

    def most(measure: Callable[[Row], float]) -> float:
        return max(sum(map(measure, node.rows)) for node in nodes)

    def in_bf16(row: Row) -> float:
        return 2 * row.link_values if row in changed else row.bytes_between_nodes

    busy = _busy_seconds(nodes, machine)
    seconds, waited, is_slower = _plain_steps(nodes, machine, ran_on)
    caveats = []
    if is_slower:
        caveats.append("the job ran on a faster link, so overlap is not counted")
    elif not machine.on_cpu:
        caveats.append("what a GPU already hides behind its work is counted as waiting")
    if machine.intranode_gbits is None and any(row.ranks_on_node > 1 for row in changed):
        caveats.append("the links inside a node were not measured, so pass intranode_gbits")
    saved = (busy - most(lambda row: after[row].busy_seconds)) * (waited / busy if busy else 1)
    shortened = seconds - saved + most(lambda row: after[row].added_seconds)

    return Estimate(
        gbits=machine.gbits,
        intranode_gbits=machine.intranode_gbits,
        bytes_before=round(most(lambda row: before[row].nbytes)),
        bytes_after=round(most(lambda row: after[row].nbytes)),
        bytes_in_bf16=round(most(in_bf16)),
        seconds_before=seconds,
        seconds_after=shortened,
        speedup=seconds / shortened,
        pays=seconds / shortened >= WORTHWHILE,
        limit=_limit(nodes, changed),
        lines=tuple(suggestions.lines_for(list(changed), fmt, trainer)),
        caveat="; ".join(caveats),
    )


def reached_gbits(nodes: Sequence[Node]) -> float:
    """The mean speed at which bytes left the busiest node."""
    most = max(sum(row.bytes_between_nodes for row in node.rows) for node in nodes)
    return most * 8 / 1e9 / nodes[0].seconds


def reached_intranode_gbits(nodes: Sequence[Node]) -> float:
    """The mean speed at which a rank sent to its own node, in the calls that span nodes."""
    most = max(sum(row.intranode_bytes * row.spans_nodes for row in node.rows) for node in nodes)
    return most * 8 / 1e9 / nodes[0].seconds


def _plain_steps(
    nodes: Sequence[Node], machine: Machine, ran_on: Machine | None
) -> tuple[float, float, bool]:
    """Return the steps' time on `machine`, the wait in it, and whether its links lengthen them."""
    busy, seconds, idle = _busy_seconds(nodes, machine), nodes[0].seconds, nodes[0].idle_seconds
    if ran_on and (was_busy := _busy_seconds(nodes, ran_on)):
        had_waited = min(was_busy, idle)
        waited = had_waited * min(busy / was_busy, 1) + max(busy - was_busy, 0)
        return seconds + (waited - had_waited), waited, busy > was_busy
    is_slower_inside = reached_intranode_gbits(nodes) > (machine.intranode_gbits or math.inf)
    if reached_gbits(nodes) > machine.gbits or (is_slower_inside and not machine.on_cpu):
        return seconds + busy - idle * machine.on_cpu, busy, True
    return seconds, min(busy, idle), False


def _busy_seconds(nodes: Sequence[Node], machine: Machine) -> float:
    return max(
        sum(stages.as_profiled(row, machine).busy_seconds for row in node.rows) for node in nodes
    )


def _limit(nodes: Sequence[Node], changed: dict[Row, Cost]) -> str:
    """Name the stage that the compressed calls of any node keep busy for longest."""

    def seconds(stage: str) -> float:
        costs = ([changed[row] for row in node.rows if row in changed] for node in nodes)
        return max(sum(getattr(cost.stages, stage) for cost in some) for some in costs)

    return max(Stages._fields, key=seconds) if changed else ""


def _figure(gbits: float) -> str:
    """Three significant digits, and no exponent for 3,200."""
    return f"{float(f'{gbits:.3g}'):,g}"
