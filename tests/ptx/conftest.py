import pytest


@pytest.fixture
def compiling(compiler):
    """Calls a module-level function in a process where Triton compiles, and does not interpret."""
    return compiler.call
