"""Draw the transformer's loss against the bits that DDP sent."""

import statistics
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.accuracy import plan
from benchmarks.accuracy.results import Results
from benchmarks.accuracy.tables import excess, figures

_SERIES = [  # colours that the colour-blind can tell apart, a marker, and each recipe's label
    ("#0072B2", "o", {recipe: recipe.removeprefix("ddp ") for recipe in plan.ROT}),
    ("#009E73", "D", {plan.WARMED_UP: "rot4 after a\nwarm-up", plan.DEFAULT: "the default"}),
    ("#D55E00", "s", {"ddp mx4": "mx4"}),
    ("#CC79A7", "^", {plan.POWERSGD: "PowerSGD, rank 16"}),
    ("#000000", "v", {plan.BF16: "bf16"}),
]


def draw(results: Results, path: Path) -> None:
    figure = Figure(figsize=(8, 4.6), layout="constrained")
    axes = figure.subplots()
    for colour, marker, labels in _SERIES:
        points = []
        for recipe, label in labels.items():
            bits = figures(results, "transformer", recipe, "bits")[0]
            losses = excess(results, "transformer", recipe, "validation")
            points.append((bits, statistics.fmean(losses)))
            axes.plot([bits] * len(losses), losses, "_", color=colour, alpha=0.6)
            left = recipe in (plan.WARMED_UP, plan.DEFAULT)
            place = {"xytext": (-8, -4), "ha": "right", "va": "top"} if left else {"xytext": (8, 4)}
            axes.annotate(label, points[-1], textcoords="offset points", color=colour, **place)
        axes.plot(*zip(*points, strict=True), color=colour, marker=marker, linewidth=1.2)
    axes.axhline(0.1, color="0.4", linestyle="--", linewidth=1)
    axes.set_xscale("log")
    axes.set_yscale("symlog", linthresh=0.1, linscale=0.6)
    for axis, ticks in (
        (axes.xaxis, [2, 3, 4, 5, 6, 8, 12, 16]),
        (axes.yaxis, [0, 0.1, 0.3, 1, 3]),
    ):
        axis.set_ticks(ticks, [f"{tick:g}" for tick in ticks])
        axis.set_ticks([], minor=True)
    axes.set(xlabel="Bits for each value, over the whole run", xlim=(2, 19), ylim=(-0.03, 4))
    axes.set_ylabel("Validation loss above fp32's, %")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
