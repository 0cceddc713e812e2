"""What takes the place, in a rendered template, of a value that only a run knows.

A stand-in remembers the expression that it came from, and renders as a mark that spells it. A mark is one word of
lower-case letters, digits and underscores, so a shell or an SQL parser takes it for a name.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator, Mapping
from datetime import date
from typing import Any

from pytest_windtunnel.parsing.lookups.placeholder_values import MARK

# A mark starts like a placeholder's name, so that what is made from either is not judged.
_MARK = re.compile(rf"{MARK}run_((?:[0-9a-f]{{2}})+)__")
# A mark, or the name of a placeholder that the import was given.
UNKNOWN_WORD = re.compile(r"placeholder[_-]{2}[\w-]+?[_-]{2}", re.IGNORECASE)
_LONGEST_EXPRESSION = 5000


def mark_of(expression: str) -> str:
    """The text that stands for the value of an expression."""
    return f"{MARK}run_{expression.encode(errors='replace').hex()}__"


def readable(text: str) -> str:
    """The text with each mark spelt out, as in `«var.value.bucket»`."""
    return _MARK.sub(lambda match: f"«{_expression_in(match)}»", text)


def _expression_in(match: re.Match[str]) -> str:
    return bytes.fromhex(match[1]).decode(errors="replace")


class StandIn:
    """A value that only a run knows. Any attribute, item or comparison of it is another stand-in."""

    # What a condition takes it for in the rendering at hand, and how many conditions have asked.
    truth = True
    decisions = 0

    def __init__(self, expression: str) -> None:
        if len(expression) > _LONGEST_EXPRESSION:
            expression = "a long expression"
        self.stands_for = expression

    def __getattr__(self, name: str) -> StandIn:
        if name.startswith("__"):
            raise AttributeError(name)
        return StandIn(f"{self.stands_for}.{name}")

    def __getitem__(self, key: object) -> Any:
        return StandIn(f"{self.stands_for}[{expression_of(key)}]")

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return StandIn(f"{self.stands_for}({arguments_text(args, kwargs)})")

    def __bool__(self) -> bool:
        StandIn.decisions += 1
        return StandIn.truth

    def __iter__(self) -> Iterator[StandIn]:
        if self:
            return iter([self[0]])
        return iter([])

    def __contains__(self, member: object) -> bool:
        return bool(self)

    def __str__(self) -> str:
        return mark_of(self.stands_for)

    def __neg__(self) -> Any:
        return StandIn(f"-{self.stands_for}")

    def __pos__(self) -> Any:
        return self

    def _compared(self, other: object) -> Any:
        return StandIn(f"{self.stands_for} compared with {expression_of(other)}")

    __repr__ = __str__
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _compared
    __hash__ = object.__hash__


class Opaque:
    """A real object of the context. A template may ask what attributes it has, but none of its code is run."""

    def __init__(self, expression: str, real: object, known: Mapping[str, object] | None = None) -> None:
        self.stands_for = expression
        self.real = real
        # The attributes whose value is known.
        self.known = known or {}

    def __repr__(self) -> str:
        if inspect.ismethod(self.real):
            return f"<bound method {self.stands_for} of {mark_of(self.stands_for)}>"
        return mark_of(self.stands_for)


def expression_of(value: object) -> str:
    """How a template might write the value."""
    if isinstance(value, StandIn | Opaque):
        return value.stands_for
    if isinstance(value, slice):
        bounds = [value.start, value.stop, value.step]
        return ":".join(map(expression_of, bounds)).replace("None", "").removesuffix(":")
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, str):
        match = _MARK.fullmatch(value)
        if match:
            return _expression_in(match)
    elif callable(value):
        return _name_of_function(value)
    return readable(repr(value))


def _name_of_function(function: object) -> str:
    name = str(getattr(function, "__name__", type(function).__name__))
    owner = getattr(function, "__self__", None)
    if isinstance(owner, str | date | dict | list):
        return f"{expression_of(owner)}.{name}"
    return name


def arguments_text(args: tuple[object, ...], kwargs: Mapping[str, object]) -> str:
    """What stands between the brackets of a call."""
    parts = [expression_of(value) for value in args]
    parts += [f"{name}={expression_of(value)}" for name, value in kwargs.items()]
    return ", ".join(parts)
