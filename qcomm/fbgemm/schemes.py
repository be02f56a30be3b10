"""How `QuantizedCommCodec` cuts and shapes tensors, for each family of formats.

The fields of FBGEMM's context mean different things for different precisions. A scheme derives the
format from a context, and encodes and decodes in the shapes that FBGEMM uses for that family.
"""

import math
import os
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from qcomm import _torch, checks
from qcomm.codec import functional
from qcomm.fbgemm import casts, rows
from qcomm.fbgemm.sparse_type import MX4_OUTPUTS
from qcomm.formats import Format, RoundingMode, as_rounding_mode, format_with, get_format

INPUT = "input_tensor"  # what the codec's methods call their tensor


@dataclass
class QuantizationContext:
    """The settings for one exchange. `QuantizedCommCodec.create_context` gives a codec's own.

    Attributes:
        row_dim: values that share a scale, in every scaled format but MX4. At zero or below, FP8
            is unscaled, and INT8 takes the rows of a 2-D input.
        row_dim_quant: bytes in an encoded row. Rowwise `encode` sets it.
        mx_group_size: values that share a scale in MX4.
        rounding_mode: how MX4 chooses that scale. None means even.
        padded_dim_sum_per_rank: each rank's padded width. `padded_size` sets it if it pads.
    """

    row_dim: int = 32
    row_dim_quant: int = -1
    mx_group_size: int = 32
    rounding_mode: RoundingMode | int | None = RoundingMode.even
    padded_dim_sum_per_rank: list[int] | None = None


@dataclass(frozen=True)
class Scheme:
    """The scheme of unscaled formats: a payload keeps its input's shape, whatever the context."""

    base: Format
    loss_scale: float = 1.0
    dtype: torch.dtype = torch.float32  # of decoded values

    outputs: ClassVar[tuple[str, ...]] = ()  # the valid output_dtypes; if empty, it is ignored

    def context(self, row_dim: int | None, mode: RoundingMode) -> QuantizationContext:
        return QuantizationContext(32 if row_dim is None else row_dim)

    def format(self, ctx: QuantizationContext) -> Format:
        return self.base

    def pads(self) -> bool:
        """Whether FBGEMM's `padded_size` rounds widths up to whole groups."""
        return False

    def encode(self, x: Tensor, ctx: QuantizationContext) -> Tensor:
        return casts.narrow(x, self.base, self.loss_scale, INPUT)

    def decode(self, payload: Tensor, ctx: QuantizationContext) -> Tensor:
        return casts.widen(payload, self.base, self.loss_scale, INPUT)

    def _regrouped(self, field: str, size: Any) -> Format:
        if size == self.base.group_size:
            return self.base
        try:
            return format_with(self.base.spec, group_size=size)
        except ValueError as error:
            raise ValueError(f"{field}={size} does not suit {self.base.name}: {error}") from None


class Rowwise(Scheme):
    """Cuts rows of `row_dim` values from the flattened input. Payloads and results are flat."""

    def context(self, row_dim: int | None, mode: RoundingMode) -> QuantizationContext:
        return QuantizationContext(row_dim if row_dim and row_dim > 0 else self.base.group_size)

    def format(self, ctx: QuantizationContext) -> Format:
        return self._regrouped("row_dim", ctx.row_dim)

    def encode(self, x: Tensor, ctx: QuantizationContext) -> Tensor:
        fmt = self.format(ctx)
        x = functional.readable(INPUT, x)
        check_whole_groups("input_tensor.numel()", x.numel(), fmt)
        ctx.row_dim_quant = fmt.group_bytes
        return functional.encode(x, fmt)

    def decode(self, payload: Tensor, ctx: QuantizationContext) -> Tensor:
        fmt = self.format(ctx)
        checks.payload(INPUT, payload)
        numel = rows.capacity(INPUT, payload.numel(), fmt)
        return functional.decode_into(payload.new_empty(numel, dtype=self.dtype), payload, fmt)


class Int8(Rowwise):
    """If `row_dim` <= 0, uses the rows of a 2-D input and records their size in `row_dim_quant`."""

    def format(self, ctx: QuantizationContext) -> Format:
        if ctx.row_dim > 0:
            return self._regrouped("row_dim", ctx.row_dim)
        width = ctx.row_dim_quant - len(self.base.poison)
        if width <= 0 or width % self.base.code_alignment:
            raise ValueError(
                f"ctx has row_dim={ctx.row_dim} and row_dim_quant={ctx.row_dim_quant}, which give "
                "no row length; set row_dim, or pass the context that encode was given"
            )
        return self._regrouped("row_dim_quant", width)

    def encode(self, x: Tensor, ctx: QuantizationContext) -> Tensor:
        if ctx.row_dim <= 0:
            shape = tuple(functional.readable(INPUT, x).shape)
            if len(shape) != 2 or not shape[1] or shape[1] % self.base.code_alignment:
                raise ValueError(
                    f"{INPUT} has shape {shape}, but ctx.row_dim={ctx.row_dim} needs two "
                    "dimensions, the last a positive multiple of 4; set row_dim to the row length"
                )
            ctx.row_dim_quant = self._regrouped("row_dim", shape[1]).group_bytes
        return super().encode(x, ctx)


class Fp8(Rowwise):
    """If `row_dim` <= 0, FP8 means unscaled hfp8, which is the same forward and backward."""

    outputs = ("FP32", "FP16", "BF16")

    def context(self, row_dim: int | None, mode: RoundingMode) -> QuantizationContext:
        return QuantizationContext(self.base.group_size if row_dim is None else row_dim)

    def format(self, ctx: QuantizationContext) -> Format:
        return super().format(ctx) if ctx.row_dim > 0 else _HFP8.base

    def pads(self) -> bool:
        setting = os.environ.get("TORCHREC_ENABLE_FP8_ROWWISE_PADDING", "0")
        try:
            return int(setting) != 0
        except ValueError:
            raise ValueError(
                f"TORCHREC_ENABLE_FP8_ROWWISE_PADDING={setting!r} is no integer; set it to 0 or 1"
            ) from None

    def encode(self, x: Tensor, ctx: QuantizationContext) -> Tensor:
        return super().encode(x, ctx) if ctx.row_dim > 0 else _HFP8.encode(x, ctx)

    def decode(self, payload: Tensor, ctx: QuantizationContext) -> Tensor:
        return super().decode(payload, ctx) if ctx.row_dim > 0 else _HFP8.decode(payload, ctx)


class Mx4(Scheme):
    """Each last-axis row is padded to whole groups, and the payload is flattened."""

    outputs = MX4_OUTPUTS

    def context(self, row_dim: int | None, mode: RoundingMode) -> QuantizationContext:
        fmt = self.base if row_dim is None else self._regrouped("row_dim", row_dim)
        return QuantizationContext(fmt.group_size, -1, fmt.group_size, mode)

    def format(self, ctx: QuantizationContext) -> Format:
        fmt = self._regrouped("mx_group_size", ctx.mx_group_size)
        if ctx.rounding_mode is fmt.rounding:
            return fmt
        mode = as_rounding_mode(ctx.rounding_mode, "rounding_mode")
        return format_with(fmt.spec, rounding=mode)

    def pads(self) -> bool:
        return True

    def encode(self, x: Tensor, ctx: QuantizationContext) -> Tensor:
        return rows.encode_rows(x, self.format(ctx), INPUT).flatten()

    def decode(self, payload: Tensor, ctx: QuantizationContext) -> Tensor:
        return rows.decode_rows(payload, self.format(ctx), self.dtype, INPUT)


_HFP8 = Scheme(get_format("hfp8"))


def scheme_for(fmt: Format) -> type[Scheme]:
    special: dict[str, type[Scheme]] = {"int8": Int8, "fp8": Fp8, "mx4": Mx4}
    return special.get(fmt.codec, Scheme if fmt.scale is None else Rowwise)


def check_whole_groups(name: str, numel: int, fmt: Format) -> None:
    """Refuse a partial group. Payloads are cut and joined, so padding it would shift values."""
    if torch.compiler.is_compiling():
        _torch.tensors.check_at_run_time(numel % fmt.group_size == 0)
    elif numel % fmt.group_size:
        fix = f"make every split a multiple of {fmt.group_size} values"
        divisor = math.gcd(numel, fmt.group_size)
        if "group_size" in fmt.options and divisor * fmt.code_bits % 8 == 0:
            fix += f", or use a row_dim that divides it, such as {divisor}"
        raise checks.RuntimeValueError(
            f"{name}={numel} is no whole number of {fmt.name} groups of {fmt.group_size}; {fix}"
        )
