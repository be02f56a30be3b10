"""The statistics straight from their definitions, on whole float64 arrays."""

import math
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import qcomm
from qcomm.ref.segment_table import Entry, Totals


def decoded(x, format):
    return qcomm.decode(qcomm.encode(x, format), format, x.numel())


def statistics(values, decoded):
    x, y = (t.detach().cpu().double().flatten().numpy() for t in (values, decoded))
    finite, kept = x[np.isfinite(x)], np.isfinite(x) & np.isfinite(y)
    counts = {
        "numel": x.size,
        "nan_count": np.isnan(x).sum(),
        "inf_count": np.isinf(x).sum(),
        "non_finite_output_count": (~np.isfinite(y)).sum(),
        "underflow_ratio": (kept & (x != 0) & (y == 0)).sum() / x.size,
        "min_value": finite.min(),
        "max_value": finite.max(),
    }
    x, error = x[kept], y[kept] - x[kept]
    relative = np.abs(error[x != 0] / x[x != 0])
    l2 = np.linalg.norm(error) / np.linalg.norm(x)
    return counts | {
        "snr_db": -20 * np.log10(l2) if l2 else np.inf,
        "relative_l2_error": l2,
        "max_abs_error": np.abs(error).max(),
        "mean_abs_error": np.abs(error).mean(),
        "min_relative_error": relative.min(),
        "mean_relative_error": relative.mean(),
        "max_relative_error": relative.max(),
        "bias": error.mean(),
    }


def assert_describes(report, values, decoded):
    # Summing up to 2**20 float64 terms in another order moves a sum by under 2**-33 of the sum of
    # their magnitudes. Only the bias has terms of both signs.
    truth = statistics(values, decoded)
    bias = truth.pop("bias")
    assert report.bias == pytest.approx(bias, rel=0, abs=2**-33 * truth["mean_abs_error"])
    assert {key: getattr(report, key) for key in truth} == pytest.approx(truth, rel=2**-33, abs=0)


def snr(x, format):
    return pytest.approx(statistics(x, decoded(x, format))["snr_db"], rel=2**-33)


def table_of(lengths, unit=1):
    """Return the segment table for parameters that are each padded to a multiple of `unit`."""
    entries, start = [], 0
    for length in lengths:
        entries.append(Entry(start, length))
        start += length + -length % unit
    return torch.tensor([*entries, Entry(start)])


def hard_pair(height, width, dtype):
    """Return values of all sizes and a noisy copy. A third of the pairs are edge cases."""
    generator = torch.Generator().manual_seed(height * width)
    noise = torch.randn(3, height, width, generator=generator, dtype=torch.double)
    x = noise[0] * (noise[1] * 3).exp()
    y = x * (1 + noise[2] / 30)
    special = torch.rand(x.shape, generator=generator) < 1 / 3
    for tensor, kind in ((x, torch.finfo(dtype)), (y, torch.finfo(torch.float32))):
        sizes = [0, 0, 1, 65504, kind.tiny * kind.eps, kind.max, math.inf, math.nan]
        choices = torch.tensor([*sizes, *(-size for size in sizes)], dtype=torch.double)
        picks = torch.randint(len(choices), x.shape, generator=generator)
        picks[:, width // 2 :] %= 4  # so that extremes do not swamp every sum
        tensor[special] = choices[picks[special]]
    return x.to(dtype), y.float()


def assert_tallies(rows, values, decoded, table, first, limit):
    """Check `rows` against `segment_table.py`. Sums are normalized if `values` are float64."""
    assert len(rows) == len(table) - 1
    for row, (start, length, *_) in zip(rows.tolist(), table.tolist(), strict=False):
        own = slice(max(start - first, 0), max(start + length - first, 0))
        x, y = (t[:, own].cpu().double().flatten().numpy() for t in (values, decoded))
        with np.errstate(all="ignore"):
            assert row == _tally(x, y, limit, values.dtype is torch.float64)


def _tally(x, y, limit, normalized):
    def total(terms):  # n terms in any order are within n * 2**-53 of the sum of their magnitudes
        slack = (len(terms) + 2) * 2**-53 * math.fsum(np.abs(terms))
        return pytest.approx(math.fsum(terms), rel=0, abs=slack)

    def unit(sizes):
        return (sizes.max(initial=0) or 1) if normalized else 1

    finite, arrived = np.isfinite(x), np.isfinite(y)
    lost = finite & (np.isinf(y) | (np.isnan(y) & (np.abs(x) > limit)))
    a, b = x[finite & arrived], y[finite & arrived]
    totals = Totals(
        numel=len(x),
        low=x[finite].min(initial=math.inf),
        high=x[finite].max(initial=-math.inf),
        drift=total((b - a) / unit(np.abs(b - a))),
        nans=np.isnan(x).sum(),
        infs=np.isinf(x).sum(),
        non_finite_outputs=(~arrived).sum(),
        overflows=(arrived & (np.abs(x) > limit)).sum() + lost.sum(),
        lost=lost.sum(),
    )
    row, relative = list(totals), np.minimum(np.abs((b - a) / a), sys.float_info.max)
    for sizes in map(np.abs, (a, b - a, relative[a != 0], a[(a != 0) & (b == 0)])):
        row += len(sizes), sizes.min(initial=math.inf), sizes.max(initial=0)
        row += total(sizes / unit(sizes)), total((sizes / unit(sizes)) ** 2)
    return row


class NeedsCode:
    """Unpickling this makes the file "ran" in the working folder."""

    def __reduce__(self):
        return Path.touch, (Path("ran"),)
