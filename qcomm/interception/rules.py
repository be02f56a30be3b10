"""Decide which calls a region compresses.

Every rank of a call must reach the same decision, so it uses only facts that they all share.
"""

import dataclasses
from collections.abc import Callable, Collection, Container, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from qcomm import _torch
from qcomm.comm import private_groups, topology
from qcomm.comm.scope import Scope
from qcomm.formats import Format, get_format
from qcomm.interception import gradients, sources
from qcomm.interception.calls import Call, Op, Piece
from qcomm.interception.gradient_sums import Gradients
from qcomm.interception.patches import Patch

SUMS = ("all_reduce", "reduce_scatter")
_MOVES = ("all_gather", "all_to_all")  # the copies that can carry a layer's activations
COPIES = (*_MOVES, "broadcast", "gather", "scatter")
_COMPRESSIBLE = SUMS + COPIES
MIN_NUMEL = 16384
DEFAULT_FORMAT = get_format("rot8")  # where qcomm chooses, for sums that get no warm-up

# Reasons for which a call stays exact, as a profile or a region's warning shows them.
UNKNOWN = "not known to be a gradient, or an activation in a named layer"
COMPILED = "in a backward pass that Inductor did not compile inside a region"
_NEVER, _IN_EXACT = "this collective is never compressed", "inside exact()"
_SMALL = "fewer values than min_numel"
_LOCAL = "its group is inside one node"

_BITS = {torch.float32: 32, torch.bfloat16: 16, torch.float16: 16}
_SUM, _AVG = dist.ReduceOp.SUM.value, dist.ReduceOp.AVG.value


@dataclasses.dataclass(eq=False)
class Rule:
    """The options and the state of one region."""

    fmt: Format | None  # None for `exact()`
    groups: Container[frozenset[int]] | None = None  # the ranks of each group; None for all groups
    layers: Collection[nn.Module] = ()
    collectives: Sequence[str] = ()
    min_numel: int = MIN_NUMEL
    patches: Sequence[Patch] = ()  # applied while the region is active
    should_warn: bool = True  # on exit, that the region has compressed nothing
    on_use: Callable[[], None] | None = None  # runs before each call that it compresses
    on_exact: Callable[[Call], None] | None = None  # sees those left to torch, but for small ones
    reasons: set[str] = dataclasses.field(default_factory=set)  # why calls have stayed exact


class Decision(NamedTuple):
    """Whether one piece of a call is compressed."""

    reason: str | None  # why the piece stays exact; None if it is compressed
    gradients: Gradients | None = None  # set if a region does, or could, compress it as gradients
    is_lossless: bool = False


def innermost(rules: Sequence[Rule], call: Call) -> Rule | None:
    """The rule of the innermost region that covers the call's group."""
    for rule in rules:
        if rule.groups is None or topology.ranks_of(call.group) in rule.groups:
            return rule
    return None


def quick_reason(rules: Sequence[Rule], op: Op, arguments: Sequence[Any]) -> str | None:
    """A reason for which `decide` would leave a whole call exact, if one is cheap to find."""
    is_small = op.numel and op.numel(arguments) < min([rule.min_numel for rule in rules])
    if rules[-1].on_exact and not is_small:
        return None
    if op.collective not in _COMPRESSIBLE:
        return _NEVER
    if rules[0].fmt is None:
        return _IN_EXACT
    if op.collective in COPIES and not any(op.collective in rule.collectives for rule in rules):
        return _unlisted(op.collective)
    return _SMALL if is_small else None


def record_reason(rules: Sequence[Rule], collective: str, reason: str) -> None:
    if collective != "barrier":
        for rule in rules:
            rule.reasons.add(reason)


def decide(now: Scope, rule: Rule | None, call: Call, piece: Piece) -> Decision:
    """Decide for one piece. `rule` is None if no region covers it. Cheap tests come first."""
    if call.collective not in _COMPRESSIBLE:
        return Decision(_NEVER)
    if rule and rule.fmt is None:
        return Decision(_IN_EXACT)
    if reason := _reason_in_any_format(call, piece, rule.min_numel if rule else MIN_NUMEL):
        return Decision(reason)
    if rule and topology.was_found_inside_a_node(call.group):
        return Decision(_LOCAL)
    is_activation = rule is not None and any(layer in rule.layers for layer in now.layers)
    if call.collective in SUMS:
        decision = _for_sum(now, rule, call, piece, is_activation)
    else:
        decision = _for_copy(rule, call, piece, is_activation)
    if decision.reason:
        return decision

    whole, known = call.whole(piece), decision.gradients
    private_groups.checked_backend(call.group, whole[0].device)
    if topology.is_inside_one_of_several_nodes(call.group, whole[0].device):
        return Decision(_LOCAL)
    if whole[0].is_cuda and torch.cuda.is_current_stream_capturing():
        if decision.is_lossless:
            return Decision("a CUDA graph cannot capture messages of varying length")
        if known:
            shards = sum(each.numel() for each in whole) // piece[0][0].numel()
            if len(whole) > 1 or not known.layout(whole[0], shards):
                return Decision("a CUDA graph cannot capture a sum of flat gradients")
    return decision


def _for_sum(
    now: Scope, rule: Rule | None, call: Call, piece: Piece, is_activation: bool
) -> Decision:
    known = gradients.find(now, call, piece, is_activation)
    if known is None and not is_activation:
        return Decision(COMPILED if sources.current(now) == sources.COMPILED else UNKNOWN)
    if rule is None or rule.fmt is None:
        return Decision("no region names its group", known)
    reason = _reason_not_to_quantize(rule.fmt, call, piece)
    return Decision(reason, None if reason else known)


def _for_copy(rule: Rule | None, call: Call, piece: Piece, is_activation: bool) -> Decision:
    """A copy that `also` lists is quantized if it is an activation, and otherwise lossless."""
    first, *others = call.whole(piece)
    can_be_quantized = call.collective in _MOVES and first.dtype in _BITS
    if rule is None or rule.fmt is None:
        return Decision(UNKNOWN if can_be_quantized else _unlisted(call.collective))
    if call.collective not in rule.collectives:
        return Decision(_unlisted(call.collective))
    if is_activation and can_be_quantized and not _reason_not_to_quantize(rule.fmt, call, piece):
        return Decision(None)
    # An all-to-all that gives no sizes has the same size on every rank.
    if call.collective == "all_to_all" and not (others or any(call.splits)):
        return Decision(_SMALL if first.numel() < rule.min_numel else None, is_lossless=True)
    return Decision(None, is_lossless=True)


def _unlisted(collective: str) -> str:
    return f'also= lacks "{collective}"'


def _reason_not_to_quantize(fmt: Format, call: Call, piece: Piece) -> str | None:
    whole = call.whole(piece)
    if fmt.bits_per_value >= _BITS[whole[0].dtype]:
        return "the format is no smaller"
    if len(whole) > 1 and call.collective != "all_to_all":
        padded = len(whole) * fmt.nbytes(max(each.numel() for each in whole))
        if padded >= sum(each.nbytes for each in whole):
            return "padding its uneven parts would undo the saving"
    return None


def _reason_in_any_format(call: Call, piece: Piece, min_numel: int) -> str | None:
    """Why a piece of a sum or a copy must stay exact, whatever it holds."""
    whole = call.whole(piece)
    first = whole[0]
    if call.collective in SUMS and first.dtype not in _BITS:
        return "not fp32, bf16 or fp16"
    numel = first.numel() if len(whole) == 1 else sum(each.numel() for each in whole)
    if numel < min_numel and call.collective != "all_to_all":  # its sizes differ by rank
        return _SMALL
    if call.collective in SUMS and _reduction(call) not in (_SUM, _AVG):
        return "neither SUM nor AVG"
    if first.layout is not torch.strided or first.is_meta or first.is_quantized:
        return "not dense"
    group = call.group
    if group.size() == 1:
        return "a group of one rank"
    if not (numel or call.collective == "all_to_all") or not _is_well_formed(call, piece, group):
        return "empty, or of mixed dtypes or sizes"  # torch raises any error that is due
    if _torch.c10d.is_coalescing(group):
        return "inside a coalescing block"
    return None


def averages(call: Call) -> bool:
    return _reduction(call) == _AVG


def _reduction(call: Call) -> int:
    return _torch.c10d.unbox_reduction(call.boxed_reduction)


def _is_well_formed(call: Call, piece: Piece, group: dist.ProcessGroup) -> bool:
    outputs, inputs = piece
    whole = call.whole(piece)
    first, parts = whole[0], inputs if whole is outputs else outputs
    if any((t.dtype, t.device) != (first.dtype, first.device) for t in (*outputs, *inputs)):
        return False
    if call.collective == "all_to_all":
        return len(outputs) == len(inputs) and len(inputs) in (1, group.size())
    if call.peer is not None and not 0 <= call.peer < group.size():
        return False
    if call.collective in ("all_reduce", "broadcast"):
        return len(inputs) == 1
    if call.collective in ("gather", "scatter"):  # only the root has a part for each rank
        expected = [first.numel()] * group.size() * (call.peer == group.rank())
        return len(whole) == 1 and [each.numel() for each in parts] == expected
    if len(parts) != 1:
        return False
    if len(whole) == 1:
        return first.numel() == group.size() * parts[0].numel()
    return len(whole) == group.size() and whole[group.rank()].numel() == parts[0].numel()
