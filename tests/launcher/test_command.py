"""`qcomm run` as a user types it."""

import json
import re
import signal
import sys
import textwrap

import pytest

from qcomm.cli import main
from tests.programs import QUICK_START, ROOT, finish, python, start

RUN = ("-m", "qcomm", "run")

JOB = """
import os, sys, torch, torch.distributed as dist
import torch.multiprocessing
from torch.distributed import init_process_group

def train(rank, store):
    os.environ["QCOMM_NODE"] = "ab"[rank]
    assert "qcomm" not in sys.modules
    init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(512, 512, bias=False))
    for _ in range(3):
        model(torch.randn(8, 512)).sum().backward()
    dist.destroy_process_group()

import torch._dynamo, torch.distributed.fsdp, numba  # once for both ranks
torch.multiprocessing.start_processes(train, (sys.argv[1],), 2, start_method="fork")
print("done")
"""


def test_it_reaches_the_ranks_that_a_child_starts(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    command = ["sh", "-c", 'exec "$@"', "sh", sys.executable, "job.py", tmp_path / "store"]
    out, err = python(*RUN, "--format", "rot4", *command, cwd=tmp_path, TMPDIR=str(tmp_path))
    attached, saved = (line for line in err.splitlines() if line.startswith("qcomm"))
    assert (out, attached) == (
        "done\n",
        "qcomm: hooked Linear under DDP, with 2 ranks on 2 nodes. Gradients travel as rot4.",
    )
    # 3 steps of 512 * 512 values, in 16 bits against 4.25 and a byte for each row and column.
    assert saved == (
        "qcomm: rank 0 saved 1.15 MB. qcomm sent 421 kB to other nodes, where plain bf16 at its "
        "best sends 1.57 MB: 3.74 times fewer bytes. With about 524 kB that torch sent exactly, "
        "mostly in broadcast, that is 2.22 times fewer."
    )
    assert not list(tmp_path.glob("qcomm-run-*"))


REPORT = """
import json, signal, subprocess, sys, time, sitecustomize
heavy = sorted({"torch", "qcomm", "typing"} & sys.modules.keys() - sitecustomize.before)
print(json.dumps([sys.argv[1:], heavy, sitecustomize.runs, sys.path]), flush=True)
signal.signal(signal.SIGUSR1, lambda *_: sys.exit(37))
print("ready", flush=True)
time.sleep(200)
"""


def test_arguments_signals_status_and_the_users_sitecustomize_pass_through(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import builtins, sys\n"
        "before = set(sys.modules)\n"
        "runs = builtins.runs = getattr(builtins, 'runs', 0) + 1\n"
    )
    words = ["--format", "--profile", "-h", "--", "", "two words", "$HOME", "é"]
    path = f"{tmp_path}:{ROOT}"
    plain = start("-c", REPORT, *words, PYTHONPATH=path)
    launched = start(*RUN, "--", sys.executable, "-c", REPORT, *words, PYTHONPATH=path)
    reports = []
    for process in (plain, launched):
        reports.append(json.loads(process.stdout.readline()))
        assert process.stdout.readline() == "ready\n"
        process.send_signal(signal.SIGUSR1)
        assert finish(process, status=37) == ("", "")
    assert reports[0][:3] == [words, [], 1]
    assert reports[1] == reports[0]


def test_it_says_why_nothing_was_compressed_and_leaves_sigpipe_alone(tmp_path):
    script = textwrap.dedent(f"""
        grep SigIgn /proc/self/status
        exec {sys.executable} -c "import torch"
    """)
    out, err = python(*RUN, "sh", "-c", script, PYTHONPATH=f"{ROOT}:{QUICK_START}")
    assert not int(out.split()[1], 16) & 1 << signal.SIGPIPE - 1
    assert "no process on this machine was seen to call init_process_group" in err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "COMMAND is missing"),
        (["--format", "rot9", "true"], "--format: .*rot9"),
        (["--format", "", "true"], "--format: "),
        (["no such program"], "cannot run 'no such program': No such file.*check its name"),
        (["absent.py"], "cannot run 'absent.py'.*put torchrun or python before a script"),
    ],
)
def test_bad_input_is_refused(capsys, words, message):
    before = signal.getsignal(signal.SIGPIPE)
    assert main(["run", *words]) == 2
    assert re.match(f"qcomm run: {message}", capsys.readouterr().err)
    assert signal.getsignal(signal.SIGPIPE) == before
