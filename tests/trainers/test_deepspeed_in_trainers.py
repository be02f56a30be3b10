"""DeepSpeed under transformers' `Trainer`, and under `qcomm run`."""

import importlib.util

import pytest
import torch
import torch.distributed as dist

import qcomm
from qcomm.integrations.deepspeed import DeepSpeedState, compress_engine, state_of
from tests.launcher.shared import lines, run_once, switch_on
from tests.trainers import engines
from tests.trainers.shared import OPTIONS, STEPS, Model, rows

if not all(map(importlib.util.find_spec, ("deepspeed", "transformers", "accelerate"))):
    pytest.skip("needs deepspeed, transformers and accelerate", allow_module_level=True)


def _trainer(folder, stage):
    engines.deepspeed()
    import accelerate
    import transformers

    # Accelerate looks for other ranks on the CPU only if it is told to leave DeepSpeed out.
    find = accelerate.PartialState._prepare_backend
    accelerate.PartialState._prepare_backend = lambda state, _, *rest: find(state, True, *rest)

    config = {"zero_optimization": {"stage": stage}, "train_micro_batch_size_per_gpu": "auto"}
    arguments = transformers.TrainingArguments(
        folder,
        deepspeed={**config, "zero_allow_untested_optimizer": True},
        max_steps=STEPS,
        save_steps=2,
        logging_steps=1,
        per_device_train_batch_size=4,
        report_to=[],
        disable_tqdm=True,
    )
    assert (arguments.process_index, arguments.world_size) == (dist.get_rank(), 2)
    return transformers.Trainer(Model(), arguments, train_dataset=rows(64))


def _same(one, other):
    torch.testing.assert_close(engines.weights(one), engines.weights(other), rtol=0, atol=0)


def _by_the_line(rank, world, folder, stage):
    compress, trainers = qcomm.integrations.transformers.compress_trainer, []
    for checkpoint in (None, str(folder / "checkpoint-2")):
        dist.barrier()
        callback = compress(trainer := _trainer(folder, stage), "rot4", **OPTIONS)
        trainer.train(checkpoint)
        assert (type(callback.state), callback.state.step) == (DeepSpeedState, STEPS)
        logged = [log["qcomm/bytes_sent"] for log in trainer.state.log_history[:-1]]
        # ZeRO-3 gathers once more for the last checkpoint.
        assert 0 < logged[0] < logged[1] < logged[2] < logged[3] <= callback.state.bytes_sent
        trainers.append(trainer)
    _same(*(each.model_wrapped for each in trainers))  # which needs the residuals


@pytest.mark.parametrize("stage", [2, 3])
def test_the_trainers_line_trains_resumes_and_logs(ranks, tmp_path, stage):
    ranks("ab").run(_by_the_line, tmp_path, stage)


def _launched(rank, world, folder):
    lined = _trainer(folder / "lined", 2)
    qcomm.integrations.transformers.compress_trainer(lined)
    lined.train()

    for name in ("plain", "with residuals"):
        engine = engines.initialize(engines.Net(), 3)
        if name != "plain":
            compress_engine(engine, error_feedback=True)
        engines.train(engine, 2)
        engine.save_checkpoint(folder / name)

    with lines() as said:
        switch_on()
        (trainer := _trainer(folder, 2)).train()
        _same(trainer.model_wrapped, lined.model_wrapped)

        whole, resumed, own = (engines.initialize(engines.Net(), 3) for _ in range(3))
        engines.train(whole, 2)
        sent = state_of(whole).bytes_sent
        whole.save_checkpoint(folder / "engine")
        resumed.load_checkpoint(folder / "engine")
        assert state_of(resumed).bytes_sent >= sent > 0
        assert engines.train(resumed, 2) == engines.train(whole, 2)

        # Without a state that fits it warms up again, and a later checkpoint remembers that.
        for name in ("plain", "with residuals"):
            whole.load_checkpoint(folder / name)
            assert (whole.global_steps, state_of(whole).step) == (2, 0)
        engines.train(whole, 1)
        whole.save_checkpoint(folder / "later")
        resumed.load_checkpoint(folder / "later")
        assert (resumed.global_steps, state_of(resumed).step) == (3, 1)
        resumed.load_checkpoint(folder / "later", load_optimizer_states=False)
        assert state_of(resumed).step == 0

        state = compress_engine(own, "int8")
        engines.train(own, 1)
        assert state_of(own) is state
    return [line.partition(",")[0] for line in said]


def test_qcomm_run_hooks_an_engine_before_it_loads_and_after_a_line(ranks, tmp_path):
    assert run_once(ranks("ab"), _launched, tmp_path)[0] == [
        "hooked Model under DeepSpeed",
        "hooked Net under DeepSpeed",
        "Net under DeepSpeed is left alone",
    ]
