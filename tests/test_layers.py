"""The tree is as docs/architecture.md says, and the public names are all listed."""

import ast
import inspect
import re

import pytest

import qcomm
from tests.programs import ROOT

RE_EXPORTS = {"quantize_comm", "quantize_utils", "quantize", "split_embedding_configs"}
LAYERS = [
    {"__main__"},
    {"cli"},
    {"launcher"},
    {"__init__"},
    {"pickle_paths"},
    {"interception"},
    {"integrations"},
    {"distributed"},
    {"training"},
    {"collectives"},
    {"comm"},
    RE_EXPORTS,
    {"fbgemm"},
    {"metrics"},
    {"norm", "lossless"},
    {"codec"},
    {"cpu", "triton"},
    {"ref"},
    {"formats", "checks", "environment", "_torch"},
]
DEPTH = {place: depth for depth, layer in enumerate(LAYERS) for place in layer}
PACKAGE = ROOT / "qcomm"
FILES = sorted(path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py"))


def place(file):
    return file.parts[0].removesuffix(".py")


def nodes(path):
    return ast.walk(ast.parse(path.read_text()))


def imported(path):
    for node in nodes(path):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "use absolute imports"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("file", FILES, ids=str)
def test_imports_point_down(file):
    here = place(file)
    for package, *rest in imported(PACKAGE / file):
        if package == "qcomm":
            there = rest[0] if rest and rest[0] in DEPTH else "__init__"
            assert DEPTH[there] >= DEPTH[here], there
            if there in ("cpu", "triton"):
                assert there == here, "only backends.py loads those"
            if there in RE_EXPORTS:
                assert here in {"__init__", *RE_EXPORTS}, "import it from qcomm.fbgemm"
        assert package not in ("tests", "benchmarks", "devtools")
        assert package not in ("numba", "llvmlite") or here == "cpu"
        assert package != "triton" or here == "triton"


def test_the_architecture_page_lists_these_layers_in_this_order():
    table = (ROOT / "docs/architecture.md").read_text().split("## ")[1]
    rows = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    listed = [set(re.findall(r"`(\w+)(?:/|\.py)`", row)) for row in rows]
    assert listed == [layer for layer in LAYERS if not layer & {"__main__", "__init__"}]
    assert set(map(place, FILES)) == set(DEPTH)


@pytest.mark.parametrize("file", [file for file in FILES if place(file) in RE_EXPORTS], ids=str)
def test_released_module_names_only_re_export(file):
    _docstring, *statements = ast.parse((PACKAGE / file).read_text()).body
    for node in statements:
        assert isinstance(node, ast.ImportFrom) or ast.unparse(node).startswith("__all__ =")


@pytest.mark.parametrize(
    ("folder", "barred"),
    [("tests", "benchmarks"), ("benchmarks", "tests"), ("devtools", "tests")],
)
def test_tests_and_benchmarks_share_code_through_devtools(folder, barred):
    for path in (ROOT / folder).rglob("*.py"):
        assert all(name[0] != barred for name in imported(path)), path


def test_the_two_compiled_backends_have_matching_files():
    def names(folder):
        return {path.stem for path in (PACKAGE / folder).glob("*.py")}

    assert names("cpu/codec") == names("triton/codec") - {"words"}  # a CPU needs no alignment
    # The CPU has its channels by layout, and needs no wrapper for a launch.
    assert names("cpu/norm") > names("triton/norm") - {"channels", "step"}


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


@pytest.mark.parametrize("file", [file for file in FILES if "_torch" not in place(file)], ids=str)
def test_private_names_that_ruff_lets_through(file):
    """SLF001 misses imports, `getattr`, and names that end in an underscore."""
    for package, *rest in imported(PACKAGE / file):
        assert package != "torch" or not any(map(is_private, rest)), "move it to qcomm/_torch/"
    for node in nodes(PACKAGE / file):
        if isinstance(node, ast.Attribute) and node.attr.endswith("_"):
            assert not is_private(node.attr), "move it to qcomm/_torch/"
        if isinstance(node, ast.Call) and re.fullmatch("(get|has|set)attr", ast.unparse(node.func)):
            name = node.args[1]
            if isinstance(name, ast.Constant):
                assert not is_private(name.value), "move it to qcomm/_torch/"


def test_all_lists_every_public_name():
    names = {name for name, value in vars(qcomm).items() if not inspect.ismodule(value)}
    modules = {"lossless", "norm", "quantize_utils"}
    assert {name for name in names if not name.startswith("_")} | modules == set(qcomm.__all__)
