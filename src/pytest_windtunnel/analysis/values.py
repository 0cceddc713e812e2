"""What is known of a value. Any object that is none of these stands for itself."""

from __future__ import annotations

import ast
import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# The things that an expression may be.
Value = tuple[Any, ...]
# Files and lines, from the innermost call outwards.
Places = tuple[tuple[str, int], ...]
FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_MOST_CHOICES = 64
_SCALARS = (str, int, float, bool, bytes, type(None))


class Vague(enum.Enum):
    ANYTHING = enum.auto()
    TEXT = enum.auto()
    # An object that is neither None nor false.
    SOMETHING = enum.auto()


UNKNOWN: Value = (Vague.ANYTHING,)
TEXT: Value = (Vague.TEXT,)
NONE: Value = (None,)


class Guess(str):
    """A member of a constant that was picked with a key that only a run knows."""


@dataclass(eq=False)
class Scope:
    path: str
    parent: Scope | None = None
    names: dict[str, Value] = field(default_factory=dict)
    # A real module's globals, or a real function's closure.
    live: Mapping[str, Any] = field(default_factory=dict)
    package: str = ""
    stars: list[str] = field(default_factory=list)

    def child(self, names: dict[str, Value] | None = None, live: Mapping[str, Any] | None = None) -> Scope:
        return Scope(self.path, self, names or {}, live or {}, self.package)


@dataclass(eq=False)
class Many:
    items: list[Value]
    # Otherwise these are only the members that it may have.
    is_exact: bool = True


@dataclass(eq=False)
class Table:
    items: dict[str, Value]
    # It may have other keys as well.
    is_open: bool = False
    role: str = ""


@dataclass(eq=False)
class Arguments:
    positional: list[Value] = field(default_factory=list)
    named: Table = field(default_factory=lambda: Table({}))
    # There may be more positional ones.
    is_open: bool = False

    def get(self, index: int, name: str, default: Value) -> Value:
        if index < len(self.positional):
            return self.positional[index]
        return self.named.items.get(name, UNKNOWN if self.is_open or self.named.is_open else default)

    def after(self, *first: Value) -> Arguments:
        return Arguments([*first, *self.positional], self.named, self.is_open)

    def everything(self) -> Value:
        spread = [(self.named,)] if self.named.role else self.named.items.values()
        return tuple(choice for value in (*self.positional, *spread) for choice in value)


@dataclass(eq=False)
class Function:
    node: FunctionNode
    scope: Scope
    decorators: Value = ()


@dataclass(eq=False)
class Class:
    node: ast.ClassDef
    scope: Scope
    bases: Value


@dataclass(eq=False)
class Made:
    """The result of calling a class, or a function that is not followed."""

    maker: Any
    arguments: Arguments
    places: Places = ()


@dataclass(eq=False)
class Bound:
    function: Any
    owner: Any


@dataclass(eq=False)
class Method:
    """A method of a string, a list or a dictionary, or an attribute of something that a subclass understands."""

    owner: Any
    name: str


@dataclass(frozen=True)
class Named:
    """What an import would give, by its dotted name."""

    name: str


@dataclass(eq=False)
class Deferred:
    """A top-level statement of a module that was never imported. It is read when its name is first used."""

    node: ast.stmt
    scope: Scope
    value: Value = ()


class Doubt(NamedTuple):
    """Why the code at hand may not run, or may not fail."""

    # It stands in a loop or behind a condition, and more narrowly in one arm of an `if` or a `match`.
    conditional: bool = False
    branched: bool = False
    # An exception may well be expected, and the classes of those that a handler would swallow.
    caught: bool = False
    swallowed: tuple[type, ...] = ()
    # It may be meant for another version of Airflow or of a library.
    muted: bool = False
    # It is a function that was handed to other code, which may never call it.
    handed_on: bool = False

    def adding(self, reasons: dict[str, bool]) -> Doubt:
        held: dict[str, Any] = {name: True for name, holds in reasons.items() if holds}
        return self._replace(**held) if held else self


def either(values: Iterable[Value]) -> Value:
    if type(values) is list and len(values) == 1 and len(values[0]) == 1:
        return values[0]
    choices = {
        (type(choice), choice) if is_scalar(choice) else id(choice): choice
        for value in values
        for choice in value
    }
    return tuple(choices.values()) if 0 < len(choices) <= _MOST_CHOICES else UNKNOWN


def is_scalar(thing: object) -> bool:
    return type(thing) in _SCALARS


def is_text(thing: object) -> bool:
    return type(thing) in (str, Guess)


def only(value: Value) -> Any:
    return value[0] if len(value) == 1 else Vague.ANYTHING


def texts(value: Value) -> list[str] | None:
    """The strings that it may be, unless it may be anything else."""
    return list(value) if all(type(choice) is str for choice in value) else None


def flattened(value: Value) -> Value:
    """Each choice, or for a collection its members."""
    return either(
        members((choice,)) if type(choice) in (Many, list, tuple, set, frozenset) else (choice,)
        for choice in value
    )


def members(value: Value) -> Value:
    """What iterating over it may give."""
    found: list[Value] = []
    for choice in value:
        if type(choice) is Many:
            found += choice.items
        elif type(choice) in (list, tuple, set, frozenset, dict) and choice:
            found.append(tuple(sorted(choice, key=str) if type(choice) in (set, frozenset) else choice))
        elif type(choice) is Table and not choice.is_open:
            found.append(tuple(choice.items))
        else:
            found.append(UNKNOWN)
    return either(found)
