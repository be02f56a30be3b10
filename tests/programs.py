"""Run Python in a new process, as a user would."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parent.parent
QUICK_START = ROOT / "tests/startup"  # on PYTHONPATH, it puts off garbage collection

# torchrun, with its slow imports done before it forks the ranks.
_FORKING_TORCHRUN = """
import gc, torch._dynamo, torch.distributed.run, qcomm.cli, qcomm.cpu.codec
gc.freeze()
torch.distributed.run.main()
"""


def freeze_imports():
    """Undo `QUICK_START` in a process that runs tests, once its imports are done.

    Frozen objects are left out of later collections, and of `gc.get_objects()`.
    """
    gc.collect()
    gc.freeze()
    gc.set_threshold(700)


def start(*args, cwd=ROOT, **environment):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("QCOMM_", "TRITON_I"))}
    path = os.pathsep.join(map(str, (ROOT, QUICK_START)))
    return subprocess.Popen(
        [sys.executable, *map(str, args)],
        env={**inherited, "PYTHONPATH": path, **environment},
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def finish(process, status=0):
    """Return the (stdout, stderr) of a process, which must end with `status`."""
    try:
        out, err = process.communicate(timeout=280)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)  # also ends any ranks that it started
    assert process.returncode == status, out + err
    return out, err


def python(*args, status=0, **options):
    return finish(start(*args, **options), status)


def torchrun(*args, ranks=2, forked=False, **options):
    """Run a script on loopback.

    `forked` ranks share one import of torch, but skip Python's usual exit. It is ignored on a GPU,
    since CUDA does not survive a fork.
    """
    launcher = ["-m", "torch.distributed.run"]
    if forked and not torch.cuda.is_available():
        launcher = ["-c", _FORKING_TORCHRUN, "--start-method=fork", "--run-path"]
        options["OMP_NUM_THREADS"] = "1"  # torchrun sets this too late, after torch has read it
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return python(*launcher, f"--nproc-per-node={ranks}", *rendezvous, *args, **options)


def on_two_nodes(folder, *args):
    """Run `python -m qcomm` on four ranks, with the even and the odd ones on different nodes."""
    script = folder / "on_two_nodes.py"
    script.write_text(
        "import os, runpy\n"
        "os.environ['QCOMM_NODE'] = 'ab'[int(os.environ['RANK']) % 2]\n"
        "runpy.run_module('qcomm', run_name='__main__')\n"
    )
    return torchrun(script, *args, ranks=4, forked=True)
