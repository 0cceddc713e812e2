"""What an operator's or a notifier's class changes about the rendering of its templates."""

from __future__ import annotations

import ast
import functools
import inspect
from typing import Any

from pytest_windtunnel.compat import names, operators


def _rendering_methods() -> list[str]:
    public = ["render_template_fields", "render_template", "get_template_env"]
    return [*public, names.spelling("render_fields"), names.spelling("render_one_template")]


@functools.cache
def is_usual(cls: type) -> bool:
    """Whether its fields meet Airflow's own context and Jinja environment."""
    return all(
        _hands_on(vars(base)[name], is_providers=base.__module__.startswith("airflow."))
        for base in cls.__mro__
        for name in _rendering_methods()
        if name in vars(base) and operators.overrides(base, name)
    )


def _hands_on(method: Any, *, is_providers: bool) -> bool:
    """Whether it gives its arguments to `super()` untouched."""
    try:
        # The header lets the method keep its indent.
        function = ast.parse(f"if True:\n{inspect.getsource(method)}").body[0].body[0]  # type: ignore[attr-defined]
    except (OSError, TypeError, SyntaxError):
        return False
    if not isinstance(function, ast.FunctionDef) or function.decorator_list:
        return False
    parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    for statement in function.body[ast.get_docstring(function) is not None :]:
        call = statement.value if isinstance(statement, ast.Expr | ast.Return) else None
        if isinstance(call, ast.Call) and ast.unparse(call.func) == f"super().{function.name}":
            given = [*call.args, *(keyword.value for keyword in call.keywords)]
            return {ast.unparse(argument).lstrip("*") for argument in given} <= parameters
        # A provider converts its fields first. The user's code may hide them.
        used = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
        if not is_providers or used & parameters - {"self", "parent"}:
            break
    return False


def nested_fields(cls: type, value: object) -> list[str]:
    """The attributes of a plain object that a provider's operator renders, such as a Kubernetes volume's name."""
    render_nested = names.spelling("render_nested_fields")
    owners = [
        base for base in cls.__mro__ if render_nested in vars(base) and base.__module__.startswith("airflow.")
    ]
    if not owners or not operators.overrides(owners[0], render_nested):
        return []
    found: list[str] = []
    blank: Any = object.__new__(owners[0])
    vars(blank)[names.spelling("render_fields")] = lambda parent, fields, *_: found.extend(fields)
    getattr(blank, render_nested)(value, {}, None, set())
    return found
