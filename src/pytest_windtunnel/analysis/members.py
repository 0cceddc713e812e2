"""Whether an instance or a class is sure to lack an attribute, as its classes and their source tell."""

from __future__ import annotations

import ast
import builtins
import enum
import sys
from abc import ABCMeta
from collections.abc import Iterator
from types import CoroutineType, FunctionType, GeneratorType

from pytest_windtunnel.analysis.attributes import is_named_tuple, member_of_class
from pytest_windtunnel.analysis.libraries import Libraries, MissingName
from pytest_windtunnel.analysis.program import file_of_module
from pytest_windtunnel.analysis.syntax import (
    attributes_set_in,
    calls_in,
    definitions_in,
    is_name,
    last_name,
    names_set_in,
    statements,
    variables_in,
)
from pytest_windtunnel.analysis.users_modules import UsersModules
from pytest_windtunnel.analysis.value_walker import class_of
from pytest_windtunnel.analysis.values import Arguments, Class, Made, Named, is_class
from pytest_windtunnel.parsing.parsed_file import ParsedFile

# Their classes give an instance no attributes of its own.
_PLAIN_MODULES = ("abc", "typing")
_MAKING_ATTRIBUTES_UP = ("__getattr__", "__getattribute__")
# They do nothing to an object that they are given.
_ONLY_LOOKING = ("super", "isinstance", "type", "getattr", "hasattr", "id", "__init__", "setattr")


class Members:
    """Use it through `file.shared`. Each answer of None means that the attribute is there, or may be."""

    def __init__(self, file: ParsedFile) -> None:
        self._modules = file.shared(UsersModules)
        self._libraries = file.shared(Libraries)
        self._answers: dict[tuple[object, str, bool], MissingName | None] = {}

    def missing(self, owner: object, name: str) -> MissingName | None:
        """The attribute, if a live object, or the instance that a call will make, cannot have it."""
        if type(owner) is Made and type(owner.maker) in (Class, Named):
            return self._missing_once(owner.maker, name, is_built=False)
        cls = class_of(owner)
        if cls is None:
            return None
        if type(owner) is Made:
            return self._missing_once(cls, name, is_built=False)
        missing = self._missing_once(cls, name, is_built=True)
        if missing is None:
            return None
        own = getattr(owner, "__dict__", {})
        if name in own:
            return None
        return MissingName(_name_of(owner), name, (*missing.known, *own))

    def missing_of_class(self, cls: type, name: str) -> MissingName | None:
        """The attribute, if the class itself cannot have it."""
        if type(cls) not in (type, ABCMeta, enum.EnumMeta) or name in dir(cls) or hasattr(type(cls), name):
            return None
        known = tuple(dir(cls))
        if type(cls) is enum.EnumMeta:
            known = (*known, *getattr(cls, "__members__", ()))
        if name in known or any(name in vars(base) for base in cls.__mro__):
            return None
        package = cls.__module__.partition(".")[0]
        # Any other class may be given attributes by its methods, by its module or by a task.
        has_fixed_attributes = package == "airflow" or package in sys.stdlib_module_names
        if has_fixed_attributes or type(cls) is enum.EnumMeta or self._missing_once(cls, name, is_built=True):
            return MissingName(cls.__name__, name, known)
        return None

    def _missing_once(self, maker: object, name: str, *, is_built: bool) -> MissingName | None:
        key = (maker, name, is_built)
        if key not in self._answers:
            self._answers[key] = self._missing(maker, name, is_built=is_built)
        return self._answers[key]

    def _missing(self, maker: object, name: str, *, is_built: bool) -> MissingName | None:
        """`is_built` says that the constructors have run, so that what they set is in the instance."""
        if self._modules.origins.sets_attribute(name):
            return None
        if type(maker) is Named:
            maker = self._load_if_suspect(maker, name)
        known: set[str] = set()
        for cls in _ancestry(maker):
            if type(cls) is Named:
                cls = self._libraries.load(cls.name)
            names = None
            if type(cls) is Class:
                names = self._names_in_source(cls)
            elif is_class(cls):
                names = self._names_of_live(cls, name, is_built=is_built)
            if names is None or name in names:
                return None
            known |= names
        return MissingName(_name_of(maker), name, tuple(sorted(known)))

    def _load_if_suspect(self, maker: Named, name: str) -> object:
        """A library's live class, if its source does not show the attribute. Otherwise it is not worth importing."""
        source = self._libraries.class_in_source(maker.name)
        if source is None:
            return None
        for cls in _ancestry(source):
            if type(cls) is Class:
                names = self._names_in_source(cls)
                if names is not None and name in names:
                    return None
                if not names_set_in(cls.node.body).isdisjoint((name, *_MAKING_ATTRIBUTES_UP)):
                    return None
            elif type(cls) is Named and hasattr(self._libraries.load(cls.name), name):
                return None
        return class_of(Made(self._libraries.load(maker.name), Arguments()))

    def _names_in_source(self, cls: Class) -> set[str] | None:
        """The attributes that a class which was never run gives its instances, or None if they may be any."""
        node = cls.node
        has_unknown_decorator = any(
            _decorator_name(decorator) != "dataclass" for decorator in node.decorator_list
        )
        names = names_set_in(node.body)
        if (
            node.keywords
            or has_unknown_decorator
            or not names.isdisjoint(("__new__", *_MAKING_ATTRIBUTES_UP))
        ):
            return None
        if _may_set_any(node, None, is_built=False):
            return None
        module = self._modules.program.tree(cls.scope.path)
        return names | attributes_set_in(module) | _texts_in(node) | set(dir(object))

    def _names_of_live(self, cls: type, wanted: str, *, is_built: bool) -> set[str] | None:
        """The attributes that a live class and its bases give an instance, or None if they may be any."""
        names: set[str] = set()
        for base in cls.__mro__:
            if "__getattr__" in vars(base) or type(vars(base).get("__getattribute__")) is FunctionType:
                return None
            names.update(vars(base))
            # Most attributes are found so, and no source need be read.
            if wanted in self._words_of_librarys_constructor(base):
                return None
        for base in cls.__mro__:
            more = self._names_set_by_code(base, cls, is_built=is_built)
            if more is None:
                return None
            names |= more
        return names

    def _words_of_librarys_constructor(self, cls: type) -> tuple[str, ...]:
        constructor = vars(cls).get("__init__")
        if (
            type(constructor) is not FunctionType
            or constructor.__code__.co_filename in self._modules.program.user_code
        ):
            return ()
        return constructor.__code__.co_names

    def _names_set_by_code(self, base: type, cls: type, *, is_built: bool) -> set[str] | None:
        """The attributes that the code of one of a class's bases may set."""
        is_builtin = vars(builtins).get(base.__name__) is base or base in (
            FunctionType,
            GeneratorType,
            CoroutineType,
        )
        if is_builtin or base.__module__ in _PLAIN_MODULES or is_named_tuple(base):
            return set()
        path = file_of_module(sys.modules.get(base.__module__))
        if not path.endswith(".py"):
            return None
        tree = self._modules.program.tree(path)
        nodes = [
            node for node in definitions_in(tree) if type(node) is ast.ClassDef and node.name == base.__name__
        ]
        if not nodes:
            return None
        names = set(attributes_set_in(tree))
        for node in nodes:
            names |= names_set_in(node.body)
            if _is_airflows_base(base):
                continue
            if _may_set_any(node, cls, is_built=is_built):
                return None
            names |= _texts_in(node)
        return names


def _ancestry(maker: object) -> Iterator[object]:
    """A class in source and its bases, as far as they are in source too. A live class stands for its own."""
    yield maker
    if type(maker) is Class:
        for base in maker.bases:
            yield from _ancestry(base)


def _is_airflows_base(cls: type) -> bool:
    """Whether it is of Airflow's core, whose `setattr` only puts back the arguments and fields that a task has."""
    return cls.__module__.startswith("airflow.") and not cls.__module__.startswith("airflow.providers.")


def _may_set_any(node: ast.ClassDef, cls: type | None, *, is_built: bool) -> bool:
    """Whether a method of the class may give an instance an attribute whose name is not in its source."""
    for method in statements(node.body):
        if not isinstance(method, ast.FunctionDef | ast.AsyncFunctionDef):
            continue
        is_constructor = method.name in ("__init__", "__post_init__")
        if (is_constructor and is_built) or method.name in ("__setstate__", "__getstate__", "__deepcopy__"):
            continue
        if _opens_own_dict(method):
            return True
        for call in calls_in(method):
            if _sets_unknown_name(call, cls) or (is_constructor and _hands_self_out(call, method)):
                return True
    return False


def _opens_own_dict(method: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
    """Whether it reads `self.__dict__` or `vars(self)`."""
    for node in ast.walk(method):
        owners = []
        if type(node) is ast.Attribute and node.attr == "__dict__":
            owners = [node.value]
        elif type(node) is ast.Call and is_name(node.func, "vars"):
            owners = node.args
        if owners and method.args.args and method.args.args[0].arg in variables_in(owners[0]):
            return True
    return False


def _sets_unknown_name(call: ast.Call, cls: type | None) -> bool:
    if last_name(call.func) not in ("setattr", "__setattr__") or len(call.args) < 2:
        return False
    name = call.args[-2]
    if type(name) is ast.Constant:
        return False
    # A database's hook keeps its Connection's id under the name that a constant of its class gives.
    return not (cls and type(name) is ast.Attribute and type(member_of_class(cls, name.attr)) is str)


def _hands_self_out(call: ast.Call, method: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
    if not method.args.args or last_name(call.func) in (*_ONLY_LOOKING, "__setattr__"):
        return False
    given = [*call.args, *(keyword.value for keyword in call.keywords)]
    return any(is_name(argument, method.args.args[0].arg) for argument in given)


def _texts_in(node: ast.ClassDef) -> set[str]:
    """The strings with which a class may name an attribute for `setattr`."""
    texts = set()
    for statement in node.body:
        value = getattr(statement, "value", None)
        if type(statement) is not ast.Expr and type(value) is ast.Constant and type(value.value) is str:
            texts.add(value.value)
    for call in ast.walk(node):
        if type(call) is ast.Call and last_name(call.func) in ("setattr", "__setattr__"):
            texts.update(str(argument.value) for argument in call.args if type(argument) is ast.Constant)
    return texts


def _decorator_name(decorator: ast.expr) -> str:
    if type(decorator) is ast.Call:
        return last_name(decorator.func)
    return last_name(decorator)


def _name_of(thing: object) -> str:
    """The name of a class or a function, or that of an instance's class."""
    if type(thing) is Class:
        return thing.node.name
    if type(thing) is FunctionType:
        return f"the function {thing.__name__}"
    if is_class(thing):
        return thing.__name__
    return type(thing).__name__
