"""Profiles that release 1a8ee1b pickled still open. Never change profiles_v2.pt.

Each object is stored beside its `to_dict()` and its text in that release. The jobs ran on two
nodes of one rank: DDP with `format="rot4", gbits=0.1`, and FSDP2 with no options.
"""

import pickle
from pathlib import Path

import pytest
import torch

import qcomm

GOLDEN = Path(__file__).parent / "profiles_v2.pt"
GRADIENT_BYTES = 4 * 513 * 512  # each job has one Linear(512, 512) in fp32


@pytest.fixture(params=["as released", "saved again"])
def saved(request):
    loaded = torch.load(GOLDEN, weights_only=False)
    return loaded if request.param == "as released" else pickle.loads(pickle.dumps(loaded))


@pytest.mark.parametrize("job", ["ddp", "fsdp"])
def test_a_profile_keeps_its_table(saved, job):
    traffic, fields, text = saved["profiles"][job]
    assert isinstance(traffic, qcomm.Traffic)
    del fields["estimates"]  # each call times the kernels again
    assert traffic.to_dict().items() >= fields.items()
    title_and_table = text.split("\n\n")[:2]
    assert str(traffic).split("\n\n")[:2] == title_and_table


def test_a_profile_keeps_its_format_and_its_links_speed(saved):
    traffic, fields, _ = saved["profiles"]["ddp"]
    (then,), (now,) = fields["estimates"], traffic.to_dict()["estimates"]
    assert (now["gbits"], now["bytes_before"]) == (0.1, then["bytes_before"])
    assert now["lines"] == then["lines"] == ['qcomm.compress_ddp(model, "rot4")']


def test_a_profile_without_a_links_speed_takes_the_speed_that_it_reached(saved):
    traffic, fields, _ = saved["profiles"]["fsdp"]
    reached = fields["bytes_between_nodes"] * 8 / 1e9 / fields["seconds"]
    assert traffic.estimate().gbits == pytest.approx(reached / 0.95)  # with packet headers
    assert "The link is taken to be" in str(traffic)


def test_an_estimate_from_an_old_profile_counts_the_weights_as_changes(saved):
    """The release marked FSDP2's all-gathers as compressible, by rounding them."""
    traffic, fields, _ = saved["profiles"]["fsdp"]
    (gathers,) = (row for row in fields["rows"] if row["collective"] == "all_gather")
    assert gathers["status"] == "could"
    estimate = traffic.estimate("bf16", gbits=1)
    # Gloo's reduce-scatter sends all of the gradients. qcomm's sends half, in half of the bits.
    # Each node sends half of the weights, of whose 32 bits a change takes 19.5.
    saved_bytes = GRADIENT_BYTES * (3 / 4 + (1 - 19.5 / 32) / 2)
    assert estimate.bytes_before - estimate.bytes_after == saved_bytes


def test_an_estimate_keeps_its_fields_and_its_text(saved):
    estimate, fields, text = saved["estimate"]
    assert isinstance(estimate, qcomm.Estimate)
    added = {"bytes_in_bf16": 0, "intranode_gbits": None, "limit": ""}
    assert estimate.to_dict() == {**fields, **added}
    assert str(estimate) == text


def test_a_profile_that_was_never_entered_can_be(saved):
    with saved["unentered"] as traffic:
        pass
    assert traffic.estimate().gbits == 10
