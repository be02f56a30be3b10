"""The compiled backends give ref's bytes and ref's values."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import qcomm
from qcomm.codec import ops
from tests.codecs.samples import (
    EVERY_NAME,
    FLT_MAX,
    INF,
    KEEPING_ZEROS,
    NAMES,
    NAN,
    SCALED,
    VARIANTS,
    assert_same_bytes,
    assert_same_values,
    awkward,
    on_ref,
    without_signs_of_nan,
)

GUARD = 0xA5
SEED = 0xFEDCBA98


def fenced(count, dtype, device):
    """A buffer at an odd place, and a check that the memory around it was left alone."""
    whole = torch.full((count + 134,), GUARD, dtype=dtype, device=device)

    def untouched():
        return bool((whole[:67] == GUARD).all() and (whole[67 + count :] == GUARD).all())

    return whole[67 : 67 + count], untouched


def encode(x, format, device, row_length=None, scale=1.0, residual=None, residual_scale=None):
    fmt, row_length = qcomm.get_format(format), row_length or x.numel()
    out, untouched = fenced(x.numel() // row_length * fmt.nbytes(row_length), torch.uint8, device)
    seed = torch.tensor(SEED, device=device)
    ops.encode(x.to(device), out, fmt.spec, row_length, scale, residual, residual_scale, seed)
    assert untouched()
    return out


def decode(payload, format, numel, device, dtype=torch.float32, row_length=None, divisor=1.0):
    out, untouched = fenced(numel, dtype, device)
    ops.decode(payload.to(device), out, format, row_length or numel, divisor)
    assert untouched()
    return out


def check_round_trip(x, format, device, row_length=None, dtype=torch.float32):
    payload = encode(x, format, device, row_length)
    assert_same_bytes(payload, on_ref(encode, x, format, "cpu", row_length), format)
    assert_same_values(
        decode(payload, format, x.numel(), device, dtype, row_length),
        on_ref(decode, payload, format, x.numel(), "cpu", dtype, row_length),
    )


@pytest.mark.parametrize("format", EVERY_NAME + VARIANTS)
def test_awkward_values(compiled_backend, format):
    check_round_trip(awkward()[:-3], format, compiled_backend.device)


@pytest.mark.parametrize("format", [*KEEPING_ZEROS, "int8:group_size=100:keep_zeros=true"])
def test_awkward_values_among_zeros(compiled_backend, format):
    x = awkward(64)
    holed = x.where(torch.rand(len(x)) > 0.02, 0)
    check_round_trip(torch.cat([x, holed])[:-3], format, compiled_backend.device)


@pytest.mark.parametrize("format", ["rot7", "rot5:keep_zeros=true"])
def test_a_rot_group_is_unaffected_by_its_neighbour(compiled_backend, format):
    """With AVX-512 two groups share each vector, and an odd one at the end has it to itself."""
    kinds = torch.randn(7, 256)
    kinds[0] = 0
    kinds[1] = kinds[1].sign() * FLT_MAX  # overflows when decoded
    kinds[2:6, 77] = torch.tensor([0, INF, NAN, -NAN])
    pairs = torch.cartesian_prod(torch.arange(7), torch.arange(7)).flatten()
    check_round_trip(kinds[pairs[:-1]].flatten(), format, compiled_backend.device)


@pytest.mark.parametrize(
    "format", EVERY_NAME + VARIANTS[2:4] + ["mx4:ebits=3:mbits=0"] + KEEPING_ZEROS[1:3]
)
def test_any_bytes_decode_alike(compiled_backend, format):
    fmt = qcomm.get_format(format)
    numel = 2048 * 32
    payload = torch.randint(256, (fmt.nbytes(numel),), dtype=torch.uint8)
    if fmt.poison:  # the scales that random bytes would rarely hit: zero, Inf and NaN
        width = len(fmt.poison)
        scales = payload.view(-1, fmt.group_bytes)[:, -width:]
        for row, pattern in enumerate([[0, 0, 0, 0], [0, 0, 0x80, 0x7F], [0, 0, 0xC0, 0xFF]]):
            scales[row, : min(width, 4)] = torch.tensor(pattern[-width:])
        scales[3, -2:] = torch.tensor([0x80, 0xFF][-width:])
    assert_same_values(
        decode(payload, format, numel, compiled_backend.device),
        on_ref(decode, payload, format, numel, "cpu"),
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("format", ["fp32", "fp16", "bf16", "int8", "mx4"])
def test_other_dtypes(compiled_backend, format, dtype):
    check_round_trip(awkward(32)[:-3].to(dtype), format, compiled_backend.device, dtype=dtype)


@pytest.mark.parametrize(
    "format",
    [f"int8:group_size={size}" for size in (1, 2, 3, 5, 16, 30, 33, 128, 1001, 5000)]
    + [f"mx4:group_size={size}" for size in (2, 4, 6, 16, 20, 34, 256, 1002, 5000)]
    + [f"fp8:group_size={size}" for size in (1, 7, 64, 5001)]
    + ["mx4:group_size=42:rounding=stochastic:stochastic_casting=true"],
)
def test_any_group_size(compiled_backend, format):
    x = torch.cat([torch.randn(10_000), awkward(32)[:-1]])
    check_round_trip(x, format, compiled_backend.device)


@pytest.mark.parametrize("format", [*NAMES, "mx4:rounding=stochastic:stochastic_casting=true"])
@pytest.mark.parametrize(("rows", "length"), [(5, 1), (3, 40), (4, 64), (2, 2500)])
def test_each_row_is_padded(compiled_backend, format, rows, length):
    x = torch.randn(rows, length) + 3
    check_round_trip(x, format, compiled_backend.device, row_length=length)


VIEWS = {
    "transposed": lambda x: x.view(64, 90).t(),
    "every-second-column": lambda x: x.view(64, 90)[:, ::2],
    "columns": lambda x: x.view(4, 1440)[:, 7:1300],
    "channels-last": lambda x: x.view(4, 6, 10, 24).permute(0, 3, 1, 2),
    "five-dimensions": lambda x: x.view(4, 6, 5, 4, 12).permute(4, 2, 0, 3, 1)[1:, :, ::2, :1],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("by_rows", [False, True])
def test_strided_tensors_are_read_and_written_in_place(backend, view, dtype, by_rows):
    memory = torch.randn(5760, dtype=dtype, device=backend.device)
    x = view(memory)
    length = x.numel() // len(x) if by_rows else x.numel()
    payload = encode(x, "int8", backend.device, length)
    assert torch.equal(payload.cpu(), on_ref(encode, x.contiguous(), "int8", "cpu", length))

    expected = memory.cpu().clone()
    values = on_ref(decode, payload, "int8", x.numel(), "cpu", dtype, length)
    view(expected).copy_(values.view(x.shape))
    ops.decode(payload, x, "int8", length)
    assert_same_values(memory, expected)


def stacked(format, count, numel, device):
    """`count` payloads at odd addresses, and their values."""
    rows = [on_ref(encode, torch.randn(numel) * 10**k, format, "cpu") for k in range(count)]
    memory = torch.zeros(count, len(rows[0]) + 3, dtype=torch.uint8, device=device)
    memory[:, 1:-2] = torch.stack(rows)
    return memory[:, 1:-2], [on_ref(decode, row, format, numel, "cpu") for row in rows]


@pytest.mark.parametrize("format", NAMES)
def test_decode_sums_in_order_then_divides_then_narrows(backend, format):
    payloads, (a, b, c) = stacked(format, 3, 2100, backend.device)
    actual = decode(payloads, format, 2100, backend.device, torch.bfloat16, divisor=3.0)
    assert_same_values(actual, ((a + b + c) / torch.tensor(3.0)).bfloat16())


PAIRS = [(name, name) for name in NAMES] + [
    ("mx4", "int8"),
    ("int4", "mxfp8"),
    ("int8", "int4"),
    ("rot3", "rot8"),
    ("rot6", "bf16"),
    ("fp32", "rot6"),
    ("rot6", "mxfp8"),
    ("int4", "rot6"),
    ("int8:group_size=20", "rot6"),
    ("rot6", "int8:group_size=20"),
    ("rot6", "int8:group_size=256"),
    ("rot6", "int8:group_size=2560"),
    ("int4", "bf16"),
    ("fp16", "mx4:rounding=stochastic:stochastic_casting=true"),
    ("int4", "int8:group_size=20"),
    ("int4", "int8:group_size=96"),
    ("mx4:group_size=6", "int8:group_size=35"),
    ("int8:group_size=128", "mx4:group_size=16"),
    ("int8:group_size=3000", "fp8:group_size=2999"),
]


@pytest.mark.parametrize(("format", "out_format"), PAIRS)
@pytest.mark.parametrize("feedback", [False, True])
def test_recode_is_decode_then_encode(backend, format, out_format, feedback):
    numel, device = 3107, backend.device
    payloads, (a, b) = stacked(format, 2, numel, device)
    mean = (a + b) / 2
    expected_residual = torch.randn(numel) if feedback else None
    residual = expected_residual.to(device, copy=True) if feedback else None
    factor = torch.tensor(3.0)
    expected = on_ref(encode, mean, out_format, "cpu", None, 1.0, expected_residual, factor)

    out, untouched = fenced(len(expected), torch.uint8, device)
    seed = torch.tensor(SEED, device=device)
    ops.recode(payloads, out, format, out_format, numel, 2.0, residual, factor.to(device), seed)
    assert untouched()
    assert_same_bytes(out, expected, out_format)
    if feedback:
        assert_same_values(residual, expected_residual)


@pytest.mark.parametrize("format", [*NAMES, "int8:group_size=5000"])
@pytest.mark.parametrize("loss_scale", [None, 384.0])
def test_residual_is_what_was_not_sent(backend, format, loss_scale):
    device = backend.device
    x = awkward(32)[: 3 * 2500].view(3, 2500)
    before = torch.randn(3, 2600)
    sent = x * torch.tensor(0.3) + before[:, 50:2550] * (loss_scale or 1)
    expected = on_ref(encode, sent, format, "cpu", 2500)
    received = on_ref(decode, expected, format, x.numel(), "cpu", row_length=2500).view(3, 2500)
    after = before.clone()
    after[:, 50:2550] = ((sent - received) / torch.tensor(loss_scale or 1)).nan_to_num(0, 0, 0)

    memory = before.to(device)
    factor = loss_scale and torch.tensor(loss_scale, device=device)
    payload = encode(x, format, device, 2500, 0.3, memory[:, 50:2550], factor)
    payload, expected = (without_signs_of_nan(each, format, sent) for each in (payload, expected))
    assert_same_bytes(payload, expected, format)
    assert_same_values(memory, after)


@given(
    format=st.sampled_from([*SCALED, "fp16", "bf16", "hfp8", "int8:group_size=5"]),
    values=st.lists(st.floats(width=32), min_size=1, max_size=100),
)
def test_any_values(compiled_backend, format, values):
    check_round_trip(torch.tensor(values), format, compiled_backend.device)
