"""Walk statements in the order in which they run, and step into the user's functions."""

from __future__ import annotations

import ast
import functools
import random
from collections.abc import Iterable, Sequence
from dataclasses import replace
from types import FunctionType, MethodType
from typing import Any

from pytest_windtunnel.corpus.source.flow import operations
from pytest_windtunnel.corpus.source.flow.expressions import Expressions
from pytest_windtunnel.corpus.source.flow.program import Program, imported, statements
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
    is_scalar,
    members,
    only,
)

_DEEPEST = 8
_MOST_CALLS = 400
_CATCH_ALL = {
    "Exception",
    "BaseException",
    "KeyError",
    "LookupError",
    "AttributeError",
    "RuntimeError",
    "TypeError",
}
_CACHED = type(functools.cache(print))
_CHOICE = random.Random.choice


class Walker(Expressions):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        # False once some of the user's code was called but not followed.
        self.is_complete = True
        self.calls = 0
        self._returns: list[Value] = []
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

    def run(self, body: Iterable[ast.stmt]) -> bool:
        """Whether the end of the block can be reached."""
        for node in body:
            self.line = node.lineno
            if getattr(self, f"_run_{type(node).__name__}", self._run_other)(node) is False:
                return False
        return True

    def bind(self, target: ast.expr, value: Value) -> None:
        if isinstance(target, ast.Name):
            self.scope.names[target.id] = value
        elif isinstance(target, ast.Tuple | ast.List):
            many = only(value)
            fits = type(many) is Many and many.is_exact and len(many.items) == len(target.elts)
            if not fits:
                self.escape(value)
            for index, each in enumerate(target.elts):
                self.bind(each, many.items[index] if fits else UNKNOWN)
        elif isinstance(target, ast.Starred):
            self.bind(target.value, UNKNOWN)
        elif isinstance(target, ast.Attribute | ast.Subscript):
            self._store(self.value(target.value), target, value)

    def _store(self, owners: Value, target: ast.Attribute | ast.Subscript, value: Value) -> None:
        self.escape(value)
        key = only(self.value(target.slice)) if isinstance(target, ast.Subscript) else target.attr
        for owner in owners:
            if isinstance(target, ast.Attribute) and type(owner) is not Vague:
                self.stored[id(owner), key] = (
                    owner,
                    either([value, UNKNOWN if self.doubt.conditional else ()]),
                )
            elif type(owner) is Table and is_scalar(key):
                owner.items[key] = either([value, owner.items.get(key, ())])
            elif type(owner) is Table:
                owner.is_open = True
            elif type(owner) is Many:
                owner.items, owner.is_exact = [UNKNOWN], False

    def _run_other(self, node: ast.stmt) -> bool:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.expr) and not isinstance(node, ast.Delete):
                self.value(child)
        return not isinstance(node, ast.Raise | ast.Continue | ast.Break)

    def _run_Expr(self, node: ast.Expr) -> None:
        if type(node.value) is not ast.Constant:
            self.value(node.value)

    def _run_Return(self, node: ast.Return) -> bool:
        self._returns.append(self.value(node.value) if node.value else NONE)
        return False

    def _run_Import(self, node: ast.Import | ast.ImportFrom) -> None:
        self.scope.names |= imported(node, self.scope)

    _run_ImportFrom = _run_Import

    def _run_Global(self, node: ast.Global | ast.Nonlocal) -> None:
        scope: Scope | None = self.scope
        while scope:
            scope.names |= {
                name: UNKNOWN for name in node.names if scope is self.scope or name in scope.names
            }
            scope = scope.parent

    _run_Nonlocal = _run_Global

    def _run_Assign(self, node: ast.Assign | ast.AnnAssign) -> None:
        if node.value:
            value = self.value(node.value)
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                self.bind(target, value)

    _run_AnnAssign = _run_Assign

    def _run_AugAssign(self, node: ast.AugAssign) -> None:
        self.bind(node.target, self.value(ast.BinOp(node.target, node.op, node.value)))

    def _run_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        decorators = tuple(each for decorator in node.decorator_list for each in self.value(decorator))
        self.scope.names[node.name] = (Function(node, self.scope, decorators),)

    _run_AsyncFunctionDef = _run_FunctionDef

    def _run_ClassDef(self, node: ast.ClassDef) -> None:
        bases = tuple(each for base in node.bases for each in self.value(base))
        self.scope.names[node.name] = (Class(node, self.scope, bases),)

    def _run_If(self, node: ast.If) -> bool:
        truth, reasons = self.decide(node.test)
        if truth is not None:
            return self.run(node.body if truth else node.orelse)
        return self._branch([node.body, node.orelse], reasons)

    def _run_Match(self, node: ast.Match) -> bool:
        subject = only(self.value(node.subject))
        arms, is_exhaustive = [], False
        for case in node.cases:
            pattern = case.pattern
            for part in ast.walk(pattern):
                if name := getattr(part, "name", None) or getattr(part, "rest", None):
                    self.scope.names[name] = UNKNOWN
            wanted = (
                only(self.value(pattern.value)) if isinstance(pattern, ast.MatchValue) else Vague.ANYTHING
            )
            is_known = is_scalar(subject) and is_scalar(wanted) and self.trusts_conditions
            if not is_exhaustive and (not is_known or subject == wanted):
                arms.append(case.body)
                is_default = isinstance(pattern, ast.MatchAs) and not pattern.pattern
                is_exhaustive = (is_known or is_default) and not case.guard
        return self._branch(arms if is_exhaustive else [*arms, []], {"conditional": True})

    def _branch(self, arms: list[list[ast.stmt]], reasons: dict[str, bool]) -> bool:
        """Runs each from the same start, and merges the names of those that go on."""
        start, ends = self.scope.names, []
        for arm in arms:
            self.scope.names = dict(start)
            with self.doubting(**reasons):
                goes_on = self.run(arm)
            if goes_on:
                ends.append(self.scope.names)
        self.scope.names = {
            name: either([end[name] for end in ends if name in end]) for name in set().union(*ends)
        }
        if any(
            isinstance(each, ast.Return | ast.Continue | ast.Break)
            for arm in arms
            for each in statements(arm)
        ):
            # What follows is the other arm in all but indentation.
            self.doubt = replace(self.doubt, **{name: True for name, holds in reasons.items() if holds})
        return bool(ends)

    def _run_For(self, node: ast.For | ast.AsyncFor | ast.While) -> None:
        # What one turn sets, the next may read.
        for inner in statements(node.body, into_definitions=False):
            for target in getattr(inner, "targets", None) or [getattr(inner, "target", None)]:
                if isinstance(target, ast.Name) and target.id in self.scope.names:
                    self.escape(self.scope.names[target.id])
                    self.scope.names[target.id] = UNKNOWN
        if isinstance(node, ast.While):
            self.decide(node.test)
        else:
            self.bind(node.target, members(self.value(node.iter)))
        self._branch([node.body, []], {"conditional": True})
        self._branch([node.orelse, []], {})

    _run_AsyncFor = _run_While = _run_For

    def _run_With(self, node: ast.With | ast.AsyncWith) -> bool:
        suppresses = False
        for item in node.items:
            value = self.value(item.context_expr)
            suppresses |= "suppress" in _words(getattr(item.context_expr, "func", None))
            if item.optional_vars:
                self.bind(item.optional_vars, value if type(only(value)) is Made else UNKNOWN)
        if suppresses:
            return self._branch([node.body, []], {"caught": True})
        return self.run(node.body)

    _run_AsyncWith = _run_With

    def _run_Try(self, node: ast.Try) -> bool:
        caught = any(
            (not handler.type or _words(handler.type) & _CATCH_ALL)
            and not isinstance(handler.body[-1], ast.Raise)
            for handler in node.handlers
        )
        before = dict(self.scope.names)
        with self.doubting(caught=caught):
            goes_on = self.run(node.body)
            after = self.doubt
        self.doubt = replace(after, caught=self.doubt.caught)
        goes_on = goes_on and self.run(node.orelse)
        for handler in node.handlers:
            names = self.scope.names
            self.scope.names = {**before, **names, handler.name or "": UNKNOWN}
            with self.doubting(conditional=True, caught=True):
                recovers = self.run(handler.body)
            # A fallback import is for another version.
            if recovers and not _words(handler.type) & {"ImportError", "ModuleNotFoundError"}:
                names = {
                    name: either([value, names.get(name, ())]) for name, value in self.scope.names.items()
                }
            self.scope.names, goes_on = names, goes_on or recovers
        return self.run(node.finalbody) and goes_on

    _run_TryStar = _run_Try


def _words(node: ast.AST | None) -> set[str]:
    return (
        {getattr(each, "id", None) or getattr(each, "attr", "") for each in ast.walk(node)} if node else set()
    )
