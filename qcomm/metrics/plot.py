"""Draw a `Comparison`. This is the only module that needs matplotlib."""

import math
from pathlib import Path

import matplotlib
from matplotlib import font_manager, style, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from qcomm.metrics.compare import (
    Comparison,
    is_for_gradients,
    narrow_option,
    recipe_format,
    snrs_in,
    usable,
    worst_tensors,
)
from qcomm.metrics.text import counted, plain

_ROWS = 24  # the most tensors whose labels stay legible
_LONGEST = 44  # the most characters in a label
_MARKERS = "osD^vP<X>*"


def save(comparison: Comparison, title: str, path: Path) -> None:
    # Ignore the user's matplotlibrc, which could send tensor names through TeX.
    with style.context(["default", {"text.parse_math": False, "font.size": 9}]):
        draw(comparison, title).savefig(path, dpi=130)


def draw(comparison: Comparison, title: str) -> Figure:
    figure = Figure(figsize=(12, 6), layout="constrained")
    figure.suptitle(_label(title), fontsize=11)
    left, right = figure.subplots(1, 2, width_ratios=(1, 1.15))
    colours = matplotlib.colormaps["tab10"]
    styles: dict[str, dict] = {
        format: {"color": colours(index % 10), "marker": _MARKERS[(index + index // 10) % 10]}
        for index, format in enumerate(comparison.totals)
    }
    for format in styles.keys() - usable(comparison):
        styles[format]["markerfacecolor"] = "none"
    _by_format(left, comparison, styles)
    _by_tensor(right, comparison, styles)
    figure.legend(*left.get_legend_handles_labels(), loc="outside lower center", ncols=6)
    return figure


def _by_format(axes: Axes, comparison: Comparison, styles: dict[str, dict]) -> None:
    scale = _Scale(comparison)
    chosen = recipe_format(comparison)
    use = " for gradients" if chosen and is_for_gradients(chosen) else ""
    use += ", with overrides" if (comparison.recipe or {}).get("overrides") else ""
    remarks: dict[str | None, str] = {
        chosen: f" (recommended{use})",
        narrow_option(comparison): " (for gradients, if the network is still the limit)",
        **dict.fromkeys(styles.keys() - usable(comparison), " (collectives refuse it)"),
    }
    for format, total in comparison.totals.items():
        bits, snr = total.bits_per_value, scale.place(total.snr_db)
        lowest = scale.place(min(snrs_in(comparison, format).values(), default=math.nan))
        label = format + remarks.get(format, "")
        axes.plot([bits, bits], [lowest, snr], color=styles[format]["color"], marker="_", alpha=0.6)
        axes.plot(bits, lowest, linestyle="", markersize=8, label=label, **styles[format])
    goal = f"target, {comparison.min_snr_db:g} dB"
    axes.axhline(scale.place(comparison.min_snr_db), color="0.3", linestyle="--", label=goal)
    widths = [total.bits_per_value for total in comparison.totals.values()]
    axes.set_xscale("log", base=2)
    axes.set_xlim(min(widths) / 1.25, max(widths) * 1.25)
    axes.xaxis.set_major_locator(ticker.LogLocator(base=2, subs=(1, 1.5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_yticks(*scale.ticks())
    axes.set(xlabel="bits per value", ylabel="SNR, dB", ylim=scale.limits)
    axes.set_title("The worst tensor; each line reaches up to all values")
    axes.grid(alpha=0.25)


def _by_tensor(axes: Axes, comparison: Comparison, styles: dict[str, dict]) -> None:
    scale = _Scale(comparison)
    names = worst_tensors(comparison, _ROWS)
    for format in comparison.totals:
        snrs = snrs_in(comparison, format)
        places = [scale.place(snrs[name]) for name in names]
        axes.plot(
            places, range(len(names)), linestyle="", markersize=5, alpha=0.85, **styles[format]
        )
    axes.axvline(scale.place(comparison.min_snr_db), color="0.3", linestyle="--")
    axes.set_yticks(range(len(names)), [_label(name) for name in names])
    axes.set_xticks(*scale.ticks())
    axes.set(xlabel="SNR, dB", xlim=scale.limits, ylim=(max(1, len(names)) - 0.5, -0.5))
    count = len(comparison.tensors)
    shown = f"{len(names)} of " if len(names) < count else ""
    skipped = f"; {len(comparison.skipped):,} skipped" if comparison.skipped else ""
    axes.set_title(f"{shown}{counted(count, 'tensor')}, those that need most bits first{skipped}")
    axes.grid(alpha=0.25)


class _Scale:
    """A decibel axis, with a tick beyond each end for infinite SNRs."""

    def __init__(self, comparison: Comparison) -> None:
        snrs = [snr for format in comparison.totals for snr in snrs_in(comparison, format).values()]
        snrs += [comparison.min_snr_db, *(total.snr_db for total in comparison.totals.values())]
        finite = [0, 10, *filter(math.isfinite, snrs)]
        locator = ticker.MaxNLocator(8, steps=[1, 2, 5, 10])
        ticks = locator.tick_values(min(finite), max(finite))
        step = ticks[1] - ticks[0]
        self._ends = {math.inf: ticks[-1] + step, -math.inf: ticks[0] - step}
        self._labels = {tick: f"{tick:g}" for tick in ticks}
        for snr, word in ((math.inf, "exact"), (-math.inf, "lost")):
            if snr in snrs:
                self._labels[self._ends[snr]] = word
        self.limits = (min(self._labels) - step / 3, max(self._labels) + step / 3)

    def place(self, snr: float) -> float:
        return self._ends.get(snr, snr)

    def ticks(self) -> tuple[list[float], list[str]]:
        return list(self._labels), list(self._labels.values())


def _label(name: str) -> str:
    """Shorten `name` to fit, and escape the characters that the font lacks."""
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    name = "".join(c if font.get_char_index(ord(c)) else ascii(c)[1:-1] for c in plain(name))
    return name if len(name) <= _LONGEST else f"{name[:14]}…{name[15 - _LONGEST :]}"
