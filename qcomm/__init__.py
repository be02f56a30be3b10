"""Compressed collectives for PyTorch."""

from qcomm import lossless, norm, pickle_paths, quantize_utils
from qcomm.codec.backends import use_backend
from qcomm.codec.functional import decode, encode, encoded_size
from qcomm.distributed.api import (
    all_gather_into_tensor,
    all_reduce,
    all_to_all_single,
    reduce_scatter_tensor,
)
from qcomm.distributed.differentiable import all_to_all
from qcomm.distributed.error_feedback import ErrorFeedback
from qcomm.distributed.weight_sync import WeightSync
from qcomm.formats import Format, RoundingMode, get_format
from qcomm.integrations.ddp import HookState, allreduce_hook, compress_ddp
from qcomm.integrations.fsdp import FSDPState, compress_fsdp
from qcomm.interception.estimates import Estimate
from qcomm.interception.profiles import Traffic, profile
from qcomm.interception.regions import compress, exact
from qcomm.metrics import Monitor, compare_formats, measure_error
from qcomm.quantize import dequantize_mx, quantize_mx
from qcomm.quantize_comm import QuantizationContext, QuantizedCommCodec
from qcomm.split_embedding_configs import SparseType

pickle_paths.register()

__version__ = "0.2.0"

__all__ = [
    "ErrorFeedback",
    "Estimate",
    "FSDPState",
    "Format",
    "HookState",
    "Monitor",
    "QuantizationContext",
    "QuantizedCommCodec",
    "RoundingMode",
    "SparseType",
    "Traffic",
    "WeightSync",
    "all_gather_into_tensor",
    "all_reduce",
    "all_to_all",
    "all_to_all_single",
    "allreduce_hook",
    "compare_formats",
    "compress",
    "compress_ddp",
    "compress_fsdp",
    "decode",
    "dequantize_mx",
    "encode",
    "encoded_size",
    "exact",
    "get_format",
    "lossless",
    "measure_error",
    "norm",
    "profile",
    "quantize_mx",
    "quantize_utils",
    "reduce_scatter_tensor",
    "use_backend",
]
