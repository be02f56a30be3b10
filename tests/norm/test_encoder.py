"""torch's transformer encoder runs our layer norm in inference, and not its fused kernel."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from qcomm import norm
from tests.norm.truth import assert_near, name

PADDING = torch.arange(5) >= torch.tensor([[5], [3], [1]])


def converted(layer, dtype):
    return norm.convert(nn.TransformerEncoder(layer, 2), dtype)


def stacked_after_converting(layer, dtype):
    return nn.TransformerEncoder(norm.convert(layer, dtype), 2)


def by_hand(layer, dtype):
    layer.to(dtype)
    layer.norm1, layer.norm2 = norm.LayerNorm(16), norm.convert(nn.LayerNorm(16))
    return nn.TransformerEncoder(layer, 2)


@pytest.mark.parametrize("mask", [None, PADDING], ids=["full", "padded"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=name)
@pytest.mark.parametrize("route", [converted, stacked_after_converting, by_hand])
@torch.no_grad()
def test_inference_runs_on_our_norms(route, dtype, mask, log):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).to(dtype)
    exact, x = nn.TransformerEncoder(layer, 2).double().eval(), torch.randn(3, 5, 16).to(dtype)
    out = route(copy.deepcopy(layer), dtype).eval()(x, src_key_padding_mask=mask)
    assert ["layer_norm" in line and "backend=cpu" in line for line in log()] == [True] * 4
    expected = exact(x.double(), src_key_padding_mask=mask)
    assert out.dtype is dtype
    assert torch.equal(out == 0, expected == 0)  # torch gives zeros for the padding
    # Each of two layers rounds about eight times, by half an eps of the largest value.
    assert (out - expected).abs().max() <= 8 * torch.finfo(dtype).eps * expected.abs().max()


def test_a_nested_tensor_has_gradients(backend):
    parts = [torch.randn(rows, 2, 20, device=backend.device, requires_grad=True) for rows in (1, 3)]
    out = norm.layer_norm(torch.nested.as_nested_tensor(parts), (2, 20)).unbind()[1]
    expected = F.layer_norm(parts[1].double(), (2, 20))
    assert_near(out, expected)
    assert_near(*(torch.autograd.grad(y.sin().sum(), parts[1])[0] for y in (out, expected)))
