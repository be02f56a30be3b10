import pytest
import torch

from devtools.gpu_compiler import Compiler


@pytest.fixture(scope="package")
def compiler():
    with Compiler() as process:
        yield process


@pytest.fixture
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"
