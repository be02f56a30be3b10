"""Try every format on some tensors, and name the cheapest that is good enough."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from qcomm.formats import Format, format_names, get_format
from qcomm.metrics.advice import NARROW_FORMAT, SAFE_FORMAT, SAFE_SNR_DB, as_patterns
from qcomm.metrics.entries import CONTAINERS, children, entries, skip_reason
from qcomm.metrics.measure import check_measurable, error_report, is_two_valued, round_trip
from qcomm.metrics.reports import ErrorReport, decibels
from qcomm.metrics.tally import Tally
from qcomm.metrics.text import SHOWN, counted, percent, plain, some, table

MIN_SNR_DB = 20.0  # an error a tenth the size of the tensor
_NARROW_SNR_DB = SAFE_SNR_DB - 12  # NARROW_FORMAT has two bits fewer, at 6 dB each
_PLAIN_TYPES = {"NoneType", "bool", "int", "float", "str", "bytes", "list", "tuple"}
# The names of torch's buffers and optimizer states, which no hook sends.
_NOT_PARAMETERS = (
    "running_mean",
    "running_var",
    "exp_avg",
    "exp_avg_sq",
    "momentum_buffer",
    "step",
)
_START_WIDER = (
    f"Start with {SAFE_FORMAT} all the same, and use fewer bits if the network is the limit"
)
_PREFER_ROT4 = "Unless the other side needs MX4's bytes, prefer rot4 to mx4"
_ONLY_GRADIENTS = (
    "So few bits are for gradients, not weights or activations, and only after a warm-up in rot8"
)


@dataclass(frozen=True, kw_only=True, repr=False)
class Comparison:
    """The result of `compare_formats`. Formats are keyed by name, cheapest first.

    Attributes:
        min_snr_db: the SNR that each tensor had to reach.
        totals: an `ErrorReport` for each format, over all tensors.
        tensors: an `ErrorReport` for each tensor and format, as `tensors[name][format]`.
        skipped: the kind of each entry that was not measured, such as "int64".
        two_valued: the tensors with at most two distinct finite values, such as masks.
    """

    min_snr_db: float
    totals: dict[str, ErrorReport]
    tensors: dict[str, dict[str, ErrorReport]]
    skipped: dict[str, str]
    two_valued: tuple[str, ...] = ()

    @property
    def recommended(self) -> str | None:
        """The cheapest format that collectives accept and that gives every tensor `min_snr_db`."""
        for format in usable(self):
            snrs = snrs_in(self, format).values()
            if snrs and min(snrs) >= self.min_snr_db:
                return format
        return None

    @property
    def recipe(self) -> dict[str, Any] | None:
        """`format` and `overrides` for a hook, with which every tensor gets `min_snr_db`.

        The format is the cheapest that suits most values, not counting `two_valued` tensors. Each
        tensor that needs more gets an override. Batch norm statistics and optimizer state are
        ignored. The recipe is None if some tensor reaches `min_snr_db` in no format.
        """
        columns = {format: snrs_in(self, format) for format in usable(self)}
        parameters = self._parameter_names()
        names = [name for name in next(iter(columns.values()), ()) if name in parameters]
        suited = {n: [f for f in columns if columns[f][n] >= self.min_snr_db] for n in names}
        if not suited or not all(suited.values()):
            return None
        # A mask can be exact in very few bits, which says nothing about the other tensors.
        voters = suited.keys() - self.two_valued or suited
        sizes = {name: self.tensors[name][suited[name][0]].numel for name in voters}
        shares = {f: sum(sizes[name] for name in voters if f in suited[name]) for f in columns}
        enough = min(max(shares.values()), sum(sizes.values()) / 2)
        usual = next(format for format, share in shares.items() if share >= enough)
        formats = {name: usual if usual in own else own[0] for name, own in suited.items()}
        return {"format": usual, "overrides": as_patterns(formats, usual)}

    def to_dict(self) -> dict[str, Any]:
        """Return every field, `recommended` and `recipe` as plain Python values."""
        return {"recommended": self.recommended, "recipe": self.recipe, **dataclasses.asdict(self)}

    def __repr__(self) -> str:
        advice = [self._recommendation(), *self._advice()]
        blocks = self._by_format(), self._by_tensor(), self._notes(), advice
        return "\n\n".join("\n".join(lines) for lines in blocks if lines)

    def _parameter_names(self) -> set[str]:
        """Return the names that may be parameters, or all names if none can be."""
        names = set(self.tensors)
        return {name for name in names if name.rpartition(".")[2] not in _NOT_PARAMETERS} or names

    def _by_format(self) -> list[str]:
        rows = [["format", "bits", "SNR dB", "lowest", "max error", "underflow", "overflow"]]
        for format, total in self.totals.items():
            lowest = min(snrs_in(self, format).values(), default=math.nan)
            figures = f"{total.bits_per_value:.2f}", f"{total.snr_db:.1f}", f"{lowest:.1f}"
            ratios = map(percent, (total.underflow_ratio, total.overflow_ratio))
            rows.append([format, *figures, f"{total.max_abs_error:.2e}", *ratios])
        numel = next(iter(self.totals.values())).numel
        title = f"{counted(len(self.tensors), 'tensor')}, {counted(numel, 'value')}"
        return [title, *table(rows, figures=range(1, len(rows[0])))]

    def _by_tensor(self) -> list[str]:
        names = worst_tensors(self, SHOWN)
        columns = [snrs_in(self, format) for format in self.totals]
        if len(self.tensors) < 2 or not names:
            return []
        rows = [[*self.totals, "values", "tensor"]]
        for name in names:
            numel = next(iter(self.tensors[name].values())).numel
            rows.append([*(f"{snrs[name]:.1f}" for snrs in columns), f"{numel:,}", plain(name)])
        return [
            "SNR in dB of the worst tensors, which need most bits",
            *table(rows, figures=range(len(rows[0]) - 1)),
        ]

    def _notes(self) -> list[str]:
        first = next(iter(self.totals))
        faults = {n: r[first].nan_count + r[first].inf_count for n, r in self.tensors.items()}
        notes = {
            "Skipped": _describe_skipped(self.skipped),
            "Empty": some([name for name, by in self.tensors.items() if not by[first].numel]),
            "NaN or Inf, left out of the figures with the groups that they spoil": some(
                [f"{count:,} in {name}" for name, count in faults.items() if count]
            ),
            "Never recommended, as collectives refuse a format that hides NaN or Inf": some(
                [format for format in self.totals if format not in usable(self)]
            ),
        }
        return [f"{title}: {text}" for title, text in notes.items() if text]

    def _advice(self) -> list[str]:
        """Return the conditions that docs/choosing-a-format.md puts on narrow formats."""
        format = recipe_format(self)
        if format and is_for_gradients(format):
            mx4 = [_PREFER_ROT4] if get_format(format).name == "mx4" else []
            return [_START_WIDER, *mx4, _ONLY_GRADIENTS]
        if not (snrs := _narrow_snrs(self)):
            return []
        worst, bits = min(snrs, key=snrs.__getitem__), self.totals[NARROW_FORMAT].bits_per_value
        narrow = f"{NARROW_FORMAT} ({bits:.2f} bits)"
        if not narrow_option(self):
            return [f"{narrow} would give {plain(worst)} only {snrs[worst]:.1f} dB"]
        figures = f"{narrow}, with at least {snrs[worst]:.1f} dB"
        return [f"If the network is still the limit: {figures}", _ONLY_GRADIENTS]

    def _recommendation(self) -> str:
        kind = "tensor" if len(self._parameter_names()) == len(self.tensors) else "parameter"
        goal = f"every {kind} at least {self.min_snr_db:g} dB"
        if recipe := self.recipe:
            format, overrides = recipe["format"], recipe["overrides"]
            chosen = (
                f"Recommended: {format} ({self.totals[format].bits_per_value:.2f} bits a value)"
            )
            if overrides:
                return f"{chosen}, which gives {goal} with\n  overrides={overrides}"
            return f"{chosen}, the cheapest to give {goal}"
        if not snrs_in(self, next(iter(self.totals))):
            return "No recommendation: there is no finite value to measure"
        return f"No recommendation: none of these formats gives {goal}"


def usable(comparison: Comparison) -> list[str]:
    """Return the measured formats that collectives accept, cheapest first."""
    return [format for format in comparison.totals if get_format(format).keeps_non_finite]


def is_for_gradients(format: str) -> bool:
    """Return whether `format` is too narrow for weights and activations."""
    return get_format(format).code_bits < get_format(SAFE_FORMAT).code_bits


def recipe_format(comparison: Comparison) -> str | None:
    recipe = comparison.recipe
    return recipe["format"] if recipe else None


def narrow_option(comparison: Comparison) -> str | None:
    """Return NARROW_FORMAT if it is cheaper than the recipe's format, and accurate enough."""
    lowest = min(_narrow_snrs(comparison).values(), default=-math.inf)
    return NARROW_FORMAT if lowest >= _NARROW_SNR_DB else None


def _narrow_snrs(comparison: Comparison) -> dict[str, float]:
    """Return NARROW_FORMAT's SNRs, if it was measured and undercuts a recipe that is not narrow."""
    chosen, order = recipe_format(comparison), list(comparison.totals)
    if chosen and not is_for_gradients(chosen) and NARROW_FORMAT in order[: order.index(chosen)]:
        return snrs_in(comparison, NARROW_FORMAT)
    return {}


def snrs_in(comparison: Comparison, format: str) -> dict[str, float]:
    """Return the SNR of each tensor with a finite value: -inf if all of those decode to NaN."""
    reports = {name: by_format[format] for name, by_format in comparison.tensors.items()}
    return {
        name: -math.inf if math.isnan(report.snr_db) else report.snr_db
        for name, report in reports.items()
        if report.numel > report.nan_count + report.inf_count
    }


def worst_tensors(comparison: Comparison, count: int) -> list[str]:
    """Return the tensors that most formats fail, breaking ties by SNR in the recipe's format."""
    columns = {f: snrs_in(comparison, f) for f in usable(comparison) or comparison.totals}
    chosen = columns[recipe_format(comparison) or next(iter(columns))]

    def rank(name: str) -> tuple[int, float]:
        return sum(snrs[name] >= comparison.min_snr_db for snrs in columns.values()), chosen[name]

    return sorted(chosen, key=rank)[:count]


def compare_formats(
    tensors: Tensor | Mapping[Any, Any] | Sequence[Any],
    min_snr_db: float = MIN_SNR_DB,
    *,
    formats: Iterable[str | Format] | None = None,
) -> Comparison:
    """Measure every format, and name in `.recommended` the cheapest that meets `min_snr_db`.

    Args:
        tensors: a tensor or a dict, such as a `state_dict`. Nested dicts and lists are searched;
            entries that are not float tensors are listed in `.skipped`. For a DTensor, this rank's
            shard is measured.
        min_snr_db: the SNR that every tensor must reach. A total would hide small-valued tensors.
        formats: the formats to try; by default, every named format.

    Raises:
        TypeError: `tensors` is not a float tensor, dict or list, or `min_snr_db` is not a number.
        ValueError: there is no float tensor to measure, `formats` is empty, or `min_snr_db` is NaN.
    """
    if isinstance(tensors, Tensor):
        if not children(tensors):
            check_measurable("tensors", tensors)
    elif not isinstance(tensors, CONTAINERS):
        raise TypeError(
            f"tensors must be a tensor, a dict or a list, not {type(tensors).__name__}; "
            "pass model.state_dict(), or a dict of gradients by name"
        )
    return compare(entries(tensors), min_snr_db, formats)


def compare(
    named: Iterable[tuple[str, Any]],
    min_snr_db: float,
    formats: Iterable[str | Format] | None,
    progress: Callable[[str, Format], object] = lambda name, fmt: None,
) -> Comparison:
    """Run `compare_formats` on a stream of entries, calling `progress` before each measurement."""
    min_snr_db = decibels("min_snr_db", min_snr_db)
    if isinstance(formats, str | Format):
        formats = [formats]
    tallies = {get_format(f): Tally() for f in (format_names() if formats is None else formats)}
    if not tallies:
        raise ValueError("formats is empty; leave it out to try them all")
    nbytes = dict.fromkeys(tallies, 0)
    tensors: dict[str, dict[str, ErrorReport]] = {}
    skipped: dict[str, str] = {}
    two_valued = []
    for name, value in named:
        if what := skip_reason(value):
            skipped[name] = what
        else:
            tensors[name] = {}
            for fmt in tallies:
                progress(name, fmt)
                tally = round_trip(value, fmt)
                size = fmt.nbytes(int(tally.numel))
                tensors[name][fmt.spec] = report = error_report(tally, fmt, size)
                tallies[fmt] += tally
                nbytes[fmt] += size
            if is_two_valued(value, report):
                two_valued.append(name)
        del value  # free this tensor before the next is loaded
    if not tensors:
        held = _describe_skipped(skipped)
        raise NothingToMeasure(f"there is no float tensor to measure{held and f', only {held}'}")

    totals = [error_report(tally, fmt, nbytes[fmt]) for fmt, tally in tallies.items()]
    totals.sort(key=lambda total: (total.bits_per_value, -total.snr_db))
    return Comparison(
        min_snr_db=min_snr_db,
        totals={total.format: total for total in totals},
        tensors={name: {t.format: by[t.format] for t in totals} for name, by in tensors.items()},
        skipped=skipped,
        two_valued=tuple(two_valued),
    )


class NothingToMeasure(ValueError):
    """No entry is a float tensor."""


def _describe_skipped(skipped: dict[str, str]) -> str:
    """Name the first few skipped entries, tensors before plain values, and count each kind."""
    ordered = sorted(skipped.items(), key=lambda entry: entry[1] in _PLAIN_TYPES)
    text = some([f"{name} ({what})" for name, what in ordered])
    if len(ordered) <= SHOWN:
        return text
    kinds = Counter(what.partition(":")[0] for _, what in ordered)
    return f"{text}; in all {', '.join(f'{n:,} {plain(kind)}' for kind, n in kinds.items())}"
