"""Run a compiled norm forward and backward, and compare with torch's in float64."""

from unittest import mock

import torch

import qcomm
from tests.norm.truth import apply, assert_match, channels_last, exact, parameters, run
from tests.ptx.launch import executing


def like_float64(kind, shape, dtype, last=False, affine=True, edit=str):
    """With fp32 parameters, and a mean that dwarfs the deviation."""
    torch.manual_seed(0)
    x = (torch.randn(shape) + (100 if dtype is torch.float32 else 3)).to(dtype)
    x = channels_last(x) if last else x
    grad, tensors = torch.randn_like(x), parameters(kind, x)
    tensors = tensors if affine else [None, None, *tensors[2:]]
    options = {"groups": 4} if kind == "group" else {}
    before = x.clone(), grad.clone()

    def forward(*arguments):
        out = apply(qcomm.norm, kind, *arguments, **options)
        assert launches, "the forward pass launched no kernel"
        launches.clear()  # so `executing` requires one of the backward pass
        return out

    with (
        executing(edit) as launches,
        mock.patch("qcomm.triton.device_types", return_value=("cpu",)),
        qcomm.use_backend("triton"),
    ):
        ours = run(forward, x, grad, tensors)
    assert_match(ours, exact(kind, x, grad, tensors, **options), x, grad)
    assert all(map(torch.equal, (x, grad), before)), "an input was modified"
