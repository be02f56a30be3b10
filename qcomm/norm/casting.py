"""Cast a model to 16 bits, but for what needs fp32. docs/norms.md has the rules as a table."""

import dis
import inspect
import itertools
import re
import warnings
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from qcomm import _torch
from qcomm.norm import promoting

_NORMS = (_torch.BatchNormBase, nn.LayerNorm, nn.RMSNorm, nn.GroupNorm)
_FREQUENCIES = re.compile("freq|theta|timescale|div_term")
_SINES, _NARROWING = {"sin", "cos"}, {"dtype", "type_as", "half", "bfloat16"}


def cast(
    model: nn.Module,
    dtype: torch.dtype,
    named: list[nn.Module | Tensor],
    runs_ours: Callable[[nn.Module], bool],
) -> None:
    """`named` are the submodules and buffers that the user wants in fp32."""
    wide, named_ids = torch.promote_types(dtype, torch.float32), set(map(id, named))
    kept = list(_outermost(model, lambda module: _needs_fp32(module, named_ids)))
    inside = {part for module in kept for part in module.modules()}
    rest = {path: module for path, module in model.named_modules() if module not in inside}
    _check_not_shared(rest, [part for part in named if isinstance(part, nn.Module)])
    spared, damaged = [], []
    for path, module in rest.items():
        for name, buffer in _float_buffers(module).items():
            is_frequency = _is_wide_vector(buffer) and _FREQUENCIES.search(name)
            if id(buffer) in named_ids or (is_frequency and _narrows_sines(module)):
                spared.append((module, name, buffer))
            elif _is_damaged(buffer, dtype):
                damaged.append(f"{path}.{name}".removeprefix("."))
    if damaged:
        warnings.warn(
            f"{dtype} cannot hold the values of the buffers {damaged}; name them or their modules "
            "in keep_fp32=, or cast them first to accept the rounding",
            stacklevel=3,
        )

    for module in model.modules():
        _torch.cast_own_tensors(module, wide if module in inside else dtype)
    for module, name, buffer in spared:
        setattr(module, name, buffer.to(wide))
    for module in kept:
        if promoting.is_installed(module) or (dtype in promoting.HALVES and not runs_ours(module)):
            only_buffers = not list(module.parameters())
            promoting.install(module, dtype, only_buffers and not _takes_sines(module))


def look_up(model: nn.Module, names: Iterable[str]) -> list[nn.Module | Tensor]:
    """The submodules and buffers that `keep_fp32` names."""
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise TypeError(f"keep_fp32={names!r} is not a list of names; pass one such as ['rope']")
    parts: dict[str, nn.Module | Tensor] = {
        **dict(model.named_modules(remove_duplicate=False)),
        **dict(model.named_buffers(remove_duplicate=False)),
    }
    found = []
    for name in names:
        part = parts.get(name) if isinstance(name, str) else None
        if part is None or (isinstance(part, Tensor) and not part.is_floating_point()):
            raise ValueError(
                f"keep_fp32 holds {name!r}, which names no submodule or float buffer; "
                "use a name from model.named_modules() or model.named_buffers()"
            )
        found.append(part)
    return found


def _check_not_shared(rest: dict[str, nn.Module], named: list[nn.Module]) -> None:
    kept = {parameter for module in named for parameter in module.parameters()}
    for path, module in rest.items():
        for name, parameter in module.named_parameters(path, recurse=False):
            if parameter in kept and all(module not in each.modules() for each in named):
                raise ValueError(
                    f"{name} is shared with a module in keep_fp32, and cannot have two dtypes; "
                    "name both modules, or neither"
                )


def _outermost(module: nn.Module, chosen: Callable[[nn.Module], bool]) -> Iterator[nn.Module]:
    if chosen(module):
        yield from _called(module)
    else:
        for child in module.children():
            yield from _outermost(child, chosen)


def _called(module: nn.Module) -> Iterator[nn.Module]:
    """`module`, or the members of a container that is never called itself."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict) and not _has_forward(module):
        for child in module.children():
            yield from _called(child)
    else:
        yield module


def _needs_fp32(module: nn.Module, named_ids: set[int]) -> bool:
    """Whether this is named, a norm, or holds only vectors, such as frequencies."""
    if id(module) in named_ids or isinstance(module, _NORMS) or promoting.is_installed(module):
        return True
    if not _has_forward(module) or list(module.children()):
        return False
    buffers = _float_buffers(module)
    if {"running_mean", "running_var"} <= buffers.keys():
        return True
    if named_ids.intersection(map(id, buffers.values())):
        return False  # the user asks for the buffers alone
    if any(map(_FREQUENCIES.search, buffers)) and not _takes_sines(module):
        return False  # it returns angles, which must not be narrowed
    return (
        not list(module.parameters())
        and all(buffer.dim() <= 1 for buffer in buffers.values())
        and any(map(_is_wide_vector, buffers.values()))
    )


def _takes_sines(module: nn.Module) -> bool:
    """Whether a method turns angles into sines or cosines, which 16 bits can hold."""
    return any(_after_sines(module))


def _narrows_sines(module: nn.Module) -> bool:
    """Whether a method goes on to choose their dtype. If not, fp32 would reach a 16-bit layer."""
    return any(_NARROWING.intersection(names) for names in _after_sines(module))


def _after_sines(module: nn.Module) -> Iterator[list[str]]:
    """For each method, the names that it uses from its first `sin` or `cos` on."""
    for _, method in inspect.getmembers(type(module), inspect.isfunction):
        code = getattr(inspect.unwrap(method), "__code__", None)
        if code and _SINES.intersection(code.co_names):
            names = [str(instruction.argval) for instruction in dis.get_instructions(code)]
            yield list(itertools.dropwhile(lambda name: name not in _SINES, names))


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _float_buffers(module: nn.Module) -> dict[str, Tensor]:
    buffers = module.named_buffers(recurse=False, remove_duplicate=False)
    return {name: t for name, t in buffers if t.is_floating_point() and not is_lazy(t)}


def _is_wide_vector(buffer: Tensor) -> bool:
    """A lone value is left out: models keep one just to learn their dtype."""
    return buffer.dim() == 1 and len(buffer) > 1 and buffer.element_size() > 2


def _is_damaged(buffer: Tensor, dtype: torch.dtype) -> bool:
    """Whether the cast changes a vector at all, or a table by more than is harmless."""
    if dtype not in promoting.HALVES or buffer.element_size() <= 2:
        return False
    return promoting.moves(buffer, dtype, 0.0 if _is_wide_vector(buffer) else promoting.HARMLESS)
