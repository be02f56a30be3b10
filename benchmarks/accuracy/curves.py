"""Draw the loss curves: fp32's own, and how far each recipe strays from it."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.accuracy.recipes import PLAIN
from benchmarks.accuracy.results import Results, Run
from benchmarks.accuracy.tables import seeds
from benchmarks.accuracy.training import CURVE_POINTS
from benchmarks.accuracy.workloads import WORKLOADS

_TITLES = {"transformer": "Transformer", "convnet": "ConvNet", "distilgpt2": "DistilGPT2"}
_STYLES = {  # colours that the colour-blind can tell apart; dashes for error feedback
    PLAIN: ("#000000", "-"),
    "ddp int8": ("#56B4E9", "-"),
    "ddp int4": ("#0072B2", "-"),
    "ddp int4 error_feedback": ("#0072B2", "--"),
    "ddp int4 gather_format=mxfp8 error_feedback": ("#009E73", "--"),
    "ddp mx4": ("#D55E00", "-"),
    "ddp mx4 error_feedback": ("#D55E00", "--"),
}


def draw(results: Results, path: Path) -> None:
    figure = Figure(figsize=(10, 5.8), layout="constrained")
    grid, lines = figure.subplots(2, len(_TITLES), sharex="col"), {}
    for (name, title), (above, below) in zip(_TITLES.items(), grid.T, strict=True):
        steps = (np.arange(CURVE_POINTS) + 0.5) * WORKLOADS[name].steps / CURVE_POINTS
        for recipe, (color, dashes) in _STYLES.items():
            if paired := seeds(results, name, recipe):
                ours, plain = (
                    np.array([results[Run(name, each, seed)]["curve"] for seed in paired])
                    for each in (recipe, PLAIN)
                )
                style = {"color": color, "linestyle": dashes, "linewidth": 1.4}
                label = "fp32" if recipe == PLAIN else recipe.removeprefix("ddp ")
                (lines[label],) = above.plot(steps, ours.mean(0), **style)
                below.plot(steps, 100 * (ours / plain - 1).mean(0), **style)
        above.set_title(title)
        below.set_xlabel("Step")
        below.locator_params("x", integer=True)
    for axes in grid.flat:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    grid[0, 0].set_ylabel("Training loss")
    grid[1, 0].set_ylabel("Above fp32's, %")
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)
