"""Compress sends and receives, on gloo.

Gloo gives a receive whatever comes next under its tag, and leaves garbage if that is shorter. So a
group's ranks enter such a region together, and inside it each message has a tag of its own, made
from its number and from how it is encoded. Where the two ends differ, they time out.
"""

import collections
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from qcomm import _torch_c10d, checks
from qcomm.collectives import agreement, private_groups
from qcomm.collectives.encoder import decode
from qcomm.collectives.lane import lane_of
from qcomm.collectives.scope import Errand, Scope
from qcomm.formats import Format
from qcomm.interception.calls import Call
from qcomm.interception.compressed import new_encoder
from qcomm.interception.rules import Rule

_CPU = torch.device("cpu")
_TAGS = 2**30  # ours are the upper half of gloo's
_entries: weakref.WeakKeyDictionary[dist.ProcessGroup, int] = weakref.WeakKeyDictionary()


class Mailbox:
    """Numbers one group's messages, during one entry of a region."""

    def __init__(self, entry: int) -> None:
        self._entry = entry
        self._counts: collections.Counter[object] = collections.Counter()

    def tag(self, call: Call, contents: object) -> int:
        queue = call.collective, call.peer, call.tag
        self._counts[queue] += 1
        name = self._entry, call.tag, self._counts[queue], contents
        return _TAGS + agreement.digest(name) % _TAGS


class _Arrival(dist.Work):
    """Gloo's receives have no future, and finish only in `wait`, so that is where this decodes."""

    def __init__(self, work: Any, payload: Tensor, out: Tensor, fmt: Format) -> None:
        super().__init__()
        self._pending: tuple[Any, Tensor, Tensor, Format] | None = work, payload, out, fmt

    @_torch_c10d.never_traced
    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._pending:
            work, payload, out, fmt = self._pending
            work.wait(timeout or timedelta(0))  # which is the group's
            with torch.inference_mode():
                values = out if out.is_contiguous() else out.new_empty(out.shape)
                decode(payload, values.view(-1), fmt)
                out.copy_(values)
            self._pending = None
        return True

    def is_completed(self) -> bool:
        return self._pending is None


def check_back_ends(groups: Sequence[dist.ProcessGroup]) -> None:
    for group in groups:
        if private_groups.backend_name(group, _CPU) != "gloo":
            raise _refusal(f"the group's back end is {dist.get_backend(group)}")


def open_mailboxes(rule: Rule) -> dict[dist.ProcessGroup, Mailbox]:
    """Wait for each group's ranks to enter the same region."""
    settings = {
        "operation": "entering a region",
        "format": rule.fmt,
        "also": " ".join(rule.collectives),
        "min_numel": rule.min_numel,
    }
    mailboxes = {}
    for group in rule.groups or ():
        lane_of([group], _CPU).run(lambda network: agreement.check(network.links, settings))
        _entries[group] = _entries.get(group, 0) + 1
        mailboxes[group] = Mailbox(_entries[group])
    return mailboxes


def post(
    now: Scope, call: Call, rule: Rule | None, torchs: Callable[..., Any], arguments: Any
) -> Any:
    """Start a send or a receive, compressed if there is a `rule`, and give its boxed `Work`."""
    boxes = [each.mailboxes for each in now.rules if each.mailboxes]
    group = call.group if boxes else None
    mailbox = next((each[group] for each in boxes if group in each), None)
    if group is None or mailbox is None:
        return torchs(*arguments)
    if call.peer is None:
        raise ValueError(
            "src=None cannot be received in a region that compresses sends, since the sender "
            "decides the tag; pass src, or move both ends out of the region"
        )
    tensors, boxed_group, peer, _ = arguments
    if rule is None:
        return torchs(tensors, boxed_group, peer, mailbox.tag(call, None))

    tensor, fmt = tensors[0].data, cast(Format, rule.fmt)
    if not tensor.is_cpu:
        raise _refusal(f"the tensor is on {tensor.device}")
    payload = tensor.new_empty(fmt.nbytes(tensor.numel()), dtype=torch.uint8)
    if call.collective == "send":
        new_encoder(group, fmt, _CPU).encode(tensor.resolve_neg().reshape(-1), payload, fmt)
    else:
        checks.distinct_elements("the tensor to receive into", tensor)
    tag = mailbox.tag(call, (fmt.spec, tensor.numel(), tensor.dtype))
    work = torchs([payload], boxed_group, peer, tag)
    for watcher in now.watchers:
        watcher.saw(
            call._replace(pieces=[([payload], [payload])]),
            Errand("send", tensor, f"a region, as {fmt.spec}"),
        )
    if call.collective == "send":
        return work
    return _torch_c10d.box_work(_Arrival(_torch_c10d.unbox_work(work), payload, tensor, fmt))


def _refusal(fact: str) -> NotImplementedError:
    return NotImplementedError(
        f"also has 'send', but {fact}. Only gloo has the tags that keep a message from a receive "
        "that does not expect it; leave 'send' out"
    )
