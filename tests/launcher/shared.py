"""Do in a rank what `sitecustomize.py` does. That cannot be undone, so end the ranks afterwards."""

import contextlib
import io
import sys

from qcomm.launcher import job


def switch_on(mode="compress", format=""):
    """Only the frameworks that are imported by now are watched."""
    job.start(mode, format, lambda name, tell: name in sys.modules and tell(sys.modules[name]))


@contextlib.contextmanager
def lines():
    """Collect the lines that qcomm prints in the block, without their prefix."""
    said = []
    with contextlib.redirect_stderr(io.StringIO()) as stream:
        yield said
    said += [line[7:] for line in stream.getvalue().splitlines() if line.startswith("qcomm: ")]


def run_once(pool, function, *args):
    with contextlib.closing(pool):
        return pool.run(function, *args)
