"""List the names that a module of qcomm/_torch defines, and the private ones that it reads."""

import ast
import inspect


def public_names(module):
    names = {
        node.targets[0].id if isinstance(node, ast.Assign) else node.name
        for node in ast.parse(inspect.getsource(module)).body
        if isinstance(node, ast.Assign | ast.FunctionDef | ast.ClassDef)
    }
    return {name for name in names if name[0] != "_"}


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
