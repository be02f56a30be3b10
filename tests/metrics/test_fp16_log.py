import logging
import math
import re

import pytest
import torch

from qcomm.quantize_utils import measure_fp16_quant_error


@pytest.fixture
def logged(caplog):
    """Return the figures of each log line, by its label."""

    def run(x, measure=measure_fp16_quant_error):
        caplog.clear()
        with caplog.at_level(logging.INFO):
            assert measure(x) is None
        lines = (message.split(":", 1) for message in caplog.messages)
        number = r"(?<![\w.])-?(?:nan|\d[\d.]*\d(?:e[-+]\d+)?|\d)"
        return {label: [float(n) for n in re.findall(number, rest)] for label, rest in lines}

    return run


def test_a_worked_example(logged, caplog):
    # These become 2048, -65504, 0, -0, 0 and NaN.
    small, smaller = 2.0**-26, 2.0**-28
    lines = logged(torch.tensor([2049, -65600, small, -smaller, 0, math.nan]))
    expected = {
        "NaN in the input": [1, 1 / 6],
        "finite input": [-65600, 2049, 0, 65600],
        "NaN in fp16": [1, 1 / 6],
        "fp16 absolute error": [0, (1 + 96 + small + smaller) / 5, 96],
        "fp16 relative error": [1 / 2049, (1 / 2049 + 96 / 65600 + 2) / 4, 1],
        "underflow to zero in fp16": [2 / 6, smaller, (small + smaller) / 2, small],
        "clamped to fp16's range": [1 / 6],
    }
    assert lines == {label: pytest.approx(row, rel=1e-14, abs=0) for label, row in expected.items()}
    assert {(r.name, r.levelname) for r in caplog.records} == {("qcomm.quantize_utils", "INFO")}


def test_every_figure_is_fbgemms(logged):
    fbgemm = pytest.importorskip("fbgemm_gpu.quantize_utils")
    x = torch.randn(1000) * torch.logspace(-10, 3, 1000)
    ours, theirs = (
        sorted(figure for line in logged(x, measure).values() for figure in line)
        for measure in (measure_fp16_quant_error, fbgemm.measure_fp16_quant_error)
    )
    assert ours == pytest.approx(theirs, rel=1000 * 2**-24, abs=0)  # FBGEMM sums in float32


@pytest.mark.parametrize(
    ("x", "nans", "error"),
    [
        pytest.param(torch.empty(0), [0, 0], math.nan, id="empty"),
        pytest.param(torch.zeros(3), [0, 0], 0, id="zeros"),
        pytest.param(torch.full((3,), math.nan), [3, 1], math.nan, id="nan"),
    ],
)
def test_tensors_that_fbgemm_fails_on(logged, x, nans, error):
    lines = logged(x)
    assert lines["NaN in the input"] == lines["NaN in fp16"] == nans
    assert lines["fp16 relative error"] == pytest.approx([error] * 3, nan_ok=True)


def test_bad_input_is_refused_even_when_nothing_is_logged():
    with pytest.raises(TypeError, match=r"input_tensor has dtype torch\.int64"):
        measure_fp16_quant_error(torch.arange(3))
