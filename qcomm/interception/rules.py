"""What a region compresses. It goes only by what all the ranks of a call share."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from qcomm import _torch_c10d
from qcomm.formats import Format
from qcomm.interception.calls import Call, Piece

SUMS = ("all_reduce", "reduce_scatter")
OPTIONAL = ("all_gather", "all_to_all", "send")
MESSAGES = ("send", "recv")
MIN_NUMEL = 16384

_BITS = {torch.float32: 32, torch.bfloat16: 16, torch.float16: 16}
_SUM, _AVG = dist.ReduceOp.SUM.value, dist.ReduceOp.AVG.value

# The reason for which a piece stays exact if a region, or another `also`, would compress it.
NOT_ASKED = "no region asks for it"


class Rule(NamedTuple):
    """A region's, for one entry."""

    region: object
    fmt: Format | None  # None is exact
    groups: Sequence[dist.ProcessGroup] | None = None  # None is all
    collectives: Sequence[str] = ()
    min_numel: int = MIN_NUMEL
    node: range | None = None  # this node's ranks, if groups of them alone are to stay exact
    mailboxes: Mapping[dist.ProcessGroup, Any] = {}
    # The calls that this rule or an outer one may act on: by collective, the fewest values that
    # they have, and all their groups.
    least: Mapping[str, int] = {}
    reach: Sequence[dist.ProcessGroup] | None = None

    def inside(self, outer: "Rule | None") -> "Rule":
        least = {name: 0 if name in MESSAGES else self.min_numel for name in self.collectives}
        if outer is None:
            return self._replace(least=least, reach=self.groups)
        for name, numel in outer.least.items():
            if self.groups is not None or name in MESSAGES:  # whose tags still change
                least[name] = min(numel, least.get(name, numel))
        reach = None if self.groups is None or outer.reach is None else [*self.groups, *outer.reach]
        return self._replace(least=least, reach=reach)


def deciding(rules: Sequence[Rule], call: Call) -> Rule | None:
    """The innermost that names the call's group."""
    for rule in rules:
        if rule.groups is None or call.group in rule.groups:
            return rule
    return None


def why_not(rule: Rule, call: Call, piece: Piece) -> str | None:
    """Why `rule` leaves a piece of a call exact, if it does. The quickest tests are first."""
    if rule.fmt is None:
        return "inside exact()"
    if call.collective not in rule.collectives:
        return NOT_ASKED
    if reason := obstacle(call, piece, rule.min_numel):
        return reason
    whole = call.whole(piece)
    if rule.fmt.bits_per_value >= _BITS[whole[0].dtype]:
        return "the format is no smaller"
    if len(whole) > 1 and call.collective != "all_to_all":
        padded = len(whole) * rule.fmt.nbytes(max(each.numel() for each in whole))
        if padded >= sum(each.nbytes for each in whole):
            return "padding its uneven parts would undo the saving"
    if rule.node and all(rank in rule.node for rank in dist.get_process_group_ranks(call.group)):
        return "its group is inside one node"
    return None


def obstacle(call: Call, piece: Piece, min_numel: int) -> str | None:
    """What keeps a piece of a sum or an `OPTIONAL` collective exact, in any format."""
    whole = call.whole(piece)
    first = whole[0]
    if first.dtype not in _BITS:
        return "not fp32, bf16 or fp16"
    numel = first.numel() if len(whole) == 1 else sum(each.numel() for each in whole)
    if numel < min_numel and call.collective != "all_to_all":  # whose sizes differ by rank
        return "fewer values than min_numel"
    if call.collective in SUMS and _reduction(call) not in (_SUM, _AVG):
        return "neither SUM nor AVG"
    if first.layout is not torch.strided or first.is_meta:
        return "not dense"
    group = call.group
    if group.size() == 1:
        return "a group of one rank"
    if not (numel or call.collective == "all_to_all") or not _is_usual(call, piece, group):
        return "empty, or of mixed dtypes or sizes"  # and then torch has the error to raise
    if _torch_c10d.is_coalescing():
        return "inside a coalescing block"
    return None


def averages(call: Call) -> bool:
    return _reduction(call) == _AVG


def _reduction(call: Call) -> int:
    return _torch_c10d.unbox_reduction(call.boxed_reduction)


def _is_usual(call: Call, piece: Piece, group: dist.ProcessGroup) -> bool:
    outputs, inputs = piece
    first: Tensor = inputs[0]
    if any((t.dtype, t.device) != (first.dtype, first.device) for t in (*outputs, *inputs)):
        return False
    if call.collective == "all_to_all":
        return len(outputs) == len(inputs) and len(inputs) in (1, group.size())
    if call.collective not in ("reduce_scatter", "all_gather"):
        return len(inputs) == 1
    whole, parts = piece if call.collective == "all_gather" else piece[::-1]
    if len(parts) != 1:
        return False
    if len(whole) == 1:
        return whole[0].numel() == group.size() * parts[0].numel()
    return len(whole) == group.size() and whole[group.rank()].numel() == parts[0].numel()


def node_among_several() -> range | None:
    """This node's ranks, if torchrun says that the job has others. Nobody need be asked."""
    if "QCOMM_NODE" in os.environ or int(os.environ.get("GROUP_WORLD_SIZE", 1)) == 1:
        return None
    first = int(os.environ["RANK"]) - int(os.environ["LOCAL_RANK"])
    return range(first, first + int(os.environ["LOCAL_WORLD_SIZE"]))
