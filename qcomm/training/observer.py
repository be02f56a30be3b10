"""What a reducer tells whoever watches it. Each call is for a whole run of parameters."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from torch import Tensor

from qcomm.formats import Format


class Observer(Protocol):
    """Sees what a rank sends, in the steps that it samples. `Monitor` is one."""

    @property
    def sampling(self) -> bool: ...

    def record(
        self,
        names: Sequence[str],
        table: Tensor,
        first: int,
        values: Tensor,
        decoded: Tensor,
        fmt: Format,
        is_sum: bool,
    ) -> None:
        """`values` are a padded buffer's columns from `first` on, and `decoded` is them as sent.

        `table` has the parameters in those columns, as `segment_table.py` describes, and `names`
        names them. They are this rank's own, or else a sum that it rounds a second time. They last
        only for this call, on the current stream.
        """

    def count(self, widths: Mapping[str, int], sent: float, saved: float) -> None:
        """The bytes of one buffer, which holds so many values of each parameter."""

    def end_step(self) -> None: ...
