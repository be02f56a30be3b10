"""Lightning's real `Trainer`, beside an uncompressed twin."""

import importlib
import importlib.util
import logging
import pickle
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import qcomm
from tests.collectives.truth import assert_identical
from tests.launcher.shared import lines, run_once, switch_on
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

if not importlib.util.find_spec("lightning"):
    pytest.skip("needs lightning", allow_module_level=True)


class Job:
    """Each epoch is two steps on the same rows, so that a run can stop after one."""

    def __init__(
        self,
        strategy,
        folder,
        compressed=True,
        package="lightning.pytorch",
        finder=False,
        logs=False,
        format="rot4",
        options=OPTIONS,
    ):
        lightning = importlib.import_module(package)
        logging.getLogger(package).setLevel(logging.ERROR)

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.model, self.lr = Model(), 0.5

            def configure_model(self):
                if strategy == "fsdp2" and not hasattr(self.model, "reshard"):
                    fully_shard(self.model, mesh=self.device_mesh["data_parallel"])

            def training_step(self, batch):
                return self.model(batch["x"])["loss"]

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.5)

        world = dist.get_world_size() if dist.is_initialized() else 1
        chosen = strategy
        if strategy == "fsdp2":
            chosen = lightning.strategies.ModelParallelStrategy(world, 1)
        self.callback = qcomm.integrations.lightning.CompressionCallback(format, **options)
        self.callback = pickle.loads(pickle.dumps(self.callback))  # as `ddp_spawn` does
        self.module, others = Module(), []
        if finder:
            others = [
                lightning.callbacks.LearningRateFinder(num_training_steps=5, update_attr=False)
            ]
        self.trainer = lightning.Trainer(
            accelerator="cpu",
            devices=world,
            strategy=chosen,
            default_root_dir=folder,
            callbacks=[self.callback] * compressed + others,
            use_distributed_sampler=False,
            logger=logs and lightning.loggers.TensorBoardLogger(folder),
            log_every_n_steps=2,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )

    def fit(self, steps, **options):
        ours = rows(32)[self.trainer.global_rank :: 4]
        self.trainer.fit_loop.max_epochs = steps // 2
        self.trainer.fit(self.module, torch.utils.data.DataLoader(ours, 4), **options)
        return weights(self.module)


def _fit_and_resume(rank, world, folder, strategy, package):
    as_torchrun_would(rank, world)
    whole, halves, twin, resumed = (
        Job(strategy, folder, compressed, package) for compressed in (True, True, False, True)
    )
    ours, kind = whole.fit(STEPS), qcomm.FSDPState if strategy == "fsdp2" else qcomm.HookState
    assert isinstance(whole.callback.state, kind)
    for job, name in ((halves, "ours"), (twin, "twin")):
        job.fit(2)
        job.trainer.save_checkpoint(folder / name)
    assert_trains_like(ours, twin.fit(STEPS))
    assert torch.equal(halves.fit(STEPS), ours)
    assert torch.equal(resumed.fit(STEPS, ckpt_path=folder / "ours"), ours)

    late = Job(strategy, folder, True, package)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        late.fit(STEPS, ckpt_path=folder / "twin")
    assert any("goes on from step 2" in str(each.message) for each in caught) == (rank == 0)
    assert [job.callback.state.step for job in (whole, halves, resumed, late)] == [STEPS] * 4
    return ours


@pytest.mark.parametrize(
    ("strategy", "package"),
    [("ddp", "lightning.pytorch"), ("ddp", "pytorch_lightning"), ("fsdp2", "lightning.pytorch")],
)
def test_it_fits_resumes_and_fits_again(ranks, tmp_path, strategy, package):
    assert_identical(ranks(2).run(_fit_and_resume, tmp_path, strategy, package))


def _after_a_search(rank, world, folder):
    """The learning rate finder trains for some steps, and then restores a checkpoint."""
    as_torchrun_would(rank, world)
    plain, searching = Job("ddp", folder), Job("ddp", folder, finder=True)
    assert torch.equal(searching.fit(STEPS), plain.fit(STEPS))
    return searching.callback.state.step


def test_it_follows_a_trainer_that_rewinds(ranks, tmp_path):
    assert ranks(2).run(_after_a_search, tmp_path) == [STEPS] * 2


def _logged(rank, world, folder):
    as_torchrun_would(rank, world)
    (job := Job("ddp", folder, logs=True, options={})).fit(STEPS)
    return job.callback.state.bytes_sent, job.callback.state.bytes_saved


def test_scalars_reach_tensorboard_at_the_usual_interval(ranks, tmp_path):
    assert_logged(tmp_path, "", [1, 3], *ranks(2).run(_logged, tmp_path)[0])


def _launched(rank, world, folder):
    """The default format changes at step 16."""
    as_torchrun_would(rank, world)
    expected = {
        each: Job(each, folder, format=None, options={}).fit(18) for each in ("ddp", "fsdp2")
    }
    own = Job("ddp", folder).fit(STEPS)
    switch_on()
    assert torch.equal(Job("ddp", folder).fit(STEPS), own)
    for strategy, ours in expected.items():
        with lines() as said:
            (job := Job(strategy, folder, compressed=False)).fit(16)
        assert [line.split()[0] for line in said] == ["hooked"] * (rank == 0)
        job.trainer.save_checkpoint(folder / strategy)
        resumed = Job(strategy, folder, compressed=False).fit(18, ckpt_path=folder / strategy)
        assert torch.equal(resumed, ours)


def test_qcomm_run_fits_and_resumes_as_the_callback_does(ranks, tmp_path):
    run_once(ranks(2), _launched, tmp_path)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_one_process_trains_unchanged(tmp_path):
    job = Job("auto", tmp_path)
    assert torch.equal(job.fit(2), Job("auto", tmp_path, compressed=False).fit(2))
    job.trainer.save_checkpoint(tmp_path / "saved")
    assert torch.equal(Job("auto", tmp_path).fit(4, ckpt_path=tmp_path / "saved"), job.fit(4))
