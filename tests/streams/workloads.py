"""What the checks run. Importing this needs no stubs."""

import functools
import itertools

import torch

import qcomm
from devtools.stub_cuda import models

RANKS = 8
SETTLING = 3  # calls alike, by the last of which qcomm has kept all that it will
FORMAT = "int8"
STOCHASTIC = "mx4:stochastic_casting=true"
SMALL = 2**16 + 8 * 24  # values
HUGE = 2**27 + SMALL  # values: enough to be cut into slices, and free since none is touched

COLLECTIVES = {  # with the sizes of their tensors, in parts of one rank; the output is the first
    "all_reduce": (qcomm.all_reduce, [RANKS]),
    "reduce_scatter": (qcomm.reduce_scatter_tensor, [1, RANKS]),
    "all_gather": (qcomm.all_gather_into_tensor, [RANKS, 1]),
    "all_to_all": (qcomm.all_to_all_single, [RANKS, RANKS]),
}
NORMS = {  # a module, and the shape of its input after the batch
    "layer": (functools.partial(qcomm.norm.LayerNorm, 64), (64,)),
    "rms": (functools.partial(qcomm.norm.RMSNorm, 64), (64,)),
    "group": (functools.partial(qcomm.norm.GroupNorm, 4, 16), (16, 4, 4)),
    "batch": (functools.partial(qcomm.norm.BatchNorm2d, 16), (16, 4, 4)),
}


def cases(table):
    """Run a check on each value in `table`. Its keys name the tests."""

    def mark(check):
        check.cases = table
        return check

    return mark


def values(*shape, dtype=torch.float32, offset=0):
    """A tensor that starts `offset` elements into its allocation."""
    numel = torch.Size(shape).numel()
    return torch.empty(offset + numel, dtype=dtype, device="cuda")[offset:].view(shape)


def reuse_memory(sizes):
    """Write to whatever blocks of these sizes the allocator believes are free."""
    held = [values(size) for size in sizes * 8]
    for tensor in held:
        tensor.fill_(0)


def collectives(numel, *, async_op=False, format=FORMAT):
    """Settle each of the four collectives, between a kernel that feeds it and one that reads it."""
    for (function, parts), _ in itertools.product(COLLECTIVES.values(), range(SETTLING + 1)):
        sizes = [numel // RANKS * count for count in parts]
        tensors = [values(size).fill_(1) for size in sizes]
        work = function(*tensors, format=format, async_op=async_op)
        output = tensors[0]
        del tensors  # the caller may drop an input at once
        reuse_memory(sizes)
        if async_op:
            work.is_completed()
            work.wait()
        output.add_(1)


def forward_and_backward(norm, x, gradient):
    x = x.detach().requires_grad_()
    y = norm(x)
    return y, *torch.autograd.grad(y, [x, *norm.parameters()], gradient)


def training_step(model, scaler=None, microbatches=1):
    x = values()

    @torch.no_grad()
    def update():
        for parameter in model.parameters():
            parameter.add_(parameter.grad)

    # torch's own optimizers import the compiler, which takes seconds.
    optimizer = type("Optimizer", (), {"param_groups": [{"params": list(model.parameters())}]})

    def step():
        model.zero_grad()
        for _ in range(microbatches):
            loss = model(x)
            (scaler.scale(loss) if scaler else loss).backward()
        if scaler:  # not `scaler.step`, which reads a flag back to the host
            scaler.unscale_(optimizer)
            scaler.update()
        update()

    return step


def ddp_step(
    numel=SMALL,
    *,
    bucket_view=False,
    nodes=1,
    by_mesh=False,
    dtype=torch.float32,
    scaled=False,
    microbatches=1,
    format=FORMAT,
    **options,
):
    """A step of three buckets, each of four parameters."""
    group = models.group_on_nodes(nodes) if nodes > 1 and not by_mesh else None
    shapes = models.uneven(4, numel)
    model = models.ddp(3, shapes, dtype, gradient_as_bucket_view=bucket_view, process_group=group)
    model._set_ddp_runtime_logging_sample_rate(10**9)  # DDP's own timers stall the host
    if by_mesh:
        options["group"] = torch.distributed.init_device_mesh("cuda", (nodes, RANKS // nodes))
    scaler = torch.amp.GradScaler() if scaled else None
    qcomm.compress_ddp(model, format, grad_scaler=scaler, **options)
    return training_step(model, scaler, microbatches)


def fsdp_step(numel=SMALL, *, async_unshard=False, nodes=1, dtype=torch.float32, format=FORMAT):
    from torch.distributed.fsdp import fully_shard

    model, mesh = models.layers(3, models.uneven(4, numel), dtype), None
    if nodes > 1:
        mesh = torch.distributed.DeviceMesh.from_group(models.group_on_nodes(nodes), "cuda")
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    model._set_unshard_async_op(async_unshard)
    qcomm.compress_fsdp(model, format, error_feedback=True, weight_copy=None if mesh else "auto")
    return training_step(model)


HOOKS = {
    "ddp": ddp_step,
    "ddp-feedback-scaler": functools.partial(
        ddp_step, bucket_view=True, error_feedback=True, scaled=True
    ),
    "ddp-two-nodes": functools.partial(ddp_step, nodes=2, dtype=torch.bfloat16),
    "ddp-mesh": functools.partial(ddp_step, nodes=2, by_mesh=True),
    "ddp-accumulating": functools.partial(ddp_step, microbatches=2),
    "fsdp": fsdp_step,
    "fsdp-async-unshard": functools.partial(fsdp_step, async_unshard=True),
}


# Each of these gives a call, and the user's tensors that it may touch.


def encode(format=FORMAT):
    x = values(SMALL)
    return lambda: qcomm.encode(x, format), [x]


def decode():
    payload = qcomm.encode(values(SMALL), FORMAT)
    return lambda: qcomm.decode(payload, FORMAT, SMALL), [payload]


def norm(name):
    make_norm, shape = NORMS[name]
    module, x, gradient = make_norm().cuda(), values(8, *shape), values(8, *shape)
    tensors = [x, gradient, *module.parameters(), *module.buffers()]
    return lambda: forward_and_backward(module, x, gradient), tensors


def collective(name, numel=SMALL, format=FORMAT, nodes=1):
    function, parts = COLLECTIVES[name]
    tensors = [values(numel // RANKS * count) for count in parts]
    mesh = (
        torch.distributed.init_device_mesh("cuda", (nodes, RANKS // nodes)) if nodes > 1 else None
    )
    return lambda: function(*tensors, group=mesh, format=format), tensors


def ragged_all_to_all():
    sent, received = [3, 0, 7, 1, 9, 4, 4, 2], [3, 5, 0, 8, 2, 2, 6, 1]
    tensors = [values(sum(received), 5), values(sum(sent), 5)]
    return lambda: qcomm.all_to_all_single(*tensors, received, sent, format=FORMAT), tensors


CALLS = {
    "encode": encode,
    "decode": decode,
    **{f"{name}-norm": functools.partial(norm, name) for name in NORMS},
    **{name: functools.partial(collective, name) for name in COLLECTIVES},
    "small-all_reduce": functools.partial(collective, "all_reduce", 1024),
    "all_reduce-on-two-nodes": functools.partial(collective, "all_reduce", nodes=2),
    "all_reduce-in-windows": functools.partial(collective, "all_reduce", HUGE // 2, nodes=2),
    "ragged-all_to_all": ragged_all_to_all,
}
