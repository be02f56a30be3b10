"""Switch qcomm on, in a process that has just made its default process group."""

import threading
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from qcomm.comm import topology
from qcomm.comm.private_groups import BUILDERS
from qcomm.comm.roll_call import Absent, RollCall
from qcomm.formats import get_format
from qcomm.integrations import one_node
from qcomm.launcher import WhenImported, trainers
from qcomm.launcher.messages import Messages
from qcomm.launcher.models import Models
from qcomm.launcher.profiling import Profiler

_PATIENCE = timedelta(seconds=30)
_REMEDY = "start every node with qcomm run and the same options"
_is_on = False  # a process may make its group again


def start(mode: str, format: str, when_imported: WhenImported) -> None:
    """`mode` is "compress" or "profile", and an empty `format` stands for the defaults."""
    global _is_on
    messages, ranks = Messages(dist.get_rank()), dist.get_world_size()
    backends = {pair.partition(":")[2] for pair in dist.get_backend_config().split(",")}
    if ranks == 1 or backends.isdisjoint(BUILDERS):
        why = "the job has one rank" if ranks == 1 else "its backend is neither gloo nor NCCL"
        last_line = f"there was nothing to {mode}, since {why}."
        messages.at_exit(lambda: None if _is_on else messages.say(last_line))
        return
    options = "--profile " * (mode == "profile") + f"--format {format}" * bool(format)
    nodes = _compare_ranks(options.strip() or "no options", backends == {"gloo"}, messages)
    if _is_on:
        return
    _is_on, fmt = True, get_format(format) if format else None
    if mode == "profile":
        Profiler(fmt, messages, when_imported)
    else:
        one_node.say_once(ranks, len(set(nodes)) == 1)
        models = Models(fmt, nodes, messages)
        models.watch(when_imported)
        trainers.watch(models, when_imported)


def _compare_ranks(options: str, have_connected: bool, messages: Messages) -> list[int]:
    """Check that all ranks run under the same options, or their collectives would not match.

    Unless the ranks `have_connected`, some may be far from making their group. Rank 0 gets the node
    of each rank, and the others an empty list.
    """
    nodes: list[int] = []

    def compare(answers: list[list[Any]]) -> str:
        nodes.extend(node for _, node in answers)
        theirs = [each for each, _ in answers]
        odd = [f"rank {rank} has {each}" for rank, each in enumerate(theirs) if each != theirs[0]]
        return f"rank 0 has {theirs[0]} but {odd[0]}" if odd else ""

    topology.announce()
    ranks = RollCall("run")
    ranks.post("options", [options, topology.node_id()])
    notice = f"waiting for ranks that have yet to start; if they have, {_REMEDY}."
    timer = threading.Timer(2 * _PATIENCE.total_seconds(), messages.say, [notice])
    timer.start()
    try:
        difference = ranks.combine("options", compare, _PATIENCE if have_connected else None)
    except Absent as absent:
        raise RuntimeError(f"ranks {absent} did not start under qcomm run; {_REMEDY}") from None
    finally:
        timer.cancel()
    if difference:
        raise ValueError(f"under qcomm run, {difference}; {_REMEDY}")
    return nodes
