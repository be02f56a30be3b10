"""The study's tables. Every loss is compared with plain DDP's for the same seed."""

import statistics
from collections.abc import Iterable, Sequence

from benchmarks.accuracy.recipes import PLAIN
from benchmarks.accuracy.results import Results, Run
from benchmarks.timing import print_table


def figures(results: Results, workload: str, recipe: str, field: str) -> list[float]:
    """One for each seed, in order."""
    return [results[run][field] for run in sorted(results) if run[:2] == (workload, recipe)]


def excess(results: Results, workload: str, recipe: str, loss: str) -> list[float]:
    """By how many per cent each seed's "training" or "validation" loss exceeds the baseline's."""
    ours = [run for run in sorted(results) if run[:2] == (workload, recipe)]
    twins = [Run(workload, PLAIN, run.seed) for run in ours]
    return [
        100 * (results[a][loss] / results[b][loss] - 1) for a, b in zip(ours, twins, strict=True)
    ]


def print_baselines(results: Results, workloads: Iterable[str]) -> None:
    rows = []
    for workload in workloads:
        losses = [
            figures(results, workload, PLAIN, f) for f in ("initial", "training", "validation")
        ]
        rows.append([workload, *(_spread(each, "") for each in losses)])
    print_table(["fp32's loss", "At the start", "Training", "Validation"], rows)


def print_recipes(results: Results, workload: str, recipes: Iterable[str]) -> None:
    rows = []
    for recipe in recipes:
        bits = figures(results, workload, recipe, "bits")
        losses = [_spread(excess(results, workload, recipe, f)) for f in ("training", "validation")]
        rows.append([recipe, f"{bits[0]:.2f}", f"{16 / bits[0]:.2f}", *losses, len(bits)])
    print_table(
        ["Recipe", "Bits", "Fewer bytes than bf16", "Training", "Validation", "Seeds"], rows
    )


def _spread(values: Sequence[float], sign: str = "+") -> str:
    mean = f"{statistics.fmean(values):{sign}z.2f}".replace("+0.00", "0.00").replace(
        "-", "\N{MINUS SIGN}"
    )
    return mean if len(values) == 1 else f"{mean} ± {statistics.stdev(values):.2f}"
