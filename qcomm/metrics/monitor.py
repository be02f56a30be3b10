"""Sample the error of what a training run sends."""

from torch import Tensor


class Monitor:
    """The hooks' side of a monitor."""

    @property
    def _due(self) -> bool:
        raise NotImplementedError

    def _record(self, name: str, values: Tensor, decoded: Tensor) -> None:
        raise NotImplementedError

    def _count(self, name: str, sent: float, saved: float) -> None:
        raise NotImplementedError

    def _end_step(self) -> None:
        raise NotImplementedError
