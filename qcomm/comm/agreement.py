"""Check that ranks agree before any of them trusts a payload.

Gloo aborts the process when it receives more bytes than it expects, and leaves garbage when it
receives fewer, so a header inside the payload would come too late. On the CPU ranks exchange
digests. On a GPU reading those would stall the host, so ranks add up one number each, whose sum is
zero only if they agree, and an assertion on the device stops the stream before the payload if not.
"""

import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from qcomm import _torch, environment
from qcomm.comm.link import Handshake, Link

_PROTOCOL = 5  # changes whenever two releases would cut or order their messages differently
_SHOWN = 8  # the most ranks or pairs that an error lists for one thing
_MODULUS = 2**61 - 1
_TOTALS = 2  # the numbers that a check can add up on its way
_ON_DEVICE = (
    "qcomm's ranks disagree on a collective's format, op, dtype or size; make these match on all "
    "of them, and set QCOMM_CHECK=1 on all to see which differs"
)

Settings = Mapping[str, object]  # what ranks must agree on; the values can be hashed


class Disagreement(ValueError):
    """All ranks raise this together, with nothing written, so their group stays usable."""


class Splits(NamedTuple):
    """An all-to-all's sizes, in values. An empty tensor has width 0, which agrees with any."""

    sent: Sequence[int] = ()
    received: Sequence[int] = ()
    input_width: int = 0
    output_width: int = 0
    row: int = 0  # the length of the rows that are quantized separately; 0 means whole splits


_NO_SPLITS = Splits()


def wanted(device: torch.device) -> bool:
    """Whether the host reads the result of every check. On a GPU that would stall the host."""
    return device.type == "cpu" or environment.is_on(environment.CHECK)


def check(
    links: Sequence[Link],
    settings: Settings,
    waits: bool = True,
    splits: Splits | None = None,
    totals: Tensor | None = None,
) -> int:
    """Raise on every rank unless they agree. Each rank may choose whether its host `waits`.

    `totals` holds two int64, which are replaced with their sums over the ranks, in the same round
    trip. Unless the check is `wanted` on the host, a rank may pass None for zeros.
    Returns the most values that any rank sends in an all-to-all, or 0 where that is not known.
    """
    if not links:
        return 0
    if not wanted(links[0].device):
        if _on_device(links, settings, waits, splits, totals):
            return 0
        totals = None
    if splits:
        return check_splits(links[0], settings, splits)
    found = ""
    for link in links:  # each dimension of a mesh in turn, so that a mismatch reaches every rank
        handshake = link.handshake(0 if totals is None else totals.nbytes)
        if totals is not None:
            handshake.ours.view(torch.int64).copy_(totals)
        rows = handshake.exchange(-1 if found else _digest_settings(*settings.items()))
        if found or rows is None:
            found = _explain(link, settings, _NO_SPLITS, found)
        elif totals is not None:
            torch.sum(rows.view(torch.int64), 0, out=totals)
    if found:
        raise Disagreement(found)
    return 0


def _on_device(
    links: Sequence[Link],
    settings: Settings,
    waits: bool,
    splits: Splits | None,
    totals: Tensor | None,
) -> bool:
    """Check by a sum on the device. Return False if ranks disagree, and all can find out how."""
    rank, size = 0, 1
    for link in links:
        rank, size = rank * link.size + link.rank, size * link.size
    term = _digest_settings(*settings.items()) * _weight(rank, size)
    term = (term + (_balance(rank, splits) if splits else 0) + 2**63) % 2**64 - 2**63
    if waits:
        links[0].check_host_may_wait()
    # The words are the term, whether the host waits, and the totals. One launch fills them all
    # with the term, whose sum is zero if ranks agree.
    words = torch.full((2 + _TOTALS,), term, dtype=torch.int64, device=links[0].device)
    if waits:
        words[1:2] += 1
    if totals is not None:
        words[2:] += totals
    for link in links:
        link.add_up(words)
    if totals is not None:
        totals.copy_(words[2:])
    if not waits:
        _torch.tensors.assert_on_device(words[0].logical_not_(), _ON_DEVICE)
        return True
    differs, waiting = words[:2].tolist()
    if differs and (waiting - differs) % 2**64 < size:
        raise RuntimeError(f"{_ON_DEVICE}. This rank has {_spell(settings)}")
    return not differs


@functools.cache
def _weight(rank: int, size: int) -> int:
    """The weights of all ranks add up to zero, and those of only some do not."""
    return digest(rank) - digest((rank + 1) % size)


def _balance(rank: int, splits: Splits) -> int:
    """Each pair's count is added by its sender and taken off by its receiver."""
    row, sent, received = splits.row, enumerate(splits.sent), enumerate(splits.received)
    added = sum(digest((rank, peer, count, row)) for peer, count in sent if count)
    return added - sum(digest((peer, rank, count, row)) for peer, count in received if count)


def check_and_gather(
    link: Link, handshake: Handshake, settings: Settings, splits: Splits = _NO_SPLITS
) -> Tensor:
    """Check agreement, and in the same round trip gather each rank's attachment."""
    rows = handshake.exchange(_digest_settings(*settings.items()))
    if rows is None:
        raise Disagreement(_explain(link, settings, splits))
    return rows


def check_splits(link: Link, settings: Settings, splits: Splits) -> int:
    """Check an all-to-all. Returns the most values that any rank sends."""
    balance = _balance(link.rank, splits)
    record = [balance % _MODULUS, sum(splits.sent), splits.input_width, splits.output_width]
    handshake = link.handshake(8 * len(record))
    handshake.ours.view(torch.int64).copy_(torch.tensor(record, device="cpu"))
    records = check_and_gather(link, handshake, settings, splits).view(torch.int64)
    balances, totals, *widths = records.t().tolist()
    if sum(balances) % _MODULUS or any(len({*column} - {0}) > 1 for column in widths):
        raise Disagreement(_explain(link, settings, splits))
    return max(totals)


def digest(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=7).digest())


@functools.lru_cache(maxsize=1024)
def _digest_settings(*items: tuple[str, object]) -> int:
    return digest(_spell(dict(items)))


def _spell(settings: Settings) -> dict[str, str]:
    return {"qcomm protocol": str(_PROTOCOL), **{key: str(v) for key, v in settings.items()}}


def _gather_json(link: Link, value: object) -> list[Any]:
    text = json.dumps(value).encode()
    padded = text.ljust(max(link.gather_ints(len(text))))
    ours = torch.tensor(list(padded), dtype=torch.uint8, device=link.device)
    return [json.loads(bytes(row)) for row in link.gather_bytes(ours).tolist()]


def _explain(link: Link, settings: Settings, splits: Splits, earlier: str = "") -> str:
    """Build the same message on every rank. `earlier` is a message from another dimension."""
    rank = dist.get_rank() if dist.is_initialized() else link.rank
    held = _gather_json(link, [rank, _spell(settings), earlier, *splits])
    ranks, spelt, earliers, sent, received, input_widths, output_widths, rows = zip(
        *held, strict=True
    )
    if any(earliers):
        return next(filter(None, earliers))
    keys = dict.fromkeys(key for one in spelt for key in one)
    columns: dict[str, Sequence[object]]
    columns = {key: [one.get(key, "none") for one in spelt] for key in keys}
    columns |= {
        "values in a row of input": input_widths,
        "values in a row of output": output_widths,
        "last dimension of input and output": [
            (row or "not one of both") if any(a + b) else 0
            for row, a, b in zip(rows, sent, received, strict=True)
        ],
    }
    lines = []
    for key, values in columns.items():
        holders: dict[object, list[str]] = {}
        for rank, value in zip(ranks, values, strict=True):
            if value:
                holders.setdefault(value, []).append(str(rank))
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
    return f"ranks disagree, so nothing was changed; make these match on all of them:\n  {listed}"


def _some(items: Sequence[str], separator: str) -> str:
    more = [f"and {len(items) - _SHOWN} more"] if len(items) > _SHOWN else []
    return separator.join([*items[:_SHOWN], *more])
