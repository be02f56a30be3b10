"""A format is its records, and no two formats that differ can share a compiled kernel."""

import dataclasses

import pytest
import torch

import qcomm
from qcomm.formats import elements
from tests.codecs.samples import EVERY_NAME, VARIANTS


@pytest.mark.parametrize(
    ("format", "top"),
    [
        ("fp16", 65504),
        ("int8", 255),
        ("fp8", 0.9375),
        ("fp8_bwd", 0.875),
        ("hfp8:ebits=3:mbits=2:bias=0", 2**6 * 1.75),
        ("mxfp8", torch.finfo(torch.float8_e4m3fn).max),
        ("mx4", 6),
        ("mx4:ebits=3:mbits=0", 16),
        ("int4", 126),
        ("rot4", 8.75),
    ],
)
def test_top_is_the_largest_element(format, top):
    assert qcomm.get_format(format).top == top


def test_an_option_that_the_format_lacks_cannot_be_slipped_in():
    with pytest.raises(ValueError, match="int8 has no option clamp"):
        dataclasses.replace(qcomm.get_format("int8"), clamp=True)


def test_a_width_that_nothing_packs_is_refused():
    with pytest.raises(NotImplementedError, match="6-bit codes"):
        dataclasses.replace(qcomm.get_format("int8"), element=elements.Unsigned(bits=6))


def test_a_field_added_to_any_record_changes_the_cpu_kernels_key():
    from qcomm.cpu.codec.wire import describe

    fmt = qcomm.get_format("int4")
    for part in ("element", "scale", "rotation"):
        record = getattr(fmt, part)
        grown = dataclasses.make_dataclass(
            "Grown", [("new", int)], bases=(type(record),), frozen=True, kw_only=True
        )
        a, b = (
            describe(dataclasses.replace(fmt, **{part: grown(**vars(record), new=new)}))
            for new in (0, 1)
        )
        assert a != b  # in memory
        assert repr(a) != repr(b)  # on disk


@pytest.mark.parametrize("backend_name", ["cpu", "triton"])
def test_every_variant_has_a_key_of_its_own(backend_name):
    describe = pytest.importorskip(f"qcomm.{backend_name}.codec.wire").describe
    formats = list(map(qcomm.get_format, EVERY_NAME + VARIANTS))
    arguments = () if backend_name == "cpu" else (32, 0)
    assert len({repr(describe(fmt, *arguments)) for fmt in formats}) == len(formats)
