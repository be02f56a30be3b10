"""What really crosses between ranks, by Linux's counters of each TCP socket."""

import contextlib
import os
import socket
import struct
import sys
import types

import pytest
import torch.distributed as dist

import qcomm

needs_counters = pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's counters")

_BYTES_RECEIVED = 128  # where `struct tcp_info` has them


def _received():
    """{(own port, peer's port): bytes} of this process's connections."""
    found = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                with socket.socket(fileno=os.dup(descriptor)) as each:
                    info = each.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
                    ports = each.getsockname()[1], each.getpeername()[1]
                found[ports] = struct.unpack_from("Q", info, _BYTES_RECEIVED)[0]
    return found


@contextlib.contextmanager
def counting():
    """Afterwards, `total` has all ranks' bytes, and `leaving` those that left each node."""
    counted = types.SimpleNamespace()
    before = _received()
    dist.barrier()  # so that nothing has arrived early
    yield counted
    ours = {ports: nbytes - before.get(ports, 0) for ports, nbytes in _received().items()}
    everyones = [None] * dist.get_world_size()
    dist.barrier()
    with qcomm.exact():
        dist.all_gather_object(everyones, (os.environ["QCOMM_NODE"], ours))
    nodes = {ports: node for node, connections in everyones for ports in connections}
    counted.total, counted.leaving = 0, dict.fromkeys(nodes.values(), 0)
    for node, connections in everyones:
        for ports, nbytes in connections.items():
            if sender := nodes.get(ports[::-1]):
                counted.total += nbytes
                counted.leaving[sender] += nbytes * (sender != node)
