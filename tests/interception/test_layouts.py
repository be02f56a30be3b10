"""Each layout in a region and in a profile, beside the same job outside, and by its sockets."""

from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from pytest import approx  # noqa: PT013

import qcomm
from devtools.layouts import LAYOUTS, Size
from tests.collectives.truth import assert_identical, relative_error
from tests.integrations.models import INT8_ERROR
from tests.interception import wire
from tests.interception.jobs import compressing_nothing

pytestmark = [pytest.mark.on_cpu, wire.needs_counters]

SIZE = Size(width=256, rows=128)
MODEL = 4 * 4 * (SIZE.width + 1) * SIZE.width  # bytes

DDP, FSDP2 = "qcomm.compress_ddp(model)", "qcomm.compress_fsdp(model)"
REGION = 'with qcomm.compress("rot8"):'


class Case(NamedTuple):
    layout: str
    lines: list[str]  # that a profile names
    nodes: str = "ab"
    exact: int = 0  # bytes between the nodes that must stay so
    compiled: bool = False
    is_foreseen: bool = True  # or else the region rounds activations too
    unsent: float = 0  # bytes of weights that the hook saves a node, and a region does not


# ZeRO broadcasts each weight once. FSDP gathers them twice, round a ring that crosses twice.
CASES = {
    "ddp": Case("DDP", [DDP], "aabb"),
    "zero": Case("ZeRO", [DDP], exact=MODEL),
    "fsdp1": Case("FSDP1", [REGION], exact=4 * MODEL // 2),
    "fsdp2": Case(
        "FSDP2", [FSDP2], "aabb", exact=4 * MODEL * 3 // 4, unsent=MODEL * (3 / 2 - 19.5 / 32 / 2)
    ),
    "hsdp": Case("HSDP", [FSDP2], "aabb"),
    "tensor": Case("Tensor parallel", [REGION], is_foreseen=False),
    "tensor-compiled": Case("Tensor parallel", [REGION], compiled=True, is_foreseen=False),
    "sequence": Case("Sequence parallel", [REGION], is_foreseen=False),
    "sequence-compiled": Case("Sequence parallel", [REGION], compiled=True, is_foreseen=False),
}


class Measured(NamedTuple):
    result: torch.Tensor
    counted: object
    report: dict
    foreseen: int  # bytes between nodes, in int8


def _flat(step):
    return torch.cat([each.flatten() for each in step()])


def _measured(step):
    with wire.counting() as counted, qcomm.profile(show=False, gbits=1) as traffic:
        result = _flat(step)
    return Measured(result, counted, traffic.to_dict(), traffic.estimate("int8", 1).bytes_after)


def _run(rank, world, case):
    step, _, layers = LAYOUTS[case.layout](SIZE, **{"compiled": True} if case.compiled else {})
    _flat(step)  # DDP makes its buckets anew, and pipelines swap shapes
    twin, profiled = _flat(step), _measured(step)
    also = [] if case.is_foreseen else ["all_gather"]
    with qcomm.compress("int8", layers=layers, also=also):
        _flat(step)  # qcomm's groups connect
        compressed = _measured(step)
    assert torch.equal(profiled.result, twin), "the profile changed the run"
    assert torch.equal(_flat(step), twin), "the region outlasted its block"
    return profiled, compressed


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_layout(ranks, case):
    results = ranks(case.nodes).run(_run, case)

    for plain, compressed in results:
        assert 0 < relative_error(compressed.result, plain.result) < INT8_ERROR
    if case.layout in ("DDP", "ZeRO"):
        assert_identical([compressed.result for _, compressed in results])

    plain, compressed = results[0]
    before, after = (sum(each.counted.leaving.values()) - case.exact for each in results[0])
    assert before / after >= 2.9

    for _, counted, report, _ in results[0]:
        assert sum(node["bytes"] for node in report["nodes"]) == approx(counted.total, rel=0.05)
        assert report["bytes_between_nodes"] == approx(max(counted.leaving.values()), rel=0.05)
    assert case.compiled or plain.report["estimates"][0]["lines"] == case.lines
    assert any(row["note"] == "by a region, as int8" for row in compressed.report["rows"])
    if case.is_foreseen:
        most = max(compressed.counted.leaving.values())
        assert plain.foreseen == approx(most - case.unsent, rel=0.05)


def _gathering_losslessly(rank, world, layout):
    step, found = LAYOUTS[layout](SIZE)[0], []
    for also in ([], ["all_gather"]):
        with qcomm.compress("int8", also=also):
            _flat(step)
            found.append(_measured(step))
    assert torch.equal(found[0].result, found[1].result)
    return [sum(each.counted.leaving.values()) for each in found]


@pytest.mark.parametrize("name", ["fsdp1", "fsdp2"])
def test_sharded_weights_are_gathered_losslessly(ranks, name):
    case = CASES[name]
    plain, lossless = ranks(case.nodes).run(_gathering_losslessly, case.layout)[0]
    assert plain - lossless > case.exact / 10  # fp32 loses about 5 of its 8 bits of exponent


def _pipeline(rank, world, layout):
    step, module, _ = LAYOUTS[layout](SIZE)
    twin = _flat(step)
    region = qcomm.compress("int8", dist.group.WORLD, layers=[module], also=["send"])
    with compressing_nothing(region):
        measured = _measured(step)
    assert torch.equal(measured.result, twin)
    return measured


@pytest.mark.parametrize(("layout", "nodes"), [("GPipe", "ab"), ("1F1B", "aabb")])
def test_a_pipeline_stays_exact(ranks, layout, nodes):
    _, counted, report, _ = ranks(nodes).run(_pipeline, layout)[0]
    assert report["bytes_between_nodes"] == approx(max(counted.leaving.values()), rel=0.05)
    assert report["estimates"][0]["lines"] == []


def test_torchrecs_dense_part_is_compressed_and_its_tables_stay_exact(ranks):
    pytest.importorskip("torchrec")
    plain, compressed = ranks("ab").run(_run, Case("TorchRec row-wise", []))[0]
    assert torch.equal(compressed.result, plain.result)
    assert plain.report["estimates"][0]["lines"] == [DDP]
    assert plain.foreseen == approx(max(compressed.counted.leaving.values()), rel=0.05)
