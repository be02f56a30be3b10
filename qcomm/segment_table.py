"""How kernels see a buffer whose rows hold several parameters side by side.

The buffer comes *packed*. In its *padded* form, each parameter is filled up to whole groups, and
their order may differ. A table has an int64 `Entry` for each parameter, in the padded order, and
one more that starts where the last ends. `flags` are bytes, with a row for each row of the buffer.
Tensors have two dimensions, and a last stride of 1.

Each back end has two kernels that walk a table. In `segments.run(job, padded, other, flags, table,
first)`, `padded` holds the columns from `first` on. Its jobs:

PAD       Copy the packed `other` into `padded`, and fill the padding.
UNPAD     Copy `padded` into the packed `other`.
MARK      Set the flag of each value that is not zero. NaN is not.
FILL_IDLE Where a column is padding or its flag is 0, copy `other`, which is shaped like `padded`,
          into `padded`. With no `other`, write zeros there.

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

PAD, UNPAD, MARK, FILL_IDLE = range(4)
NO_FLAGS = -1


class Entry(NamedTuple):
    """Value i of the parameter has flag `first_flag + i // row_width % rows`."""

    start: int  # in the padded buffer
    length: int = 0
    packed_start: int = 0
    pads_with_last: int = 0  # or else with zeros
    first_flag: int = NO_FLAGS
    row_width: int = 1
    rows: int = 1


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
