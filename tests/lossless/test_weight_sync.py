"""Every receiver of a weight sync ends with the source's bits, or with an error that says so."""

import contextlib
import os
import re
import signal
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor

import qcomm
from devtools import memory
from qcomm.collectives import kept, packing
from qcomm.comm.tape import Scratch
from tests.integrations.models import fsdp_mesh
from tests.interception import wire
from tests.lossless.samples import random_bits
from tests.lossless.weights import around_adamw, assert_same_bits, bits, small_slices, trained
from tests.programs import torchrun
from tests.ranks import DEAD, Ranks

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.complex64]
DTYPES += [torch.float8_e4m3fn, torch.uint8, torch.int16, torch.int64]


def _zoo(step):
    """Tensors of every kind. Some change a little in each step, some wholly and some never."""
    generator = torch.Generator().manual_seed(step)
    noise = [random_bits(1001, dtype, generator) for dtype in DTYPES]
    weights = [trained((37, 3, 51), step, 1e-4, dtype=dtype) for dtype in DTYPES[:4]]
    others = [torch.empty(0, 3), torch.tensor(step), trained(77, seed=step) > 0, trained(9000)]
    return noise + weights + others


def _laid_out(tensor, way):
    """The same values in other memory, or in another kind of tensor."""
    if way == 0:
        return nn.Parameter(tensor.clone(), tensor.dtype in DTYPES[:4])
    if way == 1:
        order = list(reversed(range(tensor.dim())))
        return tensor.permute(order).contiguous().permute(order)
    if way == 2:
        with torch.inference_mode():
            return torch.stack([tensor, tensor], -1)[..., 1]
    return tensor.conj().resolve_conj().conj() if tensor.is_complex() else tensor.clone()


@small_slices()
def _any_history(rank, world):
    sync, last = qcomm.WeightSync(), world - 1
    tensors = [_laid_out(each, rank % 4) for each in _zoo(10 + rank)]

    def send(step, src, count=None):
        with torch.inference_mode():
            for ours, new in zip(tensors, _zoo(step) if rank == src else (), strict=False):
                ours.copy_(new)
        sync.broadcast(iter(tensors[:count]), src)
        assert_same_bits(tensors[:count], _zoo(step)[:count])

    for src in (last, 0):
        send(0, src)
        send(1, src)
        send(1, src)
        with torch.inference_mode():
            tensors[9][5, 1, 7] += rank == 1  # one receiver drifts
        send(2, src)
        sync = qcomm.WeightSync() if rank == src else sync
        send(3, src)
        sync = qcomm.WeightSync() if rank == 1 else sync
        send(4, src, count=11)
        send(5, src)
    sync.broadcast([], 0)


# The last rank of "abaa" is no carrier, and four nodes make gloo use its tree.
@pytest.mark.parametrize(
    ("layout", "backend"), [("abaa", None), ("abcd", None), ("abba", None), ("abab", "native")]
)
def test_receivers_get_the_sources_bits_whatever_they_held(ranks, layout, backend):
    ranks(layout, backend).run(_any_history)


@settings(max_examples=50, deadline=None)
@given(st.lists(st.integers(1, 5), max_size=4), st.randoms(use_true_random=False))
def test_slices_hold_the_values_in_order_for_any_strides(shape, random):
    order = random.sample(range(len(shape)), len(shape))
    x = torch.arange(torch.Size(shape).numel(), dtype=torch.int16).view(shape).permute(order)
    slices = packing.cut([x, x], 2 << random.randrange(6), x.device)
    words = torch.cat([each.read(Scratch(x.device)) for each in slices])
    assert torch.equal(words, x.flatten().repeat(2))


@pytest.mark.parametrize("length", [1, 2**15, 2**20 + 1, 3 * 2**21 + 2**15 - 1])
def test_pinned_blocks_waste_at_most_32_kb(length):
    sizes = kept._powers_of_two(length)
    assert sum(sizes) == length
    assert sum(1 << (size - 1).bit_length() for size in sizes) - length <= 2**14


def _counted(rank, world, versions):
    """The model has 300 small tensors, and one of several slices."""
    sync, found = qcomm.WeightSync(), []
    models = [each.split([3001] * 300 + [len(each) - 300 * 3001]) for each in versions]
    tensors = [torch.zeros_like(each) for each in models[0]]
    sync.broadcast([], 0)  # the groups connect
    for model in (*models, models[1]):
        tensors, before = tensors if rank else model, sync.bytes_sent
        with wire.counting() as counted, qcomm.profile(show=False, gbits=1) as traffic:
            sync.broadcast(tensors, 0)
        assert_same_bits(tensors, model)
        found.append((counted.leaving, sync.bytes_sent - before, traffic.to_dict()["rows"][0]))
    return found, sync.bytes_sent + sync.bytes_saved


@wire.needs_counters
def test_a_small_step_takes_40_times_fewer_bytes_and_crosses_once(ranks):
    versions = around_adamw(2**21 + 5, 1e-6)
    ((whole, step, again), plain), *others = ranks("abba").run(_counted, versions)
    nbytes = versions[0].nbytes
    assert [plain, *(each[1] for each in others)] == [3 * nbytes, 0, 0, 0]
    assert sum(whole[0].values()) < nbytes * 11.6 / 16
    assert sum(step[0].values()) < nbytes / 40
    assert sum(again[0].values()) < 8000  # the barriers of the count, and the checksums
    for leaving, sent, row in (whole, step):
        assert sent == pytest.approx(leaving["a"], abs=8000)
        assert row["bytes_between_nodes"] == pytest.approx(leaving["a"], abs=8000)
        assert (row["collective"], row["note"]) == ("broadcast", "by weight sync")


def _tied(rank, world, tying, is_equal=True):
    sync, spent = qcomm.WeightSync(), []
    state = {name: torch.zeros(9000, dtype=torch.bfloat16) for name in "abc"}
    state["c"] = state["a" if rank in tying else "c"].detach()
    state = dict(reversed(state.items())) if rank == 1 else state
    for step in range(2):
        expected = [trained(9000, step, 1e-4, seed) for seed in (0, 1, 0 if is_equal else 2)]
        for name, new in zip("abc", expected, strict=True) if rank == 0 else ():
            state[name].copy_(new)
        if not is_equal:
            words = r"tensors\['a'\] and tensors\['c'\] are tied, but differ.* on rank 2"
            with pytest.raises(ValueError, match=words):
                sync.broadcast(state, 0)
            assert rank == 0 or not any(each.any() for each in state.values())
            continue
        sync.broadcast(state, 0)
        assert_same_bits([state[name] for name in "abc"], expected)
        spent.append(sync.bytes_sent)
    return spent


@pytest.mark.parametrize("tying", [(0, 1, 2, 3), (0,), (0, 2), (1, 2)])
def test_tied_weights_cross_once_whichever_ranks_tie_them(ranks, tying):
    first, second = ranks("abba").run(_tied, tying)[0]
    assert first < 2 * 9000 * 2  # two tensors in bf16; three would take more even at 11 bits
    assert second - first < first / 2


def test_a_receiver_cannot_tie_weights_that_differ(ranks):
    ranks("abba").run(_tied, (2,), False)


@small_slices()
def _overlapping(rank, world):
    sync, square = qcomm.WeightSync(), torch.zeros(90, 90, dtype=torch.bfloat16)
    for step in range(3):
        if rank == 0:
            square.copy_(trained((90, 90), step, 1e-3))
        sync.broadcast([square, square.t(), square[4:, ::2]], 0)
        assert_same_bits([square], [trained((90, 90), step, 1e-3)])
    with pytest.raises(RuntimeError, match="rank 3 did not end with the source's bits") as caught:
        sync.broadcast([square, square.t() if rank == 3 else square + 1], 0)
    assert caught.value.damaged == [0, 1] * (rank == 3)
    assert bool(square.isnan().all()) == (rank == 3)


def test_views_of_one_memory_never_get_a_change_twice(ranks):
    ranks("abba").run(_overlapping)


def _raising():
    yield torch.zeros(4)
    raise KeyError("the user's")


def _refused(rank, world):
    sync, x = qcomm.WeightSync(), torch.full((4,), float(rank))
    sharded = distribute_tensor(torch.zeros(4), fsdp_mesh(world), [Shard(0)])
    cases = [  # what rank 1 passes, what it raises, and the words of every rank's error
        ({"x": x, "y": x[:3]}, 0, ValueError, r"\['y'\]: .*\(4,\) on rank 0, 2, 3; .*\(3,\) on"),
        ({"x": x, "y": x.half()}, 0, ValueError, r"\['y'\]: .*; torch.float16 .* on rank 1"),
        ({"x": x}, 0, ValueError, r"tensors\['y'\]: .*; none on rank 1"),
        ({"x": x, "y": x + 1}, 2, ValueError, "src: 0 on rank 0, 2, 3; 2 on rank 1"),
        ({"x": x, "y": x + 1}, 4, ValueError, "src=4 is not in the group"),
        ({"x": x, "y": x + 1}, "0", TypeError, "src must be an integer"),
        ({"x": x, "y": {"step": 1}}, 0, TypeError, r"\['y'\] is a dict.*broadcast_object_list"),
        ({"x": x, "y": sharded}, 0, TypeError, r"tensors\['y'\].full_tensor\(\)"),
        ({"x": x, "y": x.to_sparse()}, 0, TypeError, "to_dense"),
        ({"x": x, "y": x.to("meta")}, 0, ValueError, "has no memory"),
        ({"x": x, "y": torch.zeros(1).expand(4)}, 0, ValueError, "may share memory"),
        (nn.Linear(2, 2), 0, TypeError, r"is a Linear; pass .*state_dict\(\)"),
        (x, 0, TypeError, "is a Tensor; pass a list"),
        (_raising(), 0, KeyError, "the user's"),
    ]
    for tensors, src, error, words in cases:
        with pytest.raises(error if rank == 1 else ValueError, match=words):
            sync.broadcast(*(tensors, src) if rank == 1 else ({"x": x, "y": x + 1}, 0))
        assert x.eq(rank).all()
    with pytest.raises(TypeError, match="is a Tensor"):
        sync.broadcast(x, 0)
    sync.broadcast([x], 2)
    assert x.eq(2).all()


@pytest.mark.parametrize(("layout", "backend"), [("abba", None), ("abab", "native")])
def test_one_ranks_mistake_is_an_error_on_all_and_writes_nothing(ranks, layout, backend):
    ranks(layout, backend).run(_refused)


def _in_other_groups(rank, world):
    pair, alone = dist.new_group([1, 3]), dist.new_subgroups(1)[0]
    layer = nn.Linear(3, 3)
    before, loss = layer.weight.detach().clone(), layer.weight.square().sum()
    qcomm.WeightSync(alone).broadcast(layer.parameters(), rank)
    with pytest.warns(match="outside its group") if rank % 2 == 0 else contextlib.nullcontext():
        qcomm.WeightSync(pair).broadcast(layer.state_dict(), 3)
    with pytest.raises(RuntimeError, match="inplace") if rank == 1 else contextlib.nullcontext():
        loss.backward()  # as after load_state_dict
    return before, layer.weight.detach()


def test_src_is_a_global_rank_and_other_ranks_are_left_alone(ranks):
    before, after = zip(*ranks("abba").run(_in_other_groups), strict=True)
    assert_same_bits(after, [before[rank] for rank in (0, 3, 2, 3)])


def _corrupted(rank, world):
    """The source's copy is damaged, so the change that it sends gives wrong values."""
    sync, x = qcomm.WeightSync(), trained(9000, seed=rank)
    sync.broadcast([x], 0)
    if rank == 0:
        x.copy_(trained(9000, 1, 1e-4))
        with torch.inference_mode():
            sync._kept._blocks[0][0][100] += 1
    with pytest.raises(RuntimeError, match="did not end with the source's bits"):
        sync.broadcast([x], 0)
    assert bool(x.isnan().all()) == (rank > 0)
    sync.broadcast([x], 0)
    assert_same_bits([x], [trained(9000, 1, 1e-4)])


def test_a_wrong_result_is_an_error_and_the_next_call_repairs_it(ranks):
    ranks("abba").run(_corrupted)


@small_slices(2**18)
def _peak(rank, world, numel):
    sync, x = qcomm.WeightSync(), torch.empty(1024, numel // 1024, dtype=torch.bfloat16).t()
    x.t().copy_(trained(numel // 1024, seed=rank))
    sync.broadcast([x[:1024].clone()], 0)  # the kernels load
    first = memory.peak_bytes(lambda: sync.broadcast([x], 0), warm=False)
    x.t().add_(1e-4 * (rank == 0))
    return first, memory.peak_bytes(lambda: sync.broadcast([x], 0), warm=False)


@wire.needs_counters
def test_only_the_sources_copy_grows_with_a_tensor(ranks):
    nbytes = 2**25  # in rounds of 2**20
    (first, later), *receivers = ranks("abba").run(_peak, nbytes // 2)
    assert first < 1.25 * nbytes
    assert max(later, *map(max, receivers)) < nbytes / 4


@small_slices()
def _one_dies(rank, world, victim):
    def state(step):
        return {name: trained(14336, step, 1e-3, seed) for seed, name in enumerate("abcde")}

    sync, tensors, survivors = qcomm.WeightSync(), state(0), sorted({*range(world)} - {victim})
    spare, src = dist.new_group(survivors), survivors[0]
    sync.broadcast(tensors, 0)
    tensors = tensors if rank else state(1)
    name, calls = "decode" if victim else "encode", iter(range(9))  # of 35 slices, 7 a tensor
    method = getattr(packing.Slice, name)

    def dying(*arguments):
        if rank == victim and next(calls, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
        return method(*arguments)

    start = time.monotonic()
    with mock.patch.object(packing.Slice, name, dying), pytest.raises(RuntimeError) as caught:
        sync.broadcast(tensors, 0)
    seconds, error = time.monotonic() - start, caught.value
    assert sorted(error.new + error.old + error.damaged) == list("abcde")
    assert all(repr(key) in str(error) for key in tensors)
    for keys, step in ((error.new, 1), (error.old, 0)):
        assert_same_bits([tensors[key] for key in keys], [state(step)[key] for key in keys])
    assert all(tensors[key].isnan().all() for key in error.damaged)

    tensors = state(2) if rank == src else tensors
    qcomm.WeightSync(spare).broadcast(tensors, src)
    assert all(torch.equal(bits(tensors[key]), bits(new)) for key, new in state(2).items())
    return seconds, error.damaged


@pytest.mark.parametrize(("layout", "victim"), [("aabb", 0), ("aabb", 3), ("abcd", 3)])
def test_when_a_rank_dies_the_others_learn_which_tensors_are_whole(layout, victim):
    with contextlib.closing(Ranks(layout)) as pool:
        results = pool.run(_one_dies, victim, may_die=True)
    assert results.pop(victim) == DEAD
    seconds, damaged = zip(*results, strict=True)
    assert max(seconds) < 30  # the group's timeout is 120
    assert any(damaged)


def test_the_example_sends_40_times_fewer_bytes():
    output, _ = torchrun("examples/weight_sync.py", ranks=2, forked=True)
    first, *_, last = map(float, re.findall(r"(\S+) times fewer", output))
    assert first < 2 < 40 < last
