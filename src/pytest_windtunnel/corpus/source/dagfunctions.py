"""Tell whether a module may call a function when Airflow imports it."""

from __future__ import annotations

import ast
from collections.abc import Iterator


def may_call(tree: ast.AST, name: str, *, imported: bool = False) -> bool:
    """Naming it is enough, except in a bare statement, under `__main__`, or for an alias that is never used."""
    names, nodes = (
        {name},
        [each for each in _at_import(tree, name) if imported or type(each) is not ast.Attribute],
    )
    idle: set[ast.AST] = set()
    for node in sorted((each for each in nodes if hasattr(each, "lineno")), key=lambda each: each.lineno):
        if isinstance(node, ast.alias) and node.name in names and node.asname:
            names.add(node.asname)
        elif isinstance(node, ast.Expr):
            idle.add(node.value)
        elif (
            isinstance(node, ast.Assign) and _word(node.value) in names and all(map(_is_global, node.targets))
        ):
            idle.add(node.value)
            names.update(target.id for target in node.targets if isinstance(target, ast.Name))
    return any(
        node not in idle and _word(node) in names and isinstance(node.ctx, ast.Load)  # type: ignore[attr-defined]
        for node in nodes
    )


def _word(node: ast.AST) -> str | None:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else None


def _is_global(target: ast.expr) -> bool:
    if isinstance(target, ast.Subscript) and isinstance(target.value, ast.Call):
        return _word(target.value.func) == "globals"
    return isinstance(target, ast.Name)


def _at_import(node: ast.AST, name: str) -> Iterator[ast.AST]:
    yield node
    is_main = isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"
    # `dag = pipeline` makes an alias of a name that the decorators above have used for something else.
    skipped = node.body if is_main else getattr(node, "decorator_list", ())  # type: ignore[attr-defined]
    for child in ast.iter_child_nodes(node):
        # Inside the function itself, the name is often that of one of its tasks.
        if child not in skipped and not (type(child) is ast.FunctionDef and child.name == name):
            yield from _at_import(child, name)
