"""Each layout in a region and in a profile, beside the same job outside, and by its sockets."""

from typing import NamedTuple

import pytest
import torch
from pytest import approx  # noqa: PT013

import qcomm
from qcomm.harness.layouts import LAYOUTS, Size
from tests.collectives.truth import assert_identical, relative_error
from tests.integrations.models import INT8_ERROR
from tests.interception import wire

pytestmark = [pytest.mark.on_cpu, wire.needs_counters]

SIZE = Size(width=256, rows=128)
MODEL = 4 * 4 * (SIZE.width + 1) * SIZE.width  # bytes

DDP, REGION = 'qcomm.compress_ddp(model, "rot6")', 'with qcomm.compress("rot8"):'
FSDP2 = 'qcomm.compress_fsdp(model, "rot6", param_format="rot8")'
GATHERS = 'with qcomm.compress("rot8", group, also=("all_gather",)):  # world: 2 ranks on 2 nodes'
SENDS = 'with qcomm.compress("rot8", group, also=("send",)):  # world: {} ranks on 2 nodes'


class Case(NamedTuple):
    layout: str
    lines: list[str]  # that a profile names
    nodes: str = "ab"
    exact: int = 0  # bytes between the nodes that must stay so
    sums_only: bool = False
    compiled: bool = False
    roundings: int = 2  # that a gradient meets, at most


# ZeRO broadcasts each weight once. FSDP gathers them twice, round a ring that crosses twice.
CASES = {
    "ddp": Case("DDP", [DDP], "aabb"),
    "zero": Case("ZeRO", [DDP], exact=MODEL),
    "fsdp1": Case("FSDP1", [GATHERS], exact=4 * MODEL // 2, sums_only=True),
    "fsdp1-weights": Case("FSDP1", [GATHERS], roundings=8),
    "fsdp2": Case("FSDP2", [FSDP2], "aabb", exact=4 * MODEL * 3 // 4, sums_only=True),
    "fsdp2-weights": Case("FSDP2", [FSDP2], roundings=8),
    "hsdp": Case("HSDP", ['qcomm.compress_fsdp(model, "rot6")'], "aabb"),
    "tensor": Case("Tensor parallel", [REGION]),
    "tensor-compiled": Case("Tensor parallel", [REGION], compiled=True),
    "sequence": Case("Sequence parallel", [GATHERS]),
    "sequence-compiled": Case("Sequence parallel", [GATHERS], compiled=True),
    "gpipe": Case("GPipe", [SENDS.format(2)]),
    "1f1b": Case("1F1B", [SENDS.format(4)], "aabb", roundings=6),
    "row-wise": Case("TorchRec row-wise", [DDP, GATHERS]),
}


class Measured(NamedTuple):
    result: torch.Tensor
    counted: object
    report: dict
    foreseen: int  # bytes between nodes, in int8


def _flat(step):
    return torch.cat([each.flatten() for each in step()])


def _measured(step):
    with wire.counting() as counted, qcomm.profile(show=False) as traffic:
        result = _flat(step)
    return Measured(result, counted, traffic.to_dict(), traffic.estimate("int8", 1).bytes_after)


def _run(rank, world, case):
    step, _, group, also = LAYOUTS[case.layout](SIZE, **{"compiled": True} if case.compiled else {})
    _flat(step)  # DDP makes its buckets anew, and pipelines swap shapes
    twin, profiled = _flat(step), _measured(step)
    with qcomm.compress("int8", group, also=() if case.sums_only else also):
        _flat(step)  # qcomm's groups connect
        compressed = _measured(step)
    assert torch.equal(profiled.result, twin), "the profile changed the run"
    assert torch.equal(_flat(step), twin), "the region outlasted its block"
    return profiled, compressed


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_layout(ranks, case):
    if "TorchRec" in case.layout:
        pytest.importorskip("torchrec")
    results = ranks(case.nodes).run(_run, case)

    bound = INT8_ERROR * (case.roundings / 2) ** 0.5  # that is for two, and their squares add up
    for plain, compressed in results:
        assert 0 < relative_error(compressed.result, plain.result) < bound
    if case.lines == [DDP]:
        assert_identical([compressed.result for _, compressed in results])

    plain, compressed = results[0]
    before, after = (sum(each.counted.leaving.values()) - case.exact for each in results[0])
    assert before / after >= 2.9

    for _, counted, report, _ in results[0]:
        assert sum(node["bytes"] for node in report["nodes"]) == approx(counted.total, rel=0.05)
        assert report["bytes_between_nodes"] == approx(max(counted.leaving.values()), rel=0.05)
    assert plain.report["estimates"][0]["lines"] == case.lines
    assert any(row["note"] == "by a region, as int8" for row in compressed.report["rows"])
    if not case.sums_only:
        assert plain.foreseen == approx(max(compressed.counted.leaving.values()), rel=0.05)
