"""torch's private API for GPUs. tests/streams/checks/sanitizer.py tests it."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor


class Sanitized(NamedTuple):
    """What the stream sanitizer saw. Ops have names such as "aten::add_"."""

    ops: set[str]
    races: list[tuple[str, str]]  # pairs of an op and a later one that does not wait for it


@contextlib.contextmanager
def stream_sanitizer() -> Iterator[Sanitized]:
    """Watch the dispatcher's ops on this thread and autograd's, and note races without raising.

    The sanitizer tells tensors apart by their first address. Once it has been used, torch reports
    every event and allocation to it, which slows the process until it exits.
    """
    mode, seen = _sanitizer_mode(), Sanitized(set(), [])
    handler = mode.event_handler

    def handle(stream: int, reads: Any, writes: Any, outputs: Any, schema: Any, names: Any) -> Any:
        seen.ops.add(schema.name)
        for race in type(handler)._handle_kernel_launch(
            handler, stream, reads, writes, outputs, schema, names
        ):
            seen.races.append((race.previous_access.operator.name, schema.name))
        return []

    handler._handle_kernel_launch = handle
    with mode:
        yield seen


@functools.cache
def _sanitizer_mode() -> Any:
    from torch.cuda import _sanitizer  # the import turns torch's reporting on

    class Mode(_sanitizer.CUDASanitizerDispatchMode):
        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if any(kind is not Tensor for kind in types):
                return NotImplemented  # a DTensor has no address, so wait for its local op
            return super().__torch_dispatch__(op, types, args, kwargs)

    return Mode()
