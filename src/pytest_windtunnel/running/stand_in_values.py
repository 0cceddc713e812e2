"""The values that a stand-in gives for XComs, Variables and Connections. Code can read into them as it likes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

from pytest_windtunnel.parsing.lookups.placeholder_values import NAME, name_of


def _as_one(operation: Callable[[Any, Any], object], for_text: str, *, is_reflected: bool = False) -> Any:
    """An operator's method that takes the value for 1 beside a number. Beside anything else it is `str`'s method."""

    def method(self: str, other: object) -> object:
        if not isinstance(other, int | float):
            return getattr(str, for_text, lambda *_: NotImplemented)(self, other)
        if is_reflected:
            return operation(other, 1)
        return operation(1, other)

    return method


class StandInValue(str):
    """A value of unknown shape: text that is its own name, the number 1, a list of one, or a mapping with every key.

    It leaves a task as that text, and `revived` makes it whole again.
    """

    __add__ = _as_one(operator.add, "__add__")
    __sub__ = _as_one(operator.sub, "__sub__")
    __mul__ = _as_one(operator.mul, "__mul__")
    __truediv__ = _as_one(operator.truediv, "__truediv__")
    __radd__ = _as_one(operator.add, "__radd__", is_reflected=True)
    __rsub__ = _as_one(operator.sub, "__rsub__", is_reflected=True)
    __rmul__ = _as_one(operator.mul, "__rmul__", is_reflected=True)
    __lt__ = _as_one(operator.lt, "__lt__")
    __le__ = _as_one(operator.le, "__le__")
    __gt__ = _as_one(operator.gt, "__gt__")
    __ge__ = _as_one(operator.ge, "__ge__")

    def __int__(self) -> int:
        return 1

    def __float__(self) -> float:
        return 1.0

    def __len__(self) -> int:
        return 1

    def __getitem__(self, key: object) -> StandInValue:
        if isinstance(key, slice):
            return self
        return StandInValue(name_of(key, str(self)))

    def __iter__(self) -> Iterator[StandInValue]:
        return iter([self[0]])

    def get(self, key: object, default: object = None) -> StandInValue:
        return self[key]

    def keys(self) -> list[StandInValue]:
        return [self["key"]]

    def values(self) -> list[StandInValue]:
        return [self["value"]]

    def items(self) -> list[tuple[StandInValue, StandInValue]]:
        return [(self["key"], self["value"])]

    def lower(self) -> StandInValue:
        # Jinja's `max` and `sort` compare text in lower case, and this may stand for a number.
        return self

    def split(self, *args: object, **kwargs: object) -> Any:
        return self

    rsplit = split


class StandInMapping(dict[str, object]):
    """A mapping with every key, for code that takes only a real dict."""

    def __missing__(self, key: str) -> StandInValue:
        return StandInValue(name_of(key))

    def __bool__(self) -> bool:
        return True


def is_name(value: object) -> bool:
    """Whether the value is a stand-in's text and nothing more."""
    return isinstance(value, str) and NAME.fullmatch(value) is not None


def revived(value: Any) -> Any:
    """The value as it came out of JSON, with each stand-in's text in it made a stand-in again."""
    if is_name(value):
        return StandInValue(value)
    if type(value) is list:
        return [revived(member) for member in value]
    if type(value) is not dict:
        return value
    if value and all(map(is_name, value)):
        return StandInMapping()
    return {key: revived(member) for key, member in value.items()}


def any_mapping(name: str) -> dict[str, None]:
    """What JSON can carry and `revived` turns into a mapping with every key."""
    return {name: None}
