"""What Python's operators and built-in methods give, where that can be told."""

from __future__ import annotations

import ast
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from pytest_windtunnel.analysis.values import (
    NONE,
    TEXT,
    UNKNOWN,
    Arguments,
    Guess,
    Many,
    Table,
    Vague,
    Value,
    either,
    is_scalar,
    is_text,
    members,
    only,
)

_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.eq,
    ast.IsNot: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_TEXT_METHODS = {"format", "lower", "upper", "strip", "replace", "removeprefix", "removesuffix"}
_QUESTIONS = {"startswith", "endswith"}
_LONGEST_TEXT = 100_000


def compute(function: Callable[..., Any], operands: Sequence[Value], otherwise: Value = UNKNOWN) -> Value:
    """Only one operand may have several choices: two that vary together would give pairs that never occur."""
    if sum(len(operand) > 1 for operand in operands) > 1 or not all(
        is_scalar(x) for v in operands for x in v
    ):
        return otherwise
    try:
        return either((function(*choice),) for choice in itertools.product(*operands))
    except (TypeError, ValueError, LookupError, AttributeError):
        return otherwise


def compute_call(function: Callable[..., Any], arguments: Arguments, otherwise: Value = UNKNOWN) -> Value:
    if arguments.is_open or arguments.named.is_open:
        return UNKNOWN
    count, names = len(arguments.positional), list(arguments.named.items)
    return compute(
        lambda *values: function(*values[:count], **dict(zip(names, values[count:], strict=True))),
        [*arguments.positional, *arguments.named.items.values()],
        otherwise,
    )


def compare(kind: ast.cmpop, left: Value, right: Value) -> Value:
    if (
        only(left) is Vague.SOMETHING
        and right == NONE
        and isinstance(kind, ast.Is | ast.IsNot | ast.Eq | ast.NotEq)
    ):
        return (isinstance(kind, ast.IsNot | ast.NotEq),)
    if not isinstance(kind, ast.In | ast.NotIn):
        return compute(_COMPARISONS[type(kind)], [left, right])
    needle, haystack = only(left), only(right)
    if not is_scalar(needle):
        return UNKNOWN
    if type(haystack) is Table and not haystack.is_open and haystack.role == "context":
        found = needle in haystack.items
    elif type(haystack) in (tuple, frozenset) and all(map(is_scalar, haystack)):
        found = needle in haystack
    elif type(haystack) is Many and haystack.is_exact and all(is_scalar(only(v)) for v in haystack.items):
        found = (needle,) in haystack.items
    else:
        return UNKNOWN
    return (found == isinstance(kind, ast.In),)


def combine(kind: ast.operator, left: Value, right: Value) -> Value:
    is_string = all(is_text(choice) or choice is Vague.TEXT for choice in left)
    if isinstance(kind, ast.Add):
        if all(type(only(side)) in (Many, list, tuple) for side in (left, right)):
            return (Many([members(left), members(right)], is_exact=False),)
        total = compute(operator.add, [left, right], TEXT if is_string else UNKNOWN)
        return TEXT if any(is_text(choice) and len(choice) > _LONGEST_TEXT for choice in total) else total
    if isinstance(kind, ast.Mod) and is_string:
        parts = only(right).items if type(only(right)) is Many else [right]
        return compute(lambda text, *values: text % values, [left, *parts], TEXT)
    return UNKNOWN


def item(owner: Any, key: Value, default: Value | None = None) -> Value:
    """`owner[key]`, or with a default `owner.get(key, default)`."""
    fallback = UNKNOWN if default is None else default
    if type(owner) is Many:
        index = only(key)
        is_known = owner.is_exact and type(index) is int and -len(owner.items) <= index < len(owner.items)
        return owner.items[index] if is_known else _guessed(members((owner,)))
    if type(owner) in (list, tuple):
        return item(Many([(member,) for member in owner]), key)
    if type(owner) is dict:
        # A module's dictionary may gain keys while the task runs.
        if all(is_scalar(choice) and choice in owner for choice in key):
            return either((owner[choice],) for choice in key)
        return (
            UNKNOWN if all(map(is_scalar, key)) else either([_guessed(tuple(owner.values())), default or ()])
        )
    if type(owner) is not Table:
        return UNKNOWN
    if all(map(is_scalar, key)):
        return either(owner.items.get(choice, UNKNOWN if owner.is_open else fallback) for choice in key)
    if owner.is_open or owner.role:
        return UNKNOWN
    return either([_guessed(either(owner.items.values())), default or ()])


def _guessed(value: Value) -> Value:
    def guess(member: Any) -> Any:
        if type(member) in (list, tuple, Many):
            return Many([tuple(map(guess_text, members((member,))))], is_exact=False)
        return guess_text(member)

    def guess_text(member: Any) -> Any:
        return (
            Guess(member)
            if is_text(member)
            else Vague.ANYTHING
            if type(member) in (dict, Table, list, tuple, Many)
            else member
        )

    return tuple(map(guess, value)) or UNKNOWN


def method(owner: Any, name: str, arguments: Arguments) -> Value:
    first = arguments.get(0, "", UNKNOWN)
    if is_text(owner) or owner is Vague.TEXT:
        if name not in _TEXT_METHODS | _QUESTIONS:
            return UNKNOWN
        otherwise = UNKNOWN if name in _QUESTIONS else TEXT
        return compute_call(getattr(str, name), arguments.after((owner,)), otherwise)
    if type(owner) is Many and name not in ("count", "index", "copy"):
        added = {"append": first, "add": first, "extend": members(first), "update": members(first)}
        owner.items = [*owner.items, added[name]] if name in added else [UNKNOWN]
        owner.is_exact = False
        return NONE if name in added else UNKNOWN
    if type(owner) in (Table, dict) and name in ("get", "pop"):
        return item(owner, first, arguments.get(1, "default", NONE))
    if type(owner) is Table and owner.role and name == "keys":
        return (owner,)
    if type(owner) is Table and name in ("update", "setdefault"):
        owner.is_open = True
        owner.items = owner.items if owner.role else {}
    return UNKNOWN
