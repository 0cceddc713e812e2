"""The names that a function lacks when only its own source is sent to another interpreter, as by `@task.virtualenv`."""

from __future__ import annotations
import __future__

import ast
import builtins
import copy
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

from pytest_windtunnel.analysis.module_names import operations_in
from pytest_windtunnel.analysis.values import Function, Place
from pytest_windtunnel.compat import library


class OuterName(NamedTuple):
    """A name that a function takes from outside itself, and the first place where it does."""

    name: str
    place: Place


def outer_names(function: Function) -> Iterator[OuterName]:
    """The names that the function reads, and that neither it nor the script around it defines."""
    code = _compiled_alone(function)
    if code is None:
        return
    operations = list(operations_in(code))
    known = {*vars(builtins), *library.script_globals(), "__file__", "__annotations__"}
    for operation in operations:
        if operation.opname in ("STORE_GLOBAL", "STORE_NAME"):
            known.add(operation.argument)
    for operation in operations:
        if operation.opname in ("LOAD_GLOBAL", "LOAD_NAME") and operation.argument not in known:
            known.add(operation.argument)
            yield OuterName(operation.argument, Place(function.scope.path, operation.line))


def _compiled_alone(function: Function) -> CodeType | None:
    """The function as the only statement of a module, without its decorators and with its annotations unread."""
    if isinstance(function.node, ast.Lambda):
        return None
    node = copy.copy(function.node)
    node.decorator_list = []
    flags = __future__.annotations.compiler_flag
    try:
        return compile(ast.Module([node], []), "<isolated>", "exec", flags, dont_inherit=True)
    except SyntaxError:
        # It has a `nonlocal`.
        return None
