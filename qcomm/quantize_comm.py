"""The names of `fbgemm_gpu.quantize_comm`."""

from qcomm.fbgemm.codec import QuantizedCommCodec
from qcomm.fbgemm.schemes import QuantizationContext
from qcomm.fbgemm.sparse_type import SparseType as SparseType
from qcomm.formats import RoundingMode as RoundingMode

__all__ = ["QuantizationContext", "QuantizedCommCodec"]
