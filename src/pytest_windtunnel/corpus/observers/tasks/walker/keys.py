"""Keys, params and attributes that the context lacks, and calls that cannot bind."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from pytest_windtunnel.compat.probing import context, timetables
from pytest_windtunnel.corpus.observers.tasks.facts import absence
from pytest_windtunnel.corpus.observers.tasks.walker.base import BaseWalker, Runtime
from pytest_windtunnel.corpus.source.flow.values import (
    NONE,
    UNKNOWN,
    Arguments,
    Function,
    Method,
    Table,
    Value,
    only,
)

_FORMAT_FIELD = re.compile(r"\{\{|\{([A-Za-z_]\w*)")


@dataclass(eq=False)
class Missing:
    """The None that a function gets in place of a context key that is not there."""

    key: str


class KeyWalker(BaseWalker):
    def truth(self, value: Value) -> bool | None:
        return super().truth(_as_none(value))

    def compare(self, kind: ast.cmpop, left: Value, right: Value) -> Value:
        return super().compare(kind, _as_none(left), right)

    def use(self, value: Value, *, needed: bool) -> None:
        if type(missing := only(value)) is Missing:
            self.note("key", missing.key, why=absence(missing.key), raises=needed)

    def item(self, owner: Any, key: Value) -> Value:
        if type(owner) is Table and owner.role and type(name := only(key)) is str:
            is_absent = name not in owner.items and not owner.is_open
            if owner.role == "params":
                self.effects.params_read.add(name)
                if is_absent:
                    self.note("param", name, declared=sorted(map(str, owner.items)))
            # A callback gets the context after the task, which may have added any name of its own.
            elif is_absent and (self.task or absence(name) != "unknown"):
                self.note("key", name, why=absence(name), raises=True)
        return super().item(owner, key)

    def attribute(self, owner: Any, name: str) -> Value:
        if type(owner) is Missing:
            self.use((owner,), needed=True)
            return UNKNOWN
        role = owner.value if type(owner) is Runtime else "dag" if owner is self.dag else None
        if role and context.lacks(role, name, self.dag):
            self.note("attribute", owner=role, name=name)
        if role == "dag_run" and name in context.DATE_KEYS and timetables.undated_runs(self.dag) == "all":
            return (Missing(name),)
        return super().attribute(owner, name)

    def call(self, callee: Any, arguments: Arguments) -> Value:
        if type(callee) is not Method:
            return super().call(callee, arguments)
        owner, key = callee.owner, only(arguments.get(0, "", UNKNOWN))
        if type(owner) is str and callee.name == "format" and arguments.named.role:
            for name in filter(None, _FORMAT_FIELD.findall(owner)):
                self.item(arguments.named, (name,))
        if type(owner) is not Table or not owner.role or callee.name not in ("get", "pop"):
            return super().call(callee, arguments)
        if owner.role == "params":
            # A run's conf may give any param.
            self.effects.params_read.update([key] if type(key) is str else [])
            return UNKNOWN
        if type(key) is not str or key in owner.items or owner.is_open or len(arguments.positional) > 1:
            return super().call(callee, arguments)
        if callee.name == "pop":
            return self.item(owner, (key,))
        return (Missing(key),) if absence(key) != "unknown" else NONE if self.task else UNKNOWN

    def pass_out(self, callee: Any, arguments: Arguments) -> Value:
        for value in () if callee is isinstance else (*arguments.positional, *arguments.named.items.values()):
            self.use(value, needed=False)
        return super().pass_out(callee, arguments)

    def enter(self, function: Function, arguments: Arguments, live: FunctionType | None) -> Value:
        spec, named = function.node.args, arguments.named
        if named.role == "context" and not spec.kwarg and {"macros", "conn", "outlets"} <= named.items.keys():
            self._unbound(f"the whole context is passed on to {_name(function)}(), which has no **kwargs")
        elif live and not spec.vararg and len(arguments.positional) > live.__code__.co_argcount:
            self._unbound(f"too many positional arguments for {_name(function)}()")
        return super().enter(function, arguments, live)

    def omitted(self, name: str, default: Value | None, given: Arguments, live: FunctionType | None) -> Value:
        is_from_context = given.named.role == "context"
        if default is None and (live or is_from_context):
            problem = f"{live.__name__ + '() is ' if live else ''}missing a required argument: {name!r}"
            self._unbound(problem, why=absence(name) if is_from_context else "unknown", key=name)
        if is_from_context and default and default[0] is None and absence(name) != "unknown":
            return NONE if name in self.context.items else (Missing(name),)
        return default or UNKNOWN

    def _unbound(self, problem: str, **data: Any) -> None:
        # A wrapper often looks at its function, and then chooses how to call it.
        if not self.doubt.conditional:
            self.note("unbound", problem, **data)


def _as_none(value: Value) -> Value:
    return tuple(None if type(each) is Missing else each for each in value)


def _name(function: Function) -> str:
    return getattr(function.node, "name", "lambda")
