"""Exchange small values through the job's store, where a rank that never answers can be named."""

import contextlib
import json
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist


class Absent(Exception):
    """Its argument lists the first few ranks that have not answered."""


class RollCall:
    """All ranks `post` a value on a topic, and then `combine` them. Values must suit JSON."""

    def __init__(self, name: str) -> None:
        world: Any = dist.group.WORLD
        self._store: Any = dist.PrefixStore(f"qcomm/{name}", world.get_group_store())
        self._rank, self._ranks = world.rank(), world.size()
        self._topics: list[str] = []

    def post(self, topic: str, value: Any) -> None:
        self._topics.append(topic)
        self._store.set(f"{topic} {self._rank}", json.dumps(value))

    def combine(
        self, topic: str, function: Callable[[list[Any]], Any], patience: timedelta | None = None
    ) -> Any:
        """Have rank 0 call `function` on all ranks' values, and return its result on each.

        Raises `Absent` on every rank if some have not posted within `patience`, which by default
        is the store's timeout.
        """
        keys = self._keys(topic)
        awaited = keys[:1] if self._rank else keys
        with contextlib.suppress(RuntimeError):
            self._store.wait(awaited, patience or self._store.timeout)
        if self._rank == 0:
            absent = [] if self._store.check(keys) else self._absent(keys)
            values = [] if absent else list(map(json.loads, self._store.multi_get(keys)))
            self._store.set(topic, json.dumps([absent, None if absent else function(values)]))
        elif not self._store.check(awaited):
            raise Absent(self._absent(keys))
        absent, result = json.loads(self._store.get(topic))
        if absent:
            raise Absent(absent)
        return result

    def close(self) -> None:
        """The last rank to call this leaves the store clean."""
        if self._store.add("done", 1) == self._ranks:
            keys = [key for topic in self._topics for key in (topic, *self._keys(topic))]
            for key in ("done", *keys):
                self._store.delete_key(key)

    def _absent(self, keys: list[str]) -> list[int]:
        return [rank for rank, key in enumerate(keys) if not self._store.check([key])][:8]

    def _keys(self, topic: str) -> list[str]:
        return [f"{topic} {rank}" for rank in range(self._ranks)]
