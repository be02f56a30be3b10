"""Check and normalise the arguments of collectives and hooks."""

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, cast

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from qcomm import checks
from qcomm.formats import Format, get_format

Group = dist.ProcessGroup | DeviceMesh | None


def wire_format(name: str, format: str | Format) -> Format:
    fmt = get_format(format)
    if not fmt.keeps_non_finite:
        other = fmt.name if fmt.clamp else "fp8"
        raise ValueError(
            f"{name}={fmt.spec!r} turns NaN or Inf into a finite value, which would hide an "
            f"overflow from the other ranks; use {other!r}"
        )
    return fmt


def averages(op: Any) -> bool:
    if isinstance(op, dist.ReduceOp | dist.ReduceOp.RedOpType):
        if op == dist.ReduceOp.SUM or op == dist.ReduceOp.AVG:
            return bool(op == dist.ReduceOp.AVG)
        op = getattr(op, "op", op)
    raise ValueError(
        f"op={op} cannot be compressed; use ReduceOp.SUM or ReduceOp.AVG, "
        "or torch.distributed for the others"
    )


def groups(group: Group, most: int = 1) -> list[dist.ProcessGroup]:
    """Return each level's process group, outermost first; none if this rank is not a member."""
    if not dist.is_initialized():
        raise RuntimeError(
            "there is no process group; call torch.distributed.init_process_group() first"
        )
    if isinstance(group, DeviceMesh):
        if group.ndim > most:
            raise ValueError(
                f"group is a mesh of {group.ndim} dimensions, but at most {most} will do here; "
                "pass a sub-mesh"
            )
        dims = [] if group.get_coordinate() is None else range(group.ndim)
        return [group.get_group(dim) for dim in dims]  # the compiler cannot trace get_all_groups
    group = dist.group.WORLD if group is None else group
    if isinstance(group, dist.ProcessGroup):
        return [group]
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        return []
    raise TypeError(f"group must be a ProcessGroup, a DeviceMesh or None, not {group!r}")


def values(name: str, tensor: Tensor) -> None:
    checks.floating(name, tensor)
    if hasattr(tensor, "to_local"):
        raise TypeError(f"{name} is a {type(tensor).__name__}; pass {name}.to_local()")


def writable(name: str, given: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    """Return a tensor or a list as a list. Each value needs memory of its own, on one device."""
    if not isinstance(given, list | tuple):
        if isinstance(given, Iterable) and not hasattr(given, "shape"):
            raise TypeError(f"{name} is a {type(given).__name__}; pass a tensor, or a list of them")
        values(name, cast(Tensor, given))
        checks.distinct_elements(name, cast(Tensor, given))
        return [cast(Tensor, given)]
    if not given:
        raise ValueError(f"{name} is an empty {type(given).__name__}; pass at least one tensor")
    named = [(f"{name}[{index}]", each) for index, each in enumerate(given)]
    for label, each in named:
        values(label, each)
        checks.distinct_elements(label, each)
        checks.same_device(label, each, *named[0])
    in_memory = sorted((each for each in named if each[1].numel()), key=lambda n: n[1].data_ptr())
    for before, after in itertools.pairwise(in_memory):
        checks.apart(*after, *before)
    return given


def pair(output_name: str, output: Tensor, input_name: str, input: Tensor) -> None:
    values(input_name, input)
    values(output_name, output)
    checks.same_device(output_name, output, input_name, input)
    checks.distinct_elements(output_name, output)


def multiple(name: str, whole: Tensor, part_name: str, part: Tensor, world: int) -> None:
    if whole.numel() != world * part.numel():
        raise ValueError(
            f"{name} has {whole.numel()} values, but {world} ranks with {part.numel()} in "
            f"{part_name} make {world * part.numel()}; resize one of them"
        )


def row_counts(name: str, sizes: Sequence[int] | None, world: int) -> list[int] | None:
    """Return split sizes as integers. As in torch, an empty list means None."""
    if sizes is None or len(sizes) == 0:
        return None
    try:
        counts = [operator.index(size) for size in sizes]
    except TypeError:
        raise TypeError(f"{name}={sizes!r} must hold integers; convert them with int()") from None
    if len(counts) != world or min(counts) < 0:
        raise ValueError(
            f"{name}={counts} must have a count of 0 or more for each of {world} ranks"
        )
    return counts


def splits(
    name: str, sizes: Sequence[int] | None, tensor_name: str, tensor: Tensor, world: int
) -> list[int]:
    """Return the number of values in each rank's split, from sizes along its first dimension."""
    if tensor.dim() == 0:
        raise ValueError(f"{tensor_name} has no dimension to split; pass {tensor_name}.reshape(1)")
    rows, counts = len(tensor), row_counts(name, sizes, world)
    if counts is None and rows % world:
        raise ValueError(
            f"{tensor_name} has {rows} rows, which {world} ranks cannot share evenly; pass {name}"
        )
    if counts is not None and sum(counts) != rows:
        raise ValueError(
            f"{name}={counts} adds up to {sum(counts)}, but {tensor_name} has {rows} rows; "
            "make them agree"
        )
    return [count * tensor.shape[1:].numel() for count in counts or [rows // world] * world]


def row_length(output: Tensor, input: Tensor) -> int:
    """Return the last dimension of an all-to-all's tensors; 0 if they are flat or differ in it."""
    lengths = {t.shape[-1] * (t.dim() > 1) for t in (output, input) if t.numel()}
    return lengths.pop() if len(lengths) == 1 else 0
