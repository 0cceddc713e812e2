"""The variables of a loop that the functions of its tasks read only after the loop has ended."""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import NamedTuple

from pytest_windtunnel.analysis.module_names import operations_in
from pytest_windtunnel.analysis.program import Program
from pytest_windtunnel.analysis.syntax import DEFINITIONS, lines_of, names_set_by, statements, variables_in
from pytest_windtunnel.analysis.users_modules import live_program, place_of_task
from pytest_windtunnel.analysis.values import Place
from pytest_windtunnel.compat import operators
from pytest_windtunnel.compat.dag_protocols import Dag, Operator
from pytest_windtunnel.parsing.parsed_file import ParsedFile

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class FunctionUse(NamedTuple):
    """A function that a task runs, or has as a callback."""

    dag: Dag
    task: Operator
    # The argument that gave it.
    argument: str
    function: FunctionType
    # The line that made the task.
    place: Place


class LateRead(NamedTuple):
    """A variable that each turn of a loop sets for its own task, and of which every task gets the last value."""

    name: str
    place: Place
    # In the order in which they were made.
    uses: list[FunctionUse]


def late_reads(file: ParsedFile) -> Iterator[LateRead]:
    program = file.shared(live_program)
    groups: dict[tuple[CodeType, Place], list[FunctionUse]] = {}
    for use in _function_uses(file):
        groups.setdefault((use.function.__code__, use.place), []).append(use)
    for uses in groups.values():
        if len(uses) > 1:
            yield from _late_reads_of(program, uses)


def _function_uses(file: ParsedFile) -> Iterator[FunctionUse]:
    for dag in file.dags:
        for task in dag.tasks:
            place = place_of_task(file, task)
            given = [
                ("python_callable", function) for function in operators.values_of(task, "python_callable")
            ]
            given += [(callback.argument, callback.callback) for callback in operators.callbacks(task)]
            for argument, function in given:
                if type(function) is FunctionType:
                    function = inspect.unwrap(function)
                if type(function) is FunctionType and function.__code__.co_filename in file.user_code:
                    yield FunctionUse(dag, task, argument, function, place)


def _late_reads_of(program: Program, uses: list[FunctionUse]) -> Iterator[LateRead]:
    """`uses` are of one piece of code, by tasks that one line has made."""
    first = uses[0]
    code = first.function.__code__
    lines = {code.co_firstlineno}
    if first.place.path == code.co_filename:
        lines.add(first.place.line)
    of_module: set[str] = set()
    of_functions: set[str] = set()
    for line in lines:
        for loop, is_at_top in _loops_around(program.tree(code.co_filename), line):
            if is_at_top:
                of_module |= _varying_names(loop)
            else:
                of_functions |= _varying_names(loop)
    if not of_module and not of_functions:
        return
    told = set()
    for read in operations_in(code):
        name = read.argument
        is_late_global = read.opname == "LOAD_GLOBAL" and name in of_module
        is_late_cell = read.opname == "LOAD_DEREF" and name in of_functions and _share_a_cell(uses, name)
        if (is_late_global or is_late_cell) and name not in told:
            told.add(name)
            yield LateRead(name, Place(code.co_filename, read.line), uses)


def _share_a_cell(uses: list[FunctionUse], name: str) -> bool:
    """Whether two of the functions have the same variable of that name. Each call of a factory makes a new one."""
    variables = uses[0].function.__code__.co_freevars
    if name not in variables:
        return False
    cells = {id((use.function.__closure__ or ())[variables.index(name)]) for use in uses}
    return len(cells) < len(uses)


@functools.cache
def _loops_around(tree: ast.Module, line: int) -> list[tuple[ast.AST, bool]]:
    """Each loop and comprehension that the line stands in, with whether its variables are the module's."""
    loops: list[tuple[ast.AST, bool]] = []
    is_at_top = True
    innermost = None
    for node in statements(tree.body):
        if not isinstance(node, ast.stmt) or line not in lines_of(node):
            continue
        innermost = node
        if isinstance(node, DEFINITIONS):
            is_at_top = False
        elif isinstance(node, ast.For):
            loops.append((node, is_at_top))
    if innermost and not isinstance(innermost, DEFINITIONS):
        for inner in ast.walk(innermost):
            if isinstance(inner, _COMPREHENSIONS) and line in lines_of(inner):
                # Python 3.12 runs it inline, but still gives a lambda in it a cell.
                loops.append((inner, False))
    return loops


def _varying_names(loop: ast.AST) -> set[str]:
    """The loop's own variables, and those that its body makes from them."""
    if isinstance(loop, _COMPREHENSIONS):
        return {name for generator in loop.generators for name in variables_in(generator.target)}
    assert isinstance(loop, ast.For)
    varying = set(variables_in(loop.target))
    for statement in statements(loop.body, into_definitions=False):
        source = getattr(statement, "value", None) or getattr(statement, "iter", None)
        if source and not varying.isdisjoint(variables_in(source)):
            varying.update(names_set_by(statement))
    return varying
