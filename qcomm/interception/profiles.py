"""`profile`: count a job's traffic without changing it, and report on it."""

import functools
import math
import threading
import time
from typing import Any

import torch
import torch.distributed as dist

from qcomm._torch.c10d import never_traced
from qcomm.collectives import arguments
from qcomm.comm import scope
from qcomm.comm.scope import Scope
from qcomm.formats import Format
from qcomm.interception import dispatch, engines, estimates, patches, probes, rules, suggestions
from qcomm.interception.estimates import Estimate
from qcomm.interception.ledger import COMPRESSED, COULD, Ledger
from qcomm.interception.regions import refuse_in_compiled_code
from qcomm.interception.stages import Machine
from qcomm.interception.summary import Exchange, Node, Row
from qcomm.metrics import text

_NO_LINK = 1.0  # Gbit/s; any speed gives the same estimate where no byte leaves a node
_COLUMNS = ("collective", "group", "dtype", "calls", "bytes", "bytes_between_nodes")


class Traffic:
    """What `profile` returns. Once the block has ended, it holds the same results on all ranks.

    Printing it shows the table and the estimate.
    """

    def __init__(self, fmt: Format | None, gbits: float | None, show: bool, trainer: str) -> None:
        self._fmt, self._gbits, self._show = fmt, gbits, show
        self._trainer = trainer  # chooses the line to suggest; if empty, the first call's is taken
        self._ledger: Ledger | None = None
        self._nodes: list[Node] | None = None
        self._measured_gbits: float | None = None
        self._intranode_gbits: float | None = None  # measured, as is the next
        self._host_seconds: float | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release 1a8ee1b measured nothing, and had no trainer before the block."""
        unmeasured = dict.fromkeys(("_measured_gbits", "_intranode_gbits", "_host_seconds"))
        vars(self).update({**unmeasured, "_trainer": "", **state})

    @never_traced
    def __enter__(self) -> "Traffic":
        refuse_in_compiled_code()
        if self._ledger is not None:
            raise RuntimeError("this profile is running already; call qcomm.profile() again")
        self._patches = [*dispatch.install(), *engines.needed_patches()]
        patches.apply(self._patches)
        self._exchange: Exchange | None = None
        self._nodes, self._thread = None, threading.get_ident()
        self._ledger = Ledger(self._on_call)
        self._open_exchange()
        outer = scope.current() or Scope()
        scope.replace(outer._replace(watchers=(*outer.watchers, self._ledger)))
        self._start = _clocks()
        return self

    @never_traced
    def __exit__(self, failure: object, *_: object) -> None:
        ledger, self._ledger, inner = self._ledger, None, scope.current() or Scope()
        scope.replace(inner._replace(watchers=tuple(w for w in inner.watchers if w is not ledger)))
        patches.release(vars(self).pop("_patches"))  # not for pickles
        if failure is None and ledger is not None:  # after an error, other ranks may never arrive
            self._nodes, self._device = self._add_up(ledger), ledger.device
            if self._gbits is None and estimates.reached_gbits(self._nodes):
                measured = probes.measure(self._device)
                self._measured_gbits, self._intranode_gbits, self._host_seconds = measured
            if self._show and (not dist.is_initialized() or dist.get_rank() == 0):
                print(self, flush=True)
        self._exchange = None

    def estimate(
        self,
        format: str | Format | None = None,
        gbits: float | None = None,
        *,
        intranode_gbits: float | None = None,
    ) -> Estimate:
        """Estimate the gain from compressing the gradients. This times kernels, and sends nothing.

        Args:
            format: None takes the default of a hook, and "rot8" for a region.
            gbits: the speed in Gbit/s of each node's link. None takes the profile's own.
            intranode_gbits: the speed in Gbit/s at which each rank sends to the others on its node,
                which is 8 times NCCL's bus bandwidth there in GB/s. None takes the measured speed.
                A profile that was given `gbits` has none, and those links then take no time.

        Returns:
            The bytes and seconds before and after, and the lines to add.

        Raises:
            TypeError: a speed is not a number.
            ValueError: a speed is not positive, or the format hides NaN or Inf.
            RuntimeError: the block has not ended, or it raised.
        """
        fmt, gbits = _checked_format(format), _checked_speed("gbits", gbits)
        intranode_gbits, nodes = _checked_speed("intranode_gbits", intranode_gbits), self._results()
        own = self._machine()
        asked = own._replace(
            gbits=gbits or own.gbits, intranode_gbits=intranode_gbits or own.intranode_gbits
        )
        ran_on = own if self._measured_gbits else None
        return estimates.estimate(nodes, fmt, asked, self._trainer, ran_on)

    def to_dict(self) -> dict[str, Any]:
        """The table as plain Python values.

        Returns:
            A dict. `nodes` lists the `ranks`, `bytes`, `bytes_between_nodes` and `rows` of each
            node. The top level repeats those keys for the node that sends the most to others, and
            adds `seconds`, `reached_gbits` and `estimates`, a list of one. A row's `status` is
            "compressed", "could" or "exact". Its `note` says what compresses it, or why not.

        Raises:
            RuntimeError: the block has not ended, or it raised.
        """
        nodes = [_node_as_dict(node) for node in self._results()]
        return {
            "seconds": self._results()[0].seconds,
            **nodes[0],
            "reached_gbits": estimates.reached_gbits(self._results()),
            "nodes": nodes,
            "estimates": [self.estimate(self._fmt).to_dict()],
        }

    def __str__(self) -> str:
        if self._nodes is None:
            return "qcomm.profile(), which has no results until its block ends"
        node, count = self._nodes[0], len(self._nodes)
        if not node.rows:
            return (
                "qcomm.profile() saw no collective. On one process, compression will not pay; if "
                "the job spawns its ranks, enter the profile in those."
            )
        totals = _node_as_dict(node)
        cells = [["collective", "group", "dtype", "calls", "bytes", "between nodes", "qcomm"]]
        for row in node.rows:
            figures = (f"{getattr(row, key):,}" for key in _COLUMNS[3:])
            cells.append([*map(text.plain, row[:3]), *figures, f"{row.status}: {_note(row)}"])
        cells.append(["total", "", "", "", *(f"{totals[key]:,}" for key in _COLUMNS[4:]), ""])
        which = f"the busiest of {count} nodes" if count > 1 else "the only node"
        ranks = text.counted(len(node.ranks), "rank")
        title = f"Sent in {node.seconds:.3g} s by the {ranks} of {which}"
        lines = [title, "", *text.table(cells, figures=(3, 4, 5)), ""]
        if totals["bytes_between_nodes"]:
            how = "was measured at" if self._measured_gbits else "is taken to be"
            how = "was given as" if self._gbits else how
            reached = f"The job reached {estimates.reached_gbits(self._nodes):.3g} Gbit/s"
            lines.append(f"{reached} on average. The link {how} {self._link_gbits():.3g}.")
        rows = [row for row in node.rows if row.detail in (rules.UNKNOWN, rules.COMPILED)]
        if unknown := sum(row.bytes_between_nodes for row in rows):
            lines.append(
                f"{unknown:,} bytes between nodes are not known to be gradients, so the estimate "
                "leaves them exact. If some are activations, a region's layers= can name them."
            )
        return "\n".join([*lines, str(self.estimate(self._fmt))])

    def _results(self) -> list[Node]:
        if self._nodes is None:
            raise RuntimeError("the profile has no results yet; read it after its `with` block")
        return self._nodes

    def _machine(self) -> Machine:
        """The job's own machine. No measured link counts as slower than the job found it."""
        reached = estimates.reached_intranode_gbits(self._results())
        return Machine(
            on_cpu=self._device.type == "cpu",
            gbits=self._link_gbits(),
            intranode_gbits=self._intranode_gbits and max(self._intranode_gbits, reached),
            host_seconds=self._host_seconds,
            round_trip=functools.partial(probes.round_trip, device=self._device),
        )

    def _link_gbits(self) -> float:
        """The speed that was given, or else the one measured, but no less than the job reached."""
        fastest = max(self._measured_gbits or 0, estimates.reached_gbits(self._results()))
        return self._gbits or fastest / probes.EFFICIENCY or _NO_LINK

    def _on_call(self) -> None:
        self._open_exchange()  # a trainer may have made the process group inside the block
        self._trainer = self._trainer or suggestions.running_trainer(self._thread)

    def _open_exchange(self) -> None:
        if self._exchange is None and self._ledger is not None and dist.is_initialized():
            self._exchange = Exchange()

    def _add_up(self, ledger: Ledger) -> list[Node]:
        seconds, busy = (end - start for start, end in zip(self._start, _clocks(), strict=True))
        idle = max(0, seconds - busy) if ledger.device.type == "cpu" else seconds
        if not dist.is_initialized():
            if ledger.entries:
                raise RuntimeError(
                    "the process group was destroyed inside qcomm.profile(), which needs it to add "
                    "up the ranks; end the block first"
                )
            return [Node([0], seconds, idle, [])]
        return (self._exchange or Exchange()).add_up(ledger, seconds, idle)


def profile(
    format: str | Format | None = None, *, gbits: float | None = None, show: bool = True
) -> Traffic:
    """Count what a job sends, and estimate what compression would save. It changes no result.

    Enter it with `with`, on every rank, around a few steps after the first. When the block ends,
    the ranks add up their counts, and rank 0 prints them.

    Args:
        format, gbits: for the printed estimate, as `Traffic.estimate` takes them. Without `gbits`,
            the ranks measure their links when the block ends, which takes a second or two.
        show: whether rank 0 prints.

    Returns:
        The `Traffic`, which is also the value of the `with` statement.

    Raises:
        TypeError: `gbits` is not a number, or `show` is not a bool.
        ValueError: `gbits` is not positive, or the format hides NaN or Inf.
        RuntimeError: some rank does not enter it, or it is entered inside compiled code.
    """
    if not isinstance(show, bool):
        raise TypeError(f"show must be True or False, not {show!r}")
    return Traffic(_checked_format(format), _checked_speed("gbits", gbits), show, trainer="")


def _checked_format(format: str | Format | None) -> Format | None:
    return None if format is None else arguments.wire_format("format", format)


def _checked_speed(name: str, gbits: float | None) -> float | None:
    if gbits is None:
        return None
    if isinstance(gbits, bool) or not isinstance(gbits, int | float):
        raise TypeError(f"{name} must be a number, not {gbits!r}; pass 100 for 100 Gbit/s")
    if not 0 < gbits < math.inf:
        raise ValueError(f"{name}={gbits} is no speed; pass the Gbit/s of a link, such as 100")
    return gbits


def _clocks() -> tuple[float, float]:
    """Wait for any GPU, and return the wall time and this thread's CPU time."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter(), time.thread_time()


def _note(row: Row) -> str:
    if row.status == COMPRESSED:
        return f"by {row.detail}"
    if row.status != COULD:
        return row.detail
    means = f"by the {row.detail} hook" if row.detail else "by a region"
    return means if row.spans_nodes else f"{means}, but it stays inside a node"


def _node_as_dict(node: Node) -> dict[str, Any]:
    rows = [
        {**{key: getattr(row, key) for key in _COLUMNS}, "status": row.status, "note": _note(row)}
        for row in node.rows
    ]
    totals = {key: sum(getattr(row, key) for row in node.rows) for key in _COLUMNS[4:]}
    return {"ranks": node.ranks, **totals, "rows": rows}
