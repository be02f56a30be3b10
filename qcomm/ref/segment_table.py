"""The segment table, which describes a buffer whose rows hold several parameters side by side.

The buffer arrives *packed*. In its *padded* form, each parameter is padded to whole groups, and
their order may differ. A table has an int64 `Entry` for each parameter, in the padded order, and
one more that starts where the last ends. Tensors have two dimensions, and a last stride of 1. Each
row of the buffer is one of FSDP's *shards*; an all-reduce has only one.

A parameter is *balanced* by dividing each value by its *unit*: a power of two for the value's row
of the parameter, times one for its column. `exponents` holds a byte for each row and column. With
bytes r and c, the unit is 2**(r + c - 254), kept within 2**-126 and 2**126. Each backend has three
kernels that walk a table.

`balance.measure(packed, exponents, table, rows, count)` writes the first `count` exponents, of
which the first `rows` are row exponents. It ignores NaN and Inf, and its means leave out zeros.

1. Divide each column by the power of two at or under its largest magnitude, so that a few large
   columns do not decide the size of a row.
2. A row's power is then the power of two at or under its mean magnitude. A root mean square would
   be dominated by any column whose largest value is small by chance.
3. Divide each row by its power, so that a few large rows do not decide the size of a column. A
   column's power is the power of two nearest to its root mean square, times its power in step 1.

In `segments.run(job, padded, other, table, first, exponents, shards, values, scale)`, `padded`
holds the columns from `first` on. With no `exponents`, every unit is 1. `shards` gives the shard of
each row of `padded`; None means 0, 1, 2, ... The jobs are:

PAD    Write the packed `other`, divided by its units, into `padded`, and fill the padding.
UNPAD  Write `padded`, times its units, into the packed `other`. PAD and UNPAD may run in place.
LEND   Move the fp32 residuals in `other` to `padded`, divided by their units. Both have the shape
       of `values`, and a residual stays where `values` is zero. In a balanced parameter at most
       `MOST_LENT / scale` units move, so that no residual swamps a gradient that has since shrunk.
REPAY  Add `padded`, times its units, to `other`, which has its shape. Both are fp32.

The CPU backend also has `segments.convert`, which fuses PAD with encoding and UNPAD with decoding.

`tally.run(values, decoded, table, first, limit, units)` compares `values`, the padded columns from
`first` on, with the fp32 `decoded` of the same shape. It returns a float64 *tally* for each
parameter, padding excluded: a `Totals`, then a `Magnitudes` for each of `SPREADS`. `limit` is the
largest fp32 magnitude that the format does not clamp. `units` is None, or an earlier call's result
for the same values. With `units`, magnitudes are divided by their `most` (unless it is 0) before
they enter `total` and `squares`, and `drift` is divided by the error's `most`. No kernel waits for
its device, and the same call gives the same bits.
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
    taps: int = 1  # adjacent values that count as one column, as in a convolution's kernel
    first_row: int = 0
    first_column: int = 0
    column_step: int = 0  # 0 if the shards have the same columns


FIELDS = len(Entry._fields)
COLUMNS = Entry(*range(FIELDS))  # where each field lies in a row of the table


class Totals(NamedTuple):
    """Statistics of values x that decode to y. A value is *kept* if x and y are both finite."""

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

# For each field of a tally: how two tallies are combined, and its value in an empty tally.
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
