"""Staged kernels for batch and group norm in NCHW, where a channel's values lie in runs.

A set is `width` neighbouring channels, each with `runs` runs of `inner` values: one channel with
a run in every sample for batch norm, and a group with one run each for group norm. A set is read
twice, the second time from cache and while the next one is fetched.
"""

from qcomm.cpu.norm.blocks import Blocks, Total, add
from qcomm.cpu.norm.statistics import Load, Standardizer, Statistics, measure, stretches
from qcomm.cpu.simd.flow import Pointer, Variable, loop, when
from qcomm.cpu.simd.vector import F32, F64, Vector, constant, multiply_add


def forward(
    blocks: Blocks,
    eps: Vector,
    x_address: Vector,
    out_address: Vector,
    weight: Vector,
    bias: Vector,
    statistics_address: Vector,
    measuring: Vector,
    sets: Vector,
    groups: Vector,
    width: Vector,
    runs: Vector,
    inner: Vector,
    start: Vector,
    stop: Vector,
) -> None:
    """y = (x - mean) / sqrt(variance + eps) * weight + bias, worked out as (x - mean) * a + b.

    It measures sets `start` to `stop` if `measuring`, and normalizes them unless `out` is null.
    """
    statistics = Statistics(statistics_address, sets, eps)
    span = width * inner
    stride = groups * span
    for index in loop(start, stop):
        x, out = (blocks.pointer(address) + index * span for address in (x_address, out_address))
        with when(measuring != 0):
            statistics.store(index, *measure(blocks, x, span, runs, stride, centered=True))
        with when(out_address != 0):
            for standardizer, load in statistics.load(index).cases(blocks):
                for member in loop(0, width):
                    channel = index % groups * width + member
                    parameters = (Pointer(address, F32).load(channel) for address in (weight, bias))
                    a, b = map(blocks.operand, standardizer.affine(*parameters))
                    for run in loop(member * inner, runs * stride, stride):
                        for block in blocks.along(0, inner):
                            blocks.prefetch(x + run + span, block.at, block.bank)
                            y = multiply_add(load(x + run, block.at), a, b)
                            blocks.store(out + run, block.at, y)
    blocks.finish()


def backward(
    blocks: Blocks,
    eps: Vector,
    grad_address: Vector,
    x_address: Vector,
    grad_input_address: Vector,
    weight: Vector,
    statistics_address: Vector,
    means: Vector,
    parts: Vector,
    sets: Vector,
    groups: Vector,
    width: Vector,
    runs: Vector,
    inner: Vector,
    start: Vector,
    stop: Vector,
) -> None:
    """dx = (g - level - x_hat * slope) / sqrt(variance + eps), with g = dy * weight.

    level = mean(g) and slope = mean(g * x_hat), over a set. They follow from each channel's
    grad_weight = sum(dy * x_hat) and grad_bias = sum(dy), unless `means` supplies them.

    It covers sets `start` to `stop`. The two sums go to float64 `parts`, which is
    [sets / groups, 2, channels]. It may be null if `means` is not, and so may `grad_input`.
    """
    statistics, weights = Statistics(statistics_address, sets, eps), Pointer(weight, F32)
    span, channels = width * inner, groups * width
    stride = groups * span
    inverse_count = 1.0 / (runs * span).to(F64)

    def differentiate(index: Vector, standardizer: Standardizer, load: Load) -> None:
        addresses = (grad_address, x_address, grad_input_address)
        grad, x, grad_input = (blocks.pointer(address) + index * span for address in addresses)
        first_channel = index % groups * width
        slope, level = Variable(constant(0.0, F64)), Variable(constant(0.0, F64))
        with when(parts != 0):
            for member in loop(0, width):
                total_products, total = Total(blocks), Total(blocks)
                for run in loop(member * inner, runs * stride, stride):
                    for first, last in stretches(inner):
                        products, sums = blocks.sums(), blocks.sums()
                        for block in blocks.along(first, last):
                            dy = block.fresh(blocks.load(grad + run, block.at))
                            add(products[block.bank], dy, load(x + run, block.at))
                            add(sums[block.bank], dy)
                        total_products.add(products)
                        total.add(sums)
                grad_bias = total.get()
                centered = total_products.get() - standardizer.remainder * grad_bias
                grad_weight = centered * standardizer.scale
                part = Pointer(parts, F64) + index // groups * 2 * channels + first_channel
                part.store(member, grad_weight)
                part.store(channels + member, grad_bias)
                gain = weights.load(first_channel + member).to(F64) * inverse_count
                slope.set(slope.get() + gain * grad_weight)
                level.set(level.get() + gain * grad_bias)
        with when(means != 0):
            gain = weights.load(index).to(F64)
            slope.set(gain * Pointer(means, F32).load(index).to(F64))
            level.set(gain * Pointer(means, F32).load(sets + index).to(F64))
        with when(grad_input_address != 0):
            a, b = map(blocks.operand, standardizer.correction(slope.get(), level.get()))
            for member in loop(0, width):
                gain = weights.load(first_channel + member).to(F64)
                gain = blocks.operand(gain * standardizer.scale)
                for run in loop(member * inner, runs * stride, stride):
                    for block in blocks.along(0, inner):
                        blocks.prefetch(x + run + span, block.at, block.bank)
                        blocks.prefetch(grad + run + span, block.at, block.bank)
                        rest = multiply_add(load(x + run, block.at), a, b)
                        dx = multiply_add(blocks.load(grad + run, block.at), gain, rest)
                        blocks.store(grad_input + run, block.at, dx)

    for index in loop(start, stop):
        for case in statistics.load(index).cases(blocks):
            differentiate(index, *case)
    blocks.finish()
