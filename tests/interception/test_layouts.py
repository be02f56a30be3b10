"""Each layout in a region and in a profile, beside the same job outside, and by its sockets."""

from typing import NamedTuple

import pytest
import torch
from pytest import approx  # noqa: PT013

import qcomm
from tests.collectives.truth import assert_identical, relative_error
from tests.integrations.models import INT8_ERROR
from tests.interception import wire
from tests.interception.jobs import JOBS, WIDTH

pytestmark = [pytest.mark.on_cpu, wire.needs_counters]

MODEL = 4 * 4 * (WIDTH + 1) * WIDTH  # bytes
# The bytes between the two nodes that stay exact. ZeRO broadcasts each weight once. FSDP gathers
# them for forward and for backward, round a ring of W ranks that crosses twice.
EXACT = {"zero": MODEL, "fsdp1": 2 * 2 * MODEL // 2, "fsdp2": 2 * 2 * MODEL * 3 // 4}
FOUR_RANKS = ("ddp", "fsdp2", "hsdp", "1f1b")

DDP, REGION = 'qcomm.compress_ddp(model, "rot6")', 'with qcomm.compress("rot8"):'
GATHERS = 'with qcomm.compress("rot8", group, also=("all_gather",)):  # world: 2 ranks on 2 nodes'
SENDS = 'with qcomm.compress("rot8", group, also=("send",)):  # world: {} ranks on 2 nodes'
LINES = {
    "ddp": [DDP],
    "zero": [DDP],
    "fsdp1": [GATHERS],
    "fsdp2": ['qcomm.compress_fsdp(model, "rot6", param_format="rot8")'],
    "hsdp": ['qcomm.compress_fsdp(model, "rot6")'],  # whose gathers stay inside a node
    "tensor": [REGION],
    "sequence": [GATHERS],
    "gpipe": [SENDS.format(2)],
    "1f1b": [SENDS.format(4)],
    "row": [DDP, GATHERS],
}


class Measured(NamedTuple):
    result: torch.Tensor
    counted: object
    report: dict
    foreseen: int  # bytes between nodes, in int8


def _measured(step):
    with wire.counting() as counted, qcomm.profile(show=False) as traffic:
        result = step()
    return Measured(result, counted, traffic.to_dict(), traffic.estimate("int8", 1).bytes_after)


def _run(rank, world, name):
    step, options = JOBS[name](rank, world)
    step()  # DDP makes its buckets anew, and pipelines swap shapes
    twin, profiled = step(), _measured(step)
    with qcomm.compress("int8", **options):
        step()  # qcomm's groups connect
        compressed = _measured(step)
    assert torch.equal(profiled.result, twin), "the profile changed the run"
    assert torch.equal(step(), twin), "the region outlasted its block"
    return profiled, compressed


@pytest.mark.parametrize("name", JOBS)
def test_layout(ranks, name):
    if name == "row-wise":
        pytest.importorskip("torchrec")
    results = ranks("aabb" if name in FOUR_RANKS else "ab").run(_run, name)

    # That bound is for two roundings. With four layers' weights, or three sends each way, a
    # gradient meets up to eight, whose squares add up.
    bound = INT8_ERROR * (2 if name.endswith(("weights", "1f1b")) else 1)
    for plain, compressed in results:
        assert 0 < relative_error(compressed.result, plain.result) < bound
    if name in ("ddp", "zero"):
        assert_identical([compressed.result for _, compressed in results])

    plain, compressed = results[0]
    before, after = (sum(each.counted.leaving.values()) - EXACT.get(name, 0) for each in results[0])
    assert before / after >= 2.9

    for _, counted, report, _ in results[0]:
        assert sum(node["bytes"] for node in report["nodes"]) == approx(counted.total, rel=0.05)
        assert report["bytes_between_nodes"] == approx(max(counted.leaving.values()), rel=0.05)
    assert plain.report["estimates"][0]["lines"] == LINES[name.partition("-")[0]]
    assert any(row["note"] == "by a region, as int8" for row in compressed.report["rows"])
    if name not in ("fsdp1", "fsdp2"):  # whose regions leave out the gathers that it counts on
        assert plain.foreseen == approx(max(compressed.counted.leaving.values()), rel=0.05)
