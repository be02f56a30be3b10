"""Threads, the disk cache, forks, and processors other than this one."""

import itertools
import re
import shutil
import threading
from pathlib import Path

import pytest
import torch

import qcomm
from qcomm.codec import ops
from qcomm.cpu import threads
from tests.programs import ROOT, finish, python, start


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("format", ["int8:group_size=30", "mx4:stochastic_casting=true"])
def test_threads_give_the_same_bytes(three_threads, format):
    x = torch.randn(1001, 1703).t()
    size = 1703 * qcomm.encoded_size(1001, format)

    def results():
        payload, residual = torch.empty(size, dtype=torch.uint8), torch.ones(x.numel())
        ops.encode(x, payload, format, 1001, 1.0, residual, None, torch.tensor(1))
        ops.decode(payload, decoded := torch.empty_like(x), format, 1001)
        return payload, residual, decoded

    threaded = results()
    torch.set_num_threads(1)
    assert all(map(torch.equal, threaded, results()))


@pytest.mark.parametrize(("values", "shares"), [(100_000, 1), (10**7, 3)])
def test_only_large_work_is_shared(three_threads, values, shares):
    calls, together = [], threading.Barrier(shares, timeout=60)

    def task(*span):
        together.wait()
        calls.append((*span, threading.get_ident()))

    threads.run(task, 10, values)
    assert [item for first, last, _ in sorted(calls) for item in range(first, last)] == [*range(10)]
    assert len({thread for *_, thread in calls} | {threading.get_ident()}) == shares


def test_an_error_on_any_thread_reaches_the_caller(three_threads):
    with pytest.raises(ZeroDivisionError):
        threads.run(lambda first, last: 1 / (last - 10), 10, 10**7)


ROUND_TRIP = """
import sys, torch, qcomm
def round_trip(format, numel=64):
    x = torch.ones(numel)
    assert torch.equal(qcomm.decode(qcomm.encode(x, format), format), x)
"""


def test_a_forked_worker_and_an_exit_handler_have_threads():
    script = f"""{ROUND_TRIP}
import atexit, multiprocessing
torch.set_num_threads(2)
x = torch.ones(2**21)
expected = bytes(qcomm.encode(x, "mx4")[-17:].tolist())
def work():  # torch's own thread pool does not survive a fork, so this calls no parallel op
    assert bytes(qcomm.encode(x, "mx4")[-17:].tolist()) == expected
    round_trip("int8")
    print("worked", flush=True)
worker = multiprocessing.get_context("fork").Process(target=work)
worker.start()
worker.join(100)
worker.kill()
atexit.register(work)
"""
    assert python("-W", "error:qcomm", "-c", script)[0] == "worked\n" * 2


def test_ranks_that_start_together_share_a_cold_cache(tmp_path):
    script = f"""{ROUND_TRIP}
import multiprocessing, numba
FORMATS = ["mx4", "int8", "bf16", "mxfp8"]
def rank(index):
    for format in FORMATS[index % 4 :] + FORMATS[: index % 4]:
        round_trip(format)
fork = multiprocessing.get_context("fork")
ranks = [fork.Process(target=rank, args=(index,)) for index in range(int(sys.argv[1]))]
[each.start() for each in ranks]
[each.join() for each in ranks]
sys.exit(any(each.exitcode for each in ranks))
"""
    options = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_DEBUG_CACHE": "1"}
    cold, _ = python("-u", "-W", "error:qcomm", "-c", script, 8, **options)
    assert cold.count("data saved") == len(list(tmp_path.rglob("*.nbc"))) > 0  # no repeats
    warm, _ = python("-W", "error:qcomm", "-c", script, 1, **options)
    assert "data loaded" in warm
    assert "saved" not in warm


def flip_a_bit_of_machine_code(stored):
    place = stored.index(b"\x7fELF" if b"\x7fELF" in stored else b"\xcf\xfa\xed\xfe") + 80
    return stored[:place] + bytes([stored[place] ^ 1]) + stored[place + 1 :]


DAMAGE = [
    (".nbc", lambda stored: stored[:100]),  # truncated, as by a full disk
    (".nbc", flip_a_bit_of_machine_code),  # the file still unpickles
    (".nbc", lambda stored: b"cno_such_module\nname\n."),  # raises ImportError
    (".nbi", lambda stored: b""),
    (".nbi", lambda stored: stored[:-20]),
    (".nbi", lambda stored: stored.replace(b".1.nbc", b"/1.nbc")),  # names a missing folder
]


def test_a_damaged_kernel_is_compiled_again_once(tmp_path):
    def saved():
        script = f"{ROUND_TRIP}round_trip('mx4')\nround_trip('int8')"
        options = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_DEBUG_CACHE": "1"}
        log, _ = python("-W", "error:qcomm", "-c", script, **options)
        return sorted(map(Path, re.findall(r"data saved to '(.*)'", log)))

    kernels = saved()
    assert len(kernels) >= len(DAMAGE)
    for kernel, (suffix, damage) in zip(kernels, itertools.cycle(DAMAGE)):
        file = kernel if suffix == ".nbc" else kernel.with_suffix("").with_suffix(suffix)
        file.write_bytes(damage(file.read_bytes()))
    assert saved() == kernels
    assert saved() == []


def test_an_install_with_nowhere_to_write(tmp_path):
    # Root ignores permissions, so a plain file takes the place of each cache folder.
    package = tmp_path / "qcomm"
    shutil.copytree(ROOT / "qcomm", package, ignore=shutil.ignore_patterns("__pycache__"))
    for file in package.rglob("__init__.py"):
        file.with_name("__pycache__").touch()
    (tmp_path / "home").touch()
    blocked = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(tmp_path / "home"))
    script = f"{ROUND_TRIP}round_trip('mx4')\nprint(qcomm.__file__)"
    output, _ = python("-W", "error:qcomm", "-c", script, cwd=tmp_path, **blocked)
    assert output.startswith(str(package))
    assert not list(tmp_path.rglob("*.nb?"))


def test_editing_any_source_of_a_kernel_changes_its_name_on_disk(tmp_path):
    package = tmp_path / "qcomm"
    shutil.copytree(ROOT / "qcomm", package, ignore=shutil.ignore_patterns("__pycache__"))
    script = """
import pathlib, sys, qcomm.cpu.codec, qcomm.cpu.lossless, qcomm.cpu.norm
from qcomm.cpu import jit
places = ("qcomm.cpu", "qcomm.formats", "qcomm.ref.segment_table")
loaded = [module for name, module in sys.modules.items() if name.startswith(places)]
seen = {jit._fingerprint()}
for module in loaded:
    assert pathlib.Path(module.__file__).is_relative_to(pathlib.Path.cwd())
    with open(module.__file__, "a") as file:
        file.write("# edited")
    seen.add(jit._fingerprint.__wrapped__())
print(len(loaded), len(seen) - 1)
"""
    edits, changes = map(int, python("-c", script, cwd=tmp_path)[0].split())
    assert edits == changes > 20


def test_other_processors_give_the_same_bytes():
    """Compile for processors with fewer features, where the kernels take other branches."""
    on_cpu = "(cpu or lossless) and not torchao"
    codecs = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", on_cpu]
    codecs += ["tests/codecs/test_parity.py", "tests/codecs/test_bytes.py"]
    lossless = ("every_kind_of_group", "every_number_of_changed_words", "checksums_of_any_length")
    codecs += [f"tests/lossless/test_kernels.py::test_{name}" for name in lossless]
    norms = "tests/cli/test_check.py::test_sound_kernels_pass"
    processes = [start(*codecs, norms, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="")]
    # On a processor that stops at AVX2, the rest of the suite already takes AVX2's branches.
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        features = "+avx2,+fma,+f16c,+bmi2"
        processes.append(start(*codecs, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES=features))
    for process in processes:
        assert " passed" in finish(process)[0]
