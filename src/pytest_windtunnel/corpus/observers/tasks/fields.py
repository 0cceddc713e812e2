"""Walk a task's templated fields as Airflow will when it renders them."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from pytest_windtunnel.compat.probing import operators

RENDERING = (
    "render_template_fields",
    "render_template",
    "_do_render_template_fields",
    "get_template_env",
    "_render",
)
_SETTING_ANY = ("setattr", "__dict__", "vars", "__setattr__")
_ABSENT = object()


@dataclass
class Fields:
    # Each with the path of its field, such as `env['NAME']`.
    texts: list[tuple[str, str]] = field(default_factory=list)
    xcoms: list[Any] = field(default_factory=list)
    # Text within a templated field that Airflow passes over: a key, or an attribute of a plain object.
    passed_over: list[tuple[str, str]] = field(default_factory=list)
    # Template fields that are no attribute, with the name of the class.
    absent: list[tuple[str, str]] = field(default_factory=list)
    _seen: set[int] = field(default_factory=set)

    def add_fields(self, owner: Any, prefix: str = "") -> None:
        for name in _names(owner):
            try:
                value = getattr(owner, name, _ABSENT)
            except Exception:
                # A property may need what only a run has.
                continue
            if value is not _ABSENT:
                self.add(prefix + name, value)
            elif not operators.definer(type(owner), name):
                self.absent.append((prefix + name, type(owner).__name__))

    def add(self, path: str, value: Any) -> None:
        if isinstance(value, str):
            self.texts.append((path, value))
        elif value is None or isinstance(value, int | float | FunctionType) or id(value) in self._seen:
            return
        elif operators.is_xcom(value):
            self.xcoms.append(value)
        elif not operators.definer(type(value), "resolve") and not isinstance(value, os.PathLike):
            self._seen.add(id(value))
            self._add_members(path, value)
            self._seen.discard(id(value))

    def _add_members(self, path: str, value: Any) -> None:
        if isinstance(value, dict):
            for key, member in value.items():
                self.add(f"{path}[{key!r}]" if isinstance(key, str | int) else path, member)
                self.passed_over += (
                    [(f"a key of {path}", key)] if isinstance(key, str) and "{{" in key else []
                )
        elif isinstance(value, list | tuple | set):
            for member in value:
                self.add(path, member)
        elif type(value).__name__ == "V1EnvVar" and path == "env_vars":
            # The Kubernetes operators render these although they have no template_fields.
            self.add(f"{path}[{value.name!r}]", value.value)
        elif callable(value):
            return
        elif operators.definer(type(value), "template_fields") or "template_fields" in _attributes(value):
            self.add_fields(value, f"{path}.")
        elif operators.lineage(type(value)) == frozenset():
            self.passed_over += [
                (f"{path}.{name}", each) for name, each in _attributes(value).items() if type(each) is str
            ]


def _attributes(value: Any) -> dict[str, Any]:
    return vars(value) if operators.definer(type(value), "__dict__") else {}


def _names(owner: Any) -> list[str]:
    names = owner.template_fields
    return [names] if isinstance(names, str) else sorted(names or ())


def fields_of(task: Any) -> Fields:
    fields = Fields()
    if not operators.is_mapped(task):
        fields.add_fields(task)
        return fields
    cls = task.operator_class
    for name in _names(cls):
        for value in operators.values_of(task, name):
            fields.add(name, value)
        if not _may_set(cls, name):
            fields.absent.append((name, cls.__name__))
    for each in (operators.expansions(task) or ()) if operators.expands_callable(task) else ():
        for name, values in each.items():
            fields.add(f"op_kwargs[{name!r}]", values)
    return fields


def _may_set(cls: type, name: str) -> bool:
    """A mapped task has no instance until it runs, so its class's code has to tell."""
    for base in cls.__mro__:
        own = vars(base)
        if name in own or (base.__module__.startswith("airflow.") and name in own.get("template_fields", ())):
            return True
        if "__getattr__" in own or name in own.get("__annotations__", ()):
            return True
        words = {name, *(_SETTING_ANY if operators.overrides(base, "__module__") else ())}
        if any(not words.isdisjoint(code.co_names) for member in own.values() for code in _codes(member)):
            return True
    return False


def _codes(function: Any) -> Iterator[Any]:
    while type(function) is FunctionType:
        if "__wrapped__" not in vars(function):
            yield function.__code__
        function = vars(function).get("__wrapped__")
