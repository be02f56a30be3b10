"""FBGEMM's communication codec, with its signatures and its bytes. See docs/migration.md."""

import enum
import numbers
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.profiler import record_function

from qcomm import _torch, checks
from qcomm.fbgemm.schemes import INPUT, QuantizationContext, check_whole_groups, scheme_for
from qcomm.fbgemm.sparse_type import SparseType, as_output_dtype, as_sparse_type
from qcomm.formats import Format, RoundingMode, as_rounding_mode, get_format, round_up

Precision = enum.Enum | str | Format

# (format, default row_dim) for each FBGEMM precision that differs from our format of that name.
_FBGEMM_MEANS = {
    "FP16": ("fp16:clamp=true", None),
    "BF16": ("bf16:clamp=true", None),
    "FP8": ("fp8", -1),
}
_FLOAT32 = torch.finfo(torch.float32)


class QuantizedCommCodec:
    """Encodes tensors before a collective and decodes them after it, as TorchRec expects.

    A context that is passed to a method decides the group size and the rounding mode. None stands
    for `create_context()`.

    Args:
        comm_precision: a `SparseType`, ours or FBGEMM's, means what it does in FBGEMM: FP16 and
            BF16 clamp, and FP8 is unscaled unless `row_dim` is positive. A format name or a
            `Format` means what it does in the rest of qcomm.
        loss_scale: FP16 and BF16 multiply by it before narrowing, and divide after widening.
        row_dim: values that share a scale. Formats that have no scale ignore it.
        is_fwd: False gives rowwise FP8 a fifth exponent bit, for gradients.
        rounding_mode: how MX4 chooses its scales.
        fp8_output_dtype: the older name of `output_dtype`, which acts on rowwise FP8 alone.
        output_dtype: what rowwise FP8 (FP32, FP16, BF16) and MX4 (FP32, BF16) decode to. Other
            formats always decode to float32.

    Raises:
        TypeError: `comm_precision`, `loss_scale` or `row_dim` has the wrong type.
        ValueError: an argument does not suit the precision, or `loss_scale` is not positive and
            finite.
    """

    def __init__(
        self,
        comm_precision: Precision,
        loss_scale: float | None = None,
        row_dim: int | None = None,
        is_fwd: bool = True,
        rounding_mode: RoundingMode | int | None = None,
        fp8_output_dtype: SparseType | torch.dtype | None = None,
        *,
        output_dtype: SparseType | torch.dtype | None = None,
    ) -> None:
        precision, fmt, default_row_dim = _look_up(comm_precision)
        if fmt.name == "fp8" and not is_fwd:
            fmt = get_format("fp8_bwd", group_size=fmt.group_size)
        loss_scale = _usable_loss_scale(loss_scale, fmt)
        if row_dim is None:
            row_dim = default_row_dim
        elif isinstance(row_dim, bool) or not isinstance(row_dim, numbers.Integral):
            raise TypeError(f"row_dim must be an integer or None, not {row_dim!r}")
        mode = fmt.rounding if rounding_mode is None else rounding_mode

        kind = scheme_for(fmt)
        argument = "output_dtype"
        if output_dtype is None and fmt.codec == "fp8":
            argument, output_dtype = "fp8_output_dtype", fp8_output_dtype
        dtype = as_output_dtype(output_dtype if kind.outputs else None, kind.outputs, argument)

        self._scheme = kind(fmt, 1.0 if loss_scale is None else float(loss_scale), dtype)
        self._context = self._scheme.context(row_dim, as_rounding_mode(mode, "rounding_mode"))
        self._format = self._scheme.format(self._context)
        self._always_pads = isinstance(precision, Format)  # a Format need not match FBGEMM's ranks
        self._label = f"{precision} {loss_scale}"
        # TorchRec reads this to decide whether to pad a variable batch.
        self._comm_precision = SparseType.FP8 if fmt.codec == "fp8" else precision

    def __repr__(self) -> str:
        scale = self._scheme.loss_scale
        options = "" if scale == 1 else f", loss_scale={scale}"
        return f"<{type(self).__name__} {self._format}{options}>"

    @property
    def quantized_dtype(self) -> torch.dtype:
        """The dtype that `encode` gives."""
        return self._format.dtype

    def create_context(self) -> QuantizationContext:
        """A new context that holds this codec's settings."""
        own = self._context
        return QuantizationContext(own.row_dim, -1, own.mx_group_size, own.rounding_mode)

    def encode(self, input_tensor: Tensor, ctx: QuantizationContext | None = None) -> Tensor:
        """Encode a float tensor. Formats with no scale keep its shape; the rest give flat bytes.

        MX4 pads each last-axis row to whole groups. The other scaled formats cut their groups from
        the flattened tensor, which must fill them.

        Raises:
            TypeError: `input_tensor` is not a float tensor, or `ctx` is not a context.
            ValueError: values are left over, or `ctx` does not suit the format.
        """
        ctx = self._or_own(ctx)
        if not _profiling():
            return self._scheme.encode(input_tensor, ctx)
        with record_function(f"## encoder {self._label} ##"):
            return self._scheme.encode(input_tensor, ctx)

    def decode(self, input_tensor: Tensor, ctx: QuantizationContext | None = None) -> Tensor:
        """Decode what `encode` gave, or any whole groups of it, from any number of senders.

        Raises:
            TypeError: `input_tensor` does not have `quantized_dtype`, or `ctx` is not a context.
            ValueError: it is not a whole number of groups.
        """
        ctx = self._or_own(ctx)
        if not _profiling():
            return self._scheme.decode(input_tensor, ctx)
        with record_function(f"## decoder {self._label} ##"):
            return self._scheme.decode(input_tensor, ctx)

    def calc_quantized_size(self, input_len: int, ctx: QuantizationContext | None = None) -> int:
        """The elements of `quantized_dtype` that `input_len` values take.

        Raises:
            TypeError: `input_len` is not an integer.
            ValueError: it is negative, or does not fill whole groups.
            RuntimeError: it does not fill whole groups. The one error is both.
        """
        fmt = self._scheme.format(self._or_own(ctx))
        if not torch.compiler.is_compiling():
            checks.count("input_len", input_len)
        check_whole_groups("input_len", input_len, fmt)
        return input_len // fmt.group_size * (fmt.group_bytes // fmt.dtype.itemsize)

    def padded_size(
        self,
        input_tensor: Tensor,
        dim_per_rank: Sequence[int],
        my_rank: int,
        qcomm_ctx: QuantizationContext | None,
    ) -> tuple[int, int]:
        """The width that a [batch, width] tensor must be padded to, and the columns that adds.

        MX4 rounds every rank's width up to whole groups, and stores the widths in
        `qcomm_ctx.padded_dim_sum_per_rank`. So does any scaled format that was given by name or as
        a `Format`, and rowwise FP8 under TORCHREC_ENABLE_FP8_ROWWISE_PADDING=1.

        Raises:
            TypeError: `input_tensor` is not a tensor.
            ValueError: its shape is not `(batch, dim_per_rank[my_rank])` where it must be padded.
        """
        checks.tensor(INPUT, input_tensor)
        ctx, shape = self._or_own(qcomm_ctx), tuple(input_tensor.shape)
        if not shape:
            raise ValueError(f"{INPUT} has no dimensions; pass one of shape (batch, width)")
        if len(shape) == 1:
            return shape[0], 0
        if not (self._always_pads or self._scheme.pads()):
            return shape[1], 0
        fmt = self._scheme.format(ctx)
        if fmt.scale is None:
            return shape[1], 0
        if not 0 <= my_rank < len(dim_per_rank):
            raise ValueError(
                f"my_rank={my_rank} is not in dim_per_rank={dim_per_rank}; "
                "pass a width for every rank of the group, and this rank's place in it"
            )
        if shape[1:] != (dim_per_rank[my_rank],):
            raise ValueError(
                f"{INPUT} has shape {shape}, but dim_per_rank[{my_rank}] is "
                f"{dim_per_rank[my_rank]}; pass a 2-D tensor of that width"
            )
        widths = [round_up(width, fmt.group_size) for width in dim_per_rank]
        ctx.padded_dim_sum_per_rank = widths
        return widths[my_rank], widths[my_rank] - shape[1]

    def _or_own(self, ctx: Any) -> QuantizationContext:
        if ctx is None:
            return self.create_context()
        if not hasattr(ctx, "row_dim"):  # FBGEMM's own context class is accepted too
            raise TypeError(f"ctx must be what create_context() gives, or None, not {ctx!r}")
        return ctx


def _profiling() -> bool:
    return not torch.compiler.is_compiling() and _torch.tensors.is_profiling()


def _look_up(precision: Precision) -> tuple[SparseType | Format, Format, int | None]:
    """Return (the precision in qcomm's types, its format, its special default row_dim or None)."""
    if isinstance(precision, enum.Enum):
        member = as_sparse_type(precision, "comm_precision")
        spec, row_dim = _FBGEMM_MEANS.get(member.name, (member.value, None))
        return member, get_format(spec), row_dim
    if not isinstance(precision, str | Format):
        raise TypeError(
            f"comm_precision must be a SparseType, a format name or a Format, not {precision!r}"
        )
    fmt = get_format(precision)
    return fmt, fmt, None


def _usable_loss_scale(loss_scale: Any, fmt: Format) -> float | None:
    if loss_scale is None:
        return None
    if "clamp" not in fmt.options:
        warnings.warn(
            f"loss_scale={loss_scale} is ignored for {fmt.name}, as only fp16 and bf16 take one",
            stacklevel=3,
        )
        return None
    if isinstance(loss_scale, bool) or not isinstance(loss_scale, numbers.Real):
        raise TypeError(f"loss_scale must be a number or None, not {loss_scale!r}")
    if not _FLOAT32.tiny <= float(loss_scale) <= _FLOAT32.max:
        raise ValueError(
            f"loss_scale={loss_scale} is not a positive, finite float32; use one such as 1024"
        )
    return loss_scale  # type: ignore[return-value]
