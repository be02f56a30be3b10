"""SyncBatchNorm, DDP and FSDP2 on real gloo processes."""

import copy
import os
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import qcomm
from qcomm import norm
from qcomm.norm import synced
from tests.norm import truth

LIBRARIES = {"ours": norm, "torch": nn}


def _uneven(rank, world):
    layer = norm.SyncBatchNorm(1)
    out = layer(torch.tensor([[0.0], [2.0, 2.0, 4.0], []][rank]).reshape(-1, 1))
    return out.flatten().tolist(), layer.running_mean.item(), layer.running_var.item()


def test_uneven_and_empty_ranks(ranks):
    outputs, means, variances = zip(*ranks(3).run(_uneven), strict=True)
    root = 2 / (2 + 1e-5) ** 0.5
    assert outputs == (pytest.approx([-root]), pytest.approx([0, 0, root], abs=1e-6), [])
    assert means == pytest.approx([0.2] * 3)
    assert variances == pytest.approx([0.9 + 0.1 * 8 / 3] * 3)


def _share(rank, world, backend, xs, grads, tensors, compiled):
    layer = norm.SyncBatchNorm(2)
    names = ("weight", "bias", "running_mean", "running_var")
    layer.load_state_dict(dict(zip(names, tensors, strict=True)), strict=False)
    forward = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    x = xs[rank].requires_grad_()
    with qcomm.use_backend(backend):
        out = forward(x)
        out.backward(grads[rank])
    gradients = (x.grad, layer.weight.grad, layer.bias.grad)
    return out.detach(), *gradients, layer.running_mean, layer.running_var


@pytest.mark.parametrize(
    ("backend_name", "dtype", "mean", "last", "compiled"),
    [
        ("cpu", torch.float32, 1e4, False, False),
        ("cpu", torch.bfloat16, 0, True, False),
        ("cpu", torch.float32, 0, False, True),
        ("ref", torch.float16, 3, False, False),
        ("torch", torch.float64, 3, True, False),
        ("triton", torch.float32, 1e4, True, False),
    ],
    ids=truth.name,
)
def test_ranks_together_match_one_large_batch(ranks, backend_name, dtype, mean, last, compiled):
    if backend_name == "triton" and torch.cuda.is_available():
        pytest.skip("these ranks hold CPU tensors, which need Triton's interpreter")
    x = (torch.randn(5, 2, 20) + torch.randn(5, 1, 1) + mean).to(dtype)
    x = truth.channels_last(x) if last else x
    grad, tensors = torch.randn_like(x), truth.parameters("batch", x)
    shares = [[part.clone() for part in t.split([1, 0, 4])] for t in (x, grad)]
    columns = list(
        zip(*ranks(3).run(_share, backend_name, *shares, tensors, compiled), strict=True)
    )
    for running in columns[4:]:
        assert all(torch.equal(running[0], other) for other in running)
    joined = (*map(torch.cat, columns[:2]), *map(sum, columns[2:4]), columns[4][0], columns[5][0])
    truth.assert_match(joined, truth.exact("batch", x, grad, tensors), x, grad)


def _too_few(rank, world, sizes):
    layer = norm.SyncBatchNorm(4)
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(ValueError, match="Expected more than 1 value per channel when training"):
        layer(torch.ones(sizes[rank], 4))
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)
    return layer(torch.full((int(rank < 2), 4), float(rank))).sign().sum().item()


def test_values_are_counted_across_ranks(ranks):
    assert ranks(3).run(_too_few, (0, 1, 0)) == [-4, 4, 0]


def _handed_to_torch(rank, world):
    """torch's own module needs a GPU, so this stops where it would begin."""
    with qcomm.use_backend("torch"):
        with pytest.raises(ValueError, match="only 1 on all ranks together"):
            synced.goes_to_torch(torch.ones(int(rank == 1), 4), None)
        answers = [synced.goes_to_torch(torch.ones(int(rank < most), 4), None) for most in (0, 2)]
    with mock.patch.dict(os.environ, QCOMM_NHWC_BATCHNORM="0"):
        for layout in (torch.channels_last, torch.contiguous_format):
            x = torch.empty(rank, 4, 3, 3, memory_format=layout)
            answers.append(synced.goes_to_torch(x, None))
    return answers


def test_ranks_go_to_torch_together_and_still_count_their_values(ranks):
    assert ranks(3).run(_handed_to_torch) == [[True, True, True, False]] * 3


def _empty_step(rank, world, library):
    layer, x = LIBRARIES[library].SyncBatchNorm(2), torch.ones(0, 2, 3, requires_grad=True)
    layer.running_var[0] = torch.inf
    out = layer(x)
    gradients = torch.autograd.grad(out.sum(), [x, *layer.parameters()])
    return out.detach(), gradients, layer.state_dict()


def test_a_batch_that_is_empty_on_every_rank(ranks):
    expected = _empty_step(0, 1, "torch")
    torch.testing.assert_close(ranks(3).run(_empty_step, "ours"), [expected] * 3, rtol=0, atol=0)


class ThenRelu(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).relu()


class Functional(nn.BatchNorm1d):
    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, training=True) * 2


class Builtin(nn.BatchNorm1d):
    def forward(self, x):
        state = (self.running_mean, self.running_var)
        return torch.batch_norm(x, self.weight + 1, self.bias, *state, True, 0.3, 0.01, False)


class OursThenRelu(norm.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).relu()


class Frozen(nn.BatchNorm1d):
    def train(self, mode=True):
        return super().train(False)


def hooked(size):
    layer = nn.BatchNorm1d(size)
    layer.register_forward_hook(_negate)
    return layer


def _negate(module, args, out):
    return -out


def _step(layer, x):
    x = x.clone().requires_grad_()
    out = layer.train()(x)
    return out.detach(), torch.autograd.grad(out.sin().sum(), x)[0], layer.running_var


def _synced_step(rank, world, make, x, compiled):
    layer = make(2)
    for _ in range(2):
        layer = norm.SyncBatchNorm.convert_sync_batchnorm(layer)
    layer = pickle.loads(pickle.dumps(layer))
    if compiled:
        layer.compile(backend="aot_eager", fullgraph=True)
    return _step(layer, x[rank])


@pytest.mark.parametrize(
    ("make", "compiled"),
    [
        *((make, False) for make in (ThenRelu, Functional, Builtin, OursThenRelu, Frozen, hooked)),
        (ThenRelu, True),
        (OursThenRelu, True),
    ],
)
def test_syncing_keeps_a_norms_own_function(ranks, make, compiled):
    x = torch.randn(3, 4, 2) + torch.randn(3, 1, 1)
    outs, gradients, variances = zip(*ranks(3).run(_synced_step, make, x, compiled), strict=True)
    expected = _step(make(2).double(), x.flatten(0, 1).double())
    joined = (torch.cat(outs), torch.cat(gradients), variances[-1])
    for actual, exact in zip(joined, expected, strict=True):
        truth.assert_near(actual, exact, scale=1)


class FromScratch(nn.BatchNorm1d):
    def forward(self, x):
        return x - x.mean(0)


class OursFromScratch(norm.BatchNorm1d):
    forward = FromScratch.forward


class SyncsItself(nn.BatchNorm1d):
    def forward(self, x):
        total = x.sum(0)
        dist.all_reduce(total)
        return x - total / (len(x) * dist.get_world_size())


def _by_hand(rank, world):
    x, convert = torch.full((2, 1), float(rank)), norm.SyncBatchNorm.convert_sync_batchnorm
    for kind in (FromScratch, OursFromScratch):
        with pytest.raises(RuntimeError, match=f"{kind.__name__}.forward .* cannot be synced"):
            convert(kind(1))(x)
        assert not convert(kind(1)).eval()(x).any()
    return convert(SyncsItself(1))(x)[0].item()


def test_statistics_taken_by_hand_are_refused_unless_they_span_the_ranks(ranks):
    assert ranks(3).run(_by_hand) == [-1, 0, 1]


def test_syncing_replaces_a_shared_norm_once():
    shared = nn.BatchNorm1d(2).eval()
    model = norm.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(shared, shared))
    assert model[0] is model[1]
    assert (type(model[0]), type(shared)) == (norm.SyncBatchNorm, nn.BatchNorm1d)
    assert model[0].weight is shared.weight
    assert not model[0].training


def _second_derivative(rank, world):
    x = torch.randn(2, 4, requires_grad=True)
    out = norm.SyncBatchNorm(4)(x)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(out.sum(), x, create_graph=True)
    return True


def test_a_second_derivative_across_ranks_raises(ranks):
    assert all(ranks(3).run(_second_derivative))


def _subgroup(rank, world):
    group = dist.new_group([0, 1])
    if rank == 2:
        return None
    layer = norm.SyncBatchNorm.convert_sync_batchnorm(nn.BatchNorm1d(1, momentum=1.0), group)
    layer(torch.full((1, 1), 2.0 * rank))
    if rank == 0:
        layer.eval()(torch.ones(1, 1))  # alone, so it would hang if inference communicated
    return layer.running_mean.item()


def test_a_process_group_of_some_ranks(ranks):
    assert ranks(3).run(_subgroup) == [1, 1, None]


def _model():
    torch.manual_seed(0)
    norms = [nn.BatchNorm1d(6), nn.GroupNorm(2, 6), nn.LayerNorm(6), nn.RMSNorm(6)]
    return nn.Sequential(*[part for layer in norms for part in (nn.Linear(6, 6), layer, nn.Tanh())])


def _gradients(rank, world, wrapper, x):
    model = norm.convert(norm.SyncBatchNorm.convert_sync_batchnorm(_model()))
    if wrapper == "ddp":
        with pytest.raises(ValueError, match="only work with GPU modules"):
            DistributedDataParallel(nn.Sequential(norm.SyncBatchNorm(2), nn.SyncBatchNorm(2)))
        model = DistributedDataParallel(model)
    else:
        mesh = dist.device_mesh.init_device_mesh("cpu", (world,))
        from torch.distributed.fsdp import fully_shard

        for module in (model[1], model[7], model):
            fully_shard(module, mesh=mesh)
    model(x[rank]).sin().mean().backward()
    return [p.grad if wrapper == "ddp" else p.grad.full_tensor() for p in model.parameters()]


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_data_parallel_gradients_match_one_process(ranks, wrapper):
    x, exact = torch.randn(3, 8, 6), _model().double()
    exact(x.flatten(0, 1).double()).sin().mean().backward()
    expected = torch.cat([p.grad.flatten() for p in exact.parameters()])
    for grads in ranks(3).run(_gradients, wrapper, x):
        truth.assert_near(torch.cat([grad.flatten() for grad in grads]), expected)


class Projects(nn.Module):
    """Its constants stay fp32 beside a weight."""

    def __init__(self):
        super().__init__()
        self.weight, self.shift = nn.Parameter(torch.randn(6, 6)), nn.Buffer(torch.randn(6))
        self.frozen = nn.Parameter(torch.randn(6, 6), requires_grad=False)

    def forward(self, x):
        return F.linear((x + self.shift) @ self.frozen, self.weight)


def _sharded_gradients(rank, world, recipe, x):
    """The two recipes of docs/norms.md."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model, mesh = _model(), dist.device_mesh.init_device_mesh("cpu", (world,))
    if recipe == "cast":
        model.append(ThenRelu(6)).insert(0, Projects())
    plain = norm.convert(copy.deepcopy(model), torch.bfloat16)
    if recipe == "cast":
        norm.convert(model, torch.bfloat16)
        for module in reversed(list(model.modules())):
            if any(p.dtype == torch.float32 for p in module.parameters(recurse=False)):
                fully_shard(module, mesh=mesh)
        fully_shard(model, mesh=mesh)
    else:
        norm.convert(model)
        for module in model.modules():
            if type(module).__module__.startswith("qcomm"):
                fully_shard(module, mesh=mesh)
        fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    for each in (model, plain):
        each(x[rank]).float().sin().sum().backward()
    sharded, whole = ([p.grad for p in m.parameters() if p.requires_grad] for m in (model, plain))
    return [grad.full_tensor() for grad in sharded], whole


@pytest.mark.parametrize("recipe", ["cast", "policy"])
def test_fsdp2_trains_fp32_norms_among_bf16_layers(ranks, recipe):
    sharded, plain = zip(
        *ranks(3).run(_sharded_gradients, recipe, torch.randn(3, 8, 6).bfloat16()), strict=True
    )
    for actual, *by_rank in zip(sharded[0], *plain, strict=True):
        terms = torch.stack(by_rank)
        # Two additions and a division, each off by half an eps of the gradient's own dtype.
        bound = 1.5 * torch.finfo(terms.dtype).eps * terms.double().abs().mean(0)
        assert ((actual - terms.double().mean(0)).abs() <= bound).all()


def _sequence_parallel(rank, world, x):
    from torch.distributed.tensor import Shard, distribute_module, distribute_tensor

    mesh = dist.device_mesh.init_device_mesh("cpu", (world,))
    out = distribute_module(norm.LayerNorm(4), mesh)(distribute_tensor(x, mesh, [Shard(0)]))
    return out.full_tensor().detach()


def test_a_dtensor_goes_to_torch(ranks):
    x = torch.randn(6, 4)
    for out in ranks(3).run(_sequence_parallel, x):
        truth.assert_near(out, nn.functional.layer_norm(x.double(), (4,)))
