"""What a region compresses, bit for bit, and what it leaves alone."""

import contextlib
import threading
import warnings
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.nn.parallel import DistributedDataParallel
from torch.utils import checkpoint

import qcomm
from qcomm.comm import topology
from qcomm.comm.link import all_gather_single, reduce_scatter_single
from tests.collectives.truth import (
    all_reduced,
    assert_identical,
    data,
    node_sums,
    relative_error,
    rounded,
    total,
)
from tests.integrations.models import INT8_ERROR, batch, flat_gradients, fsdp_mesh, mlp
from tests.interception.jobs import (
    LAYER,
    MOVES,
    N,
    compressing_nothing,
    everything,
    in_backward,
    in_layer,
)
from tests.programs import python
from tests.ranks import device


def _finish(work):
    return work is None or work.wait()


def is_rounded(group=None, numel=N):
    """Whether a gradient here is. Sums of these integers are exact in any order."""
    x = torch.arange(numel, device=device()).float().square() % 1021
    summed = x.clone()
    in_backward(lambda: dist.all_reduce(summed, group=group))
    return not torch.equal(summed, x * dist.get_world_size(group))


def _every_form(rank, world, dtype, async_op):
    parts = data(world, world, N, dtype=dtype)
    x, same = parts[rank], lambda a, b: assert_identical([a, b.to(dtype)])
    summed, gathered = total([p[rank] for p in parts], "int8"), [rounded(p, "int8") for p in parts]
    swapped = torch.stack([each[rank] for each in gathered])
    options = {"async_op": async_op}
    with everything(), in_layer(x):
        _finish(dist.all_reduce(out := x.clone(), dist.ReduceOp.AVG, **options))
        same(out, all_reduced(parts, "int8", average=True))
        _finish(reduce_scatter_single(out := x.new_empty(N), x.view(-1), **options))
        same(out, summed)
        _finish(dist.reduce_scatter(out := x.new_empty(N), list(x), **options))
        same(out, summed)
        _finish(all_gather_single(out := x.new_empty(world * world, N), x, **options))
        same(out, torch.cat(gathered))
        _finish(dist.all_gather(list(out := x.new_empty(world, world, N)), x, **options))
        same(out, torch.stack(gathered))
        _finish(dist.all_to_all_single(out := torch.empty_like(x), x, **options))
        same(out, swapped)
        _finish(dist.all_to_all(list(out := torch.empty_like(x)), list(x), **options))
        same(out, swapped)
        group = dist.group.WORLD
        same(functional.all_reduce(x, "sum", group).wait(), all_reduced(parts, "int8"))
        same(functional.all_to_all_single(x, None, None, group).wait(), swapped)
    same(x, data(world, world, N, dtype=dtype)[rank])


@pytest.mark.parametrize("backend", [None, "native"])
@pytest.mark.parametrize(
    ("dtype", "async_op"), [(torch.float32, True), (torch.bfloat16, False), (torch.float16, True)]
)
def test_every_form_of_call_gives_the_reference_bits(ranks, backend, dtype, async_op):
    ranks(3, backend).run(_every_form, dtype, async_op)


def _on_two_nodes(rank, world):
    parts = data(world, 3 * N + 5)
    with everything("rot6"), in_layer(parts[rank]):
        dist.all_reduce(out := parts[rank].clone())
    assert_identical([out, all_reduced(node_sums(parts, "abab"), "rot6")])


@pytest.mark.parametrize("backend", [None, "native"])
def test_nodes_sum_exactly_first(ranks, backend):
    """As NCCL is driven, that is a float reduce-scatter of torch's, inside the region."""
    ranks("abab", backend).run(_on_two_nodes)


def _uneven_lists(rank, world, sizes):
    parts = data(world, sum(sizes))
    width = max(sizes)

    def padded(x):
        return torch.nn.functional.pad(x, (0, width - len(x)))

    with everything("rot4"), in_layer(parts[rank]):
        dist.reduce_scatter(out := parts[0].new_empty(sizes[rank]), list(parts[rank].split(sizes)))
        expected = total([padded(p.split(sizes)[rank]) for p in parts], "rot4")[: sizes[rank]]
        assert_identical([out, expected])
        outs = [parts[0].new_empty(size) for size in sizes]
        dist.all_gather(outs, parts[rank][: sizes[rank]])
        for out, part in zip(outs, parts, strict=True):
            assert_identical([out, rounded(padded(part[: len(out)]), "rot4")[: len(out)]])


@settings(max_examples=8, deadline=None)
@given(st.lists(st.integers(0, 9000), min_size=2, max_size=2), st.integers(0, 2))
def test_uneven_lists_are_padded(ranks, sizes, place):
    ranks(3).run(_uneven_lists, [*sizes[:place], N, *sizes[place:]])


def _coalesced(rank, world):
    warnings.simplefilter("ignore", FutureWarning)
    large, small = data(world, N), [torch.tensor([0.1 * r, 1e4 + r]).to(device()) for r in range(2)]
    tensors, group = [small[rank], large[rank], small[rank] * 2], dist.group.WORLD
    with everything():
        sums = in_backward(lambda: functional.all_reduce_coalesced(tensors, "sum", group))
        parts = in_backward(
            lambda: functional.reduce_scatter_tensor_coalesced(tensors, "sum", [0] * 3, group)
        )
    exact = [sum(small), sum(large), sum(small) * 2]
    for found, expected in [(sums, exact), (parts, [each.chunk(2)[rank] for each in exact])]:
        assert_identical([[each.wait() for each in found[::2]], expected[::2]])
        assert 0 < relative_error(found[1].wait(), expected[1]) < INT8_ERROR
    if device().type == "cpu":  # only gloo has it
        lists = [[torch.empty_like(each) for each in tensors] for _ in range(world)]
        with everything(), in_layer(large[rank]):
            dist.all_gather_coalesced([each[1:] for each in lists], [large[rank], large[rank][:2]])
        assert_identical([lists[1][1:], [rounded(large[1], "int8"), large[1][:2]]])


def test_each_tensor_of_a_coalesced_call_is_judged_by_itself(ranks):
    ranks(2).run(_coalesced)


def _left_alone(rank, world):
    x = data(world, N)[rank]

    def run():
        outs = [x[1:].clone(), x.double(), (x * 999).long(), x.clone(), x.clone(), x.clone()]
        for each in outs[:3]:
            dist.all_reduce(each)
        dist.all_reduce(outs[3], dist.ReduceOp.MAX)
        dist.broadcast(outs[4], 0)
        dist.reduce(outs[5], 0)
        outs[5] *= rank == 0
        all_gather_single(gathered := x.new_empty(world * N), x)
        dist.all_to_all_single(swapped := torch.empty_like(x), x)
        dist.scatter(part := torch.empty_like(x), [x] * world if rank == 0 else None)
        return [*outs, gathered, swapped, part]

    outside = run()
    with compressing_nothing(qcomm.compress("mx4", layers=LAYER)) as said:
        assert_identical([in_backward(run), LAYER(x, run), outside])
    for reason in (
        "min_numel",
        "not fp32",
        "neither SUM",
        "never compressed",
        'lacks "all_gather"',
    ):
        assert reason in said[0]
    large = torch.full_like(x, 2.0**20).bfloat16()
    with compressing_nothing(qcomm.compress("fp16")):  # which is no smaller, and would overflow
        in_backward(lambda: dist.all_reduce(large))
    assert large.eq(2**21).all()


def test_all_else_is_exact(ranks):
    ranks(2).run(_left_alone)


def _nesting(rank, world):
    mesh = fsdp_mesh(2, 2)
    rows, columns = mesh.get_all_groups()

    def seen():
        return [is_rounded(group) for group in (None, rows, columns)]

    region = qcomm.compress("mx4", mesh["shard"])
    with region:
        assert seen() == [False, False, True]
        with qcomm.exact():
            assert seen() == [False] * 3
            with region, qcomm.compress("mx4", rows, min_numel=64):
                assert seen() == [False, True, True]
                assert is_rounded(rows, 64)
                assert not is_rounded(rows, 63)
        with contextlib.suppress(KeyError), qcomm.compress("mx4"), qcomm.compress("fp32", rows):
            assert seen() == [True, False, True]
            raise KeyError
        assert seen() == [False, False, True]
        others = []
        thread = threading.Thread(target=lambda: others.extend(seen()))
        thread.start()
        thread.join()
        assert others == [False] * 3
    assert seen() == [False] * 3
    assert qcomm.compress("mx4", mesh)(seen)() == [False, True, True]
    with qcomm.compress("mx4", dist.new_group([0, 1])):  # which ranks 2 and 3 are not in
        assert seen() == [False, False, rank < 2]


def test_the_innermost_region_that_names_the_group_decides(ranks):
    ranks(4).run(_nesting)


def _hooked(rank, world, wrapper, options):
    def gradients():
        model = mlp(2, 256)
        if wrapper == "ddp":
            with qcomm.exact():  # DDP's own gather of the parameters' sizes
                model = DistributedDataParallel(model)
            qcomm.compress_ddp(model, "rot6", **options)
        else:
            fully_shard(model[0], mesh=fsdp_mesh(world), reshard_after_forward=2)
            qcomm.compress_fsdp(fully_shard(model, mesh=fsdp_mesh(world)), "rot6", **options)
        model(batch(rank, 0, 256)).square().mean().backward()
        qcomm.all_reduce(direct := data(world, N)[rank], format="rot6")
        with qcomm.exact():
            return flat_gradients(model), direct

    outside = gradients()
    groups = fsdp_mesh(world)
    with compressing_nothing(qcomm.compress("rot2", groups, also=MOVES, min_numel=1)):
        assert_identical([gradients(), outside])


@pytest.mark.parametrize("backend", [None, "native"])
@pytest.mark.parametrize(
    ("wrapper", "options"),
    [
        ("ddp", {"error_feedback": True}),
        ("fsdp", {}),
        ("fsdp", {"start_step": 1}),
    ],
)
def test_nothing_is_compressed_twice(ranks, backend, wrapper, options):
    ranks("abab", backend).run(_hooked, wrapper, options)


def _in_any_order(rank, world):
    """Rank 1 receives before it reduces, which a call that blocked would never let it."""
    parts, token = data(world, 12, N), torch.zeros(1)
    tensors = [x.clone() if index % 3 else x[:9].clone() for index, x in enumerate(parts[rank])]
    with everything():
        if rank == 1:
            dist.recv(token, 0)
        works = [LAYER(each, partial(dist.all_reduce, each, async_op=True)) for each in tensors]
        if rank == 0:
            dist.send(token, 1)
    barrier = dist.barrier(async_op=bool(rank))
    _finish(barrier)
    assert all(work.is_completed() for work in works)
    for index in range(12)[:: 1 - 2 * rank]:
        assert works[index].get_future().wait()[0] is tensors[index]
        both = [each[index] for each in parts]
        expected = all_reduced(both, "int8") if index % 3 else both[0][:9] + both[1][:9]
        assert_identical([tensors[index], expected])


@pytest.mark.on_cpu
def test_asynchronous_calls_do_not_block_and_a_barrier_waits_for_them(ranks):
    ranks(2).run(_in_any_order)


def _two_functional_calls(rank, world):
    """torch's function names the op `all_to_all_single`, which is also a method of a group."""
    x, group = data(world, world, N)[rank], dist.group.WORLD
    with torch.inference_mode(), everything(), in_layer(x):
        pending = [functional.all_to_all_single(x, None, None, group) for _ in range(2)]
        dist.barrier()  # from here on, only C++ holds the first call's handle
        assert_identical([each.wait() for each in pending])


@pytest.mark.on_cpu
def test_a_functional_call_can_be_waited_for_after_a_later_one(ranks):
    ranks(2).run(_two_functional_calls, timeout=60)


def _unusual_tensors(rank, world):
    parts = data(world, 128, 128)
    expected = all_reduced(parts, "int8")
    with everything(), in_layer(parts[rank]):
        dist.all_reduce(strided := parts[rank].t().contiguous().t())
        saved = parts[rank].clone().requires_grad_()
        square = saved.square()
        dist.all_reduce(saved.detach())
        square.sum().backward()  # which a new version of `saved` would stop
        with torch.inference_mode():
            dist.all_reduce(inferred := parts[rank].clone(), async_op=True).wait()
        direct = dist.group.WORLD.allreduce([last := parts[rank].clone()])
        assert direct.result()[0] is last
        assert direct.is_completed() or last.is_cuda
        poisoned = parts[rank].clone()
        poisoned[0, 0] = torch.inf if rank else 0
        dist.all_reduce(poisoned)
        with pytest.raises(ValueError, match="may share memory"):
            dist.all_reduce(parts[rank][0].expand(128, 128))
        with pytest.raises((RuntimeError, ValueError)):  # torch's own
            reduce_scatter_single(parts[0].new_empty(3), parts[rank])
    assert_identical([expected, strided, saved.detach(), inferred, last])
    assert not poisoned[0, 0].isfinite()


def test_unusual_tensors(ranks):
    ranks(2).run(_unusual_tensors)


def _stochastic(rank, world, shape):
    x, state, results = data(world, *shape)[0], torch.get_rng_state(), []
    with qcomm.compress("mx4:stochastic_casting=true"):
        for _ in range(64):
            results.append(x.clone())
            in_backward(lambda: dist.all_reduce(results[-1], dist.ReduceOp.AVG))
    assert torch.equal(torch.get_rng_state(), state)
    errors = [(each - x).norm() for each in (results[0], sum(results) / 64)]
    assert errors[1] < errors[0] / 3  # 8 times less, but for mx4's clipped peaks
    return results[-1]


@pytest.mark.parametrize(("backend", "shape"), [(None, (128, 128)), ("native", (N,))])
def test_noise_is_new_in_each_call_and_not_torchs(ranks, backend, shape):
    assert_identical(ranks(2, backend).run(_stochastic, shape))


def _around_the_compiler(rank, world):
    def broken_graph(x):
        x = x + 1
        torch._dynamo.graph_break()
        return torch.compiler.disable(is_rounded)()

    def inside(x):
        with qcomm.compress("mx4"):
            return torch.compiler.disable(is_rounded)()

    def made_outside(x):
        with region:
            return torch.compiler.disable(is_rounded)()

    x, region = data(world, N)[rank], qcomm.compress("mx4")
    with region:
        assert torch.compile(broken_graph, backend="aot_eager")(x)
    for function in (inside, made_outside):
        with pytest.raises(Exception, match=r"put it around the call|Unsupported context manager"):
            torch.compile(function, backend="aot_eager", fullgraph=True)(x)
        torch._dynamo.reset()
        assert torch.compile(function, backend="aot_eager")(x)


def test_the_compiler_never_drops_a_region(ranks):
    ranks(2).run(_around_the_compiler)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"also": "send"}, TypeError, r"pass also=\('send',\)"),
        ({"also": ("reduce",)}, ValueError, "also has 'reduce'"),
        ({"layers": LAYER, "format": "mx4:stochastic_casting=true"}, ValueError, "is stochastic"),
        ({"layers": "blocks"}, TypeError, "layers must be a module or a list"),
        ({"layers": [torch.ones(1)]}, TypeError, "as in layers=model.layers"),
        ({"layers": torch.nn.Linear}, TypeError, "but has <class"),
        ({"min_numel": -1}, ValueError, "min_numel=-1"),
        ({"min_numel": 1e4}, TypeError, "min_numel must be an integer"),
        ({"format": "hfp8"}, ValueError, "hide an overflow"),
    ],
)
def test_bad_arguments(options, error, words):
    with pytest.raises(error, match=words):
        qcomm.compress(**{"format": "rot6", **options})


def test_a_region_that_is_never_entered_says_so():
    with pytest.warns(RuntimeWarning, match="never entered"):
        qcomm.compress("rot6")


def test_nothing_is_installed_until_a_region_is_entered():
    script = """
import torch, qcomm
def installed():
    return torch._C._dispatch_has_kernel_for_dispatch_key("c10d::allreduce_", "BackendSelect")
region = qcomm.compress("rot6")
with qcomm.exact():
    print(installed())
with region:  # with no process group, as a script on one process has it
    print(installed())
"""
    assert python("-c", script)[0].split() == ["False", "True"]


def test_a_region_without_collectives_says_so():
    with compressing_nothing(qcomm.compress("rot6")) as said:
        pass
    assert "None of torch's own collectives ran in it" in said[0]


def _patched_in_torch():
    classes = [
        *(torch._C.Future, dist.ProcessGroup, torch.enable_grad),
        *(checkpoint._CheckpointFrame, checkpoint.CheckpointFunction),
        *(DistributedDataParallel, FSDPParamGroup),
    ]
    hooks = torch.nn.modules.module._global_forward_pre_hooks
    return [*(dict(vars(each)) for each in classes), dict(hooks)]


def _restored(rank, world):
    before = _patched_in_torch()
    assert not any("qcomm" in str(getattr(v, "__module__", "")) for d in before for v in d.values())
    region, profile = qcomm.compress("rot6"), qcomm.profile(show=False, gbits=1)
    for outer, inner in [(region, profile), (profile, region), (region, region)]:
        with contextlib.suppress(KeyError), outer:
            with inner:
                assert is_rounded()
            assert all(now != then for now, then in zip(_patched_in_torch(), before, strict=True))
            raise KeyError
        assert _patched_in_torch() == before

    # A callback runs in its region even after that has ended, and so patches torch again.
    future = torch.futures.Future()
    with region:
        inside = future.then(lambda _: _patched_in_torch())
    future.set_result(None)
    assert inside.wait() != before
    assert _patched_in_torch() == before


def test_torchs_classes_are_restored_after_the_last_region_or_profile(ranks):
    ranks(2).run(_restored)


def test_a_region_that_cannot_be_entered_leaves_torch_as_it_was():
    before = _patched_in_torch()
    with mock.patch.object(DistributedDataParallel, "_pre_forward"):
        del DistributedDataParallel._pre_forward
        with pytest.raises(KeyError, match="_pre_forward"), qcomm.compress("rot6"):
            pass
    assert _patched_in_torch() == before


def test_a_rename_in_torch_does_not_break_the_import():
    script = """
import torch.utils.checkpoint
for owner, name in [
    (torch._C, "_get_obj_in_tls"),
    (torch._C, "_is_key_in_tls"),
    (torch._C, "_distributed_c10d"),
    (torch._C._dynamo.eval_frame, "_FrameAction"),
    (torch.library, "_register_effectful_op"),
    (torch.utils.checkpoint, "_CheckpointFrame"),
    (torch.utils._python_dispatch, "TorchDispatchMode"),
]:
    delattr(owner, name)
torch.ops._c10d_functional = None
import qcomm
"""
    assert "may drop or reorder qcomm.all_to_all" in python("-c", script)[1]


def _inside_a_node(rank, world):
    across, inside = fsdp_mesh(2, 2).get_all_groups()
    with qcomm.compress("mx4"):
        assert [is_rounded(each) for each in (None, across, inside)] == [True, True, False]
    with compressing_nothing(qcomm.compress("mx4", inside)) as said:
        assert not is_rounded(inside)
    assert "its group is inside one node" in said[0]


def test_a_group_inside_one_of_several_nodes_stays_exact(ranks):
    ranks("aabb").run(_inside_a_node)


def _alone_in_a_region(rank, world):
    pair = dist.new_group([0, 1])
    if rank < 2:
        with (
            mock.patch.object(topology, "_PATIENCE", timedelta(seconds=0.2)),
            compressing_nothing(everything()),
        ):
            assert not is_rounded(pair)


def test_it_stays_exact_too_if_the_other_ranks_never_say_where_they_are(ranks):
    ranks("aab").run(_alone_in_a_region)


def _same_ranks(rank, world):
    twin = dist.new_group()
    with qcomm.compress("mx4", dist.group.WORLD):
        assert is_rounded(twin)
    with qcomm.compress("mx4", twin):
        assert is_rounded()


def test_groups_of_the_same_ranks_match_each_other(ranks):
    ranks(2).run(_same_ranks)
