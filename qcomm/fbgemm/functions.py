"""The functions of `fbgemm_gpu.quantize_utils` and `fbgemm_gpu.triton`, with their signatures.

Encoders take any float dtype and any strides, whatever their names say. `use_triton` changes no
byte: the tensor's device and `qcomm.use_backend` choose the kernel.
"""

from typing import Any

import torch
from torch import Tensor

from qcomm import checks
from qcomm.fbgemm import casts
from qcomm.fbgemm.fp16_log import log_fp16_error
from qcomm.fbgemm.rows import decode_rows, encode_rows
from qcomm.fbgemm.sparse_type import MX4_OUTPUTS, SparseType, as_output_dtype
from qcomm.formats import Format, RoundingMode, as_rounding_mode, format_with, get_format

_FP16 = get_format("fp16", clamp=True)
_BF16 = get_format("bf16", clamp=True)


def fp32_to_mx4(
    tensor: Tensor,
    group_size: int = 32,
    ebits: int = 2,
    mbits: int = 1,
    rounding_mode: RoundingMode | int | None = RoundingMode.even,
    stochastic_casting: bool = False,
    use_triton: bool = True,
) -> Tensor:
    """Encode as MX4, each last-axis row zero-padded to n whole groups of G = `group_size`.

    [..., K] becomes uint8 [..., n * (G/2 + 1)]. An empty tensor keeps its shape.

    Args:
        ebits, mbits: the element type, (2, 1) or (3, 0).
        rounding_mode: how a group's scale is chosen. None means even.
        stochastic_casting: round each value up or down at random, without bias.

    Raises:
        TypeError: `tensor` is not a float tensor.
        ValueError: it has no dimensions, the group size is odd or out of range, or the rounding
            mode is unknown.
        NotImplementedError: there is no such element type.
    """
    fmt = _mx4(group_size, ebits, mbits, rounding_mode, stochastic_casting)
    return encode_rows(tensor, fmt, "tensor")


def mx4_to_fp32(
    tensor: Tensor, group_size: int = 32, use_triton: bool = True, ebits: int = 2, mbits: int = 1
) -> Tensor:
    """Decode what `fp32_to_mx4` gave to float32 [..., n * G]: each row's padding stays.

    Raises:
        TypeError: `tensor` is not uint8 or int8.
        ValueError: a row is not a whole number of groups.
        NotImplementedError: there is no such element type.
    """
    return mx4_to_float(tensor, group_size, use_triton, ebits, mbits)


def mx4_to_float(
    tensor: Tensor,
    group_size: int = 32,
    use_triton: bool = True,
    ebits: int = 2,
    mbits: int = 1,
    output_dtype: SparseType | torch.dtype | None = None,
) -> Tensor:
    """`mx4_to_fp32`, narrowed once if `output_dtype` is BF16.

    Raises:
        TypeError: `tensor` is not uint8 or int8.
        ValueError: a row is not a whole number of groups, or `output_dtype` is not FP32 or BF16.
        NotImplementedError: there is no such element type.
    """
    dtype = as_output_dtype(output_dtype, MX4_OUTPUTS, "output_dtype")
    return decode_rows(_unsigned(tensor), _mx4(group_size, ebits, mbits), dtype, "tensor")


def quantize_mx4(
    a: Tensor,
    group_size: int = 32,
    ebits: int = 2,
    mbits: int = 1,
    rounding_mode: RoundingMode | int | None = RoundingMode.ceil,
    stochastic_casting: bool = False,
) -> Tensor:
    """`fp32_to_mx4`, except that the rounding mode defaults to ceil.

    Raises:
        TypeError, ValueError, NotImplementedError: as `fp32_to_mx4` does.
    """
    return encode_rows(a, _mx4(group_size, ebits, mbits, rounding_mode, stochastic_casting), "a")


def dequantize_mx4(
    a: Tensor,
    group_size: int = 32,
    ebits: int = 2,
    mbits: int = 1,
    output_dtype: SparseType | torch.dtype | None = torch.float32,
) -> Tensor:
    """`mx4_to_float`, without `use_triton`.

    Raises:
        TypeError, ValueError, NotImplementedError: as `mx4_to_float` does.
    """
    dtype = as_output_dtype(output_dtype, MX4_OUTPUTS, "output_dtype")
    return decode_rows(_unsigned(a), _mx4(group_size, ebits, mbits), dtype, "a")


triton_quantize_mx4, triton_dequantize_mx4 = quantize_mx4, dequantize_mx4


def py_quantize_mx4(
    a: Tensor,
    group_size: int = 32,
    ebits: int = 2,
    mbits: int = 1,
    rounding_mode: RoundingMode | int | None = RoundingMode.ceil,
    stochastic_casting: bool = False,
) -> Tensor:
    """`quantize_mx4`, always on the reference backend.

    Raises:
        TypeError, ValueError, NotImplementedError: as `fp32_to_mx4` does.
    """
    fmt = _mx4(group_size, ebits, mbits, rounding_mode, stochastic_casting)
    return encode_rows(a, fmt, "a", reference=True)


def py_dequantize_mx4(a: Tensor, group_size: int = 32, ebits: int = 2, mbits: int = 1) -> Tensor:
    """`dequantize_mx4` to float32, always on the reference backend.

    Raises:
        TypeError, ValueError, NotImplementedError: as `mx4_to_fp32` does.
    """
    return decode_rows(
        _unsigned(a), _mx4(group_size, ebits, mbits), torch.float32, "a", reference=True
    )


def fp32_to_fp16_with_clamp(tensor: Tensor) -> Tensor:
    """Narrow to float16. What would overflow, and Inf, becomes +-65504; NaN stays NaN.

    Raises:
        TypeError: `tensor` is not a float tensor.
    """
    return casts.narrow(tensor, _FP16, name="tensor")


def fp32_to_bf16_with_clamp(tensor: Tensor) -> Tensor:
    """Narrow to bfloat16. What would overflow, and Inf, becomes +-3.39e38; NaN stays NaN.

    Raises:
        TypeError: `tensor` is not a float tensor.
    """
    return casts.narrow(tensor, _BF16, name="tensor")


def fp32_to_hfp8_with_clamp(
    tensor: Tensor, ebits: int = 4, mbits: int = 3, bias: int = 15
) -> Tensor:
    """Encode as unscaled 8-bit floats, in uint8 of the same shape.

    Large values, Inf and NaN all become the largest magnitude, which by default is 0.9375.

    Raises:
        TypeError: `tensor` is not a float tensor.
        ValueError: `ebits`, `mbits` or `bias` is out of range.
    """
    fmt = format_with("hfp8", ebits=ebits, mbits=mbits, bias=bias)
    return casts.narrow(tensor, fmt, name="tensor")


def fp16_to_fp32(tensor: Tensor) -> Tensor:
    """Widen to float32.

    Raises:
        TypeError: `tensor` is not a float tensor.
    """
    checks.floating("tensor", tensor)
    return tensor.float()


def bf16_to_fp32(tensor: Tensor) -> Tensor:
    """Widen to float32. A tensor of another 16-bit dtype is taken to hold bfloat16's bits.

    Raises:
        TypeError: `tensor` does not have a 16-bit dtype.
    """
    checks.tensor("tensor", tensor)
    if tensor.dtype is not torch.bfloat16 and tensor.element_size() == 2:
        tensor = tensor.view(torch.bfloat16)
    return casts.widen(tensor, _BF16, name="tensor")


def hfp8_to_fp32(tensor: Tensor, ebits: int = 4, bias: int = 15) -> Tensor:
    """Decode what `fp32_to_hfp8_with_clamp` gave to float32 of the same shape.

    Raises:
        TypeError: `tensor` is not uint8 or int8.
        ValueError: `ebits` or `bias` is out of range.
    """
    fmt = format_with("hfp8", ebits=ebits, mbits=0, bias=bias)  # only encoding reads mbits
    return casts.widen(_unsigned(tensor), fmt, name="tensor")


def measure_fp16_quant_error(input_tensor: Tensor) -> None:
    """Log at INFO what `fp32_to_fp16_with_clamp` loses. `qcomm.measure_error` returns figures.

    Raises:
        TypeError: as `measure_error` does.
    """
    log_fp16_error(input_tensor)


def _mx4(
    group_size: int, ebits: int, mbits: int, rounding_mode: Any = None, stochastic: bool = False
) -> Format:
    return format_with(
        "mx4",
        group_size=group_size,
        ebits=ebits,
        mbits=mbits,
        rounding=as_rounding_mode(rounding_mode, "rounding_mode"),
        stochastic_casting=stochastic,
    )


def _unsigned(payload: Tensor) -> Tensor:
    """FBGEMM's decoders also take their bytes as int8."""
    signed = isinstance(payload, Tensor) and payload.dtype is torch.int8
    return payload.view(torch.uint8) if signed else payload
