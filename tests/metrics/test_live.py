"""The monitor in DDP and FSDP2 runs on real ranks."""

import ast
import math
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import qcomm
from tests.collectives.truth import balanced
from tests.metrics.truth import assert_describes, decoded

# Each half of each parameter is whole groups, so no group depends on how buckets are laid out.
SHAPES = {"small": (64,), "large": (600, 1024)}

both = pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])


class Weights(nn.Module):
    """A model whose gradients are its input."""

    def __init__(self, shapes):
        super().__init__()
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.zeros(shape)))

    def forward(self, **gradients):
        return sum((getattr(self, name) * gradient).sum() for name, gradient in gradients.items())


def _gradients(rank, step):
    generator = torch.Generator().manual_seed(100 * step + rank)
    small, large = (torch.randn(shape, generator=generator) for shape in SHAPES.values())
    # All of a parameter's values then have one unit, which changes no rounding.
    return {"small": 1024 * balanced([small])[0], "large": large / 8}


def _compressed(wrapper, format, shapes=SHAPES, **options):
    model = Weights(shapes)
    if wrapper == "ddp":
        model = DistributedDataParallel(model, bucket_cap_mb=1)
        return model, qcomm.compress_ddp(model, format, **options)
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    return model, qcomm.compress_fsdp(model, format, **options)


def _train(model, rank, steps):
    for step in range(steps):
        model(**_gradients(rank, step)).backward()
        yield [getattr(p.grad, "_local_tensor", p.grad).clone() for p in model.parameters()]
        model.zero_grad()


def _samples(rank, world, wrapper):
    samples = []
    model, state = _compressed(wrapper, "mx4", monitor=qcomm.Monitor(samples.append, every=2))
    counts = []  # after forward, since a monitor leaves out the weights
    model.register_forward_hook(lambda *_: counts.append((state.bytes_sent, state.bytes_saved)))
    list(_train(model, rank, 4))
    return samples, state.bytes_sent - counts[-1][0], state.bytes_saved - counts[-1][1]


@both
def test_each_parameter_gets_the_error_of_what_its_rank_sent(ranks, wrapper):
    for rank, (samples, sent, saved) in enumerate(ranks(2).run(_samples, wrapper)):
        assert [sample.step for sample in samples] == [0, 2]
        for sample in samples:
            assert set(sample.parameters) == set(SHAPES)
            for name, gradient in _gradients(rank, sample.step).items():
                report = sample.parameters[name]
                assert_describes(report, gradient, decoded(gradient, "mx4"))
                # A bucket's padding, of under one group in each slice, is shared out.
                phases = 2 if wrapper == "ddp" else 1
                own = phases * qcomm.encoded_size(gradient.numel() // 2, "mx4")
                exponents = 600 + 1024 + 66  # of both parameters, which may share a bucket
                assert own <= report.bytes_sent <= own + 4 * phases * 17 + exponents
        assert (sample.total.bytes_sent, sample.total.bytes_saved) == (sent, saved)


def _unchanged(rank, world, wrapper):
    def run(monitor):
        torch.manual_seed(rank)
        format = "mx4:stochastic_casting=true"
        model, state = _compressed(wrapper, format, error_feedback=True, monitor=monitor)
        gradients = [g.view(torch.int32) for step in _train(model, rank, 3) for g in step]
        return [*gradients, torch.get_rng_state(), torch.tensor(state.bytes_sent)]

    samples = []
    watcher = qcomm.Monitor(lambda sample: 1 / 0, samples.append, every=1, min_snr_db=99)
    plain = run(None)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "qcomm.Monitor")
        watched = run(watcher if rank == 1 else None)
    return all(map(torch.equal, plain, watched)), len(samples)


@both
def test_one_ranks_monitor_changes_no_bit_even_if_its_sink_raises(ranks, wrapper):
    assert ranks(2).run(_unchanged, wrapper) == [(True, 0), (True, 3)]


def _overflow(rank, world, wrapper):
    shapes = {"table": (2**16,), "small": (64,)}  # a vector so long is not balanced
    model, _ = _compressed(wrapper, "fp16", shapes, monitor=qcomm.Monitor(every=1))
    gradients = {name: torch.ones(shape) for name, shape in shapes.items()}
    gradients["small"][:16] *= 1e9
    gradients["table"][: 2**14] *= 1e9 if rank == 0 else 1
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(3):
            model(**gradients).backward()
            model.zero_grad()
    return [str(each.message) for each in caught if "qcomm" in str(each.message)]


@both
def test_the_rank_that_overflows_warns_once_and_names_the_parameter(ranks, wrapper):
    (warning,), others = ranks(2).run(_overflow, wrapper)
    assert "overflowed the format in 'table' (25% of its values)." in warning
    assert not others


def _unused(rank, world):
    samples = []
    model = DistributedDataParallel(Weights(SHAPES), find_unused_parameters=True)
    monitor = qcomm.Monitor(samples.append, every=1)
    qcomm.compress_ddp(model, {0: "rot4", 2: "fp32"}, error_feedback=True, monitor=monitor)
    optimizer = torch.optim.SGD(model.parameters())
    with warnings.catch_warnings(record=True, action="always") as caught:
        for step in range(3):
            gradients = _gradients(rank, step)
            if rank and step:
                del gradients["small"]
            model(**gradients).backward()
            optimizer.step()
            optimizer.zero_grad()
    return samples, [str(each.message) for each in caught if "qcomm" in str(each.message)]


def test_error_feedback_causes_no_warning_for_a_parameter_that_a_rank_did_not_use(ranks):
    samples, warned = ranks(2).run(_unused)[1]
    assert not warned
    held, repaid = (sample.parameters["small"] for sample in samples[1:])
    assert (held.max_abs_error, held.snr_db) == (0, math.inf)
    assert repaid.max_abs_error > 0  # fp32 sends the residual, even with no gradient
    assert math.isnan(repaid.snr_db)


def _accumulate(rank, world):
    monitor = qcomm.Monitor(every=1)
    model, _ = _compressed("ddp", "mx4", monitor=monitor)
    with model.no_sync():
        model(**_gradients(rank, 0)).backward()
    model(**_gradients(rank, 0)).backward()
    model(**_gradients(rank, 1)).backward()  # a second backward pass in the same step
    return monitor.latest


def test_accumulated_gradients_are_one_step(ranks):
    sample = ranks(2).run(_accumulate)[0]
    total = 2 * _gradients(0, 0)["small"]
    assert sample.step == 0
    assert_describes(sample.parameters["small"], total, decoded(total, "mx4"))


def _write_events(rank, world, folder):
    from torch.utils.tensorboard import SummaryWriter

    samples = []
    with SummaryWriter(f"{folder}/{rank}") as writer:
        monitor = qcomm.Monitor(writer, samples.append, every=2)
        list(_train(_compressed("ddp", "mx4", monitor=monitor)[0], rank, 3))
    return samples


def test_a_tensorboard_event_file_holds_the_samples(ranks, tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    samples = ranks(2).run(_write_events, tmp_path)[1]
    events = reader.EventAccumulator(str(tmp_path / "1")).Reload()
    for field in ("snr_db", "max_abs_error", "underflow_ratio", "bytes_sent", "bytes_saved"):
        tags = {f"qcomm_{field}/{name}": [s.parameters[name] for s in samples] for name in SHAPES}
        for tag, reports in {f"qcomm/{field}": [s.total for s in samples], **tags}.items():
            stored = torch.tensor([getattr(report, field) for report in reports]).float().tolist()
            assert [(e.step, e.value) for e in events.Scalars(tag)] == [
                (0, stored[0]),
                (2, stored[1]),
            ]


def _twice_rounded(rank, world, overrides):
    monitor = qcomm.Monitor(every=1, min_snr_db=20)
    options = {"gather_format": "rot2", "overrides": overrides, "monitor": monitor}
    model, _ = _compressed("ddp", "rot5", **options)
    with warnings.catch_warnings(record=True, action="always") as caught:
        (arrived,) = _train(model, rank, 1)
    return monitor.latest, arrived, [str(each.message) for each in caught]


def _snr_db(exact, rounded):
    return float(20 * (exact.double().norm() / (rounded - exact).double().norm()).log10())


def test_the_second_rounding_is_measured_and_its_advice_can_be_pasted(ranks):
    samples, (arrived, _), warned = zip(*ranks(2).run(_twice_rounded, None), strict=True)
    for name, got in zip(SHAPES, arrived, strict=True):
        sent = [_gradients(rank, 0)[name] for rank in range(2)]
        mean = sum(decoded(each, "rot5:keep_zeros=true").view_as(each) for each in sent) / 2
        reports = [s.second_parameters[name] for s in samples if name in s.second_parameters]
        assert sum(report.numel for report in reports) == mean.numel()
        error = sum(report.mean_abs_error * report.numel for report in reports)
        assert error == pytest.approx(float((got - mean).double().abs().sum()))
    first, second = (torch.cat([x.flatten() for x in _gradients(r, 0).values()]) for r in range(2))
    once = torch.cat([decoded(x, "rot5:keep_zeros=true") for x in _gradients(0, 0).values()])
    twice = torch.cat([x.flatten() for x in arrived])
    assert samples[0].snr_db == pytest.approx(_snr_db(first, once), abs=0.01)
    assert samples[0].combined_snr_db == pytest.approx(
        _snr_db((first + second) / 2, twice), abs=0.1
    )

    (message,) = warned[0]
    assert f"'large' ({_snr_db(mean, got):.1f} dB in the second rounding)" in message
    pasted = ast.literal_eval(message.partition("overrides=")[2])
    assert pasted == samples[0].overrides
    assert pasted["large"] == "rot5"  # rot4 would do, but is narrower than the first rounding
    overrides = samples[0].overrides | samples[1].overrides
    for sample, _, messages in ranks(2).run(_twice_rounded, overrides):
        assert (sample.overrides, messages) == ({}, [])
