"""Draw the bench's reports. Import this module only when a plot is wanted: it needs matplotlib."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib import style, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from qcomm.cli.bench import text
from qcomm.cli.bench.text import Figures

_LABELS = {"busbw": "busbw, GB/s of bf16", "speedup": "speed-up over torch in bf16"}


def save(reports: Sequence[Figures], path: Path) -> None:
    """Draw a row of speed-ups for each report. A single report also gets a row of bandwidths."""
    keys = list(_LABELS) if len(reports) == 1 else ["speedup"]
    columns = max(len(report["collectives"]) for report in reports)
    inches = max(7, 3.2 * columns), 3 * len(reports) * len(keys)
    with style.context(["default", {"text.parse_math": False, "font.size": 9}]):
        figure = Figure(figsize=inches, layout="constrained")
        parts = figure.subfigures(len(reports), squeeze=False).flat
        for part, report in zip(parts, reports, strict=True):
            part.suptitle(text.setting(report) + ". FAILED the check" * (not report["passed"]))
            grid = part.subplots(len(keys), columns, sharex=True, sharey="row", squeeze=False)
            for key, row in zip(keys, grid, strict=True):
                row[0].set_ylabel(_LABELS[key])
                for axes, (name, result) in zip(row, report["collectives"].items(), strict=False):
                    _panel(axes, name, result, key)
        figure.savefig(path, dpi=110)


def _panel(axes: Axes, name: str, result: Figures, key: str) -> None:
    axes.set_title(name + " (flatters qcomm)" * bool(result["caveat"]), fontsize=10)
    rows = result["sizes"]
    if not rows:
        return
    sizes = [row["bytes"] for row in rows]
    axes.plot(sizes, [row["torch"][key] for row in rows], "--", color="0.3", label="torch")
    for format, smallest in result["pays_from"].items():
        pays = f", pays from {text.size(smallest)}" if smallest and key == "speedup" else ""
        axes.plot(sizes, [row["qcomm"][format][key] for row in rows], ".-", label=format + pays)
    axes.set_xscale("log", base=2)
    if key == "speedup":
        axes.set_yscale("log", base=2)
    axes.minorticks_off()
    axes.xaxis.set_major_locator(ticker.LogLocator(base=2, numticks=5))
    axes.xaxis.set_major_formatter(lambda nbytes, _: text.size(nbytes))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.25)
    axes.legend()
