"""What the report runs, the most important first."""

import math
import shutil
import sys

from benchmarks.gpu_report.tasks import Command, Skipped, Suite

# Steps in one tuple run side by side. A benchmark has the machine to itself.
ORDER = (
    ("default",),  # whether what users run is right
    ("speed",),  # and how fast it is
    ("nccl",),
    ("host",),
    ("check",),
    ("kernels",),
    ("norms",),
    ("memcheck", "rank-tests", "kernel-tests"),  # the long tail, which compiles about 800 kernels
)
STEPS = [step for stage in ORDER for step in stage]

_RANKS = 4  # the most that `qcomm check` starts
_COMPILING = 150  # seconds for torch.compile's rivals, in a benchmark of kernels
_FORMATS = 6  # in one command, since the end of a part wastes the command that it stops


def stages(only, device, gpus):
    tasks = _tasks(device, gpus)
    return [{step: tasks[step] for step in stage if step in only} for stage in ORDER]


def _tasks(device, gpus):
    # Deferred, since these import torch.
    from benchmarks.kernels.rivals import NORMS
    from qcomm.formats import format_names
    from qcomm.metrics.advice import DEFAULT_SCHEDULE

    def checks(cores, *parts):
        return [Command(f"check {part}", _check(device, part), cores) for part in parts]

    def timed(name, *only, compiler="inductor" if device == "cuda" else "aot_eager"):
        options = [f"--device={device}", f"--compiler={compiler}", *["--mib=1"] * (device == "cpu")]
        options += [f"--compile-seconds={_COMPILING}", "--only", *only]
        return Command(name, _python("benchmarks.kernels", *options), cores=math.inf)

    names = format_names()
    batches = [names[at : at + _FORMATS] for at in range(0, len(names), _FORMATS)]
    sample = ["--one-in=10"] * (device == "cpu")
    folders = [
        f"tests/{name}" for name in ("collectives", "integrations", "interception", "metrics")
    ]
    kernels = ["tests/codecs", "tests/triton_backend/test_lossless.py"]
    kernels += ["tests/lossless/test_payloads.py", "tests/norm"]
    kernels += ["-k", "cpu" if device == "cpu" else "triton", "--batch=4"]
    return {
        "default": checks(_RANKS, "hooks", "weights", "collectives", "lossless"),
        "speed": [timed("speed", "hook", *DEFAULT_SCHEDULE.values(), "lossless", compiler="none")],
        "nccl": [_beside_nccl(gpus)],
        "host": [Command("host", _python("benchmarks.host", f"--device={device}"))],
        "check": checks(_RANKS, "sanitizer", "graphs") + checks(1, "formats", "compile", "norms"),
        "kernels": [timed(f"kernels {some[0]} to {some[-1]}", *some) for some in batches],
        "norms": [timed("norms", *NORMS)],
        "memcheck": [_memcheck(device)],
        "rank-tests": [Suite("rank-tests", [*folders, "-m", "on_device", *sample], cores=2)],
        "kernel-tests": [Suite("kernel-tests", [*kernels, *sample])],
    }


def _python(*words):
    return [sys.executable, "-m", *words]


def _check(device, *parts):
    return _python("qcomm", "check", f"--device={device}", "--only", *parts)


def _beside_nccl(gpus):
    if gpus < 2:
        return Skipped("nccl", "timing a collective needs 2 GPUs or more")
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = _python("torch.distributed.run", f"--nproc-per-node={gpus}", *loopback)
    return Command("nccl", [*torchrun, "-m", "qcomm", "bench", "--factor=8"], is_all_table=True)


def _memcheck(device):
    """Without torch's cache, each tensor has bounds of its own."""
    if device == "cpu":
        return Skipped("memcheck", "it needs a GPU")
    if not (tool := shutil.which("compute-sanitizer")):
        return Skipped("memcheck", "compute-sanitizer is not on PATH")
    options = ["--tool=memcheck", "--error-exitcode=1", "--print-limit=5", "--padding=256"]
    options += ["--report-api-errors=no", "--target-processes=application-only"]
    command = [tool, *(word for option in options for word in option.split("="))]
    return Command(
        "memcheck",
        command + _check(device, "norms", "formats"),
        environment={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        unsupported="Device not supported",
    )
