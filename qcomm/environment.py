"""The environment variables that are read on every call, so that a change takes effect at once.

For one that is unset, `os.environ` raises and catches two errors, which takes as long as a small
kernel. The dict behind it takes a thirtieth of that.
"""

import os
from typing import Any

values: dict[Any, Any] = vars(os.environ)["_data"]  # by the keys below, and likewise encoded

BACKEND, CHECK, LOG = map(os.environ.encodekey, ("QCOMM_BACKEND", "QCOMM_CHECK", "QCOMM_LOG"))


def is_on(key: Any) -> bool:
    return key in values and os.fsdecode(values[key]) not in ("", "0")
