"""Run a module that stays fp32 among 16-bit layers, so that it computes what it did before.

Two hooks promote its 16-bit inputs, and narrow its outputs to their dtype. Unlike a new `forward`,
hooks follow a module into `DataParallel`'s replicas.
"""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from qcomm import _torch

HALVES = (torch.float16, torch.bfloat16)
HARMLESS = 0.01  # to move a value by: more than bf16 moves any under 4


def install(module: Any, dtype: torch.dtype, may_give_angles: bool) -> None:
    """A call that has no float input gives `dtype`, and is checked if it `may_give_angles`."""
    module.qcomm_model_dtype = module.qcomm_output_dtype = dtype
    module.qcomm_may_give_angles = may_give_angles
    if not is_installed(module):
        module.register_forward_pre_hook(_promote, with_kwargs=True)
        module.register_forward_hook(_narrow, with_kwargs=True, prepend=True)


def is_installed(module: nn.Module) -> bool:
    return _torch.has_pre_hook(module, _promote)


def moves(tensor: Tensor, dtype: torch.dtype, limit: float = HARMLESS) -> bool:
    """Whether a cast would move any value by more than `limit`, as far as one can see."""
    if torch.compiler.is_compiling() or _torch.is_wrapped(tensor):  # such as a meta tensor
        return False
    return tensor.layout is torch.strided and bool(
        ((tensor.to(dtype) - tensor).abs() > limit).any()
    )


def _promote(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    dtypes = _float_dtypes(args, kwargs) or [module.qcomm_model_dtype]
    dtype = next((each for each in dtypes if each in HALVES), torch.float32)
    if module.qcomm_output_dtype is not dtype:  # compiled code cannot write inside a checkpoint
        module.qcomm_output_dtype = dtype
    return tuple(map(_promoted, args)), {name: _promoted(value) for name, value in kwargs.items()}


def _promoted(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in HALVES else value


def _narrow(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    dtype = module.qcomm_output_dtype
    checked = module.qcomm_may_give_angles and not _float_dtypes(args, kwargs)

    def narrow(tensor: Tensor) -> Tensor:
        if tensor.dtype is not torch.float32:
            return tensor
        if checked and moves(tensor, dtype):
            warnings.warn(
                f"{dtype} cannot hold the values that {type(module).__name__} returns; to leave "
                "them in fp32, name its buffers in convert()'s keep_fp32=",
                stacklevel=1,
            )
        return tensor.to(dtype)

    return output if dtype is torch.float32 else _torch.map_tensors(narrow, output)


def _float_dtypes(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.dtype]:
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    return [tensor.dtype for tensor in tensors if tensor.is_floating_point()]
