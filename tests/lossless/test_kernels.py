"""The CPU backend's lossless kernels give ref's bytes, and stay inside their tensors."""

import ctypes
import mmap

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import qcomm
from qcomm.codec import lossless
from qcomm.cpu import threads
from qcomm.formats.lossless import FRESH, GROUP, SIZE, SPARSE, words_of
from tests.codecs.samples import on_ref
from tests.lossless import samples
from tests.lossless.samples import DTYPES
from tests.programs import python

GUARD = 0x5A5A
FLOATS = [dtype for dtype in DTYPES if dtype.is_floating_point]


@pytest.fixture(autouse=True)
def _on_the_cpu_backend():
    with qcomm.use_backend("cpu"):
        yield


def fenced(rows, length, dtype):
    """Return rows at odd places, and a check that the memory around each was left alone."""
    whole = torch.full((rows, length + 201), GUARD, dtype=dtype)

    def untouched():
        return bool((whole[:, :67] == GUARD).all() and (whole[:, 67 + length :] == GUARD).all())

    return whole[:, 67 : 67 + length], untouched


def moved(rows):
    return fenced(*rows.shape, rows.dtype)[0].copy_(rows)


def check(x, base):
    """Compare every kernel with ref, at odd addresses and between guards. Return the table."""
    expected, words = on_ref(samples.message, x, base), words_of(x.dtype)
    new = moved(lossless.as_words(x)[None])
    old = None if base is None else moved(lossless.as_words(base)[None])
    flat = new[0], None if old is None else old[0]

    (table,), table_untouched = fenced(1, words.groups(new.numel()), torch.int32)
    lossless.measure(*flat, words, table)
    assert table.tolist() == expected[: len(table)].tolist()
    messages, message_untouched = fenced(1, len(expected), torch.int32)
    lossless.write(*flat, table, messages[0], words)
    assert torch.equal(messages[0], expected)

    out, out_untouched = fenced(*new.shape, torch.int16)
    lossless.decode(messages, old, out, words)
    assert torch.equal(out, new)
    if old is not None:
        lossless.decode(messages, out.copy_(old), out, words)
        assert torch.equal(out, new)
    assert (table_untouched(), message_untouched(), out_untouched()) == (True, True, True)
    return table


def kinds(table):
    def kind(entry):
        flags = [name for name, flag in (("fresh", FRESH), ("sparse", SPARSE)) if entry & flag]
        return {0: "unchanged", GROUP // 2: "raw"}.get(entry & SIZE, " ".join(flags) or "dense")

    return set(map(kind, table.tolist()))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_kind_of_group(dtype):
    x, base = samples.mixed(dtype)
    fresh = {"fresh", "fresh sparse"} if dtype.is_floating_point else set()
    assert kinds(check(x, base)) == {"unchanged", "raw", "dense", "sparse"} | fresh
    check(x, None)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int64], ids=str)
@pytest.mark.parametrize("numel", [1, 2, 63, 65, 513, GROUP - 1])
def test_every_kind_of_short_group(dtype, numel):
    pairs = samples.pairs(dtype, numel)
    for x, base in pairs.values():
        check(x, base)
    for name in ("unrelated", "half zeros", "to zeros"):
        check(pairs[name][0], None)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int16], ids=str)
@pytest.mark.parametrize("change", ["step 0.005", "unrelated"])
def test_every_number_of_changed_words(dtype, change):
    """A sparse group's planes cover only its changed words, which may end anywhere in a mask."""
    counts = torch.tensor([*range(1, 70), *range(70, GROUP + 1, 9)])[:, None]
    x, base = samples.pairs(dtype, len(counts) * GROUP)[change]
    is_changed = torch.rand(len(counts), GROUP).argsort(1) < counts
    check(torch.where(is_changed.flatten(), x, base), base)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int16], ids=str)
@pytest.mark.parametrize("share", [1, 0.1])
def test_every_width_of_remainder(dtype, share):
    """Each group's words move by twice as much as the last one's."""
    _, base = samples.pairs(dtype, 16 * GROUP)["unchanged"]
    words = lossless.as_words(base).view(16, -1)
    steps = (torch.rand(words.shape) - 0.5) * 2.0 ** torch.arange(1, 17)[:, None]
    steps *= torch.rand(words.shape) < share
    check((words + steps.round().short()).flatten().view(dtype), base)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int16], ids=str)
def test_every_pattern(dtype):
    """Sorted patterns put the largest exponents together, where the kernels' sums are largest."""
    patterns = torch.arange(2**16).short()[:, None].repeat(1, dtype.itemsize // 2)
    x, mantissa = patterns.flatten().view(dtype), min(words_of(dtype).mantissa_bits, 13)
    check(x, None)
    for base in (patterns - 1, patterns + (3 << mantissa - 1), patterns[torch.randperm(2**16)]):
        check(x, base.flatten().view(dtype))


@given(
    dtype=st.sampled_from(DTYPES),
    numel=st.integers(1, 3 * GROUP),
    seed=st.integers(0, 2**32),
    name=st.sampled_from(list(samples.pairs(torch.int16, 1))),
    has_base=st.booleans(),
)
def test_any_length(dtype, numel, seed, name, has_base):
    x, base = samples.pairs(dtype, numel, seed)[name]
    check(x, base if has_base else None)


def test_checksums_of_any_length():
    """The kernel adds 32 words at a time, in pieces of 65,536."""
    for length in (*range(1, 70), 2**16, 2**17 + 35):
        rows = moved(torch.randint(-(2**15), 2**15, (3, length), dtype=torch.int16))
        assert torch.equal(lossless.checksum(rows), on_ref(lossless.checksum, rows))


@pytest.fixture(params=["one thread", "three threads", "backwards"])
def _shared_out(request, monkeypatch):
    """Going backwards, one item at a time, any write into a later item's memory stays there."""

    def backwards(task, items, values):
        for item in reversed(range(items)):
            task(item, item + 1)

    before = torch.get_num_threads()
    torch.set_num_threads(3 if request.param == "three threads" else 1)
    monkeypatch.setattr(threads, "_VALUES_PER_THREAD", 1)
    if request.param == "backwards":
        monkeypatch.setattr(threads, "run", backwards)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("_shared_out")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("has_base", [True, False])
def test_rows_and_threads(dtype, has_base):
    """Three threads part four rows in their middles. Each row has a message of another length."""
    pairs = [samples.mixed(dtype, seed=seed) for seed in range(4)]
    pairs = [(x, base if has_base else None) for x, base in pairs]
    check(*pairs[0])
    each = [samples.message(*pair) for pair in pairs]
    messages = moved(torch.nn.utils.rnn.pad_sequence(each, batch_first=True, padding_value=-1))
    new = torch.stack([lossless.as_words(x) for x, _ in pairs])
    old = torch.stack([lossless.as_words(base) for _, base in pairs]) if has_base else None
    out, untouched = fenced(*new.shape, torch.int16)
    lossless.decode(messages, old, out, words_of(dtype))
    assert torch.equal(out, new)
    assert untouched()
    wide = new.repeat(1, 6)
    assert torch.equal(lossless.checksum(wide), on_ref(lossless.checksum, wide))


class Walled:
    """Memory between two pages that any access faults on."""

    def __init__(self, pages=64):
        page = mmap.PAGESIZE
        self.memory = torch.frombuffer(mmap.mmap(-1, (pages + 2) * page), dtype=torch.uint8)
        for wall in (self.memory, self.memory[-page:]):
            address, size = ctypes.c_void_p(wall.data_ptr()), ctypes.c_size_t(page)
            assert ctypes.CDLL(None).mprotect(address, size, 0) == 0
        self.memory = self.memory[page:-page]

    def holding(self, values, at_end):
        room = self.memory.view(values.dtype)
        return (room[len(room) - len(values) :] if at_end else room[: len(values)]).copy_(values)


def damaged(message, groups):
    """Yield messages that `write` never made. Each still holds a table."""
    table, body = message[:groups], message[groups:]
    noise = torch.randint(-(2**31), 2**31, message.shape, dtype=torch.int32)
    for entries in (table, noise[:groups], noise[:groups] & ~SIZE | 1, table | SIZE):
        for bodies in (body, noise[groups:], body | -1, body & 0, body | noise[groups:] & 0x10101):
            whole = torch.cat([entries, bodies])
            cuts = torch.randint(groups, len(whole) + 1, (6,)).tolist()
            yield from (whole[:cut] for cut in (groups, *cuts, len(whole)))


def use_memory_up_to_walls():
    qcomm.use_backend("cpu")
    torch.manual_seed(0)
    walls = [Walled() for _ in range(4)]
    for dtype in DTYPES:
        words = words_of(dtype)
        for tail, at_end in ((0, True), (1, True), (333, True), (333, False)):
            x, base = samples.mixed(dtype, tail)
            message, groups = samples.message(x, base), words.groups(x.nbytes // 2)
            sources = lossless.as_words(x), lossless.as_words(base), message[:groups], message
            new, old, table, room = (
                wall.holding(source, at_end) for wall, source in zip(walls, sources, strict=True)
            )
            lossless.write(new, old, lossless.measure(new, old, words, table), room, words)
            lossless.checksum(new[None])
            for index, each in enumerate(damaged(message, groups)):
                bases = (old[None], None, new[None])[index % 3]
                lossless.decode(walls[3].holding(each, at_end)[None], bases, new[None], words)

    # With every bit set, a body of any stated size has a full bitmap and escapes all its words.
    out = walls[0].holding(torch.zeros(GROUP, dtype=torch.int16), at_end=True)
    for length in range(1, GROUP):
        message = walls[1].holding(torch.full((length,), -1, dtype=torch.int32), at_end=True)
        message[0] = SPARSE | 1
        lossless.decode(message[None], None, out[None], words_of(torch.float16))


def test_no_message_leads_a_kernel_outside_its_tensors():
    """A stray access kills the process, so this runs in one of its own."""
    script = "from tests.lossless import test_kernels; test_kernels.use_memory_up_to_walls()"
    python("-X", "faulthandler", "-W", "error:qcomm", "-c", script)
