"""What `qcomm run` does to a job's models and sums, beside the lines that a user would write."""

import contextlib
import gc
import io
import multiprocessing.util
import re
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import qcomm
from qcomm.integrations import one_node
from qcomm.launcher import job
from tests.integrations.models import batch, fsdp_mesh, mlp
from tests.launcher.shared import lines, run_once, switch_on
from tests.trainers.shared import weights

WIDTH = 128  # a weight has as many values as a region asks for


def _ddp():
    return DistributedDataParallel(mlp(2, WIDTH))


def _fsdp():
    model = mlp(2, WIDTH)
    for module in (*model, model):
        fully_shard(module, mesh=fsdp_mesh(dist.get_world_size()))
    return model


def _train(model, steps=3, by_hand=False, microbatches=1):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for step in range(steps):
        optimizer.zero_grad()
        for part in range(microbatches):
            model(batch(dist.get_rank(), step + 50 * part, WIDTH)).square().mean().backward()
        for parameter in model.parameters() if by_hand else ():
            dist.all_reduce(parameter.grad)
        optimizer.step()
    return weights(model)


class Unhashable(torch.nn.Identity):
    __hash__ = None


def _with(line, model):
    line(model)
    return model


def _last_line():
    with lines() as said:
        multiprocessing.util._run_finalizers(0)
    return said


def _as_the_lines(rank, world):
    """18 steps reach past the warm-up."""
    expected = [
        _train(_with(qcomm.compress_ddp, _ddp()), 18, microbatches=2),
        _train(_with(qcomm.compress_fsdp, _fsdp()), 18),
    ]
    with qcomm.compress("rot8"):
        expected.append(_train(mlp(2, WIDTH), by_hand=True))
    assert not torch.equal(expected[2], _train(mlp(2, WIDTH), by_hand=True))

    with lines() as said:
        switch_on()
        model, sharded = _ddp(), _fsdp()
        if rank == 0:  # as for a summary of the model
            model(batch(0, 0, WIDTH))
        with torch.no_grad():
            sharded(batch(0, 0, WIDTH))
        sharded.reshard()
        found = [
            _train(model, 18, microbatches=2),
            _train(sharded, 18),
            _train(mlp(2, WIDTH), by_hand=True),
        ]
    assert all(map(torch.equal, found, expected))

    values = batch(0, 0, WIDTH * 32)  # no gradient, so the sum of equal values is exact
    dist.all_reduce(total := values.clone())
    assert torch.equal(total, world * values)

    assert Unhashable()(1) == 1
    late = mlp(2, WIDTH)
    late[0].requires_grad_(False)
    late = DistributedDataParallel(late)
    late.module.requires_grad_(True)
    with pytest.warns(RuntimeWarning, match="drift apart, with or without qcomm"):
        _train(late)

    model = weakref.ref(model)
    gc.collect()
    assert model() is None
    return said


def test_models_train_as_with_their_lines(ranks):
    first, *others = run_once(ranks("aabb"), _as_the_lines)
    default = "4 ranks on 2 nodes. Gradients travel as rot5 after 16 steps in rot8"
    assert first == [
        f"hooked Sequential under DDP, with {default}.",
        f"hooked FSDPSequential under FSDP2, with {default}, and weights losslessly.",
        "found sums of gradients, with 4 ranks on 2 nodes. They travel as rot8.",
    ]
    assert not any(others)


def _left_alone(rank, world):
    def hooked_late():
        with torch.no_grad():
            (model := _ddp())(batch(0, 0, WIDTH))
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
        return model

    def in_exact():
        with qcomm.exact():
            return _train(_ddp())

    jobs = [
        in_exact,
        lambda: _train(hooked_late()),
        lambda: _train(_with(lambda model: qcomm.compress_ddp(model, "int8"), _ddp())),
        lambda: _train(_with(lambda model: qcomm.compress_fsdp(model, "int8"), _fsdp())),
    ]
    expected = [each() for each in jobs]
    with lines() as said:
        switch_on(format="rot4")
        assert all(torch.equal(each(), ours) for each, ours in zip(jobs, expected, strict=True))
    return said


def test_a_programs_own_hooks_and_regions_hold(ranks):
    assert run_once(ranks(2), _left_alone)[0] == [
        "Sequential under DDP is left alone, since it runs in a region of the program's.",
        "Sequential under DDP is left alone, since it has a hook already.",
        "FSDPSequential under FSDP2 is left alone, since it has a hook already.",
    ]


def _inside_a_node(rank, world):
    """As in a pipeline whose stages are the nodes."""
    mesh = fsdp_mesh(2, 2)["shard"]
    jobs = [
        lambda: _train(DistributedDataParallel(mlp(2, WIDTH), process_group=mesh.get_group())),
        lambda: _train(fully_shard(mlp(2, WIDTH), mesh=mesh)),
    ]
    expected = [each() for each in jobs]
    with lines() as said:
        switch_on()
        assert all(torch.equal(each(), ours) for each, ours in zip(jobs, expected, strict=True))
    assert [line.endswith("its gradients stay inside a node.") for line in said] == [True] * 2 * (
        rank == 0
    )

    # 1 MB of gradients in rot8, a gather of 4 MB that stays exact, and a sum inside the node.
    model = torch.nn.Linear(1000, 512, bias=False).bfloat16()
    model(torch.randn(8, 1000).bfloat16()).sum().backward()
    dist.all_reduce(model.weight.grad)
    dist.all_gather(list(torch.zeros(world, 250_000)), torch.zeros(250_000))
    dist.all_reduce(torch.zeros(10**6), group=mesh.get_group())
    return _last_line()


def test_only_what_leaves_a_node_is_compressed_and_counted(ranks):
    (line,), *_ = run_once(ranks("aabb"), _inside_a_node)
    figures = [float(each) for each in re.findall(r"([\d.]+) (?:kB|MB|times)", line)]
    saved, sent, plain, fewer, exact, in_all = figures
    # Rank 0 has half of what leaves its node. A ring takes three quarters of a gather round.
    assert (plain, exact) == (512, 1.5)
    assert sent == pytest.approx(plain * 8.25 / 16, rel=0.02)
    assert (saved, fewer) == pytest.approx((plain - sent, plain / sent), rel=0.005)
    assert in_all == pytest.approx((plain + 1500) / (sent + 1500), abs=0.006)
    assert "mostly in all_gather" in line


def _joined(rank, world):
    """Rank 1 has no data at all."""

    def train(model):
        with model.join():
            _train(model, 3 * (rank == 0))
        return weights(model)

    expected = train(_with(qcomm.compress_ddp, _ddp()))
    switch_on()
    assert torch.equal(train(_ddp()), expected)


def test_a_rank_with_no_forward_pass_joins(ranks):
    run_once(ranks(2), _joined)


def _on_one_node(rank, world):
    one_node._has_said = False
    with lines() as at_the_start:
        switch_on()
    with lines() as later:
        _train(_ddp())
    return at_the_start, later


def test_a_job_on_one_node_is_told_so_once(ranks):
    ((notice,), (hooked,)), others = run_once(ranks(2), _on_one_node)
    assert notice.startswith("all 2 ranks are on one node")
    assert hooked.startswith("hooked Sequential under DDP")
    assert others == ([], [])


def _nothing_to_compress(rank, world):
    switch_on()
    dist.all_reduce(torch.ones(WIDTH, WIDTH))
    dist.all_reduce(torch.ones(1))
    return _last_line()


def test_the_last_line_says_why_nothing_was_saved(ranks):
    assert run_once(ranks(2), _nothing_to_compress)[0] == [
        "rank 0 saved no bytes. It hooked no model, and no sum with other ranks was known to hold "
        "gradients, of at least 16,384 values."
    ]
    assert run_once(ranks(1), _nothing_to_compress) == [
        ["there was nothing to compress, since the job has one rank."]
    ]


def _odd_ones_out(rank, world):
    job._PATIENCE = timedelta(seconds=1)
    if rank < 2:
        with pytest.raises(RuntimeError, match=r"ranks \[2\] did not start under qcomm run"):
            switch_on()


def _other_options(rank, world):
    with pytest.raises(ValueError, match="rank 0 has no options but rank 1 has --profile;"):
        switch_on("profile" if rank else "compress")


@pytest.mark.parametrize("function", [_odd_ones_out, _other_options])
def test_nodes_that_were_started_differently_get_an_error(ranks, function):
    run_once(ranks(3), function)


def _two_optimizers(model, steps):
    optimizers = [torch.optim.SGD(layer.parameters(), 0.1) for layer in model.module]
    for step in range(steps):
        model.zero_grad()
        with model.no_sync():
            model(batch(dist.get_rank(), step, WIDTH)).sum().backward()
        model(torch.randn(8, WIDTH)).sum().backward()
        for optimizer in (optimizers[0], *optimizers):  # ZeRO steps one several times
            optimizer.step()
    return weights(model)


def _no_optimizer(model, steps):
    for step in range(steps):
        model.zero_grad()
        with model.no_sync():
            model(batch(dist.get_rank(), step, WIDTH)).sum().backward()
        model(torch.randn(8, WIDTH)).sum().backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.1 * parameter.grad
    return weights(model)


def _profiled(rank, world, train, steps):
    expected = train(_ddp(), steps)
    with lines() as said, contextlib.redirect_stdout(io.StringIO()) as out:
        switch_on("profile", "rot4")
        assert torch.equal(train(_ddp(), steps), expected)
    return out.getvalue(), said + _last_line()


@pytest.mark.parametrize("train", [_two_optimizers, _no_optimizer])
def test_a_profile_changes_no_bit_and_covers_three_steps(ranks, train):
    (verdict, said), others = run_once(ranks("ab"), _profiled, train, 7)
    assert (said, others) == (["profiled steps 3 to 5. The job goes on."], ("", []))
    (row,) = (line.split() for line in verdict.splitlines() if " on 2 nodes " in line)
    nbytes = f"{3 * 4 * 2 * (WIDTH * WIDTH + WIDTH):,}"  # so no broadcast from start-up
    assert (row[0], *row[7:11]) == ("all_reduce", "float32", "3", nbytes, nbytes)
    assert f"{16 / 4.25:.2f} times fewer bytes" in verdict
    assert "\n    qcomm run --format rot4 COMMAND...\n" in verdict


def test_a_short_job_is_told_why_it_has_no_verdict(ranks):
    verdict, (line,) = run_once(ranks(2), _profiled, _two_optimizers, 3)[0]
    assert not verdict
    assert line.endswith("a profile needs 5 optimizer steps, and rank 0 was seen to take 3.")
