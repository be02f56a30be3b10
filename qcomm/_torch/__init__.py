"""Every use of torch's private API. tests/private_api has a test for each name."""

from qcomm._torch import autograd, c10d, cuda, ddp, fsdp, groups, modules, tensors

__all__ = ["autograd", "c10d", "cuda", "ddp", "fsdp", "groups", "modules", "tensors"]
