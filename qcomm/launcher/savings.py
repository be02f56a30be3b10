"""The last line of `qcomm run`: what rank 0 saved, in the calls that qcomm took and in all."""

import collections
from collections.abc import Collection, Sequence

import torch.distributed as dist

from qcomm.comm import meter, topology, traffic
from qcomm.interception import rules
from qcomm.interception.calls import Call
from qcomm.metrics.text import size

_NOTABLE = 0.05  # of the bytes that qcomm sent; less exact traffic than that goes unmentioned


class Savings:
    """`nodes` has the node of each rank. In a job on one node, every rank counts as a node."""

    def __init__(self, nodes: Sequence[int]) -> None:
        is_one = len(set(nodes)) == 1
        self._neighbours = {0} if is_one else {r for r, n in enumerate(nodes) if n == nodes[0]}
        self._others = "other ranks" if is_one else "other nodes"
        self._exact: collections.Counter[str] = collections.Counter()  # bytes, by collective

    def count_exact(self, call: Call) -> None:
        """Add this rank's part of what one of torch's calls sends out of the node, on a ring."""
        ranks = topology.ranks_of(call.group)
        here, collective = len(ranks & self._neighbours), call.collective
        if here in (0, len(ranks)) or collective in ("barrier", "recv"):
            return
        whole = [each for each in call.whole(call.pieces[0]) if not each.is_sparse]
        nbytes = sum(each.nbytes for each in whole)
        if collective == "send":
            peer = dist.get_global_rank(call.group, call.peer or 0)
            nbytes *= peer not in self._neighbours
        elif collective == "all_to_all":
            nbytes = nbytes * (len(ranks) - here) // len(ranks)
        else:
            rounds = 2 if collective == "all_reduce" else 1
            nbytes = rounds * traffic.ring_bytes(nbytes, len(ranks)) // here
        self._exact[collective] += nbytes

    def line(self, has_hooked: bool, reasons: Collection[str]) -> str:
        """`reasons` are those for which the region's rule has left calls exact."""
        sent, plain = meter.total.sent, meter.total.plain
        if not sent:
            return f"rank 0 saved no bytes. {self._why_none(has_hooked, reasons)}."
        compared = f"qcomm sent {size(sent)} to {self._others}, where plain bf16 at its best sends "
        compared += size(plain)
        if sent >= plain:
            why = "The format is too wide, or the run or its tensors are too small"
            return f"rank 0 saved no bytes. {compared}. {why}."
        line = (
            f"rank 0 saved {size(plain - sent)}. {compared}: {plain / sent:.2f} times fewer bytes."
        )
        exact = self._exact - collections.Counter(all_gather=meter.left_to_torch.sent)
        if (rest := exact.total()) > _NOTABLE * sent:
            ((most, _),) = exact.most_common(1)
            line += f" With about {size(rest)} that torch sent exactly, mostly in {most}, that is "
            line += f"{(plain + rest) / (sent + rest):.2f} times fewer."
        return line

    def _why_none(self, has_hooked: bool, reasons: Collection[str]) -> str:
        if has_hooked:
            return f"No hooked model sent any to {self._others}"
        if rules.COMPILED in reasons:
            return "It hooked no model, and sums inside compiled graphs stay exact"
        return (
            f"It hooked no model, and no sum with {self._others} was known to hold gradients, of "
            f"at least {rules.MIN_NUMEL:,} values"
        )
