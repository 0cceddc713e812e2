"""Step into the user's functions, with their arguments bound."""

from __future__ import annotations

import ast
import functools
import random
from collections.abc import Sequence
from dataclasses import replace
from types import FunctionType, MethodType
from typing import Any

from pytest_windtunnel.corpus.source.flow import operations
from pytest_windtunnel.corpus.source.flow.program import Program
from pytest_windtunnel.corpus.source.flow.statements import Statements
from pytest_windtunnel.corpus.source.flow.values import (
    NONE,
    TEXT,
    UNKNOWN,
    Arguments,
    Bound,
    Class,
    Deferred,
    Function,
    FunctionNode,
    Made,
    Many,
    Method,
    Named,
    Scope,
    Table,
    Vague,
    Value,
    either,
    members,
    only,
)

_DEEPEST = 8
_MOST_CALLS = 400
_CACHED = type(functools.cache(print))
_CHOICE = random.Random.choice


class Walker(Statements):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        # False once some of the user's code was called but not followed.
        self.is_complete = True
        self.calls = 0
        self._running: list[FunctionNode] = []

    def walk(self, body: Sequence[ast.stmt], scope: Scope) -> None:
        self.scope = scope
        self.run(body)

    def call(self, callee: Any, arguments: Arguments) -> Value:
        kind = type(callee)
        if kind is Method:
            return self._method(callee.owner, callee.name, arguments)
        if kind is MethodType and callee.__func__ is _CHOICE:
            return members(arguments.get(0, "seq", UNKNOWN))
        if kind in (Bound, MethodType):
            function, owner = (
                (callee.function, callee.owner) if kind is Bound else (callee.__func__, callee.__self__)
            )
            return self.call(function, arguments.after((owner,)))
        if kind is functools.partial:
            named = {name: (each,) for name, each in callee.keywords.items()} | arguments.named.items
            arguments = replace(arguments, named=replace(arguments.named, items=named))
            return self.call(callee.func, arguments.after(*((each,) for each in callee.args)))
        if kind is Function:
            return self.enter(callee, Arguments(is_open=True) if callee.decorators else arguments, None)
        if kind is FunctionType and (function := self.program.function(callee)):
            return self.enter(function, arguments, callee)
        if kind in (FunctionType, _CACHED) and self._is_the_users(inner := vars(callee).get("__wrapped__")):
            # A library's decorator may add arguments.
            return self.call(inner, replace(arguments, is_open=True))
        if kind is Class or issubclass(kind, type):
            return self._construct(callee, arguments)
        if kind not in (Vague, Named, FunctionType) and self._is_the_users(
            getattr(call := only(self.attribute(callee, "__call__")), "function", None)
        ):
            return self.call(call, arguments)
        return self.pass_out(callee, arguments)

    def _method(self, owner: Any, name: str, arguments: Arguments) -> Value:
        is_list = type(owner) is Many
        if not (type(owner) is str or name == "get" or (is_list and name in ("append", "add", "extend"))):
            # Its members, or the arguments, now come and go unseen.
            self.escape(
                (
                    *([owner] if is_list or name in ("values", "items", "copy") else []),
                    *arguments.everything(),
                )
            )
        return operations.method(owner, name, arguments)

    def pass_out(self, callee: Any, arguments: Arguments) -> Value:
        """A call that is not followed."""
        self.escape(arguments.everything())
        return UNKNOWN if type(callee) is Vague else (Made(callee, arguments),)

    def _is_the_users(self, function: Any) -> bool:
        while type(function) is FunctionType:
            if function.__code__.co_filename in self.program.user_code:
                return True
            function = vars(function).get("__wrapped__")
        return type(function) is Function

    def _construct(self, cls: Any, arguments: Arguments) -> Value:
        first = arguments.get(0, "", (Many([]),))
        if cls is str:
            self.use(first, needed=False)
            return operations.compute(str, [first], TEXT)
        if any(cls is each for each in (list, tuple, set)):
            return (Many([members(first)] if arguments.positional else [], is_exact=False),)
        made = Made(cls, arguments)
        constructor = only(self.attribute(made, "__init__"))
        if type(constructor) is not Bound or not self._is_the_users(constructor.function):
            return self.pass_out(cls, arguments)
        self.call(constructor, arguments)
        return (made,)

    def enter(self, function: Function, arguments: Arguments, live: FunctionType | None) -> Value:
        node = function.node
        self.calls += 1
        if node in self._running or len(self._running) >= _DEEPEST or self.calls > _MOST_CALLS:
            self.is_complete = False
            return self.pass_out(Vague.ANYTHING, arguments)
        saved = self.scope, self.line, self.callers, self.doubt, self._returns
        self.callers = self.places if self.line else self.callers
        self.scope, self.line, self._returns = function.scope, node.lineno, []
        self._running.append(node)
        self.scope = function.scope.child(self._parameters(node, arguments, live))
        if isinstance(node, ast.Lambda):
            self._returns.append(self.value(node.body))
        elif self.run(node.body):
            self._returns.append(NONE)
        result = either(self._returns)
        self._running.pop()
        self.scope, self.line, self.callers, self.doubt, self._returns = saved
        return result

    def _parameters(
        self, node: FunctionNode, given: Arguments, live: FunctionType | None
    ) -> dict[str, Value]:
        spec, named = node.args, dict(given.named.items)
        ordered = [each.arg for each in (*spec.posonlyargs, *spec.args)]
        keywords = [each.arg for each in spec.kwonlyargs]
        if live:
            values = dict(zip(ordered[::-1], (live.__defaults__ or ())[::-1], strict=False))
            defaults = {name: (each,) for name, each in (values | (live.__kwdefaults__ or {})).items()}
        else:
            nodes = (
                *zip(ordered[::-1], spec.defaults[::-1], strict=False),
                *zip(keywords, spec.kw_defaults, strict=True),
            )
            defaults = {name: self.value(each) for name, each in nodes if each}
        bound = dict(zip(ordered, given.positional, strict=False))
        for name in (*ordered[len(bound) :], *keywords):
            if name in named:
                bound[name] = named[name]
            elif given.is_open or given.named.is_open:
                bound[name] = UNKNOWN
            else:
                bound[name] = self.omitted(name, defaults.get(name), given, live)
        if spec.vararg:
            rest = given.positional[len(ordered) :]
            bound[spec.vararg.arg] = (Many([*rest, UNKNOWN] if given.is_open else rest, not given.is_open),)
        if spec.kwarg:
            others = {name: each for name, each in named.items() if given.named.role or name not in bound}
            bound[spec.kwarg.arg] = (Table(others, given.named.is_open, given.named.role),)
        return bound

    def omitted(self, name: str, default: Value | None, given: Arguments, live: FunctionType | None) -> Value:
        return default or UNKNOWN

    def undefer(self, deferred: Deferred) -> Value:
        node = deferred.node
        if not deferred.value:
            deferred.value = UNKNOWN
            reader = Walker(self.program)
            reader.walk([node], scope := deferred.scope.child())
            deferred.value = next(iter(scope.names.values()), UNKNOWN)
            # The rest of the module may add to a container.
            if type(only(deferred.value)) is Many:
                only(deferred.value).is_exact = False
            elif type(only(deferred.value)) is Table:
                only(deferred.value).is_open = True
        return deferred.value
