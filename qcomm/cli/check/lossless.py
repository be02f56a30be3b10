"""Check the lossless code: its bytes against the reference's, and every bit that it delivers."""

import warnings
from collections.abc import Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

import qcomm
from qcomm.cli.check.case import Case, Mismatch, random, same_bits
from qcomm.cli.check.kernels import compares_ref_with_itself
from qcomm.cli.check.ranks import Nodes, Ranks, group_on
from qcomm.comm.link import all_gather_single
from qcomm.metrics.advice import HOOK_FORMAT

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.uint8)
_PART = 4096  # values of one kind, which fill several groups of any dtype
_STEPS = 3


def kernels(device: torch.device) -> Iterator[Case]:
    for dtype in _DTYPES:
        name = f"lossless code of {str(dtype).removeprefix('torch.')}"
        yield Case(name, partial(_code, dtype), compares_ref_with_itself(device))


def collectives(ranks: Ranks) -> Iterator[Case]:
    for layout, nodes in ranks.layouts().items():
        yield Case(f"lossless collectives in a region, {layout}", partial(_in_a_region, nodes))


def weights(seed: int, step: int, *shape: int) -> Tensor:
    """Return bf16 weights after so many steps of training, each of which moves a few of them."""
    return (0.02 * random(2 * seed, *shape) + step * 1e-5 * random(2 * seed + 1, *shape)).bfloat16()


def _awkward(dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return values and their base: unchanged, after small and large steps, zeros and any bits."""
    old, change = 0.02 * random(0, _PART), random(1, _PART)
    new = [old + rate * change for rate in (0, 1e-6, 3e-4, 5e-3)] + [0.02 * change, old * 0]
    # Random bits include NaN of every sign and payload. The last group is short, and odd.
    generator = torch.Generator().manual_seed(2)
    size = 2, (_PART + 333) * dtype.itemsize
    noise = torch.randint(256, size, dtype=torch.uint8, generator=generator)

    def joined(parts: list[Tensor], noise: Tensor) -> Tensor:
        values = torch.cat(parts) if dtype.is_floating_point else (torch.cat(parts) * 2**11).long()
        return torch.cat([values.to(dtype).view(torch.uint8), noise]).view(dtype)

    return joined(new, noise[0]), joined([old] * len(new), noise[1])


def _code(dtype: torch.dtype, device: torch.device) -> None:
    x, old = _awkward(dtype)
    for how, base in (("with no base", None), ("with a base", old)):
        with qcomm.use_backend("ref"):
            expected = qcomm.lossless.encode(x, base)
        base = None if base is None else base.to(device, copy=True)
        same_bits(f"bytes encoded {how}", qcomm.lossless.encode(x.to(device), base), expected)
        payload = expected.to(device)
        same_bits(f"bytes decoded {how}", qcomm.lossless.decode(payload, base), x)
    same_bits("bytes decoded in place", qcomm.lossless.decode(payload, base, out=base), x)


def _in_a_region(nodes: Nodes, device: torch.device) -> None:
    """The gather and the broadcast reuse their outputs, so that later steps send only changes."""
    world, rank, length = dist.get_world_size(), dist.get_rank(), 20_001
    gathered, swapped, shared = (
        torch.zeros(world, length, dtype=torch.bfloat16, device=device) for _ in range(3)
    )
    results = []
    with group_on(nodes) as group, warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", ".*compressed nothing")
        region = partial(qcomm.compress, HOOK_FORMAT, group, min_numel=0)
        for step in range(_STEPS):
            values = torch.stack([weights(each, step, world, length) for each in range(world)])
            ours = values[rank].to(device)
            if rank == world - 1:
                shared.copy_(ours)
            with region(also=["all_gather"]):
                all_gather_single(gathered.view(-1), ours[0], group)
            with region(also=["all_to_all"]):
                dist.all_to_all_single(swapped, ours, group=group)
            with region(also=["broadcast"]):
                dist.broadcast(shared, world - 1, group)
            results += [
                (f"bytes of all_gather {step}", gathered.clone(), values[:, 0]),
                (f"bytes of all_to_all {step}", swapped.clone(), values[:, rank]),
                (f"bytes of broadcast {step}", shared.clone(), values[-1]),
            ]
    for each in results:
        same_bits(*each)
    for warning in caught:
        if world > 1 and "compressed nothing" in str(warning.message):
            raise Mismatch(str(warning.message))
