"""`qcomm report` on what trainers put into one `torch.save`."""

import argparse
import collections
import dataclasses
import datetime
import enum
import functools
import itertools
import os
import subprocess
import sys
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from qcomm.cli.checkpoints import Checkpoint
from qcomm.cli.checkpoints.pickles import torch_load
from qcomm.cli.checkpoints.reading import BadFile
from qcomm.cli.errors import UsageError
from tests.metrics.truth import NeedsCode

pytestmark = pytest.mark.usefixtures("in_a_fresh_folder")

A, B, C = (torch.randn(5, 40, generator=torch.Generator().manual_seed(n)) for n in range(3))
SAVES = {
    "default": torch.save,
    "protocol 5": functools.partial(torch.save, pickle_protocol=5),
    "old": functools.partial(torch.save, _use_new_zipfile_serialization=False),
}
each_save = pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)
Pair = collections.namedtuple("Pair", "left right")


class Stage(enum.Enum):
    FIT = "fit"


class Settings(dict):
    """A dict subclass, like Lightning's AttributeDict."""

    class Nested:
        pass


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


class Tagged(torch.Tensor):
    pass


@each_save
def test_what_a_trainer_saves_beside_the_weights_is_named(measures, save):
    extras = {
        "args": argparse.Namespace(lr=0.1, out=Path("runs")),
        "out": Path("runs"),
        "best": np.float64(0.5),
        "stage": Stage.FIT,
        "hparams": Settings(depth=2, inner=Settings.Nested()),
        "took": datetime.timedelta(1),
        "stat": os.stat("."),
        "loss": nn.functional.mse_loss,
        "rng": np.random.default_rng(0).integers(9, size=4),
    }
    save({"state_dict": {"w": A}, **extras}, "last.ckpt")
    assert measures({"state_dict.w": A}, "last.ckpt")["skipped"] == {
        "args": "Namespace",
        "out": type(Path()).__name__,
        "best": "NumPy scalar",
        "stage": "Stage",
        "hparams": "Settings",
        "took": "timedelta",
        "stat": "stat_result",
        "loss": "class or function",
        "rng": "int64",
    }


@each_save
def test_tensors_inside_classes_that_are_not_installed(measures, save, monkeypatch):
    module = types.ModuleType("my_trainer")
    module.Average = type("Average", (), {"__module__": "my_trainer"})
    average = module.Average()
    average.decay, average.shadow, average.owner = 0.99, [A, B], average
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "my_trainer", module)
        save({"ema": average}, "a.ckpt")
    Path("my_trainer.py").write_text("open('ran', 'w')")  # importing it would run code too
    monkeypatch.syspath_prepend(".")
    result = measures({"ema.shadow.0": A, "ema.shadow.1": B}, "a.ckpt")
    assert result["skipped"] == {"ema.owner": "repeat: ema"}


class Calls:
    def __init__(self, function, *args):
        self.reduced = function, args

    def __reduce__(self):
        return self.reduced


@each_save
def test_a_files_code_does_not_run(measures, save):
    calls = [
        (exec, "open('ran', 'w')"),
        (subprocess.call, ["touch", "ran"]),
        (torch.save, 1, "ran"),
    ]
    save({"w": A, "a": NeedsCode(), "b": [Calls(*call) for call in calls]}, "a.ckpt")
    measures({"w": A}, "a.ckpt")
    assert not Path("ran").exists()
    torch.load("a.ckpt", weights_only=False)
    Path("ran").unlink()  # this fails unless the file does hold code


def test_classes_that_were_saved_with_their_code(measures):
    class Local:
        def __setstate__(self, state):
            Path("ran").touch()

    local = Local()
    local.w = A
    torch.save({"local": local}, "a.pt", pickle_module=pytest.importorskip("cloudpickle"))
    measures({"local.w": A}, "a.pt")


@pytest.mark.filterwarnings("ignore:.*torch.jit.script", "ignore:.*torch.jit.save")
def test_the_unpickler_itself_never_hands_a_program_to_torchscript():
    torch.jit.script(nn.ReLU()).save("a.pt")
    with pytest.raises(BadFile, match="TorchScript"):
        torch_load(Path("a.pt"))


@each_save
def test_a_whole_model_has_the_names_of_its_state_dict(measures, save):
    model = nn.Sequential(nn.Linear(40, 3), nn.Sequential(nn.BatchNorm1d(3)))
    for tensor in model[1].parameters():
        nn.init.normal_(tensor)
    model(A)
    save(model, "model.pt")
    expected = model.state_dict()
    del expected["1.0.num_batches_tracked"]
    assert measures(expected, "model.pt")["skipped"] == {"1.0.num_batches_tracked": "int64"}


@each_save
def test_tensors_in_odd_places(measures, save):
    parameter, key, member = nn.Parameter(A.clone()), B * 2, C * 2
    parameter.main_grad = B
    root = {
        "p": parameter,
        "state": {key: {"m": C}, Stage.FIT: A, (1, None): B * 3},
        "set": {member},
        "tagged": (A * 4).as_subclass(Tagged),
        "lazy": torch.complex(A, C).conj().imag,
    }
    save(root, "a.pt")
    result = measures(
        {"p": A, "state.0.m": C, "state.Stage('fit')": A, "state.(1, None)": B * 3}
        | {"tagged": A * 4, "lazy": -C, "unnamed.0": B, "unnamed.1": key}
        | {"unnamed.2" if save is SAVES["protocol 5"] else "set.0.0": member},
        "a.pt",
    )
    assert result["totals"]["mx4"]["numel"] == 9 * A.numel()


@each_save
def test_numpy_arrays_inside_a_checkpoint(measures, save):
    cube = A.reshape(5, 8, 5)
    arrays = {
        "c": A.numpy(),
        "fortran": np.asfortranarray(B.numpy()),
        "big": C.numpy().astype(">f8"),
        "turned": cube.numpy().transpose(1, 0, 2),
        "objects": np.array([None, {"x": B * 2}]),
    }
    save(arrays, "a.pt")
    expected = {"c": A, "fortran": B, "big": C, "turned": cube.transpose(0, 1)}
    assert not measures(expected | {"objects.1.x": B * 2}, "a.pt")["skipped"]


@pytest.mark.filterwarnings("ignore")
def test_tensors_that_cannot_be_measured_are_named_and_counted(measures, report):
    odd = {
        "ids": torch.arange(3),
        "more": torch.arange(3),
        "coo": A.to_sparse(),
        "csr": A.to_sparse_csr(),
        "q": torch.quantize_per_channel(A, torch.ones(5), torch.zeros(5).long(), 0, torch.qint8),
        "meta": A.to("meta"),
        "nested": torch.nested.nested_tensor([A, B[:2]]),
        "jagged": torch.nested.nested_tensor([A, B[:2]], layout=torch.jagged),
        "complex": torch.complex(A, B),
        "fp4": torch.zeros(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
    }
    fp8 = A.to(torch.float8_e4m3fn)
    torch.save({"epoch": 1, "fp8": fp8, **odd}, "a.pt")
    kinds = "int int64 int64 sparse_coo sparse_csr qint8 meta nested nested complex64"
    assert measures({"fp8": fp8}, "a.pt")["skipped"] == dict(
        zip(["epoch", *odd], [*kinds.split(), "float4_e2m1fn_x2"], strict=True)
    )
    torch.save({"epoch": 1, "w": A, "none": A[:0], **odd}, "a.pt")
    assert (
        "Skipped: ids (int64), more (int64), coo (sparse_coo), csr (sparse_csr), q (qint8) and 6 "
        "more; in all 2 int64, 1 sparse_coo, 1 sparse_csr, 1 qint8, 1 meta, 2 nested, 1 complex64, "
        "1 float4_e2m1fn_x2, 1 int\nEmpty: none\n"
    ) in report("a.pt", "--formats", "int8").out


def test_tied_tensors_keep_both_names_and_a_repeated_dict_is_said(measures):
    weights = {"embed": A, "head": A}
    torch.save({"model": weights, "ema": weights}, "a.pt")
    result = measures({"model.embed": A, "model.head": A}, "a.pt")
    assert result["skipped"] == {"ema": "repeat: model"}


WRAPPERS = [
    list,
    tuple,
    collections.deque,
    lambda values: dict(enumerate(values)),
    lambda values: Settings(zip(map(str, itertools.count()), values, strict=False)),
    lambda values: collections.defaultdict(list, enumerate(values)),
    lambda values: collections.Counter(dict(enumerate(values))),
    lambda values: collections.OrderedDict(zip([1, "1", "1'"], values, strict=False)),
    lambda values: argparse.Namespace(first=values[0], rest=values[1:]),
    lambda values: Pair(values[0], values[1:]),
    lambda values: functools.partial(print, *values),
    Slotted,
]
TREES = st.recursive(
    st.sampled_from(["tensor", "tensor", 1.5, None, Path("x"), np.float32(1)]),
    lambda trees: st.tuples(st.sampled_from(WRAPPERS), st.lists(trees, min_size=1, max_size=3)),
    max_leaves=12,
)


@given(st.lists(TREES, min_size=3, max_size=3), st.sampled_from(list(SAVES)))
def test_every_tensor_is_read_once_however_it_is_nested(trees, save):
    numbers = itertools.count()

    def build(tree):
        if isinstance(tree, tuple):
            return tree[0](list(map(build, tree[1])))
        return torch.tensor(float(next(numbers))) if isinstance(tree, str) else tree

    SAVES[save](list(map(build, trees)), "a.pt")
    read = {name: x.item() for name, x in Checkpoint([Path("a.pt")]) if torch.is_tensor(x)}
    assert sorted(read.values()) == list(range(next(numbers)))
    assert not [name for name in read if name.startswith("unnamed")]


def test_a_file_that_was_zipped_again_with_compression(measures):
    torch.save({"w": A, "zeros": B.relu()}, "a.pt")
    with zipfile.ZipFile("a.pt") as old, zipfile.ZipFile("b.pt", "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    measures({"w": A, "zeros": B.relu()}, "b.pt")


def test_a_hole_in_the_data_is_found_unless_there_are_no_checksums(measures, refusal):
    torch.save(A, "a.pt")
    Path("a.pt").write_bytes(Path("a.pt").read_bytes().replace(A[2].numpy().tobytes(), bytes(160)))
    assert "damaged (Bad CRC" in refusal("a.pt")
    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        torch.save(A, "a.pt")
    measures({"tensor": A}, "a.pt")


@pytest.mark.parametrize("save", [*SAVES.values(), lambda x, file: np.save(file, x.numpy())])
def test_several_saves_in_one_file_are_refused(refusal, save):
    with open("a", "wb") as file:
        save(A, file)
        save(B, file)
    assert "a holds several saves end to end" in refusal("a")


@pytest.mark.parametrize("value", ["1", "True"])
def test_where_torch_is_told_to_load_only_weights(measures, refusal, monkeypatch, value):
    monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", value)
    torch.save({"w": A}, "a.pt")
    measures({"w": A}, "a.pt")
    torch.save({"w": A, "out": Path()}, "a.pt")
    assert "TORCH_FORCE_WEIGHTS_ONLY_LOAD forbids; unset it" in refusal("a.pt")


def test_a_file_large_enough_to_be_opened_again_gives_each_tensor():
    tensors = {f"w{n}": torch.full((5 << 20,), float(n)) for n in range(4)}
    torch.save(argparse.Namespace(**tensors), "a.pt")
    read = dict(Checkpoint([Path("a.pt")]))
    torch.testing.assert_close(read, tensors, rtol=0, atol=0)


def test_a_file_that_is_saved_again_meanwhile_is_refused():
    torch.save([A, B], "last.ckpt")
    entries = iter(Checkpoint([Path("last.ckpt")]))
    next(entries)
    torch.save([A, B, C], "new.ckpt")
    os.replace("new.ckpt", "last.ckpt")
    with pytest.raises(UsageError, match=r"last\.ckpt changed while it was read"):
        next(entries)
