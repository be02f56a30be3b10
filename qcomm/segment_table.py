"""How kernels see a buffer whose rows hold several parameters side by side.

The buffer comes *packed*. In its *padded* form, each parameter is filled up to whole groups. A
table has an int64 `Entry` for each parameter, in order, and one more that starts where the last
ends. `flags` are bytes, with a row for each row of the buffer. Tensors have two dimensions, and a
last stride of 1.

Each back end has one kernel, `segments.run(job, padded, other, flags, table, first)`, in which
`padded` holds the columns from `first` on. Its jobs:

PAD       Copy the packed `other` into `padded`, and fill the padding.
UNPAD     Copy `padded` into the packed `other`.
MARK      Set the flag of each value that is not zero. NaN is not.
FILL_IDLE Where a column is padding or its flag is 0, copy `other`, which is shaped like `padded`,
          into `padded`. With no `other`, write zeros there.
"""

from typing import NamedTuple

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
