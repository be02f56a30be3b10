"""Payloads pinned byte for byte: worked examples, stored samples, and other implementations."""

import json
import struct
from fractions import Fraction
from pathlib import Path

import pytest
import torch

import qcomm
from qcomm.codec import ops
from tests.codecs.samples import (
    EVERY_NAME,
    FLT_MAX,
    INF,
    KEEPING_ZEROS,
    NAN,
    assert_same_values,
    awkward,
)

MX4 = "mx4:group_size=4"
ZEROS = "00 " * 28

EXAMPLES = [
    ("fp32", [1, -0.0], "00 00 80 3F 00 00 00 80", [1, -0.0]),
    ("fp16", [1, -1e5, INF, 2049], "00 3C 00 FC 00 7C 00 68", [1, -INF, INF, 2048]),
    ("fp16:clamp=true", [1, -1e5, INF, 2049], "00 3C FF FB FF 7B 00 68", [1, -65504, 65504, 2048]),
    ("bf16", [FLT_MAX, -INF], "80 7F 80 FF", [INF, -INF]),
    ("bf16:clamp=true", [1, 1.00390625, 1.01171875, -INF], "80 3F 80 3F 82 3F 7F FF", [1, 1]),
    (
        "hfp8",
        [0.5, -0.3, 5, 2**-17, 2**-18, -0.0],
        "70 EA 77 01 00 80",
        [0.5, -0.3125, 0.9375, 2**-17, 0, -0.0],
    ),
    ("hfp8", [0.53125, 0.59375, NAN], "70 72 77", [0.5, 0.625, 0.9375]),
    ("fp8:group_size=4", [1, -2, 0.3, 0], "6F F7 61 00 00 00 F0 3E 00 00 00 00", [1, -2, 0.3, 0]),
    ("fp8:group_size=3", [0, 0, 0], "00 00 00 00 5D A1 22 60 00 00 00 00", [0, 0, 0]),
    (
        "fp8_bwd:group_size=4",
        [1, -2, 0.3, 0],
        "77 FB 70 00 00 00 E0 3E 00 00 00 00",
        [1, -2, 0.2857143, 0],
    ),
    (
        "int8:group_size=4",
        [-1, 0, 0.5, 2],
        "00 55 80 FF C1 C0 40 3C 00 00 80 BF",
        [-1, 1.9557774e-8, 0.5058824, 2],
    ),
    (
        "int8:group_size=5",
        [0, 0.5, 1.5, 255, 2.5],
        "00 00 02 FF 02 00 00 00 00 00 80 3F 00 00 00 00",
        [0, 0, 2, 255, 2],
    ),
    ("int8:group_size=4", [2e38, -2e38, 0, 1e38], "FF 00 80 BF A7 0D 97 7B 99 76 16 FF", []),
    ("int8:group_size=4", [1, 256], "00 FF FF FF 00 00 80 3F 00 00 80 3F", [1, 256]),
    ("int8:group_size=2", [-0.0, 255], "00 FF 00 00 00 00 80 3F 00 00 00 00", [0, 255]),
    ("int8:group_size=2", [1, -INF], "00 00 00 00 00 00 C0 7F 00 00 00 00", [NAN, NAN]),
    ("fp8:group_size=2", [1, INF], "00 00 00 00 00 00 C0 7F 00 00 00 00", [NAN, NAN]),
    (MX4, [7, -2.5, 0.25, -0.1], "D7 81 7F", [6, -3, 0.5, 0]),
    (MX4 + ":rounding=floor", [7, -2.5, 0.25, -0.1], "D7 81 7F", [6, -3, 0.5, 0]),
    (MX4 + ":rounding=nearest", [7, -2.5, 0.25, -0.1], "B6 80 80", [8, -3, 0, 0]),
    (MX4 + ":rounding=ceil", [7, -2.5, 0.25, -0.1], "B6 80 80", [8, -3, 0, 0]),
    (MX4 + ":rounding=nearest", [5, -2.5, 0.25, -0.1], "D7 81 7F", [6, -3, 0.5, 0]),
    (MX4 + ":rounding=ceil", [5, -2.5, 0.25, -0.1], "B5 80 80", [6, -3, 0, 0]),
    (MX4, [0, 0, 0, 0], "00 00 00", [0, 0, 0, 0]),
    (MX4, [1, NAN, 1, 1], "00 00 FF", [NAN] * 4),
    (MX4 + ":ebits=3:mbits=0", [12, -3, 0.2, 0.25], "D7 10 7F", [16, -4, 0, 0.25]),
    ("mxfp8", [448, -17, 2**-9, 0.3], f"7E D8 01 2A {ZEROS} 7F", [448, -16, 2**-9, 0.3125]),
    ("mxfp8", [449, -1, 19], f"76 B0 52 00 {ZEROS} 80", [448, -1, 20]),
    ("mxfp8", [1, -0.3], f"78 EA 00 00 {ZEROS} 77", [1, -0.3125]),
    ("mxfp8", [1, INF], f"00 00 00 00 {ZEROS} FF", [NAN, NAN]),
    ("int4", [1, 0], "88 " * 16 + "80 39", [0.984375, 0]),
    (
        "int4",
        list(range(32)),
        "A5 EA 84 4B 56 E2 AF 08 8A 17 A1 10 EC 3D 1D CC 3C 3D",
        [1.5605469, 1.3769531, 2.1113281],
    ),
    ("int4", [2**-106], "00 " * 18, [0]),
    ("int4", [1, NAN], "00 " * 16 + "C0 7F", [NAN, NAN]),
]


def from_hex(text, device="cpu"):
    return torch.tensor(list(bytes.fromhex(text)), dtype=torch.uint8, device=device)


@pytest.mark.parametrize(("format", "values", "payload", "decoded"), EXAMPLES)
def test_worked_examples(backend, format, values, payload, decoded):
    x = torch.tensor(values, dtype=torch.float32, device=backend.device)
    assert qcomm.encode(x, format).tolist() == from_hex(payload).tolist()
    actual = qcomm.decode(from_hex(payload, backend.device), format)
    assert_same_values(actual[: len(decoded)], torch.tensor(decoded, dtype=torch.float32))


FILES = [json.loads(path.read_text()) for path in sorted(Path(__file__).parent.glob("golden_*"))]
GOLDEN = {name: (file["input"], each) for file in FILES for name, each in file["formats"].items()}


def test_every_format_has_a_stored_sample():
    assert {*EVERY_NAME, *KEEPING_ZEROS} <= set(GOLDEN)


@pytest.mark.parametrize("format", GOLDEN)
def test_stored_payloads_keep_their_meaning(backend, format):
    values, sample = GOLDEN[format]
    x = from_hex(values).view(torch.float32)
    payload = from_hex(sample["payload"], backend.device)
    assert torch.equal(qcomm.encode(x.to(backend.device), format), payload)
    decoded = from_hex(sample["decoded"]).view(torch.float32)
    assert_same_values(qcomm.decode(payload, format, len(x)), decoded)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_formats_are_torchs_casts(backend, dtype):
    format = {torch.float16: "fp16", torch.bfloat16: "bf16"}[dtype]
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    assert_same_values(
        qcomm.decode(every.view(torch.uint8).to(backend.device), format), every.float()
    )
    ties = ((every[:-1].double() + every[1:].double()) / 2).float()
    x = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), awkward(32)])
    assert_same_values(qcomm.encode(x.to(backend.device), format).view(dtype), x.to(dtype))


def test_mxfp8_codes_are_torchs_e4m3(backend):
    codes = torch.arange(256, dtype=torch.uint8)
    values = codes.view(torch.float8_e4m3fn).float()
    payload = torch.cat([codes.view(8, 32), torch.full((8, 1), 127, dtype=torch.uint8)], dim=1)
    assert_same_values(qcomm.decode(payload.to(backend.device), "mxfp8"), values)

    points = torch.cat([values[:127], (values[:126] + values[1:127]) / 2])
    points = torch.cat([points, points.nextafter(points * 0), -points])
    groups = torch.zeros(len(points), 32)
    groups[:, 0], groups[:, 1] = points, 448  # pins the scale at 1
    encoded = qcomm.encode(groups.to(backend.device), "mxfp8").view(-1, 33).cpu()
    assert torch.equal(encoded[:, 0], points.to(torch.float8_e4m3fn).view(torch.uint8))


def test_mxfp8_matches_torchao(backend):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    x = torch.randn(512, 32) * 2.0 ** torch.randint(-100, 100, (512, 1))
    scales, codes = mx.to_mx(x, torch.float8_e4m3fn, 32, mx.ScaleCalculationMode.RCEIL)
    theirs = torch.cat([codes.view(torch.uint8), scales.view(torch.uint8).view(-1, 1)], dim=1)
    assert torch.equal(qcomm.encode(x.to(backend.device), "mxfp8").cpu(), theirs.flatten())


def _nearest_float32(exact):
    if not exact:
        return 0.0
    (guess,) = struct.unpack("I", struct.pack("f", exact))
    near = {
        bits: struct.unpack("f", struct.pack("I", bits))[0] for bits in range(guess - 1, guess + 2)
    }
    return near[min(near, key=lambda bits: (abs(Fraction(near[bits]) - exact), bits & 1))]


def test_int8_decodes_with_one_rounding(backend):
    # 3 * (1 + 2**-23) is a tie, which a tiny `lo` must break even where float64 would lose it.
    pairs = [(1 + 2**-23, lo) for lo in (2**-80, -(2**-80), 0)] + torch.randn(5, 2).tolist()
    scales = torch.tensor(pairs)
    codes = torch.arange(256, dtype=torch.uint8).expand(len(pairs), -1)
    payload = torch.cat([codes, scales.view(torch.uint8)], dim=1).to(backend.device)
    expected = [
        _nearest_float32(code * Fraction(scale) + Fraction(lo))
        for scale, lo in scales.tolist()
        for code in range(256)
    ]
    assert qcomm.decode(payload, "int8:group_size=256").tolist() == expected


def test_a_loss_scale_is_undone_in_fp32(backend):
    x, out = torch.tensor([1e-8], device=backend.device), torch.empty(1, device=backend.device)
    payload = torch.empty(2, dtype=torch.uint8, device=backend.device)
    ops.encode(x, payload, "fp16", 1, 1024.0)
    ops.decode(payload, out, "fp16", 1, 1024.0)
    assert (payload.tolist(), out.item()) == ([0xAC, 0], 172 * 2**-24 / 1024)
