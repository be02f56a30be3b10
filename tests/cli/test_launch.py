"""Where ranks are put, and the trial that decides whether they can share a device."""

import pytest
import torch

from qcomm.cli import launch, sharing


def test_a_trial_that_works_finds_no_obstacle():
    assert sharing.obstacle("gloo", "cpu", seconds=200) == ""


def test_a_trial_that_fails_says_why():
    assert "abacus" in sharing.obstacle("gloo", "abacus", seconds=200)


def test_a_trial_that_takes_too_long_is_ended():
    assert sharing.obstacle("gloo", "cpu", seconds=0.01).endswith("in 0.01 seconds")


@pytest.mark.parametrize(
    ("gpus", "device", "obstacle", "chosen", "expected"),
    [
        (0, "cpu", None, "", "gloo on cpu"),
        (2, "cuda", None, "gloo", "nccl on cuda:0 and cuda:1"),
        (1, "cuda", "", "", "nccl on cuda:0, shared by giving each rank its own NCCL_HOSTID"),
        (2, "cuda:1", "no", "", "gloo on cuda:1, since NCCL cannot share a GPU here: no"),
        (1, "cuda", None, "gloo", "gloo on cuda:0, shared as QCOMM_SHARED_GPU says"),
    ],
)
def test_two_ranks_stay_on_the_gpus(gpus, device, obstacle, chosen, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    monkeypatch.setattr(launch, "_nccl_obstacle", None if obstacle is None else lambda _: obstacle)
    monkeypatch.setenv(launch.SHARED_GPU, chosen)
    placement = launch.place(2, device)
    assert str(placement) == expected
    assert placement.shares_a_gpu == ("share" in expected)


def test_a_missing_gpu_is_refused_and_not_replaced_by_the_cpu():
    with pytest.raises(ValueError, match="cannot put ranks on 'cuda:99'"):
        launch.place(2, "cuda:99")
