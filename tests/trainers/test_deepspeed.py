"""Real DeepSpeed engines, beside uncompressed twins and float64."""

import importlib.util

import pytest
import torch

import qcomm
from tests.trainers.engines import DTYPES, Net, initialize, masters, train, weights

if not importlib.util.find_spec("deepspeed"):
    pytest.skip("needs deepspeed", allow_module_level=True)

OFFLOADED = {"device": "cpu", "pin_memory": False}


def compress(engine, *arguments, **options):
    return qcomm.integrations.deepspeed.compress_engine(engine, *arguments, **options)


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def _beside_a_twin(rank, world, stage, dtype, config, reentrant=None, **options):
    ours, twin = (initialize(Net(reentrant), stage, dtype, **config) for _ in range(2))
    state, first = compress(ours, "rot6", **options), masters(twin)
    train(ours, 2), train(twin, 2)
    found, wanted, computed_with = masters(ours), masters(twin), weights(ours)
    for name, value in wanted.items():
        # rot6 has 30 dB, or 3% of each rank's gradient, which is up to twice the size of their
        # mean. An all-reduce rounds again, for 7% in all.
        error, moved = (found[name] - value).norm(), (value - first[name]).norm()
        assert error <= 0.07 * moved, name
        assert_same(computed_with[name], found[name].to(DTYPES[dtype]))
    assert not torch.equal(found["block.1.weight"], wanted["block.1.weight"])
    assert_same(computed_with["frozen.weight"], Net().frozen.weight.detach().to(DTYPES[dtype]))
    assert state.step == 2
    assert state.bytes_sent > 0
    return computed_with


ACCUMULATING = {"gradient_accumulation_steps": 3}
IN_FP32 = {"data_types": {"grad_accum_dtype": "fp32"}}
CONFIGURATIONS = {
    "0-fp32": (0, "fp32", {"gradient_clipping": 0.1, "prescale_gradients": True}),
    "0-bf16": (0, "bf16", ACCUMULATING),
    "0-fp16": (0, "fp16", {"gradient_predivide_factor": 4.0}),
    "1-bf16": (1, "bf16", ACCUMULATING),
    "1-fp32-gradients": (1, "bf16", IN_FP32 | ACCUMULATING),
    "1-fp16-offloaded": (1, "fp16", {"zero": {"offload_optimizer": OFFLOADED}}),
    "2-bf16-overlapped": (2, "bf16", {"zero": {"overlap_comm": True}, "gradient_clipping": 0.1}),
    "2-fp32-gradients": (2, "bf16", IN_FP32 | ACCUMULATING, True),
    "2-scattered": (2, "fp16", {"zero": {"contiguous_gradients": False}, **ACCUMULATING}),
    "2-to-owners": (2, "fp32", {"zero": {"use_multi_rank_bucket_allreduce": False}}),
    "3-bf16": (3, "bf16", {"gradient_clipping": 0.1, **ACCUMULATING}, False),
    "3-fp16": (3, "fp16", {"zero": {"reduce_scatter": False}, "communication_data_type": "fp32"}),
    "3-fp32": (
        3,
        "fp32",
        {
            "zero": {"overlap_comm": False, "reduce_scatter": False},
            "gradient_predivide_factor": 4.0,
        },
        True,
    ),
    "3-offloaded": (
        3,
        "bf16",
        {"zero": {"offload_optimizer": OFFLOADED, "offload_param": OFFLOADED}},
    ),
}


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_it_trains_like_plain_deepspeed_with_exact_weights(ranks, name):
    assert_same(*ranks("ab").run(_beside_a_twin, *CONFIGURATIONS[name]))
