"""`qcomm.all_to_all` in one compiled graph, beside eager code."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch._dynamo.testing import CompileCounterWithBackend

import qcomm
from tests.collectives.truth import assert_identical, data
from tests.integrations.models import fsdp_mesh
from tests.ranks import checking_every_call, device

# Each step's rows from rank r to rank c. Some are empty, and in the last a rank receives nothing.
COUNTS = [[[3, 9], [5, 2]], [[0, 12], [7, 0]], [[12, 0], [7, 0]]]


def _route(x, counts, group):
    arriving = functional.all_to_all_single(counts, None, None, dist.group.WORLD)
    sizes = arriving.tolist(), counts.tolist()
    there = qcomm.all_to_all(x, *sizes, group, format="int8", backward_format="rot4")
    return qcomm.all_to_all(there * 2, *sizes[::-1], group, format="fp8")


def _with_data_dependent_splits(rank, world, backend):
    torch._dynamo.reset()
    counter, mesh = CompileCounterWithBackend(backend), fsdp_mesh(world)
    compiled = torch.compile(_route, backend=counter, fullgraph=True)
    for counts in COUNTS:
        x, results = data(world, sum(counts[rank]), 37)[rank].requires_grad_(), []
        for function in (_route, compiled, compiled if rank else _route):  # as after a fallback
            y = function(x, torch.tensor(counts[rank], device=device()), mesh)
            results.append([y, *torch.autograd.grad(y, x, y.detach().cos())])
        assert_identical(results)
        assert 0 < (results[0][0] - 2 * x).norm() < 0.1 * x.norm()  # fp8 has 32 dB, or 2.5%
    return counter.frame_count


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_data_dependent_splits_take_one_graph_and_give_eagers_bits(ranks, backend):
    assert ranks(2).run(_with_data_dependent_splits, backend) == [1, 1]


def _checked_and_kept(rank, world):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def exchange(x, format, sizes=None):
        swapped = qcomm.all_to_all(x, None, sizes, format=format)
        return swapped if rank else x + 1  # which rank 0 must still send

    x = torch.full((4, 8), float(rank), device=device())
    assert exchange(x, "bf16")[:, 0].tolist() == [[1] * 4, [0, 0, 1, 1]][rank]
    with checking_every_call(), pytest.raises(ValueError, match="int8 on rank 0; mx4 on rank 1"):
        exchange(x, ["int8", "mx4"][rank])
    with pytest.raises(ValueError, match="is uneven; pass both"):
        exchange(x, "bf16", [1, 3])


def test_compiled_code_checks_as_eager_does_and_drops_no_call(ranks):
    ranks(2).run(_checked_and_kept)
