"""Find the names that a module of qcomm/_torch defines for the rest of qcomm."""

import ast
import inspect


def public_names(module):
    names = {
        node.targets[0].id if isinstance(node, ast.Assign) else node.name
        for node in ast.parse(inspect.getsource(module)).body
        if isinstance(node, ast.Assign | ast.FunctionDef | ast.ClassDef)
    }
    return {name for name in names if name[0] != "_"}
