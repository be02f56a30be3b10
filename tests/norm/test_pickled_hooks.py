"""The hooks that a converted model's pickle names stay where release 1a8ee1b had them."""

import pickle

import pytest


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("encoder", "_unfused"),
        ("promoting", "_promote"),
        ("promoting", "_narrow"),
        ("synced_subclass", "_forward"),
    ],
)
def test_a_released_hook_unpickles(module, name):
    assert callable(pickle.loads(f"cqcomm.norm.{module}\n{name}\n.".encode()))
