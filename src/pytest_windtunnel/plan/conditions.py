"""Changes under a condition that decides what a file builds, such as `if ENV == "production":`.

Such a change shows only where the condition holds, so an empty plan would be a false comfort.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

from pytest_windtunnel.analysis.syntax import last_name, words_in
from pytest_windtunnel.parsing.records import Location
from pytest_windtunnel.parsing.user_code import parse_source, read_source
from pytest_windtunnel.plan import source_forms

_NEVER_IN_AIRFLOW = {"__name__", "TYPE_CHECKING"}
_BUILDING_DECORATORS = ("dag", "task_group")


def changed_conditions(paths: Iterable[str], old_paths: Iterable[str]) -> Iterator[Location]:
    """In each of the files, the first condition that none of the old files has in the same form."""
    old_forms = {_form_of(node) for path in old_paths for node in _conditions_in(path)}
    for path in paths:
        lines = [node.lineno for node in _conditions_in(path) if _form_of(node) not in old_forms]
        if lines:
            yield Location(path, min(lines))


def _conditions_in(path: str) -> Iterator[ast.If | ast.IfExp]:
    """Those at the top of the file, and in functions that build Dags or tasks."""
    waiting: list[ast.AST] = [parse_source(read_source(path))]
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) and not _builds(node):
            continue
        if isinstance(node, ast.If | ast.IfExp):
            if words_in(node.test) & _NEVER_IN_AIRFLOW:
                continue
            yield node
        waiting += ast.iter_child_nodes(node)


def _builds(function: ast.AST) -> bool:
    for decorator in getattr(function, "decorator_list", ()):
        if last_name(getattr(decorator, "func", decorator)) in _BUILDING_DECORATORS:
            return True
    for node in ast.walk(function):
        if isinstance(node, ast.Call) and last_name(node.func).endswith(("DAG", "Operator", "Sensor")):
            return True
    return False


def _form_of(node: ast.If | ast.IfExp) -> str:
    return source_forms.form_of(node, lambda decorator: False).text(lambda chain: 0)
