"""Which runs make up the study. `recipes.py` explains their names."""

from benchmarks.accuracy.recipes import PLAIN
from benchmarks.accuracy.results import Run

BF16, POWERSGD = "ddp torch_bf16", "ddp powersgd rank=16"
ROT = [f"ddp rot{bits}" for bits in (2, 3, 4, 5, 6, 8)]
DEFAULT = "ddp rot5 warm_up=rot8:16"  # what the hooks do when they are given no format
WARMED_UP = "ddp rot4 warm_up=rot8:16"
CANDIDATES = ["ddp rot6", DEFAULT, WARMED_UP]  # for the default, on every workload

# Each table has a workload, and the number of seeds for each recipe.
TABLES: dict[str, tuple[str, dict[str, int]]] = {
    "DDP under Adam": (
        "transformer",
        dict.fromkeys([DEFAULT, WARMED_UP], 8)
        | dict.fromkeys([BF16, POWERSGD, "ddp mx4", "ddp rot4 error_feedback"], 3)
        | dict.fromkeys(ROT, 3),
    ),
    "FSDP2 and all-to-all": (
        "transformer",
        dict.fromkeys(["fsdp rot6", "all_to_all rot6"], 3),
    ),
    "A large batch": ("large_batch", dict.fromkeys([*CANDIDATES, "ddp rot5", "ddp rot4"], 4)),
    "Accumulation": ("accumulation", dict.fromkeys(CANDIDATES, 3)),
    "Fine-tuning": ("distilgpt2", dict.fromkeys(CANDIDATES, 2)),
    "SGD": (
        "convnet",
        dict.fromkeys(
            [BF16, *CANDIDATES, "ddp powersgd rank=2"]
            + [f"ddp rot{bits}{suffix}" for bits in (3, 2) for suffix in ("", " error_feedback")],
            8,
        ),
    ),
}


def runs() -> list[Run]:
    """Seed by seed within each workload, so that an unfinished study compares every recipe."""
    wanted = {
        Run(workload, each, seed): None
        for workload, recipes in TABLES.values()
        for recipe, seeds in recipes.items()
        for seed in range(seeds)
        for each in (PLAIN, recipe)
    }
    return sorted(wanted, key=lambda run: (run.workload, run.seed))
