"""Count what rank 0 hands to torch among hundreds of ranks, on torch's fake process group."""

import contextlib
import logging
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeProcessGroup
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing._internal.distributed import fake_pg  # noqa: F401 (registers the backend)
from torch.utils._python_dispatch import TorchDispatchMode

import qcomm
from qcomm.comm import agreement, private_groups, topology
from tests.integrations.models import Given

c10d = torch.ops.c10d


class Cluster(TorchDispatchMode):
    """Answers for the other ranks, and counts rank 0's part of the bytes that leave its node.

    A gather, a reduce-scatter and a broadcast count as rings, as NCCL runs them.
    """

    def __init__(self, node_size):
        super().__init__()
        self.node_size, self.members = node_size, {}
        self.leaving = self.payloads = self.checks = self.calls = 0
        self.splits, self.misaligned = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op.namespace == "c10d":
            self._observe(op.overloadpacket, *args)
        else:
            self.calls += not op.is_view
        return result

    def _observe(self, op, *args):
        boxed = next(arg for arg in args if isinstance(arg, torch.ScriptObject))
        group = dist.ProcessGroup.unbox(boxed)
        members = self.members.get(group) or dist.get_process_group_ranks(group)
        here = [rank < self.node_size for rank in members]
        if op is c10d._allgather_base_ and args[1].dtype is torch.int64:
            if args[1].item() == topology.node_id():
                args[0].add_(torch.tensor(members) // self.node_size)
            self.checks += (len(members) - 1) * 8
        elif op is c10d._allgather_base_ and args[1].shape == (16,):  # DDP's checksums
            self.checks += (len(members) - 1) * 16
        elif op is c10d.alltoall_base_:
            sizes = args[4] or [args[1].nbytes // len(members)] * len(members)
            self.splits.append(args[4])
            self.misaligned += [size for size in sizes if size % 16]
            self.payloads += sum(sizes[1:])
            self.leaving += sum(size for size, near in zip(sizes, here, strict=True) if not near)
        else:
            whole = {c10d._allgather_base_: args[0], c10d._reduce_scatter_base_: args[1]}
            nbytes = (args[0][0] if op is c10d.broadcast_ else whole[op]).nbytes
            if op is not c10d.broadcast_ and nbytes // len(members) % 16:
                self.misaligned.append(nbytes)
            ring = nbytes * (len(members) - 1) / len(members)
            self.payloads += ring
            self.leaving += 0 if all(here) else ring / sum(here)


@contextlib.contextmanager
def cluster(world, node_size):
    watcher, open_group = Cluster(node_size), private_groups.PrivateGroups.open

    def note_members(private, name, members):
        group = open_group(private, name, members)
        watcher.members[group] = list(members)
        return group

    def build(options, store, rank, ranks, name):
        return FakeProcessGroup._create_internal(rank, len(ranks))

    dist.init_process_group(
        "fake",
        store=dist.HashStore(),
        rank=0,
        world_size=world,
        pg_options=FakeProcessGroup.Options(),
    )
    try:
        with (
            mock.patch.dict(private_groups.BUILDERS, fake=build),
            mock.patch.object(private_groups.PrivateGroups, "open", note_members),
        ):
            yield watcher
    finally:
        dist.destroy_process_group()


NUMEL = 2**21


def _all_reduce(world, format):
    return lambda: qcomm.all_reduce(torch.ones(NUMEL), format=format), None


def _reduce_scatter(world, format):
    out = torch.empty(NUMEL // world)
    return lambda: qcomm.reduce_scatter_tensor(out, torch.ones(NUMEL), format=format), None


def _all_gather(world, format):
    part = torch.ones(NUMEL // world)
    return lambda: qcomm.all_gather_into_tensor(torch.empty(NUMEL), part, format=format), None


def _ddp(world, format):
    model = DDP(Given(NUMEL), init_sync=False)
    return lambda: model(torch.ones(())).backward(), qcomm.compress_ddp(model, format)


def _fsdp(world, format, hybrid=False):
    shape, names = ((world // 8, 8), ("replicate", "shard")) if hybrid else ((world,), None)
    options = {dim: ("fake", FakeProcessGroup.Options()) for dim in range(len(shape))}
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=names, backend_override=options)
    model = fully_shard(Given(NUMEL), mesh=mesh, reshard_after_forward=False)
    state = qcomm.compress_fsdp(model, format, weight_copy=None)  # fake peers send no messages
    return model(torch.ones(())).backward, state


def _hsdp(world, format):
    return _fsdp(world, format, hybrid=True)


@pytest.mark.parametrize("count", [2, 4, 8, 32, 128])
@pytest.mark.parametrize("format", ["int8", "mx4"])
@pytest.mark.parametrize("prepare", [_all_reduce, _reduce_scatter, _all_gather, _ddp, _fsdp, _hsdp])
def test_nodes_of_eight_never_save_less_than_the_formats_ratio(prepare, format, count):
    world = 8 * count
    with cluster(world, 8) as watcher, watcher:
        call, state = prepare(world, format)
        watcher.leaving, before = 0, state and (state.bytes_sent, state.bytes_saved)
        call()
    passes = 2 if prepare in (_all_reduce, _ddp, _hsdp) else 1
    in_ring = count if prepare is _hsdp else world
    ring = passes * 4 * NUMEL * (in_ring - 1) / in_ring / 8
    once_for_each_node = passes * qcomm.encoded_size(NUMEL, format) * (count - 1) / count / 8
    assert watcher.leaving == once_for_each_node
    assert ring / watcher.leaving >= 32 / qcomm.get_format(format).bits_per_value
    if state:
        in_bf16 = passes * 2 * NUMEL * (count - 1) / count / 8
        counted = state.bytes_sent - before[0], state.bytes_saved - before[1]
        assert counted == (watcher.leaving, in_bf16 - watcher.leaving)


@pytest.mark.parametrize("format", ["int8", "int4", "mx4", "mxfp8", "rot6"])
@pytest.mark.parametrize("numel", [1000, 3000, 5200, 8200, 17_000, 35_000, 140_000])
def test_padding_never_makes_an_all_reduce_larger_than_in_fp32(format, numel):
    with cluster(256, 256) as watcher, watcher:
        qcomm.all_reduce(torch.ones(numel), format=format)
    ring = 2 * 4 * numel * 255 // 256
    assert 0 < watcher.payloads <= ring / 2
    assert watcher.payloads + watcher.checks <= ring


def _all_to_all(world, format, skewed):
    numel = 2**22
    sent = [numel // 2] + [numel // 2 // world + rank % 7 for rank in range(1, world)]
    sizes = (sent[::-1], sent) if skewed else (None, None)
    x = torch.ones(sum(sent) if skewed else world * 1001)
    # The fake ranks only echo this one's splits, which would not balance.
    with (
        cluster(world, world) as watcher,
        mock.patch.object(agreement, "check_splits", return_value=len(x)),
        watcher,
    ):
        qcomm.all_to_all_single(torch.empty_like(x), x, *sizes, format=format)
    return watcher


@pytest.mark.parametrize("format", ["int8", "mx4"])
def test_skewed_splits_take_one_kernel_each_way(format, monkeypatch, caplog):
    monkeypatch.setenv("QCOMM_LOG", "1")
    monkeypatch.setattr(logging.getLogger("qcomm.backends"), "propagate", True)
    few, many = (_all_to_all(world, format, skewed=True) for world in (4, 256))
    assert [record.args[0].split()[0] for record in caplog.records] == ["encode", "decode"] * 2
    assert few.calls == many.calls
    assert not many.misaligned


@pytest.mark.parametrize("format", ["int8", "int4", "mx4", "mxfp8", "bf16", "rot5"])
@pytest.mark.parametrize("node_size", [8, 32])
def test_payloads_are_multiples_of_16_bytes_and_equal_splits_are_none(format, node_size):
    whole, part = torch.ones(32 * 10_001), torch.ones(10_001)
    with cluster(32, node_size) as watcher, watcher:
        qcomm.all_reduce(whole, format=format)
        qcomm.reduce_scatter_tensor(part, whole, format=format)
        qcomm.all_gather_into_tensor(whole, part, format=format)
    exchange = _all_to_all(32, format, skewed=False)
    assert watcher.misaligned == exchange.misaligned == []
    assert watcher.splits + exchange.splits == [[]] * 3


def test_a_backend_with_no_private_groups_warns_and_goes_flat():
    with cluster(16, 8) as watcher, watcher:
        del private_groups.BUILDERS["fake"]
        with pytest.warns(RuntimeWarning, match="makes no groups on the fake backend"):
            qcomm.all_reduce(torch.ones(16 * 64), format="int8")
    assert len(watcher.splits) == 1
