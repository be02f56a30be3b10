"""What `qcomm run` does inside the processes of a job.

`startup/sitecustomize.py` runs in each of them. Once one has made its default process group, it
calls `job.start`.
"""

from collections.abc import Callable
from typing import Any

WhenImported = Callable[[str, Callable[[Any], object]], None]  # `sitecustomize.when_imported`
