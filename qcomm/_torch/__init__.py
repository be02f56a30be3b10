"""Every use of torch's private API. tests/private_api has a test for each name.

Look up torch's private names inside functions, never at import. A rename in torch then breaks only
the feature that uses the name.
"""

from qcomm._torch import autograd, c10d, collectives, cuda, ddp, fsdp, groups, modules, tensors

__all__ = ["autograd", "c10d", "collectives", "cuda", "ddp", "fsdp", "groups", "modules", "tensors"]
