"""A private name that torch renames must break only its own feature, not `import qcomm`."""

import ast
import inspect

import pytest

from qcomm import _torch


def read_at_import(module):
    """Return the private attributes and imports that are evaluated when `module` is imported."""
    names, waiting = set(), [ast.parse(inspect.getsource(module))]
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.FunctionDef):
            waiting += filter(None, [node.args, node.returns, *node.decorator_list])
        elif isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            waiting += node.orelse
        elif not isinstance(node, ast.Lambda):
            waiting += ast.iter_child_nodes(node)
        if isinstance(node, ast.Attribute):
            names.add(node.attr)
        elif isinstance(node, ast.ImportFrom):
            names.update(node.module.split("."))
        elif isinstance(node, ast.alias):
            names.update(node.name.split("."))
    return {name for name in names if name.startswith("_") and not name.startswith("__")}


@pytest.mark.parametrize("name", _torch.__all__)
def test_no_private_name_is_read_at_import(name):
    assert not read_at_import(getattr(_torch, name))
