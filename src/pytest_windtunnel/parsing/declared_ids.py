"""The Dag ids that a file's source spells out. They only say which file to import first, and decide no verdict."""

from __future__ import annotations

import ast

from pytest_windtunnel.parsing.user_code import parse_source


def declared_ids(source: bytes) -> set[object]:
    """The ids in `DAG("id")`, `DAG(dag_id=CONSTANT)` and `@dag`."""
    tree = parse_source(source)
    constants = {}
    for statement in tree.body:
        if isinstance(statement, ast.Assign):
            constants[ast.unparse(statement.targets[0])] = statement.value

    ids: set[object] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and _lends_its_name(node):
            ids.add(node.name)
        if not isinstance(node, ast.Call) or not _is_dag_or_its_decorator(node):
            continue
        given = _given_id(node)
        if given:
            value = constants.get(ast.unparse(given), given)
            if isinstance(value, ast.Constant):
                ids.add(value.value)
    return ids


def _lends_its_name(function: ast.FunctionDef) -> bool:
    """Whether it stands under a `@dag` that is given no id."""
    for decorator in function.decorator_list:
        if _is_dag_or_its_decorator(decorator) and not _given_id(decorator):
            return True
    return False


def _is_dag_or_its_decorator(node: ast.expr) -> bool:
    if isinstance(node, ast.Call):
        node = node.func
    return ast.unparse(node).rpartition(".")[2] in ("DAG", "dag")


def _given_id(node: ast.expr) -> ast.expr | None:
    if not isinstance(node, ast.Call):
        return None
    if node.args:
        return node.args[0]
    for keyword in node.keywords:
        if keyword.arg == "dag_id":
            return keyword.value
    return None
