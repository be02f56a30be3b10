"""A norm's cached plan serves the calls that match the one it was made for, and no others."""

import functools
import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import qcomm
from qcomm import norm
from qcomm.codec import launches
from tests.norm.truth import KINDS, Results, apply, assert_match, channels_last, parameters

ops = torch.ops.qcomm


@pytest.fixture(autouse=True)
def _no_plans(monkeypatch):
    monkeypatch.setattr(launches, "_launches", {})


def kept_plans():
    return [plan for entries in launches._launches.values() for _, plan in entries]


def shifted(t):
    return t.new_empty(t.numel() + 1)[1:].view_as(t).copy_(t)


FORMS = {
    "plain": torch.clone,
    "absent": lambda t: None,
    "bf16": torch.Tensor.bfloat16,
    "fp16": torch.Tensor.half,
    "shifted": shifted,
    "strided": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "last": channels_last,
    "broadcast": lambda t: t[:1].expand_as(t),
    "negated": torch._neg_view,
}


class Call(NamedTuple):
    shape: tuple = (2, 4, 16)
    x: str = "plain"
    grad: str = "plain"
    weight: str = "plain"
    bias: str = "plain"
    mean: str = "plain"
    var: str = "plain"
    frozen: int | None = None  # which of the input, weight and bias needs no gradient
    eps: float = 1e-5
    groups: int = 2
    momentum: float = 0.1
    stored_momentum: bool = False


CHANGES = {
    "shape": [(3, 4, 16), (2, 4, 17), (2, 8, 8), (2, 4, 2, 8)],
    "x": ["bf16", "fp16", "shifted", "strided", "last", "negated"],
    "grad": ["shifted", "last", "broadcast", "negated"],
    "weight": ["absent", "bf16", "shifted", "strided", "negated"],
    "bias": ["absent", "fp16", "shifted", "strided"],
    "mean": ["bf16", "shifted", "strided", "negated"],
    "var": ["fp16", "shifted", "strided"],
    "frozen": [0, 1, 2],
    "eps": [0.5],
    "groups": [4],
    "momentum": [0.7],
    "stored_momentum": [True],
}
ADDRESSING = ["shifted", "strided", "negated"]
ONLY_IN = {
    "bias": ["batch", "inference", "group", "layer"],
    "mean": ["batch", "inference"],
    "var": ["batch", "inference"],
    "groups": ["group"],
    "momentum": ["batch"],
    "stored_momentum": ["batch"],
}


def changes(kind):
    fields = [field for field in CHANGES if kind in ONLY_IN.get(field, KINDS)]
    pairs = [(field, value) for field in fields for value in CHANGES[field]]
    return [pair for pair in pairs if (kind, *pair) != ("rms", "frozen", 2)]


def check(kind, call, device="cpu"):
    """Make `call` on new values, and compare all that it gives with torch's in float64."""
    values = torch.randn(call.shape, device=device)
    x = FORMS[call.x](values)
    grad = FORMS[call.grad](torch.randn_like(values).to(x.dtype))
    forms = (call.weight, call.bias, call.mean, call.var)
    pairs = zip(forms, parameters(kind, x), strict=True)
    tensors = [None if t is None else FORMS[form](t) for form, t in pairs]
    wide = [None if t is None else t.cpu().double().contiguous() for t in (x, grad, *tensors)]
    momentum = torch.tensor(call.momentum, device=device) if call.stored_momentum else call.momentum

    def results(library, momentum, x, grad, weight, bias, mean, var):
        leaves = [t if place != call.frozen else None for place, t in enumerate((x, weight, bias))]
        wanted = [leaf.requires_grad_() for leaf in leaves if leaf is not None]
        if library is F and weight is None:  # torch's group norm fails on a bias with no weight
            weight = x.new_ones(x.shape[-1 if kind in ("layer", "rms") else 1])
        if kind == "batch":
            out = library.batch_norm(x, mean, var, weight, bias, True, momentum, call.eps)
        else:
            out = apply(library, kind, x, weight, bias, mean, var, call.groups, call.eps)
        grads = iter(torch.autograd.grad(out, wanted, grad) if wanted else ())
        return Results(out, *(None if leaf is None else next(grads) for leaf in leaves), mean, var)

    ours = results(norm, momentum, x, grad, *tensors)
    assert_match(ours, results(F, call.momentum, *wide), x, grad, gain=4)


@pytest.mark.parametrize("kind", KINDS)
def test_a_call_that_differs_in_one_thing_gets_its_own_plan(compiled_backend, kind):
    """Only a GPU would fault on a stale alignment, so the plans are counted too."""
    device, is_quick = compiled_backend.device, compiled_backend != ("triton", "cpu")
    check(kind, Call(), device)
    usual = dict(launches._launches)
    for field, value in changes(kind):
        if not is_quick and (field in ("shape", "x", "grad") or value in ADDRESSING):
            continue  # to spare the slow interpreter what test_values.py gives it
        launches._launches = dict(usual)
        call = Call()._replace(**{field: value})
        check(kind, call, device)
        planned = kept_plans()
        assert len(planned) > 2 or value == "negated", (field, value)
        if is_quick:
            for again in (Call(), call):
                check(kind, again, device)
            assert kept_plans() == planned, (field, value)
    check(kind, Call(), device)


@given(data=st.data(), kinds=st.lists(st.sampled_from(KINDS), min_size=2, max_size=12))
def test_any_walk_among_calls(data, kinds):
    torch.manual_seed(len(kinds))
    call = Call()
    for kind in kinds:
        field, value = data.draw(st.sampled_from(changes(kind)))
        earlier, call = call, call._replace(**{field: value})
        with qcomm.use_backend(data.draw(st.sampled_from([None, None, "ref"]))):
            for each in (earlier, call, earlier):
                check(kind, each)


def test_an_absent_weight_is_not_an_absent_bias(backend):
    for field in ("weight", "bias") * 2:
        check("layer", Call(**{field: "absent"}), backend.device)


def test_the_ops_tell_their_calls_apart():
    x, grad = torch.randn(2, 2, 4, 4)
    for centered, shape, eps in [(True, [4], 0.1), (False, [4], 0.1), (True, [4, 4], 0.1)] * 2:
        out, statistics = ops.layer_norm(x, None, None, eps, shape, centered)
        exact, pull = torch.func.vjp(
            functools.partial(
                F.layer_norm if centered else F.rms_norm, normalized_shape=shape, eps=eps
            ),
            x.double(),
        )
        torch.testing.assert_close(out, exact.float())
        for mask in ([False, True], [True, False]):
            grads = ops.layer_norm_backward(grad, x, None, statistics, mask, eps, shape, centered)
            assert [bool(each.numel()) for each in grads[:2]] == mask
        torch.testing.assert_close(grads[0], pull(grad.double())[0].float())
    assert len(kept_plans()) == 9


def test_a_tensor_that_stands_for_a_number_is_read_each_time():
    x, eps, momentum = torch.randn(8, 4), torch.tensor(0.0), torch.tensor(0.0)
    for value in (0.25, 0.5):
        out = norm.layer_norm(x, (4,), eps=eps.fill_(value))
        torch.testing.assert_close(out, F.layer_norm(x, (4,), eps=value))
        mean, var = torch.zeros(4), torch.ones(4)
        norm.batch_norm(x, mean, var, training=True, momentum=momentum.fill_(value))
        torch.testing.assert_close(mean, value * x.mean(0))


def test_a_tensor_may_be_passed_twice():
    x, weight, bias = torch.randn(8, 4), torch.randn(4), torch.randn(4)
    for pair in [(weight, weight), (weight, bias)] * 2:
        torch.testing.assert_close(norm.layer_norm(x, [4], *pair), F.layer_norm(x, [4], *pair))
    assert len(kept_plans()) == 1


X = torch.ones(2, 4, 4)
FOUR, MEAN, VAR = (torch.ones(4) for _ in range(3))
LEARNED = torch.ones(4, requires_grad=True)


@pytest.mark.parametrize(
    ("call", "good", "bad", "message"),
    [
        (lambda v: norm.layer_norm(X, (4,), v), FOUR, torch.ones(2, 2), "weight has shape"),
        (lambda v: norm.layer_norm(X, (4,), v), FOUR, FOUR.int(), "weight has dtype"),
        (lambda v: norm.layer_norm(X, (4,), v), FOUR, FOUR.to("meta"), "weight is on meta"),
        (lambda v: norm.layer_norm(X, (4,), v), FOUR, FOUR.to_sparse(), "pass a dense one"),
        (lambda v: norm.layer_norm(X, (4,), v), FOUR, FOUR.numpy(), "must be a tensor"),
        (lambda v: norm.layer_norm(v, (4,)), X, X.to_sparse(), "pass a dense one"),
        (lambda v: norm.layer_norm(X, v), (4,), range(4, 5), "not a sequence"),
        (lambda v: norm.layer_norm(X, (4,), eps=v), 1, [1], "not a number"),
        (lambda v: norm.group_norm(X, v), 2, 2.0, "must be an integer"),
        (lambda v: norm.group_norm(X, v), 1, True, "must be an integer"),
        (lambda v: norm.batch_norm(X, MEAN, VAR, momentum=v), 0.1, None, "momentum=None"),
        (lambda v: norm.batch_norm(X, MEAN, VAR, training=v, eps=0), False, True, "positive"),
        (lambda v: norm.batch_norm(X, v, VAR), MEAN, LEARNED, "requires grad"),
        (
            lambda v: v(norm.batch_norm)(X, LEARNED, VAR),
            torch.no_grad(),
            torch.enable_grad(),
            "requires grad",
        ),
    ],
)
def test_a_good_call_does_not_excuse_a_bad_one(call, good, bad, message):
    call(good)
    assert kept_plans()
    with pytest.raises((TypeError, ValueError), match=message):
        call(bad)


def test_a_weight_that_is_swapped_before_backward_is_checked_again():
    layer, x = norm.LayerNorm(4), torch.randn(3, 4)
    layer(x).backward(x)
    out = layer(x)
    layer.weight.data = torch.ones(2)
    with pytest.raises(ValueError, match="weight now has 2 values"):
        out.backward(x)


def test_settings_are_followed_from_call_to_call(log, monkeypatch):
    layer, x = norm.BatchNorm1d(4), channels_last(torch.randn(2, 4, 3))

    def is_ours():
        return type(layer(x).grad_fn).__name__ == "QcommNormBackward"

    for variable, value in [("QCOMM_BACKEND", "torch"), ("QCOMM_NHWC_BATCHNORM", "0")]:
        monkeypatch.setenv("QCOMM_LOG", "0")
        assert is_ours()
        with monkeypatch.context() as patch:
            patch.setenv(variable, value)
            assert not is_ours()
    with qcomm.use_backend("torch"):
        assert not is_ours()
    layer(x).backward(x)
    out = layer(x)
    assert not log()
    monkeypatch.setenv("QCOMM_LOG", "1")
    with qcomm.use_backend("ref"):
        out.backward(x)
    layer(x), layer(x)
    assert [line.split("backend=")[1][:3] for line in log()] == ["ref", "cpu", "cpu"]


def test_modes_and_subclasses_see_the_op_of_a_planned_call():
    seen = []

    def note(self, function, types, args=(), kwargs=None):
        seen.append(function)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))

    x = torch.randn(3, 4)
    norm.layer_norm(x, (4,))
    for base, method in [(TorchFunctionMode, "function"), (TorchDispatchMode, "dispatch")]:
        with type("Mode", (base,), {f"__torch_{method}__": note})():
            norm.layer_norm(x, (4,))
    subclass = type("Noted", (torch.Tensor,), {"__torch_function__": classmethod(note)})
    norm.layer_norm(x.as_subclass(subclass), (4,))
    assert seen.count(ops.layer_norm.default) == 3


@pytest.mark.parametrize("kind", KINDS)
def test_forward_mode_ad_gets_tangents_from_a_planned_call(kind):
    x, tangent = torch.randn(2, 4, 16), torch.randn(2, 4, 16)
    tensors = parameters(kind, x)
    apply(norm, kind, x, *tensors)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, tangent)
        ours, theirs = (
            forward_ad.unpack_dual(apply(library, kind, dual, *tensors)) for library in (norm, F)
        )
    torch.testing.assert_close(ours.tangent, theirs.tangent)


def test_running_statistics_count_as_written(backend):
    layer, x = norm.BatchNorm1d(4, device=backend.device), torch.randn(3, 4, device=backend.device)
    for running in (layer.running_mean, layer.running_var):
        product = (layer.weight * running).sum()
        layer.eval()(x)
        product.backward(retain_graph=True)
        layer.train()(x)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.backward()


def test_inference_tensors_are_written_in_inference_mode_alone():
    x = torch.randn(3, 4)
    with torch.inference_mode():
        layer = norm.BatchNorm1d(4)
        layer(x)
    torch.testing.assert_close(layer.running_mean, 0.1 * x.mean(0))
    with torch.no_grad(), pytest.raises(RuntimeError, match="Inplace update to inference tensor"):
        norm.batch_norm(x, layer.running_mean, layer.running_var, training=True)


@pytest.mark.parametrize("kind", KINDS)
def test_plans_hold_no_tensor(backend, kind):
    """Neither the caller's, nor scratch, which a captured graph or another stream would share."""
    x = torch.randn(2, 4, 16, device=backend.device, requires_grad=True)
    tensors = [t for t in (x, *parameters(kind, x), torch.randn_like(x)) if t is not None]
    tensors[1].requires_grad_()
    apply(norm, kind, *tensors[:-1]).backward(tensors[-1])
    references = list(map(weakref.ref, tensors))
    del x, tensors
    if backend == ("triton", "cpu"):
        gc.collect()  # the interpreter's own cycles
    assert not [reference for reference in references if reference() is not None]

    reached, seen = kept_plans(), set()
    assert len(reached) == 2
    while reached:
        each = reached.pop()
        assert not isinstance(each, torch.Tensor)
        if id(each) not in seen and not isinstance(each, (type, type(sys))):
            seen.add(id(each))
            namespaces = [getattr(each, name, None) for name in ("__globals__", "__builtins__")]
            reached += [r for r in gc.get_referents(each) if all(r is not n for n in namespaces)]


def test_the_plans_are_bounded(monkeypatch):
    monkeypatch.setattr(launches, "_MOST_KEYS", 4)
    for size in range(1, 20):
        norm.rms_norm(torch.ones(size, 4), (4,))
        assert 0 < len(launches._launches) <= 4
    for stride in range(5, 10 + launches._MOST_PER_KEY):
        norm.rms_norm(torch.ones(3, stride)[:, :4], (4,))
    assert max(map(len, launches._launches.values())) == launches._MOST_PER_KEY


def test_threads_share_plans_and_forget_them_under_each_other(monkeypatch):
    monkeypatch.setattr(launches, "_MOST_KEYS", 6)
    work = [
        (kind, Call(shape=(size, 4, 16))) for kind in KINDS for size in (2, 3) for _ in range(8)
    ]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(check, *zip(*work, strict=True)))
    finally:
        sys.setswitchinterval(interval)
