"""Kernels for layer and RMS norm: each row has its own statistics, and each column is a channel.

A tile is ROWS rows of COLUMNS values. A row that fits is read once and stays in registers; a WIDE
one takes several tiles and is read twice. The row width is passed as `vectors` * VECTOR, which
tells the compiler that rows are aligned. `inverse_count` is 1 / width.
"""

import triton
import triton.language as tl

from qcomm.triton.floats import narrow
from qcomm.triton.norm.statistics import (
    inverse_deviation,
    kernel,
    load,
    load_or,
    load_statistics,
    settle,
)


@kernel
def forward(
    x: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    statistics: tl.tensor,
    rows: tl.int64,
    vectors: tl.int32,
    inverse_count: tl.float32,
    eps: tl.float32,
    CENTERED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDE: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """y = (x - mean) / sqrt(variance + eps) * weight + bias, with a mean of 0 unless CENTERED.

    Each program takes ROWS rows. Sums are shifted by the first tile's mean to limit cancellation.
    """
    width = vectors * VECTOR
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    x += row * width
    out += row * width
    mask = (row < rows) & (column < width)
    values = load(x + column, mask)
    pivot = tl.zeros([ROWS, 1], tl.float32)
    if CENTERED:
        pivot = tl.sum(values, 1, keep_dims=True) * (1.0 / COLUMNS if WIDE else inverse_count)
    sums = tl.where(mask, values - pivot, 0.0)
    squares = sums * sums
    if WIDE:
        for start in range(COLUMNS, width, COLUMNS):
            inside = (row < rows) & (start + column < width)
            shifted = tl.where(inside, load(x + start + column, inside) - pivot, 0.0)
            sums += shifted
            squares += shifted * shifted
    offset = tl.sum(sums, 1, keep_dims=True) * inverse_count if CENTERED else pivot
    mean, remainder, variance = settle(
        pivot, offset, tl.sum(squares, 1, keep_dims=True) * inverse_count
    )
    tl.store(statistics + row, mean, row < rows)
    tl.store(statistics + rows + row, remainder, row < rows)
    tl.store(statistics + 2 * rows + row, variance, row < rows)
    scale = inverse_deviation(variance, eps)
    for start in range(0, width if WIDE else 1, COLUMNS):
        columns = start + column
        inside = (row < rows) & (columns < width)
        if WIDE:
            values = load(x + columns, inside)
        y = (values - mean - remainder) * scale * load_or(weight, columns, columns < width, 1.0)
        if bias is not None:
            y += load(bias + columns, columns < width)
        tl.store(out + columns, narrow(y, out.dtype.element_ty), inside)


@kernel
def add_up(
    grad: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    statistics: tl.tensor,
    sums: tl.tensor,
    rows: tl.int64,
    vectors: tl.int32,
    eps: tl.float32,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """sums[0] = sum(g * x_hat) and sums[1] = sum(g), with g = dy * weight.

    Each program takes one wide row, and `sums` is [2, rows].
    """
    width = vectors * VECTOR
    row = tl.program_id(0).to(tl.int64)
    mean, remainder, scale = load_statistics(statistics, rows, row, row < rows, eps)
    slope = tl.zeros([COLUMNS], tl.float32)
    level = slope
    for start in range(0, width, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        offsets, mask = row * width + column, column < width
        g = load(grad + offsets, mask) * load_or(weight, column, mask, 1.0)
        slope += g * _standardized(x + offsets, mask, mean, remainder, scale)
        level += g
    tl.store(sums + row, tl.sum(slope))
    tl.store(sums + rows + row, tl.sum(level))


@kernel
def backward(
    grad: tl.tensor,
    x: tl.tensor,
    grad_input: tl.tensor,
    weight: tl.tensor,
    statistics: tl.tensor,
    sums: tl.tensor,
    parts: tl.tensor,
    rows: tl.int64,
    vectors: tl.int32,
    slabs: tl.int32,
    inverse_count: tl.float32,
    eps: tl.float32,
    CENTERED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """dx = (g - mean(g) - x_hat * mean(g * x_hat)) / sqrt(variance + eps), with g = dy * weight.

    grad_weight = sum(dy * x_hat) and grad_bias = sum(dy), down each column. Unless CENTERED,
    mean(g) is left out.

    Each program takes COLUMNS columns of every `slabs`-th tile of rows, and writes those two
    partial sums to `parts`, [slabs, 2, width]. `sums` comes from `add_up`, or is None if a tile
    holds whole rows. `grad_input` or `parts` may be None.
    """
    width = vectors * VECTOR
    slab = (tl.program_id(0) % slabs).to(tl.int64)
    column = (tl.program_id(0) // slabs * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    gain = load_or(weight, column, column < width, 1.0)
    grad_weight = tl.zeros([ROWS, COLUMNS], tl.float32)
    grad_bias = grad_weight
    for first in range(slab * ROWS, rows, slabs * ROWS):
        row = (first + tl.arange(0, ROWS))[:, None]
        offsets, mask = row * width + column, (row < rows) & (column < width)
        dy = load(grad + offsets, mask)
        mean, remainder, scale = load_statistics(statistics, rows, row, row < rows, eps)
        x_hat = _standardized(x + offsets, mask, mean, remainder, scale)
        grad_weight += dy * x_hat
        grad_bias += dy
        if grad_input is not None:
            g = dy * gain
            if sums is None:
                slope, level = tl.sum(g * x_hat, 1, keep_dims=True), tl.sum(g, 1, keep_dims=True)
            else:
                slope, level = load(sums + row, row < rows), load(sums + rows + row, row < rows)
            if CENTERED:
                g -= level * inverse_count
            dx = (g - x_hat * (slope * inverse_count)) * scale
            tl.store(grad_input + offsets, narrow(dx, grad_input.dtype.element_ty), mask)
    if parts is not None:
        part = parts + slab * 2 * width + column
        tl.store(part, tl.sum(grad_weight, 0, keep_dims=True), column < width)
        if CENTERED:
            tl.store(part + width, tl.sum(grad_bias, 0, keep_dims=True), column < width)


@triton.jit
def _standardized(
    x: tl.tensor, mask: tl.tensor, mean: tl.tensor, remainder: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    return tl.where(mask, (load(x, mask) - mean - remainder) * scale, 0.0)
