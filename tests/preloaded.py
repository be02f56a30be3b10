"""What the server that forks the ranks does once, so that each rank need not. Never with a GPU."""

import gc

import torch._dynamo
import torch._inductor.compile_fx
import torch.distributed.checkpoint
import torch.distributed.optim  # noqa: F401
from numba.core.registry import cpu_target

import devtools.layouts  # noqa: F401  # with FSDP, DTensor and pipelining
import tests.ranks  # noqa: F401

cpu_target.target_context.refresh()  # which the first kernel to load would

# Otherwise each full collection, and each search for a hook's model, walks half a million objects.
gc.collect()
gc.freeze()
