"""Programs written against release 4212b55 keep working.

names_v1.json lists each public name under the import paths that its docs showed, and the parameters
of each function and method.
"""

import inspect
import json
import pkgutil
from pathlib import Path

import pytest

from tests.programs import python

RELEASED = json.loads((Path(__file__).parent / "names_v1.json").read_text())


@pytest.mark.parametrize("module", RELEASED["paths"])
def test_every_import_path_leads_to_the_one_object(module):
    for name in RELEASED["paths"][module]:
        homes = [other for other, names in RELEASED["paths"].items() if name in names]
        ours = pkgutil.resolve_name(f"{module}:{name}")
        assert all(pkgutil.resolve_name(f"{home}:{name}") is ours for home in homes), name


def spelt(parameter):
    mark = {parameter.KEYWORD_ONLY: "*, ", parameter.VAR_POSITIONAL: "*"}.get(parameter.kind, "")
    default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
    return mark + parameter.name + default


@pytest.mark.parametrize("path", RELEASED["parameters"])
def test_parameters_keep_their_names_places_and_defaults(path):
    released = RELEASED["parameters"][path]
    now = list(map(spelt, inspect.signature(pkgutil.resolve_name(path)).parameters.values()))
    now = [
        name if (name := each.partition("=")[0]) in released else each for each in now
    ]  # optional now
    positional = [each for each in released if not each.startswith("*")]
    assert now[: len(positional)] == positional
    assert set(released) <= set(now)
    assert all("=" in added for added in set(now) - set(released))


def test_modules_that_a_bare_import_gave_and_the_loggers_names():
    script = """
import logging, torch, qcomm
qcomm.quantize_comm.QuantizedCommCodec, qcomm.split_embedding_configs.SparseType
qcomm.quantize.quantize_ops.quantize_mx, qcomm.metrics.Sample
logging.basicConfig(level="INFO", format="%(name)s")
qcomm.quantize_utils.measure_fp16_quant_error(torch.ones(3))
qcomm.Monitor().end_step()
"""
    _, err = python("-c", script, QCOMM_LOG="1")
    loggers = {line for line in err.splitlines() if line.startswith("qcomm")}
    assert loggers == {"qcomm.backends", "qcomm.quantize_utils", "qcomm.metrics.monitor"}
