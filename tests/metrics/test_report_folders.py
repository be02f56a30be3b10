"""`qcomm report` on several files, Hugging Face's folders and distributed checkpoints."""

import argparse
import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from tests.metrics.truth import NeedsCode

pytestmark = [
    pytest.mark.usefixtures("in_a_fresh_folder"),
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]

WEIGHTS = {
    name: torch.randn(7, 41, generator=torch.Generator().manual_seed(seed))
    for seed, name in enumerate("abcd")
}
A, B, C, D = WEIGHTS.values()


def test_several_files_and_names_that_collide(measures):
    torch.save({"w": A, "first": B}, "1.pt")
    torch.save({"w": C, "1.pt:w": D}, "2.pt")
    expected = {"1.pt:w": A, "first": B, "2.pt:w": C, "1.pt:w'": D}
    result = measures(expected, "1.pt", "2.pt", str(Path("1.pt").absolute()))
    assert (result["file"], result["files"]) == ("1.pt", ["1.pt", "2.pt"])
    measures(expected, ".")


def test_a_bad_file_among_several_is_refused_before_measuring(refusal):
    torch.save(A, "1.pt")
    assert "cannot read 2.pt" in refusal("1.pt", "2.pt")


def save_shards(safe=True):
    """Save into the folder "model", as transformers does, and return the index and shards."""
    hub = pytest.importorskip("huggingface_hub")
    Path("model").mkdir(exist_ok=True)
    hub.save_torch_state_dict(
        WEIGHTS, "model", max_shard_size=2 * A.nbytes, safe_serialization=safe
    )
    Path("model/config.json").write_text('{"model_type": "gpt2"}')
    stem, suffix = ("model", "safetensors") if safe else ("pytorch_model", "bin")
    names = f".{suffix}.index.json", f"-00001-of-00002.{suffix}", f"-00002-of-00002.{suffix}"
    return [Path("model", stem + name) for name in names]


both_kinds = pytest.mark.parametrize("safe", [True, False], ids=["safetensors", "bin"])


@both_kinds
def test_shards_by_folder_index_or_name(measures, report, safe):
    index, *shards = map(str, save_shards(safe))
    result = measures(WEIGHTS, "model")
    assert (result["files"], result["not_read"]) == (shards, {"model/config.json": "no checkpoint"})
    assert report("model").out.startswith("model (2 files): 4 tensors")
    for paths in ([index], shards, [*shards, index]):
        assert measures(WEIGHTS, *paths)["not_read"] == {}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_saved_on_windows(measures, encoding):
    index, *_ = save_shards()
    index.write_text(index.read_text(), encoding, newline="\r\n")
    measures(WEIGHTS, "model")


def test_the_hubs_cache_of_links(measures):
    Path("blobs").mkdir()
    for number, path in enumerate(save_shards()):
        path.symlink_to(path.rename(f"blobs/{number}").absolute())
    measures(WEIGHTS, "model")
    measures(WEIGHTS, "model/model.safetensors.index.json")


@both_kinds
def test_one_shard_alone_says_that_there_are_others(measures, report, safe):
    _, first, second = save_shards(safe)
    measures({"a": A, "b": B}, str(first))
    line = f"Not read (another shard; pass the folder): {second.name}\n"
    assert line in report(str(first)).out


@both_kinds
def test_a_missing_or_truncated_shard_is_refused(refusal, safe):
    index, _, second = save_shards(safe)
    second.write_bytes(second.read_bytes()[:-9])
    assert f"{second} is truncated" in refusal("model")
    second.unlink()
    assert f"{index} names {second.name}, missing" in refusal("model")
    index.unlink()
    assert f"lacks {second.name}" in refusal("model")


def test_an_index_that_does_not_match_its_shards(measures, refusal):
    index, first, _ = save_shards()
    shards = json.loads(index.read_text())["weight_map"]
    index.write_text(json.dumps({"weight_map": shards | {"e": first.name}}))
    assert f"{first} lacks e, which {index} puts there" in refusal("model")
    del shards["a"]
    index.write_text(json.dumps({"weight_map": shards}))
    measures(WEIGHTS, "model")


@pytest.mark.parametrize(
    ("text", "message"), [('{"weight_map": {"a', "is truncated"), ("[]", 'has no "weight_map"')]
)
def test_a_damaged_index_is_refused(refusal, text, message):
    index, *_ = save_shards()
    index.write_text(text)
    assert f"{index} {message}" in refusal("model")


def test_every_file_of_a_trainers_folder_is_read_or_named(measures):
    twins, (index, first, _) = save_shards(safe=False), save_shards()
    stale = shutil.copy(first, "model/model-00001-of-00003.safetensors")
    torch.save({"state": {0: {"exp_avg": B}}}, "model/optimizer.pt")
    torch.save(argparse.Namespace(lr=1), "model/training_args.bin")
    torch.save({"best": C}, "model/best.pth.tar")
    Path("model/next.pt.tmp").write_bytes(Path("model/optimizer.pt").read_bytes()[:99])
    Path("model/._optimizer.pt").write_bytes(b"\0\5\x16\7 macOS's attributes")
    Path("model/onnx").mkdir()
    assert measures(WEIGHTS | {"state.0.exp_avg": B, "best": C}, "model")["not_read"] == {
        stale: "the index does not name it",
        "model/config.json": "no checkpoint",
        "model/._optimizer.pt": "no checkpoint",
        "model/next.pt.tmp": "unreadable; name it to see why",
        "model/onnx": "a folder; name it to read it",
        **dict.fromkeys(map(str, twins), "the same model is here as safetensors"),
    }
    assert measures(WEIGHTS, str(index))["not_read"] == {stale: "the index does not name it"}


def test_a_folder_of_checkpoints_names_them(refusal):
    Path("run/step-100").mkdir(parents=True)
    assert "run has no file of tensors, only step-100 (a folder; name it" in refusal("run")


def test_a_tied_tensor_that_safetensors_left_out_is_said(measures):
    model = torch.nn.ModuleDict({name: torch.nn.Embedding(7, 9) for name in ("embed", "head")})
    model.head.weight = model.embed.weight
    pytest.importorskip("safetensors.torch").save_model(model, "a.safetensors")
    result = measures({"embed.weight": model.embed.weight}, "a.safetensors")
    assert result["skipped"] == {"head.weight": "tied: embed.weight"}


def test_a_distributed_checkpoint_is_read_whole_or_refused(measures, refusal):
    equal = {name: A.clone() for name in "abcd"}
    dcp.save(equal, checkpoint_id="step")
    for paths in (["step"], ["step/.metadata"], ["step/__0_0.distcp", "step/.metadata"]):
        assert measures(equal, *paths)["not_read"] == {}
    assert refusal("step/__0_0.distcp").endswith(f"pass its folder, {Path('step').absolute()}")
    assert "several saves" in refusal(shutil.copy("step/__0_0.distcp", "renamed.pt"))


def test_other_entries_of_a_distributed_checkpoint(measures):
    state = {
        "model": {"w": A.bfloat16(), "scalar": torch.tensor(0.3), "ids": torch.arange(3)},
        "pair": (B, 2),
        "args": argparse.Namespace(scale=C),
        "code": NeedsCode(),
        "step": 5,
    }
    dcp.save(state, storage_writer=dcp.FileSystemWriter("step", single_file_per_rank=False))
    torch.save({"extra": D}, "step/meta.pt")  # as Lightning does
    shutil.copy("step/__0_0.distcp", "step/__7_0.distcp")  # from an earlier save by more ranks
    expected = {"model.w": A.bfloat16(), "model.scalar": torch.tensor(0.3), "pair.0": B}
    result = measures(expected | {"args.scale": C, "extra": D}, "step")
    assert result["skipped"] == {
        "model.ids": "int64",
        "pair.1": "int",
        "code": "touch",
        "step": "int",
    }
    assert result["not_read"] == {"step/__7_0.distcp": "the metadata does not name it"}


def test_code_in_the_metadata_does_not_run(measures, refusal):
    dcp.save(WEIGHTS, checkpoint_id="step")
    metadata = pickle.loads(Path("step/.metadata").read_bytes())
    metadata.planner_data = NeedsCode()
    Path("step/.metadata").write_bytes(pickle.dumps(metadata))
    measures(WEIGHTS, "step")
    Path("step/.metadata").write_bytes(pickle.dumps(NeedsCode()))
    assert "step/.metadata is not the metadata of" in refusal("step")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("name", "length", "message"),
    [
        ("__0_0.distcp", -1, "step/__0_0.distcp is truncated"),
        ("__0_0.distcp", None, "names step/__0_0.distcp, which is missing"),
        (".metadata", 300, "step/.metadata is truncated"),
        (".metadata", None, "step has __0_0.distcp but no .metadata"),
    ],
)
def test_a_half_written_distributed_checkpoint_is_refused(refusal, name, length, message):
    dcp.save(WEIGHTS, checkpoint_id="step")
    path = Path("step", name)
    path.write_bytes(path.read_bytes()[:length]) if length else path.unlink()
    assert message in refusal("step")


def _save_from_ranks(rank, world, folder):
    mesh = init_device_mesh("cpu", (world,))
    cuts = {"rows": (A, Shard(0)), "columns": (B, Shard(1)), "one": (C[:1], Shard(0))}
    state = {name: distribute_tensor(x, mesh, [cut]) for name, (x, cut) in cuts.items()}
    dcp.save(
        state | {"all": distribute_tensor(D, mesh, [Replicate()])}, checkpoint_id=folder / "step"
    )
    dcp.save({"rows": state["rows"]}, checkpoint_id=folder / "apart", use_collectives=False)
    torch.save({"rows": state["rows"]}, folder / f"{rank}.pt")


def test_what_ranks_saved_of_their_shards(measures, refusal, ranks, tmp_path):
    ranks(2).run(_save_from_ranks, tmp_path)
    measures({"rows": A, "columns": B, "one": C[:1], "all": D}, "step")
    measures({"rows[0, 0]": A[:4], "rows[4, 0]": A[4:]}, "apart")
    assert measures({"0.pt:rows": A[:4], "1.pt:rows": A[4:]}, "0.pt", "1.pt")["skipped"] == {}
    for path in Path("apart").glob("__1*"):
        path.unlink()
    assert "apart has only part of rows; gather" in refusal("apart")
