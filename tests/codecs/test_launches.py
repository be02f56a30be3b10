"""`launches.matcher`, the test that the codecs, the norms and the tape share."""

import pytest
import torch

from qcomm.codec import launches

MEMORY = torch.ones(256)


def at(*starts):
    """Views of 16 floats each, so that starts which differ by 4 have the same alignment."""
    return tuple(None if start is None else MEMORY[start : start + 16] for start in starts)


@pytest.mark.parametrize(
    ("first", "later", "expected"),
    [
        pytest.param(at(0), at(4), True, id="one-moved"),
        pytest.param(at(0, 32, 64), at(128, 64, 0), True, id="three-moved"),
        pytest.param(at(1, 34), at(65, 2), True, id="same-misalignments"),
        pytest.param(at(0, 32, 64), at(1, 32, 64), False, id="first-misaligned"),
        pytest.param(at(0, 32, 64), at(0, 33, 64), False, id="second-misaligned"),
        pytest.param(at(0, 32, 64), at(0, 32, 65), False, id="third-misaligned"),
        pytest.param(at(0, 32), at(0, 16), True, id="second-just-after"),
        pytest.param(at(0, 32), at(16, 0), True, id="second-just-before"),
        pytest.param(at(0, 35), at(0, 15), False, id="overlap-at-the-end"),
        pytest.param(at(0, 33), at(16, 1), False, id="overlap-at-the-start"),
        pytest.param(at(0, 4), at(64, 68), True, id="same-overlap"),
        pytest.param(at(0, 4), at(0, 8), False, id="other-overlap"),
        pytest.param(at(0, 0), at(0, 32), False, id="no-longer-in-place"),
        pytest.param(at(0, None, 32), at(64, None, 96), True, id="same-absent"),
        pytest.param(at(0, None, 32), at(0, 32, None), False, id="other-absent"),
        pytest.param(at(0, None), at(0, 32), False, id="no-longer-absent"),
        pytest.param(at(0, 32), at(0), False, id="fewer"),
        pytest.param(at(0), at(0, 32), False, id="more"),
        pytest.param(at(0, 32), (*at(0), [1.0] * 16), False, id="not-a-tensor"),
        pytest.param(at(0), (MEMORY[:16].view(4, 4),), False, id="other-shape"),
    ],
)
def test_tensors_match_by_metadata_alignment_and_overlap(first, later, expected):
    assert launches.matcher(first)(later) is expected
