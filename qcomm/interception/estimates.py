"""Estimate from a profile what compression would save, and say how to turn it on.

A node's link is busy for its bytes over its speed. Some of that time the job waits, and the rest
is hidden behind its own work. Compression shortens the wait in proportion to the bytes, and adds
the time of the kernels, which is measured here.
"""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from qcomm.collectives.encoder import Encoder, decode
from qcomm.formats import Format, get_format
from qcomm.interception import wrappers
from qcomm.interception.ledger import COMPRESSED, COULD
from qcomm.interception.summary import Node, Row
from qcomm.metrics.advice import DEFAULT_SCHEDULE

_WORTHWHILE = 1.05  # the least speed-up that pays for any rounding
EFFICIENCY = 0.95  # of a link, after packet headers
# Gloo copies these through fresh buffers, and takes so many times as long as the link does.
_SLOW_ON_GLOO = {"all_gather": 1.4, "reduce_scatter": 1.4}
_CALL_SECONDS = {"cpu": 5e-4}  # of Python and agreement in a call; see docs/performance.md
_OTHER_CALL_SECONDS = 1e-4  # the host's, where kernels are only queued
# Balancing a hook's gradients, and marking a flat buffer's, cost so many of the codec's trips.
_BALANCING, _MARKING = 1, 3
_SAMPLE = 1 << 22  # values on which to time the kernels

_HOOKS = get_format(DEFAULT_SCHEDULE[max(DEFAULT_SCHEDULE)])  # once their warm-up is over
_REGIONS, _BF16 = get_format("rot8"), get_format("bf16")
_TRAINER_LINES = {
    "transformers": "qcomm.integrations.transformers.compress_trainer(trainer{})",
    "accelerate": "qcomm.integrations.accelerate.compress_prepared(accelerator, model{})",
    "lightning": "Trainer(callbacks=[qcomm.integrations.lightning.CompressionCallback({})])",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Estimate:
    """What `Traffic.estimate` returns. Its text is the verdict, with the lines to add.

    Attributes:
        gbits: the speed of each node's link.
        bytes_before, bytes_after: the most that leave any node, as profiled and as compressed.
        bytes_in_bf16: the same if what would be compressed went as plain bf16, in the fewest bytes
            that any algorithm could send. The verdict compares with this.
        seconds_before, seconds_after: the profiled steps' time on that link.
        speedup: their ratio.
        pays: whether it is at least 1.05.
        lines: the code that compresses what this counts.
        caveat: what makes it only a best case, if anything does.
    """

    gbits: float
    bytes_before: int
    bytes_after: int
    bytes_in_bf16: int
    seconds_before: float
    seconds_after: float
    speedup: float
    pays: bool
    lines: tuple[str, ...]
    caveat: str

    def to_dict(self) -> dict[str, Any]:
        """Every field, as plain Python values."""
        return {**dataclasses.asdict(self), "lines": list(self.lines)}

    def __str__(self) -> str:
        if not self.bytes_before:
            return "Compression will not pay: no bytes leave a node."
        if not self.lines:
            return "More compression will not pay: no other gradients leave a node."
        fewer = self.bytes_in_bf16 / max(1, self.bytes_after)
        text = [
            f"{fewer:.2f} times fewer bytes than plain bf16 at its best would leave a node with:"
        ]
        text += [f"    {line}" for line in self.lines]
        times = f"{self.seconds_before:.3g} s would become {self.seconds_after:.3g} s"
        verdict = f"{self.speedup:.2f} times as fast" if self.pays else "compression will not pay"
        caveat = f", at best: {self.caveat}" if self.caveat and self.pays else ""
        text.append(f"At {self.gbits:.3g} Gbit/s for each node, {times}: {verdict}{caveat}.")
        return "\n".join(text)


def estimate(
    nodes: Sequence[Node], fmt: Format | None, gbits: float, device: torch.device, trainer: str
) -> Estimate:
    """Without `fmt`, hooks take their default, and regions `rot8`."""
    on_cpu, rate = device.type == "cpu", gbits * 1e9 / 8 * EFFICIENCY

    def as_it_was(row: Row) -> float:
        is_gloos = on_cpu and row.status != COMPRESSED
        return row.link_bytes / rate * (_SLOW_ON_GLOO.get(row.collective, 1) if is_gloos else 1)

    def compressed(row: Row) -> float:
        return _link_bytes(row, fmt) / rate if _format(row, fmt) else as_it_was(row)

    def most(measure: Callable[[Row], float]) -> float:
        return max(sum(map(measure, node.rows)) for node in nodes)

    before, seconds, idle = most(as_it_was), nodes[0].seconds, nodes[0].idle_seconds
    waited, caveat = min(before, idle), ""
    if reached_gbits(nodes) > gbits:
        waited, caveat = before, "the job ran on a faster link, so overlap is not counted"
        seconds += waited - idle * on_cpu
    elif not on_cpu:
        caveat = "what a GPU already hides behind its work is counted as waiting"
    saved = waited * (1 - most(compressed) / before) if before else 0
    shortened = seconds - saved + most(lambda row: _kernel_seconds(row, fmt, device))

    def leaving(row: Row, instead: Format | None = None) -> float:
        return _link_bytes(row, fmt, instead) if _format(row, fmt) else row.bytes_between_nodes

    rows = [row for node in nodes for row in node.rows if _format(row, fmt)]
    return Estimate(
        gbits=gbits,
        bytes_before=round(most(lambda row: row.bytes_between_nodes)),
        bytes_after=round(most(leaving)),
        bytes_in_bf16=round(most(lambda row: leaving(row, _BF16))),
        seconds_before=seconds,
        seconds_after=shortened,
        speedup=seconds / shortened,
        pays=seconds / shortened >= _WORTHWHILE,
        lines=tuple(_lines(rows, fmt, trainer)),
        caveat=caveat,
    )


def reached_gbits(nodes: Sequence[Node]) -> float:
    """The mean speed at which bytes left the busiest node."""
    most = max(sum(row.bytes_between_nodes for row in node.rows) for node in nodes)
    return most * 8 / 1e9 / nodes[0].seconds


def _format(row: Row, fmt: Format | None) -> Format | None:
    """The one that the row would take, if that makes less of it cross between nodes."""
    if row.status != COULD or not row.link_bytes + row.link_values:
        return None
    if fmt is None:
        return _HOOKS if row.detail else _REGIONS
    return fmt if fmt.bits_per_value < 8 * getattr(torch, row.dtype).itemsize else None


def _link_bytes(row: Row, fmt: Format | None, instead: Format | None = None) -> float:
    """A row that would be compressed is counted in the format `instead`, if one is given."""
    chosen = _format(row, fmt)
    return row.link_values * (instead or chosen).bits_per_value / 8 if chosen else row.link_bytes


def _kernel_seconds(row: Row, fmt: Format | None, device: torch.device) -> float:
    """An all-reduce encodes and decodes every value, and its own share of them once more."""
    chosen = _format(row, fmt)
    if chosen is None:
        return 0
    trips = 1.5 if row.collective == "all_reduce" else 1
    trips += _BALANCING if row.detail else _MARKING
    per_call = _CALL_SECONDS.get(device.type, _OTHER_CALL_SECONDS)
    return trips * row.values * _round_trip(chosen, device) + row.calls * per_call


@functools.cache
def _round_trip(fmt: Format, device: torch.device) -> float:
    """Seconds to encode and decode a value. It draws nothing from torch's generator."""
    values = torch.arange(_SAMPLE, dtype=torch.float32, device=device).sin_()
    payload, best = values.new_empty(fmt.nbytes(_SAMPLE), dtype=torch.uint8), math.inf
    for _ in range(4):  # the first loads the kernels
        start = time.perf_counter()
        Encoder().encode(values, payload, fmt)
        decode(payload, values, fmt)
        values[0].item()  # which waits for a GPU
        best = min(best, time.perf_counter() - start)
    return best / _SAMPLE


def _lines(rows: Sequence[Row], fmt: Format | None, trainer: str) -> list[str]:
    """They round gradients alone."""
    senders, option = {row.detail for row in rows}, f', "{fmt.spec}"' if fmt else ""
    hooks = {wrappers.DDP: "compress_ddp", wrappers.FSDP2: "compress_fsdp"}
    lines = [
        _TRAINER_LINES.get(trainer, f"qcomm.{hook}(model{{}})").format(option).replace("(, ", "(")
        for wrapper, hook in hooks.items()
        if wrapper in senders
    ]
    if senders - hooks.keys():
        lines.append(f'with qcomm.compress("{(fmt or _REGIONS).spec}"):')
    return list(dict.fromkeys(lines))
