"""Any live value as masked JSON that is the same in every process. None of the user's code is called."""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
import json
import logging
import math
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import PurePath
from types import FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

from pytest_windtunnel.checks.shared.stable_form import without_accidents
from pytest_windtunnel.compat import operators, pods
from pytest_windtunnel.parsing.user_code import UserCode

_DEEPEST = 20
_SPELT_OUT = (PurePath, date, time, Decimal, bytes, range)
# Python calls a decorated function through one of these attributes of its wrapper.
_WRAPPED = ("__wrapped__", "function")


class PlainValues:
    """Converts values, and keeps the functions, classes and modules that it met in them."""

    def __init__(
        self, user_code: UserCode, masked: Callable[[str], str], *, opens_libraries: bool = True
    ) -> None:
        """Without `opens_libraries`, an object of a library's is known only by its class."""
        self._opens_libraries = opens_libraries
        self._user_code = user_code
        self._masked = masked
        self.code: list[object] = []
        # Whether it met an object that it knows only by its class.
        self.is_partial = False
        # The ids of the values that are being converted, each within the one before.
        self._around: list[int] = []

    def of(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind is bool:
            return value
        if kind in (int, float):
            return self._number(value)
        if issubclass(kind, enum.Enum):
            return self.of(value.value)
        if issubclass(kind, str):
            return without_accidents(self._masked(str.__str__(value)))
        # With the tags of a serialized Dag, so that both are told in the same words.
        if issubclass(kind, datetime):
            return {
                "__type": "datetime",
                "__var": value.replace(tzinfo=value.tzinfo or timezone.utc).timestamp(),
            }
        if issubclass(kind, timedelta):
            return {"__type": "timedelta", "__var": value.total_seconds()}
        if id(value) in self._around or len(self._around) > _DEEPEST:
            return f"<{kind.__name__}>"
        self._around.append(id(value))
        try:
            return self._compound(value, kind)
        finally:
            self._around.pop()

    def _number(self, number: float) -> object:
        masked = self._masked(str(number))
        if masked == str(number) and abs(number) < math.inf:
            return number
        return masked

    def _compound(self, value: Any, kind: type) -> object:
        if issubclass(kind, dict):
            return {self._key(key): self.of(member) for key, member in dict.items(value)}
        if kind is MappingProxyType:
            return self.of(dict(value))
        if issubclass(kind, list | tuple):
            return [self.of(member) for member in value]
        if issubclass(kind, set | frozenset):
            return sorted((self.of(member) for member in value), key=json.dumps)
        if issubclass(kind, FunctionType | type | ModuleType):
            self.code.append(value)
            return f"<{value.__name__.rpartition('.')[2]}>"
        if kind is MethodType:
            return {"method": self.of(value.__func__), "of": self.of(value.__self__)}
        if issubclass(kind, functools.partial):
            return {"partial": self.of(value.func), "args": self.of(value.args), **self.of(value.keywords)}
        if issubclass(kind, _SPELT_OUT):
            return self.of(str(value))
        return self._object(value, kind)

    def _key(self, key: object) -> str:
        plain = self.of(key)
        if isinstance(plain, str):
            return plain
        return json.dumps(plain)

    def _object(self, value: Any, kind: type) -> object:
        if operators.is_operator_class(kind) or operators.is_mapped(value):
            return f"<task {value.task_id}>"
        if operators.is_dag_class(kind):
            return "<Dag>"
        if "TaskGroup" in operators.lineage(kind):
            return f"<task group {value.group_id}>"
        if issubclass(kind, logging.Logger):
            return "<logger>"
        attributes = _attributes_of(value, kind)
        for name in _WRAPPED:
            if type(attributes.get(name)) is FunctionType:
                return self.of(attributes[name])
        if self._is_the_users(kind):
            self.code.append(kind)
            return {"class": kind.__name__, **self.of(attributes)}
        if not self._opens_libraries:
            self.is_partial = True
            return f"<{kind.__name__}>"
        if pods.is_model(value):
            return self.of(pods.manifest(value))
        if operators.lineage(kind) or dataclasses.is_dataclass(kind):
            public = {name: member for name, member in attributes.items() if not name.startswith("_")}
            return {"class": kind.__name__, **self.of(public)}
        return self.of(_library_text(value, kind))

    def _is_the_users(self, kind: type) -> bool:
        with suppress(TypeError, OSError):
            return inspect.getfile(kind) in self._user_code
        return False


def _attributes_of(value: object, kind: type) -> dict[str, object]:
    attributes = {}
    with suppress(AttributeError):
        attributes.update(object.__getattribute__(value, "__dict__"))
    for base in kind.__mro__:
        for name, slot in vars(base).items():
            if inspect.ismemberdescriptor(slot) and not name.startswith("__"):
                with suppress(AttributeError):
                    attributes[name] = slot.__get__(value)
    return attributes


def _library_text(value: object, kind: type) -> str:
    """What a library's object says of itself. A mock or a proxy would tell its id, or wake up."""
    is_stand_in = hasattr(kind, "__getattr__") and not hasattr(kind, "model_fields")
    if not is_stand_in:
        with suppress(Exception):
            return repr(value)
    return f"<{kind.__name__}>"
