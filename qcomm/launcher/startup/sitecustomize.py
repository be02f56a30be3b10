"""`qcomm run` puts this folder on PYTHONPATH, so every Python that its command starts runs this.

Most of those never join a process group, and some are other installations. So this file imports
nothing that Python has not loaded already, and waits for `init_process_group` to return.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_waiting: "dict[str, list[Callable[[Any], object]]]" = {}  # by the name of a module


def when_imported(name: str, callback: "Callable[[Any], object]") -> None:
    """Call `callback(module)` once the module's code has run, which may be now."""
    if sys.modules.get(name):
        callback(sys.modules[name])
    else:
        _waiting.setdefault(name, []).append(callback)


class _Finder:
    """Lets the other finders find a module that is awaited, and adds a step to its loader."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in _waiting:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_tell(module: "Any") -> None:
                execute(module)
                for callback in _waiting.pop(module.__name__, ()):
                    callback(module)

            spec.loader.exec_module = execute_and_tell
        return spec


def _watch_process_groups(c10d: "Any") -> None:
    import functools

    original = c10d.init_process_group

    @functools.wraps(original)
    def init_process_group(*args: "Any", **options: "Any") -> "Any":
        result = original(*args, **options)
        _remove_marker()
        try:
            from qcomm.launcher import job
        except ImportError as error:
            raise ImportError(
                f"qcomm run cannot import qcomm in {sys.executable} ({error}); install it there"
            ) from error
        job.start(_mode, _format, when_imported)
        return result

    for name, module in list(sys.modules.items()):  # a .pth file may have imported all of torch
        if name.startswith("torch.distributed") and module:
            members = vars(module)
            if members.get("init_process_group") is original:
                members["init_process_group"] = init_process_group


def _remove_marker() -> bool:
    """The command's first process makes a file, which the first rank on its machine removes."""
    try:
        os.remove(_marker)
    except OSError:
        return False
    return True


def _say_if_no_rank_started() -> None:
    if str(os.getpid()) == _first_pid and _remove_marker() and "torch" in sys.modules:
        print(
            "qcomm: nothing was compressed, since no process on this machine was seen to call "
            "init_process_group. Start several ranks, as torchrun does, and let PYTHONPATH reach "
            "them.",
            file=sys.stderr,
        )


def _run_next_sitecustomize() -> None:
    """Run the file that this one hides, and leave it as the module `sitecustomize`."""
    folder, ours = os.path.dirname(__file__), sys.modules.pop(__name__)
    sys.path[:] = [each for each in sys.path if os.path.abspath(each) != folder]
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)  # the import of this file ends by looking it up


# qcomm/cli/run.py sets these variables.
_mode, _format = os.environ.get("PYTHON_QCOMM_RUN", ""), os.environ.get("PYTHON_QCOMM_FORMAT", "")
_first_pid, _, _marker = os.environ.get("QCOMM_RUN_MARKER", "").partition(" ")

if _mode:
    sys.meta_path.insert(0, _Finder())
    when_imported("torch.distributed.distributed_c10d", _watch_process_groups)
    if str(os.getpid()) == _first_pid:
        import atexit

        os.close(os.open(_marker, os.O_CREAT | os.O_NOFOLLOW, 0o600))
        atexit.register(_say_if_no_rank_started)
_run_next_sitecustomize()
