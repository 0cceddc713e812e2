"""The attributes of live objects and of classes in source, read so that no property or `__getattr__` runs."""

from __future__ import annotations

import ast
import enum
import inspect
from contextlib import suppress
from types import FunctionType, MemberDescriptorType
from typing import Any

from pytest_windtunnel.analysis.syntax import last_name
from pytest_windtunnel.analysis.values import (
    UNKNOWN,
    Bound,
    Class,
    Function,
    Made,
    Named,
    Super,
    Vague,
    is_class,
)

_ABSENT = object()


def live_attribute(owner: Any, name: str) -> object:
    """An attribute of a real object or class, or `Vague.ANYTHING` if only running code could tell."""
    if issubclass(type(owner), enum.Enum) and name == "value":
        return owner._value_
    if is_class(owner):
        return _attribute_of_class(owner, name)
    return _attribute_of_instance(owner, name)


def _attribute_of_class(cls: type, name: str) -> object:
    found = inspect.getattr_static(cls, name, Vague.ANYTHING)
    if type(found) is staticmethod:
        return found.__func__
    if type(found) is classmethod:
        return Bound(found.__func__, cls)
    if type(found) is not FunctionType and _is_descriptor(found):
        return Vague.ANYTHING
    return found


def _attribute_of_instance(owner: object, name: str) -> object:
    found = inspect.getattr_static(owner, name, Vague.ANYTHING)
    if type(found) is MemberDescriptorType:
        # A slot, which raises if it is empty.
        with suppress(AttributeError):
            return found.__get__(owner)
    if type(found) is staticmethod:
        return found.__func__
    if type(found) is classmethod:
        return Bound(found.__func__, type(owner))
    is_from_class = found is inspect.getattr_static(type(owner), name, _ABSENT)
    if is_from_class and type(found) is FunctionType:
        return Bound(found, owner)
    if is_from_class and _is_descriptor(found):
        return Vague.ANYTHING
    return found


def _is_descriptor(thing: object) -> bool:
    return hasattr(type(thing), "__get__")


def class_member(cls: object, name: str, instance: Made | None) -> object:
    """A member of a class that is live, in source or only named. With `instance`, it is read through that."""
    if type(cls) is Named:
        return Named(f"{cls.name}.{name}", is_of_instance=instance is not None)
    if type(cls) is Class:
        return _member_in_source(cls, name, instance)
    if not is_class(cls):
        return Vague.ANYTHING
    found = inspect.getattr_static(cls, name, Vague.ANYTHING)
    if type(found) is FunctionType and instance:
        return Bound(found, instance)
    if type(found) in (FunctionType, staticmethod, classmethod):
        return _attribute_of_class(cls, name)
    # A subclass or the constructor may have replaced any other attribute.
    return Vague.ANYTHING


def _member_in_source(cls: Class, name: str, instance: Made | None) -> object:
    for node in cls.node.body:
        if isinstance(node, ast.FunctionDef) and node.name == name:
            return _method_in_source(cls, node, instance)
    for base in cls.bases:
        inherited = class_member(base, name, instance)
        if inherited is not Vague.ANYTHING:
            return inherited
    return Vague.ANYTHING


def inherited_member(parent: Super, name: str) -> object:
    """What `super().name` gives, if that is a method."""
    owner = parent.owner
    if type(parent.cls) is Class:
        if type(owner) is not Made or len(parent.cls.bases) != 1:
            return Vague.ANYTHING
        return class_member(parent.cls.bases[0], name, owner)
    cls: object = type(owner)
    if type(owner) is Made:
        cls = owner.maker
    elif is_class(owner):
        cls = owner
    if not is_class(cls) or parent.cls not in cls.__mro__:
        return Vague.ANYTHING
    later_bases = cls.__mro__[cls.__mro__.index(parent.cls) + 1 :]
    found = next((vars(base)[name] for base in later_bases if name in vars(base)), None)
    if type(found) is staticmethod:
        return found.__func__
    if type(found) is classmethod:
        return Bound(found.__func__, cls)
    if type(found) is FunctionType and owner is not cls:
        return Bound(found, owner)
    return Vague.ANYTHING


def member_of_class(cls: type, name: str, default: object = None) -> object:
    """What the class or a base holds under that name, with no descriptor asked."""
    for base in cls.__mro__:
        if name in vars(base):
            return vars(base)[name]
    return default


def is_named_tuple(cls: type) -> bool:
    """Whether `namedtuple` or `NamedTuple` made this very class."""
    return tuple in cls.__bases__ and "_fields" in vars(cls)


def _method_in_source(cls: Class, node: ast.FunctionDef, instance: Made | None) -> object:
    decorators = set(map(last_name, node.decorator_list))
    if decorators & {"property", "cached_property"}:
        return Vague.ANYTHING
    function = Function(node, cls.scope)
    # Any other decorator may call it with other arguments.
    if decorators - {"classmethod", "staticmethod"}:
        function.decorators = UNKNOWN
    if "classmethod" in decorators:
        return Bound(function, cls)
    if instance is None or "staticmethod" in decorators:
        return function
    return Bound(function, instance)
