"""What an operator's or a notifier's class changes about the rendering of its templates."""

from __future__ import annotations

import ast
import functools
import inspect
from typing import Any

from pytest_windtunnel.compat import names, operators


@functools.cache
def is_usual(cls: type) -> bool:
    """Whether the class's fields are rendered with Airflow's own context and Jinja environment."""
    methods = ["render_template_fields", "render_template", "get_template_env"]
    methods += [names.spelling("render_fields"), names.spelling("render_one_template")]
    for base in cls.__mro__:
        is_providers = base.__module__.startswith("airflow.")
        for method in methods:
            is_override = method in vars(base) and operators.overrides(base, method)
            if is_override and not _hands_on(vars(base)[method], is_providers=is_providers):
                return False
    return True


def _hands_on(method: Any, *, is_providers: bool) -> bool:
    """Whether the method gives its arguments, untouched, to that of `super()`."""
    function = _definition_of(method)
    if function is None or function.decorator_list:
        return False
    parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    statements = function.body
    if ast.get_docstring(function) is not None:
        statements = statements[1:]
    for statement in statements:
        arguments = _arguments_to_super(statement, function.name)
        if arguments is not None:
            return arguments <= parameters
        # A provider converts its fields first. The user's code may hide them.
        used = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
        touched = used & parameters
        if not is_providers or touched - {"self", "parent"}:
            return False
    return False


def _definition_of(method: Any) -> ast.FunctionDef | None:
    try:
        # The header lets the method keep its indent.
        tree = ast.parse(f"if True:\n{inspect.getsource(method)}")
    except (OSError, TypeError, SyntaxError):
        return None
    match tree.body:
        case [ast.If(body=[ast.FunctionDef() as function, *_]), *_]:
            return function
    return None


def _arguments_to_super(statement: ast.stmt, method: str) -> set[str] | None:
    """The text of each argument, if the statement calls that method of `super()`."""
    if not isinstance(statement, ast.Expr | ast.Return):
        return None
    call = statement.value
    if not isinstance(call, ast.Call) or ast.unparse(call.func) != f"super().{method}":
        return None
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    return {ast.unparse(argument).lstrip("*") for argument in arguments}


def nested_fields(cls: type, value: object) -> list[str]:
    """The attributes of a plain object that a provider's operator renders, such as a Kubernetes volume's name."""
    render_nested = names.spelling("render_nested_fields")
    owner = _airflows_definer(cls, render_nested)
    if owner is None or not operators.overrides(owner, render_nested):
        return []
    found: list[str] = []

    def note_fields(parent: object, fields: list[str], *rest: object) -> None:
        found.extend(fields)

    # The provider's method runs on a blank operator, which notes the fields in place of rendering them.
    blank: Any = object.__new__(owner)
    vars(blank)[names.spelling("render_fields")] = note_fields
    getattr(blank, render_nested)(value, {}, None, set())
    return found


def _airflows_definer(cls: type, method: str) -> Any:
    """The nearest base that Airflow or a provider wrote and that defines the method, or None."""
    for base in cls.__mro__:
        if method in vars(base) and base.__module__.startswith("airflow."):
            return base
    return None
