"""Which runs make up the study, in the order of the table. `recipes.py` explains their names."""

from collections.abc import Iterator

from benchmarks.accuracy.results import Run

CONTROLS = ["ddp plain", "ddp torch_fp16"]
_FORMATS = [
    "fp16",
    "bf16",
    "int8",
    "mxfp8",
    "fp8",
    "fp8_bwd",
    "int4 gather_format=mxfp8",
    "int4",
    "mx4 gather_format=mxfp8",
    "mx4",
    "mx4:stochastic_casting=true",
]
DDP = CONTROLS + [f"ddp {each}{more}" for each in _FORMATS for more in ("", " error_feedback")]

FSDP = [
    "fsdp plain",
    "fsdp mxfp8",
    "fsdp int4",
    "fsdp int4 error_feedback",
    "fsdp mxfp8 param_format=int8",
    "fsdp mxfp8 param_format=mxfp8",
    "fsdp mxfp8 param_format=int4",
]

ALL_TO_ALL = [
    "all_to_all int8",
    "all_to_all mxfp8",
    "all_to_all int4",
    "all_to_all mx4",
]


def runs() -> Iterator[Run]:
    """Seed by seed, so that an unfinished study still compares every recipe."""
    for workload, recipes, seeds in (
        ("transformer", DDP + FSDP + ALL_TO_ALL, 3),
        ("convnet", DDP, 3),
        ("distilgpt2", DDP, 1),
    ):
        for seed in range(seeds):
            yield from (Run(workload, recipe, seed) for recipe in recipes)
