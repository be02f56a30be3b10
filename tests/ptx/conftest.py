import pytest
import torch

from devtools.gpu_compiler import Compiler


@pytest.fixture(scope="package")
def compiling():
    """Calls a module-level function in a process where Triton compiles, and does not interpret."""
    with Compiler() as process:
        process.call(torch.set_num_threads, 1)
        yield process.call
