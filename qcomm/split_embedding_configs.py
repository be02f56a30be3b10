"""The name that FBGEMM's codec needs from `fbgemm_gpu.split_embedding_configs`."""

from qcomm.fbgemm.sparse_type import SparseType

__all__ = ["SparseType"]
