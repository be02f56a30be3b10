"""Hand norms to torch's own kernels: on request, for ONNX, and for tensors that only they take."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from qcomm import environment
from qcomm.codec import backends
from qcomm.norm import plans, views
from qcomm.ref.norm_view import NormView

_NHWC_BATCHNORM, _OFF = os.environ.encodekey("QCOMM_NHWC_BATCHNORM"), os.environ.encodevalue("0")


def is_wanted(input: Any) -> bool:
    """Whether torch's kernels should normalize `input`."""
    if not isinstance(input, Tensor):
        return False  # qcomm's checks then name the argument
    # Importing DTensor to test for it would take a second.
    is_dtensor = type(input) is not Tensor and hasattr(input, "placements")
    if backends.requested() == "torch" or input.is_nested or is_dtensor:
        return True
    return _exporting() and torch.onnx.is_in_onnx_export()  # the second test takes microseconds


def _exporting() -> bool:
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def takes_nhwc(view: NormView) -> bool:
    """Whether QCOMM_NHWC_BATCHNORM=0 gives this batch norm to torch's kernels."""
    is_nhwc = view.channels_last and view.inner != 1
    return is_nhwc and environment.values.get(_NHWC_BATCHNORM) == _OFF


def is_wanted_for_batch_norm(input: Tensor, view: NormView) -> bool:
    return takes_nhwc(view) or is_wanted(input)


def call(
    kind: str,
    function: Callable[..., Tensor],
    input: Tensor,
    parameters: dict[str, Tensor | None],
    written: Sequence[str] = (),
    **options: Any,
) -> Tensor:
    """Run one of `torch.nn.functional`'s norms, promoting any mix of dtypes that it refuses.

    `written` names the `parameters` that `function` updates in place.
    """
    x, promoted = input, parameters
    if any(value is not None and value.dtype != input.dtype for value in parameters.values()):
        dtype = views.precision(input, *parameters.values())
        promoted = {name: None if t is None else t.to(dtype) for name, t in parameters.items()}
        takes_mixed = kind == "batch" or (input.is_cpu and kind != "rms")
        # An exported graph may run anywhere, and ONNX's norms take one dtype.
        if dtype is torch.float64 or not takes_mixed or _exporting():
            x = input.to(dtype)
    out = function(x, **promoted, **options)
    for name in written:
        target, source = parameters[name], promoted[name]
        if target is not None and source is not None and target is not source:
            target.copy_(source)
    if not (torch.compiler.is_compiling() or input.is_nested):
        _log(kind, input, parameters, out)
    return out.to(input.dtype)


def _log(kind: str, input: Tensor, parameters: dict[str, Tensor | None], out: Tensor) -> None:
    tensors = [parameters.get(name) for name in ("weight", "bias", "running_var")]
    backends.log(plans.label(kind, "forward", *tensors), "torch", input)
    if out.grad_fn is not None and os.environ.get("QCOMM_LOG"):
        name = plans.label(kind, "backward", tensors[0])
        seen = input.detach()
        out.grad_fn.register_prehook(lambda grads: backends.log(name, "torch", seen))
