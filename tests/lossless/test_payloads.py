"""`qcomm.lossless`: every bit comes back, in few bytes, and a wrong input is refused."""

import base64
import json
import pickle
import struct
import warnings
import zlib
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import qcomm
from qcomm.lossless import decode, encode
from tests.lossless.samples import mixed, pairs, random_bits

QUANTIZED = ("qint", "quint")
DTYPES = sorted(
    {
        each
        for each in vars(torch).values()
        if isinstance(each, torch.dtype) and not str(each)[6:].startswith(QUANTIZED)
    },
    key=str,
)
GOLDEN = json.loads((Path(__file__).parent / "golden_1.json").read_text())


def raw(x):
    """The bytes of `x` in the order of its indices, by NumPy."""
    if x.is_complex():
        x = torch.view_as_real(x)
    return x.view(getattr(torch, f"int{8 * x.itemsize}")).cpu().numpy().tobytes()


def assert_same(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert raw(actual) == raw(expected)


def as_payload(data):
    return torch.tensor(list(data), dtype=torch.uint8)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_bits_of_any_dtype_come_back_and_barely_grow(dtype):
    generator = torch.Generator().manual_seed(0)
    x, base = (random_bits(35 * 99, dtype, generator).view(35, 99) for _ in range(2))
    for new, old in [(x, None), (x, base), (x, x), (x.t(), base.t()), (x[1:, 1], None)]:
        payload = encode(new, old)
        assert_same(decode(payload, old), new)
        assert len(payload) <= 1.01 * new.nbytes + 96


@st.composite
def views(draw):
    """A view with any strides and offset, and the same view of an earlier value."""
    dtype = draw(st.sampled_from([torch.bfloat16, torch.float32, torch.float64, torch.int8]))
    kind = draw(st.sampled_from(["unchanged", "step 2e-05", "step 0.005", "unrelated"]))
    shape = draw(st.lists(st.sampled_from([0, 1, 2, 3, 7, 16]), max_size=4))
    strides = [draw(st.integers(0, 40)) for _ in shape]
    offset, both = draw(st.integers(0, 3)), pairs(dtype, 4000, draw(st.integers(0, 9)))[kind]
    return [each.as_strided(shape, strides, offset) for each in both]


@settings(max_examples=60)
@given(views(), st.booleans())
def test_any_shape_and_strides(pair, has_base):
    x, base = pair[0], pair[1] if has_base else None
    before = list(map(raw, pair))
    payload = encode(x, base)
    assert_same(decode(payload, base), x)
    assert torch.equal(payload, encode(x.contiguous(), base))
    assert list(map(raw, pair)) == before


def test_lazy_views_and_parameters():
    z = torch.randn(9, dtype=torch.complex64)
    for x in (z.conj(), z.conj().imag, torch.nn.Parameter(torch.randn(9))):
        assert torch.equal(decode(encode(x)), x)
        assert torch.equal(decode(encode(-x), out=x.detach()), x)
    out = torch.empty_like(z).conj()
    assert torch.equal(decode(encode(z), out=out), z)


def test_out_may_be_the_base_or_strided():
    x, base = (each[:6000].view(60, 100) for each in mixed(torch.bfloat16))
    payload = encode(x, base)
    for out in (base.clone(), base.t().contiguous().t()):
        assert decode(payload, out, out=out) is out
        assert_same(out, x)


def test_autograd_sees_a_write_into_out():
    weight = torch.ones(4, requires_grad=True)
    loss = weight.square().sum()
    decode(encode(torch.zeros(4)), out=weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_payload_at_any_address_or_through_bytes():
    x, base = mixed(torch.float32)
    payload = encode(x, base)
    moved = torch.cat([payload[:1], payload])[1:], payload.repeat_interleave(2)[::2]
    for each in (*moved, pickle.loads(pickle.dumps(payload))):
        assert_same(decode(each, base), x)


def _after_adamw(lr, steps=10):
    weight = torch.nn.Parameter(0.02 * torch.randn(2**18))
    optimizer = torch.optim.AdamW([weight], lr)
    for _ in range(steps):
        before, weight.grad = weight.detach().bfloat16(), torch.randn_like(weight)
        optimizer.step()
    return weight.detach().bfloat16(), before


@pytest.mark.parametrize(("lr", "most"), [(None, 11.6), (3e-4, 3.5), (1e-6, 0.35), (0, 0.05)])
def test_bits_for_a_weight(lr, most):
    x, base = _after_adamw(lr or 0)
    assert 8 * len(encode(x, None if lr is None else base)) / len(x) <= most


def test_a_worked_example(backend):
    """Of 64 ones, the value at 21 rises by two ulps."""
    base = torch.ones(64, dtype=torch.bfloat16, device=backend.device)
    x = base.clone()
    x[21] += 2 * 2**-7
    # The distance is 4, and the mean of it gives the scale 127 + 15 - 7 - 12. The width is 0, so
    # 4 - 1 is all quotient. The bitmap's levels mark parts 0, 1, 1 and 1.
    entry = 123 << 12 | 1 << 10 | 1
    body = 0b1 | 0b0010 << 16 | 0b0010 << 20 | 0b0010 << 24 | 0b0111 << 28
    payload = bytes(encode(x, base).tolist())
    assert payload[64:] == struct.pack("<I", entry) + body.to_bytes(4, "little")
    assert payload[:16] == b"QCLL\1\1\1\x08" + struct.pack("<Q", 2)
    assert payload[16:32] == _checksum(payload[64:]) + _checksum(raw(base))
    assert len(encode(x, x)) == 64
    assert payload[32:60] == struct.pack("<Q", 64) + b"bfloat16".ljust(20, b"\0")
    assert payload[60:64] == struct.pack("<I", zlib.crc32(payload[:60]))


def _checksum(data):
    total = 0
    for index, (word,) in enumerate(struct.iter_unpack("<Q", data + bytes(-len(data) % 8)), 1):
        word = (word + index * 0x9E3779B97F4A7C15) % 2**64
        for _ in range(2):
            word = (word ^ word >> 32) * 0xD6E8FEB86659FD93 % 2**64
        total += word ^ word >> 32
    return struct.pack("<Q", total % 2**64)


@pytest.mark.parametrize("name", GOLDEN)
def test_stored_payloads_keep_their_values_and_bytes(name):
    """Each sample is a payload with no base, and then a change from that tensor."""
    base = None
    for stored in GOLDEN[name]:
        payload = as_payload(base64.b64decode(stored["payload"]))
        x = decode(payload, base)
        assert (str(x.dtype), list(x.shape)) == (f"torch.{name}", stored["shape"])
        assert zlib.crc32(raw(x)) == stored["crc32"]
        assert torch.equal(encode(x, base), payload)
        base = x


def _small():
    x, base = (each[:1100] for each in pairs(torch.bfloat16, 1100)["step 2e-05"])
    return encode(x, base), x, base


def test_every_flipped_bit_and_every_cut_is_refused_before_any_write():
    payload, _, base = _small()
    out = base.clone()
    damaged = [payload[:length] for length in range(len(payload))]
    damaged.append(torch.cat([payload, payload[:4]]))
    for bit in range(8 * len(payload)):
        damaged.append(payload.clone())
        damaged[-1][bit // 8] ^= 1 << bit % 8
    for each in damaged:
        with pytest.raises(ValueError, match=r"^payload .*(cut|damaged|added)"):
            decode(each, out, out=out)
    assert_same(out, base)


def _forged(message, shape, name=b"bfloat16", version=1):
    """A payload with no base whose checksums are right, whatever it holds."""
    header = struct.pack("<4sBBBBQ", b"QCLL", version, 0, len(shape), len(name), len(message) // 4)
    header += _checksum(message) + bytes(8) + struct.pack(f"<{len(shape)}Q", *shape) + name
    header += bytes(-(len(header) + 4) % 16)
    return as_payload(header + struct.pack("<I", zlib.crc32(header)) + message)


@settings(max_examples=150)
@given(
    st.lists(st.integers(0, 2**32 - 1), max_size=8),
    st.integers(0, 1023),
    st.sampled_from(["bfloat16", "float16", "float32", "float64", "int8"]),
    st.sampled_from([0, 0, 0, 1]),
    st.randoms(use_true_random=False, note_method_calls=False),
)
def test_a_forged_payload_gives_an_error_or_a_tensor_of_bounded_size(
    table, short, name, spare, random
):
    generator, dtype = torch.Generator().manual_seed(random.getrandbits(16)), getattr(torch, name)
    body = random_bits(sum(entry & 0x3FF for entry in table) + spare, torch.int32, generator)
    message = struct.pack(f"<{len(table)}I", *table) + raw(body)
    numel = max(len(table) * 2048 // dtype.itemsize - short // 4, 0)
    payload = _forged(message, [numel], name.encode())
    if spare or len(table) % max(dtype.itemsize // 2, 1):
        with pytest.raises(ValueError, match="is damaged"):
            decode(payload) if spare else decode(_forged(message, [2 * numel + 4096]))
    else:
        assert decode(payload).nbytes <= 512 * len(payload)


@pytest.mark.parametrize(
    ("shape", "name", "version", "message"),
    [
        ([2**40], b"bfloat16", 1, "do not match its header"),
        ([2**63, 2**63], b"bfloat16", 1, "no tensor has the shape"),
        ([0, 2**62, 2**62], b"bfloat16", 1, "no tensor has the shape"),
        ([1], b"load", 1, "dtype b'load', which is unknown"),
        ([1], b"qint8", 1, "unknown"),
        ([1], b"bfloat16", 2, "version 2, .* upgrade qcomm"),
    ],
)
def test_a_header_that_claims_too_much(shape, name, version, message):
    with pytest.raises(ValueError, match=message):
        decode(_forged(bytes(4), shape, name, version))


def test_a_wrong_base_is_refused():
    payload, x, base = _small()
    swapped, nudged = base.clone(), base.clone()
    swapped[:4], swapped[4:8] = base[4:8], base[:4]
    nudged.view(torch.int16)[-1] ^= 1
    for wrong in (x, swapped, nudged):
        with pytest.raises(ValueError, match="base has other values"):
            decode(payload, wrong)
    with pytest.raises(ValueError, match="base is None, but payload holds a change"):
        decode(payload)
    with pytest.raises(ValueError, match=r"base is torch.float32 \(1100,\) .* is torch.bfloat16"):
        decode(payload, base.float())
    assert_same(decode(encode(x), base), x)


def test_bad_arguments():
    payload, x, base = _small()
    with warnings.catch_warnings(action="ignore"):
        quantized = torch.quantize_per_tensor(x.float(), 1, 0, torch.qint8)
    both = torch.cat([base, base])
    for error, message, call in [
        (TypeError, "x must be a tensor", lambda: encode([1.0])),
        (TypeError, "to_dense", lambda: encode(x.to_sparse())),
        (TypeError, "int_repr", lambda: encode(quantized)),
        (TypeError, "on meta, whose bits", lambda: encode(x.to("meta"))),
        (ValueError, r"base is .* \(5,\)", lambda: encode(x, base[:5])),
        (ValueError, "256 dimensions", lambda: encode(torch.empty([1] * 256))),
        (TypeError, "uint8", lambda: decode(payload.char())),
        (ValueError, "payload has shape", lambda: decode(payload[None])),
        (ValueError, "not lossless", lambda: decode(qcomm.encode(x, "int8"))),
        (ValueError, "out is torch.float32", lambda: decode(payload, base, out=x.float())),
        (ValueError, "share memory", lambda: decode(payload, base, out=x[:1].expand(1100))),
        (ValueError, "out overlaps base", lambda: decode(payload, both[:1100], out=both[1:1101])),
    ]:
        with pytest.raises(error, match=message):
            call()
