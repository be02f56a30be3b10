"""Call the codec kernels for one collective."""

import random
from typing import Any

import torch
from torch import Tensor

from qcomm.codec import launches, ops
from qcomm.collectives.slicing import length
from qcomm.comm import tape
from qcomm.comm.tape import Scratch
from qcomm.formats import Format, get_format

_NATIVE = {torch.float16: get_format("fp16"), torch.bfloat16: get_format("bf16")}


class Encoder:
    """Runs the kernels for an algorithm. A training run uses a subclass, `GradientEncoder`.

    In every method, `columns` says where the values lie in the collective's whole buffer.
    `noise_key` must differ between ranks, or their noise would not average out. `seed` is added to
    the seed of every stochastic encoding.
    """

    def __init__(self, noise_key: str = "", seed: Tensor | None = None) -> None:
        self._noise_key, self._base_seed, self._draws = noise_key, seed, 0

    @property
    def is_seeded(self) -> bool:
        return bool(self._noise_key)

    def encode(
        self, values: Tensor, out: Tensor, fmt: Format, columns: slice | None = None
    ) -> None:
        """Encode one row or several, each padded to whole groups, into the start of `out`."""
        encode(values, out, fmt, None, None, self._seed(fmt, out.device))

    def decode(self, payload: Tensor, out: Tensor, fmt: Format, columns: slice) -> None:
        """Decode an all-reduce's result."""
        decode(payload, out, fmt)

    def encode_rows(
        self, rows: Tensor, out: Tensor, fmt: Format, columns: slice, scratch: Scratch
    ) -> None:
        """Encode each row into the start of the same row of `out`."""
        nbytes = fmt.nbytes(rows.shape[1])
        if out.shape[1] == nbytes:
            self.encode(rows, out, fmt, columns)
        else:  # the kernels write rows with no gaps between them
            with scratch:
                packed = scratch.take(len(rows), nbytes)
                self.encode(rows, packed, fmt, columns)
                tape.do(Tensor.copy_, out[:, :nbytes], packed)

    def recode(
        self,
        payloads: Tensor,
        out: Tensor,
        fmt: Format,
        out_fmt: Format,
        divisor: float,
        columns: slice,
    ) -> None:
        """Sum the payloads that start each row, divide, and encode into the start of `out`."""
        seed = self._seed(out_fmt, out.device)
        recode(payloads, out, fmt, out_fmt, length(columns), divisor, None, None, seed)

    def _seed(self, fmt: Format, device: torch.device) -> Tensor | None:
        if not fmt.is_stochastic:
            return None
        self._draws += 1
        seed = random.Random(f"{self._noise_key} {self._draws}").getrandbits(32)
        if self._base_seed is None:
            return torch.full((), seed, dtype=torch.int64, device=device)
        return self._base_seed + seed


def no_wider(fmt: Format, dtype: torch.dtype) -> Format:
    """Replace "fp32" with a 16-bit `dtype`'s own format, which is as exact in half the bytes."""
    return _NATIVE.get(dtype, fmt) if fmt.dtype is torch.float32 else fmt


def pad(out: Tensor, values: Tensor) -> None:
    """Copy `values` into longer rows for a sum. Zeros follow, since torch can check it for NaN."""
    width = values.shape[-1]
    tape.do(Tensor.copy_, out[..., :width], values)
    if out.shape[-1] > width:
        tape.do(Tensor.zero_, out[..., width:])


def divide(out: Tensor, total: Tensor, divisor: float) -> None:
    torch.div(total, divisor, out=out)


def encode(values: Tensor, out: Tensor, fmt: Format, *feedback: Tensor | None) -> None:
    """`feedback` is the residual, its scale and the seed, as in `codec/ops.py`."""
    width = values.shape[-1]
    out = _start(out, values.numel() // width * fmt.nbytes(width))
    _run(ops.ENCODE, values, out, fmt.spec, width, 1.0, *feedback)


def recode(
    payloads: Tensor,
    out: Tensor,
    fmt: Format,
    out_fmt: Format,
    numel: int,
    divisor: float,
    *feedback: Tensor | None,
) -> None:
    payloads, out = _starts(payloads, fmt.nbytes(numel)), _start(out, out_fmt.nbytes(numel))
    _run(ops.RECODE, payloads, out, fmt.spec, out_fmt.spec, numel, divisor, *feedback)


def decode(payload: Tensor, out: Tensor, fmt: Format) -> None:
    """Decode the start of `payload` into one row or several."""
    width = out.shape[-1]
    payload = _start(payload, out.numel() // width * fmt.nbytes(width))
    _run(ops.DECODE, payload, out, fmt.spec, width)


def decode_rows(payloads: Tensor, out: Tensor, fmt: Format, scratch: Scratch) -> None:
    """Undo `Encoder.encode_rows`."""
    payloads = _starts(payloads, fmt.nbytes(out.shape[1]))
    with scratch:
        if not payloads.is_contiguous():
            gapped, payloads = payloads, scratch.take(*payloads.shape)
            tape.do(Tensor.copy_, payloads, gapped)
        decode(payloads, out, fmt)


def decode_sum(payloads: Tensor, out: Tensor, fmt: Format, divisor: float) -> None:
    """Sum the payloads that start each row, and divide."""
    payloads = _starts(payloads, fmt.nbytes(len(out)))
    _run(ops.DECODE, payloads, out, fmt.spec, len(out), divisor)


def _run(op: ops.Op, *arguments: Any) -> None:
    if tape.current.recording:
        tape.launch(op.launch, *arguments)
    else:
        launches.run(op, *arguments)


def _start(buffer: Tensor, nbytes: int) -> Tensor:
    """Return the first `nbytes`, flat. A view costs microseconds, so none is made in vain."""
    flat = buffer if buffer.dim() == 1 else buffer.view(-1)
    return flat if flat.numel() == nbytes else flat[:nbytes]


def _starts(rows: Tensor, nbytes: int) -> Tensor:
    return rows if rows.shape[-1] == nbytes else rows[..., :nbytes]
