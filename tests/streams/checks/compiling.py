"""Once a few sizes have been seen, no other size compiles or loads a kernel."""

import functools
import random

import pytest
import torch

import qcomm
from tests.streams import log, triton_kernels
from tests.streams.caches import forget_kernels
from tests.streams.workloads import (
    COLLECTIVES,
    FORMAT,
    HOOKS,
    NORMS,
    RANKS,
    cases,
    forward_and_backward,
    values,
)

# Kernels may differ by alignment, for wide accesses. So warming up takes odd multiples of these.
UNITS = [1, 16, 256]
WARM_UP, CALLS = 9, 150


def assert_settles(call, warm_up=WARM_UP, calls=CALLS):
    """`call` takes a function that draws sizes."""
    forget_kernels()  # or an earlier check could have loaded the one that is missing
    rng = random.Random(0)

    def draw_multiple(unit, least, most):
        """Not far above `most`, where a collective would cut it up. Never 1 off a round number."""
        return (rng.randint(least, most) // unit // 32 * 32 + 3) * unit

    def made():
        return (
            len(triton_kernels.heads),
            triton_kernels.counts["compiled"],
            log.integer("module_loads").value,
        )

    for index in range(warm_up):
        call(functools.partial(draw_multiple, UNITS[index % len(UNITS)]))
    settled, launched = made(), log.integer("driver_launches").value
    for index in range(calls):
        call(rng.randint)
        assert made() == settled, (
            f"call {index} compiled or loaded {triton_kernels.heads[settled[0] :]}"
        )
    assert log.integer("driver_launches").value >= launched + calls, "kernels did not launch"


def check_a_new_kernel_is_noticed():
    from tests.streams.planted import fill

    dtypes = iter([torch.float16, torch.float16, torch.float64])
    with pytest.raises(AssertionError, match=r"call 1 .*fill.*f64"):
        assert_settles(lambda draw: fill[(1,)](values(1, dtype=next(dtypes))), warm_up=1)


@cases({"int8": FORMAT, "mx4": "mx4"})
def check_codec_settles(format):
    def call(draw):
        numel = draw(1, 100_000)
        qcomm.decode(qcomm.encode(values(numel), format), format, numel)

    assert_settles(call)


@cases(NORMS)
def check_norm_settles(case):
    make_norm, shape = case
    norm = make_norm().cuda()

    def call(draw):
        x = values(draw(1, 300), *shape)
        forward_and_backward(norm, x, torch.empty_like(x))

    assert_settles(call)


@cases(COLLECTIVES)
def check_collective_settles(case):
    collective, parts = case

    def call(draw):
        part = draw(20_000, 100_000)
        collective(*(values(part * count) for count in parts), format=FORMAT)

    assert_settles(call)


@cases({"rows-of-128": 128, "rows-of-5": 5})
def check_ragged_splits_settle(width):
    def call(draw):
        sent, received = ([draw(0, 40) for _ in range(RANKS)] for _ in range(2))
        received[0] = sent[0]  # this rank's own
        output, input = values(sum(received), width), values(sum(sent), width)
        qcomm.all_to_all_single(output, input, received, sent, format=FORMAT)

    assert_settles(call)


@cases(HOOKS)
def check_hook_settles(make_step):
    step = make_step()
    assert_settles(lambda draw: step(), warm_up=2, calls=3)
