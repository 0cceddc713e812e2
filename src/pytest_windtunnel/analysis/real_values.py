"""Python's own pure operations, tried on real values and on examples of those whose type alone is known.

Only strings, numbers, dates, paths and containers of these take part, so none of the user's code runs.
"""

from __future__ import annotations

import ast
import base64
import datetime
import hashlib
import json
import math
import operator
import os
import pathlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_windtunnel.analysis.values import (
    UNKNOWN,
    KnownDict,
    KnownList,
    Made,
    PickedText,
    Sample,
    Vague,
    Value,
    is_scalar,
    is_sure,
    only,
)

OPERATORS: dict[type, Callable[..., object]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.BitOr: operator.or_,
    ast.BitAnd: operator.and_,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
# A moment in the middle of its month and of its day, so that no sum with it is refused for its value.
MOMENT = datetime.datetime(2025, 1, 15, 12, 30, 30)
CONTAINERS = (list, tuple, set, frozenset, dict)
_PARSERS = ("int", "float", "strptime", "fromisoformat", "from_format", "format")
_PURE_FUNCTIONS = (
    *(abs, float, int, len, max, min, range, sum),
    *(datetime.date, datetime.datetime, datetime.time, datetime.timedelta, pathlib.Path),
    *(base64.b64encode, hashlib.md5, hashlib.sha1, hashlib.sha256, math.ceil, math.floor),
    *(json.dumps, json.loads, re.compile),
    *(os.path.abspath, os.path.basename, os.path.dirname, os.path.join, os.path.realpath),
)
_PURE_IDS = {id(function) for function in _PURE_FUNCTIONS}
_PACKAGES_OF_VALUES = ("datetime", "decimal", "pathlib", "pendulum", "zoneinfo")
# The methods that read neither the clock nor a file's content, and change nothing. A path's `replace` moves its file.
_METHODS_OF_DATES = {
    *(
        "astimezone",
        "date",
        "isoformat",
        "replace",
        "strftime",
        "time",
        "timestamp",
        "total_seconds",
        "weekday",
    ),
    *("add", "end_of", "format", "in_timezone", "in_tz", "start_of", "subtract", "to_date_string"),
}
_METHODS_OF_PATHS = {"absolute", "as_posix", "joinpath", "resolve", "with_name", "with_suffix"}
PURE_ATTRIBUTES = {"day", "days", "hour", "minute", "month", "name", "parent", "stem", "suffix", "year"}
_MOST_MEMBERS = 100
_DEEPEST = 4
# A result is about as great as the product of its operands' sizes, at most.
_GREATEST_RESULT = 10_000_000
_GREATEST_NUMBER = 2**64
_LONGEST_TEXT = 100_000
_NO_EXAMPLE = object()


class AnyArgument:
    """Fits any field of a format."""

    def __format__(self, spec: str) -> str:
        return ""

    def __getattr__(self, name: str) -> AnyArgument:
        return self

    def __getitem__(self, key: object) -> AnyArgument:
        return self

    def __index__(self) -> int:
        return 0


@dataclass
class Trial:
    """What came of an operation: its result, or the error with which Python is sure to refuse it."""

    result: Value = UNKNOWN
    error: Exception | None = None


def is_pure_function(thing: object) -> bool:
    return id(thing) in _PURE_IDS


def is_pure_class(cls: type) -> bool:
    """Whether its instances are plain values that never change, such as dates and paths."""
    return str(cls.__module__).partition(".")[0] in _PACKAGES_OF_VALUES


def is_pure_method(cls: type, name: str) -> bool:
    """Whether the method of a string, a date or a path may be called here."""
    if cls is str:
        return True
    if issubclass(cls, pathlib.PurePath):
        return name in _METHODS_OF_PATHS
    return issubclass(cls, (datetime.date, datetime.time, datetime.timedelta)) and name in _METHODS_OF_DATES


def is_data(thing: object) -> bool:
    """Whether it is a scalar, a date, a path or a container, and so no object with a life of its own."""
    kind = type(thing)
    if kind is Vague:
        return thing is Vague.TEXT
    if kind is KnownDict:
        return not thing.role  # type: ignore[attr-defined]
    if kind is KnownList or is_scalar(thing) or issubclass(kind, (Sample, str)):
        return True
    return kind in CONTAINERS or is_pure_class(kind)


def example_of(thing: Any) -> object:
    """A real value of the type of a scalar, a date, a path or a `Sample`. Ask `has_example` first."""
    if issubclass(type(thing), Sample):
        return thing.example
    if thing is Vague.TEXT or type(thing) is PickedText:
        return "text"
    if is_scalar(thing) or is_pure_class(type(thing)):
        return thing
    return _NO_EXAMPLE


def has_example(thing: object) -> bool:
    return example_of(thing) is not _NO_EXAMPLE


def attempt(
    function: Callable[..., object], positional: Sequence[Value], named: Mapping[str, Value] | None = None
) -> Trial:
    """Calls a pure function, if each argument has a real value or an example."""
    operands = _Operands()
    arguments = [operands.real(value) for value in positional]
    keywords = {name: operands.real(value) for name, value in (named or {}).items()}
    if operands.is_incomplete or _may_fill_memory(arguments) or _reads_folder(function, arguments):
        return Trial()
    try:
        result = function(*arguments, **keywords)
    except Exception as error:
        if operands.is_refused_always(function, error):
            return Trial(error=error)
        return Trial()
    return Trial(_value_of(result, is_exact=operands.is_exact))


class _Operands:
    """Makes real objects of values, and keeps how far they are the true ones."""

    def __init__(self) -> None:
        self.is_incomplete = False
        self.is_exact = True
        self._has_fixed_form = True

    def real(self, value: Value) -> object:
        found = self._real(only(value), depth=0)
        if found is _NO_EXAMPLE:
            self.is_incomplete = True
        return found

    def _real(self, thing: Any, depth: int) -> object:
        kind = type(thing)
        if kind is KnownList or kind is KnownDict or kind in CONTAINERS:
            return self._container(thing, depth)
        if kind is Made and thing.maker is datetime.timedelta:
            thing = Sample(datetime.timedelta(days=1))
        example = example_of(thing)
        if example is not thing:
            self.is_exact = False
            if not getattr(thing, "has_fixed_form", False):
                self._has_fixed_form = False
        return example

    def _container(self, thing: Any, depth: int) -> object:
        """The container with those of its members that are known. It may have changed, so only its type is sure."""
        self.is_exact = False
        self._has_fixed_form = False
        if type(thing) is KnownDict:
            if thing.role:
                return _NO_EXAMPLE
            members = {key: self._member(value, depth) for key, value in thing.items.items()}
            return {key: member for key, member in members.items() if member is not _NO_EXAMPLE}
        if type(thing) in (list, tuple) and not depth:
            return type(thing)(filter(is_scalar, thing[:_MOST_MEMBERS]))
        if type(thing) is not KnownList:
            return type(thing)()
        if thing.kind not in CONTAINERS:
            return _NO_EXAMPLE
        if thing.kind is set or not thing.is_exact:
            return thing.kind()
        items = [self._member(value, depth) for value in thing.items[:_MOST_MEMBERS]]
        known = [item for item in items if item is not _NO_EXAMPLE]
        if thing.kind is tuple:
            return tuple(known)
        return known

    def _member(self, value: Value, depth: int) -> object:
        if depth >= _DEEPEST or not is_sure(value):
            return _NO_EXAMPLE
        return self._real(only(value), depth + 1)

    def is_refused_always(self, function: Callable[..., object], error: Exception) -> bool:
        """Whether the true values would be refused as their examples were."""
        if self.is_exact or type(error) is TypeError:
            return True
        if type(error) is not ValueError:
            return False
        # Which formats a value takes, its type decides.
        return function is format or (self._has_fixed_form and function.__name__ in _PARSERS)


def _may_fill_memory(arguments: list[Any]) -> bool:
    lengths = [len(argument) for argument in arguments if type(argument) in (str, bytes, list, tuple)]
    numbers = [abs(argument) for argument in arguments if type(argument) is int]
    if not lengths:
        return max(numbers, default=0) > _GREATEST_NUMBER
    return math.prod(size + 1 for size in lengths + numbers) > _GREATEST_RESULT


def _reads_folder(function: Callable[..., object], arguments: list[object]) -> bool:
    """Whether the result would start with the current folder, which is another on a worker."""
    if function.__name__ not in ("absolute", "abspath", "realpath", "resolve"):
        return False
    return not arguments or not str(arguments[0]).startswith("/")


def _value_of(result: Any, *, is_exact: bool) -> Value:
    kind = type(result)
    if kind in (list, tuple):
        if is_exact and len(result) <= _MOST_MEMBERS:
            return (KnownList([_value_of(member, is_exact=True) for member in result], kind=kind),)
        return (KnownList([UNKNOWN], is_exact=False, kind=kind),)
    if not has_example(result):
        return UNKNOWN
    if kind in (str, bytes) and len(result) > _LONGEST_TEXT:
        return (Sample(result[:1]),)
    if is_exact:
        return (result,)
    if kind is str:
        return (Vague.TEXT,)
    if result is None or kind is bool:
        return UNKNOWN
    return (Sample(result),)


def without_widths(pattern: str) -> str:
    """A format that takes the same values, and whose result cannot fill the memory."""
    return re.sub(r"\d+", "1", pattern)


def refusal_of_format(text: str, positional: Sequence[Value], named: dict[str, Value]) -> Exception | None:
    """The error of `text.format(...)` if its fields are not those of the arguments, whatever their values."""
    try:
        text.format(*[AnyArgument()] * len(positional), **dict.fromkeys(named, AnyArgument()))
    except (KeyError, IndexError, ValueError) as error:
        return error
    return None


def refusal_of_percent(text: str, count: int) -> Exception | None:
    """The error of `text % arguments` if it has no places for so many arguments, whatever their values."""
    try:
        without_widths(text) % ((0,) * count)
    except (TypeError, ValueError) as error:
        return error
    return None
