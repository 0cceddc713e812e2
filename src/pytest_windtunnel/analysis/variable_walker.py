"""The third layer of a task's walk: what `Variable.get` gives, and the traps around it."""

from __future__ import annotations

import ast
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from pytest_windtunnel.analysis.branch_walker import full_name
from pytest_windtunnel.analysis.interpreter import Interpreter
from pytest_windtunnel.analysis.syntax import last_name
from pytest_windtunnel.analysis.task_events import AbsentJsonKey, Body, DeadHandler, MistypedDefault, Site
from pytest_windtunnel.analysis.users_modules import UsersModules
from pytest_windtunnel.analysis.value_walker import ValueWalker, class_of
from pytest_windtunnel.analysis.values import (
    TEXT,
    UNKNOWN,
    Arguments,
    Bound,
    KnownDict,
    Place,
    Sample,
    Scope,
    UnsureValue,
    Value,
    only,
)
from pytest_windtunnel.compat import library

# The value of a parameter that was given no argument.
_NO_DEFAULT: Value = (object(),)
_PARSERS = ("loads", "literal_eval", "safe_load")


@dataclass(eq=False)
class _TextForDefault(Sample):
    """The text of a Variable whose default is a number, a flag or a container."""

    trap: MistypedDefault | None = None


@dataclass(eq=False)
class _ExportedText(Sample):
    """The text of a Variable that the export files have."""

    key: str = ""


class _Lookup(NamedTuple):
    """The arguments of one `Variable.get`."""

    key: object
    default: Value
    # True, False, or not known.
    is_json: object


class VariableWalker(ValueWalker):
    """Gives a Variable's value its type, and the keys that its export has. No value of a Variable enters the walk."""

    def __init__(self, modules: UsersModules, start: Site, body: Body, exports: Mapping[str, str]) -> None:
        """`exports` has the text of each Variable that the export files hold."""
        super().__init__(modules, start, body)
        self._exports = exports
        # The Variables with a container for a default, of which the code has not yet asked what they are.
        self._unconverted: dict[_TextForDefault, None] = {}
        # By id: each dict within the exported JSON of a Variable, with the Variable's key.
        self._exported: dict[int, tuple[str, object]] = {}
        # The `try` statements of the running function in whose body the walk stands.
        self._tries: list[ast.Try] = []

    def finish(self) -> None:
        for text in self._unconverted:
            self._spring(text)

    def _spring(self, thing: object) -> None:
        if type(thing) is _TextForDefault and thing.trap:
            self.note(thing.trap)

    def call(self, callee: object, arguments: Arguments) -> Value:
        if library.is_variable_get(callee):
            self.escape(arguments.everything())
            lookup = _lookup_of(arguments)
            if lookup.default is _NO_DEFAULT and library.is_of_task_sdk(callee):
                self._check_handlers()
            return self._value_of(lookup, self.site)
        given = only(arguments.first)
        if type(given) is _TextForDefault:
            if callee is isinstance or callee is type:
                self._unconverted.pop(given, None)
                return UNKNOWN
            is_parser = full_name(callee).rpartition(".")[2] in _PARSERS
            if callee is str or (is_parser and self.doubt.conditional):
                self._unconverted.pop(given, None)
        if callee is json.loads and type(given) is _ExportedText:
            return self._decoded(given.key)
        return super().call(callee, arguments)

    def _value_of(self, lookup: _Lookup, site: Site) -> Value:
        key = ""
        if type(lookup.key) is str:
            key = lookup.key
        default = only(lookup.default)
        if lookup.is_json is True:
            if type(default) is str and default.startswith(("{", "[")):
                self.note(MistypedDefault(site, key, str))
            return self._decoded(key)
        if lookup.is_json is not False:
            return UNKNOWN
        default_type = class_of(default)
        if default_type in (dict, list, bool, int, float):
            text = _TextForDefault("1", trap=MistypedDefault(site, key, default_type))
            if default_type in (dict, list):
                self._unconverted[text] = None
            return (text,)
        if lookup.default is not _NO_DEFAULT and default_type is not str:
            return UNKNOWN
        if key in self._exports:
            return (_ExportedText("text", key=key),)
        return TEXT

    # A default of another type.

    def refuse(self, error: Exception, operands: Value, name: str = "", known: tuple[str, ...] = ()) -> None:
        # The default would have done, so the task works until the Variable is set.
        for thing in operands:
            if type(thing) is _TextForDefault:
                self._spring(thing)
                return
        super().refuse(error, operands, name, known)

    def plain_truth(self, value: Value) -> bool | None:
        thing = only(value)
        # The text "False" is true.
        if type(thing) is _TextForDefault and thing.trap and thing.trap.default_type is bool:
            self._spring(thing)
        return super().plain_truth(value)

    def read_live(self, scope: Scope, name: str) -> Value:
        value = super().read_live(scope, name)
        if scope.parent or type(value) is not UnsureValue:
            return value
        call = self.modules.origins.call_behind(scope, name)
        if call is None or last_name(call.func) not in ("get", "loads"):
            return value
        return self._global_from_variable(scope, call, value) or value

    def _global_from_variable(self, module: Scope, call: ast.Call, live: Value) -> Value | None:
        """What a global may hold that is the plain result of `Variable.get`, or of `json.loads` around that."""
        is_decoded = last_name(call.func) == "loads"
        inner: ast.expr = call
        if is_decoded and call.args:
            inner = call.args[0]
        if type(inner) is not ast.Call:
            return None
        # A plain interpreter, since the statement is no part of the task.
        reader = Interpreter(self.program)
        reader.scope = module.child()
        callee = only(reader.value(inner.func))
        if type(callee) is not Bound or not library.is_variable_get(callee.function):
            return None
        lookup = _lookup_of(reader.arguments_of(inner, (callee,)).after(UNKNOWN))
        if is_decoded or lookup.is_json is True:
            if type(lookup.key) is str and lookup.key in self._exports:
                self._note_exported(lookup.key, live[0])
            return None
        site = self.site._replace(places=(Place(module.path, inner.lineno), *self.places))
        value = self._value_of(lookup, site)
        if type(value[0]) is _TextForDefault:
            return value
        return None

    # The keys of exported JSON.

    def _decoded(self, key: str) -> Value:
        try:
            return self._outline(key, json.loads(self._exports[key]))
        except (KeyError, ValueError, RecursionError):
            return UNKNOWN

    def _outline(self, variable: str, exported: object) -> Value:
        """A dict with the keys of the exported one, at any depth, and none of its values."""
        if type(exported) is not dict:
            return UNKNOWN
        outline = KnownDict({key: self._outline(variable, member) for key, member in exported.items()})
        # Production's value may have other keys.
        outline.is_open = True
        self._exported[id(outline)] = (variable, outline)
        return (outline,)

    def _note_exported(self, variable: str, live: object) -> None:
        if type(live) is dict and id(live) not in self._exported:
            self._exported[id(live)] = (variable, live)
            for member in live.values():
                self._note_exported(variable, member)

    def check_key(self, owner: dict[object, object] | KnownDict, key: object) -> None:
        if id(owner) not in self._exported:
            super().check_key(owner, key)
            return
        variable, _ = self._exported[id(owner)]
        if isinstance(owner, KnownDict):
            keys = list(owner.items)
        else:
            keys = list(owner)
        is_asked_for = self.is_behind_test and self.node and self.is_tested(self.node)
        if type(key) is str and key not in keys and not self.may_have_changed(owner) and not is_asked_for:
            self.note_fault(AbsentJsonKey(self.site, variable, key, tuple(map(str, keys))))

    # `except KeyError`.

    def run_Try(self, node: ast.Try) -> bool:
        self._tries.append(node)
        goes_on = super().run_Try(node)
        self._tries.pop()
        return goes_on

    def _check_handlers(self) -> None:
        """Notes a handler around the call at hand that can be meant only for a missing Variable, and misses it."""
        for statement in reversed(self._tries):
            parts = [node for inner in statement.body for node in ast.walk(inner)]
            if self.node not in parts:
                continue
            caught = {last_name(node) for handler in statement.handlers for node in _caught_by(handler)}
            if caught & {"", "Exception", "BaseException", "AirflowRuntimeError"}:
                return
            # A key that is looked up in the body may be what the handler is for.
            if "KeyError" in caught and not any(type(node) is ast.Subscript for node in parts):
                self.note(DeadHandler(self.site))
                return


def _caught_by(handler: ast.ExceptHandler) -> list[ast.AST]:
    """The classes that a handler names. A bare one stands for itself."""
    if isinstance(handler.type, ast.Tuple):
        return list(handler.type.elts)
    return [handler.type or handler]


def _lookup_of(arguments: Arguments) -> _Lookup:
    """The first of the arguments is the class."""
    default = arguments.named.items.get("default_var") or arguments.get(2, "default", _NO_DEFAULT)
    return _Lookup(
        key=only(arguments.get(1, "key", UNKNOWN)),
        default=default,
        is_json=only(arguments.get(3, "deserialize_json", (False,))),
    )
