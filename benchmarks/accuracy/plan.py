"""Which runs make up the study. `recipes.py` explains their names."""

from collections.abc import Iterable, Iterator

from benchmarks.accuracy.recipes import FEEDBACK, PLAIN
from benchmarks.accuracy.results import Run


def _with_and_without_feedback(*formats: str) -> list[str]:
    return [f"ddp {format}{suffix}" for format in formats for suffix in ("", FEEDBACK)]


_CONTROLS = [PLAIN, "ddp torch_fp16"]
_DDP = _CONTROLS + _with_and_without_feedback(
    "fp16",
    "bf16",
    "int8",
    "mxfp8",
    "fp8",
    "fp8_bwd",
    "int4 gather_format=mxfp8",
    "mx4 gather_format=mxfp8",
    "int4",
    "mx4",
    "mx4:stochastic_casting=true",
)
_RECOMMENDED = ["ddp int4 error_feedback", "ddp int4 gather_format=mxfp8 error_feedback"]
_FINE_TUNE = [
    *_CONTROLS,
    "ddp int8",
    "ddp mxfp8",
    "ddp int4",
    *_RECOMMENDED,
    "ddp mx4 error_feedback",
]
_FSDP = [
    "fsdp int8",
    "fsdp int4",
    "fsdp int4 error_feedback",
    "fsdp int8 param_format=int8",
    "fsdp int8 param_format=int4",
]
_ALL_TO_ALL = [
    "all_to_all int8",
    "all_to_all mxfp8",
    "all_to_all int8 backward_format=int4",
    "all_to_all int4",
]
_SPARED_INT4 = ["ddp int4 spare=vectors", "ddp int4 spare=embeddings error_feedback"]
_SPARED_MX4 = ["ddp mx4 spare=vectors error_feedback", "ddp mx4 spare=embeddings error_feedback"]

CHAOTIC = [PLAIN, *_with_and_without_feedback("int4"), "ddp mx4"]
TABLES = {
    "DDP": _DDP,
    "FSDP2": ["fsdp plain", *_FSDP],
    "All-to-all": _ALL_TO_ALL,
    "Some tensors in bf16": _SPARED_INT4 + _SPARED_MX4,
}


def runs() -> Iterator[Run]:
    yield from _runs("transformer", _DDP + _FSDP + _ALL_TO_ALL + _SPARED_MX4, range(3))
    yield from _runs("transformer", ["fsdp plain", *_SPARED_INT4], [0])
    # The best of many recipes owes something to luck, so these meet seeds that did not pick them.
    yield from _runs("transformer", [PLAIN, *_RECOMMENDED], range(3, 6))
    yield from _runs("convnet", _DDP, range(3))
    yield from _runs("distilgpt2", _FINE_TUNE, [0])
    yield from _runs("chaotic", CHAOTIC, [0])


def _runs(workload: str, recipes: list[str], seeds: Iterable[int]) -> Iterator[Run]:
    """Seed by seed, so that an unfinished study still compares every recipe."""
    return (Run(workload, recipe, seed) for seed in seeds for recipe in recipes)
