"""Let pickles from earlier releases find the classes and functions that have moved since.

A pickle names each one by module. Those modules are gone, so `register` puts a stand-in for each
in `sys.modules`, where the unpickler looks once it has imported `qcomm`.
"""

import sys
from types import ModuleType

from qcomm.codec import backends, functional
from qcomm.comm import link
from qcomm.distributed import api, differentiable
from qcomm.training import error_feedback, feedback, gradients, placement

_MOVED: dict[str, ModuleType] = {
    "qcomm.backends": backends,
    "qcomm.functional": functional,
    "qcomm.collectives.api": api,
    "qcomm.collectives.differentiable": differentiable,
    "qcomm.collectives.error_feedback": error_feedback,
    "qcomm.collectives.feedback": feedback,
    "qcomm.collectives.link": link,
    "qcomm.collectives.placement": placement,
    "qcomm.collectives.reducer": gradients,
}


def register() -> None:
    sys.modules.update(_MOVED)
