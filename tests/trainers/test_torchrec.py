"""`compress_ddp` on TorchRec's `DistributedModelParallel`."""

import importlib.util

import pytest
import torch

import qcomm
from devtools.layouts import Size, recommender
from tests.collectives.truth import assert_identical, relative_error
from tests.integrations.models import INT8_ERROR, flat_gradients

if not importlib.util.find_spec("torchrec"):
    pytest.skip("needs torchrec", allow_module_level=True)


def _dense_part(rank, world):
    results = []
    for compressed in (False, True):
        model, batch, table = recommender(Size(256, 128), init_data_parallel=False)
        with pytest.raises(TypeError, match=r"call model.init_data_parallel\(\) first"):
            qcomm.compress_ddp(model, "int8")
        model.init_data_parallel()
        if compressed:
            state = qcomm.compress_ddp(model, "int8", overrides={"dense.*.bias": "fp32"})
        model(batch).square().mean().backward()
        results.append((table.clone(), flat_gradients(model.module.dense)))
        model.zero_grad()
        model(batch).square().mean().backward()
    (table, exact), (same_table, rounded) = results
    assert torch.equal(table, same_table)
    assert 0 < relative_error(rounded, exact) < INT8_ERROR
    state.load_state_dict(state.state_dict())
    assert (state.step, 2 * state.bytes_saved > state.bytes_sent) == (2, True)  # against bf16
    return rounded


def test_the_dense_part_is_compressed_and_the_tables_are_not(ranks):
    assert_identical(ranks(2).run(_dense_part))
