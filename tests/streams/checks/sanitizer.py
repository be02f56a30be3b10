"""`qcomm check`'s cases for torch's stream sanitizer, which look at no value and so run here."""

import torch

from qcomm.cli.check.ranks import Ranks
from qcomm.cli.check.sanitizer import sanitizer
from tests.streams.workloads import RANKS, cases

DEVICE = torch.device("cuda", 0)
ONE_NODE = Ranks(DEVICE, "nccl", (tuple(range(RANKS)),))


@cases({case.name.replace(" ", "-"): case for case in sanitizer(ONE_NODE)})
def check_passes(case):
    assert not case.skip
    case.run(DEVICE)
