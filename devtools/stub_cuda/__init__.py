"""Run torch's CUDA code without a GPU, over stubs of the CUDA runtime, the driver and NCCL.

torch's allocator, streams, futures and process groups are real, and so are Triton's compiler and
launcher. Kernels compute nothing, and the process is rank 0 among peers that always agree with it.
"""

import contextlib
import ctypes
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

_HERE = Path(__file__).parent
_EVERYTHING = ("driver.c", "log.c", "nccl.c", "runtime.c", "streams.c", "unmodelled.c")
_ONLY_NCCL = ("nccl.c", "real_gpu.c")


def obstacle(*, real_gpu: bool = False) -> str | None:
    """Why the stubs cannot run here, if they cannot. With `real_gpu`, only NCCL is a stub."""
    if sys.platform != "linux":
        return f"the CUDA stubs need Linux, not {sys.platform}"
    if real_gpu:
        shared = "libnccl.so" in Path("/proc/self/maps").read_text()
        return None if shared else f"torch {torch.__version__} has no shared NCCL to stand in for"
    if not (torch.version.cuda or "").startswith("13.") or not _headers():
        return (
            f"the CUDA stubs need a CUDA 13 build of torch from PyPI, not torch {torch.__version__}"
        )
    return None


@contextlib.contextmanager
def environment(*, real_gpu: bool = False) -> Iterator[dict[str, str]]:
    """Build the stubs, and give the environment of a process that runs over them."""
    if reason := obstacle(real_gpu=real_gpu):
        raise RuntimeError(reason)
    variables = {**os.environ, "OMP_NUM_THREADS": "1"}
    variables.pop("TRITON_INTERPRET", None)
    with tempfile.TemporaryDirectory() as folder:
        if real_gpu:
            library = _build(Path(folder, "libstub_nccl.so"), _ONLY_NCCL, [])
        else:  # one library stands in for all, under the name that Triton asks for
            library = _build(Path(folder, "libcuda.so.1"), _EVERYTHING, _headers())
            variables.pop("PYTORCH_ALLOC_CONF", None)
            variables |= {
                "CUDA_VISIBLE_DEVICES": "0",  # torch may count a machine's real GPUs through NVML
                "TRITON_LIBCUDA_PATH": folder,
                "PYTORCH_NVML_BASED_CUDA_CHECK": "0",
                "PYTORCH_CUDA_ALLOC_CONF": "backend:native",
            }
        yield {**variables, "LD_PRELOAD": f"{library} {os.environ.get('LD_PRELOAD', '')}".strip()}


def is_stub(function: str) -> bool:
    """Whether this process has the stubs, and one of them is `function`."""
    process = ctypes.CDLL(None)
    if not hasattr(process, "stub_log"):
        return False
    return hasattr(ctypes.CDLL(os.environ["LD_PRELOAD"].split()[0]), function)


def counter(name: str) -> ctypes.c_int:
    """One of the stubs' integers, such as `driver_launches`; stubs.h lists them."""
    return ctypes.c_int.in_dll(ctypes.CDLL(None), f"stub_{name}")


def be_rank_0(ranks: int) -> None:
    """Make the default NCCL group. Leave with `os._exit`, since its teardown waits for peers."""
    if not is_stub("ncclAllReduce"):
        raise RuntimeError("NCCL is real here; start this process in `stub_cuda.environment()`")
    if is_stub("cudaMalloc"):
        torch.backends.cudnn.enabled = False  # it has no stub
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=ranks)


def _headers() -> list[Path]:
    """Structures must be those of torch's own CUDA. Triton has the headers that they include."""
    runtime = Path(torch.__file__).parent.parent / "nvidia/cu13/include"
    triton = importlib.util.find_spec("triton")
    if not (triton and triton.origin and (runtime / "driver_types.h").exists()):
        return []
    return [runtime, Path(triton.origin).parent / "backends/nvidia/include"]


def _build(library: Path, sources: tuple[str, ...], headers: list[Path]) -> Path:
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not compiler:
        raise RuntimeError(
            "the CUDA stubs need a C compiler, as Triton does; install gcc or set CC"
        )
    options = ["-std=gnu11", "-O1", "-Wall", "-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
    options += [f"-isystem{folder}" for folder in headers]
    files = [str(_HERE / source) for source in sources]
    subprocess.run([compiler, *options, *files, "-o", str(library)], check=True)
    return library
