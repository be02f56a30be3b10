"""Pick the back end for a tensor, honour the override, and log the choice."""

import importlib
import logging
import os
import threading
import warnings
from types import ModuleType

import torch

from qcomm import environment
from qcomm.environment import BACKEND, LOG

_NAMES = ("ref", "cpu", "triton", "torch")

_logger = logging.getLogger("qcomm.backends")  # the name that the docs give
_override: str | None = None
_loading = threading.RLock()
_usable: dict[tuple[str, str], str] = {}  # (back end asked for, device type) -> the one that runs
_broken: set[str] = set()
_modules: dict[tuple[str, str], ModuleType] = {}


class use_backend:
    """Run every kernel on one back end: "ref", "cpu", "triton" or "torch".

    As a context manager it restores the earlier choice on exit; called alone it lasts. None goes
    back to `QCOMM_BACKEND`, or else to following each tensor's device. The choice holds for the
    whole process, because collectives also decode on their own threads. "torch" hands norms to
    torch's native kernels and codecs to "ref".

    Raises:
        ValueError: `name` is not a back end.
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


def settings() -> tuple[object, ...] | None:
    """All that chooses a back end apart from the tensor, for the key of a kept launch.

    None while calls are logged, since a kept launch would not be.
    """
    if LOG in environment.values and environment.is_on(LOG):
        return None
    return _override, environment.values.get(BACKEND)


def requested() -> str | None:
    """The back end that the user asked for, if any."""
    if _override or BACKEND not in environment.values:
        return _override
    name = os.environ["QCOMM_BACKEND"]
    return _known(name, "QCOMM_BACKEND") if name else None


def resolve(tensor: torch.Tensor) -> str:
    """The back end whose kernels run for this tensor: "ref", "cpu" or "triton"."""
    if tensor.is_cpu:
        key = (requested() or "cpu", "cpu")
    else:
        key = (requested() or ("triton" if tensor.is_cuda else "ref"), tensor.device.type)
    name = _usable.get(key)
    if name is None:
        name = _usable[key] = _load(*key)
    return name


def kernels(family: str, op: str, tensor: torch.Tensor, name: str | None = None) -> ModuleType:
    """The module `family` (such as "codec" or "norm") for `tensor`, about to run `op`."""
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
        _logger.propagate = False  # or a handler set up later would repeat every line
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
        raise ValueError(f"{argument}={name!r} is not a back end; use one of {', '.join(_NAMES)}")
    return name.lower()


def _load(name: str, device_type: str) -> str:
    """Import a back end. One that cannot load gives way to ref, and says so once."""
    if name in ("ref", "torch"):
        return "ref"
    with _loading:
        if name in _broken:
            return "ref"
        try:
            device_types = importlib.import_module(f"qcomm.{name}").device_types()
        except Exception as error:  # a broken Numba or Triton fails in many ways beside ImportError
            _broken.add(name)
            warnings.warn(
                f"qcomm cannot load its {name} back end ({type(error).__name__}: {error}), "
                "so the much slower ref back end runs in its place",
                RuntimeWarning,
                stacklevel=2,
            )
            return "ref"
    if device_type not in device_types:
        hint = ", or start Python with TRITON_INTERPRET=1" if device_type == "cpu" else ""
        raise ValueError(
            f"the {name} back end cannot run on a {device_type} tensor; move the tensor, "
            f"or drop use_backend({name!r}) or QCOMM_BACKEND{hint}"
        )
    return name
