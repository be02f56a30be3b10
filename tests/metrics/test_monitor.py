"""The monitor alone, driven as the hooks drive it."""

import logging
import math
import pickle
import tracemalloc
import warnings

import pytest
import torch

from qcomm import Monitor, get_format
from tests.metrics.truth import assert_describes, table_of

ONES, TABLE = torch.ones(1, 4), table_of([4])
FP16 = get_format("fp16")


def step(monitor, **pieces):
    if monitor.sampling:
        for name, (values, decoded) in pieces.items():
            monitor.record([name], TABLE, 0, values, decoded, FP16, False)
            monitor.count({name: 4}, 10, 30)
    monitor.end_step()


def test_pieces_add_up_by_parameter_and_in_total():
    x = torch.randn(3, 50_000).bfloat16()
    y = x.float() + torch.randn(x.shape) / 10
    before = x.clone(), y.clone()
    monitor = Monitor()
    table = table_of([7, 49_993])
    monitor.record(["a", "b"], table, 0, x[:, :30_000], y[:, :30_000], FP16, False)
    monitor.record(["b"], table[1:], 30_000, x[:, 30_000:], y[:, 30_000:], FP16, False)
    monitor.count({"a": 1, "b": 1}, 0.8, 2)
    monitor.count({"b": 1, "unseen": 3}, 0.4, 4)
    monitor.end_step()
    sample = monitor.latest
    assert_describes(sample.parameters["a"], x[:, :7], y[:, :7])
    assert_describes(sample.parameters["b"], x[:, 7:], y[:, 7:])
    assert_describes(sample.total, x, y)
    assert (sample.snr_db, sample.total.bytes_sent) == (sample.total.snr_db, 1)
    assert sample.to_dict()["parameters"]["b"]["bytes_saved"] == 2
    assert (sample.parameters["unseen"].numel, sample.parameters["unseen"].bytes_saved) == (0, 3)
    assert all(map(torch.equal, (x, y), before))


def test_a_copy_made_during_a_step_starts_it_afresh():
    monitor = Monitor()
    monitor.record(["lost"], TABLE, 0, ONES, ONES, FP16, False)
    copy = pickle.loads(pickle.dumps(monitor))
    for each in (monitor, copy):
        step(each, w=(ONES, ONES))
    assert (set(monitor.latest.parameters), set(copy.latest.parameters)) == ({"lost", "w"}, {"w"})


def test_every_nth_step_is_sampled_by_itself_also_after_resuming():
    samples = []
    monitor = Monitor(samples.append, every=3)
    for index in range(8):
        monitor.step += 1000 * (index == 4)
        step(monitor, w=(ONES, ONES))
    assert [(s.step, s.total.numel, s.total.bytes_sent) for s in samples] == [
        (number, 4, 10) for number in (0, 3, 1005)
    ]


def test_the_default_sink_logs_a_line_for_the_step_and_one_for_each_parameter(caplog):
    with caplog.at_level(logging.DEBUG, "qcomm"):
        step(Monitor(), **{"good": (ONES, ONES), "%s\nbad": (ONES, ONES * 1.125)})
    assert [record.levelname for record in caplog.records] == ["INFO", "DEBUG", "DEBUG"]
    assert caplog.messages[0] == (
        "step 0: gradient SNR 21.1 dB, underflow 0%, overflow 0%, 0 not finite, 20 bytes sent, "
        r"60 saved; lowest SNR 18.1 dB in '%s\nbad'"
    )


def test_each_parameter_is_named_once_for_each_fault():
    monitor = Monitor(every=1, min_snr_db=20)
    fine, noisy, overflowed = (ONES, ONES), (ONES, ONES * 1.5), (ONES, ONES * math.inf)
    with warnings.catch_warnings(record=True, action="always") as caught:
        step(monitor, a=noisy, b=fine, c=overflowed)
        step(monitor, a=noisy, b=fine, c=overflowed)
        step(monitor, a=overflowed, b=noisy, c=overflowed)
    assert [str(warning.message).partition(". Use")[0] for warning in caught] == [
        "qcomm.Monitor: at step 0, gradients overflowed the format in 'c' (100% of its values)",
        "qcomm.Monitor: at step 0, the gradient SNR fell under 20 dB in 'a' (6.0 dB)",
        "qcomm.Monitor: at step 2, gradients overflowed the format in 'a' (100% of its values)",
        "qcomm.Monitor: at step 2, the gradient SNR fell under 20 dB in 'b' (6.0 dB)",
    ]


def test_there_is_no_warning_for_what_the_format_did_not_cause_or_the_user_turned_off():
    with warnings.catch_warnings(record=True, action="always") as caught:
        step(Monitor(), scaler=(ONES * math.inf, ONES * math.nan), zero=(ONES * 0, ONES * 0))
        step(Monitor(min_snr_db=None), noisy=(ONES, -ONES))
    assert not caught


def test_a_sink_that_raises_is_reported_once_and_stops_nothing():
    samples = []
    monitor = Monitor(lambda sample: 1 / 0, samples.append, every=1)
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError") as caught:
        step(monitor), step(monitor)
    assert (len(caught), len(samples)) == (1, 2)


def test_a_warning_is_logged_where_it_would_raise(caplog):
    with warnings.catch_warnings(action="error"):
        step(Monitor(), w=(ONES, -ONES))
    assert "'w' (-6.0 dB)" in caplog.text


@pytest.mark.filterwarnings("ignore:qcomm.Monitor")
def test_memory_does_not_grow_with_the_run():
    monitor, held = Monitor(lambda sample: 1 / 0, every=1), []
    tracemalloc.start()
    try:
        for _ in range(2):
            for _ in range(500):
                step(monitor, w=(ONES, -ONES))
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert held[1] - held[0] < 500 * 8  # less than one pointer a step


@pytest.mark.parametrize(
    ("sinks", "options", "error", "message"),
    [
        ([10], {}, TypeError, r"Monitor\(every=100\)"),
        (["runs/a"], {}, TypeError, "SummaryWriter or a callable, not 'runs/a'"),
        ([], {"every": 0}, ValueError, "every=0"),
        ([], {"every": -1}, ValueError, "every=-1"),
        ([], {"every": 1.5}, TypeError, "every must be an integer"),
        ([], {"min_snr_db": math.nan}, ValueError, "min_snr_db is NaN"),
    ],
)
def test_bad_arguments_are_refused(sinks, options, error, message):
    with pytest.raises(error, match=message):
        Monitor(*sinks, **options)
