"""Run Python in a new process, as a user would."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def start(*args, cwd=ROOT, **environment):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("QCOMM_", "TRITON_I"))}
    return subprocess.Popen(
        [sys.executable, *map(str, args)],
        env={**inherited, "PYTHONPATH": str(ROOT), **environment},
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def finish(process, status=0):
    """(stdout, stderr) of a process, which must end with `status`."""
    try:
        out, err = process.communicate(timeout=280)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)  # with any ranks that it started
    assert process.returncode == status, out + err
    return out, err


def python(*args, status=0, **options):
    return finish(start(*args, **options), status)


def torchrun(*args, **options):
    """Two ranks on loopback."""
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return python(
        "-m", "torch.distributed.run", "--nproc-per-node=2", *rendezvous, *args, **options
    )
