"""Let the ranks of a profile compare notes through the job's store, and past its groups."""

import json
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

PATIENCE = timedelta(seconds=30)  # for a rank to show that it is in the profile at all

_meetings: weakref.WeakKeyDictionary[dist.ProcessGroup, int] = weakref.WeakKeyDictionary()


class Meeting:
    """Every rank makes one, which does not block. Rank 0 then combines what all have to say."""

    def __init__(self, greeting: Any) -> None:
        world: Any = dist.group.WORLD
        _meetings[world] = _meetings.get(world, 0) + 1
        self._store = dist.PrefixStore(f"qcomm/profile/{_meetings[world]}", world.get_group_store())
        self._rank, self._ranks = world.rank(), world.size()
        self._post("greeting", greeting)

    def greetings(self, combine: Callable[[list[Any]], Any]) -> Any:
        keys = self._keys("greeting")
        try:
            self._store.wait(keys[:1] if self._rank else keys, PATIENCE)
        except RuntimeError:
            absent = [rank for rank, key in enumerate(keys) if not self._store.check([key])]
            raise RuntimeError(
                f"ranks {absent[:8]} have not entered qcomm.profile(), which adds up the traffic "
                "of all; enter it on every rank"
            ) from None
        return self._combined("greeting", combine)

    def last_words(self, ours: Any, combine: Callable[[list[Any]], Any]) -> Any:
        """This leaves nothing in the store."""
        self._post("last", ours)
        result = self._combined("last", combine)
        if self._store.add("gone", 1) == self._ranks:
            for key in ("gone", "greeting", "last", *self._keys("greeting"), *self._keys("last")):
                self._store.delete_key(key)
        return result

    def _post(self, topic: str, value: Any) -> None:
        self._store.set(f"{topic} {self._rank}", json.dumps(value))

    def _combined(self, topic: str, combine: Callable[[list[Any]], Any]) -> Any:
        if self._rank == 0:
            values = [json.loads(each) for each in self._store.multi_get(self._keys(topic))]
            self._store.set(topic, json.dumps(combine(values)))
        return json.loads(self._store.get(topic))

    def _keys(self, topic: str) -> list[str]:
        return [f"{topic} {rank}" for rank in range(self._ranks)]
