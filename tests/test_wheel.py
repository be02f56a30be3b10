"""The wheel holds the whole package, and none of the tests, benchmarks or development tools."""

import shutil
import zipfile

import pytest

from tests.programs import ROOT, python

pytest.importorskip("setuptools", minversion="70.1", reason="an older one cannot build a wheel")

BUILD = "from setuptools import build_meta; build_meta.build_wheel('dist')"


def test_the_wheel_holds_exactly_the_package(tmp_path):
    # Building writes beside the sources, so it happens in a copy.
    for folder in ("qcomm", "devtools", "tests", "benchmarks", "examples"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pyc*"))
    for file in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / file, tmp_path)
    python("-c", BUILD, cwd=tmp_path)

    (wheel,) = tmp_path.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    sources = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("qcomm/**/*.py")}
    assert shipped == sources | {"qcomm/py.typed"}
