"""The statistics straight from their definitions, on whole float64 arrays."""

from pathlib import Path

import numpy as np
import pytest

import qcomm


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


class NeedsCode:
    """Unpickling this makes the file "ran" in the working folder."""

    def __reduce__(self):
        return Path.touch, (Path("ran"),)
