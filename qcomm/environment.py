"""The environment variables that are read on every call, so that a change takes effect at once.

`os.environ.get` raises and catches two errors for a variable that is unset. Two such reads would
make a cached `encode` take half as long again, so this module reads the private dict behind
`os.environ`, which is dozens of times faster.
"""

import os
from typing import Any

values: dict[Any, Any] = vars(os.environ)["_data"]  # keys and values are bytes on POSIX

BACKEND, CHECK, LOG = map(os.environ.encodekey, ("QCOMM_BACKEND", "QCOMM_CHECK", "QCOMM_LOG"))


def is_on(key: Any) -> bool:
    """Whether the variable `CHECK` or `LOG` is set to something other than "" or "0"."""
    return key in values and os.fsdecode(values[key]) not in ("", "0")
