"""The study's tables. Every loss is compared with plain DDP's for the same seed."""

import statistics
from collections.abc import Sequence

from benchmarks.accuracy.recipes import FEEDBACK, PLAIN
from benchmarks.accuracy.results import Results, Run
from benchmarks.timing import print_table

MISSING = ""
USUAL_SEEDS = 3
TABULATED = ("transformer", "convnet", "distilgpt2")


def seeds(results: Results, workload: str, recipe: str) -> list[int]:
    """The seeds that both this recipe and the baseline have finished."""
    ours = [run.seed for run in results if run[:2] == (workload, recipe)]
    return sorted(seed for seed in ours if Run(workload, PLAIN, seed) in results)


def excess(results: Results, workload: str, recipe: str) -> list[float]:
    """By how many per cent each seed's validation loss exceeds the baseline's."""

    def loss(recipe: str, seed: int) -> float:
        return results[Run(workload, recipe, seed)]["loss"]

    paired = seeds(results, workload, recipe)
    return [100 * (loss(recipe, seed) / loss(PLAIN, seed) - 1) for seed in paired]


def print_baselines(results: Results) -> None:
    rows = []
    for name in TABULATED:
        runs = [results[Run(name, PLAIN, seed)] for seed in seeds(results, name, PLAIN)]
        if runs:
            start, end = ([run[key] for run in runs] for key in ("initial_loss", "loss"))
            spread = f"{statistics.stdev(end) / statistics.mean(end):.2%}" if runs[1:] else MISSING
            means = (f"{statistics.mean(losses):.3f}" for losses in (start, end))
            rows.append([name, len(runs), *means, spread])
    print_table(["fp32", "Seeds", "Loss before", "Loss after", "Spread between seeds"], rows)


def print_recipes(
    results: Results, recipes: Sequence[str], workloads: Sequence[str] = TABULATED
) -> None:
    """A row for each recipe, with its error-feedback variant in the next column."""
    columns = [
        (name, suffix)
        for name in workloads
        for suffix in ("", FEEDBACK)
        if any(seeds(results, name, each) for each in recipes if _suffix(each) == suffix)
    ]
    names = list(dict.fromkeys(name for name, _ in columns))
    rows = []
    for recipe in dict.fromkeys(each.removesuffix(FEEDBACK) for each in recipes):
        variants = (recipe, recipe + FEEDBACK)
        shares = [run["bytes"] for key, run in results.items() if key.recipe in variants]
        if shares and recipe != PLAIN:
            rows.append(
                [
                    f"`{recipe.partition(' ')[2]}`",
                    f"{1 / statistics.median(shares):.1f}x",
                    " / ".join(_snr(results, name, recipe) for name in names),
                    *(_spread(excess(results, name, recipe + suffix)) for name, suffix in columns),
                ]
            )
    heads = [f"{name}{', feedback' if suffix else ''}" for name, suffix in columns]
    print_table(["Recipe", "Fewer bytes", "SNR, dB", *heads], rows)


def _suffix(recipe: str) -> str:
    return FEEDBACK if recipe.endswith(FEEDBACK) else ""


def _snr(results: Results, workload: str, recipe: str) -> str:
    figures = [run["snr_db"] for key, run in results.items() if key[:2] == (workload, recipe)]
    return f"{statistics.median(figures):.0f}" if figures else "-"


def _spread(values: Sequence[float]) -> str:
    if not values:
        return MISSING
    mean = f"{statistics.fmean(values):+z.2f}".replace("+0.00", "0.00")
    if len(values) == 1:
        return mean
    count = "" if len(values) == USUAL_SEEDS else f" ({len(values)} seeds)"
    return f"{mean} ± {statistics.stdev(values):.2f}{count}"
