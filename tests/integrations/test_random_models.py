"""Train random small models beside an uncompressed twin, and check each parameter."""

import math
from typing import NamedTuple

import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.fsdp import fully_shard

from tests.collectives.truth import assert_identical
from tests.integrations.models import (
    assert_equal,
    compress,
    fsdp_mesh,
    gradients_of,
    still_owed,
    wrap,
)
from tests.ranks import device

# The most that one rounding moves a value, as a share of the largest magnitude in its group.
# int8: half of a 255th of a range of 2. fp8, mxfp8 and bf16: half a step of 3 or 7 mantissa bits.
# mx4: half of the step from 4 to 6 at a peak of 5, or from a peak under 8 down to 6; twice that if
# it rounds at random. int4: a tenth of the rotated peak, which is at most 1, for each of 32 values
# that are summed by a transform that keeps lengths: 32**0.5 / 8.
WORST = {
    "int8": 1 / 255,
    "bf16": 2**-8,
    "fp8": 2**-4,
    "mxfp8": 2**-4,
    "mx4": 1 / 4,
    "mx4:stochastic_casting=true": 1 / 2,
    "int4": 32**0.5 / 8,
    "rot6": 17 / 64,  # as in docs/formats.md
}
STEPS = 5


class Case(NamedTuple):
    kind: str
    layout: object
    format: str
    feedback: bool
    vocabulary: int
    width: int
    hidden: list[int]
    loudness: list[int]  # powers of ten that each hidden layer's gradients are multiplied by
    tied: bool
    frozen: int
    unused: bool
    microbatches: int
    overflow: int
    resume: int
    bucket_cap_mb: float
    seed: int


cases = st.builds(
    Case,
    kind=st.sampled_from(["ddp", "fsdp", "hsdp"]),
    layout=st.sampled_from([4, "aabb"]),
    format=st.sampled_from(list(WORST)),
    feedback=st.booleans(),
    vocabulary=st.integers(6, 40),
    width=st.integers(1, 70),
    hidden=st.lists(st.integers(1, 70), min_size=1, max_size=3),
    loudness=st.lists(st.integers(-4, 4), min_size=3, max_size=3),
    tied=st.booleans(),
    frozen=st.integers(1, 12),
    unused=st.booleans(),
    microbatches=st.integers(1, 2),
    overflow=st.integers(0, STEPS - 2),
    resume=st.integers(0, STEPS - 1),
    bucket_cap_mb=st.sampled_from([0.0005, 0.01, 25]),
    seed=st.integers(0, 2**16),
)


class Net(nn.Module):
    def __init__(self, case):
        super().__init__()
        torch.manual_seed(case.seed)
        self.table = nn.Embedding(case.vocabulary, case.width, padding_idx=0)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(case.width, size), nn.ReLU(), nn.Linear(size, case.width))
            for size in case.hidden
        )
        self.spare = nn.Linear(case.width, 3) if case.unused else None
        self.head = nn.Linear(case.width, case.vocabulary)
        if case.tied:
            self.head.weight = self.table.weight
        for index, parameter in enumerate(self.parameters()):
            parameter.requires_grad_(index != case.frozen)
        self.factors = [10.0**power for power in case.loudness]
        self.to(device())

    def forward(self, tokens):
        x = self.table(tokens)
        for block, factor in zip(self.blocks, self.factors, strict=False):
            y = block(x)
            x = x + y.detach() + (y - y.detach()) * factor
        return nn.functional.cross_entropy(self.head(x), tokens.roll(1))


def _wrapped(case, world):
    module = Net(case)
    if case.kind == "ddp":
        return wrap(module, "ddp", case.bucket_cap_mb, find_unused_parameters=case.unused)
    for block in module.blocks:
        fully_shard(block, mesh=fsdp_mesh(world) if case.kind == "fsdp" else fsdp_mesh(2, 2))
    return wrap(module, case.kind)


def _backward(model, case, rank, step):
    model.zero_grad()
    generator = torch.Generator().manual_seed(case.seed + 100 * step + rank)
    for part in range(case.microbatches):
        last = part == case.microbatches - 1
        model.require_backward_grad_sync = last
        getattr(model, "set_requires_gradient_sync", bool)(last)
        loss = model(torch.randint(case.vocabulary, (2,), generator=generator).to(device()))
        (loss * (math.inf if (step, part, rank) == (case.overflow, 0, 1) else 1)).backward()
    return gradients_of(model)


def _over_ranks(tensors, op):
    """All in one collective."""
    flat = torch.cat([each.flatten() for each in tensors.values()]).to(device())
    dist.all_reduce(flat, op)
    parts = flat.split([each.numel() for each in tensors.values()])
    return {name: part.view_as(tensors[name]) for name, part in zip(tensors, parts, strict=True)}


def _train(rank, world, case):
    model, twin, alone = _wrapped(case, world), _wrapped(case, world), Net(case)
    state = compress(model, case.format, error_feedback=case.feedback)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-2)
    resumed, debts, peaks = None, {}, {}
    for step in range(STEPS):
        if step == case.resume:  # with other buckets
            resumed = _wrapped(case._replace(bucket_cap_mb=0.003), world)
            other = compress(resumed, case.format, error_feedback=case.feedback)
            other.load_state_dict(state.state_dict())
        for each in filter(None, (twin, resumed)):
            each.load_state_dict(model.state_dict())
        weights = {name.removeprefix("module."): w for name, w in model.state_dict().items()}
        alone.load_state_dict({n: getattr(w, "full_tensor", w.clone)() for n, w in weights.items()})
        actual, expected, own = (_backward(m, case, rank, step) for m in (model, twin, alone))
        again = _backward(resumed, case, rank, step) if resumed else actual
        assert actual.keys() == expected.keys()
        owed = _over_ranks(still_owed(state.state_dict()), dist.ReduceOp.SUM)

        if step == case.overflow:
            assert not all(gradient.isfinite().all() for gradient in actual.values())
            assert not any(values.any() for values in owed.values())
            debts = {}
            continue
        assert_equal(again, actual)
        magnitudes = _over_ranks({name: own[name].abs() for name in actual}, dist.ReduceOp.MAX)
        for name, gradient in actual.items():
            largest = magnitudes[name]
            idle = ~largest.any(-1)
            assert not gradient[idle].any(), name
            peaks[name] = max(peaks.get(name, 0), float(largest.max()))
            error = expected[name].double() - gradient
            if case.feedback:  # nothing is lost, but for fp32's roundings: under 8 in each step
                debts[name] = debts.get(name, 0) + error
                assert (debts[name] - owed[name]).abs().max() <= STEPS * 2**-20 * peaks[name], name
            else:  # of its own gradients, through at most three roundings
                bound = (1 + WORST[case.format]) ** 3 - 1
                assert error.abs().max() <= bound * largest.max(), name
        optimizer.step()
    return actual


@settings(max_examples=20)
@given(case=cases)
def test_every_promise_holds_for_each_parameter(ranks, case):
    assert_identical(ranks(case.layout).run(_train, case))
