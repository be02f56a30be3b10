"""`import qcomm` changes nothing in torch, but for adding the ops under `torch.ops.qcomm`."""

import importlib
import sys
from pathlib import Path
from unittest import mock

import pytest

import qcomm.integrations.trainers  # noqa: F401  # before sys.modules is patched
from tests.programs import python

CHANGES = """
import sys, torch, torch.distributed as dist
def members():
    modules = {name: m for name, m in sys.modules.items() if name.partition(".")[0] == "torch"}
    found = {(name, key): value for name, m in modules.items() for key, value in vars(m).items()}
    for kind in [value for value in found.values() if issubclass(type(value), type)]:
        found.update({(kind.__qualname__, key): value for key, value in vars(kind).items()})
    return found
def settings():
    return torch.get_num_threads(), torch.get_default_dtype(), torch.get_rng_state().tolist()
before, set_before = members(), settings()
import qcomm, qcomm.integrations.torchrec, qcomm.cli
assert not {"accelerate", "lightning", "torchrec", "transformers"} & sys.modules.keys()
from torch import nn
qcomm.norm.convert(nn.Sequential(nn.BatchNorm1d(2), nn.LayerNorm(2)))
nn.SyncBatchNorm(2)
after = members()
print(*(key for key, value in before.items() if after[key] is not value))
assert settings() == set_before
"""
GOLDEN = Path(__file__).parent / "released/pickles_v1.pt"


@pytest.mark.parametrize(
    "arrival",
    [
        pytest.param("nn.utils.skip_init(qcomm.norm.SyncBatchNorm, 2)", id="made"),
        pytest.param("qcomm.norm.convert(nn.SyncBatchNorm(2))", id="converted"),
        pytest.param(
            "qcomm.norm.SyncBatchNorm.convert_sync_batchnorm(nn.BatchNorm1d(2))", id="made-synced"
        ),
        pytest.param(
            f"torch.load({str(GOLDEN)!r}, weights_only=False)['model'][0]", id="unpickled"
        ),
    ],
)
def test_ddps_check_is_wrapped_only_once_our_sync_batch_norm_exists(arrival):
    script = f"""{CHANGES}
model = {arrival}
check = nn.parallel.DistributedDataParallel._passing_sync_batchnorm_handle
print(check is before["DistributedDataParallel", "_passing_sync_batchnorm_handle"])
qcomm.norm.SyncBatchNorm(2)
assert nn.parallel.DistributedDataParallel._passing_sync_batchnorm_handle is check, "wrapped twice"
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
nn.parallel.DistributedDataParallel(model)
"""
    assert python("-c", script)[0] == "\nFalse\n"


@pytest.mark.parametrize("name", ["accelerate", "transformers"])
def test_a_missing_framework_is_named(name):
    with mock.patch.dict(sys.modules, {name: None}):
        sys.modules.pop(f"qcomm.integrations.{name}", None)
        with pytest.raises(ImportError, match=f"pip install {name}"):
            importlib.import_module(f"qcomm.integrations.{name}")
