"""Which runs make up the study. `recipes.py` explains their names."""

from benchmarks.accuracy.recipes import PLAIN
from benchmarks.accuracy.results import Run

BF16, POWERSGD = "ddp torch_bf16", "ddp powersgd rank=16"
ROT = [f"ddp rot{bits}" for bits in (2, 3, 4, 5, 6, 8)]
WARMED_UP = "ddp rot4 warm_up=rot8:25"
TAPERED = "ddp rot4 warm_up=rot6:25 finish=rot3:200"  # 4.25 bits over the whole run
_SPARED = "ddp rot4 *.bias=rot8 *norm*=rot8 bytes*=rot8 positions*=rot8 head*=rot8"

# Each table has a workload, and the number of seeds for each recipe. The search for fewer bits
# chose on two seeds, so the recommended recipes also meet seeds that did not pick them.
TABLES: dict[str, tuple[str, dict[str, int]]] = {
    "DDP under Adam": (
        "transformer",
        dict.fromkeys(["ddp rot6", "ddp rot5", WARMED_UP, "ddp rot4", "ddp mx4"], 8)
        | dict.fromkeys([BF16, "ddp rot8", POWERSGD, "ddp rot3", "ddp rot2"], 3),
    ),
    "The search for fewer bits": (
        "transformer",
        {
            "ddp rot4 warm_up=rot6:25": 3,
            TAPERED: 3,
            f"{TAPERED} adam_scaled": 8,
            "ddp rot4 adam_scaled": 3,
            "ddp rot4 start_step=25": 3,
            _SPARED: 3,
            "ddp rot4 error_feedback": 8,
            "ddp rot4 error_feedback damping=0.5": 3,
            "ddp rot3 gather_format=rot5": 3,
        },
    ),
    "FSDP2 and all-to-all": (
        "transformer",
        {
            "fsdp rot6 param_format=bf16": 8,
            "fsdp rot6 param_format=rot8": 8,
            "fsdp rot6 param_format=rot6": 8,
            "all_to_all rot8": 3,
            "all_to_all rot6": 3,
        },
    ),
    "Fine-tuning": (
        "distilgpt2",
        dict.fromkeys(["ddp rot6", "ddp rot4 warm_up=rot8:10", "ddp mx4", "ddp rot2"], 3),
    ),
    "SGD": (
        "convnet",
        dict.fromkeys(
            [BF16, "ddp rot6", "ddp powersgd rank=2"]
            + [
                f"ddp rot{bits}{suffix}" for bits in (4, 3, 2) for suffix in ("", " error_feedback")
            ],
            8,
        ),
    ),
    "Twice the learning rate": ("chaotic", {"ddp rot6": 1, "ddp rot4": 1}),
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
