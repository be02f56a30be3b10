"""qcomm's own communicators connect before the first step, have names, and end with their group."""

import gc
import pickle
import types
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist

import qcomm
from devtools import stub_cuda
from devtools.stub_cuda import models
from qcomm.comm import private_groups
from tests.streams.checks.ordering import AWKWARD
from tests.streams.log import Kind
from tests.streams.trace import watch
from tests.streams.workloads import FORMAT, RANKS, SMALL, cases, ddp_step, fsdp_step, values

abort = dist.distributed_c10d._abort_process_group


def count(name):
    return stub_cuda.counter(name).value


def hooked_model(group):
    model = models.ddp(2, models.uneven(4, SMALL), process_group=group)
    state = qcomm.compress_ddp(model, FORMAT)
    model(values()).backward()
    return model, state


@cases({"ddp": ddp_step, "fsdp": fsdp_step})
def check_backward_connects_nothing(make_step):
    """NCCL connects for each kind of call on a communicator, and for a far larger size."""

    def kinds(trace):
        found = {}
        for call in trace.of(Kind.NCCL):
            key = call.communicator, call.name
            found[key] = max(found.get(key, 0), call.payloads[0].nbytes)
        return found

    with watch(expect_triton=False) as installing:
        step = make_step(AWKWARD, nodes=2)
    with watch() as training:
        step()
    tried, users = kinds(installing), installing.of(Kind.NCCL)[0].communicator
    for key, nbytes in kinds(training).items():
        # These two are on the user's groups: FSDP2's own gather, and the flag of an overflow.
        if key != (users, "ncclAllGather") and nbytes > 4:
            assert tried.get(key, 0) >= nbytes, f"{key[1]} of {nbytes} bytes was not tried"


def check_the_flight_recorder_tells_them_apart():
    group = models.group_on_nodes(2)
    hooked_model(group)
    recorded = pickle.loads(torch._C._distributed_c10d._dump_nccl_trace(True, False, False))
    ranks = {name: each["ranks"] for name, each in recorded["pg_config"].items()}
    ours = [each for name, each in ranks.items() if name.startswith(f"qcomm/{group.group_name}/")]
    assert sorted(ours) == ["[0, 1, 2, 3]", "[0, 1, 2, 3]", "[0, 4]"], ranks


def check_a_parent_needs_no_nccl_options():
    """Under TorchComms, a group's options are of a class that has little but a timeout."""
    parent = types.SimpleNamespace(_timeout=timedelta(seconds=77))
    backend = private_groups.BUILDERS["nccl"](parent, dist.HashStore(), 0, [0, 4], "ours")
    assert backend.options._timeout == parent._timeout
    backend.shutdown()


def check_a_checkpoint_opens_no_group():
    _, state = hooked_model(models.group_on_nodes(2))
    dist.all_reduce(values(1))
    before = count("communicators")
    with (  # the peers send nothing
        mock.patch.object(dist, "new_group", side_effect=AssertionError),
        mock.patch("qcomm.comm.link.Link.gather_ints", return_value=[0, 100]),
        mock.patch.object(pickle, "loads", return_value=(state._record(), {})),
        watch(expect_triton=False) as trace,
    ):
        assert state.gather_state_dict()
    assert [each.name for each in trace.of(Kind.NCCL)] == ["ncclBcast"]
    assert count("communicators") == before


@cases({"destroy": dist.destroy_process_group, "abort": abort})
def check_they_close_with_their_group(close):
    """The model, its state and the group are all still alive."""
    before, aborts = count("communicators"), count("aborts")
    group = models.group_on_nodes(2)
    alive = hooked_model(group)
    with qcomm.compress(FORMAT, group=group, also=["all_gather"]):  # a lane of its own
        dist.reduce_scatter_tensor(values(SMALL), values(SMALL * RANKS), group=group)
    opened = count("communicators") - before
    assert opened >= 4  # the group's own, two inside the node, and one across
    close(group)
    assert count("communicators") == before
    assert count("aborts") - aborts == opened * (close is abort)
    del alive, group
    gc.collect()
    assert count("communicators") == before, "one was closed twice"


@cases({"destroy": dist.destroy_process_group, "abort": abort})
def check_they_close_with_the_job_which_can_then_restart(close):
    for _ in range(2):
        alive = hooked_model(models.group_on_nodes(2)), ddp_step(nodes=2, by_mesh=True)
        assert count("communicators") > 4
        close()
        assert count("communicators") == 0
        assert not any(private_groups._children.values())
        stub_cuda.be_rank_0(RANKS)
        del alive
