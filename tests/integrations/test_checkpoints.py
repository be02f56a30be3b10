"""Save the state in each way that trainers do, and resume on the same ranks and on others."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import qcomm
from qcomm.comm.traffic import ByteCount
from qcomm.training import checkpoint
from tests.integrations.models import (
    Table,
    arriving,
    assert_equal,
    compress,
    drawn,
    gradients_of,
    own_record,
    still_owed,
    wrap,
)
from tests.ranks import checking_every_call, device

SHAPES = {"a": (7,), "table": (9, 60), "scale": (1,), "b": (12, 128), "c": (2001,)}
STOCHASTIC = "mx4:stochastic_casting=true"


def _new(kind, format="int4", shapes=SHAPES, error_feedback=True, **options):
    if kind == "columns":
        kind, options = "fsdp", {"shard_placement_fn": lambda p: Shard(int(p.shape == (9, 60)))}
    model = wrap(Table(shapes), "ddp" if kind == "by-hand" else kind, **options)
    if kind != "by-hand":
        return model, compress(model, format, error_feedback=error_feedback)
    state = qcomm.HookState(format, error_feedback=error_feedback)
    model.register_comm_hook(state, qcomm.allreduce_hook)
    return model, state


def _run(model, rank, steps):
    def given(step):
        gradients = drawn(SHAPES, rank, step)
        gradients["table"][step % 3 :: 3] = 0  # residuals wait in idle rows
        return gradients

    return [arriving(model, given(step)) for step in steps]


def _save(state, way, folder):
    if way == "dcp":
        dcp.save({"qcomm": state}, checkpoint_id=folder)
    elif way == "async":
        group = None if device().type == "cpu" else dist.new_group(backend="gloo")  # as it needs
        nested = {"trainer": {"qcomm": state.state_dict()}}
        dcp.async_save(nested, checkpoint_id=folder, process_group=group).result()
    elif way == "own":
        torch.save(state.state_dict(), folder / f"{dist.get_rank()}.pt")
    else:
        gathered = state.gather_state_dict(summed=way == "summed")
        assert (gathered is None) == (dist.get_rank() > 0)
        if gathered:
            torch.save(gathered, folder / "all.pt")
    dist.barrier()


def _load(state, way, folder):
    if way == "dcp":
        dcp.load({"qcomm": state}, checkpoint_id=folder)
    elif way == "async":
        dcp.load(nested := {"trainer": {"qcomm": state.state_dict()}}, checkpoint_id=folder)
        state.load_state_dict(nested["trainer"]["qcomm"])
    else:
        name = f"{dist.get_rank()}.pt" if way == "own" else "all.pt"
        state.load_state_dict(torch.load(folder / name, weights_only=True))


def _first_process(rank, world, kind, format, way, folder, steps):
    model, state = _new(kind, format, bucket_cap_mb=0.002)
    _run(model, rank, range(steps))
    _save(state, way, folder)
    counters = state.bytes_sent, state.bytes_saved
    return counters, _run(model, rank, range(steps, steps + 3))


def _second_process(rank, world, kind, format, way, folder, steps, used):
    torch.manual_seed(99 + rank)
    model, state = _new(kind, format, bucket_cap_mb=0.005)
    _run(model, rank, range(50, 50 + used))
    _load(state, way, folder)
    counters = state.bytes_sent, state.bytes_saved
    return counters, _run(model, rank, range(steps, steps + 3))


@pytest.mark.parametrize(
    ("kind", "layout", "format", "way", "steps", "used"),
    [
        ("ddp", 3, "int4", "dcp", 3, 0),
        ("ddp", 3, STOCHASTIC, "dcp", 1, 2),
        ("ddp", 3, "int8", "dcp", 0, 2),
        ("ddp", "aabb", STOCHASTIC, "gathered", 3, 0),
        ("ddp", "aabb", "int8", "async", 2, 0),
        ("by-hand", 3, "int4", "dcp", 2, 0),
        ("by-hand", "aabb", "int8", "own", 2, 0),
        ("fsdp", 3, STOCHASTIC, "dcp", 2, 0),
        ("fsdp", 3, "int8", "dcp", 0, 0),
        ("columns", "aabb", "int4", "dcp", 2, 1),
        ("hsdp", "aabb", "int8", "gathered", 2, 0),
    ],
)
def test_new_processes_resume_bit_for_bit(ranks, tmp_path, kind, layout, format, way, steps, used):
    settings = kind, format, way, tmp_path, steps
    expected = ranks(layout, "gloo").run(_first_process, *settings)
    assert_equal(ranks(layout, "native").run(_second_process, *settings, used), expected)


def _leave_a_debt(rank, world, kind, way, folder):
    model, state = _new(kind, bucket_cap_mb=0.002)
    arrived = _run(model, rank, range(3))
    _save(state, way, folder)
    exact, _ = _new(kind, "fp32", error_feedback=False)
    pairs = list(zip(_run(exact, rank, range(3)), arrived, strict=True))
    return {n: sum(a[n].double() - b[n] for a, b in pairs) for n in SHAPES}, state.bytes_sent


def _pay_it(rank, world, kind, way, folder):
    model, state = _new(kind, "fp32")
    _load(state, way, folder)
    sent, zeros = (
        state.bytes_sent,
        {name: torch.zeros(shape, device=device()) for name, shape in SHAPES.items()},
    )
    assert state.state_dict()["step"] == 3
    paid = arriving(model, zeros)
    assert_equal(arriving(model, zeros), zeros)
    return {name: values.double() for name, values in paid.items()}, sent


@pytest.mark.parametrize(
    ("saved", "loaded", "way"),
    [
        (("ddp", 3), ("ddp", "aabb"), "dcp"),
        (("ddp", "aabb"), ("by-hand", 3), "dcp"),
        (("ddp", "aabb"), ("ddp", 1), "gathered"),
        (("by-hand", "aabb"), ("ddp", 3), "summed"),
        (("fsdp", 3), ("fsdp", "aabb"), "dcp"),
        (("columns", "aabb"), ("fsdp", 3), "dcp"),
        (("fsdp", 3), ("columns", "aabb"), "summed"),
        (("hsdp", "aabb"), ("fsdp", 3), "gathered"),
        (("hsdp", "aabb"), ("hsdp", "aabb"), "summed"),
        (("fsdp", "aabb"), ("hsdp", "aabb"), "own"),
    ],
)
def test_other_ranks_pay_what_the_gradients_were_owed(ranks, tmp_path, saved, loaded, way):
    debts, sent = zip(*ranks(saved[1]).run(_leave_a_debt, saved[0], way, tmp_path), strict=True)
    paid, counted = zip(*ranks(loaded[1]).run(_pay_it, loaded[0], way, tmp_path), strict=True)
    assert debts[0]["c"].abs().max() > 0.05
    for each in paid:  # three steps make a few fp32 roundings each, of values under 4
        torch.testing.assert_close(each, debts[0], rtol=0, atol=2e-6)
    assert sum(counted) == sum(sent)


def _tensor_parallel(rank, world, shape, folder, saves):
    mesh = init_device_mesh(device().type, shape, mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    model = parallelize_module(nn.Linear(50, 12).to(device()), mesh["tp"], ColwiseParallel())
    fully_shard(model, mesh=mesh["dp"])
    state = qcomm.compress_fsdp(model, "int4", error_feedback=True)
    if saves:
        model(drawn({"x": (4, 50)}, rank // shape[1])["x"]).square().sum().backward()
        _save(state, "summed", folder)
    else:
        _load(state, "summed", folder)
    return still_owed(state.state_dict())["weight"]


def test_each_tensor_parallel_rank_keeps_its_own_residuals(ranks, tmp_path):
    saved = ranks("aabb").run(_tensor_parallel, (2, 2), tmp_path, True)
    loaded = ranks(2).run(_tensor_parallel, (1, 2), tmp_path, False)
    torch.testing.assert_close(loaded, [saved[0] + saved[2], saved[1] + saved[3]])
    assert not torch.equal(*loaded)
    with pytest.raises(AssertionError, match="ValueError: state_dict holds another part of"):
        ranks(2).run(_tensor_parallel, (2, 1), tmp_path, False)


def _damages(saved):
    """Each gives a message to expect, once it has damaged `saved`."""
    record = own_record(saved)
    residuals = record["residuals"]
    piece = residuals["c"][0]

    def changed(holder, key, value, message="damaged"):
        def damage():
            holder[key] = value(holder[key]) if callable(value) else value
            return message

        return damage

    def without(holder, key, message="damaged"):
        return lambda: (holder.pop(key), message)[1]

    return [
        changed(piece, "values", lambda v: v * math.nan, "residuals of c hold NaN or Inf"),
        changed(piece, "values", lambda v: v + math.inf, "residuals of c hold NaN or Inf"),
        changed(piece, "values", lambda v: v[:, 1:]),
        changed(piece, "values", lambda v: v.flatten()),
        changed(piece, "values", lambda v: v.long()),
        changed(piece, "values", None),
        changed(piece, "start", 2001),
        changed(piece, "start", -1),
        changed(piece, "rows", lambda rows: [9] * len(rows)),
        changed(piece, "stage", "third"),
        changed(residuals, "c", [], r"damaged: it has \d+ of its \d+ residuals"),
        changed(record, "bytes_sent", "many", "bytes_sent is 'many'"),
        changed(saved, "step", -1, "step is -1"),
        changed(saved, "world_size", 0, "world_size is 0"),
        changed(saved, "world_size", 8, "of world size 8, but rank . of world size 3 needs rank"),
        changed(saved, "version", "2", "version is '2'"),
        changed(saved, "version", 99, "version 99.*upgrade"),
        changed(saved, "kind", "other", "wrapper other"),
        changed(saved, "kind", lambda kind: (kind,)),
        changed(saved, "kind", lambda kind: (kind, {"format": "rot4"}), "lacks 'is_off'"),
        changed(saved, "kind", lambda kind: (kind, {"format": "rot9", "is_off": False}), "rot9"),
        changed(saved, "ranks", lambda ranks: dict.fromkeys(ranks), "holds rank none"),
        changed(saved, "ranks", {"7": (record,)}, "holds rank 7 .* gather_state_dict"),
        changed(record["parameters"]["a"], "shape", [8], "another model: parameter 'a'"),
        without(residuals, "c"),
        without(record, "residuals", "it lacks 'residuals'"),
        without(record["parameters"], "c", "'c'"),
        without(saved, "ranks"),
        without(saved, "version", r"state_dict holds \['kind'"),
    ]


def _refused(rank, world, kind):
    (model, state), (twin, _) = _new(kind), _new(kind)
    _run(model, rank, [0])
    saved = state.state_dict()
    _run(model, rank, [1]), _run(twin, rank, [0, 1])
    for index in range(len(_damages(saved))):
        damaged = copy.deepcopy(saved)
        with pytest.raises(ValueError, match=_damages(damaged)[index]()):
            state.load_state_dict(damaged)
    assert_equal(_run(model, rank, [2]), _run(twin, rank, [2]))

    with pytest.raises(ValueError, match="error_feedback=False"):
        _new(kind, error_feedback=False)[1].load_state_dict(saved)
    for shapes in ({**SHAPES, "a": (8,)}, {**SHAPES, "d": (1,)}, {"a": (7,)}):
        _other_model, other = _new(kind, shapes=shapes)
        with pytest.raises(ValueError, match="another model: parameter"):
            other.load_state_dict(saved)

    if rank == 0:
        state.load_state_dict(saved)
    message = "residuals: new or just loaded on rank 0; in use on"
    with checking_every_call(), pytest.raises(ValueError, match=message):
        _run(model, rank, [3])


@pytest.mark.parametrize("kind", ["ddp", "by-hand", "fsdp"])
def test_a_damaged_state_is_refused_before_anything_changes(ranks, kind):
    ranks(3).run(_refused, kind)


def _version_1(rank, world, change):
    """As a hook that was registered by hand saved it, with its parameters numbered."""
    saved = {
        "version": 1,
        "kind": "DDP",
        "layout": [3],
        "rank": rank,
        "parameters": {"#0": [2], "#1": [3]},
        "bytes_sent": 10,
        "bytes_saved": 30,
        "residuals": [
            {
                "widths": {"#1": 3, "#0": 2},
                "first": torch.tensor([[3.0, 6, 9, 12, 15]]) * (rank == 1),
                "owned": [[rank, rank + 1]],
                "second": torch.tensor([0.5]),
            }
        ],
    }
    shapes = change(saved) or {"a": (2,), "b": (3,)}
    model = wrap(Table(shapes), "ddp")
    state = qcomm.HookState("fp32", error_feedback=True)
    state.load_state_dict(saved)
    state.load_state_dict(state.state_dict())
    model.register_comm_hook(state, qcomm.allreduce_hook)
    model({name: torch.zeros(shape, device=device()) for name, shape in shapes.items()}).backward()
    return {name: each.tolist() for name, each in gradients_of(model).items()}


def _numbered(rank, world):
    assert _version_1(rank, world, lambda _: None) == {"a": [4, 5], "b": [1.5, 2.5, 3.5]}
    for change, message in [
        (lambda saved: saved.update(layout=[8]), "world size 8, but this is world size 3"),
        (lambda saved: saved.update(rank=7), f"rank 7, but this is rank {rank}"),
        (lambda saved: saved["residuals"][0]["second"].fill_(math.nan) is None, "NaN or Inf"),
        (lambda saved: saved["residuals"][0]["widths"].__delitem__("#0"), "damaged"),
        (lambda saved: saved["parameters"].__delitem__("#1"), "damaged"),
        (lambda _: {"a": (2,), "b": (4,)}, "another model: parameter 'b'"),
        (lambda _: {"a": (2,)}, "another model: parameter '#1'"),
        (lambda _: {"a": (2,), "b": (3,), "c": (1,)}, "another model: parameter 'c'"),
    ]:
        with pytest.raises(ValueError, match=message):
            _version_1(rank, world, change)


def test_a_numbered_state_of_version_1_loads_or_is_refused(ranks):
    ranks(3).run(_numbered)


@pytest.mark.parametrize("sizes", [(1, 7, 1000, 1024), (1025, 4096, 32768)])
def test_the_ranks_have_the_same_keys_between_them_at_any_world_size(sizes):
    record = checkpoint.Record(ByteCount(), {}, {})
    keys = [
        sorted(
            key for r in range(n) for key in checkpoint.write("DDP", {}, 0, n, {r: record})["ranks"]
        )
        for n in sizes
    ]
    assert all(each == keys[0] for each in keys)
    assert len(set(keys[0])) == len(keys[0])
