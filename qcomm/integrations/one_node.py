"""Say once that compression may not pay in a job on one node.

The notice is logged and not warned, since `-W error` would turn advice into a crash.
"""

import logging
import os

import torch.distributed as dist

_logger = logging.getLogger("qcomm.one_node")  # a documented name, so not `__name__`
_has_said = False


def silence() -> None:
    """For qcomm's own commands, whose ranks share a machine on purpose."""
    global _has_said
    _has_said = True


def say_once(ranks: int, share_a_node: bool) -> None:
    """Log on rank 0, if a compressed model's `ranks` show that the job has several on one node.

    Nothing is sent. So if the model has only some of the job's ranks, just the launcher's
    LOCAL_WORLD_SIZE can tell that the others are on this node too.
    """
    global _has_said
    if _has_said or ranks == 1 or not share_a_node or dist.get_rank() != 0:
        return
    world = dist.get_world_size()
    is_whole_job = ranks == world or os.environ.get("LOCAL_WORLD_SIZE") == str(world)
    if is_whole_job and dist.get_backend() != "fake":  # a dry run's peers are on no node
        _has_said = True
        _logger.warning(
            "qcomm: all %d ranks are on one node, whose links are often too fast for compression "
            "to pay. Time a step with and without it, or the collectives with `qcomm bench`. On "
            "several nodes, qcomm.profile() estimates the gain.",
            world,
        )
