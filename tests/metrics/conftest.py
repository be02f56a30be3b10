import pytest
import torch


@pytest.fixture(autouse=True)
def _one_thread():
    """Torch's threads spin while they wait for each other, which crawls beside other tests."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
