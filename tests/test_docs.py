"""The manual's code runs, its links lead somewhere, and the examples learn."""

import os
import re
import tempfile

import pytest

from tests.programs import ROOT, python, torchrun

PAGES = [
    page for folder in ("", "docs", "benchmarks") for page in sorted((ROOT / folder).glob("*.md"))
]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def _run(rank, world, page):
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            names = {}
            for block in blocks(page):
                exec(compile(block, page.name, "exec"), names)
        finally:
            os.chdir(ROOT)


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_code_samples_run(ranks, page):
    ranks(2).run(_run, page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize(
    "example", ["ddp", "fsdp", "diloco", "mixture_of_experts", "tensor_and_pipeline"]
)
def test_examples_learn(example):
    # Forked ranks start faster, but skip Python's normal exit. So one example is not forked.
    ranks = 4 if "pipeline" in example else 2
    output, _ = torchrun(f"examples/{example}.py", ranks=ranks, forked=example != "ddp")
    first, last = map(float, re.search(r"loss (\S+) -> (\S+)", output).groups())
    assert last < first / 4


@pytest.fixture
def _hub():
    pytest.importorskip("transformers")
    try:
        pytest.importorskip("huggingface_hub").hf_hub_download(
            "distilbert/distilgpt2", "config.json"
        )
    except OSError as error:
        pytest.skip(f"the models cannot be downloaded: {error}")


@pytest.mark.usefixtures("_hub")
def test_the_trainer_example_learns_with_fewer_bytes():
    output, _ = torchrun("examples/trainer.py", "--steps", 2)
    before, after = map(float, re.search(r"loss (\S+) -> (\S+)", output).groups())
    sent, saved = map(int, re.search(r"sent (\d+) .* (\d+)", output.replace(",", "")).groups())
    assert after < before
    assert (sent + saved) / sent == pytest.approx(16 / 8.25, rel=0.01)


@pytest.mark.usefixtures("_hub")
def test_converting_pretrained_models_barely_moves_them():
    output, _ = python("examples/convert_norms.py")
    moves = re.findall(r"convert\(model\) +(\S+) +\S+ +100%", output)
    assert len(moves) == 2
    assert max(map(float, moves)) < 1e-3  # fp32 rounding of logits up to 100, over many layers
