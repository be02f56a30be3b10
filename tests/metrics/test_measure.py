import dataclasses
import json
import math
import pickle
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import qcomm
from devtools.memory import peak_bytes
from qcomm.formats import format_names
from qcomm.metrics.measure import _fill, measure_error
from qcomm.metrics.reports import ErrorStatistics, from_tally
from qcomm.metrics.tally import Tally, fetch, tally_segments
from tests.metrics.truth import assert_describes, decoded, table_of

NAN, INF = math.nan, math.inf
SEVERAL_SLICES = 270_001


def heavy_tailed(*shape):
    return torch.randn(shape) * torch.randn(shape).mul(2).exp() * 1e-3


def test_a_worked_example():
    # The 6 pins MX4's scale at 1, so these decode to 6, 3, -0.5, 0 and 0.
    report = measure_error(torch.tensor([6, 2.5, -0.375, 0.125, 0]), "mx4")
    signal, noise = 36 + 6.25 + 0.375**2 + 0.125**2, 0.25 + 2 * 0.125**2
    figures = report.to_dict()
    assert figures.pop("format") == "mx4"
    assert figures == pytest.approx(
        {
            "numel": 5,
            "bits_per_value": 17 * 8 / 5,
            "snr_db": 10 * math.log10(signal / noise),
            "relative_l2_error": math.sqrt(noise / signal),
            "max_abs_error": 0.5,
            "mean_abs_error": 0.75 / 5,
            "min_relative_error": 0,
            "mean_relative_error": (0.2 + 1 / 3 + 1) / 4,
            "max_relative_error": 1,
            "bias": 0.25 / 5,
            "underflow_ratio": 1 / 5,
            "overflow_ratio": 0,
            "nan_count": 0,
            "inf_count": 0,
            "non_finite_output_count": 0,
            "min_value": -0.375,
            "max_value": 6,
        },
        rel=1e-14,
    )


@pytest.mark.parametrize(
    "format", [*format_names(), "int8:group_size=100", "fp8:group_size=140000"]
)
def test_slices_add_up_to_the_whole_round_trip(format):
    x = heavy_tailed(SEVERAL_SLICES)
    x[::7] = 0
    x[[150_000, 200_000, 200_100]] = torch.tensor([NAN, INF, -INF])
    report = measure_error(x, format)
    assert_describes(report, x, decoded(x, format))
    assert report.bits_per_value == 8 * qcomm.encode(x, format).numel() / x.numel()


def test_every_backend_gives_the_same_report(backend):
    x = heavy_tailed(40, 25).to(backend.device).t()
    assert_describes(measure_error(x, "mx4"), x, decoded(x, "mx4"))


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.double, torch.float8_e5m2])
@pytest.mark.parametrize(
    "view",
    [
        pytest.param(lambda x: x, id="contiguous"),
        pytest.param(lambda x: x.permute(2, 0, 1), id="permuted"),
        pytest.param(lambda x: x[:, 1:, ::3], id="gaps"),
        pytest.param(lambda x: x[:1].expand(4, -1, -1), id="expanded"),
    ],
)
def test_any_dtype_and_stride_is_read_and_left_alone(dtype, view):
    x = view(torch.randn(3, 411, 331, dtype=torch.double).to(dtype))
    before = x.double().clone()
    assert_describes(measure_error(x, "mx4"), x, decoded(before, "mx4"))
    assert torch.equal(x.double(), before)


@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.data())
def test_any_span_of_a_strided_tensor_is_copied_in_order(shape, data):
    order = data.draw(st.permutations(range(len(shape))))
    x = torch.arange(float(math.prod(shape))).view(shape).permute(order)
    start = data.draw(st.integers(0, x.numel() - 1))
    out = torch.empty(data.draw(st.integers(1, x.numel() - start)))
    _fill(out, x, start)
    assert torch.equal(out, x.flatten()[start : start + len(out)])


@given(st.lists(st.floats(-(2.0**100), 2.0**100, width=32), max_size=40), st.integers(0, 40))
def test_tallies_add_up_wherever_they_are_cut(values, cut):
    x = torch.tensor([1.1, *values])
    y, table = x.bfloat16().float(), table_of([len(x[:cut]), len(x[cut:])])
    tally = sum(fetch([tally_segments(x[None], y[None], table, 0)]), Tally())
    assert_describes(from_tally(ErrorStatistics, tally), x, y)


class Wrapper(torch.Tensor):
    """A tensor subclass with no storage of its own, like a quantized or asynchronous tensor."""

    def __new__(cls, held):
        self = cls._make_wrapper_subclass(cls, held.shape, dtype=held.dtype)
        self.held = held
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        result = op(*(getattr(each, "held", each) for each in args), **kwargs or {})
        return cls(result) if op.is_view else result


def test_a_tensor_that_wraps_another_is_measured():
    x = torch.randn(5, 40)
    assert measure_error(Wrapper(x), "mx4") == measure_error(x, "mx4")


@pytest.mark.parametrize("x", [torch.zeros(70), torch.tensor(1.5), torch.randn(9).half()])
def test_an_exact_round_trip_has_infinite_snr(x):
    report = measure_error(x, "fp16")
    assert report.snr_db == INF
    assert report.relative_l2_error == report.max_relative_error == report.underflow_ratio == 0


@pytest.mark.parametrize("format", ["fp16", "mx4", "hfp8"])
@pytest.mark.parametrize("x", [torch.empty(0), torch.empty(3, 0, 2), torch.full((40,), NAN)])
def test_a_statistic_of_no_values_is_nan(x, format):
    report = measure_error(x, format)
    assert report.numel == report.nan_count == x.numel()
    for value in (
        report.snr_db,
        report.max_abs_error,
        report.mean_relative_error,
        report.min_value,
    ):
        assert math.isnan(value)
    assert "nan dB" in str(report)


@pytest.mark.parametrize(
    ("format", "big"), [("fp16", 65520.0), ("bf16", 3.4e38), ("fp32", 1e39), ("int8", 1e39)]
)
def test_overflow_is_an_infinite_error_though_the_rest_is_exact(format, big):
    report = measure_error(torch.tensor([big, 1, 1, 1], dtype=torch.double), format)
    assert (report.snr_db, report.max_abs_error, report.overflow_ratio) == (-INF, INF, 0.25)


@pytest.mark.parametrize(("format", "top"), [("fp16:clamp=true", 65504), ("hfp8", 0.9375)])
def test_clamping_is_counted_and_measured(format, top):
    report = measure_error(torch.tensor([top, -1e5, INF, NAN]), format)
    assert (report.overflow_ratio, report.max_abs_error) == (0.5, 1e5 - top)


def test_a_group_spoiled_by_inf_did_not_overflow():
    x = torch.ones(64)
    x[0] = INF
    report = measure_error(x, "mx4")
    assert (report.overflow_ratio, report.non_finite_output_count, report.snr_db) == (0, 32, INF)


@pytest.mark.parametrize("size", [5e-324, 1e-200, 1e200, sys.float_info.max])
def test_float64_extremes_keep_their_statistics(size):
    # All of each value is lost: it becomes zero, or a number that is nothing beside it.
    x = torch.full((SEVERAL_SLICES,), size, dtype=torch.double)
    report = measure_error(x, "fp16:clamp=true")
    assert (report.snr_db, report.mean_relative_error) == (0, 1)
    assert report.mean_abs_error == report.max_abs_error == -report.bias == size


def test_the_smallest_error_beside_a_large_value_is_not_exact():
    report = measure_error(torch.tensor([2.0**127, 2.0**-1074], dtype=torch.double), "fp32")
    assert report.snr_db == pytest.approx(20 * 1201 * math.log10(2))


@pytest.mark.parametrize("power", [-100, 120])
def test_snr_does_not_depend_on_the_size_of_float32_values(power):
    x = torch.randn(1000)
    scaled = measure_error(x * 2.0**power, "bf16")
    assert scaled.snr_db == pytest.approx(measure_error(x, "bf16").snr_db, rel=1e-14)


def test_a_stochastic_format_leaves_torchs_random_numbers_alone():
    x = torch.tensor([6, 1.1]).repeat(SEVERAL_SLICES)
    state = torch.get_rng_state()
    report = measure_error(x, "mx4:stochastic_casting=true")
    assert torch.equal(torch.get_rng_state(), state)
    # 1.1 becomes 1.5 one time in five, else 1: no bias, and a deviation of 0.2.
    assert report.max_abs_error == pytest.approx(0.4)
    assert abs(report.bias) < 5 * 0.2 * math.sqrt(SEVERAL_SLICES) / x.numel()


def test_a_report_is_frozen_prints_and_converts():
    report = measure_error(torch.nn.Parameter(torch.tensor([6, 2.5])), "MX4")
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.snr_db = 0
    assert str(report).splitlines()[:2] == [
        "2 values as mx4, 68 bits each",
        "  SNR             22.28 dB (relative L2 error 0.0769)",
    ]
    assert json.loads(json.dumps(report.to_dict())) == vars(report)
    assert pickle.loads(pickle.dumps(report)) == report


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ([1.0], "x must be a tensor"),
        (torch.arange(3), r"torch.int64.*x.float\(\)"),
        (torch.ones(3, dtype=torch.cfloat), "view_as_real"),
        (torch.empty(3, dtype=torch.float4_e2m1fn_x2), "float4"),
        (torch.eye(2).to_sparse(), "to_dense"),
        (torch.empty(3, device="meta"), "meta tensor"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_measured_is_refused(x, message):
    with pytest.raises(TypeError, match=message):
        measure_error(x, "int8")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", ["ref", "cpu"])
def test_no_copy_of_the_tensor_is_made(name):
    x = torch.randn(1, 2048, dtype=torch.double).expand(4200, -1).t()  # 66 MiB, were it copied
    with qcomm.use_backend(name):
        measure_error(x[:20], "mx4")
        assert peak_bytes(lambda: measure_error(x, "mx4"), warm=False) < 64 * 2**20


def test_importing_loads_no_extra():
    heavy = {"numba", "triton", "torch._dynamo", "matplotlib", "tensorboard", "safetensors"}
    code = f"import sys, qcomm, qcomm.cli.report; print(*{heavy} & sys.modules.keys())"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == ""
