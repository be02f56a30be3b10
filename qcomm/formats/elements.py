"""Element records: the value that each code stands for, before its group's scale is applied."""

from dataclasses import dataclass

import torch

from qcomm.formats.tables import MX4_MAGNITUDES, MX4_THRESHOLDS


@dataclass(frozen=True, kw_only=True)
class Element:
    bits: int = 8
    dtype: torch.dtype = torch.uint8  # the dtype of a tensor of codes

    @property
    def top(self) -> float:
        """The largest finite magnitude that the encoder produces."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Float(Element):
    """One of torch's own float dtypes."""

    clamp: bool = False  # saturate where the dtype would overflow

    @property
    def top(self) -> float:
        return torch.finfo(self.dtype).max


@dataclass(frozen=True, kw_only=True)
class Unsigned(Element):
    """An unsigned integer, which counts equal steps."""

    @property
    def top(self) -> float:
        return 2.0**self.bits - 1


@dataclass(frozen=True, kw_only=True)
class Float8(Element):
    """A sign, `ebits` of exponent, and the rest of the byte as mantissa. It has subnormals.

    `mbits` affects only `top`. HFP8 leaves the highest exponent unused, while OCP's E4M3 uses it
    and reserves only the last code, for NaN.
    """

    ebits: int
    mbits: int
    bias: int
    uses_highest_exponent: bool = False

    def __post_init__(self) -> None:
        if not (1 <= self.ebits <= 7 and 0 <= self.mbits <= 7 - self.ebits):
            raise ValueError(
                f"ebits={self.ebits}, mbits={self.mbits} do not fit hfp8; "
                "use ebits from 1 to 7 and mbits from 0 to 7 - ebits"
            )
        # The kernels round by adding 2**23 steps to a value. That sum, in the highest binade, and
        # the smallest step must both be normal fp32 numbers.
        lowest, highest = 2**self.ebits - 104, 120
        if not lowest <= self.bias <= highest:
            raise ValueError(
                f"bias={self.bias} takes hfp8 with ebits={self.ebits} outside fp32's range; "
                f"use {lowest} to {highest}"
            )

    @property
    def top(self) -> float:
        highest, step = 2**self.ebits - 1 - self.bias, 2.0**-self.mbits
        if self.uses_highest_exponent:
            return 2.0**highest * (2 - 2 * step)
        return 2.0 ** (highest - 1) * (2 - step)


@dataclass(frozen=True, kw_only=True)
class Float4(Element):
    """A sign, and three bits that pick one of `magnitudes`."""

    bits: int = 4
    ebits: int
    mbits: int
    stochastic_casting: bool = False

    def __post_init__(self) -> None:
        if (self.ebits, self.mbits) not in MX4_MAGNITUDES:
            raise NotImplementedError(
                f"mx4 has no variant with ebits={self.ebits}, mbits={self.mbits}; "
                "use (2, 1) or (3, 0)"
            )

    @property
    def magnitudes(self) -> tuple[float, ...]:
        return MX4_MAGNITUDES[self.ebits, self.mbits]

    @property
    def thresholds(self) -> tuple[float, ...]:
        return MX4_THRESHOLDS[self.ebits, self.mbits]

    @property
    def top(self) -> float:
        return float(self.magnitudes[-1])


@dataclass(frozen=True, kw_only=True)
class Codebook(Element):
    """An index into `levels`. `thresholds` are the boundaries between them, in rising order."""

    levels: tuple[int, ...]
    thresholds: tuple[int, ...]

    @property
    def top(self) -> float:
        return float(max(map(abs, self.levels)))


@dataclass(frozen=True, kw_only=True)
class Companded(Element):
    """A code is a cell's midpoint. Cells are 1 step wide from zero to `knee`, and 1.5 beyond.

    A block's step is chosen so that its largest magnitude is about `peak` steps.
    """

    knee: int
    peak: float

    @property
    def top(self) -> float:
        return (3 * (2 ** (self.bits - 1) - 0.5) - self.knee) / 2

    @property
    def unrotated_peak(self) -> float:
        """`peak` for an unrotated group, whose cells are shifted so that one is centred on 0."""
        return (3 * (2 ** (self.bits - 1) - 1) - self.knee) / 2 + 0.5

    @property
    def planes(self) -> list[tuple[int, int]]:
        """(lowest bit, width) of each bit plane of a code: 7 bits are packed as 4 + 2 + 1."""
        return [(self.bits & -2 * width, width) for width in (8, 4, 2, 1) if self.bits & width]
