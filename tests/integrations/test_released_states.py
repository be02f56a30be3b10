"""What releases 4212b55 and 1a8ee1b saved still opens, whole. Never change the files in golden/.

They come from three steps of the model below, in mx4 with error feedback. Version 1 has each of
four ranks' `state_dict` for each wrapper, and rank 0's pickled DDP model. Version 2 has each of two
ranks', and rank 0's pickled state. pickles_v2.pt has rank 0's other pickles from 1a8ee1b.
"""

import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import qcomm
from tests.integrations.models import (
    assert_equal,
    compress,
    flat_gradients,
    fsdp_mesh,
    own_record,
    still_owed,
    wrap,
)
from tests.ranks import device

GOLDEN = Path(__file__).parent / "golden"


def _saved(kind):
    return torch.load(GOLDEN / "states_v1.pt", weights_only=True)[kind]


def _owed_in_version_1(state_dict):
    """By parameter, flat. The first rounding's residuals were kept undivided."""
    owed = {}
    for entry in state_dict["residuals"]:
        total, seconds = entry["first"].double() / 4, entry["second"].double()
        for start, stop in entry["owned"]:
            total[0, start:stop] += seconds[: stop - start]
            seconds = seconds[stop - start :]
        pieces = total.split(list(entry["widths"].values()), dim=1)
        owed |= {name: piece.flatten() for name, piece in zip(entry["widths"], pieces, strict=True)}
    return owed


def _paid_out(rank, world, kind, scale):
    """With no gradient and no rounding, all that arrives is what the residuals owed."""
    module = nn.Sequential(nn.Linear(16, 8), nn.Linear(8, 4)).to(device())
    scaler = torch.amp.GradScaler(device().type, init_scale=scale)
    options = {"error_feedback": True, "grad_scaler": scaler}
    grid = fsdp_mesh(2, 2)
    if kind in ("ddp", "mesh"):
        model = DDP(module)
        state = qcomm.compress_ddp(model, "fp32", group=grid if kind == "mesh" else None, **options)
    else:
        model = fully_shard(module, mesh=grid if kind == "hsdp" else fsdp_mesh(4))
        state = qcomm.compress_fsdp(model, "fp32", **options)
    saved = _saved(kind)[rank]
    state.load_state_dict(saved)
    state.load_state_dict(state.state_dict())  # as the present version
    assert (state.bytes_sent, state.bytes_saved) == (saved["bytes_sent"], saved["bytes_saved"])
    steps = []
    for _ in range(2):
        model.zero_grad()
        (model(torch.ones(1, 16, device=device())).sum() * 0).backward()
        steps.append(flat_gradients(model) / scale)
    return steps


@pytest.mark.parametrize("kind", ["ddp", "mesh", "fsdp", "hsdp"])
@pytest.mark.parametrize(("layout", "scale"), [(4, 1.0), ("aabb", 1.0), ("abab", 256.0)])
def test_no_residual_of_version_1_is_lost_on_any_nodes(ranks, kind, layout, scale):
    owed = [_owed_in_version_1(saved) for saved in _saved(kind)]
    names = ["0.weight", "0.bias", "1.weight", "1.bias"]
    expected = torch.cat([sum(one[name] for one in owed) for name in names])
    assert expected.abs().max() > 0.1
    for first, second in ranks(layout).run(_paid_out, kind, scale):
        # A few fp32 roundings of values under 4.
        torch.testing.assert_close(first.double(), expected, rtol=0, atol=1e-6)
        assert not second.any()


def _unpickle(rank, world):
    model = torch.load(GOLDEN / "ddp_model_v1.pt", weights_only=False)
    ((hook, state),) = model._comm_hooks
    assert hook is qcomm.allreduce_hook
    model(torch.ones(1, 16)).sum().backward()
    return state.state_dict()


@pytest.mark.skipif(torch.__version__ < "2.13", reason="the pickle names classes of torch 2.13")
@pytest.mark.on_cpu
def test_a_pickled_ddp_model_opens_with_its_state(ranks):
    actual, saved = ranks(4).run(_unpickle)[0], _saved("ddp")[0]
    assert (actual["kind"], actual["world_size"]) == ("DDP", 4)
    record = own_record(actual)
    assert {name: each["shape"] for name, each in record["parameters"].items()} == saved[
        "parameters"
    ]
    for key in ("bytes_sent", "bytes_saved"):
        assert record[key] == saved[key]
    owed = {name: values.flatten() for name, values in still_owed(actual).items()}
    torch.testing.assert_close(owed, _owed_in_version_1(saved), rtol=0, atol=0)


def _through_a_distributed_checkpoint(rank, world, folder):
    """Version 1 worked there only under a key for each rank."""
    saved = _saved("ddp")[rank]
    dcp.save({f"qcomm-{rank}": saved}, checkpoint_id=folder / "old")
    dcp_to_torch_save(folder / "old", folder / f"{rank}.pt")
    model = DDP(nn.Sequential(nn.Linear(16, 8), nn.Linear(8, 4)).to(device()))
    state = qcomm.compress_ddp(model, "mx4", error_feedback=True)
    state.load_state_dict(torch.load(folder / f"{rank}.pt")[f"qcomm-{rank}"])
    owed = {name: values.flatten() for name, values in still_owed(state.state_dict()).items()}
    torch.testing.assert_close(owed, _owed_in_version_1(saved), rtol=0, atol=0)


def test_version_1_opens_from_a_converted_distributed_checkpoint(ranks, tmp_path):
    ranks(4).run(_through_a_distributed_checkpoint, tmp_path)


def _of_version_2(rank, world, kind, folder):
    golden = torch.load(GOLDEN / "states_v2.pt", weights_only=True)
    saved = golden[kind][rank]
    assert any(owed.any() for owed in still_owed(saved).values())
    dcp.save({"qcomm": saved}, checkpoint_id=folder)
    for load in (
        lambda state: state.load_state_dict(saved),
        lambda state: dcp.load({"qcomm": state}, checkpoint_id=folder),
    ):
        model = wrap(nn.Sequential(nn.Linear(16, 8), nn.Linear(8, 4)), kind)
        state = compress(model, "rot4", error_feedback=True)
        state.set_format("rot6")  # which that version knows nothing of, and so leaves alone
        load(state)
        actual = state.state_dict()
        assert (actual["step"], actual["kind"][1]["format"]) == (3, {0: "rot6"})
        _assert_same_record(actual, saved)
        model(torch.ones(1, 16, device=device())).sum().backward()
    if rank == 0:
        actual = pickle.loads(bytes(golden[f"{kind} pickle"].tolist())).state_dict()
        assert (actual["step"], actual["kind"]) == (3, saved["kind"])
        _assert_same_record(actual, saved)


def _assert_same_record(actual, saved):
    assert_equal(still_owed(actual), still_owed(saved))
    for key in ("bytes_sent", "bytes_saved", "parameters"):
        assert own_record(actual)[key] == own_record(saved)[key]


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_version_2_opens_from_a_file_a_distributed_checkpoint_and_a_pickle(ranks, tmp_path, kind):
    ranks(2).run(_of_version_2, kind, tmp_path)


def _pickled_by_1a8ee1b(name):
    """Returns the object, as released and saved again, and the `state_dict` that it had."""
    saved = torch.load(GOLDEN / "pickles_v2.pt", weights_only=True)[name]
    released = pickle.loads(bytes(saved["pickle"].tolist()))
    return [released, pickle.loads(pickle.dumps(released))], saved.get("state_dict")


def _error_feedback_goes_on(rank, world):
    states, saved = _pickled_by_1a8ee1b("ErrorFeedback")
    owed = list(still_owed(saved).values())
    assert all(each.any() for each in owed)
    for state in states:
        assert state.step == 3
        _assert_same_record(state.state_dict(), saved)
        tensors = [torch.zeros(4, 40), torch.zeros(7)]
        qcomm.all_reduce(tensors, format="fp32", error_feedback=state)
        # Both ranks have opened rank 0's state. The sum is of a few fp32 values under 4.
        torch.testing.assert_close(tensors, [2 * each.float() for each in owed], rtol=0, atol=1e-6)


@pytest.mark.on_cpu
def test_a_pickled_error_feedback_adds_its_residuals(ranks):
    ranks(2).run(_error_feedback_goes_on)


def _options_are_kept(rank, world):
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    options = {"gather_format": "int8", "overrides": {"*.bias": "fp32"}, "start_step": 1}
    fresh = qcomm.HookState("rot4", error_feedback=True, grad_scaler=scaler, **options)
    results = []
    for state in (fresh, *_pickled_by_1a8ee1b("unused HookState")[0]):
        torch.manual_seed(rank)
        model = DDP(nn.Linear(64, 8))
        model.register_comm_hook(state, qcomm.allreduce_hook)
        for _ in range(3):
            model.zero_grad()
            model(torch.randn(2, 64)).square().sum().backward()
        results.append((flat_gradients(model), still_owed(state.state_dict()), state.bytes_sent))
    assert results[0][1]["weight"].any()
    assert_equal(results[1:], results[:1] * 2)


@pytest.mark.on_cpu
def test_a_pickled_hook_state_keeps_every_option(ranks):
    ranks(2).run(_options_are_kept)


def _model_with_compression_off(rank, world):
    models, saved = _pickled_by_1a8ee1b("DDP model")
    for model in models:
        ((_, state),) = model._comm_hooks
        actual = state.state_dict()
        assert (actual["step"], actual["kind"][1]["is_off"]) == (3, True)
        _assert_same_record(actual, saved)
        model(torch.ones(1, 16)).sum().backward()


@pytest.mark.skipif(torch.__version__ < "2.13", reason="the pickle names classes of torch 2.13")
@pytest.mark.on_cpu
def test_a_pickled_ddp_model_of_1a8ee1b_opens_with_its_state(ranks):
    ranks(2).run(_model_with_compression_off)


def test_a_pickled_lightning_callback_opens():
    pytest.importorskip("lightning")
    for callback in _pickled_by_1a8ee1b("CompressionCallback")[0]:
        callback._compression.follow(0)
        assert callback._compression._format == "int8"
        assert callback._compression._options == {"start_step": 1, "overrides": {"*.bias": "fp32"}}


def _named_in_pickles(rank, world, folder):
    feedback = qcomm.ErrorFeedback()
    qcomm.all_reduce(torch.randn(64, device=device()), format="mx4", error_feedback=feedback)
    states = [feedback]
    for kind in ("ddp", "fsdp"):
        model = wrap(nn.Linear(16, 8), kind)
        states.append(compress(model, "mx4", error_feedback=True, monitor=qcomm.Monitor()))
        model(torch.randn(2, 16, device=device())).square().sum().backward()
    torch.save(states, path := folder / f"{rank}.pt")
    for state, copy in zip(states, torch.load(path, weights_only=False), strict=True):
        assert copy.step == state.step == 1
        _assert_same_record(copy.state_dict(), state.state_dict())
    return torch.serialization.get_unsafe_globals_in_checkpoint(path)


def test_todays_pickles_name_no_internal_class(ranks, tmp_path):
    for names in ranks(2).run(_named_in_pickles, tmp_path):
        classes = {name.rpartition(".")[2] for name in names}
        assert classes == {"ErrorFeedback", "HookState", "FSDPState"}
