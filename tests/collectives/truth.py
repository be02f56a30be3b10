"""What each collective should give, worked out in one process with the reference codec."""

import functools

import torch
import torch.distributed as dist

import qcomm
from tests.codecs.samples import NAMES
from tests.ranks import device

WIRE_FORMATS = [name for name in NAMES if name != "hfp8"]


def rounded(x, format):
    """Worked out on the CPU, wherever `x` is."""
    with qcomm.use_backend("ref"):
        decoded = qcomm.decode(qcomm.encode(x.cpu(), format), format, x.numel())
    return decoded.view(x.shape).to(x.device)


def divided(x, divisor):
    """A GPU would multiply by the reciprocal of a number, or of a tensor on the CPU."""
    return x / x.new_full((), divisor)


def total(parts, format, average=False):
    """The fp32 sum, in rank order, of what each rank's part decodes to."""
    added = functools.reduce(torch.add, [rounded(part, format) for part in parts])
    return divided(added, len(parts)) if average else added


def all_reduced(parts, format, average=False, gather_format=None):
    return rounded(total(parts, format, average), gather_format or format).to(parts[0].dtype)


def node_sums(parts, layout, average=False):
    """The sum of each node's parts, in rank order. `layout` has a letter for each rank.

    Gloo's is in fp32. NCCL's is in the parts' own dtype, except for an `average` of fp16.
    """
    is_own = dist.get_backend() != "gloo" or device().type != "cpu"
    is_own &= not (average and parts[0].dtype is torch.float16)
    nodes = [
        [p if is_own else p.float() for p, at in zip(parts, layout, strict=True) if at == node]
        for node in dict.fromkeys(layout)
    ]
    return [functools.reduce(torch.add, node).float() for node in nodes]


def data(world, *shape, dtype=torch.float32):
    """A tensor for each rank. Every rank can make them all, on its device.

    On a GPU the backend sums a node's values in an order of its own. So there they are multiples
    of 2**-16, whose sums are exact in fp32 up to 256. In 16 bits they are multiples of 1/16, whose
    sums are exact up to 16.
    """
    generator = torch.Generator().manual_seed(sum(shape))
    parts = [torch.randn(shape, generator=generator) for _ in range(world)]
    if device().type != "cpu":
        steps = 16 if dtype.itemsize == 2 else 2**16
        parts = [(part * steps).round() / steps for part in parts]
    return [part.to(dtype).to(device()) for part in parts]


def assert_identical(results):
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=0, atol=0, equal_nan=True)


def relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def balanced(parts):
    """With magnitudes from 1 to 1.375, so that the hooks find a unit of 1 everywhere."""
    return [part.sign() * (1 + part.abs() % 0.375) for part in parts]


def keeping_zeros(format):
    """What the hooks send for `format`."""
    return f"{format}:keep_zeros=true" if format.startswith(("int", "rot")) else format


def rounded_rows(x, format):
    """As an all-to-all rounds it: each row alone, in a finer format if that is smaller."""
    if x.dim() < 2 or not x.numel():
        return rounded(x, format)
    finer = ["int8"] * format.startswith("rot") + [{torch.bfloat16: "bf16"}.get(x.dtype, "fp32")]
    format = min(format, *finer, key=lambda each: qcomm.encoded_size(x.shape[-1], each))
    return torch.stack([rounded(row, format) for row in x.flatten(0, -2)]).view(x.shape)
