"""A model that release 1a8ee1b cast and pickled still runs. Never change cast_model_v2.pt.

It has a module named in `keep_fp32` that takes no float input, and a wrapped instance norm.
"""

from pathlib import Path

import torch


def test_a_cast_model_keeps_its_hooks():
    golden = Path(__file__).parent / "cast_model_v2.pt"
    model, tokens, expected = torch.load(golden, weights_only=False)
    assert [layer.weight.element_size() for layer in model] == [4, 2, 4, 4, 2]
    torch.testing.assert_close(model(tokens), expected)  # another processor sums in another order
