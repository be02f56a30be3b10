"""Call a codec launcher with awkward arguments, compiled and on `ref`, and compare every bit."""

import functools

import torch

from qcomm.formats import get_format
from qcomm.ref import codec as ref
from qcomm.triton import codec
from tests.codecs.samples import (
    assert_same_bytes,
    assert_same_values,
    awkward,
    without_signs_of_nan,
)
from tests.ptx.launch import executing

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
STOCHASTIC = "mx4:rounding=stochastic:stochastic_casting=true"
VARIANTS = [
    "fp16:clamp=true",
    "bf16:clamp=true",
    "int8:group_size=100",
    "fp8:group_size=2500",
    "hfp8:ebits=5:mbits=2:bias=31",
    "int8:keep_zeros=true",
    "int4:keep_zeros=true",
    "rot5:keep_zeros=true",
    STOCHASTIC,
    "mx4:group_size=6:rounding=ceil:ebits=3:mbits=0",
]
SEED = torch.tensor(0x9_8765_4321)


def like_ref(call, *args, edit=str, **options):
    """`call` is `encode`, `decode` or `recode` below."""
    with executing(edit):
        actual = call(codec, *args, **options)
    expected = call(ref, *args, **options)
    if call is decode:
        assert_same_values(actual, expected)
        return
    (payload, residual, fmt), (expected_payload, expected_residual, _) = actual, expected
    assert_same_bytes(payload, expected_payload, fmt)
    if residual is not None:
        assert_same_values(residual, expected_residual)


def encode(
    kernels,
    format,
    length,
    rows=1,
    dtype=FP32,
    layout="dense",
    offset=0,
    scale=1.0,
    residual=None,
    numbered=False,
):
    fmt = get_format(format)
    x = laid_out(values(dtype, rows * length).view(rows, length), layout)
    (out,) = garbage(1, rows * fmt.nbytes(length), offset)
    carried, carried_scale = _feedback(residual, rows, length)
    seed = _numbers(rows, fmt.groups(length)) if numbered else SEED
    kernels.encode(x, out, fmt, length, scale, carried, carried_scale, seed)
    keeps_signs = dtype in (FP32, BF16) and scale == 1 and residual is None
    return out if keeps_signs else without_signs_of_nan(out, fmt, x), carried, fmt


def decode(kernels, format, length, k, rows=1, dtype=FP32, layout="dense", offset=0, divisor=1.0):
    fmt = get_format(format)
    out = laid_out(_normal(8, rows, length).to(dtype), layout)
    kernels.decode(payloads(fmt, k, length, rows, offset), out, fmt, length, divisor)
    return out


def recode(
    kernels, format, out_format, length, k, offset=0, divisor=1.0, residual=None, numbered=False
):
    fmt, out_fmt = get_format(format), get_format(out_format)
    source, total = payloads(fmt, k, length, 1, offset), torch.empty(length)
    (out,) = garbage(1, out_fmt.nbytes(length), offset)
    carried, carried_scale = _feedback(residual, 1, length)
    seed = _numbers(1, out_fmt.groups(length)) if numbered else SEED
    kernels.recode(source, out, fmt, out_fmt, length, divisor, carried, carried_scale, seed)
    ref.decode(source, total, fmt, length, 1.0)
    return without_signs_of_nan(out, out_fmt, total), carried, out_fmt


def unit(format):
    """A length that fills whole groups in every kernel."""
    size = get_format(format).group_size
    return size if size > 1 else 32


def whole(format, dtype=FP32):
    """The first such length that holds every hard value."""
    return -(-len(_hard_values(dtype)) // unit(format)) * unit(format)


def values(dtype, numel, shift=0):
    """The last so many hard values, rotated, and repeated if need be."""
    hard = _hard_values(dtype).roll(shift)
    return hard.repeat(numel // len(hard) + 1)[-numel:].clone()


def payloads(fmt, k, length, rows=1, offset=0):
    """k payloads of hard values, or with k = 0 one of arbitrary bytes."""
    out = garbage(max(k, 1), rows * fmt.nbytes(length), offset)
    for index in range(k):
        x = values(FP32, rows * length, 32 * index**3) * (-0.75) ** index
        ref.encode(x, out[index], fmt, length, 1.0, None, None, SEED)
    return out


def garbage(k, nbytes, offset=0):
    """k runs of bytes, each `offset` past a multiple of 64, with bytes between that none owns."""
    stride = (offset + nbytes) // 64 * 64 + 128
    return _noise(6, k * stride).view(k, stride)[:, offset : offset + nbytes]


def laid_out(x, layout):
    """A copy of a matrix, with other strides or at another address."""
    rows, length = x.shape
    views = {
        "dense": lambda: x.new_empty(rows, length),
        "offset": lambda: x.new_empty(x.numel() + 1)[1:].view(rows, length),
        "sliced": lambda: x.new_empty(rows, length + 16)[:, :length],
        "transposed": lambda: x.new_empty(length, rows).t(),
    }
    return views[layout]().copy_(x)


@functools.cache
def _hard_values(dtype):
    """Groups of 32: every scale, ties at every precision, `awkward`, and every 16-bit pattern."""
    powers = 2.0 ** torch.arange(-152, 128.0).double()[:, None]
    scaled = (_normal(0, len(powers), 32).double() * powers).float()
    grids = [(_normal(bits, 8, 32) * 2**bits).round() / 2**bits for bits in (1, 2, 3, 5, 8, 11)]
    steps = (_noise(1, 8 * 32).view(8, 32) + 0.5).clamp(max=255)  # between two codes of int8
    steps[:, :2] = torch.tensor([0.0, 255.0])
    ties = torch.cat([*grids, steps])
    near = [torch.nextafter(ties, ties * factor) for factor in (0, 2)]
    extremes = _normal(3, 4, 32).sign() * torch.finfo(dtype).max
    parts = [scaled, ties, *near, ties * 2.0**-130, extremes, extremes * 0, awkward(48)]
    if dtype.itemsize == 2:
        parts.append(torch.arange(2**16).short().view(dtype))
    return torch.cat([part.flatten().to(dtype) for part in (*parts, _normal(5, 1024))])


def _feedback(kind, rows, length):
    """No residual, a "plain" one, or one that is "scaled" and has gaps between its rows."""
    if kind is None:
        return None, None
    residual = _normal(7, rows, length) / 8
    residual.view(-1)[: rows * length // 2] *= 2.0**-135
    if kind == "plain":
        return residual, None
    return laid_out(residual, "sliced"), torch.tensor(3.0)


def _numbers(rows, groups):
    """A seed for each group, in no order, and beyond 32 bits."""
    return torch.randint(2**40, (rows, groups), generator=torch.Generator().manual_seed(9))


def _normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _noise(seed, nbytes):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, (nbytes,), dtype=torch.uint8, generator=generator)
