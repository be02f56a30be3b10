"""The results file: one line of JSON for each finished run."""

import json
from pathlib import Path
from typing import Any, NamedTuple

DEFAULT_PATH = Path(__file__).with_name("results.jsonl")


class Run(NamedTuple):
    workload: str
    recipe: str
    seed: int


Results = dict[Run, dict[str, Any]]  # each holds the fields of a `training.Outcome`


def read(path: Path) -> Results:
    lines = path.read_text().splitlines() if path.exists() else []
    return {Run(*map(record.pop, Run._fields)): record for record in map(json.loads, lines)}


def append(path: Path, run: Run, outcome: dict[str, Any]) -> None:
    with path.open("a") as file:
        file.write(json.dumps(run._asdict() | outcome, separators=(",", ":")) + "\n")
