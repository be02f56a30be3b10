"""The lossless kernels against ref: on a GPU if there is one, and else in Triton's interpreter."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from qcomm.formats.lossless import GROUP, SIZE, Words, words_of
from qcomm.ref import lossless as ref
from qcomm.triton import INTERPRETED, lossless
from qcomm.triton.lossless import launch
from tests.lossless.samples import DTYPES
from tests.norm.truth import name
from tests.triton_backend import lossless_checks as checks
from tests.triton_backend.test_loops import unbacked

pytestmark = pytest.mark.on_device

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def round_trip(x, base, words, offset=0, in_place=False):
    checks.encodes_like_ref(x, base, words, DEVICE, offset)
    checks.decodes(x[None], None if base is None else base[None], words, DEVICE, offset, in_place)


@pytest.mark.parametrize("dtype", DTYPES, ids=name)
def test_every_kind_of_group(dtype):
    round_trip(*checks.sample(dtype), offset=dtype.itemsize // 4)


def test_no_base():
    round_trip(*checks.sample(torch.float16, has_base=False))


def test_whole_and_aligned_groups_of_four_words_a_value():
    x, base, words = checks.sample(torch.float64)
    round_trip(x[-4 * 333 - 8 * GROUP : -4 * 333], base[-4 * 333 - 8 * GROUP : -4 * 333], words)


@settings(max_examples=2)
@given(st.sampled_from(DTYPES), st.integers(0, 2**32), st.integers(1, 4 * GROUP))
def test_changes_of_any_size_and_density(dtype, seed, tail):
    """Each run of words has its own range of exponents, size of change and share of changes."""
    generator, shape = torch.Generator().manual_seed(seed), (12, 4 * GROUP)

    def below_a_power_of_two():
        bits = torch.randint(17, (shape[0], 1), generator=generator)
        return torch.randint(-(2**15), 2**15, shape, generator=generator) >> bits

    base = below_a_power_of_two() + below_a_power_of_two()[:, :1]
    share = torch.rand(shape[0], 1, generator=generator) ** 2 * 1.5
    x = base + below_a_power_of_two() * (torch.rand(shape, generator=generator) < share)
    x, base = (each.short().view(-1)[: tail - shape[1] - 1] for each in (x, base))
    round_trip(x, base, words_of(dtype), offset=seed % 8, in_place=seed % 2 == 1)


def test_groups_on_each_side_of_every_threshold():
    """A group has so many changed words, and so many of those change their sign."""
    counts = [(204, 0), (205, 0), (800, 100), (800, 101), (960, 960), (961, 961)]
    base = (torch.rand(len(counts), GROUP) + 1).bfloat16().view(torch.int16)
    x = base.clone()
    for row, (changed, far) in zip(x, counts, strict=True):
        row[:changed] += 1
        row[:far] ^= -(2**15)
    round_trip(x.view(-1), base.view(-1), words_of(torch.bfloat16))


def test_a_body_as_long_as_the_words_is_raw():
    """Each group has 16 more large changes than the last, which lengthen it by about one int32."""
    x = torch.where(torch.arange(GROUP) < 16 * torch.arange(29, 35)[:, None], 0x4001, 1).short()
    x, words = x.view(-1), words_of(torch.int16)
    assert (checks.ref_message(x, None, words)[0] & SIZE).tolist() == [509, 510, 511, 512, 512, 512]
    checks.encodes_like_ref(x, None, words, DEVICE)


def test_one_word():
    round_trip(torch.tensor([-1]).short(), torch.tensor([0]).short(), words_of(torch.bfloat16))


def test_hundreds_of_rows_in_place_and_in_several_launches(monkeypatch):
    monkeypatch.setattr(launch, "MAX_PROGRAMS", 1 if INTERPRETED else 100)
    monkeypatch.setattr(launch, "_INTERPRETED_GROUPS", 128)
    x, base, words = checks.sample_rows(torch.bfloat16, 16 * 37)
    checks.decodes(x.view(-1, 37), base.view(-1, 37), words, DEVICE, in_place=True)


def test_decode_stays_inside_its_tensors():
    checks.decode_stays_inside(torch.float32, DEVICE)


def test_write_stays_inside_the_body():
    checks.write_stays_inside(torch.float32, DEVICE)


@pytest.mark.parametrize("shape", [(1, 1), (1, 6), (30, 1027), (9, 2**16 + 3)])
def test_checksums(shape):
    checks.sums_like_ref(shape, DEVICE)


@pytest.mark.skipif(not INTERPRETED, reason="the tensors would fill a GPU")
def test_offsets_past_32_bits(monkeypatch):
    """Only the last program runs. The groups before it count as raw."""
    x, base, words = checks.sample(torch.bfloat16)
    skipped, run = 2**22, launch.launch
    monkeypatch.setattr(launch, "MAX_PROGRAMS", 1)
    monkeypatch.setattr(launch, "launch", lambda *a, **k: a[3] == skipped and run(*a, **k))
    table, body = checks.ref_message(x, base, words)
    new, old = (unbacked(skipped * GROUP + len(x), torch.int16) for _ in range(2))
    new[-len(x) :], old[-len(x) :] = x, base
    message = unbacked(skipped * (1 + GROUP // 2) + len(table) + len(body), torch.int32)
    our_table, our_body = message.tensor_split([skipped + len(table)])
    our_table.fill_(GROUP // 2)

    lossless.measure(new, old, our_table, words)
    lossless.write(new, old, our_table, our_body, words)
    lossless.decode(message[None], old[None], old[None], words)
    assert torch.equal(our_table[skipped:], table)
    assert torch.equal(our_body[-len(body) :], body)
    assert torch.equal(old[-len(x) :], x)


@pytest.mark.skipif(not INTERPRETED, reason="the tensors would fill a GPU")
def test_rows_that_are_over_32_bits_apart():
    x = checks.noise(3, 50, dtype=torch.int16)
    rows = unbacked(2**32 + 50, torch.int16).as_strided((3, 50), (2**31, 1))
    messages = unbacked(2**32 + 26, torch.int32).as_strided((3, 26), (2**31, 1))
    messages[:, 0], messages[:, 1:] = 25, x.view(torch.int32)  # one raw group in each
    lossless.decode(messages, rows, rows, Words(1, 7))
    assert torch.equal(rows, x)
    assert torch.equal(lossless.checksum(rows), ref.checksum(x))
