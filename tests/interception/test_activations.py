"""Activations are rounded only inside named layers, and alike when a forward pass is repeated."""

import contextlib
import copy
import functools
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, parallel
from torch.utils import checkpoint

import qcomm
from qcomm.comm.link import all_gather_single
from tests.collectives.truth import assert_identical, data, relative_error
from tests.integrations.models import fsdp_mesh, normal
from tests.interception.jobs import LAYER, MOVES, N, compressing_nothing, everything

pytestmark = pytest.mark.on_cpu

WIDTH = 128
ROT8 = 0.03  # some twenty roundings of 0.6%, whose squares add up


def gathered(x):
    all_gather_single(out := x.new_empty(dist.get_world_size() * len(x), *x.shape[1:]), x)
    return out


def _what_a_layer_sends(rank, world, mode):
    x, weight = data(world, 128, 128)[rank], nn.Parameter(normal((128, 128), rank))
    mask = torch.full((128, 128), torch.finfo(torch.float32).min).triu(1)

    def send():
        chosen = torch.zeros_like(x).scatter_(1, x.topk(9).indices, 1).cumsum(0) * 1001
        scratch = x * 2
        tensors = {
            "a weight": weight.detach(),
            "a weight's cast": weight.type_as(x.bfloat16()).detach(),
            "a weight's copy": x.new_empty(128, 128).copy_(weight.detach().t()),
            "a weight in used memory": scratch.copy_(weight.detach()),
            "counts": chosen,
            "positions": x.argsort().float(),
            "a mask": mask,
            "a statistic": torch.stack([x, 2 * x]).square().mean(0) + 1,
            "the input": x,
            "a product": (x @ weight).tanh().detach(),
            "a cast": x.bfloat16(),
            "a gathered input": gathered(x),
            "a filled buffer": torch.empty(128, 128).copy_(x),
        }
        return {
            name: [gathered(each), functional.all_reduce(each, "sum", dist.group.WORLD) + 0]
            for name, each in tensors.items()
        }

    with getattr(torch, mode)():
        plain = send()
        with everything():
            found = LAYER(x, send)
            assert_identical([send(), plain])
    return [name for name in plain if not any(map(torch.equal, found[name], plain[name]))], [
        name for name in plain if all(map(torch.equal, found[name], plain[name]))
    ]


@pytest.mark.parametrize("mode", ["enable_grad", "no_grad", "inference_mode"])
def test_only_what_is_computed_from_the_input_is_rounded(ranks, mode):
    rounded, exact = ranks("ab").run(_what_a_layer_sends, mode)[0]
    assert rounded == ["the input", "a product", "a cast", "a gathered input", "a filled buffer"]
    assert len(exact) == 8


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).tanh()).tanh()


class Stack(nn.Module):
    def __init__(self, world, sequence):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.call = nn.ModuleList([Block(), Block()]), lambda layer, x: layer(x)
        outside = Shard(0) if sequence else None
        for layer in self.layers:
            plan = {
                "up": parallel.ColwiseParallel(input_layouts=outside),
                "down": parallel.RowwiseParallel(output_layouts=outside),
            }
            parallel.parallelize_module(layer, fsdp_mesh(world), plan)

    def forward(self, x):
        for layer in self.layers:
            x = self.call(layer, x)
        return x


def step(run, rank):
    """The output, the input's gradient, and the calls that stayed exact."""
    x = normal((256, WIDTH), rank).requires_grad_()
    with qcomm.profile(show=False, gbits=1) as traffic:
        (y := run(x)).square().sum().backward()
        results = y.detach() + 0, x.grad + 0
    rows = [row for row in traffic.to_dict()["rows"] if row["collective"] != "set-up"]
    exact = [row for row in rows if row["note"] != "by a region, as rot8" and row["bytes"] > N]
    return *results, sum(row["calls"] for row in exact)


def _compiled(model, how):
    torch._dynamo.reset()
    if how == "whole":
        return torch.compile(model, fullgraph=True)
    for index, layer in enumerate(model.layers):
        if how == "each":
            model.layers[index] = torch.compile(layer, fullgraph=True)
        elif how == "in place":
            layer.compile(fullgraph=True)
    return model


def _parallel(rank, world, sequence, how):
    model, seed = Stack(world, sequence), rank * sequence
    run, calls = _compiled(model, how), 8 if sequence else 4
    with qcomm.compress("rot8"):
        y, gradient, exact = step(run, seed)
    plain = step(run, seed)
    assert plain[2] == calls
    assert_identical([y, plain[0]])
    assert exact == calls - 2
    assert 0 < relative_error(gradient, plain[1]) < ROT8

    for count in (1, 2, 2):
        graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        with qcomm.compress("rot8", fsdp_mesh(world), layers=model.layers[:count], also=MOVES):
            y, gradient, exact = step(run, seed)
        assert exact == (calls - 2) // 2 * (2 - count), (count, exact)
        assert 0 < relative_error(y, plain[0]) < ROT8
        assert 0 < relative_error(gradient, plain[1]) < ROT8
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs
    assert_identical([step(run, seed), plain])


@pytest.mark.parametrize(
    ("sequence", "how"),
    [
        (False, ""),
        (True, ""),
        (False, "whole"),
        (True, "whole"),
        (True, "each"),
        (False, "in place"),
    ],
)
def test_tensor_and_sequence_parallelism(ranks, sequence, how):
    ranks("ab").run(_parallel, sequence, how)


class Own(torch.autograd.Function):
    """Checkpointing as Megatron and DeepSpeed do it."""

    @staticmethod
    def forward(context, function, x):
        context.function, context.x = function, x.detach().requires_grad_()
        return function(x)

    @staticmethod
    def backward(context, gradient):
        with torch.enable_grad():
            y = context.function(context.x)
        y.backward(gradient)
        return None, context.x.grad


def _offloaded(function, x):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        return checkpoint.checkpoint(function, x, use_reentrant=False)


CHECKPOINTS = {
    "torch's": functools.partial(checkpoint.checkpoint, use_reentrant=False),
    "reentrant": functools.partial(checkpoint.checkpoint, use_reentrant=True),
    "selective": functools.partial(
        checkpoint.checkpoint,
        use_reentrant=False,
        context_fn=lambda: checkpoint.create_selective_checkpoint_contexts(
            [torch.ops.aten.mm.default]
        ),
    ),
    "offloaded": _offloaded,
    "a framework's own": Own.apply,
}


class Sum(torch.autograd.Function):
    @staticmethod
    def forward(context, x, seen):
        dist.all_reduce(x := x.clone())
        seen.append(x.detach().clone())
        return x

    @staticmethod
    def backward(context, gradient):
        return gradient, None


class Summing(nn.Module):
    def __init__(self, seen, wrapper=lambda function, x: function(x)):
        super().__init__()
        self.weight, self.seen, self.wrapper = (
            nn.Parameter(normal((128, 128), 7) / 11),
            seen,
            wrapper,
        )

    def forward(self, x):
        return self.wrapper(lambda x: Sum.apply(x @ self.weight, self.seen).tanh(), x)


def _repeated(rank, world, kind):
    wrapper, x = CHECKPOINTS[kind], data(world, 128, 128)[rank].requires_grad_()
    exact = Summing(truth := [])(x) is not None and truth[0]

    def twice(seen, is_rounded):
        assert len(seen) == 2
        assert_identical(seen)
        assert torch.equal(seen[0], exact) != is_rounded

    for is_named in (False, True):
        outer, inner = Summing([]), Summing([], wrapper)
        region = qcomm.compress("rot4", layers=[outer, inner] * is_named)
        with region if is_named else compressing_nothing(region):
            (wrapper(outer, x) + inner(x)).sum().backward()
        twice(outer.seen, is_named)
        twice(inner.seen, is_named)

    # The layer's node starts a repeat that begins outside the layer.
    before, named = Summing([]), Summing([])
    with qcomm.compress("rot4", layers=named):
        wrapper(lambda x: named(before(x)), x).sum().backward()
    twice(before.seen, False)
    assert_identical(named.seen)

    y = wrapper(late := Summing([]), x)
    with compressing_nothing(qcomm.compress("rot4", layers=late)):
        y.sum().backward()
    twice(late.seen, False)

    if kind != "a framework's own":  # torch's remember the regions that forward ran in
        spared, named = Summing([]), Summing([])
        with qcomm.compress("rot4", layers=[spared, named]):
            later = wrapper(named, x)
            with qcomm.exact():
                y = wrapper(spared, x)
            y.sum().backward()
        later.sum().backward()
        twice(spared.seen, False)
        twice(named.seen, True)


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_repeated_forward_pass_gives_the_same_bits(ranks, kind):
    ranks("ab").run(_repeated, kind)


class Gathering(nn.Module):
    """Its output holds the weights that it gathered, and sums of its input and of a statistic."""

    def __init__(self, world):
        super().__init__()
        self.weight = nn.Parameter(
            distribute_tensor(normal((256, 128), 0), fsdp_mesh(world), [Shard(0)])
        )

    def forward(self, x):
        weight = self.weight.to(torch.bfloat16).redistribute(placements=[Replicate()]).to_local()
        total = functional.all_reduce(x.detach() * 2, "sum", dist.group.WORLD)
        squares = torch.stack([x, x]).detach().square().sum(0)
        statistic = functional.all_reduce(squares, "sum", dist.group.WORLD)
        return weight, total, statistic, (x * total).sum()


def _weights_and_repeats_when_compiled(rank, world, how, backend, is_named):
    layer, x = Gathering(world), data(world, 128, 128)[rank].requires_grad_()
    torch._dynamo.reset()
    if how == "whole":
        run = torch.compile(
            lambda x: CHECKPOINTS["torch's"](layer, x), backend=backend, fullgraph=True
        )
    else:
        run = torch.compile(layer, backend=backend, fullgraph=True) if how else layer
    region = qcomm.compress("rot4", layers=[layer] * is_named, also=MOVES)
    is_rounded = is_named and (how, backend) != ("whole", "aot_eager")
    with region:  # the weights travel losslessly
        weight, total, statistic, loss = run(x)
        loss.backward()
    assert_identical([weight + 0, normal((256, 128), 0).bfloat16()])
    assert_identical([statistic + 0, sum(2 * each.square() for each in data(world, 128, 128))])
    assert_identical([x.grad, total + 0])  # which backward computes again, in a checkpoint
    assert torch.equal(total, 2 * sum(data(world, 128, 128))) != is_rounded


@pytest.mark.parametrize(
    ("how", "backend", "is_named"),
    [
        ("", "", True),
        ("each", "inductor", True),
        ("each", "aot_eager", True),
        ("whole", "inductor", True),
        ("whole", "inductor", False),
        ("whole", "aot_eager", True),
    ],
)
def test_compiled_code_rounds_no_weight_and_repeats_alike(ranks, how, backend, is_named):
    ranks("ab").run(_weights_and_repeats_when_compiled, how, backend, is_named)


def _under_fsdp2(rank, world):
    torch.manual_seed(0)
    model, seen = nn.Sequential(Block(), Block()), []
    weights = [block.up.weight.detach().clone() for block in model]
    for block in model:
        block.up.register_forward_pre_hook(lambda up, _: seen.append(up.weight.detach().clone()))
        block.up.register_full_backward_pre_hook(
            lambda up, _: seen.append(up.weight.detach().clone())
        )
        fully_shard(block, mesh=fsdp_mesh(world))
    fully_shard(model, mesh=fsdp_mesh(world))
    with qcomm.compress("rot4", dist.group.WORLD, layers=model, also=MOVES):
        model(normal((8, WIDTH), rank).requires_grad_()).sum().backward()
    assert_identical([seen, weights + weights[::-1]])


def test_fsdp2_gathers_exact_weights_inside_a_named_layer(ranks):
    ranks("ab").run(_under_fsdp2)


class Experts(nn.Module):
    """Rank 1's expert gets no token."""

    def forward(self, x):
        group, rank = dist.group.WORLD, dist.get_rank()
        counts = torch.tensor([len(x) + 0.0, 0.0]) + (x[0, 0] > 99)
        dist.all_to_all_single(arriving := torch.empty(2), counts)
        assert arriving.tolist() == [257.0 * (1 - rank)] * 2
        received, sent = [int(each) for each in arriving], [len(x), 0]
        tokens = functional.all_to_all_single_autograd(x, received, sent, group)
        return functional.all_to_all_single_autograd(tokens.tanh(), sent, received, group) + 0


def _experts(rank, world):
    layer = Experts()

    def run():
        x = normal((257, 256), rank).requires_grad_()
        with qcomm.profile(show=False, gbits=1) as traffic:
            (y := layer(x)).backward(normal((257, 256), 9))
        rows = traffic.to_dict()["rows"]
        return y.detach(), x.grad + 0, [r["calls"] for r in rows if r["status"] == "compressed"]

    plain = run()
    with compressing_nothing(qcomm.compress("rot8", layers=layer)) as said:
        assert_identical([run(), plain])
    assert 'also= lacks "all_to_all"' in said[0]
    with qcomm.compress("rot8", layers=layer, also=["all_to_all"]):
        *found, calls = run()
    assert calls == [4]
    assert all(0 < relative_error(*pair) < ROT8 for pair in zip(found, plain, strict=False))


def test_expert_parallelism_rounds_tokens_and_their_gradients_but_not_counts(ranks):
    ranks("ab").run(_experts)


def _interrupted(rank, world, error):
    def fail():
        raise error

    x = data(world, N)[rank]
    with contextlib.suppress(error), everything():
        copies = copy.deepcopy(LAYER), pickle.loads(pickle.dumps(LAYER))
        for each in copies:  # which no region names
            dist.all_reduce(total := each(x, x.clone))
            assert_identical([total, sum(data(world, N))])
        LAYER(x, fail)
    assert not torch._C._len_torch_dispatch_stack()
    assert not LAYER._forward_pre_hooks
    assert qcomm.comm.scope.current() is None


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_an_error_in_a_layer_leaves_nothing_behind(ranks, error):
    ranks("ab").run(_interrupted, error)
