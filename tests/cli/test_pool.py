"""The ranks that `qcomm check` starts cannot hang it, and start again after a failure."""

import contextlib
import time

import pytest
import torch.distributed as dist

from qcomm.cli import launch
from qcomm.cli.pool import Pool, RanksFailed


def _raise_on_rank_1(device):
    if dist.get_rank() == 1:
        raise KeyError("planted")
    dist.barrier()


def _hang_on_rank_1(device):
    time.sleep(1000 * dist.get_rank())


def _describe(device):
    return dist.get_rank(), device.type


def test_a_rank_that_raises_or_hangs_is_named():
    with contextlib.closing(Pool(launch.place(2, "cpu"))) as pool:
        with pytest.raises(RanksFailed, match="rank 1: KeyError: 'planted'"):
            pool.run(_raise_on_rank_1, 200)
        assert pool.run(_describe, 200) == [(0, "cpu"), (1, "cpu")]
        with pytest.raises(RanksFailed, match="rank 1: no answer in 2 seconds"):
            pool.run(_hang_on_rank_1, 2)
        assert pool.failures == 2
