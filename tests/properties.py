"""Hypothesis's settings, or a stand-in for it. Ranks need that too, to import a test's module."""

import sys
from importlib.machinery import ModuleSpec
from unittest import mock

import pytest

try:
    from hypothesis import HealthCheck, settings
except ImportError:  # `make gpu-report` runs without it, and skips the property tests
    sys.modules["hypothesis"] = absent = mock.MagicMock()
    absent.__spec__ = ModuleSpec("hypothesis", None)  # Dynamo looks for it with `find_spec`
    absent.given.return_value = pytest.mark.skip(reason="needs hypothesis")
    absent.settings.return_value = absent.example.return_value = lambda test: test
    HealthCheck, settings = absent.HealthCheck, absent.settings

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")
