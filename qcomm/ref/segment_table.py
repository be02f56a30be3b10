"""How kernels see a buffer whose rows hold several parameters side by side.

The buffer comes *packed*. In its *padded* form, each parameter is filled up to whole groups, and
their order may differ. A table has an int64 `Entry` for each parameter, in the padded order, and
one more that starts where the last ends. Tensors have two dimensions, and a last stride of 1. Each
row of the buffer is one of FSDP's *shards*; an all-reduce has only one.

A parameter is *balanced* by dividing each value by its *unit*: a power of two for the value's row
of the parameter, times one for its column. `exponents` holds a byte for each row and column. With
bytes r and c, the unit is 2**(r + c - 254), kept within 2**-126 and 2**126. Each back end has three
kernels that walk a table.

`balance.measure(packed, exponents, table, rows, count)` writes the first `count` exponents. The
first `rows` of them are those of rows. It ignores NaN and Inf, and its means leave out zeros.

1. Divide each column by the power of two at or under its largest magnitude, so that a few large
   columns do not decide the size of a row.
2. A row's power is then the one at or under its mean magnitude. A root mean square would follow any
   column whose largest value is small by chance.
3. Divide each row by that, so that a few large rows do not decide the size of a column. A column's
   power is the one nearest to its root mean square, times that of step 1.

In `segments.run(job, padded, other, table, first, exponents, shards, values, scale)`, `padded`
holds the columns from `first` on. With no `exponents`, every unit is 1. `shards` numbers the rows
of `padded`, unless they are 0, 1, 2, ... Its jobs:

PAD    Write the packed `other`, divided by its units, into `padded`, and fill the padding.
UNPAD  Write `padded`, times its units, into the packed `other`. In both, the two may be one tensor.
LEND   Move the fp32 residuals in `other` to `padded`, divided by their units. Both have the shape
       of `values`, and a residual stays behind where that has a zero. Of a balanced parameter's, at
       most `MOST_LENT / scale` units move, so that none swamps a gradient that has since shrunk.
REPAY  Add `padded`, times its units, to `other`, which has its shape. Both are fp32.

The CPU back end also has `segments.convert`, which joins PAD to encoding and UNPAD to decoding.

`tally.run(values, decoded, table, first, limit, units)` compares those columns, `values`, with the
fp32 `decoded` of the same shape. It gives a float64 *tally* for each parameter, without its
padding: a `Totals`, then a `Magnitudes` for each of `SPREADS`. `limit` is an fp32 number, the
largest magnitude that the format does not clamp. `units` is None, or what an earlier call gave for
the same values. Then each `total` and `squares` is of magnitudes that were divided by their `most`,
unless that is 0, and `drift` is in the error's unit. No kernel waits for its device, and the same
call gives the same bits.
"""

import math
from typing import Any, NamedTuple

PAD, UNPAD, LEND, REPAY = range(4)
MOST_LENT = 16.0


class Entry(NamedTuple):
    """Value i of shard s is in row `first_row + s * rows + i // row_width` of the exponents, and in
    column `first_column + s * column_step + i % row_width // taps`."""

    start: int  # in the padded buffer
    length: int = 0
    packed_start: int = 0
    pads_with_last: int = 0  # or else with zeros
    rows: int = 0  # in each shard; 0 if the parameter is not balanced, and so has no exponents
    row_width: int = 1
    taps: int = 1  # neighbours that count as one column, as a convolution's do
    first_row: int = 0
    first_column: int = 0
    column_step: int = 0  # 0 if the shards have the same columns


FIELDS = len(Entry._fields)
COLUMNS = Entry(*range(FIELDS))  # where each field lies in a row of the table


class Totals(NamedTuple):
    """Of values x that decode to y. A value is *kept* if both are finite."""

    numel: Any
    low: Any  # the least finite x
    high: Any
    drift: Any  # the sum of y - x, where kept
    nans: Any  # in x
    infs: Any
    non_finite_outputs: Any
    overflows: Any  # |x| > limit or y is infinite, but not both are NaN or Inf
    lost: Any  # the overflows whose y is not finite


class Magnitudes(NamedTuple):
    number: Any
    least: Any
    most: Any
    total: Any
    squares: Any


SPREADS = (
    "signal",  # |x|, where kept
    "error",  # |y - x|, where kept
    "relative",  # |y - x| / |x| up to the largest float64, where kept and x is not 0
    "underflows",  # |x|, where x is finite and not 0, and y is 0
)

# For each field of a tally, how two are folded into one, and what it holds for no values.
FOLDS = (
    *Totals("sum", "min", "max", *["sum"] * 6),
    *Magnitudes("sum", "min", "max", "sum", "sum") * len(SPREADS),
)
EMPTY = (
    *Totals(0.0, math.inf, -math.inf, *[0.0] * 6),
    *Magnitudes(0.0, math.inf, 0.0, 0.0, 0.0) * len(SPREADS),
)
SPREAD_STARTS = range(len(Totals._fields), len(FOLDS), len(Magnitudes._fields))
MOSTS = tuple(start + Magnitudes._fields.index("most") for start in SPREAD_STARTS)
