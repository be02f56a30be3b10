"""`Format`: a wire format composed of an element, a scale and a rotation, and its sizes."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import torch

from qcomm.formats.elements import Companded, Element
from qcomm.formats.rotations import Hadamard
from qcomm.formats.scales import BlockSteps, RoundingMode, Scale, rounding_offset


@dataclass(frozen=True, init=False, repr=False)
class Format:
    """A frozen wire format. Get one from `get_format`; `str()` gives a name that it accepts again.

    A payload is a run of groups with no header. Each holds the codes of `group_size` values and
    then their scale, so any cut between two groups leaves two valid payloads.

    Attributes:
        name: such as "mx4", without its options.
        group_size: the values that share a scale or its exponent, or 1 if there is none.
        bits_per_value: on the wire, for a whole group with its scale.
        rounding, clamp, stochastic_casting, keep_zeros, ebits, mbits, bias: the options of
            `get_format`.
    """

    name: str
    codec: str  # the name of the backends' arithmetic for this element, scale and rotation
    element: Element
    scale: Scale | None
    rotation: Hadamard | None
    group_size: int
    options: tuple[str, ...]  # what `get_format` may change: the group size, or a record's field
    defaults: tuple[Any, ...]  # the options' values when the name is given alone

    # Derived once, since every call reads them.
    spec: str = field(init=False)  # the canonical string, which ops take as their format
    code_bytes: int = field(init=False)  # a group's bytes before its scale, padding included
    group_bytes: int = field(init=False)
    is_stochastic: bool = field(init=False)  # whether encoding draws random numbers

    def __init__(
        self,
        *,
        name: str,
        codec: str,
        element: Element,
        scale: Scale | None = None,
        rotation: Hadamard | None = None,
        group_size: int = 1,
        options: tuple[str, ...] = (),
        defaults: tuple[Any, ...] = (),
        **changes: Any,
    ) -> None:
        """`changes` sets options inside the records, so `dataclasses.replace` can take them."""
        for key, value in changes.items():
            check_option(name, options, key, value)
        self._set(name=name, codec=codec, group_size=group_size, options=options)
        self._set(
            element=_changed(element, changes),
            scale=_changed(scale, changes),
            rotation=_changed(rotation, changes),
        )
        self._check_packing()

        values = tuple([getattr(self, key) for key in options])
        defaults = defaults or values
        settings = [
            f"{key}={_spell(value)}"
            for key, value, default in zip(options, values, defaults, strict=True)
            if value != default
        ]
        code_bytes = round_up(group_size * self.code_bits // 8, self.code_alignment)
        self._set(
            defaults=defaults,
            spec=":".join([name, *settings]),
            code_bytes=code_bytes,
            group_bytes=code_bytes + len(self.poison),
            is_stochastic=self.stochastic_casting or self.rounding == RoundingMode.stochastic,
        )

    def _set(self, **fields: Any) -> None:
        for key, value in fields.items():
            object.__setattr__(self, key, value)

    def _check_packing(self) -> None:
        size, bits = self.group_size, self.code_bits
        if bits not in (4, 8, 16, 32, 64) and not isinstance(self.element, Companded):
            raise NotImplementedError(f"{self.name} has {bits}-bit codes, which no backend packs")
        if not 1 <= size <= 2**30:
            raise ValueError(f"group_size={size} is out of range; use 1 to 2**30, such as 32")
        if size * bits % 8:
            raise ValueError(
                f"group_size={size} is odd, but {self.name} packs two values to a byte; "
                f"use an even size such as {size + 1}"
            )

    def __str__(self) -> str:
        return self.spec

    def __repr__(self) -> str:
        return f"get_format({self.spec!r})"

    def __hash__(self) -> int:
        return hash(self.spec)  # quicker than hashing the records, which `==` still compares

    def __reduce__(self) -> tuple[Any, ...]:
        from qcomm.formats.registry import get_format  # deferred: registry imports this module

        return get_format, (self.spec,)

    def groups(self, numel: int) -> int:
        """The number of groups that `numel` values fill, the last perhaps in part."""
        return (numel + self.group_size - 1) // self.group_size

    def nbytes(self, numel: int) -> int:
        """The size of the payload for `numel` values."""
        return self.groups(numel) * self.group_bytes

    @property
    def bits_per_value(self) -> float:
        return 8 * self.group_bytes / self.group_size

    @property
    def keeps_non_finite(self) -> bool:
        """Whether NaN and Inf always decode to NaN or Inf."""
        return self.scale is not None or (self.dtype.is_floating_point and not self.clamp)

    @property
    def keep_zeros(self) -> bool:
        return self.scale is not None and self.scale.keep_zeros

    @property
    def block_size(self) -> int:
        """The size of the smallest aligned block of zeros that always decodes to zeros."""
        return 32 if isinstance(self.scale, BlockSteps) else self.group_size

    # Public names for the records' fields. Each has a default for records that lack the field.

    @property
    def code_bits(self) -> int:
        return self.element.bits

    @property
    def dtype(self) -> torch.dtype:
        return self.element.dtype

    @property
    def top(self) -> float:
        return self.element.top

    @property
    def clamp(self) -> bool:
        return getattr(self.element, "clamp", False)

    @property
    def stochastic_casting(self) -> bool:
        return getattr(self.element, "stochastic_casting", False)

    @property
    def ebits(self) -> int:
        return getattr(self.element, "ebits", 0)

    @property
    def mbits(self) -> int:
        return getattr(self.element, "mbits", 0)

    @property
    def bias(self) -> int:
        return getattr(self.element, "bias", 0)

    @property
    def rounding(self) -> RoundingMode:
        return getattr(self.scale, "rounding", RoundingMode.even)

    @property
    def rounding_offset(self) -> int:
        return rounding_offset(self.rounding, self.mbits)

    @property
    def poison(self) -> bytes:
        return b"" if self.scale is None else self.scale.poison

    @property
    def code_alignment(self) -> int:
        return 1 if self.scale is None else self.scale.alignment

    @property
    def pads_with_last(self) -> bool:
        return self.scale is not None and self.scale.pads_with_last


def round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple


def check_option(name: str, options: tuple[str, ...], key: str, value: Any) -> None:
    if key not in options:
        raise ValueError(
            f"{name} has no option {key}, but got {key}={value!r}; leave it out "
            f"(its options: {', '.join(options) or 'none'})"
        )


def _changed(record: Any, changes: dict[str, Any]) -> Any:
    own = {key: value for key, value in changes.items() if hasattr(record, key)}
    return dataclasses.replace(record, **own) if own else record


def _spell(value: Any) -> str:
    return value.name if isinstance(value, RoundingMode) else str(value).lower()
