"""What the interpreter knows of a value.

A `Value` is a tuple of choices: the things that an expression may turn out to be. A choice is an instance of a class
of this module, or else a real object that stands for itself, such as a string or one of the user's live functions.

The class of the tuple itself may say that the choices are not the whole truth: see `UnsureValue` and `VersionValue`.

Ask for a choice's class with `type(choice) is ...`. `isinstance` reads `__class__`, which wakes a lazy proxy and so
may run the user's code.
"""

from __future__ import annotations

import ast
import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeGuard

Value = tuple[object, ...]
# The class of a value: `tuple`, `UnsureValue` or `VersionValue`.
Mark = type[Value]
FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

# A value with more choices than this counts as unknown.
_MOST_CHOICES = 64
_SCALARS = (str, int, float, bool, bytes, type(None))


class Vague(enum.Enum):
    """A choice of which little or nothing is known."""

    ANYTHING = enum.auto()
    TEXT = enum.auto()


UNKNOWN: Value = (Vague.ANYTHING,)
TEXT: Value = (Vague.TEXT,)
NONE: Value = (None,)
# What a call gives that always raises or exits. Only `is` tells it from `UNKNOWN`.
NEVER: Value = (Vague.ANYTHING,)


class UnsureValue(tuple[object, ...]):
    """The choices as they are here. A real run may have others, since a Variable or unseen code has a say in them."""


class VersionValue(UnsureValue):
    """A value that tells what is installed, such as a library's version."""


@dataclass(eq=False)
class Sample:
    """A value that only a run knows, but whose type is that of the example."""

    example: object
    # Whether it is never None, empty or zero.
    is_true: bool = False
    # Whether it is text that always has the example's form, as `ds` has.
    has_fixed_form: bool = False


class PickedText(str):
    """A string that was picked from a constant list or dict, with a key that only a run knows."""


class Place(NamedTuple):
    """A line of a source file."""

    path: str
    line: int


# A line and the calls that lead to it, from the innermost outwards.
Places = tuple[Place, ...]


@dataclass(eq=False)
class Scope:
    """The names of a module, a class body or one call of a function."""

    path: str
    parent: Scope | None = None
    # The names that the walk has bound.
    names: dict[str, Value] = field(default_factory=dict)
    # A real module's globals, or a real function's closure.
    live: Mapping[str, object] = field(default_factory=dict)
    # The package that relative imports start from.
    package: str = ""
    # The modules of its `from ... import *` statements.
    stars: list[str] = field(default_factory=list)

    def child(self, names: dict[str, Value] | None = None, live: Mapping[str, object] | None = None) -> Scope:
        return Scope(self.path, self, names or {}, live or {}, self.package)


@dataclass(eq=False)
class KnownList:
    """A list, tuple or set that the code has built."""

    items: list[Value]
    # False if the items are only members that it may have, in any order and number.
    is_exact: bool = True
    # Its class, such as `tuple` or that of a generator, if that is known.
    kind: type | None = None


class Role(enum.Enum):
    """What a dict is to Airflow."""

    CONTEXT = enum.auto()
    PARAMS = enum.auto()


@dataclass(eq=False)
class KnownDict:
    """A dict that the code has built, or that Airflow gives it."""

    items: dict[Any, Value]
    # Whether it may have other keys as well.
    is_open: bool = False
    role: Role | None = None


@dataclass(eq=False)
class Arguments:
    """The arguments of one call."""

    positional: list[Value] = field(default_factory=list)
    named: KnownDict = field(default_factory=lambda: KnownDict({}))
    # Whether there may be more positional ones.
    is_open: bool = False

    @property
    def is_exact(self) -> bool:
        """Whether the call has these arguments and no others."""
        return not self.is_open and not self.named.is_open

    @property
    def first(self) -> Value:
        """The first positional argument, which is unknown if there is none."""
        if self.positional:
            return self.positional[0]
        return UNKNOWN

    def get(self, index: int, name: str, default: Value) -> Value:
        """The argument for a parameter that has this position, name and default."""
        if index < len(self.positional):
            return self.positional[index]
        if name in self.named.items:
            return self.named.items[name]
        if self.is_exact:
            return default
        return UNKNOWN

    def after(self, *first: Value) -> Arguments:
        """The same arguments with others in front, such as a method's `self`."""
        return Arguments([*first, *self.positional], self.named, self.is_open)

    def everything(self) -> Value:
        """All choices of all arguments. A context that is passed with `**` counts as one thing."""
        choices: list[object] = []
        for value in self.positional:
            choices += value
        if self.named.role:
            choices.append(self.named)
        else:
            for value in self.named.items.values():
                choices += value
        return tuple(choices)


@dataclass(eq=False)
class Function:
    """A function of the user's, as source."""

    node: FunctionNode
    scope: Scope
    decorators: Value = ()

    @property
    def name(self) -> str:
        if isinstance(self.node, ast.Lambda):
            return "lambda"
        return self.node.name


@dataclass(eq=False)
class Class:
    """A class of the user's, as source."""

    node: ast.ClassDef
    scope: Scope
    bases: Value


@dataclass(eq=False)
class Made:
    """The result of calling a class, or a function that is not followed."""

    maker: object
    arguments: Arguments
    places: Places = ()


@dataclass(eq=False)
class Bound:
    """A function together with the `self` or `cls` that it will be given."""

    function: object
    owner: object


@dataclass(eq=False)
class Method:
    """A method that has no source to follow: of a string, a list or a dict, or one that a walker models itself."""

    owner: object
    name: str


# The name of a `Method` whose call gives its owner back, as `override` does for a task.
RETURNS_OWNER = "<returns its owner>"


@dataclass(frozen=True)
class Named:
    """What an import would give, known only by its dotted name."""

    name: str
    # Whether its last part was read from what a call of the rest gave, as a method is.
    is_of_instance: bool = False


@dataclass(eq=False)
class Super:
    """What `super()` gives in a method of the class `cls`."""

    cls: object
    owner: object


@dataclass(eq=False)
class Deferred:
    """A top-level statement of a module that was never imported. It is read when its name is first used."""

    node: ast.stmt
    scope: Scope
    value: Value = ()


class Doubt(NamedTuple):
    """The reasons why the code at hand may not run, or may not fail."""

    # It stands in a loop or behind a condition.
    conditional: bool = False
    # It stands in one arm of an `if`, a `match` or a `try`.
    branched: bool = False
    # A handler or a test around it suggests that an error is expected.
    caught: bool = False
    # The classes of the exceptions that a handler would swallow.
    swallowed: tuple[type, ...] = ()
    # It may be meant for another version of Airflow or of a library.
    muted: bool = False
    # It is in a function that was handed to other code, which may never call it.
    handed_on: bool = False
    # It is an operand that may never be evaluated.
    optional: bool = False
    # It runs only if a value is not what it is here, as on a branch that only production takes.
    elsewhere: bool = False

    def plus(self, other: Doubt) -> Doubt:
        """The reasons of both."""
        if other is NO_DOUBT:
            return self
        return Doubt(
            conditional=self.conditional or other.conditional,
            branched=self.branched or other.branched,
            caught=self.caught or other.caught,
            swallowed=self.swallowed + other.swallowed,
            muted=self.muted or other.muted,
            handed_on=self.handed_on or other.handed_on,
            optional=self.optional or other.optional,
            elsewhere=self.elsewhere or other.elsewhere,
        )


NO_DOUBT = Doubt()
CONDITIONAL = Doubt(conditional=True)
IN_BRANCH = Doubt(conditional=True, branched=True)
MUTED = Doubt(muted=True)


def either(values: Iterable[Value]) -> Value:
    """A value that may be any of these. Each choice is kept once."""
    # By far the commonest case.
    if type(values) is list and len(values) == 1 and len(values[0]) == 1:
        return values[0]
    choices: dict[object, object] = {}
    mark: Mark = tuple
    for value in values:
        if type(value) is not tuple:
            mark = stronger(mark, type(value))
        for choice in value:
            if type(choice) in _SCALARS:
                # With its class, since 1 equals True.
                choices[type(choice), choice] = choice
            else:
                choices[id(choice)] = choice
    if 0 < len(choices) <= _MOST_CHOICES:
        return mark(choices.values())
    return marked(UNKNOWN, mark)


def stronger(first: Mark, second: Mark) -> Mark:
    """The mark of a value that is made from values with these two."""
    if first is VersionValue or second is VersionValue:
        return VersionValue
    if first is tuple and second is tuple:
        return tuple
    return UnsureValue


def marked(value: Value, mark: Mark) -> Value:
    """The value with that mark too."""
    if mark is tuple or value is NEVER:
        return value
    return stronger(type(value), mark)(value)


def is_sure(value: Value) -> bool:
    """Whether a real run has these choices and no others."""
    return type(value) is tuple


def only(value: Value) -> object:
    """The value's one choice, or `Vague.ANYTHING` if it has several."""
    if len(value) == 1:
        return value[0]
    return Vague.ANYTHING


def is_scalar(thing: object) -> bool:
    return type(thing) in _SCALARS


def is_text(thing: object) -> TypeGuard[str]:
    """Whether it is a string whose characters are known."""
    return type(thing) in (str, PickedText)


def is_class(thing: object) -> TypeGuard[type]:
    """Whether it is a live class."""
    return issubclass(type(thing), type)


def is_collection(thing: object) -> bool:
    """Whether it is a list, a tuple or a set, real or built by the code."""
    return type(thing) in (KnownList, list, tuple, set, frozenset)


def texts(value: Value) -> list[str]:
    """The strings that the value may be. There are none if it may also be anything else."""
    strings = [choice for choice in value if type(choice) is str]
    if len(strings) == len(value):
        return strings
    return []


def flattened(value: Value) -> Value:
    """The value's choices, with each collection replaced by its members."""
    found = []
    for choice in value:
        if is_collection(choice):
            found.append(members((choice,)))
        else:
            found.append((choice,))
    return either(found)


def members(value: Value) -> Value:
    """What iterating over the value may give."""
    found: list[Value] = []
    for choice in value:
        found += _members_of(choice)
    return marked(either(found), type(value))


def _members_of(thing: Any) -> list[Value]:
    kind = type(thing)
    if kind is KnownList:
        return thing.items
    if kind is KnownDict and not thing.is_open:
        return [tuple(thing.items)]
    if kind in (list, tuple, dict) and thing:
        return [tuple(thing)]
    if kind in (set, frozenset) and thing:
        # Sorted, so that findings do not follow the hash seed.
        return [tuple(sorted(thing, key=str))]
    return [UNKNOWN]
