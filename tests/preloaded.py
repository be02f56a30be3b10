"""Slow set-up that the fork server does once, so that ranks start with it. Unused with a GPU."""

import torch._dynamo
import torch._inductor.compile_fx
import torch.distributed.checkpoint
import torch.distributed.optim  # noqa: F401

import devtools.layouts  # noqa: F401  # imports FSDP, DTensor and pipelining
import qcomm.cpu.codec  # noqa: F401  # starts Numba and loads its first kernel
import tests.ranks  # noqa: F401
from tests.programs import freeze_imports

freeze_imports()
