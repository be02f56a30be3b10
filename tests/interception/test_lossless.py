"""Under `also=`, copies arrive bit for bit, and those in place send only their change."""

import contextlib
import gc
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import qcomm
from qcomm.collectives.kept import KeptCopy
from qcomm.collectives.packing import Slice
from qcomm.comm.link import all_gather_single
from tests.integrations.models import fsdp_mesh
from tests.interception import wire
from tests.interception.jobs import COPIES, N, compressing_nothing
from tests.lossless.samples import random_bits
from tests.lossless.weights import assert_same_bits, small_slices, trained
from tests.ranks import device


@contextlib.contextmanager
def lossless(**options):
    """A new region, which must compress something."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*compressed nothing")
        with qcomm.compress("rot2", also=COPIES, **options):
            yield


def _part(sender, receiver, numel, dtype):
    """Half weights, and half random bits, NaN among them."""
    generator = torch.Generator().manual_seed(100 * sender + receiver)
    part = random_bits(numel, dtype, generator)
    part[: numel // 2] = trained(numel // 2, seed=100 * sender + receiver).to(dtype)
    return part.to(device())


@small_slices()
def _every_form(rank, world, dtype, async_op):
    def check(function, outputs, expected, *arguments, **options):
        with lossless(min_numel=1):
            work = function(*arguments, async_op=async_op, **options)
        assert not async_op or (work.wait() and work.is_success())
        assert_same_bits(outputs, expected)

    def part(sender, receiver=0, numel=9001):
        return _part(sender, receiver, numel, dtype)

    def empty(*shape):
        return torch.empty(shape, dtype=dtype, device=device())

    ranks, x, root = range(world), part(rank), world - 1
    everyones = [part(each) for each in ranks]
    check(dist.broadcast, [out := x.clone()], [part(root)], out, root)
    check(all_gather_single, [out := empty(world * 9001)], [torch.cat(everyones)], out, x)
    check(all_gather_single, [out := empty(9001, world).t()], [torch.stack(everyones)], out, x)
    check(dist.all_gather, out := list(empty(9001, world).t()), everyones, out, x)
    uneven = [part(each, numel=each * 7001) for each in ranks]
    check(dist.all_gather, out := [*map(torch.empty_like, uneven)], uneven, out, uneven[rank])

    sent, received = [part(rank, each) for each in ranks], [part(each, rank) for each in ranks]
    check(dist.all_to_all_single, [out := torch.cat(sent)], [torch.cat(received)], out, out)
    out = list(empty(world, 9001)) if rank == root else None
    check(dist.gather, out or [], everyones * (rank == root), x, out, root)
    parts = sent if rank == root else None
    check(dist.scatter, [out := empty(9001)], [part(root, rank)], out, parts, root)

    sent = [part(rank, each, rank * (each + 2) % 5 * 3001) for each in ranks]  # none from rank 0
    received = [part(each, rank, each * (rank + 2) % 5 * 3001) for each in ranks]
    check(dist.all_to_all, out := [*map(torch.empty_like, received)], received, out, sent)
    sizes = [*map(len, received)], [*map(len, sent)]
    out = empty(sum(sizes[0]))
    check(dist.all_to_all_single, [out], [torch.cat(received)], out, torch.cat(sent), *sizes)
    assert_same_bits([x], [part(rank)])


# Rank 3 of "abaa" is no carrier.
@pytest.mark.parametrize(
    ("layout", "backend", "dtype", "async_op"),
    [
        ("abaa", None, torch.bfloat16, True),
        ("abaa", None, torch.uint8, False),
        ("aabb", None, torch.float64, False),
        ("ab", None, torch.int64, True),
        ("abaa", "native", torch.float32, True),
        ("abaa", "native", torch.float8_e4m3fn, False),
    ],
)
def test_every_form_of_copy_arrives_bit_for_bit(ranks, layout, backend, dtype, async_op):
    ranks(layout, backend).run(_every_form, dtype, async_op)


def _functional_and_compiled(rank, world):
    parts, group = [_part(each, 0, N, torch.bfloat16) for each in range(world)], dist.group.WORLD
    x, small = parts[rank], torch.full((2,), rank, device=device())
    gather = getattr(functional, "all_gather_single", functional.all_gather_tensor)
    compiled = torch.compile(lambda x: gather(x, 0, group), backend="aot_eager", fullgraph=True)
    calls = [
        (lambda: functional.broadcast(x, 1, group), parts[1]),
        (lambda: compiled(x), torch.cat(parts)),
        (
            lambda: functional.all_gather_into_tensor_coalesced([small, x], group)[1],
            torch.cat(parts),
        ),
    ]
    for call, expected in calls:
        with lossless():
            found = call()
        assert_same_bits([functional.wait_tensor(found)], [expected])
    with lossless():
        dist.broadcast_object_list(objects := [bytes([rank]) * N], 1, device=device())
    assert objects == [b"\1" * N]
    model = nn.Linear(1, N, bias=False, device=device())
    model.weight.data = x.view(N, 1).clone()
    with lossless():
        DistributedDataParallel(model)  # which broadcasts from C++
    assert_same_bits([model.weight.view(-1)], [parts[0]])


def test_functional_compiled_and_coalesced_copies(ranks):
    ranks("ab").run(_functional_and_compiled)


def _parameters(count):
    return [nn.Parameter(trained((256, 256), seed=seed)) for seed in range(count)]


def zero(rank, world, as_buckets=False):
    parameters = _parameters(2 * world)
    optimizer = ZeroRedundancyOptimizer(
        parameters, torch.optim.SGD, lr=5e-4, parameters_as_bucket_view=as_buckets
    )

    def step(number):
        for seed, each in enumerate(parameters):
            each.grad = trained(each.shape, seed=100 * number + seed)
        optimizer.step()

    return step, parameters


def zero_with_buckets(rank, world):
    return zero(rank, world, as_buckets=True)


def muon(rank, world):
    """The list is padded to a multiple of the ranks with one tensor, again and again."""
    parameters = _parameters(5 * world - 2)
    padded = parameters + [torch.zeros_like(parameters[0])] * world

    @torch.no_grad()
    def step(number):
        for first in range(0, len(parameters), world):
            padded[first + rank].add_(trained((256, 256), seed=number + rank), alpha=5e-4)
            dist.all_gather(padded[first : first + world], padded[first + rank])

    return step, parameters


def megatron(rank, world, in_place=True):
    """One buffer holds two buckets."""
    buffer = trained((2, world * 2**16))

    def step(number):
        works = []
        for bucket in buffer:
            own = bucket.chunk(world)[rank]
            own = own if in_place else own.clone()
            own.add_(trained(2**16, seed=number + rank), alpha=5e-4)
            works.append(all_gather_single(bucket, own, async_op=True))
        for work in works:
            work.wait()

    return step, [buffer]


def separate_shards(rank, world):
    return megatron(rank, world, in_place=False)


def _beside_a_twin(rank, world, job):
    (step, tensors), (twins_step, twins) = job(rank, world), job(rank, world)
    for number in range(1, 4):
        twins_step(number)
        with wire.counting() as counted, qcomm.profile(show=False, gbits=1) as traffic, lossless():
            step(number)
        assert_same_bits(tensors, twins)
    assert not torch.equal(tensors[0], job(rank, world)[1][0])
    return counted.leaving, traffic.to_dict(), sum(each.nbytes for each in tensors)


@wire.needs_counters
@pytest.mark.on_cpu
@pytest.mark.parametrize("job", [zero, zero_with_buckets, muon, megatron, separate_shards])
def test_sharded_optimizers_send_only_the_change(ranks, job):
    """Steps of 1e-5 take about 1 bit a value. Plain bf16 takes 16, if it crosses only once."""
    leaving, report, nbytes = ranks("aabb").run(_beside_a_twin, job)[0]
    padding = 2 * 256 * 256 * 11.6 / 8 * (job is muon)  # it is overwritten, so it is no base
    assert sum(leaving.values()) < nbytes / 8 + padding
    headers = 8 * 2000  # gloo's, in at most 8 calls
    assert report["bytes_between_nodes"] == pytest.approx(max(leaving.values()), abs=headers)
    assert {row["note"] for row in report["rows"]} == {"by a region, losslessly"}


@small_slices()
def _drifting(rank, world):
    buffer = trained((world, N), seed=rank).to(device())
    for step in range(4):
        expected = trained((world, N), step, 1e-4).to(device())
        buffer[rank] = expected[rank]
        buffer[0, 5000] += rank == 1 and step == 2
        with lossless():
            all_gather_single(buffer.view(-1), buffer[rank])
        assert_same_bits([buffer], [expected])


@pytest.mark.parametrize("backend", [None, "native"])
def test_a_rank_that_has_drifted_is_repaired(ranks, backend):
    ranks("abaa", backend).run(_drifting)


def _noise(rank, world):
    x = random_bits(2**18, torch.bfloat16, torch.Generator().manual_seed(rank))
    calls = [  # with the copies of `x` that must cross
        (lambda: dist.broadcast(x.clone(), 0), 1),
        (lambda: all_gather_single(x.new_zeros(2 * len(x)), x), 2),
        (lambda: dist.all_to_all_single(torch.empty_like(x), x), 1),
    ]
    growth = []
    for call, copies in calls * 2:
        with wire.counting() as counted, lossless():
            call()
        growth.append(counted.total / (copies * x.nbytes))
    return growth[len(calls) :]


@wire.needs_counters
@pytest.mark.on_cpu
def test_random_bits_grow_by_less_than_a_hundredth(ranks):
    assert all(1 < each < 1.01 for each in ranks("ab").run(_noise)[0])


def _kept(rank, world):
    def copies():
        gc.collect()
        return sum(type(each) is KeptCopy for each in gc.get_objects()) - before

    before = 0
    before, buffer = copies(), torch.zeros(4 * N, device=device())
    with lossless():
        for _ in range(3):
            dist.broadcast(buffer.clone(), 0)
        assert copies() == 0
        for start in range(0, 3 * N + 1, N // 4):
            dist.broadcast(buffer[start : start + N], 0)
        dist.broadcast(buffer[:N], 0)
    assert copies() == 2 * (rank == 0)  # the last two views, which do not overlap
    del buffer
    assert copies() == 0

    layers = [torch.zeros(world, N, device=device()) for _ in range(4)]
    with lossless():
        for each in layers:
            all_gather_single(each.view(-1), each[rank])
            each.untyped_storage().resize_(0)
        assert copies() == 1
    assert copies() == 0


def test_a_senders_copies_last_only_as_long_as_their_memory(ranks):
    ranks("ab").run(_kept)


def _left_to_torch(rank, world):
    x, inside = torch.zeros(N, device=device()), fsdp_mesh(2, 2).get_all_groups()[1]
    with compressing_nothing(qcomm.compress("rot6", also=COPIES)) as said:
        dist.broadcast(x[1:], 0)
        dist.all_to_all_single(x[:world], x[-world:])
        dist.broadcast(x, group=inside, group_src=0)
        with qcomm.exact():
            dist.broadcast(x, 0)
    reasons = "fewer values than min_numel; inside exact(); its group is inside one node."
    assert said[0].endswith(reasons)
    with compressing_nothing(qcomm.compress("rot6", also=["gather"])) as said:
        dist.broadcast(x, 0)
    assert 'also= lacks "broadcast"' in said[0]


def test_other_copies_are_left_to_torch(ranks):
    ranks("aabb").run(_left_to_torch)


def _with_a_barrier(rank, world):
    tensors = [trained(N, seed=10 * rank + seed) for seed in range(4)]
    with lossless():
        works = [dist.broadcast(t, seed % 2, async_op=True) for seed, t in enumerate(tensors)]
    dist.barrier()
    assert all(work.is_completed() for work in works)
    assert works[0].get_future().wait()[0] is tensors[0]
    assert_same_bits(tensors, [trained(N, seed=seed % 2 * 10 + seed) for seed in range(4)])


@pytest.mark.on_cpu
def test_a_barrier_waits_for_asynchronous_copies(ranks):
    ranks("ab").run(_with_a_barrier)


def _faults(rank, world):
    x, encode = trained(2 * N, seed=rank), Slice.encode
    with lossless():
        with pytest.raises(ValueError, match=f"length: {N} on rank 0; {N + 1} on rank 1"):
            dist.broadcast(x[: N + rank], 0)
        with pytest.raises(ValueError, match="root: 0 on rank 0; 1 on rank 1"):
            dist.broadcast(x, rank)
        with pytest.raises(ValueError, match="rank 1 sends 2 values to rank 0, which expects 1"):
            dist.all_to_all_single(x[:2], x[2 : 4 + rank], [1, 1], [1 + rank, 1])
    assert_same_bits([x], [trained(2 * N, seed=rank)])

    def damaging(self, words, base, message):
        length = encode(self, words, base, message)
        message[length // 2] ^= 1
        return length

    for call in (
        lambda group: all_gather_single(x.new_zeros(2 * len(x)), x, group),
        lambda group: dist.all_to_all_single(torch.empty_like(x), x, group=group),
    ):
        group = dist.new_group()
        damage = mock.patch.object(Slice, "encode", damaging)
        with damage, lossless(), pytest.raises(RuntimeError, match="the wrong checksum"):
            call(group)


@pytest.mark.on_cpu
def test_disagreement_and_damage_are_errors(ranks):
    ranks("ab").run(_faults)
