"""The lossless code's kernels, on the backend of each tensor. None makes a GPU's host wait.

The kernels see a tensor as flat int16 *words*. A *message* is int32: a *table*, with an entry for
each group of words, and then the groups' bodies. Its length depends on the values, so a sender
calls `measure`, learns `body_length(table)`, and then calls `write`. Each backend has:

    measure(x, base, table, words)      Fill in the table.
    write(x, base, table, body, words)  Fill in the bodies, and leave the rest of `body` alone.
    decode(messages, base, out, words)  Decode each row of `messages` into that row of `out`.
    checksum(rows)                      Return an int64 for each row of words.

- Only `body` may be empty. The last dimension has stride 1, and rows may have any stride. Addresses
  are aligned only to the dtype.
- `base` has the shape of `x` or `out`. None stands for zeros. `out` may be `base` itself.
- `write` gets the `x` and `base` that were measured, and a `body` with room for them.
- A row of `messages` holds at least a table. Whatever its bits, `decode` stays inside its tensors.
  Only for a message that `write` made is the result defined.
"""

import torch
from torch import Tensor

from qcomm.codec import backends
from qcomm.formats.lossless import SIZE, Words


def as_words(x: Tensor) -> Tensor:
    """Return a tensor's bytes as flat int16, in the order of its indices.

    The result is a view if `has_word_view(x)`. A copy of an odd number of bytes ends in a zero.
    """
    x = x.detach()
    if has_word_view(x):
        return x.as_strided((x.numel(),), (1,)).view(torch.uint8).view(torch.int16)
    words = torch.empty((x.nbytes + 1) // 2, dtype=torch.int16, device=x.device)
    if len(words):
        words[-1].zero_()
        _copy_bits(_from_words(words, x), x.resolve_conj().resolve_neg())
    return words


def has_word_view(x: Tensor) -> bool:
    is_even = (x.nbytes | x.data_ptr() | int(x.storage_offset()) * x.itemsize) % 2 == 0
    return x.is_contiguous() and is_even and x.numel() > 0 and not (x.is_conj() or x.is_neg())


def _from_words(words: Tensor, like: Tensor) -> Tensor:
    """View the first bytes of `words` in the dtype and shape of `like`, which is not empty."""
    return words.view(torch.uint8)[: like.nbytes].view(like.dtype).view(like.shape)


def store(out: Tensor, words: Tensor) -> None:
    """Undo `as_words`: give `out`, which may have any strides, the bits in `words`."""
    if out.numel():
        _copy_bits(out.detach(), _from_words(words, out))


def _copy_bits(target: Tensor, source: Tensor) -> None:
    """Copy as integers. torch cannot copy some dtypes, and may change a NaN or a bool."""
    if target.is_conj():
        target, source = target.conj(), source.conj().resolve_conj()
    if target.is_neg():
        target.copy_(source)
    elif target.is_complex():
        _copy_bits(torch.view_as_real(target), torch.view_as_real(source))
    else:
        dtype = getattr(torch, f"int{8 * target.itemsize}")
        target.view(dtype).copy_(source.view(dtype))


def measure(x: Tensor, base: Tensor | None, words: Words, table: Tensor | None = None) -> Tensor:
    """Return the table of the message for `x`. It goes into `table`, if that is given."""
    if table is None:
        table = torch.empty(words.groups(len(x)), dtype=torch.int32, device=x.device)
    if len(x):
        backends.kernels("lossless", "lossless.measure", x).measure(x, base, table, words)
    return table


def body_length(table: Tensor) -> Tensor:
    """Return the int32 that follow the table in its message. There are none if nothing changed."""
    return (table & SIZE).sum()


def write(x: Tensor, base: Tensor | None, table: Tensor, message: Tensor, words: Words) -> None:
    """Write the message whose table `measure` gave into the start of `message`."""
    if len(x):
        message[: len(table)].copy_(table)
        kernels = backends.kernels("lossless", "lossless.write", x)
        kernels.write(x, base, table, message[len(table) :], words)


def decode(messages: Tensor, base: Tensor | None, out: Tensor, words: Words) -> None:
    if out.numel():
        backends.kernels("lossless", "lossless.decode", out).decode(messages, base, out, words)


def checksum(rows: Tensor) -> Tensor:
    """Return an int64 for each row of words. A change within 8 aligned bytes always changes it."""
    if not rows.numel():
        return rows.new_zeros(len(rows), dtype=torch.int64)
    return backends.kernels("lossless", "lossless.checksum", rows).checksum(rows)
