"""Playing a tape does all that the collective would. The truth is the same job with no tapes."""

import contextlib
import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

import qcomm
from qcomm.collectives import all_reduce, slicing
from qcomm.comm import tape
from qcomm.comm.route import Route
from tests.integrations import models
from tests.ranks import device

SHAPES = {"table": (40, 12), "odd": (37,), "wide": (3, 3000), "even": (64, 32)}
STEPS = 9


def taping(ranks, layout):
    pool = ranks(layout, "native")
    if pool.placement.backend == "gloo":
        pytest.skip("gloo is never taped, and NCCL cannot share this GPU")
    return pool


def with_and_without_tapes(job, *args):
    """Require equal results, and that a tape was played only when allowed."""
    results = []
    for context in (contextlib.nullcontext(), mock.patch.object(Route, "can_be_taped", False)):
        play = mock.patch.object(
            tape.Recording, "play", autospec=True, side_effect=tape.Recording.play
        )
        with context, play as played, mock.patch.object(slicing, "WINDOW", 8192):
            results.append((job(*args), played.call_count))
    (taped, plays), (plain, no_plays) = results
    torch.testing.assert_close(taped, plain, rtol=0, atol=0, equal_nan=True)
    assert no_plays == 0
    return plays


def _train(rank, kind, format, dtype, feedback):
    """Idle rows move, the loss scale grows and backs off, and a state is loaded midway."""
    model = models.wrap(models.Table(SHAPES, dtype), kind)
    scaler = torch.amp.GradScaler(device().type, 4.0, growth_interval=2)
    options = {"error_feedback": True, "grad_scaler": scaler} if feedback else {}
    state, results = models.compress(model, format, **options), []
    for step in range(STEPS + 5):
        given = {name: each.to(dtype) for name, each in models.drawn(SHAPES, rank, step).items()}
        given["table"][step::3] = 0
        model.zero_grad()
        loss = model(given)
        scaler.scale(loss).backward()
        results += [loss.detach(), models.gradients_of(model), state.bytes_sent, state.bytes_saved]
        scaler.update(float(2 ** (step % 4)))
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.sub_(parameter.grad)
        if step == 4:
            saved = copy.deepcopy(state.state_dict())
        if step == STEPS - 2:
            state.load_state_dict(saved)
    return results


def _hook(rank, world, *args):
    return with_and_without_tapes(_train, rank, *args)


@pytest.mark.parametrize(
    ("layout", "kind", "format", "dtype", "feedback"),
    [
        ("abba", "ddp", "int8", torch.float32, False),
        ("abba", "ddp", "mx4", torch.bfloat16, True),
        ("abba", "fsdp", "int8", torch.float32, True),
        ("abba", "fsdp", "int4", torch.bfloat16, False),
        ("aabb", "hsdp", "mx4", torch.float32, True),
        ("abab", "hsdp", "mx4", torch.float32, False),
        ("abbba", "fsdp", "rot4", torch.float32, True),
        ("abbba", "ddp", "rot4", torch.bfloat16, True),
        ("ab", "ddp", "int4", torch.float32, True),
        ("ab", "fsdp", "int8", torch.float32, True),
    ],
    ids=str,
)
def test_hooks(ranks, layout, kind, format, dtype, feedback):
    assert min(taping(ranks, layout).run(_hook, kind, format, dtype, feedback)) >= STEPS - 3


def _collectives(rank, world, format, numel):
    """Each has new tensors, at one alignment and then another; the last two are in place."""
    torch.manual_seed(rank)
    results = []
    for shift in (0, 4, 8, 12, 1, 5, 9):
        x, whole = (torch.randn(world * numel + shift, device=device())[shift:] for _ in range(2))
        part = x.new_empty(numel)
        qcomm.reduce_scatter_tensor(part, x, format=format)
        qcomm.all_gather_into_tensor(whole, part, format=format)
        qcomm.all_reduce(x, dist.ReduceOp.AVG, async_op=True, format=format).wait()
        results += [part, whole.clone(), x.clone()]
    for _ in range(3):
        whole = torch.randn(world, numel, device=device())
        qcomm.all_gather_into_tensor(whole, whole[rank], format=format)
        results.append(whole.clone())
        qcomm.reduce_scatter_tensor(whole[rank], whole.add_(rank), format=format)
        results.append(whole)
    return results


def _standalone(rank, world, *args):
    with mock.patch.object(all_reduce, "MOST_ATTACHED", 0):  # so that it takes two phases
        return with_and_without_tapes(_collectives, rank, world, *args)


@pytest.mark.parametrize("layout", ["ab", "abba"])
@pytest.mark.parametrize(("format", "numel"), [("int8", 5), ("mx4", 5001)])
def test_collectives(ranks, layout, format, numel):
    assert min(taping(ranks, layout).run(_standalone, format, numel)) >= 11


def test_noise_is_never_taped(ranks):
    format = "mx4:stochastic_casting=true"
    assert taping(ranks, "ab").run(_standalone, format, 999) == [0, 0]
    assert taping(ranks, "ab").run(_hook, "ddp", format, torch.float32, False) == [0, 0]


def _on_triton(rank, world):
    import tests.interpreter  # noqa: F401

    with qcomm.use_backend("triton"), mock.patch(f"{__name__}.STEPS", 0):
        return with_and_without_tapes(_train, rank, "ddp", "int8", torch.float32, True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
def test_tritons_kept_launches(ranks):
    assert min(taping(ranks, "ab").run(_on_triton)) > 0


def _seen_by_a_mode(rank, world):
    x, out = (torch.ones(count * 999, device=device()) for count in (world, 1))
    for _ in range(3):
        qcomm.reduce_scatter_tensor(out, x, format="int8")
    costs = {op: lambda *_, **__: 1 for op in (torch.ops.qcomm.encode, torch.ops.qcomm.decode)}
    with FlopCounterMode(display=False, custom_mapping=costs) as mode:
        qcomm.reduce_scatter_tensor(out, x, format="int8")
    return mode.get_total_flops()


def test_a_dispatch_mode_sees_the_kernels_of_a_call_that_has_a_tape(ranks):
    assert taping(ranks, "ab").run(_seen_by_a_mode) == [2, 2]


def _holds_nothing(rank, world):
    group, alive = dist.new_group(), []
    for _ in range(4):
        x, out = (torch.ones(count * 999, device=device()) for count in (world, 1))
        qcomm.reduce_scatter_tensor(out, x, group=group, format="int8")
        alive += map(weakref.ref, (x.untyped_storage(), out.untyped_storage()))
    recordings = [each for each in gc.get_objects() if type(each) is tape.Recording]
    assert recordings
    assert not any(each._storage.nbytes() for each in recordings)
    del x, out, recordings
    assert not any(each() is not None for each in alive)
    dist.destroy_process_group(group)
    group = weakref.ref(group)
    gc.collect()
    assert group() is None


def test_a_tape_holds_no_tensor_group_or_scratch_memory(ranks):
    taping(ranks, "ab").run(_holds_nothing)
