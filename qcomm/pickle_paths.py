"""Let pickles from earlier releases find the classes and functions that they name.

A pickle names each one by module, and these modules are gone. `register` puts a stand-in for each
in `sys.modules`, where the unpickler looks once it has imported `qcomm`.
"""

import sys
from types import ModuleType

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
# Internal classes, whose fields `training/migrations.py` reads.
_INTERNAL: dict[str, dict[str, type]] = {
    "qcomm.collectives.feedback": {"Feedback": PickledTuple, "Residuals": PickledObject},
    "qcomm.collectives.link": {"Traffic": PickledObject},
    "qcomm.collectives.placement": {"Placement": PickledTuple},
    "qcomm.collectives.reducer": {"Reducer": PickledObject},
}


def register() -> None:
    sys.modules.update(_MOVED)
    for name, classes in _INTERNAL.items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(classes)
