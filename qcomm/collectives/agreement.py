"""Check that ranks agree before a payload moves.

Gloo aborts the process when it receives more bytes than it expects, and leaves garbage when it
receives fewer, so a header inside the payload would come too late.
"""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from qcomm.collectives.link import all_gather_single

_PROTOCOL = 1  # changes whenever two releases would cut or order their messages differently
_SHOWN = 8  # the most ranks or pairs that an error lists for one thing
_MODULUS = 2**61 - 1

Splits = tuple[Sequence[int], Sequence[int]]  # values sent to, and expected from, each rank


def wanted(device: torch.device) -> bool:
    """Whether a standalone call checks. On a GPU, reading the answer stalls the host."""
    return device.type == "cpu" or os.environ.get("QCOMM_CHECK", "0") not in ("", "0")


def check(
    group: dist.ProcessGroup,
    device: torch.device,
    settings: Mapping[str, object],
    splits: Splits = ((), ()),
    earlier: str = "",
) -> int:
    """Raise the same ValueError on every rank, unless settings and splits all match.

    The record that each rank sends has one size for all operations, so the group stays usable.
    `earlier` is a disagreement found on another group, to pass on. Returns the longest split.
    """
    world, rank = group.size(), group.rank()
    spelt = {"qcomm protocol": str(_PROTOCOL), **{key: str(v) for key, v in settings.items()}}
    sent, received = splits
    # Each pair's count is added by its sender and taken off by its receiver.
    balance = sum(_digest((rank, peer, count)) for peer, count in enumerate(sent))
    balance -= sum(_digest((peer, rank, count)) for peer, count in enumerate(received))
    record = [-1 if earlier else _digest(spelt), balance % _MODULUS, max([0, *sent])]

    ours = torch.tensor(record * world, device=device)
    theirs = torch.empty_like(ours)
    dist.all_to_all_single(theirs, ours, group=group)
    records = theirs.tolist()
    digests, balances, longest = records[0::3], records[1::3], records[2::3]
    if earlier or len(set(digests)) > 1 or sum(balances) % _MODULUS:
        held = [dist.get_rank(), spelt, list(sent), list(received), earlier]
        raise ValueError(_explain(_gather_json(group, device, held)))
    return max(longest)


def check_all(
    groups: Sequence[dist.ProcessGroup], device: torch.device, settings: Mapping[str, object]
) -> None:
    """Check along each dimension of a mesh in turn, so that a disagreement reaches every rank."""
    found = ""
    for group in groups:
        try:
            check(group, device, settings, earlier=found)
        except ValueError as error:
            found = str(error)
    if found:
        raise ValueError(found)


def _digest(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=7).digest())


def _gather_json(group: dist.ProcessGroup, device: torch.device, value: object) -> list[Any]:
    text = json.dumps(value).encode()
    longest = torch.tensor([len(text)], device=device)
    dist.all_reduce(longest, dist.ReduceOp.MAX, group)
    ours = torch.tensor(list(text.ljust(int(longest))), dtype=torch.uint8, device=device)
    theirs = ours.new_empty(group.size() * len(ours))
    all_gather_single(theirs, ours, group)
    return [json.loads(bytes(row)) for row in theirs.view(group.size(), -1).tolist()]


def _explain(held: Sequence[Any]) -> str:
    ranks, settings, sent, received, earlier = zip(*held, strict=True)
    if any(earlier):
        return next(filter(None, earlier))
    lines = []
    for key in dict.fromkeys(key for one in settings for key in one):
        holders: dict[str, list[str]] = {}
        for rank, one in zip(ranks, settings, strict=True):
            holders.setdefault(one.get(key, "none"), []).append(str(rank))
        if len(holders) > 1:
            views = [f"{value} on rank {_some(who, ', ')}" for value, who in holders.items()]
            lines.append(f"{key}: {_some(views, '; ')}")
    lines = lines or [
        f"splits: rank {ranks[a]} sends {count} values to rank {ranks[b]}, "
        f"which expects {received[b][a]}"
        for a, counts in enumerate(sent)
        for b, count in enumerate(counts)
        if count != received[b][a]
    ]
    listed = _some(lines, "\n  ")
    return f"ranks disagree, so nothing was sent; make these match on all of them:\n  {listed}"


def _some(items: Sequence[str], separator: str) -> str:
    more = [f"and {len(items) - _SHOWN} more"] if len(items) > _SHOWN else []
    return separator.join([*items[:_SHOWN], *more])
