"""Whether a value that a file reads at import goes where no template can, such as a pool or a loop that makes tasks.

Values are followed by name alone. That is enough to choose advice, and decides no verdict.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator
from typing import NamedTuple

from pytest_windtunnel.analysis.syntax import (
    definitions_around,
    last_name,
    lines_of,
    statements,
    targets_of,
    words_in,
)
from pytest_windtunnel.analysis.users_modules import live_program
from pytest_windtunnel.compat import names, operators
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.records import Location

# Their values are functions, or hold arguments that are judged one by one.
_OTHER_ARGUMENTS = {"python_callable", "default_args", "dag"}
_READERS = {"Variable", "Connection", "get_connection"}


class _ParseTimeUse(NamedTuple):
    """An expression whose value Airflow needs as it parses."""

    # What it decides, in words.
    decides: str
    words: set[str]
    lines: range


class _Step(NamedTuple):
    """An assignment, or a `return`, whose target is the name of its function."""

    lines: range
    targets: set[str]
    # The names that an assignment passes on. One that makes a task passes on none.
    sources: set[str]


def parse_time_use(file: ParsedFile, place: Location) -> str | None:
    """What the value that is read at this place decides during the parse, such as "`pool`". None if nothing shows."""
    tree = file.trees.get(place.path)
    if tree is None:
        return None
    uses = file.shared(_uses_by_file)[place.path]
    if not uses:
        return None
    holders = _names_given_at(tree, place.line)
    if place.via:
        helper = file.shared(live_program).tree(place.via.path)
        holders |= _with_derived(helper, _names_given_at(helper, place.via.line))
    holders = _with_derived(tree, holders)
    for use in uses:
        is_read_in_place = place.line in use.lines and not use.words.isdisjoint(_READERS)
        if is_read_in_place or not use.words.isdisjoint(holders):
            return use.decides
    return None


def _names_given_at(tree: ast.Module, line: int | None) -> set[str]:
    """The names that the statement on that line assigns, or that of the function whose result it is."""
    for step in _steps_in(tree):
        if line in step.lines:
            return set(step.targets)
    return set()


def _with_derived(tree: ast.Module, holders: set[str]) -> set[str]:
    """These names, and those that are assigned from them further down."""
    holders = set(holders)
    for step in _steps_in(tree):
        if not holders.isdisjoint(step.sources):
            holders |= step.targets
    return holders


@functools.cache
def _steps_in(tree: ast.Module) -> list[_Step]:
    steps = []
    for statement in statements(tree.body):
        if isinstance(statement, ast.Return):
            around = [definition.name for definition in definitions_around(tree.body, statement.lineno)]
            steps.append(_Step(lines_of(statement), set(around[-1:]), set()))
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            targets = {last_name(target) for target in targets_of(statement)} - {""}
            sources = set()
            if statement.value and not _makes_task(statement.value):
                sources = words_in(statement.value)
            steps.append(_Step(lines_of(statement), targets, sources))
    return steps


def _makes_task(node: ast.AST) -> bool:
    return any(keyword.arg in ("task_id", "dag_id") for keyword in getattr(node, "keywords", ()))


def _uses_by_file(file: ParsedFile) -> dict[str, list[_ParseTimeUse]]:
    fixed = _untemplated_arguments(file)
    return {path: list(_uses_in(tree, fixed)) for path, tree in file.trees.items()}


def _untemplated_arguments(file: ParsedFile) -> set[str]:
    """The arguments of a Dag, and those that some task of the file takes and none renders."""
    classes = {names.BaseOperator}
    for dag in file.dags:
        classes.update(map(operators.class_of, dag.tasks))
    arguments = {*operators.constructor_parameters(names.DAG), "schedule_interval"}
    for cls in classes:
        arguments |= operators.constructor_parameters(cls)
    for cls in classes:
        arguments.difference_update(cls.template_fields)
    return arguments - _OTHER_ARGUMENTS


def _uses_in(node: ast.AST, fixed: set[str]) -> Iterator[_ParseTimeUse]:
    if isinstance(node, ast.keyword) and node.arg in fixed:
        yield _use(f"`{node.arg}`", node.value)
    elif isinstance(node, ast.Dict):
        yield from _uses_in_defaults(node)
    elif isinstance(node, ast.For) and any(map(_makes_task, ast.walk(node))):
        yield _use("which tasks there are", node.iter)
    elif isinstance(node, ast.If) and any(map(_makes_task, ast.walk(node))):
        yield _use("which tasks there are", node.test)
    for child in ast.iter_child_nodes(node):
        if type(child) in (ast.Name, ast.Constant, ast.alias):
            continue
        # Any other argument of a task is rendered, with all that is in it.
        is_rendered = (
            isinstance(child, ast.keyword) and child.arg not in fixed and child.arg not in _OTHER_ARGUMENTS
        )
        if not (is_rendered and _makes_task(node)):
            yield from _uses_in(child, fixed)


def _uses_in_defaults(node: ast.Dict) -> Iterator[_ParseTimeUse]:
    """The entries of a dict that may be `default_args`."""
    of_every_task = operators.constructor_parameters(names.BaseOperator)
    for key, value in zip(node.keys, node.values, strict=True):
        if isinstance(key, ast.Constant) and key.value in of_every_task:
            yield _use(f"`{key.value!s}`", value)


def _use(decides: str, node: ast.expr) -> _ParseTimeUse:
    return _ParseTimeUse(decides, words_in(node), lines_of(node))
