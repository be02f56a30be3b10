"""The real `Trainer` and `Accelerator`, beside uncompressed twins."""

import importlib.util
import pickle
import shutil
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import qcomm
from tests.collectives.truth import assert_identical
from tests.integrations.models import fsdp_mesh, own_record, still_owed
from tests.launcher.shared import run_once, switch_on
from tests.trainers.shared import (
    OPTIONS,
    STEPS,
    Model,
    as_torchrun_would,
    assert_logged,
    assert_trains_like,
    rows,
    weights,
)

if not all(map(importlib.util.find_spec, ("transformers", "accelerate"))):
    pytest.skip("needs transformers and accelerate", allow_module_level=True)


def _trainer(folder, model=None, model_init=None, eval_dataset=None, **options):
    import transformers

    options = {"max_steps": STEPS, "save_steps": 2, "learning_rate": 0.5, "optim": "sgd"} | options
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        per_device_train_batch_size=4,
        disable_tqdm=True,
        **{"ddp_find_unused_parameters": False, "report_to": [], **options},
    )
    model = None if model_init else model or Model()
    return transformers.Trainer(
        model, arguments, None, rows(64), eval_dataset, model_init=model_init
    )


def _compressed(folder, **options):
    trainer = _trainer(folder, **options)
    return trainer, qcomm.integrations.transformers.compress_trainer(trainer, "rot4", **OPTIONS)


def _steps_seen(trainer, callback):
    """Record, as each step begins, the trainer's step, qcomm's, and if any residual is set."""
    import transformers

    class Recorder(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            owed = still_owed(callback.state.state_dict()).values()
            seen.append((state.global_step, callback.state.step, any(each.any() for each in owed)))

    seen = []
    trainer.add_callback(Recorder())
    return seen


def _train_and_resume(rank, world, folder):
    as_torchrun_would(rank, world)
    (twin := _trainer(folder / "twin", gradient_accumulation_steps=2)).train()
    trainer, callback = _compressed(folder, gradient_accumulation_steps=2)
    with qcomm.profile(show=False, gbits=1) as traffic:
        trainer.train()
    ours, state = weights(trainer.model), callback.state
    assert_trains_like(ours, weights(twin.model))
    # One step has 32 bits, and three have 4.25 and 0.6 for exponents and padding. Handing the
    # residuals over to DDP's rebuilt buckets takes 16, once.
    bits = 16 * state.bytes_sent / (state.bytes_sent + state.bytes_saved)
    assert (state.step, bits) == (STEPS, pytest.approx((32 + 3 * 4.85 + 16) / 4, abs=0.1))
    sums = [row for row in traffic.to_dict()["rows"] if row["collective"] == "all_reduce"]
    assert [(row["note"], row["calls"]) for row in sums] == [("by the DDP hook", STEPS)]

    resumed, later = _compressed(folder / "resumed", gradient_accumulation_steps=2)
    for each, hooked in ((resumed, later), (trainer, callback)):  # a new trainer, then the first
        dist.barrier()
        each.train(resume_from_checkpoint=str(folder / "checkpoint-2"))
        assert torch.equal(weights(each.model), ours)
        assert hooked.state.step == STEPS
    steps = _steps_seen(trainer, callback)
    trainer.train()  # the trainer counts from 0 again
    assert callback.state is state
    assert steps == [(step, step, step > 1) for step in range(STEPS)]

    dist.barrier()
    fresh, callback = _compressed(folder / "twin")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fresh.train(resume_from_checkpoint=str(folder / "twin/checkpoint-2"))
    assert any("has no qcomm_state_0.pt" in str(each.message) for each in caught) == (rank == 0)
    assert callback.state.step == STEPS

    anew, callback = _compressed(folder / "anew", model_init=Model, save_strategy="no")
    for _ in range(2):
        anew.train()
        assert callback.state.step == STEPS
    return ours, weights(trainer.model)


def test_trainer_trains_resumes_and_trains_again(ranks, tmp_path):
    assert_identical(ranks(2).run(_train_and_resume, tmp_path))


def _default_and_set_format(rank, world, folder):
    as_torchrun_would(rank, world)
    compress = qcomm.integrations.transformers.compress_trainer
    callback = compress(trainer := _trainer(folder, max_steps=2))
    trainer.train()
    callback.state.set_format("fp32")
    trainer.train()
    dist.barrier()
    later = compress(resumed := _trainer(folder / "resumed"))
    resumed.train(resume_from_checkpoint=str(folder / "checkpoint-2"))
    # fp32 sends twice bf16's bytes. The counters hold the first two runs.
    sent = later.state.bytes_sent - callback.state.bytes_sent
    return sent / (callback.state.bytes_saved - later.state.bytes_saved)


def test_a_trainers_checkpoint_holds_the_format(ranks, tmp_path):
    assert ranks(2).run(_default_and_set_format, tmp_path) == [2, 2]


def _line_for_a_trainer(rank, world, folder):
    as_torchrun_would(rank, world)
    model = Model()
    model.spare = torch.nn.Linear(128, 128)  # so that the bucket is large
    trainer = _trainer(folder, model, save_strategy="no", ddp_find_unused_parameters=True)
    with qcomm.profile(show=False, gbits=1) as traffic:
        trainer.train()
    return traffic.estimate(None, 1).lines


def _accelerator():
    import accelerate

    return accelerate.Accelerator(cpu=True)


def _prepared(sharded=False, **options):
    accelerator, model = _accelerator(), Model()
    if sharded:  # Accelerate does this only on a GPU
        fully_shard(model, mesh=fsdp_mesh(dist.get_world_size()))
    else:
        model = accelerator.prepare(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    compress = qcomm.integrations.accelerate.compress_prepared
    state = compress(accelerator, model, "rot4", **options) if options else None

    def train(steps):
        for step in steps:
            x = rows(64)[step * 4 + accelerator.process_index]["x"]
            optimizer.zero_grad()
            accelerator.backward(model(x)["loss"])
            optimizer.step()
        return weights(model)

    return accelerator, state, train


def _save_and_load(rank, world, folder):
    as_torchrun_would(rank, world)
    accelerator, state, train = _prepared(**OPTIONS)
    train(range(2))
    accelerator.save_state(folder)
    ours = train(range(2, STEPS))
    assert_trains_like(ours, _prepared()[2](range(STEPS)))

    accelerator, resumed, train = _prepared(**OPTIONS)
    accelerator.load_state(folder)
    assert torch.equal(train(range(2, STEPS)), ours)
    assert (resumed.step, resumed.bytes_sent > 0) == (state.step, True)

    if rank == 0:  # many scripts save on rank 0 alone; this overwrites an earlier save
        shutil.copytree(folder, folder.with_name("alone"))
        accelerator.save_state(folder.with_name("alone"))
    dist.barrier()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        accelerator.load_state(folder.with_name("alone"))
    assert any("no qcomm_state_1.pt of the same" in str(w.message) for w in caught) == (rank == 0)
    assert (resumed.step, own_record(resumed.state_dict())["residual_count"]) == (STEPS, 0)
    return ours


def _load(rank, world, folder):
    as_torchrun_would(rank, world)
    accelerator, state, _ = _prepared(**OPTIONS)
    accelerator.load_state(folder)
    return state.step, state.bytes_sent


def _damaged(rank, world, folder):
    with pytest.raises(ValueError, match=f"qcomm_state_{rank}.pt is damaged"):
        _load(rank, world, folder)


def test_accelerate_saves_and_loads_on_any_world_size(ranks, tmp_path):
    folder = tmp_path / "saved"
    assert_identical(ranks(2).run(_save_and_load, folder))
    steps, sent = zip(*ranks(2).run(_load, folder), strict=True)
    assert ranks("abc").run(_load, folder) == [*zip(steps, sent, strict=True), (2, 0)]
    for path in Path(folder).glob("qcomm_state_*"):
        path.write_bytes(path.read_bytes()[:-99])
    ranks(2).run(_damaged, folder)


def _pickled(rank, world):
    as_torchrun_would(rank, world)
    accelerator, _, train = _prepared(**OPTIONS)
    train(range(1))
    accelerator.free_memory()  # or else the copy would wrap its model anew
    copy = pickle.loads(pickle.dumps(accelerator))
    copy.trackers = [tracker := mock.Mock()]
    copy.log({"loss": 1})
    return [tuple(each) for each in tracker.log.call_args_list]


def test_an_accelerator_can_still_be_pickled(ranks):
    """No `Trainer` has run on these ranks. It would leave weak references in Accelerate."""
    assert ranks("abc").run(_pickled)[0] == [(({"loss": 1},), {"step": None})]


def test_a_profile_names_the_trainers_line(ranks, tmp_path):
    line = "qcomm.integrations.transformers.compress_trainer(trainer)"
    assert ranks("abc").run(_line_for_a_trainer, tmp_path)[0] == (line,)


def _choosing(rank, world):
    as_torchrun_would(rank, world)
    with pytest.warns(RuntimeWarning, match="gather_format='rot8' does nothing.*FSDP2"):
        _, state, train = _prepared(sharded=True, gather_format="rot8", **OPTIONS)
    assert isinstance(state, qcomm.FSDPState)
    assert_trains_like(train(range(STEPS)), _prepared(sharded=True)[2](range(STEPS)))
    with pytest.raises(TypeError, match="pass the model that the framework has wrapped"):
        qcomm.integrations.accelerate.compress_prepared(_accelerator(), Model(), "rot6")


def test_it_chooses_the_hook_by_the_wrapper(ranks):
    ranks(2).run(_choosing)


def _logged(rank, world, folder):
    import accelerate

    as_torchrun_would(rank, world)
    options = {"report_to": ["tensorboard"], "logging_steps": 2, "eval_strategy": "steps"}
    trainer = _trainer(folder / "trainer", eval_dataset=rows(8), **options)
    callback = qcomm.integrations.transformers.compress_trainer(trainer, "rot4")
    trainer.train()

    accelerator = accelerate.Accelerator(cpu=True, log_with="tensorboard", project_dir=folder)
    accelerator.init_trackers("accelerate")
    model = accelerator.prepare(Model())
    state = qcomm.integrations.accelerate.compress_prepared(accelerator, model, "rot4")
    for step in range(1, STEPS + 1):
        accelerator.backward(model(rows(1)[0]["x"])["loss"])
        if step % 2 == 0:
            accelerator.log(values := {"loss": 1}, step=step)
            accelerator.log({"accuracy": 1}, step=step)
    assert values == {"loss": 1}
    for tracker in accelerator.trackers:
        tracker.finish()
    return [(each.bytes_sent, each.bytes_saved) for each in (callback.state, state)]


def test_scalars_reach_tensorboard_at_the_usual_interval(ranks, tmp_path):
    by_trainer, by_accelerate = ranks(2).run(_logged, tmp_path)[0]
    assert_logged(tmp_path / "trainer", "train/", [2, 4], *by_trainer)
    assert_logged(tmp_path / "accelerate", "", [2, 4], *by_accelerate)


def _sharded_by_accelerate(rank, world, folder):
    """Accelerate chooses FSDP2 only on a GPU, but can run it here."""
    from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin

    as_torchrun_would(rank, world)
    (twin := _trainer(folder / "twin", gradient_accumulation_steps=2)).train()
    trainer, callback = _compressed(folder, gradient_accumulation_steps=2)
    trainer.is_fsdp_enabled, state = True, trainer.accelerator.state
    state.distributed_type = DistributedType.FSDP
    state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, state_dict_type="SHARDED_STATE_DICT", cpu_ram_efficient_loading=False
    )
    trainer.train()
    ours = weights(trainer.model)
    trainer.train(resume_from_checkpoint=str(folder / "checkpoint-2"))
    assert torch.equal(weights(trainer.model), ours)
    assert_trains_like(ours, weights(twin.model))
    assert (type(callback.state), callback.state.step) == (qcomm.FSDPState, STEPS)


def test_trainer_under_fsdp2(ranks, tmp_path):
    pool = ranks(2)
    pool.run(_sharded_by_accelerate, tmp_path)
    pool.close()  # Accelerate's FSDP state is global, and would reach the next test


def _launched(rank, world, folder):
    """Step 18 is past the warm-up, and step 4 is not."""
    as_torchrun_would(rank, world)
    options = {"max_steps": 20, "save_steps": 2, "logging_steps": 1}
    lined = _trainer(folder / "lined", **options)
    qcomm.integrations.transformers.compress_trainer(lined)
    lined.train()
    prepared = _prepared(start_step=0)[2](range(STEPS))

    switch_on()
    for checkpoint in (None, folder / "checkpoint-4", folder / "lined/checkpoint-18"):
        dist.barrier()
        (trainer := _trainer(folder, **options)).train(checkpoint and str(checkpoint))
        assert torch.equal(weights(trainer.model), weights(lined.model))
    assert torch.equal(_prepared(start_step=0)[2](range(STEPS)), prepared)  # its own line holds

    # Without a state that it can use, it warms up again.
    history = [log["qcomm/times_fewer_bytes"] for log in lined.state.log_history[:-1]]
    assert history[15] < history[16]
    dist.barrier()
    if rank == 1:
        (folder / "checkpoint-18/qcomm_state_1.pt").write_bytes(b"damaged")
        for path in folder.glob("lined/checkpoint-18/qcomm*"):
            path.unlink()
    for checkpoint in ("checkpoint-18", "lined/checkpoint-18"):
        dist.barrier()
        (trainer := _trainer(folder / "again", **options)).train(str(folder / checkpoint))
        assert trainer.state.log_history[-2]["qcomm/times_fewer_bytes"] == history[15]

    accelerator, _, train = _prepared()
    train(range(15))
    accelerator.save_state(folder / "accelerate")
    ours = train(range(2))
    accelerator, _, train = _prepared()
    accelerator.load_state(folder / "accelerate")
    assert torch.equal(train(range(2)), ours)


def test_qcomm_run_trains_and_resumes_as_the_lines_do(ranks, tmp_path):
    run_once(ranks(2), _launched, tmp_path)


def test_one_process_trains_unchanged(tmp_path):
    (twin := _trainer(tmp_path / "twin")).train()
    trainer, callback = _compressed(tmp_path)
    trainer.train(resume_from_checkpoint=str(tmp_path / "twin/checkpoint-2"))
    assert torch.equal(weights(trainer.model), weights(twin.model))
    callback.state.set_format("rot6")

    accelerator, state, train = _prepared(**OPTIONS)
    assert torch.equal(train(range(2)), _prepared()[2](range(2)))
    accelerator.load_state(accelerator.save_state(tmp_path / "state"))
    assert state.bytes_sent == callback.state.bytes_sent == 0


def test_bad_arguments_are_refused_before_training(tmp_path):
    compress, trainer = qcomm.integrations.transformers.compress_trainer, _trainer(tmp_path)
    with pytest.raises(TypeError, match="feedback=True is no option; use any of gather_format"):
        compress(trainer, "rot6", feedback=True)
    with pytest.raises(ValueError, match="start_step=-1"):
        compress(trainer, "rot6", start_step=-1)
    with pytest.raises(ValueError, match="weight_copy='disk'"):
        compress(trainer, "rot6", weight_copy="disk")
    with pytest.raises(TypeError, match=r"send the gradients twice; use .*compress_trainer"):
        qcomm.compress_ddp(trainer.model, "rot6")
    compress(trainer, "rot6")
    with pytest.raises(RuntimeError, match="compressed already"):
        compress(trainer, "rot6")
