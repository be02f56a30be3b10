"""`convert(model, dtype)` keeps a model's function: its buffers, and norms that are not ours."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from qcomm import norm
from tests.norm.truth import DTYPES, assert_near, name

pytestmark = pytest.mark.filterwarnings("error:.*cannot hold the values")
BF16 = torch.bfloat16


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


class Computes(nn.Module):
    """`function(self, x)`, with these buffers."""

    def __init__(self, function, **buffers):
        super().__init__()
        self.function = function
        for key, value in buffers.items():
            self.register_buffer(key, value)

    def forward(self, x):
        return self.function(self, x)


def rotate(module, x):
    return x * (4000 * module.rates).cos()


def frozen_batch_norm(module, x):
    return (x - module.running_mean) * module.running_var.rsqrt()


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
    "rotary": lambda: Computes(rotate, rates=torch.rand(8)),
    "frozen": lambda: with_large_variance(
        Computes(frozen_batch_norm, running_mean=torch.randn(8), running_var=torch.ones(8))
    ),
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


class Angles(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("inv_freq", torch.rand(8))

    def forward(self, positions):
        return torch.arange(4000, 4000 + len(positions))[:, None] * self.inv_freq


class Sines(Angles):
    def forward(self, positions):
        return super().forward(positions).sin()


@pytest.mark.parametrize(
    "positions", [torch.arange(3), torch.ones(3, dtype=BF16)], ids=["int", "bf16"]
)
@pytest.mark.parametrize(
    ("kind", "kept", "dtype"), [(Angles, ["inv_freq"], torch.float32), (Sines, [], BF16)]
)
def test_sines_are_narrowed_and_angles_are_not(kind, kept, dtype, positions):
    module = kind()
    expected = module(positions)
    torch.testing.assert_close(
        norm.convert(module, BF16, keep_fp32=kept)(positions), expected.to(dtype), rtol=0, atol=0
    )
    assert torch.equal(norm.convert(module, torch.float32)(torch.arange(3)), expected)


class Inline(nn.Module):
    """It counts on its frequencies having the model's dtype."""

    def __init__(self):
        super().__init__()
        self.register_buffer("inv_freq", torch.rand(8))
        self.layer = nn.Linear(8, 8)

    def forward(self, x):
        return self.layer(x * (torch.tensor(4000).type_as(self.inv_freq) * self.inv_freq).cos())


class InlineAndNarrowed(Inline):
    def forward(self, x):
        return self.layer(x * (4000 * self.inv_freq).cos().to(x.dtype))


def test_frequencies_beside_layers_stay_fp32_unless_that_would_break_the_model():
    x, module = torch.ones(8, dtype=BF16), InlineAndNarrowed()
    cosines = (4000 * module.inv_freq).cos()
    assert torch.equal(norm.convert(module, BF16)(x), module.layer(cosines.to(BF16)))
    for kind in (Inline, Angles):
        with pytest.warns(UserWarning, match=r"buffers \['inv_freq'\].*keep_fp32="):
            assert norm.convert(kind(), BF16)(x).dtype is BF16


def test_a_call_without_floats_gives_the_models_dtype_and_warns_of_damage():
    def lookup():
        return Computes(lambda m, index: m.levels[index], levels=torch.tensor([0.1, 4001]))

    module, small, large = norm.convert(lookup(), BF16), torch.tensor([0]), torch.tensor([1])
    assert module(small).dtype is BF16
    with pytest.warns(UserWarning, match="values that Computes returns.*keep_fp32="):
        module(large)
    assert norm.convert(lookup(), BF16, keep_fp32=["levels"])(large).item() == 4001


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


@pytest.mark.parametrize(
    "module",
    [
        Computes(lambda m, x: x + m.table, table=torch.rand(3, 8)),
        Computes(lambda m, x: x @ m.matrix, matrix=torch.rand(8, 8)),
        Computes(lambda m, x: torch.ones(8).to(m.tracker), tracker=torch.zeros(1)),
        Computes(lambda m, x: m.cos[: len(x)], inv_freq=torch.ones(4), cos=torch.rand(5, 8)),
    ],
    ids=["positions", "filter", "dtype-tracker", "cached-cosines"],
)
def test_tables_are_cast_like_weights(module):
    model = norm.convert(nn.Sequential(module, nn.Linear(8, 2)), BF16)
    assert model(torch.ones(3, 8, dtype=BF16)).dtype is BF16
    assert {buffer.dtype for buffer in module.buffers()} == {BF16}


def diffusion():
    model = nn.Sequential(nn.Linear(2, 2), nn.ModuleList([nn.Linear(2, 2)]))
    model.register_buffer("alphas", torch.tensor([0.9999, 0.999]), persistent=False)
    model[0].register_buffer("angles", torch.full((2, 2), 1001.0))
    model.register_buffer("exact", torch.tensor([0.5, -torch.inf, torch.nan]))
    return model


def test_a_buffer_that_the_cast_damages_is_named_before_anything_changes():
    model = diffusion()
    with pytest.raises(UserWarning, match=r"buffers \['alphas', '0.angles'\].*keep_fp32="):
        norm.convert(model, BF16)
    assert model.alphas.dtype is model[0].weight.dtype is torch.float32
    norm.convert(diffusion().to("meta"), BF16)
    norm.convert(diffusion().bfloat16(), BF16)


def test_keep_fp32_names_buffers_and_modules():
    model, x = diffusion(), torch.randn(3, 2, dtype=BF16)
    before = copy.deepcopy(model)
    norm.convert(model, BF16, keep_fp32=["alphas", "0.angles", "1"])
    kept = (model.alphas, model[0].angles)
    torch.testing.assert_close(kept, (before.alphas, before[0].angles), rtol=0, atol=0)
    assert list(model.state_dict()) == list(before.state_dict())
    assert model[0].weight.dtype is model.exact.dtype is model[1][0](x).dtype is BF16
    assert_near(model[1][0](x), before[1][0].double()(x.double()))


@pytest.mark.parametrize(
    ("dtype", "names", "error", "message"),
    [
        (BF16, "0", TypeError, "keep_fp32='0' is not a list"),
        (BF16, ["3"], ValueError, "keep_fp32 holds '3'"),
        (BF16, ["0.weight"], ValueError, "keep_fp32 holds '0.weight'"),
        (BF16, ["1"], ValueError, "0.weight is shared"),
        (None, ["0"], ValueError, "pass dtype too"),
    ],
)
def test_bad_keep_fp32(dtype, names, error, message):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.LayerNorm(2))
    model[1].weight = model[0].weight
    with pytest.raises(error, match=message):
        norm.convert(model, dtype, keep_fp32=names)
    assert (model[0].weight.dtype, type(model[2])) == (torch.float32, nn.LayerNorm)


def test_lazy_modules_can_be_cast():
    model = nn.Sequential(nn.LazyBatchNorm1d(), nn.LazyLinear(2))
    model.register_buffer("later", nn.UninitializedBuffer())
    assert norm.convert(model, BF16)(torch.randn(3, 4, dtype=BF16)).dtype is BF16
