"""The compiled recode kernel gives `ref`'s bytes. Each test compiles about one kernel."""

import pytest

from tests.codecs.samples import EVERY_NAME, NAMES
from tests.ptx.codec_calls import STOCHASTIC, VARIANTS, like_ref, recode, unit, whole

PAIRS = list(zip(NAMES, NAMES[4:] + NAMES[:4], strict=True))  # each is a source and a target once


@pytest.mark.parametrize("format", EVERY_NAME)
def test_arbitrary_bytes_and_means_of_payloads(compiling, format):
    for length, k in ((whole(format), 0), (whole(format), 2), (19 * unit(format), 4)):
        compiling(like_ref, recode, format, format, length, k, divisor=4.0)


@pytest.mark.parametrize("format", NAMES + VARIANTS)
def test_a_short_last_group_with_a_divisor_and_a_scaled_residual(compiling, format):
    for length in (whole(format) - 3, 4096 + 7, 1):
        compiling(like_ref, recode, format, format, length, 3, divisor=3.0, residual="scaled")


@pytest.mark.parametrize(("format", "out_format"), PAIRS)
def test_into_another_format_at_odd_addresses(compiling, format, out_format):
    compiling(like_ref, recode, format, out_format, whole(format) - 3, 2, offset=1)


@pytest.mark.parametrize(
    ("format", "out_format"),
    [
        ("int4", "int8:group_size=20"),
        ("int4", "int8:group_size=128"),
        ("int8:group_size=128", "mx4"),
        ("mx4", "mxfp8"),
        ("rot3", "rot8"),
        ("rot6", "int8"),
    ],
)
def test_between_groups_of_other_sizes(compiling, format, out_format):
    compiling(like_ref, recode, format, out_format, 4096 + 7, 2)


def test_a_seed_for_each_group(compiling):
    compiling(like_ref, recode, STOCHASTIC, STOCHASTIC, 131 * 32, 2, divisor=2.0, numbered=True)
