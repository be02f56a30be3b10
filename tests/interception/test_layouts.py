"""Each layout in a region and in a profile, beside the same job outside, and by its sockets."""

import pytest
import torch

import qcomm
from tests.collectives.truth import assert_identical, relative_error
from tests.integrations.models import INT8_ERROR
from tests.interception import wire
from tests.interception.jobs import JOBS, WIDTH

pytestmark = [pytest.mark.on_cpu, wire.needs_counters]

MODEL = 4 * 4 * (WIDTH + 1) * WIDTH  # bytes
# What must stay exact, in bytes from all W ranks together. ZeRO broadcasts every weight once. FSDP
# gathers them for forward and again for backward, and under HSDP does so in each of 2 replicas.
EXACT = {
    "zero": lambda world: (world - 1) * MODEL,
    "fsdp1": lambda world: 2 * (world - 1) * MODEL,
    "fsdp2": lambda world: 2 * (world - 1) * MODEL,
    "hsdp": lambda world: 2 * (world - 2) * MODEL,
}


def _measured(step):
    with wire.counting() as counted, qcomm.profile(show=False) as traffic:
        result = step()
    return result, counted, traffic.to_dict()


def _run(rank, world, name):
    step, options = JOBS[name](rank, world)
    step()  # DDP makes its buckets anew, and pipelines swap shapes
    plain, region = step(), qcomm.compress("int8", **options)
    profiled = _measured(step)
    with region:
        step()  # qcomm's groups connect
        compressed = _measured(step)
    return plain, profiled, compressed, step()


@pytest.fixture(scope="module")
def results():
    return {}


@pytest.fixture(params=JOBS)
def run(request, ranks, results):
    """The name of a job, and each rank's results. It has two nodes, of two ranks or one."""
    name = request.param
    if name == "row-wise":
        pytest.importorskip("torchrec")
    if name not in results:
        layout = "aabb" if name in ("ddp", "fsdp2", "hsdp", "1f1b") else "ab"
        results[name] = ranks(layout).run(_run, name)
    return name, results[name]


def test_it_is_near_its_twin_inside_and_exact_outside(run):
    name, ranks = run
    for plain, _, (rounded, *_), afterwards in ranks:
        # Up to four weights or activations are rounded on a gradient's way, each way.
        roundings = 8 if name.endswith(("weights", "1f1b")) else 2
        assert 0 < relative_error(rounded, plain) < INT8_ERROR * (roundings / 2) ** 0.5
        assert torch.equal(afterwards, plain)
    if name in ("ddp", "zero"):
        assert_identical([compressed[0] for _, _, compressed, _ in ranks])


def test_what_it_compresses_shrinks(run):
    name, ranks = run
    _, (_, plain, _), (_, compressed, _), _ = ranks[0]
    before, after = (sum(each.leaving.values()) for each in (plain, compressed))
    exact = EXACT.get(name, lambda _: 0)(len(ranks))
    if name == "hsdp":  # whose gathers stay inside a node
        exact = 0
    elif name == "fsdp2":  # half of a ring's four links cross
        exact //= 2
    assert (before - exact) / (after - exact) >= 2.9


def test_a_profile_changes_no_bit_and_counts_what_the_sockets_do(run):
    _, ranks = run
    for plain, (profiled, *_), *_ in ranks:
        assert torch.equal(profiled, plain)
    for _, counted, report in ranks[0][1:3]:
        assert sum(node["bytes"] for node in report["nodes"]) == pytest.approx(counted.total, rel=0.05)
        assert report["bytes_between_nodes"] == pytest.approx(max(counted.leaving.values()), rel=0.05)


def test_a_profile_foresees_the_bytes_and_names_the_line(run):
    name, ranks = run
    _, (*_, report), (_, compressed, later), _ = ranks[0]
    (line, *_), kind = report["estimates"][0]["lines"], name.partition("-")[0]
    expected = {
        "ddp": 'qcomm.compress_ddp(model, "rot6")',
        "zero": 'qcomm.compress_ddp(model, "rot6")',
        "fsdp2": 'qcomm.compress_fsdp(model, "rot6", param_format="rot8")',
        "hsdp": 'qcomm.compress_fsdp(model, "rot6")',
        "tensor": 'with qcomm.compress("rot8"):',
    }
    also = "send" if kind in ("gpipe", "1f1b") else "all_gather"
    if kind == "row":
        line = report["estimates"][0]["lines"][-1]
    assert line.startswith(expected.get(kind, f'with qcomm.compress("rot8", group, also=("{also}",))'))
    assert any(row["note"] == "by a region, as int8" for row in later["rows"])
