"""Imports point down the layers of docs/architecture.md, and the public names are all listed."""

import ast
import inspect

import pytest

import qcomm
from tests.programs import ROOT

LAYERS = [
    {"__main__"},
    {"cli"},
    {"__init__"},
    {"integrations"},
    {"collectives"},
    {"quantize_comm", "quantize_utils", "quantize", "split_embedding_configs"},
    {"metrics"},
    {"functional", "casts", "mx", "norm"},
    {"ops"},
    {"backends"},
    {"ref", "cpu", "triton"},
    {"formats", "checks"},
]
DEPTH = {place: depth for depth, layer in enumerate(LAYERS) for place in layer}
FILES = sorted(path.relative_to(ROOT / "qcomm") for path in (ROOT / "qcomm").rglob("*.py"))


def imported(file):
    for node in ast.walk(ast.parse((ROOT / "qcomm" / file).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "use absolute imports"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("file", FILES, ids=str)
def test_imports_point_down(file):
    here = file.parts[0].removesuffix(".py")
    for package, *rest in imported(file):
        if package == "qcomm":
            there = rest[0] if rest and rest[0] in DEPTH else "__init__"
            assert DEPTH[there] >= DEPTH[here], there
            assert there == here or there not in ("cpu", "triton"), "only backends.py loads those"
        assert package not in ("numba", "llvmlite") or here == "cpu"
        assert package != "triton" or here == "triton"


def test_all_lists_every_public_name():
    names = {name for name, value in vars(qcomm).items() if not inspect.ismodule(value)}
    modules = {"norm", "quantize_utils"}
    assert {name for name in names if not name.startswith("_")} | modules == set(qcomm.__all__)
