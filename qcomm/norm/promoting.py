"""Let fp32 and 16-bit tensors meet in a cast model.

`add_fp32_hooks` makes a whole module run in fp32. `add_mixing_hooks` makes a module run in a torch
function mode that casts the operands of each op to one dtype. Both use hooks, because hooks follow
a module into `DataParallel`'s replicas.

Pickled models name the hooks `_enter`, `_leave`, `_promote` and `_narrow` by this module, so those
must keep their names and place.
"""

import functools
import operator
import threading
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from qcomm import _torch
from qcomm.norm import functional

HALVES = (torch.float16, torch.bfloat16)
_thread = threading.local()  # `_thread.mode` is the `_Mixing` that this thread has entered


def _ops(names: str) -> set[Any]:
    """Return every function and method that torch has under one of these names."""
    homes = (torch, Tensor, F, torch.linalg, operator)  # strict export passes `operator.*`
    return {getattr(home, name) for home in homes for name in names.split() if hasattr(home, name)}


_WRITES = """index_put index_copy index_add index_reduce scatter scatter_add scatter_reduce put lerp
    masked_scatter addmm addmv addbmm baddbmm """
_PRODUCTS = "matmul mm bmm mv dot vdot inner einsum tensordot multi_dot vecdot cross cdist "
_LAYERS = "linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d prelu"
# For each op, the operands that decide its dtype, as {position: keyword}. It runs in the widest of
# their dtypes, or in fp32 if there are none.
_DECIDING: dict[Any, dict[int, str]] = {
    **{op: {} for op in _ops(_PRODUCTS + _WRITES + "complex polar meshgrid grid_sample")},
    **{op: {0: "input"} for op in _ops("_ ".join([*_WRITES.split(), "__setitem__"]))},
    **{op: {1: "weight"} for op in (*_ops(_LAYERS), F.embedding_bag)},
    **{op: {1: "mat2"} for op in _ops("grouped_mm _grouped_mm")},
    **{op: {2: "mat2"} for op in _ops("addmm")},
    F.instance_norm: {1: "running_mean"},
    F.bilinear: {2: "weight"},
    F.scaled_dot_product_attention: {2: "value", 3: "attn_mask"},
    F.multi_head_attention_forward: {11: "out_proj_weight", 16: "attn_mask"},
}
_NORMS = {getattr(F, n): getattr(functional, n) for n in ("batch_norm", "layer_norm", "group_norm")}
# These ops accept mixed dtypes, but round an fp32 operand that has no dimensions, such as an `eps`.
_ARITHMETIC = _ops("add sub mul div truediv pow where masked_fill normalize")
_ARITHMETIC |= _ops("clamp clip clamp_min clamp_max maximum minimum max min")


class _Mixing(TorchFunctionMode):
    """Casts an op's operands to one dtype if they mix fp32 with 16 bits."""

    def __init__(self, caller: nn.Module, has_constants: bool) -> None:
        super().__init__()
        self.caller, self.has_constants = caller, has_constants

    def __torch_function__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if _torch.modules.is_compiled_checkpoint(op):  # its body would run without this mode
            with self:  # torch.compile lets a body enter a mode only if its caller has done so
                args = (functools.partial(self._run, args[0]), *args[1:])
        elif op in _DECIDING or op in _NORMS or (self.has_constants and op in _ARITHMETIC):
            dtypes = _float_dtypes(args, kwargs)
            if torch.float32 in dtypes and any(dtype in HALVES for dtype in dtypes):
                if op in _NORMS:
                    return _NORMS[op](*args, **kwargs)
                places = _DECIDING.get(op, {}).items()
                deciding = [args[i] if i < len(args) else kwargs.get(key) for i, key in places]
                dtypes = _float_dtypes([kwargs.get("out", deciding)], {}) or [torch.float32]
                args, kwargs = _cast((args, kwargs), functools.reduce(torch.promote_types, dtypes))
        return op(*args, **kwargs)

    def _run(self, body: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self:
            return body(*args, **kwargs)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    return _torch.tensors.map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, value)


def add_mixing_hooks(module: Any, has_constants: bool) -> None:
    """Run `module` in `_Mixing`: always if the model has fp32 constants, or else if given fp32."""
    enter = functools.partial(_enter, has_constants)
    module.qcomm_mixing_hooks = [
        module.register_forward_pre_hook(enter, with_kwargs=True),
        module.register_forward_hook(_leave, always_call=True),
    ]


def remove_mixing_hooks(module: nn.Module) -> None:
    for hook in vars(module).pop("qcomm_mixing_hooks", ()):
        hook.remove()


def _enter(has_constants: bool, module: nn.Module, args: Any, kwargs: Any) -> Any:
    is_entered = getattr(_thread, "mode", None) is not None
    if not is_entered and (has_constants or torch.float32 in _float_dtypes(args, kwargs)):
        _thread.mode = _Mixing(module, has_constants)
        _thread.mode.__enter__()
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):  # RNNs check dtypes before any op runs
        weight: Any = module.weight_ih_l0 if isinstance(module, nn.RNNBase) else module.weight_ih
        return _cast((args, kwargs), weight.dtype)


def _leave(module: nn.Module, args: Any, output: Any) -> None:
    mode = getattr(_thread, "mode", None)
    if mode is not None and mode.caller is module:
        _thread.mode = None
        mode.__exit__(None, None, None)


def add_fp32_hooks(module: Any) -> None:
    """Promote a module's 16-bit inputs, and narrow its outputs to their dtype."""
    module.qcomm_model_dtype = module.qcomm_output_dtype = torch.float32
    if not has_fp32_hooks(module):
        module.register_forward_pre_hook(_promote, with_kwargs=True)
        module.register_forward_hook(_narrow, with_kwargs=True, prepend=True)


def has_fp32_hooks(module: nn.Module) -> bool:
    return _torch.modules.has_pre_hook(module, _promote)


def _float_dtypes(args: Any, kwargs: dict[str, Any]) -> list[torch.dtype]:
    """The dtypes of a call's float tensors, including those in a tuple or list."""
    groups = [v if isinstance(v, (tuple, list)) else (v,) for v in (*args, *kwargs.values())]
    return [t.dtype for g in groups for t in g if isinstance(t, Tensor) and t.is_floating_point()]


def _promote(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    # `qcomm_model_dtype` is fp32, except in models that an earlier release cast and pickled.
    dtypes = _float_dtypes(args, kwargs) or [module.qcomm_model_dtype]
    dtype = next((each for each in dtypes if each in HALVES), torch.float32)
    if module.qcomm_output_dtype is not dtype:  # compiled code cannot write inside a checkpoint
        module.qcomm_output_dtype = dtype
    return tuple(map(_promoted, args)), {name: _promoted(value) for name, value in kwargs.items()}


def _promoted(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in HALVES else value


def _narrow(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    dtype = module.qcomm_output_dtype
    if dtype is not torch.float32:
        return _torch.tensors.map_tensors(
            lambda t: t.to(dtype) if t.dtype is torch.float32 else t, output
        )
