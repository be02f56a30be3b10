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


def torchrun(*args, ranks=2, **options):
    """Some ranks on loopback."""
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return python(
        "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *rendezvous, *args, **options
    )


def on_two_nodes(folder, *args):
    """`python -m qcomm` on four ranks, dealt in turn to two nodes."""
    script = folder / "on_two_nodes.py"
    script.write_text(
        "import os, runpy\n"
        "os.environ['QCOMM_NODE'] = 'ab'[int(os.environ['RANK']) % 2]\n"
        "runpy.run_module('qcomm', run_name='__main__')\n"
    )
    return torchrun(script, *args, ranks=4)
