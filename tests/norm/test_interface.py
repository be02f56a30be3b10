"""Modules, `convert`, errors, and choosing and seeing the backend."""

import copy
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qcomm
from qcomm import norm
from tests.norm.truth import DTYPES, KINDS, apply, assert_near, channels_last, name, parameters

ops = torch.ops.qcomm
TOO_FEW = "Expected more than 1 value per channel when training"
MODULES = [
    ("BatchNorm1d", (4,), {}, (3, 4)),
    ("BatchNorm1d", (4,), {"momentum": None}, (3, 4, 5)),
    ("BatchNorm2d", (4,), {"affine": False}, (3, 4, 2, 5)),
    ("BatchNorm3d", (4,), {"track_running_stats": False}, (3, 4, 2, 2, 5)),
    ("SyncBatchNorm", (4,), {"momentum": 0.5}, (3, 4, 5)),
    ("LayerNorm", ((4, 5),), {"bias": False}, (3, 4, 5)),
    ("RMSNorm", (5,), {}, (3, 4, 5)),
    ("GroupNorm", (2, 4), {"eps": 0.1}, (3, 4, 5)),
]


@pytest.mark.parametrize("function", ["batch_norm", "layer_norm", "rms_norm", "group_norm"])
def test_functions_have_torchs_signatures(function):
    ours, theirs = (inspect.signature(getattr(f, function)).parameters.values() for f in (norm, F))
    assert [(p.name, p.default) for p in ours] == [(p.name, p.default) for p in theirs]


@pytest.mark.parametrize(("module", "args", "options", "shape"), MODULES, ids=name)
def test_modules_follow_torchs_through_training_and_inference(module, args, options, shape):
    theirs = getattr(nn, module)(*args, **options, dtype=torch.float64)
    ours = getattr(norm, module)(*args, **options)
    for parameter in theirs.parameters():
        nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    assert isinstance(ours, type(theirs))
    for training in (True, True, True, False):
        x = torch.randn(shape)
        assert_near(ours.train(training)(x), theirs.train(training)(x.double()))
    torch.testing.assert_close(ours.state_dict(), theirs.float().state_dict())
    assert type(pickle.loads(pickle.dumps(ours))) is type(ours)


def test_convert_keeps_every_object():
    class Custom(nn.LayerNorm):
        pass

    shared, calls = nn.LayerNorm(4), []
    shared.register_forward_hook(lambda *_: calls.append(1))
    norms = [getattr(nn, module)(*args, **options) for module, args, options, _ in MODULES]
    model = nn.Sequential(shared, nn.Sequential(*norms), shared, Custom(4)).eval()
    before = model.state_dict(keep_vars=True)
    assert norm.convert(model) is model
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before)
    assert all(after[key] is before[key] for key in before)
    assert [type(layer) for layer in model[1]] == [getattr(norm, row[0]) for row in MODULES]
    assert (type(model[0]), type(model[3])) == (norm.LayerNorm, Custom)
    assert model[0] is model[2]
    model[0](torch.ones(4))
    assert calls == [1]
    assert not model[0].training
    assert type(norm.convert(nn.RMSNorm(4))) is norm.RMSNorm


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=name)
def test_convert_casts_all_but_the_norms(dtype):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.LayerNorm(4))
    model[2].weight = model[0].weight
    model[1].running_var.fill_(1e6 + 1)  # neither 16-bit type holds this
    model[3].half()
    before = list(model.parameters())
    norm.convert(model, dtype)
    assert all(a is b for a, b in zip(model.parameters(), before, strict=True))
    assert [layer.weight.dtype for layer in model] == [dtype, torch.float32] * 2
    assert model[1].running_var.tolist() == [1e6 + 1] * 4
    assert model[1].num_batches_tracked.dtype is torch.int64
    assert model(torch.randn(3, 4, dtype=dtype)).dtype is dtype


@pytest.mark.parametrize("backend_name", ["cpu", "torch"])
def test_one_value_is_refused_before_anything_changes(backend_name):
    layer, x = norm.BatchNorm2d(256), torch.ones(1, 256, 1, 1)
    before = copy.deepcopy(layer.state_dict())
    with qcomm.use_backend(backend_name):
        with pytest.raises(ValueError, match=TOO_FEW):
            layer(x)
        torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)
        assert_near(layer.eval()(x), x / (1 + 1e-5) ** 0.5)


@pytest.mark.parametrize("backend_name", ["ref", "cpu", "torch"])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("module", "shape"),
    [
        ("BatchNorm1d", (0, 3)),
        ("BatchNorm2d", (0, 3, 4, 4)),
        ("BatchNorm2d", (2, 3, 0, 4)),
        ("BatchNorm2d", (0, 5, 4, 4)),  # torch does not count an empty batch's channels
        ("BatchNorm3d", (0, 3, 1, 1, 1)),
        ("SyncBatchNorm", (0, 3, 4)),
    ],
    ids=name,
)
def test_an_empty_batch_goes_as_in_torch(backend_name, training, module, shape):
    def step(library):
        layer = getattr(library, module)(3).train(training)
        layer.running_mean.fill_(2)
        x = torch.ones(shape, dtype=torch.bfloat16, requires_grad=True)
        out = layer(x)
        return out, torch.autograd.grad(out.sum(), [x, *layer.parameters()]), layer.state_dict()

    with qcomm.use_backend(backend_name):
        torch.testing.assert_close(step(norm), step(nn), rtol=0, atol=0)


@pytest.mark.parametrize("training", [True, False])
def test_an_empty_input_of_one_dimension_goes_as_in_torch(training):
    def step(library):
        x, weight = torch.ones(0, requires_grad=True), torch.full((3,), torch.nan).requires_grad_()
        running = torch.ones(2, 3).unbind()
        out = library.batch_norm(x, *running, weight, training=training)
        return out, torch.autograd.grad(out.sum(), [x, weight]), running

    torch.testing.assert_close(step(norm), step(F), rtol=0, atol=0)


def test_the_ops_refuse_too_few_values_too():
    x = torch.ones(1, 256, 1, 1)
    with pytest.raises(ValueError, match=TOO_FEW):
        ops.batch_norm(x, None, None, 1e-5, None, None)
    with pytest.raises(ValueError, match=TOO_FEW):
        ops.batch_norm_backward(x, x, None, torch.ones(3, 256), [True, True], 1e-5, None)


X, FOUR, FIVE = torch.ones(2, 4, 3), torch.ones(4), torch.ones(5)


def group_backward(grad=X, weight=FOUR, statistics=None):
    statistics = torch.ones(3, 4) if statistics is None else statistics
    return ops.group_norm_backward(grad, X, weight, statistics, [True, True], 1e-5, 2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: norm.layer_norm([1.0], (1,)), TypeError, "input must be a tensor"),
        (lambda: norm.rms_norm(None, (1,)), TypeError, "input must be a tensor"),
        (lambda: norm.BatchNorm1d(1)([[1.0]]), TypeError, "input must be a tensor"),
        (lambda: norm.layer_norm(X.long(), (3,)), TypeError, "input has dtype torch.int64"),
        (lambda: norm.layer_norm(X.to_sparse(), (3,)), TypeError, "pass a dense one"),
        (lambda: norm.layer_norm(X, 3), TypeError, "normalized_shape=3"),
        (lambda: norm.layer_norm(X, ()), ValueError, r"normalized_shape=\(\)"),
        (lambda: norm.rms_norm(X, (4,)), ValueError, r"normalized_shape=\(4,\) is not the end"),
        (lambda: norm.layer_norm(X, (3,), FOUR), ValueError, r"weight has shape \(4,\)"),
        (lambda: norm.layer_norm(X, (3,), eps=None), TypeError, "eps=None"),
        (lambda: norm.group_norm(X, 3), ValueError, "num_groups=3, .* 4 channels"),
        (lambda: norm.group_norm(X, 0), ValueError, "num_groups=0"),
        (lambda: norm.group_norm(X, 2.0), TypeError, "num_groups must be an integer"),
        (lambda: norm.group_norm(X, 2, None, FIVE), ValueError, "bias has 5 values, .* 4 channels"),
        (lambda: norm.group_norm(X, 2, FOUR.to("meta")), ValueError, "weight is on meta"),
        (lambda: norm.group_norm(FOUR, 2), ValueError, r"input has shape \(4,\)"),
        (lambda: norm.group_norm(FOUR[None], 4), ValueError, TOO_FEW),
        (lambda: norm.batch_norm(X, FOUR, FIVE), ValueError, "running_var has 5 values"),
        (lambda: norm.batch_norm(X, FOUR, None), ValueError, "both or neither"),
        (lambda: norm.batch_norm(X, None, None), ValueError, "training=True"),
        (lambda: norm.batch_norm(X, FOUR, FOUR, eps=-1), ValueError, "non-negative, but got -1"),
        (lambda: norm.batch_norm(X, FOUR, FOUR, momentum=None), TypeError, "momentum=None"),
        (lambda: norm.batch_norm(X, nn.Parameter(FOUR), FOUR), ValueError, "requires grad"),
        (lambda: norm.BatchNorm2d(4)(X), ValueError, "expected 4D input"),
        (lambda: norm.convert(FOUR), TypeError, "model must be"),
        (lambda: norm.convert(nn.ReLU(), torch.int8), TypeError, "dtype=torch.int8"),
        (lambda: ops.layer_norm(X, FIVE, None, 0.1, [3], True), ValueError, "weight has shape"),
        (lambda: ops.batch_norm(X, None, None, 0.1, FIVE, FOUR), ValueError, "mean has 5 values"),
        (lambda: group_backward(grad=X[:1]), ValueError, "grad is"),
        (lambda: group_backward(grad=X.half()), ValueError, "grad is torch.float16"),
        (lambda: group_backward(weight=FOUR[:2]), ValueError, "weight has 2 values"),
        (lambda: group_backward(statistics=torch.ones(3, 2)), ValueError, "statistics is"),
        (lambda: group_backward(statistics=torch.ones(4, 3).T), ValueError, "statistics is"),
        (lambda: group_backward(statistics=torch.ones(3, 4).half()), ValueError, "statistics is"),
    ],
)
def test_bad_input_gets_a_clear_error(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("backend_name", ["cpu", "torch"])
@pytest.mark.parametrize(
    ("call", "released"),
    [
        (lambda f: f.layer_norm(X, (4,)), ValueError),
        (lambda f: f.layer_norm(X, (3,), FOUR), ValueError),
        (lambda f: f.rms_norm(X, (4,)), ValueError),
        (lambda f: f.group_norm(X, 3), ValueError),
        (lambda f: f.group_norm(X, -1), ValueError),
        (lambda f: f.group_norm(FOUR, 2), ValueError),
        (lambda f: f.group_norm(X, 2, FOUR.to("meta")), ValueError),
        (lambda f: f.batch_norm(X, FOUR, FIVE), ValueError),
        (lambda f: f.batch_norm(X, FOUR, None), ValueError),
        (lambda f: f.batch_norm(X, None, None), ValueError),
        (lambda f: f.batch_norm(X, nn.Parameter(FOUR), FOUR), ValueError),
        (lambda f: f.layer_norm(X.long(), (3,)), TypeError),
        (lambda f: f.layer_norm(X.to_sparse(), (3,)), TypeError),
    ],
)
def test_torchs_handlers_catch_our_errors(backend_name, call, released):
    with pytest.raises(RuntimeError):
        call(F)
    with qcomm.use_backend(backend_name), pytest.raises(RuntimeError) as caught:
        call(norm)
    assert backend_name == "torch" or isinstance(caught.value, released)


@pytest.mark.parametrize("backend_name", ["ref", "cpu", "torch"])
def test_the_log_has_a_line_for_each_direction(log, backend_name):
    x = channels_last(torch.randn(2, 4, 3, 5).bfloat16())
    with qcomm.use_backend(backend_name):
        norm.BatchNorm2d(4)(x).backward(x)
    forward, backward = log()
    assert forward.startswith("qcomm batch_norm forward weight=float32 bias=float32")
    assert backward.startswith("qcomm batch_norm backward weight=float32")
    for line in (forward, backward):
        assert f"backend={backend_name} dtype=bfloat16 shape=(2, 4, 3, 5)" in line
        assert "layout=channels_last" in line


def test_nhwc_batch_norm_alone_can_go_to_torch(log, monkeypatch):
    monkeypatch.setenv("QCOMM_NHWC_BATCHNORM", "0")
    x = torch.randn(2, 4, 3, 5)
    for kind, tensor in [("batch", channels_last(x)), ("batch", x), ("group", channels_last(x))]:
        apply(norm, kind, tensor)
    assert ["backend=torch" in line for line in log()] == [True, False, False]


@pytest.mark.parametrize("kind", KINDS)
def test_the_torch_backend_is_torch(kind, monkeypatch):
    monkeypatch.setenv("QCOMM_BACKEND", "torch")
    x = torch.randn(2, 4, 20, requires_grad=True)
    tensors = parameters(kind, x)
    ours, theirs = (apply(library, kind, x, *tensors) for library in (norm, F))
    assert torch.equal(ours, theirs)
    assert type(ours.grad_fn) is type(theirs.grad_fn)


@pytest.mark.parametrize("dtypes", [DTYPES[::2], DTYPES[::-2], DTYPES[1:]], ids=name)
@pytest.mark.parametrize("kind", KINDS)
def test_the_torch_backend_takes_every_pairing(kind, dtypes):
    x = torch.randn(2, 4, 20).to(dtypes[0])
    tensors = parameters(kind, x, dtypes[1])
    copies = copy.deepcopy(tensors)
    with qcomm.use_backend("torch"):
        theirs = apply(norm, kind, x, *copies)
    torch.testing.assert_close((theirs, copies), (apply(norm, kind, x, *tensors), tensors))


def test_tensors_that_only_torch_takes_go_to_torch():
    rows = [torch.randn(2, 4), torch.randn(3, 4)]
    nested = norm.LayerNorm(4)(torch.nested.nested_tensor(rows, layout=torch.jagged))
    torch.testing.assert_close(nested.unbind()[1], F.layer_norm(rows[1], (4,)))
    z = torch.randn(2, 4, dtype=torch.complex64)
    torch.testing.assert_close(norm.RMSNorm(4)(z), F.rms_norm(z, (4,)))
