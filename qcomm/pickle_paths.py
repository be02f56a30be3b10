"""Let pickles from earlier releases find the classes and functions that they name.

A pickle names each one by module, and these modules are gone. `register` puts a stand-in for each
in `sys.modules`, where the unpickler looks once it has imported `qcomm`.
"""

import sys

from qcomm.codec import backends, functional
from qcomm.distributed import api, differentiable, error_feedback
from qcomm.fbgemm import mx, schemes
from qcomm.training.migrations import PickledObject, PickledTuple

_MOVED = {
    "qcomm.backends": backends,
    "qcomm.functional": functional,
    "qcomm.mx": mx,
    "qcomm.quantize.schemes": schemes,
    "qcomm.collectives.api": api,
    "qcomm.collectives.differentiable": differentiable,
    "qcomm.collectives.error_feedback": error_feedback,
}

# Old pickles also name these internal classes. `training/migrations.py` reads their fields.
Reducer = Residuals = Traffic = PickledObject
Feedback = Placement = PickledTuple
_INTERNAL = [f"qcomm.collectives.{name}" for name in ("feedback", "link", "placement", "reducer")]


def register() -> None:
    sys.modules.update(_MOVED | dict.fromkeys(_INTERNAL, sys.modules[__name__]))
