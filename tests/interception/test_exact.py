"""With a region around a whole program, all that is no gradient arrives bit for bit."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor, parallel
from torch.utils.checkpoint import checkpoint

import qcomm
from qcomm.comm.link import all_gather_single
from tests.collectives.truth import assert_identical
from tests.integrations.models import fsdp_mesh, normal
from tests.interception.jobs import COPIES, LAYER, N, compressing_nothing

pytestmark = pytest.mark.on_cpu


def _linear(seed=0):
    torch.manual_seed(seed)
    return nn.Linear(256, 256)


def parallel_loss(rank, world, call=lambda function, x: function(x)):
    logits = distribute_tensor(9 * normal((N, 8), 0), fsdp_mesh(world), [Shard(1)]).requires_grad_()
    targets = normal((N, 8), 1).argmax(1)
    with parallel.loss_parallel():
        loss = call(lambda x: nn.functional.cross_entropy(x, targets), logits)
        loss.backward()
    return loss.full_tensor(), logits.grad.to_local()


def checkpointed_parallel_loss(rank, world):
    return parallel_loss(rank, world, lambda f, x: checkpoint(f, x, use_reentrant=False))


def sent_mask(rank, world):
    mask = torch.full((128, 128), torch.finfo(torch.float32).min).triu(1) * (rank == 0)
    dist.recv(mask, 0) if rank else dist.send(mask, 1)
    return mask


def weights_gathered_in_place(rank, world):
    weights = normal((world, N), 0)
    for _ in range(3):
        all_gather_single(weights.view(-1), weights[rank].add_(1e-5))
    return weights


def fsdp1_state(rank, world):
    warnings.simplefilter("ignore", FutureWarning)
    return FullyShardedDataParallel(_linear(), device_id=torch.device("cpu")).state_dict()


def fsdp2_state(rank, world):
    model = fully_shard(_linear(), mesh=fsdp_mesh(world))
    return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))


def averaged_model(rank, world):
    (model := _linear(rank))(normal((8, 256), rank)).sum().backward()
    PeriodicModelAverager(period=2).average_parameters(model.parameters())
    return model.weight.detach()


def weights_averaged_in_backward(rank, world):
    model = _linear(rank)
    model.weight.register_post_accumulate_grad_hook(lambda p: dist.all_reduce(p.data))
    model(normal((8, 256), rank)).sum().backward()
    return model.weight.detach()


def counts(rank, world):
    dist.all_reduce(matrix := (normal((128, 128), rank) * 999).round().abs())
    return matrix


def packed_indices(rank, world):
    ours = torch.arange(N + 0.0) + rank
    dist.all_to_all_single(theirs := torch.empty_like(ours), ours)
    return theirs


NO_COPIES = [sent_mask, averaged_model, weights_averaged_in_backward, counts]
LOSSLESS = [parallel_loss, checkpointed_parallel_loss]  # `distribute_tensor` scatters
LOSSLESS += [weights_gathered_in_place, fsdp1_state, fsdp2_state, packed_indices]


def _beside_plain_torch(rank, world, job):
    plain = job(rank, world)
    region = qcomm.compress("rot2", dist.group.WORLD, layers=LAYER, also=(*COPIES, "send"))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*compressed nothing")
        with compressing_nothing(region) if job in NO_COPIES else region:
            assert_identical([job(rank, world), plain])


@pytest.mark.parametrize("job", NO_COPIES + LOSSLESS)
def test_it_arrives_as_with_plain_torch(ranks, job):
    ranks("ab").run(_beside_plain_torch, job)
