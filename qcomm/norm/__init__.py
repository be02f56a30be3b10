"""Batch, layer, RMS and group norm that take 16-bit activations safely."""

from qcomm.norm.functional import batch_norm, group_norm, layer_norm, rms_norm
from qcomm.norm.modules import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    GroupNorm,
    LayerNorm,
    RMSNorm,
    SyncBatchNorm,
    convert,
)

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "GroupNorm",
    "LayerNorm",
    "RMSNorm",
    "SyncBatchNorm",
    "batch_norm",
    "convert",
    "group_norm",
    "layer_norm",
    "rms_norm",
]
