"""What the methods of an operator of the user's do with its fields when it runs."""

from __future__ import annotations

import ast
import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from pytest_windtunnel.analysis.syntax import last_name
from pytest_windtunnel.compat import operators
from pytest_windtunnel.compat.dag_protocols import Operator

# The functions and methods that send their argument as it is, and those that only show it.
_SENDING = {"execute", "get_df", "get_first", "get_pandas_df", "get_records", "run"}
_SHOWING = {"debug", "error", "exception", "info", "print", "warning"}


def may_change(task: Operator, field: str) -> bool:
    """Whether the task may send something other than the field's rendered value."""
    cls = operators.class_of(task)
    # The constructor of a mapped task has yet to run.
    if operators.is_mapped(task) and any("__init__" in vars(base) for base in _own_bases(cls)):
        return True
    return _has_other_use(cls, field)


@functools.cache
def _has_other_use(cls: Any, field: str) -> bool:
    """Whether a method does more with the field than to send it or show it."""
    for method in _methods_of(cls):
        if field in _names_in(method) and not _only_passes_on(method, field):
            return True
    return False


@functools.cache
def may_set(cls: Any, field: str) -> bool:
    """Whether the operator may give the field another value after it is rendered."""
    for method in _methods_of(cls):
        for code in _code_in(method):
            if field in code.co_names and field in _attributes_set_by(code):
                return True
    return False


def _attributes_set_by(code: CodeType) -> set[str]:
    return {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_ATTR"}


def classes_named_by(cls: type) -> Iterator[type]:
    """The classes that the operator's methods name as globals."""
    for method in _methods_of(cls):
        for name in _names_in(method):
            named: Any = method.__globals__.get(name)
            if issubclass(type(named), type):
                yield named


@functools.cache
def _methods_of(cls: Any) -> list[FunctionType]:
    """The methods and properties that a class, or a base of it, has from outside Airflow, less constructors."""
    methods = []
    for base in _own_bases(cls):
        for name, member in vars(base).items():
            function = _function_of(member)
            if function and name != "__init__":
                methods.append(function)
    return methods


def _own_bases(cls: type) -> list[type]:
    return [base for base in cls.__mro__[:-1] if not base.__module__.startswith("airflow.")]


def _function_of(member: object) -> FunctionType | None:
    if isinstance(member, property):
        member = member.fget
    elif isinstance(member, functools.cached_property):
        member = member.func
    if type(member) is FunctionType:
        member = inspect.unwrap(member)
    if type(member) is FunctionType:
        return member
    return None


def _code_in(method: FunctionType) -> Iterator[CodeType]:
    """Its code, and that of the functions and comprehensions within it."""
    waiting = [method.__code__]
    while waiting:
        code = waiting.pop()
        yield code
        waiting += filter(inspect.iscode, code.co_consts)


def _names_in(method: FunctionType) -> set[str]:
    """The globals and attributes that it uses."""
    return {name for code in _code_in(method) for name in code.co_names}


@functools.cache
def _tree_of(method: FunctionType) -> ast.Module | None:
    try:
        # The header lets the method keep its indent.
        return ast.parse(f"if True:\n{inspect.getsource(method)}")
    except (OSError, SyntaxError):
        return None


def _only_passes_on(method: FunctionType, field: str) -> bool:
    tree = _tree_of(method)
    if tree is None:
        return False
    harmless: set[ast.AST] = set()
    for node in ast.walk(tree):
        is_shown = isinstance(node, ast.Call) and last_name(node.func) in _SHOWING
        if isinstance(node, ast.Raise) or is_shown:
            harmless.update(ast.walk(node))
        elif isinstance(node, ast.Call) and last_name(node.func) in _SENDING:
            harmless.update(node.args)
            harmless.update(keyword.value for keyword in node.keywords)
    uses = {node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and node.attr == field}
    return uses <= harmless
