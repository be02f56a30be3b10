"""`convert(model, dtype)` rounds a model's weights and nothing else, and the model still runs."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from qcomm import norm
from tests.norm.truth import DTYPES, assert_near, name

BF16, FP32 = torch.bfloat16, torch.float32


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=name)
def test_llama_keeps_its_rotary_frequencies(dtype):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=16, num_hidden_layers=1, **sizes)
    model = norm.convert(transformers.LlamaForCausalLM(config), dtype)
    positions = torch.arange(4000, 4004)[None]
    angles = positions[..., None] * 1e4 ** (-torch.arange(16).double().repeat(2) / 16)
    cos, sin = model.model.rotary_emb(torch.ones(1, dtype=dtype), positions)
    assert cos.dtype is dtype
    # One rounding of a value under 1, and two of fp32's in an angle under 4096.
    bound = torch.finfo(dtype).eps / 4 + 2 * 2**-12
    assert max((cos - angles.cos()).abs().max(), (sin - angles.sin()).abs().max()) <= bound
    assert {parameter.dtype for parameter in model.parameters()} == {dtype}
    assert model(positions % 16, position_ids=positions).logits.dtype is dtype


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_with_a_cache_and_frozen_weights(cache):
    transformers = pytest.importorskip("transformers")
    sizes = {"d_model": 16, "decoder_ffn_dim": 16, "decoder_attention_heads": 2}
    config = transformers.MarianConfig(
        vocab_size=16, decoder_layers=1, pad_token_id=0, decoder_start_token_id=0, **sizes
    )
    model = transformers.MarianForCausalLM(config).eval().requires_grad_(False)
    model.model.decoder.embed_positions = Computes(  # its fp32 table reaches every layer
        lambda m, shape, start, **_: m.table[start : start + shape[1]], table=torch.randn(8, 16)
    )
    exact = copy.deepcopy(model).double()
    assert norm.convert(model, BF16).dtype is model.lm_head.weight.dtype is BF16
    options = {"output_logits": True, "return_dict_in_generate": True, "min_new_tokens": 3}
    out = model.generate(
        torch.tensor([[3, 4]]), max_length=5, cache_implementation=cache, **options
    )
    expected = exact(out.sequences[:, :-1], use_cache=False).logits[:, 1:]
    assert_within(8, torch.stack(out.logits, 1), expected)


def assert_within(roundings, actual, expected, dtype=BF16):
    """Each rounding moves a result by at most half an eps of the largest value."""
    bound = roundings * torch.finfo(dtype).eps / 2 * expected.abs().max()
    assert (actual.double() - expected).abs().max() <= bound


class Computes(nn.Module):
    """`function(self, ...)`, with these submodules, parameters and buffers."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for key, part in parts.items():
            setattr(
                self, key, part if isinstance(part, nn.Module | nn.Parameter) else nn.Buffer(part)
            )

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def frozen(tensor):
    return nn.Parameter(tensor, requires_grad=False)


def both(model, dtype=BF16, **options):
    """The converted model, and the original in float64."""
    exact = copy.deepcopy(model).double()
    return norm.convert(model, dtype, **options), exact


OMEGA = 1e4 ** -torch.linspace(0, 1, 8)
POSITIONS = torch.arange(4092, 4096)[:, None]
ANGLES = {
    "vector": lambda: Computes(lambda m, p: p * m.omega, omega=OMEGA.clone()),
    "row": lambda: Computes(lambda m, p: p.to(m.omega) @ m.omega, omega=OMEGA[None].clone()),
    "frozen": lambda: Computes(lambda m, p: p * m.omega, omega=frozen(OMEGA.clone())),
    "frozen-table": lambda: Computes(lambda m, p: m.t[p[:, 0] - 4092], t=frozen(POSITIONS * OMEGA)),
}


@pytest.mark.parametrize("named", [[], ["angles"]], ids=["found", "named"])
@pytest.mark.parametrize("kind", ANGLES)
def test_angles_cross_modules_unrounded(kind, named):
    head = Computes(lambda m, angles: m.layer(angles.cos()), layer=nn.Linear(8, 8, bias=False))
    nn.init.eye_(head.layer.weight)
    model = Computes(lambda m: m.head(m.angles(POSITIONS)), angles=ANGLES[kind](), head=head)
    out = norm.convert(model, BF16, keep_fp32=named)()
    assert out.dtype is BF16
    # One rounding of a value under 1, and one of fp32's in an angle under 4096.
    assert (out - (POSITIONS * OMEGA.double()).cos()).abs().max() <= 2**-9 + 2**-13


@pytest.mark.parametrize(
    "update",
    [
        lambda m, x: m.mean.mul_(0.999).add_(x, alpha=0.001),
        lambda m, x: m.mean.lerp_(x, 0.001),
        lambda m, x: setattr(m, "mean", torch.lerp(m.mean, x, 0.001)),
    ],
    ids=["add_", "lerp_", "assigned"],
)
def test_a_slow_running_mean_that_starts_at_zero_keeps_moving(update):
    model = norm.convert(Computes(update, mean=torch.zeros(2), layer=nn.Linear(2, 2)), BF16)
    for _ in range(1000):
        model(torch.ones(2, dtype=BF16))
    assert (model.mean - (1 - 0.999**1000)).abs().max() <= 1000 * 2**-23  # two roundings a step


@pytest.mark.parametrize("shape", [(), (1,)])
@pytest.mark.parametrize(
    "normalize",
    [
        lambda x, eps: x / (x.norm() + eps),
        lambda x, eps: x / x.norm().clamp(min=eps),
        lambda x, eps: x * (x.square() + eps).rsqrt(),
        lambda x, eps: x / torch.maximum(x.abs(), eps),
        lambda x, eps: F.normalize(x, dim=0, eps=eps),
        lambda x, eps: F.layer_norm(x, (2,), eps=eps.squeeze()),
    ],
    ids=["norm", "clamp", "rsqrt", "maximum", "normalize", "layer_norm"],
)
def test_an_eps_below_fp16_still_guards_zero(normalize, shape):
    parts = {"layer": nn.Linear(2, 2, bias=False), "eps": torch.full(shape, 1e-8)}
    model = norm.convert(Computes(lambda m, x: normalize(m.layer(x), m.eps), **parts), torch.half)
    assert model(torch.zeros(2).half()).tolist() == [0, 0]


LAYERS = {
    "linear": lambda: nn.Linear(8, 8),
    "convolution": lambda: nn.Conv1d(4, 4, 1),
    "lstm": lambda: Computes(lambda m, x: m.lstm(x)[0], lstm=nn.LSTM(8, 8)),
    "attention": lambda: Computes(lambda m, x: m.a(x, x, x)[0], a=nn.MultiheadAttention(8, 2)),
    "uncalled": lambda: Computes(
        lambda m, x: F.linear(x, weight=m.qkv.weight), qkv=nn.Linear(8, 8)
    ),
    "addmm": lambda: Computes(lambda m, x: x.addmm(x, m.w), w=nn.Parameter(torch.randn(8, 8))),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_an_input_cast_to_the_dtype_of_a_leading_norm(kind):
    blocks = nn.Sequential(nn.LayerNorm(8), LAYERS[kind]())
    model = Computes(lambda m, x: m.blocks(x.to(next(m.blocks.parameters()).dtype)), blocks=blocks)
    (model, exact), x = both(model), torch.randn(4, 8).to(BF16)
    assert model(x).dtype is BF16
    assert_within(8, model(x), exact(x))  # an input, weights and an output, in up to three layers


def written(m, x):
    x = x.clone()
    x[torch.tensor([0, 2])] = m.table[:2]
    return x


def written_to_out(m, x):
    out = torch.empty_like(x)
    torch.mm(x, m.table, out=out)
    return out


def put(m, x):
    return x.clone().index_put_((torch.tensor([0, 2]),), m.table[:2])


def attend(m, x):
    return F.scaled_dot_product_attention(x * m.table, x * m.table, x)


MIXED = {
    "attention": (attend, BF16),
    "attention-mask": (lambda m, x: F.scaled_dot_product_attention(x, x, x, m.table), FP32),
    "matmul": (lambda m, x: x @ m.table, FP32),
    "einsum": (lambda m, x: torch.einsum("ij,jk->ik", [x, m.table]), FP32),
    "constant-weight": (lambda m, x: F.linear(x, m.table), FP32),
    "constant-bias": (lambda m, x: F.linear(x, x, m.table[0]), BF16),
    "batch_norm": (lambda m, x: F.batch_norm(x, m.table[0], m.table[1] + 1, x[0]), BF16),
    "setitem": (written, BF16),
    "out": (written_to_out, BF16),
}


@pytest.mark.parametrize("kind", MIXED)
def test_a_constant_meets_16_bits(kind):
    function, dtype = MIXED[kind]
    (model, exact), x = both(Computes(function, table=torch.rand(8, 8))), torch.rand(8, 8).to(BF16)
    assert model(x).dtype is dtype
    # In bf16, up to three operands and the result are rounded. In fp32, each of 8 terms is twice.
    assert_within(4 if dtype is BF16 else 16, model(x), exact(x.double()), dtype)


def test_torch_refuses_mixed_dtypes_again_after_a_call_and_after_casting_back():
    model, x = Computes(lambda m, x: x @ m.table, table=torch.eye(2)), torch.ones(2, dtype=BF16)
    norm.convert(model, BF16)(x)
    with pytest.raises(RuntimeError, match=r"size|shape"):
        model(x[:1])
    for call in (model.forward, norm.convert(copy.deepcopy(model), FP32)):
        with pytest.raises(RuntimeError, match=r"dtype|scalar type"):
            call(x)


class Watches(nn.Sequential):
    """As timm's rotary embeddings do, it reads its buffer whenever it is cast."""

    def _apply(self, *args, **kwargs):
        assert self.buffer.is_floating_point()
        return super()._apply(*args, **kwargs)


def test_what_is_cast():
    model = Watches(nn.Embedding(4, 4), nn.Linear(4, 4)).requires_grad_(False)
    model[1].weight = model[0].weight
    model.trains, model.frozen = nn.Parameter(torch.rand(4)), frozen(torch.rand(4, 4))
    model.rounded, model.buffer = frozen(torch.rand(4).to(BF16)), nn.Buffer(torch.rand(4, 4))
    before, values = model.state_dict(keep_vars=True), copy.deepcopy(model.state_dict())
    after = norm.convert(model, BF16).state_dict(keep_vars=True)
    assert list(after) == list(before)
    for key, tensor in after.items():
        expected = values[key] if key in ("frozen", "buffer") else values[key].to(BF16)
        assert tensor is before[key]
        torch.testing.assert_close(tensor, expected, rtol=0, atol=0)


class ScaledByOnePlusWeight(nn.RMSNorm):
    def forward(self, x):
        return F.rms_norm(x, self.normalized_shape) * (1 + self.weight)


class Gated(nn.LayerNorm):
    def __init__(self, size):
        super().__init__(size)
        self.gate = nn.Linear(size, size)

    def forward(self, x):
        return self.gate(super().forward(x) * self.weight)


class OnOurs(norm.LayerNorm):
    def forward(self, x):
        return super().forward(x) * self.weight


def with_large_variance(module):
    module.running_var.fill_(1e6 + 1)  # Inf in fp16
    return module.eval()


STAY_FP32 = {
    "instance": lambda: with_large_variance(
        nn.InstanceNorm1d(8, affine=True, track_running_stats=True)
    ),
    "subclass": lambda: ScaledByOnePlusWeight(8),
    "subclass-with-a-layer": lambda: Gated(8),
    "subclass-of-ours": lambda: OnOurs(8),
    "parametrized": lambda: nn.utils.parametrize.register_parametrization(
        nn.RMSNorm(8), "weight", nn.Softplus()
    ),
}


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=name)
@pytest.mark.parametrize("kind", STAY_FP32)
def test_what_stays_fp32_computes_as_before_and_rounds_once(kind, dtype):
    module = STAY_FP32[kind]()
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    before, x = copy.deepcopy(module), torch.randn(3, 8, 8).to(dtype).requires_grad_()
    model = norm.convert(nn.Sequential(module, nn.Linear(8, 2)), dtype)
    assert model(x).dtype is dtype
    out, expected = module(x), before(x.float()).to(dtype)
    gradients = [
        torch.autograd.grad(y, [x, *each.parameters()], x)
        for y, each in ((out, module), (expected, before))
    ]
    torch.testing.assert_close((out, gradients[0]), (expected, gradients[1]), rtol=0, atol=0)


def test_it_survives_copying_compiling_and_casting_again():
    model, x = nn.Sequential(Gated(8), nn.Linear(8, 2)), torch.randn(3, 8, dtype=BF16)
    keys = list(model.state_dict())
    expected = norm.convert(model, BF16)(x)
    assert list(model.state_dict()) == keys
    torch.compiler.reset()
    for same in (
        pickle.loads(pickle.dumps(model)),
        norm.convert(copy.deepcopy(model), BF16),
        torch.compile(
            lambda x: checkpoint(model, x, use_reentrant=False), backend="eager", fullgraph=True
        ),
    ):
        assert torch.equal(same(x), expected)
    assert model[0](x=x).dtype is BF16
    assert model.float()(x.float()).dtype is torch.float32


def checkpointed(m, x):
    return checkpoint(m.block, x, use_reentrant=False)


def test_mixing_survives_copying_checkpointing_compiling_and_exporting():
    block = nn.Sequential(nn.Linear(8, 8), Computes(attend, table=torch.rand(8, 8)))
    block.append(Computes(put, table=torch.rand(8, 8)))
    model = norm.convert(Computes(checkpointed, block=block), BF16)
    x = torch.randn(8, 8, dtype=BF16, requires_grad=True)

    def step(call):
        out = call(x)
        return out, torch.autograd.grad(out, x, x)

    def by_hand(x):
        y = block[0](x)
        rotated = [(y.float() * block[1].table).to(BF16) for _ in range(2)]
        y = F.scaled_dot_product_attention(*rotated, y).clone()
        y[[0, 2]] = block[2].table[:2].to(BF16)
        return y

    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for same in (
        model,
        pickle.loads(pickle.dumps(model)),
        norm.convert(copy.deepcopy(model), BF16),
        compiled,
        lambda x: model.function(model, x),  # the block by itself
        torch.export.export(block, (x,), strict=True).module(),
    ):
        torch.testing.assert_close(step(same), step(by_hand), rtol=0, atol=0)


def test_keep_fp32_names_modules_and_tensors():
    model = nn.Sequential(nn.Linear(2, 2), nn.ModuleList([nn.Linear(2, 2)]), nn.Linear(2, 2))
    model[2].weight = model[1][0].weight  # tied to a module that is named
    model.omega, model.alphas = nn.Parameter(torch.rand(2)), nn.Buffer(torch.rand(2))
    model.omega.grad = torch.ones(2)
    model, exact = both(model, keep_fp32=["omega", "alphas", "1"])
    x = torch.randn(3, 2, dtype=BF16)
    for key in ("omega", "alphas", "2.weight"):
        assert torch.equal(model.state_dict()[key].double(), exact.state_dict()[key])
    assert model.omega.grad.dtype is model[2](x).dtype is FP32
    assert model[0].weight.dtype is model[1][0](x).dtype is BF16
    assert_near(model[1][0](x), exact[1][0](x.double()))


@pytest.mark.parametrize(
    ("dtype", "names", "error", "message"),
    [
        (BF16, "0", TypeError, "keep_fp32='0' is not a list"),
        (BF16, ["3"], ValueError, "keep_fp32 holds '3'"),
        (BF16, ["2.num_batches_tracked"], ValueError, "names no submodule or float tensor"),
        (None, ["0"], ValueError, "pass dtype too"),
    ],
)
def test_bad_keep_fp32(dtype, names, error, message):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.BatchNorm1d(2))
    with pytest.raises(error, match=message):
        norm.convert(model, dtype, keep_fp32=names)
    assert (model[0].weight.dtype, type(model[2])) == (torch.float32, nn.BatchNorm1d)


def test_lazy_modules_can_be_cast():
    model = nn.Sequential(nn.LazyBatchNorm1d(), nn.LazyLinear(2))
    model.register_buffer("later", nn.UninitializedBuffer())
    assert norm.convert(model, BF16)(torch.randn(3, 4, dtype=BF16)).dtype is BF16
