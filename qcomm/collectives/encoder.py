"""Call the codec kernels for one collective, with its noise, residuals and observer."""

import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from qcomm import ops
from qcomm.collectives.feedback import Feedback
from qcomm.collectives.slicing import length
from qcomm.formats import Format


@dataclass
class Encoder:
    """`columns` always says where some values lie in the collective's whole buffer."""

    noise_key: str = ""  # differs between ranks, or their noise would not average out
    seed: Tensor | None = None  # added to every seed that `noise_key` gives
    feedback: Feedback | None = None
    carried: Tensor | None = None  # residuals for the whole buffer, which are owed just this once
    loss_scale: Tensor | None = None  # which residuals are stored without
    observe: Callable[[int, Tensor, Tensor], None] | None = None  # (column, values, as decoded)
    _draws: int = 0

    def encode(
        self, values: Tensor, out: Tensor, fmt: Format, columns: slice | None = None
    ) -> None:
        """Encode one row or several, each padded to whole groups, into the start of `out`."""
        width = values.shape[-1]
        out = _start(out, values.numel() // width * fmt.nbytes(width))
        residual = self.feedback.before_sum_at(columns) if self.feedback and columns else None
        feedback = (residual, self.loss_scale, self._seed(fmt, out.device))
        ops.direct(values).encode(values, out, fmt.spec, width, 1.0, *feedback)
        if self.observe and columns:
            rows = torch.atleast_2d(values)
            decoded = torch.empty(rows.shape, dtype=torch.float32, device=out.device)
            ops.decode(out, decoded, fmt.spec, width)
            self.observe(columns.start, rows, decoded)

    def encode_rows(
        self, rows: Tensor, out: Tensor, fmt: Format, columns: slice | None = None
    ) -> None:
        """Encode each row into the start of the same row of `out`."""
        nbytes = fmt.nbytes(rows.shape[1])
        if out.shape[1] == nbytes:
            self.encode(rows, out, fmt, columns)
        else:  # the kernels write rows with no gaps between them
            packed = out.new_empty(len(rows), nbytes)
            self.encode(rows, packed, fmt, columns)
            out[:, :nbytes].copy_(packed)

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
        numel = length(columns)
        residual = self.feedback.after_sum_at(columns) if self.feedback else None
        payloads, out = _starts(payloads, fmt.nbytes(numel)), _start(out, out_fmt.nbytes(numel))
        feedback = (residual, self.loss_scale, self._seed(out_fmt, out.device))
        ops.direct(out).recode(payloads, out, fmt.spec, out_fmt.spec, numel, divisor, *feedback)

    def add_carried(self, values: Tensor, columns: slice) -> None:
        """Add the carried residuals to this rank's `values`, before they are summed exactly."""
        if self.carried is not None:
            owed = self.carried[:, columns].reshape(values.shape)
            values.add_(owed if self.loss_scale is None else owed * self.loss_scale)

    def _seed(self, fmt: Format, device: torch.device) -> Tensor | None:
        if not fmt.is_stochastic:
            return None
        self._draws += 1
        seed = random.Random(f"{self.noise_key} {self._draws}").getrandbits(32)
        if self.seed is None:
            return torch.full((), seed, dtype=torch.int64, device=device)
        return self.seed + seed


def sum_dtype(values: Tensor) -> torch.dtype:
    """For exact sums. In 16 bits, a sum could overflow where the mean would not."""
    return torch.promote_types(values.dtype, torch.float32)


def decode(payload: Tensor, out: Tensor, fmt: Format) -> None:
    """Decode the start of `payload` into one row or several."""
    width = out.shape[-1]
    payload = _start(payload, out.numel() // width * fmt.nbytes(width))
    ops.direct(out).decode(payload, out, fmt.spec, width)


def decode_rows(payloads: Tensor, out: Tensor, fmt: Format) -> None:
    """Undo `Encoder.encode_rows`."""
    decode(_starts(payloads, fmt.nbytes(out.shape[1])).contiguous(), out, fmt)


def decode_sum(payloads: Tensor, out: Tensor, fmt: Format, divisor: float) -> None:
    """Sum the payloads that start each row, and divide."""
    payloads = _starts(payloads, fmt.nbytes(len(out)))
    ops.direct(out).decode(payloads, out, fmt.spec, len(out), divisor)


def _start(buffer: Tensor, nbytes: int) -> Tensor:
    """The first bytes, flat. A view costs microseconds, so none is made in vain."""
    flat = buffer if buffer.dim() == 1 else buffer.view(-1)
    return flat if flat.numel() == nbytes else flat[:nbytes]


def _starts(rows: Tensor, nbytes: int) -> Tensor:
    return rows if rows.shape[-1] == nbytes else rows[..., :nbytes]
