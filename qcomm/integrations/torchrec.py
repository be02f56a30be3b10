"""Codec registries for TorchRec's sharders. TorchRec is imported only when one is built.

    sharder = EmbeddingBagCollectionSharder(qcomm_codecs_registry=codec_registry("int8", "bf16"))

Row-wise sharding sums payloads in a reduce-scatter. That gives garbage in every format but plain
floats, so the registries use only fp32, fp16 or bf16 for that collective.
"""

import importlib
import warnings
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from qcomm.fbgemm.codec import Precision, QuantizedCommCodec
from qcomm.fbgemm.schemes import QuantizationContext
from qcomm.fbgemm.sparse_type import SparseType, as_sparse_type

__all__ = ["codec_registry", "get_qcomm_codecs_registry"]

_SUMMED = "POOLED_EMBEDDINGS_REDUCE_SCATTER"


class _Codec(QuantizedCommCodec):
    """A codec that pads and flattens inputs as TorchRec's collectives need."""

    @property
    def format_name(self) -> str:
        return self._format.name

    def encode(self, input_tensor: Tensor, ctx: QuantizationContext | None = None) -> Tensor:
        if _is_float(self):
            return super().encode(input_tensor, ctx)
        if input_tensor.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(
                f"{self._format} carries no gradient through TorchRec's synchronous collectives, "
                "so the tables would never train; call set_use_sync_collectives(False), or use "
                "fp16 or bf16 forward"
            )
        if input_tensor.dim() == 2 and getattr(ctx, "padded_dim_sum_per_rank", None):
            # TorchRec 1.6 sizes its splits by `padded_size`, but leaves the padding to the codec.
            padding = -input_tensor.shape[1] % self._scheme.format(self._or_own(ctx)).group_size
            if padding:
                input_tensor = torch.nn.functional.pad(input_tensor, (0, padding))
        # TorchRec sizes its splits by value count, so flatten: MX4 would otherwise pad each row.
        return super().encode(input_tensor.flatten(), ctx)


def codec_registry(
    forward: Precision,
    backward: Precision,
    *,
    reduce_scatter: tuple[Precision, Precision] | None = None,
    forward_loss_scale: float | None = None,
    backward_loss_scale: float | None = None,
) -> dict[str, Any]:
    """Build a sharder's `qcomm_codecs_registry`.

    Args:
        forward, backward: the formats of embeddings and of their gradients, as
            `QuantizedCommCodec` takes them. Backward, "fp8" becomes "fp8_bwd".
        reduce_scatter: the forward and backward formats where payloads are summed: fp32, fp16 or
            bf16. By default they are `forward` and `backward` if those are such formats, and
            otherwise, with a warning, fp16 and bf16.
        forward_loss_scale, backward_loss_scale: for each slot that uses fp16 or bf16.

    Returns:
        A forward and a backward codec for each of TorchRec's collectives, by its name.

    Raises:
        TypeError: `reduce_scatter` is not a pair.
        ValueError: `reduce_scatter` holds a format whose payloads cannot be summed.
        ImportError: TorchRec is not installed.
    """
    types = _import("types")

    def build(forward: Precision, backward: Precision) -> list[_Codec]:
        return [
            _Codec(forward, forward_loss_scale),
            _Codec(backward, backward_loss_scale, is_fwd=False),
        ]

    codecs = build(forward, backward)
    if reduce_scatter is None:
        summed = _summable(codecs, build("fp16", "bf16"), "; pass reduce_scatter= to choose")
    elif not isinstance(reduce_scatter, tuple | list) or len(reduce_scatter) != 2:
        raise TypeError(
            f"reduce_scatter must be a forward and a backward format, not {reduce_scatter!r}; "
            "pass a pair such as ('fp16', 'bf16')"
        )
    else:
        summed = build(*reduce_scatter)
        if not all(map(_is_float, summed)):
            raise ValueError(
                f"reduce_scatter={reduce_scatter!r} holds a format whose payloads cannot be "
                "summed; use fp32, fp16 or bf16"
            )
    return {
        op.name: types.QuantizedCommCodecs(*(summed if op.name == _SUMMED else codecs))
        for op in types.CommOp
    }


def get_qcomm_codecs_registry(
    qcomms_config: Any, comm_ops: Iterable[Any] | None = None, device: torch.device | None = None
) -> dict[str, Any] | None:
    """TorchRec's function of this name, which takes its `QCommsConfig`, with qcomm's codecs.

    A rank that calls this can train with ranks that call TorchRec's. So BF16 still becomes FP16
    when `device` is the CPU, and FP32 both ways still gives None.

    Returns:
        A sharder's `qcomm_codecs_registry`, for `comm_ops` or else for every collective.

    Raises:
        TypeError: `qcomms_config` is not a `QCommsConfig`.
        ImportError: TorchRec is not installed.
    """
    types = _import("types")
    if not isinstance(qcomms_config, _import("fbgemm_qcomm_codec").QCommsConfig):
        raise TypeError(
            f"qcomms_config must be TorchRec's QCommsConfig, not {qcomms_config!r}; "
            "codec_registry() takes formats"
        )
    config = qcomms_config
    forward = as_sparse_type(config.forward_precision, "forward_precision")
    backward = as_sparse_type(config.backward_precision, "backward_precision")
    if forward is backward is SparseType.FP32:
        return None
    on_cpu = device is not None and torch.device(device).type == "cpu"

    def build(precision: SparseType, is_fwd: bool) -> _Codec:
        suffix = "" if is_fwd else "_bwd"
        return _Codec(
            SparseType.FP16 if on_cpu and precision is SparseType.BF16 else precision,
            config.forward_loss_scale if is_fwd else config.backward_loss_scale,
            row_dim=getattr(config, f"{precision}_quantize_dim{suffix}", None),
            is_fwd=is_fwd or bool(config.fp8_bwd_uses_143),
            # As in TorchRec, gradients take the mode only if embeddings are MX4 too.
            rounding_mode=config.mx4_rounding_mode if forward is SparseType.MX4 else None,
            output_dtype=getattr(config, "output_dtype", config.fp8_output_dtype),
        )

    codecs = [build(forward, True), build(backward, False)]
    registry = {}
    for op in types.CommOp if comm_ops is None else comm_ops:
        pair = codecs
        if op.name == _SUMMED:
            stand_ins = [build(SparseType.FP16, True), build(SparseType.BF16, False)]
            pair = _summable(codecs, stand_ins)
        registry[op.name] = types.QuantizedCommCodecs(*pair)
    return registry


def _is_float(codec: _Codec) -> bool:
    return codec.quantized_dtype.is_floating_point


def _summable(codecs: list[_Codec], stand_ins: list[_Codec], hint: str = "") -> list[_Codec]:
    """The forward and backward codecs, each replaced if its payloads cannot be summed."""
    chosen = [
        codec if _is_float(codec) else stand_in
        for codec, stand_in in zip(codecs, stand_ins, strict=True)
    ]
    if chosen != codecs:
        forward, backward = (codec.format_name for codec in chosen)
        warnings.warn(
            "row-wise sharded tables sum their payloads, which only float formats allow, so they "
            f"use {forward} forward and {backward} backward{hint}",
            stacklevel=3,
        )
    return chosen


def _import(module: str) -> ModuleType:
    try:
        return importlib.import_module(f"torchrec.distributed.{module}")
    except ImportError as error:
        raise ImportError(
            f"a codec registry needs TorchRec, which does not import ({error}); "
            "install it with: pip install torchrec"
        ) from error
