"""Error feedback and saved state, for DDP and FSDP2 alike."""

import io
import math

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import qcomm
from tests.collectives.truth import data, relative_error
from tests.integrations.models import Several, flat_gradients, fsdp_mesh, own_record, still_owed
from tests.ranks import device

SIZE = 384  # whole groups on each of 2, 3 or 4 ranks
WRAPPERS = [
    ("ddp", 3),
    ("by-hand", 2),
    ("two-levels", 4),
    ("fsdp", 2),
    ("ddp", "abab"),
    ("fsdp", "abab"),
    ("hsdp", 4),
    ("hsdp", "aabb"),
]
wrappers = pytest.mark.parametrize(("kind", "world"), WRAPPERS)


def _count(layout):
    return layout if isinstance(layout, int) else len(layout)


def _wrap(kind, world, count=4, size=SIZE, format="mx4", error_feedback=True, **options):
    model, options = Several(count, size), {"error_feedback": error_feedback, **options}
    if kind in ("fsdp", "hsdp"):
        fully_shard(model, mesh=fsdp_mesh(world) if kind == "fsdp" else fsdp_mesh(2, 2))
        return model, qcomm.compress_fsdp(model, format, **options)
    model = DDP(model, bucket_cap_mb=2 * SIZE * 4 / 2**20)
    if kind == "by-hand":
        state = qcomm.HookState(format, **options)
        model.register_comm_hook(state, qcomm.allreduce_hook)
        return model, state
    mesh = init_device_mesh(device().type, (2, 2)) if kind == "two-levels" else None
    return model, qcomm.compress_ddp(model, format, group=mesh, **options)


def _step(model, rows, order=(2, 0, 3, 1), scale=lambda loss: loss):
    """Give parameter i the gradient `rows[i]`, and return what arrives."""
    model.zero_grad()
    scale(model({index: rows[index] for index in order})).backward()
    return flat_gradients(model).view(len(order), -1)


def _owed(state):
    return torch.stack([owed for _, owed in sorted(still_owed(state.state_dict()).items())])


def _conserve(rank, world, kind):
    model, state = _wrap(kind, world)
    sizes = torch.tensor([1000, 0.001, 1000, 0.001], device=device())[:, None]
    given = arrived = 0
    for step in range(6):  # DDP rebuilds its buckets after the first
        parts = [sizes * (part + step) for part in data(world, 4, SIZE)]
        given = given + sum(part.double() for part in parts) / world
        arrived = arrived + _step(model, parts[rank]).double()
    return (given - arrived) / sizes, _owed(state) / sizes.cpu()


@wrappers
def test_nothing_is_lost_and_no_residual_reaches_another_parameter(ranks, kind, world):
    missing, owed = zip(*ranks(world).run(_conserve, kind), strict=True)
    assert missing[0].abs().max() > 0.1
    # Each of 6 steps makes a few fp32 roundings of values under 16, which are 1e-6 apart.
    torch.testing.assert_close(sum(owed), missing[0], rtol=0, atol=3e-5)


def _mean_error(rank, world, kind, feedback):
    model, _ = _wrap(kind, world, error_feedback=feedback)
    parts = data(world, 4, SIZE)
    mean = sum(_step(model, parts[rank]) for _ in range(20)) / 20
    return relative_error(mean, sum(parts) / world)


@wrappers
def test_the_error_of_a_steady_gradient_averages_out(ranks, kind, world):
    without, with_feedback = (ranks(world).run(_mean_error, kind, on)[0] for on in (False, True))
    assert with_feedback < without / 10  # one step's error, spread over 20


def _overflow(rank, world, kind):
    model, _ = _wrap(kind, world)
    finite = []
    for step in range(7):
        rows = data(world, 4, SIZE)[rank]
        if (step, rank) == (3, 1):
            rows[2, 40] = math.inf
        finite.append(bool(_step(model, rows).isfinite().all()))
    return finite


@wrappers
def test_an_overflow_spoils_one_step_only(ranks, kind, world):
    assert ranks(world).run(_overflow, kind) == [[step != 3 for step in range(7)]] * _count(world)


def _change_scale(rank, world, kind):
    scaler = torch.amp.GradScaler(device().type, init_scale=2.0**16)
    (scaled, _), (plain, _) = _wrap(kind, world, grad_scaler=scaler), _wrap(kind, world)
    rows = data(world, 4, SIZE)[rank]
    for step in range(5):
        unscaled = _step(scaled, rows, scale=scaler.scale) / scaler.get_scale()
        assert torch.equal(unscaled, _step(plain, rows))  # MX4 commutes with powers of two
        if step == 2:
            scaler.update(2.0**8)


@wrappers
def test_a_change_of_loss_scale_changes_nothing(ranks, kind, world):
    ranks(world).run(_change_scale, kind)


def _through_a_file(state):
    file = io.BytesIO()
    torch.save(state.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def _resume(rank, world, kind):
    def run(model, steps):
        return torch.stack([_step(model, data(world, 4, SIZE)[rank] + step) for step in steps])

    model, state = _wrap(kind, world)
    run(model, range(3))
    saved, snapshot = _through_a_file(state), state.state_dict()
    expected, counters = run(model, range(3, 6)), (state.bytes_sent, state.bytes_saved)

    for source in (saved, snapshot, snapshot):  # neither running nor loading changes a snapshot
        state.load_state_dict(source)
        assert torch.equal(run(model, range(3, 6)), expected)
        assert (state.bytes_sent, state.bytes_saved) == counters

    model, state = _wrap(kind, world)  # which starts with other buckets
    state.load_state_dict(saved)
    assert torch.equal(run(model, range(3, 6)), expected)


@wrappers
def test_resuming_is_exact(ranks, kind, world):
    ranks(world).run(_resume, kind)


def _generators():
    on_gpu = [] if device().type == "cpu" else [torch.cuda.get_rng_state()]
    return torch.cat([torch.get_rng_state(), *on_gpu])


def _noise(rank, world, kind):
    model, state = _wrap(kind, world, format="mx4:stochastic_casting=true", error_feedback=False)
    rows, generator = data(world, 4, SIZE)[rank], _generators()
    for _ in range(2):
        _step(model, rows)
    saved = _through_a_file(state)
    steps = [_step(model, rows) for _ in range(2)]
    assert torch.equal(_generators(), generator)  # or dropout would shift
    assert not torch.equal(*steps)

    model, state = _wrap(kind, world, format="mx4:stochastic_casting=true", error_feedback=False)
    state.load_state_dict(saved)
    assert all(torch.equal(_step(model, rows), step) for step in steps)


@wrappers
def test_noise_is_the_states_own_and_resumes_with_it(ranks, kind, world):
    ranks(world).run(_noise, kind)


def _kept(rank, world, kind):
    model, state = _wrap(kind, world)
    for _ in range(3):
        _step(model, data(world, 4, SIZE)[rank])
    return own_record(state.state_dict())["residual_count"] / (4 * SIZE)


@pytest.mark.parametrize(("kind", "share"), [("ddp", 3 / 4), ("fsdp", 1 / 2), ("hsdp", 3 / 4)])
def test_a_rank_keeps_residuals_only_for_its_share(ranks, kind, share):
    # It rounds half of its node's sum, and in an all-reduce half of that again.
    assert ranks("aabb").run(_kept, kind) == [share] * 4


def _version_1(rank, world, kind):
    rows = 2 if kind == "fsdp" else 1
    model, state = _wrap(kind, world, count=1, size=64, format="fp32")
    owned = [] if kind == "fsdp" else [[16 * rank, 16 * rank + 16]]
    state.load_state_dict(
        {
            "version": 1,
            "kind": {"ddp": "DDP", "fsdp": "FSDP2"}[kind],
            "layout": [2],
            "rank": rank,
            "parameters": {"parts.0.weight": [64]},
            "bytes_sent": 10,
            "bytes_saved": 30,
            "residuals": [
                {
                    "widths": {"parts.0.weight": 64 // rows},
                    "first": torch.full((rows, 64 // rows), 1.0 + rank),
                    "owned": owned,
                    "second": torch.full((16 * len(owned),), 0.25),
                }
            ],
        }
    )
    assert (state.bytes_sent, state.bytes_saved) == (10, 30)
    return _step(model, torch.zeros(1, 64, device=device()), [0])[0].tolist()


@pytest.mark.parametrize(
    ("kind", "expected"), [("ddp", [1.75] * 32 + [1.5] * 32), ("fsdp", [1.5] * 64)]
)
def test_a_state_of_version_1_keeps_loading(ranks, kind, expected):
    assert ranks(2).run(_version_1, kind) == [expected] * 2


def _come_and_go(rank, world):
    model, _ = _wrap("fsdp", world, count=2)
    rows = torch.tensor([1000, 0.001], device=device())[:, None] * data(world, 2, SIZE)[0]
    for index in (0, 1, 0, 1):  # the same length goes each time
        assert (
            relative_error(_step(model, rows, [index])[0], rows[index]) < 0.25
        )  # 2 errors of 19 dB


def test_fsdp_residuals_follow_parameters_that_get_no_gradient(ranks):
    ranks(2).run(_come_and_go)
