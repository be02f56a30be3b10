"""Check that ranks agree before any of them trusts a payload.

Gloo aborts the process when it receives more bytes than it expects, and leaves garbage when it
receives fewer, so a header inside the payload would come too late.
"""

import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from qcomm import environment
from qcomm.collectives.link import Link, Notice

_PROTOCOL = 3  # changes whenever two releases would cut or order their messages differently
_SHOWN = 8  # the most ranks or pairs that an error lists for one thing
_MODULUS = 2**61 - 1

Settings = Mapping[str, object]  # with values that can be hashed


class Disagreement(ValueError):
    """All ranks raise this together, with nothing written, so their group stays usable."""


class Splits(NamedTuple):
    """An all-to-all, in values. A tensor with no values has a row width of 0, which suits any."""

    sent: Sequence[int] = ()
    received: Sequence[int] = ()
    input_width: int = 0
    output_width: int = 0


_NO_SPLITS = Splits()


def wanted(device: torch.device) -> bool:
    """Whether a standalone call checks. On a GPU, reading the answer stalls the host."""
    return device.type == "cpu" or environment.is_on(environment.CHECK)


def check(links: Sequence[Link], settings: Settings) -> None:
    """Check along each dimension of a mesh in turn, so that a disagreement reaches every rank."""
    found = ""
    for link in links:
        rows = link.notice().exchange(-1 if found else _digest_settings(*settings.items()))
        if found or rows is None:
            found = _explain(link, settings, _NO_SPLITS, found)
    if found:
        raise Disagreement(found)


def check_and_gather(
    link: Link, notice: Notice, settings: Settings, splits: Splits = _NO_SPLITS
) -> Tensor:
    """Check, and in the same round trip gather what each rank has attached to `notice`."""
    rows = notice.exchange(_digest_settings(*settings.items()))
    if rows is None:
        raise Disagreement(_explain(link, settings, splits))
    return rows


def check_splits(link: Link, settings: Settings, splits: Splits) -> int:
    """Check an all-to-all. Returns the most values that any rank sends."""
    # Each pair's count is added by its sender and taken off by its receiver.
    balance = sum(digest((link.rank, peer, count)) for peer, count in enumerate(splits.sent))
    balance -= sum(digest((peer, link.rank, count)) for peer, count in enumerate(splits.received))
    record = [balance % _MODULUS, sum(splits.sent), splits.input_width, splits.output_width]
    notice = link.notice(8 * len(record))
    notice.ours.view(torch.int64).copy_(torch.tensor(record, device="cpu"))
    records = check_and_gather(link, notice, settings, splits).view(torch.int64)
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
    """The same message on every rank. `earlier` is one from another dimension, to pass on."""
    rank = dist.get_rank() if dist.is_initialized() else link.rank
    held = _gather_json(link, [rank, _spell(settings), earlier, *splits])
    ranks, spelt, earliers, sent, received, input_widths, output_widths = zip(*held, strict=True)
    if any(earliers):
        return next(filter(None, earliers))
    keys = dict.fromkeys(key for one in spelt for key in one)
    columns: dict[str, Sequence[object]]
    columns = {key: [one.get(key, "none") for one in spelt] for key in keys}
    columns |= {
        "values in a row of input": input_widths,
        "values in a row of output": output_widths,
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
