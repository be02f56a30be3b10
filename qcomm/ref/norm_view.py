"""How the norm kernels see their input. `qcomm/norm/views.py` makes a view for each plan."""

from typing import Literal, NamedTuple


class NormView(NamedTuple):
    """A norm's input seen as (outer, channels, inner), and the sets that share statistics.

    In batch norm a set is a channel, and `groups` equals `channels`. Otherwise it is one group of
    channels at one outer index: layer and RMS norm have one group, and an `inner` of 1.
    """

    kind: Literal["batch", "group", "layer", "rms"]
    outer: int
    channels: int
    inner: int
    groups: int
    channels_last: bool  # the order in memory is (outer, inner, channels)

    @property
    def sets(self) -> int:
        return self.groups if self.kind == "batch" else self.outer * self.groups

    @property
    def set_size(self) -> int:
        return self.inner * (self.outer if self.kind == "batch" else self.channels // self.groups)
