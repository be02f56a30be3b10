"""Formats, awkward values and comparisons that the codec tests share."""

import torch

import qcomm
from qcomm.formats import format_names

EVERY_NAME = list(format_names())
# rot's widths differ only in their constants and their packing, and rot7 has three of four planes.
NAMES = [name for name in EVERY_NAME if not name.startswith("rot") or name == "rot7"]
SCALED = [name for name in NAMES if qcomm.get_format(name).group_size > 1]
VARIANTS = [
    "fp16:clamp=true",
    "bf16:clamp=true",
    "hfp8:ebits=5:mbits=2:bias=31",
    "hfp8:ebits=7:mbits=0:bias=63",
    "mx4:rounding=nearest",
    "mx4:rounding=floor",
    "mx4:rounding=ceil",
    "mx4:rounding=stochastic",
    "mx4:stochastic_casting=true",
    "mx4:ebits=3:mbits=0",
    "mx4:rounding=floor:ebits=3:mbits=0",
    "mx4:rounding=stochastic:stochastic_casting=true:ebits=3:mbits=0",
]
KEEPING_ZEROS = [
    f"{name}:keep_zeros=true"
    for name in EVERY_NAME
    if "keep_zeros" in qcomm.get_format(name).options
]
INF, NAN = float("inf"), float("nan")
FLT_MAX = torch.finfo(torch.float32).max


def awkward(groups=256):
    """Groups of 32 at every scale, then ties, zeros, extremes, non-finite values and raw bits."""
    generator = torch.Generator().manual_seed(1)

    def integers(low, high, *shape):
        return torch.randint(low, high, shape, generator=generator)

    normal = torch.randn(groups, 32, generator=generator)
    scaled = (normal.double() * 2.0 ** integers(-150, 126, groups, 1).double()).float()
    ties = integers(-64, 65, groups, 32) / 8 * 2.0 ** integers(-20, 4, groups, 1)
    near_ties = (ties.view(torch.int32) + integers(-1, 2, groups, 32).int()).view(torch.float32)
    raw = integers(-(2**31), 2**31, groups, 32).int().view(torch.float32)
    special = torch.tensor([0.0, -0.0, FLT_MAX, -FLT_MAX, 1e-45, -1e-45, 1.0, 65520.0, 2e38])
    mixed = special[integers(0, len(special), 32, 32)]
    constant = torch.cat([special, torch.tensor([INF, -INF, NAN, -NAN])])[:, None].expand(-1, 32)
    spoilt = normal[:32].clone()
    spoilt.diagonal().copy_(torch.tensor([NAN, INF, -INF, -NAN] * 8))
    one_sided = torch.cat([normal[:16].abs(), -normal[:16].abs(), normal[:16].relu() * -1])
    parts = [normal, scaled, ties, near_ties, raw, mixed, constant, spoilt, one_sided]
    return torch.cat(parts).flatten()


def on_ref(function, *args, **kwargs):
    with qcomm.use_backend("ref"):
        return function(*args, **kwargs)


def assert_same_values(actual, expected):
    """Equal to the bit, the sign of zero included. Any NaN is as good as another."""
    actual, expected = actual.cpu(), expected.cpu()
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    same = (actual == expected) & (actual.signbit() == expected.signbit())
    wrong = (~(same | (actual.isnan() & expected.isnan()))).flatten().nonzero().flatten()
    first = wrong[:5]
    assert not len(wrong), (len(wrong), first, actual.flatten()[first], expected.flatten()[first])


def assert_same_bytes(actual, expected, format):
    """Equal payloads. The float formats leave the bits of a NaN open."""
    dtype = qcomm.get_format(format).dtype
    assert_same_values(actual.flatten().clone().view(dtype), expected.flatten().clone().view(dtype))


def without_signs_of_nan(payload, format, sent):
    """hfp8 stores a NaN's sign, which a GPU drops in arithmetic and when it widens fp16."""
    if qcomm.get_format(format).codec == "hfp8":
        payload[sent.flatten().isnan().to(payload.device)] &= 0x7F
    return payload
