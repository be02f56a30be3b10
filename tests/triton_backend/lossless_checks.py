"""Checks of the lossless kernels against ref, for the interpreter, a GPU and the PTX executor."""

import torch

from qcomm.codec.lossless import as_words, body_length
from qcomm.formats.lossless import GROUP, SIZE, words_of
from qcomm.ref import lossless as ref
from qcomm.triton import lossless
from tests.lossless.samples import mixed, pairs, random_bits

_FILL = 0x5A5A


class Guarded:
    """A copy, `offset` elements past an aligned address, with guards around each of its rows."""

    def __init__(self, values, device, offset=0, gap=0):
        rows = torch.atleast_2d(values)
        stride = -(-rows.shape[1] // 8) * 8 + 16 + gap
        self._memory = rows.new_full((len(rows) * stride + 16,), _FILL, device=device)
        strides = (stride, 1)[-values.dim() :]
        self.tensor = self._memory.as_strided(values.shape, strides, 8 + offset).copy_(values)

    def result(self):
        """Return the tensor's values, once the guards are found whole."""
        values = self.tensor.to("cpu", copy=True)
        self.tensor.fill_(_FILL)
        assert (self._memory == _FILL).all(), "a write outside the tensor"
        self.tensor.copy_(values)
        return values


def noise(*shape, dtype, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return random_bits(torch.Size(shape).numel(), dtype, generator).view(shape)


def ref_message(x, base, words):
    table = torch.empty(words.groups(len(x)), dtype=torch.int32)
    ref.measure(x, base, table, words)
    body = table.new_empty(int(body_length(table)))
    ref.write(x, base, table, body, words)
    return table, body


def encodes_like_ref(x, base, words, device, offset=0):
    """`x` and `base` are words. The body starts as noise, and has more room than it needs."""
    table, body = ref_message(x, base, words)
    dirty = noise(len(body) + 40, dtype=torch.int32)
    our_table, our_body = Guarded(~table, device, offset), Guarded(dirty, device, offset)
    x, base = (each if each is None else Guarded(each, device, offset).tensor for each in (x, base))
    lossless.measure(x, base, our_table.tensor, words)
    assert our_table.result().tolist() == table.tolist()
    lossless.write(x, base, our_table.tensor, our_body.tensor, words)
    assert torch.equal(our_body.result(), torch.cat([body, dirty[len(body) :]]))


def decodes(x, base, words, device, offset=0, in_place=False):
    """`x` and `base` are rows of words. Rows have odd gaps, so most are not aligned."""
    bases = [None] * len(x) if base is None else base
    parts = [torch.cat(ref_message(*pair, words)) for pair in zip(x, bases, strict=True)]
    messages = torch.nn.utils.rnn.pad_sequence(parts, batch_first=True, padding_value=-1)
    out = Guarded(base if in_place else ~x, device, offset, gap=3)
    if base is not None:
        base = out.tensor if in_place else Guarded(base, device, gap=1).tensor
    lossless.decode(Guarded(messages, device, offset, gap=5).tensor, base, out.tensor, words)
    assert torch.equal(out.result(), x)


def sample(dtype, has_base=True):
    """Return the words of a group of each kind and a short one, their base, and their `Words`."""
    x, base = map(as_words, mixed(dtype))
    return x, base if has_base else None, words_of(dtype)


def sample_rows(dtype, numel, has_base=True):
    """Return a row of words for each kind of group, their base, and their `Words`."""
    columns = zip(*pairs(dtype, numel).values(), strict=True)
    x, base = (torch.stack(each).view(torch.int16) for each in columns)
    return x, base if has_base else None, words_of(dtype)


def decode_stays_inside(dtype, device):
    """Decode noise, noise with sizes that pass for coded, ones, and messages that were cut."""
    x, base, words = sample_rows(dtype, GROUP + 77)
    entries = words.groups(x.shape[1])
    messages = noise(4 + len(x), entries + 90, dtype=torch.int32)
    messages[1:3, :entries] &= ~SIZE | 31
    messages[2, entries:], messages[3] = -1, -1
    for message, pair in zip(messages[4:], zip(x, base, strict=True), strict=True):
        part = torch.cat(ref_message(*pair, words))[: len(message)]
        message[: len(part)] = part
    for room in (messages.shape[1], entries):
        out = Guarded(torch.cat([base[:4], base]), device)
        lossless.decode(Guarded(messages[:, :room], device).tensor, out.tensor, out.tensor, words)
        out.result()


def write_stays_inside(dtype, device):
    """Write other values than were measured, into a body with room and into one without."""
    x, base, words = sample(dtype)
    table, body = ref_message(x, base, words)
    x, base, table = (each.to(device) for each in (noise(len(x), dtype=torch.int16), base, table))
    for room in (len(body) + 600, len(body) // 2):
        out = Guarded(torch.full((room,), -1, dtype=torch.int32), device)
        lossless.write(x, base, table, out.tensor, words)
        assert (out.result()[len(body) :] == -1).all()


def sums_like_ref(shape, device, offset=0):
    rows = noise(*shape, dtype=torch.int16)
    sums = lossless.checksum(Guarded(rows, device, offset, gap=3).tensor)
    assert sums.tolist() == ref.checksum(rows).tolist()
