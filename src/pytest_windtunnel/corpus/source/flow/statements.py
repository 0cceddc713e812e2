"""Walk statements in the order in which they run."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from dataclasses import replace

from pytest_windtunnel.corpus.source.flow.expressions import Expressions
from pytest_windtunnel.corpus.source.flow.program import Program, imported, statements
from pytest_windtunnel.corpus.source.flow.values import (
    NONE,
    UNKNOWN,
    Class,
    Function,
    Made,
    Many,
    Scope,
    Table,
    Vague,
    Value,
    either,
    is_scalar,
    members,
    only,
)

_CATCH_ALL = {
    "Exception",
    "BaseException",
    "KeyError",
    "LookupError",
    "AttributeError",
    "RuntimeError",
    "TypeError",
}


class Statements(Expressions):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self._returns: list[Value] = []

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
        self.rebound.update(node.names)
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
