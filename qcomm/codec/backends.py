"""Choose the backend for a tensor, by its device or the user's override, and log the choice."""

import importlib
import logging
import os
import threading
import warnings
from collections.abc import Hashable
from types import ModuleType

import torch

from qcomm import environment
from qcomm.environment import BACKEND, LOG

_NAMES = ("ref", "cpu", "triton", "torch")

_logger = logging.getLogger("qcomm.backends")  # a documented name, so not `__name__`
_override: str | None = None
_loading = threading.RLock()
_usable: dict[tuple[str, str], str] = {}  # (backend asked for, device type) -> backend that runs
_broken: set[str] = set()
_modules: dict[tuple[str, str], ModuleType] = {}


class use_backend:
    """Run every kernel on one backend: "ref", "cpu", "triton" or "torch".

    As a context manager it restores the earlier choice on exit; called alone it lasts. None goes
    back to `QCOMM_BACKEND`, or else to following each tensor's device. The choice holds for the
    whole process, because collectives also decode on their own threads. "torch" hands norms to
    torch's native kernels and codecs to "ref".

    Raises:
        ValueError: `name` is not a backend.
    """

    def __init__(self, name: str | None) -> None:
        global _override
        self._earlier = _override
        _override = None if name is None else _known(name, "name")

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        global _override
        _override = self._earlier


def settings() -> Hashable | None:
    """Return a cache key for all that chooses a backend, apart from the tensor.

    Return None while calls are logged, because a cached launch would skip the log.
    """
    if LOG in environment.values and environment.is_on(LOG):
        return None
    return _override or environment.values.get(BACKEND, "by device")


def requested() -> str | None:
    """The backend that the user asked for, if any."""
    if _override or BACKEND not in environment.values:
        return _override
    name = os.environ["QCOMM_BACKEND"]
    return _known(name, "QCOMM_BACKEND") if name else None


def resolve(tensor: torch.Tensor) -> str:
    """The backend whose kernels run for this tensor: "ref", "cpu" or "triton"."""
    if tensor.is_cpu:
        key = (requested() or "cpu", "cpu")
    else:
        key = (requested() or ("triton" if tensor.is_cuda else "ref"), tensor.device.type)
    name = _usable.get(key)
    if name is None:
        name = _usable[key] = _load(*key)
    return name


def kernels(family: str, op: str, tensor: torch.Tensor, name: str | None = None) -> ModuleType:
    """Log `op`, and return the kernels' module `family`, such as "codec" or "norm".

    The module is that of the backend `name`, or else of the backend for `tensor`.
    """
    name = name or resolve(tensor)
    log(op, name, tensor)
    module = _modules.get((name, family))
    if module is None:
        module = _modules[name, family] = importlib.import_module(f"qcomm.{name}.{family}")
    return module


def log(op: str, backend: str, tensor: torch.Tensor) -> None:
    """Under QCOMM_LOG=1, log one line for a call: to stderr, unless logging is set up."""
    if not environment.is_on(LOG):
        return
    if not _logger.hasHandlers():
        _logger.addHandler(logging.StreamHandler())
        _logger.propagate = False  # a root handler added later would repeat every line
    _logger.setLevel(logging.INFO)
    _logger.info(
        "qcomm %s: backend=%s dtype=%s shape=%s layout=%s device=%s",
        op,
        backend,
        str(tensor.dtype).removeprefix("torch."),
        tuple(tensor.shape),
        _layout(tensor),
        tensor.device,
    )


def _layout(tensor: torch.Tensor) -> str:
    if tensor.is_contiguous():
        return "contiguous"
    channels_last = tensor.dim() > 2 and tensor.movedim(1, -1).is_contiguous()
    return "channels_last" if channels_last else "strided"


def _known(name: str, argument: str) -> str:
    if not isinstance(name, str) or name.lower() not in _NAMES:
        raise ValueError(f"{argument}={name!r} is not a backend; use one of {', '.join(_NAMES)}")
    return name.lower()


def _load(name: str, device_type: str) -> str:
    """Import a backend and return its name. If it cannot load, warn once and return "ref"."""
    if name in ("ref", "torch"):
        return "ref"
    with _loading:
        if name in _broken:
            return "ref"
        try:
            device_types = importlib.import_module(f"qcomm.{name}").device_types()
        except (
            Exception
        ) as error:  # a broken Numba or Triton fails in many ways besides ImportError
            _broken.add(name)
            warnings.warn(
                f"qcomm cannot load its {name} backend ({type(error).__name__}: {error}), "
                "so the much slower ref backend runs in its place",
                RuntimeWarning,
                stacklevel=2,
            )
            return "ref"
    if device_type not in device_types:
        hint = ", or start Python with TRITON_INTERPRET=1" if device_type == "cpu" else ""
        raise ValueError(
            f"the {name} backend cannot run on a {device_type} tensor; move the tensor, "
            f"or drop use_backend({name!r}) or QCOMM_BACKEND{hint}"
        )
    return name
