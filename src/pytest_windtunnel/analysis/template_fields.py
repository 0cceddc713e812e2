"""The values in the templated fields of a task or a notifier, walked as Airflow will when it renders them."""

from __future__ import annotations

import os
from collections.abc import Collection
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

from pytest_windtunnel.compat import operators, pods, rendering
from pytest_windtunnel.compat.dag_protocols import Notifier, Operator, XComArg

# Code that uses one of these may set any attribute.
_SETTING_ANY = ("setattr", "__dict__", "vars", "__setattr__")
_ABSENT = object()
DEEPEST_VALUE = 50


class FieldText(NamedTuple):
    """A string within a field."""

    # The path to it, such as `env['NAME']`.
    field: str
    text: str
    # Whether an ending such as `.sql` makes it the name of a template file.
    may_name_file: bool = True


class AbsentField(NamedTuple):
    """A name in `template_fields` that is no attribute."""

    field: str
    class_name: str


@dataclass
class Fields:
    """What the templated fields of one task or notifier hold."""

    # The class of the operator or the notifier, which may have its own way with nested objects.
    cls: type
    # The strings that Airflow renders.
    texts: list[FieldText] = field(default_factory=list)
    # The strings that it passes over: a key, or an attribute of a plain object.
    passed_over: list[FieldText] = field(default_factory=list)
    xcoms: list[XComArg] = field(default_factory=list)
    absent: list[AbsentField] = field(default_factory=list)
    # The ids of the containers that the walk is within. One may hold itself.
    _within: set[int] = field(default_factory=set)

    def add_fields_of(self, owner: Notifier | Operator, prefix: str = "") -> None:
        """Adds each of an object's `template_fields`."""
        for name in _names_in(owner.template_fields):
            try:
                value = getattr(owner, name, _ABSENT)
            except Exception:
                # A property may need what only a run has.
                continue
            if value is not _ABSENT:
                self.add_field(prefix + name, value)
            elif not operators.definer(type(owner), name):
                self.absent.append(AbsentField(prefix + name, type(owner).__name__))

    def add_field(self, path: str, value: object) -> None:
        """Adds the value of one field."""
        if value is None or not rendering.renders_as_usual(self.cls, path):
            return
        if isinstance(value, dict) and pods.renders_keys(self.cls, path):
            for key, member in value.items():
                self.add(f"a key of {path}", key)
                self.add(f"{path}[{key!r}]", member)
        else:
            self.add(path, value)

    def add(self, path: str, value: Any) -> None:
        """Adds one value, and all that it holds."""
        if isinstance(value, str):
            self.texts.append(FieldText(path, value))
        elif value is None or isinstance(value, int | float | FunctionType) or id(value) in self._within:
            return
        elif operators.is_xcom(value):
            self.xcoms.append(value)
        elif rendering.is_storage_path(value):
            self.texts.append(FieldText(path, str(value), may_name_file=False))
        elif len(self._within) < DEEPEST_VALUE and not is_resolved_in_run(value):
            self._within.add(id(value))
            self._add_members(path, value)
            self._within.discard(id(value))

    def _add_members(self, path: str, value: Any) -> None:
        if isinstance(value, dict):
            self._add_dict(path, value)
        elif isinstance(value, list | tuple | set):
            for member in value:
                self.add(path, member)
        elif callable(value) or isinstance(value, os.PathLike):
            return
        elif _has_template_fields(value):
            self.add_fields_of(value, f"{path}.")
        else:
            self._add_plain_object(path, value)

    def _add_dict(self, path: str, mapping: dict[object, object]) -> None:
        for key, member in mapping.items():
            if isinstance(key, str | int):
                self.add(f"{path}[{key!r}]", member)
            else:
                self.add(path, member)
            if isinstance(key, str) and "{{" in key:
                self.passed_over.append(FieldText(f"a key of {path}", key))

    def _add_plain_object(self, path: str, value: Any) -> None:
        """Adds an object without `template_fields`. A provider's operator may render some attributes all the same."""
        rendered = rendering.nested_fields(self.cls, value)
        # An environment variable gets the same path as in a dict, whichever form the provider keeps.
        if "name" in rendered:
            path = f"{path}[{value.name!r}]"
        for name in rendered:
            if name == "value":
                self.add(path, getattr(value, name, None))
            else:
                self.add(f"{path}.{name}", getattr(value, name, None))
        is_airflows = bool(operators.lineage(type(value)))
        if not rendered and not is_airflows:
            for name, text in _attributes(value).items():
                if type(text) is str:
                    self.passed_over.append(FieldText(f"{path}.{name}", text))


def fields_of_notifier(notifier: Notifier, argument: str) -> Fields:
    """The fields of a notifier that was given as this argument, such as `on_failure_callback`."""
    fields = Fields(type(notifier))
    fields.add_fields_of(notifier, f"{argument}.")
    return fields


def fields_of_task(task: Operator) -> Fields:
    """The fields of a task. Those of a mapped task hold every value that it is known to be mapped over."""
    cls = operators.class_of(task)
    fields = Fields(cls)
    if not operators.is_mapped(task):
        fields.add_fields_of(task)
        return fields
    for name in field_names(task):
        for value in operators.values_of(task, name):
            fields.add_field(name, value)
        if not any(_may_set(base, name) for base in cls.__mro__):
            fields.absent.append(AbsentField(name, cls.__name__))
    if operators.expands_callable(task):
        for arguments in operators.expansions(task) or ():
            for name, values in arguments.items():
                fields.add(f"op_kwargs[{name!r}]", values)
    return fields


def field_names(task: Operator) -> list[str]:
    """The names of the task's templated fields, in order."""
    owner: Any = task
    if operators.is_mapped(task):
        owner = task.operator_class
    return _names_in(owner.template_fields)


def values_of_field(task: Operator, name: str) -> list[object]:
    """Every value that one of the task's templated fields is known to take."""
    if not operators.is_mapped(task):
        return list(_readable_attributes(task, [name]).values())
    if not operators.expands_callable(task) or name != "op_kwargs":
        return operators.values_of(task, name)
    shared = task.partial_kwargs.get(name) or {}
    return [{**shared, **arguments} for arguments in operators.expansions(task) or [{}]]


def rendered_attributes(cls: type, value: Any) -> dict[str, object]:
    """The attributes that an operator of this class renders in an object within one of its fields."""
    if callable(value):
        return {}
    if _has_template_fields(value):
        return _readable_attributes(value, _names_in(value.template_fields))
    return _readable_attributes(value, rendering.nested_fields(cls, value))


def _readable_attributes(owner: object, names: list[str]) -> dict[str, object]:
    attributes = {}
    for name in names:
        # A property may need what only a run has.
        try:
            attributes[name] = getattr(owner, name)
        except Exception:
            continue
    return attributes


def _has_template_fields(value: object) -> bool:
    return bool(operators.definer(type(value), "template_fields")) or "template_fields" in _attributes(value)


def _names_in(template_fields: Collection[str] | None) -> list[str]:
    # Airflow forgives a tuple that lacks its comma.
    if isinstance(template_fields, str):
        return [template_fields]
    return sorted(set(template_fields or ()))


def is_resolved_in_run(value: object) -> bool:
    """Whether Airflow asks the value itself what to put in its place, as it does a Dag's param."""
    return operators.definer(type(value), "resolve") is not None and not isinstance(value, os.PathLike)


def _attributes(value: object) -> dict[str, object]:
    if operators.definer(type(value), "__dict__"):
        return vars(value)
    return {}


def _may_set(cls: type, name: str) -> bool:
    """Whether the class's own code may give an instance that attribute. A mapped task has no instance to ask."""
    own = vars(cls)
    if name in own or name in own.get("__annotations__", ()) or "__getattr__" in own:
        return True
    if cls.__module__.startswith("airflow.") and name in own.get("template_fields", ()):
        return True
    words = {name}
    if operators.overrides(cls, "__module__"):
        words.update(_SETTING_ANY)
    return any(not words.isdisjoint(_names_used_by(member)) for member in own.values())


def _names_used_by(function: object) -> tuple[str, ...]:
    """The globals and attributes in the code of a function, within its decorators. Anything else has none."""
    while type(function) is FunctionType:
        if "__wrapped__" not in vars(function):
            return function.__code__.co_names
        function = vars(function)["__wrapped__"]
    return ()
