"""The rows for CUDA. `python -m benchmarks.host` starts this over the stubs."""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.futures import Future

import qcomm
from benchmarks.host import kernels
from benchmarks.host.clock import Row, Stopwatch, Timer, report, timer
from devtools import stub_cuda
from devtools.stub_cuda import models
from qcomm import _torch
from qcomm.integrations import one_node

RANKS = 8
FORMAT = "int8"
BUCKET = 25 * 2**20 // 4  # values
BUCKETS = 3
PARAMETERS = 40  # in a bucket: at four launches each, a step does not fill a GPU's queue
MOST_FOR_THE_HOOK = 2

after_backward = torch.autograd.Variable._execution_engine.queue_callback


def rows() -> Iterator[Row]:
    def hook(name: str, timers: Callable[..., tuple[Timer, Timer]], **options: Any) -> Row:
        timers = functools.partial(timers, **options)
        return Row(f"DDP hook, {name}", "`bf16_compress_hook`", MOST_FOR_THE_HOOK, timers)

    yield hook("called on a bucket of one parameter", hooks_alone)
    yield hook(f"in backward, {PARAMETERS} parameters a bucket", hooks_in_backward)
    yield hook("in backward, with error feedback", hooks_in_backward, error_feedback=True)
    mesh = init_device_mesh("cuda", (2, RANKS // 2))
    yield hook("in backward, on two nodes of four", hooks_in_backward, nodes=2)
    yield hook("in backward, on two nodes that a mesh names", hooks_in_backward, group=mesh)
    yield Row("FSDP2's reduce-scatter", "FSDP2's own", None, reduce_scatters)
    yield Row("`all_reduce`", "`dist.all_reduce`", None, all_reduces)
    yield from kernels.rows("cuda")


def step(model: nn.Module) -> None:
    model.zero_grad()
    model(torch.zeros((), device="cuda")).backward()


def hooks_alone() -> tuple[Timer, Timer]:
    """Hand the buckets of one step to each hook, again and again."""
    buckets: list[dist.GradBucket] = []

    def keep(state: object, bucket: dist.GradBucket) -> Future[Tensor]:
        buckets.append(bucket)
        future: Future[Tensor] = Future(devices=[bucket.buffer().device])
        future.set_result(bucket.buffer())
        return future

    model = models.ddp(BUCKETS, [(BUCKET,)])
    model.register_comm_hook(None, keep)
    step(model)  # DDP rebuilds its buckets after this one
    buckets.clear()
    step(model)
    check_sizes([bucket.buffer().numel() for bucket in buckets])

    def of(hook: Callable[..., Future[Tensor]], state: object) -> Timer:
        whole = timer(lambda: [f.wait() for f in [hook(state, each) for each in buckets]], 1)
        return lambda: whole() / BUCKETS

    state = qcomm.HookState(FORMAT, dist.group.WORLD)
    return of(qcomm.allreduce_hook, state), of(bf16_compress_hook, None)


def hooks_in_backward(nodes: int = 1, **options: Any) -> tuple[Timer, Timer]:
    group = models.group_on_nodes(nodes)
    return (
        in_backward(group, lambda model: qcomm.compress_ddp(model, FORMAT, **options)),
        in_backward(group, lambda model: model.register_comm_hook(group, bf16_compress_hook)),
    )


def in_backward(group: dist.ProcessGroup, install: Callable[[nn.Module], object]) -> Timer:
    """Time a hook in real steps, with whatever it runs before forward and after backward."""
    model = models.ddp(BUCKETS, models.uneven(PARAMETERS, BUCKET), process_group=group)
    model._set_ddp_runtime_logging_sample_rate(10**9)  # DDP's own timers stall the host
    watch, sizes, register = Stopwatch(), [], model.register_comm_hook

    def register_timed(state: object, hook: Callable[..., Future[Tensor]]) -> None:
        def timed(state: object, bucket: dist.GradBucket) -> Future[Tensor]:
            sizes.append(bucket.buffer().numel())
            if bucket.is_last():
                after_backward(watch.start)
            future = watch.during(hook, state, bucket)
            if bucket.is_last():
                after_backward(watch.stop)
            return future

        register(state, timed)

    model.register_forward_pre_hook(watch.start)
    with mock.patch.object(model, "register_comm_hook", register_timed):
        install(model)
    model.register_forward_pre_hook(watch.stop)
    step(model)

    def seconds() -> float:
        sizes.clear()
        watch.take()
        step(model)
        check_sizes(sizes)
        return watch.take() / BUCKETS

    return seconds


def check_sizes(sizes: list[int]) -> None:
    if sizes != [BUCKET] * BUCKETS:
        raise RuntimeError(f"DDP made buckets of {sizes} values, not {BUCKETS} of {BUCKET}")


def reduce_scatters() -> tuple[Timer, Timer]:
    def of(compressed: bool) -> Timer:
        model, watch = models.layers(1, models.uneven(PARAMETERS, BUCKET)), Stopwatch()
        fully_shard(model)
        if compressed:
            qcomm.compress_fsdp(model, FORMAT)
        kind = type(_torch.fsdp.sharded_groups(model)[0].collectives[0])
        call = kind.__call__

        def seconds() -> float:
            with mock.patch.object(kind, "__call__", lambda *a, **k: watch.during(call, *a, **k)):
                step(model)
            return watch.take()

        return seconds

    return of(compressed=True), of(compressed=False)


def all_reduces() -> tuple[Timer, Timer]:
    x = torch.zeros(BUCKET, device="cuda")
    return timer(lambda: qcomm.all_reduce(x, format=FORMAT), 5), timer(
        lambda: dist.all_reduce(x), 5
    )


if __name__ == "__main__":
    stub_cuda.be_rank_0(RANKS)
    one_node.silence()
    if stub_cuda.is_stub("cudaMalloc"):
        where = "No GPU: over stubs of CUDA and NCCL, without cuDNN or the driver's own time"
    else:
        where = f"On {torch.cuda.get_device_name()}, with a stub of NCCL that sends nothing"
    print(f"{where}. torch {torch.__version__}, rank 0 of {RANKS}, 25 MiB as `{FORMAT}`\n")
    report(rows(), "cuda", sys.argv[1:])
    os._exit(0)
