"""What an operator's or a notifier's class changes about the rendering of its templates."""

from __future__ import annotations

import ast
import functools
import inspect
from typing import Any

from pytest_windtunnel.compat import operators

_METHODS = (
    "render_template_fields",
    "render_template",
    "_do_render_template_fields",
    "get_template_env",
    "_render",
)
_NESTED = "_render_nested_template_fields"


@functools.cache
def is_usual(cls: type) -> bool:
    """Whether its fields meet Airflow's own context and Jinja environment."""
    return all(
        _hands_on(vars(base)[name], is_providers=base.__module__.startswith("airflow."))
        for base in cls.__mro__
        for name in _METHODS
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
    owner = next(
        (base for base in cls.__mro__ if _NESTED in vars(base) and base.__module__.startswith("airflow.")),
        None,
    )
    names: list[str] = []
    if owner and operators.overrides(owner, _NESTED):
        blank: Any = object.__new__(owner)
        vars(blank)["_do_render_template_fields"] = lambda parent, fields, *_: names.extend(fields)
        getattr(blank, _NESTED)(value, {}, None, set())
    return names
