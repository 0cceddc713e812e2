"""Evaluate expressions as far as they can be known. Subclasses add calls and statements."""

from __future__ import annotations

import ast
import builtins
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

from pytest_windtunnel.corpus.source.flow import operations
from pytest_windtunnel.corpus.source.flow.program import Program, live_attribute
from pytest_windtunnel.corpus.source.flow.values import (
    TEXT,
    UNKNOWN,
    Arguments,
    Bound,
    Class,
    Deferred,
    Function,
    Made,
    Many,
    Method,
    Named,
    Places,
    Scope,
    Table,
    Vague,
    Value,
    either,
    is_scalar,
    is_text,
    members,
    only,
)

_CONTAINERS = (Many, Table, dict, list, tuple, set, frozenset)
_Comprehension = ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp


@dataclass(frozen=True)
class Doubt:
    """Why the code at hand may not run, or may not fail."""

    conditional: bool = False
    # An exception would be caught.
    caught: bool = False
    # It may be meant for another version of Airflow, or never be called.
    muted: bool = False


class Expressions:
    # Whether a condition that is known here may be assumed to be the same in production.
    trusts_conditions = True

    def __init__(self, program: Program) -> None:
        self.program = program
        self.scope = Scope("")
        self.line = 0
        self.callers: Places = ()
        self.doubt = Doubt()
        # Names that some function has declared `global` or `nonlocal`.
        self.rebound: set[str] = set()
        # Attributes that the code has set, by the object's id and the name.
        self.stored: dict[tuple[int, str], tuple[object, Value]] = {}

    def call(self, callee: Any, arguments: Arguments) -> Value:
        raise NotImplementedError

    def bind(self, target: ast.expr, value: Value) -> None:
        raise NotImplementedError

    def undefer(self, deferred: Deferred) -> Value:
        raise NotImplementedError

    def escape(self, value: Value) -> None:
        """The value goes where it cannot be followed."""

    def use(self, value: Value, *, needed: bool) -> None:
        """The value is formatted, or is `needed` as an operand."""

    @property
    def places(self) -> Places:
        return ((self.scope.path, self.line), *self.callers)

    @contextmanager
    def doubting(self, **reasons: bool) -> Iterator[None]:
        before = self.doubt
        self.doubt = replace(before, **{name: True for name, holds in reasons.items() if holds})
        try:
            yield
        finally:
            self.doubt = before

    def value(self, node: ast.expr) -> Value:
        return getattr(self, f"_value_{type(node).__name__}", self._value_other)(node)

    def truth(self, value: Value) -> bool | None:
        truths = {bool(each) if is_scalar(each) else None for each in value}
        return truths.pop() if len(truths) == 1 and self.trusts_conditions else None

    def decide(self, test: ast.expr) -> tuple[bool | None, dict[str, bool]]:
        """A condition's truth if it is known, and the doubt that it casts on what it guards."""
        if (truth := self.truth(self.value(test))) is not None:
            return truth, {}
        words = []
        for node in ast.walk(test):
            words.append(getattr(node, "id", None) or getattr(node, "attr", ""))
            # The condition may rule out some of the strings that a variable can hold.
            if type(node) is ast.Name and any(map(is_text, known := self.scope.names.get(node.id, ()))):
                self.scope.names[node.id] = either(TEXT if is_text(each) else (each,) for each in known)
        text = " ".join(words).lower()
        return None, {"conditional": True, "muted": any(w in text for w in ("version", "airflow", "hasattr"))}

    def lookup(self, name: str) -> Value:
        scope: Scope | None = self.scope
        while scope:
            if name in scope.names:
                return self.resolved(scope.names[name])
            if name in scope.live:
                return UNKNOWN if name in self.rebound else (scope.live[name],)
            for star in scope.stars:
                if type(found := self.program.resolve(f"{star}.{name}")) is not Named:
                    return self.resolved((found,))
            scope = scope.parent
        return (vars(builtins).get(name, Vague.ANYTHING),)

    def resolved(self, value: Value) -> Value:
        found = tuple(self.program.resolve(each.name) if type(each) is Named else each for each in value)
        return self.undefer(found[0]) if type(only(found)) is Deferred else found

    def attribute(self, owner: Any, name: str) -> Value:
        kind = type(owner)
        if stored := self.stored.get((id(owner), name)):
            return stored[1]
        if kind in _CONTAINERS or is_text(owner) or owner is Vague.TEXT:
            return (Method(owner, name),)
        if kind is Named or issubclass(kind, ModuleType):
            return self.resolved((Named(f"{owner.name if kind is Named else owner.__name__}.{name}"),))
        if kind is Scope:
            stem = os.path.basename(owner.path).removesuffix(".py")
            parts = [owner.package, stem if stem != "__init__" else "", name]
            return self.resolved((Named(".".join(filter(None, parts))),))
        if kind is Made:
            return (self._member(owner.maker, name, owner),)
        if kind is Class:
            return (self._member(owner, name, None),)
        if kind in (Vague, Function, Bound, Method) or is_scalar(owner):
            return UNKNOWN
        return (live_attribute(owner, name),)

    def _member(self, cls: Any, name: str, instance: Made | None) -> Any:
        if type(cls) is Named:
            return Named(f"{cls.name}.{name}")
        if type(cls) is not Class:
            return live_attribute(cls, name, instance) if issubclass(type(cls), type) else Vague.ANYTHING
        for node in cls.node.body:
            if isinstance(node, ast.FunctionDef) and node.name == name:
                function, kinds = (
                    Function(node, cls.scope),
                    {getattr(d, "id", "") for d in node.decorator_list},
                )
                if "classmethod" in kinds:
                    return Bound(function, cls)
                if "property" in kinds:
                    return Vague.ANYTHING
                return Bound(function, instance) if instance and "staticmethod" not in kinds else function
        inherited = (self._member(base, name, instance) for base in cls.bases)
        return next((each for each in inherited if each is not Vague.ANYTHING), Vague.ANYTHING)

    def item(self, owner: Any, key: Value) -> Value:
        return operations.item(owner, key)

    def _value_other(self, node: ast.expr) -> Value:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.expr):
                self.escape(self.value(child))
        return UNKNOWN

    def _value_Constant(self, node: ast.Constant) -> Value:
        return (node.value,)

    def _value_Name(self, node: ast.Name) -> Value:
        return self.lookup(node.id)

    def _value_Attribute(self, node: ast.Attribute) -> Value:
        owners = self.value(node.value)
        self.line = node.end_lineno or node.lineno
        return either([self.attribute(owner, node.attr) for owner in owners])

    def _value_Subscript(self, node: ast.Subscript) -> Value:
        owners, key = self.value(node.value), self.value(node.slice)
        self.line = node.lineno
        self.use(owners, needed=True)
        if type(node.slice) is ast.Slice:
            self.escape(owners)
            return UNKNOWN
        return either([self.item(owner, key) for owner in owners])

    def _value_Await(self, node: ast.Await) -> Value:
        return self.value(node.value)

    def _value_NamedExpr(self, node: ast.NamedExpr) -> Value:
        self.bind(node.target, value := self.value(node.value))
        return value

    def _value_Lambda(self, node: ast.Lambda) -> Value:
        return (Function(node, self.scope),)

    def _value_JoinedStr(self, node: ast.JoinedStr) -> Value:
        parts = [self.value(part) for part in node.values]
        return operations.compute(lambda *each: "".join(map(str, each)), parts, TEXT)

    def _value_FormattedValue(self, node: ast.FormattedValue) -> Value:
        self.use(value := self.value(node.value), needed=node.format_spec is not None)
        return TEXT if node.format_spec or node.conversion != -1 else value

    def _value_List(self, node: ast.List | ast.Tuple | ast.Set) -> Value:
        items = [members(self.value(e.value)) if type(e) is ast.Starred else self.value(e) for e in node.elts]
        return (Many(items, is_exact=ast.Starred not in map(type, node.elts)),)

    _value_Tuple = _value_Set = _value_List

    def _value_Dict(self, node: ast.Dict) -> Value:
        table = Table({})
        for key_node, value_node in zip(node.keys, node.values, strict=True):
            key, value = only(self.value(key_node)) if key_node else None, self.value(value_node)
            if key_node is None:
                self.spread(table, value)
            elif is_scalar(key):
                table.items[key] = value  # type: ignore[index]
            else:
                table.is_open = True
                self.escape(value)
        return (table,)

    def spread(self, table: Table, value: Value) -> None:
        source = only(value)
        if type(source) is Table:
            table.items |= source.items
            table.is_open |= source.is_open
            table.role = source.role if source.role == "context" else table.role
        else:
            table.is_open = True
            self.escape(value)

    def _value_ListComp(self, node: _Comprehension) -> Value:
        outer, self.scope = self.scope, self.scope.child()
        with self.doubting(conditional=True):
            for generator in node.generators:
                self.bind(generator.target, members(self.value(generator.iter)))
                if any(self.decide(test)[0] is False for test in generator.ifs):
                    made: Value = ()
                    break
            else:
                made = self.value(node.value if isinstance(node, ast.DictComp) else node.elt)
        self.scope = outer
        if isinstance(node, ast.DictComp):
            self.escape(made)
            return UNKNOWN
        return (Many([made] if made else [], is_exact=False),)

    _value_SetComp = _value_GeneratorExp = _value_DictComp = _value_ListComp

    def _value_IfExp(self, node: ast.IfExp) -> Value:
        truth, reasons = self.decide(node.test)
        arms = [node.body, node.orelse] if truth is None else [node.body if truth else node.orelse]
        with self.doubting(**reasons):
            return either([self.value(arm) for arm in arms])

    def _value_BoolOp(self, node: ast.BoolOp) -> Value:
        decisive = isinstance(node.op, ast.Or)
        found: list[Value] = []
        with self.doubting():
            for operand in node.values[:-1]:
                value = self.value(operand)
                if self.truth(value) is decisive:
                    return (decisive,) if found else value
                if self.truth(value) is None:
                    found.append(tuple(each for each in value if self.truth((each,)) is not (not decisive)))
                    self.doubt = replace(self.doubt, conditional=True, caught=True)
            return either([*found, self.value(node.values[-1])])

    def _value_UnaryOp(self, node: ast.UnaryOp) -> Value:
        value = self.value(node.operand)
        if isinstance(node.op, ast.Not):
            return UNKNOWN if (truth := self.truth(value)) is None else (not truth,)
        return operations.compute(lambda x: -x, [value]) if isinstance(node.op, ast.USub) else UNKNOWN

    def _value_Compare(self, node: ast.Compare) -> Value:
        left, *rights = (self.value(side) for side in (node.left, *node.comparators))
        return self.compare(node.ops[0], left, rights[0]) if len(rights) == 1 else UNKNOWN

    def compare(self, kind: ast.cmpop, left: Value, right: Value) -> Value:
        return operations.compare(kind, left, right)

    def combine(self, kind: ast.operator, left: Value, right: Value) -> Value:
        return operations.combine(kind, left, right)

    def _value_BinOp(self, node: ast.BinOp) -> Value:
        left, right = self.value(node.left), self.value(node.right)
        self.use((*left, *right), needed=not isinstance(node.op, ast.Mod))
        if isinstance(node.op, ast.RShift | ast.LShift):
            return right
        if (result := self.combine(node.op, left, right))[0] is Vague.ANYTHING:
            self.escape((*left, *right))
        return result

    def _value_Call(self, node: ast.Call) -> Value:
        callees, arguments = self.value(node.func), Arguments()
        for each in node.args:
            value = self.value(each.value if type(each) is ast.Starred else each)
            if type(each) is not ast.Starred and not arguments.is_open:
                arguments.positional.append(value)
            elif type(many := only(value)) is Many and many.is_exact and not arguments.is_open:
                arguments.positional += many.items
            else:
                arguments.is_open = True
                self.escape(value)
        for keyword in node.keywords:
            if keyword.arg:
                arguments.named.items[keyword.arg] = self.value(keyword.value)
            else:
                self.spread(arguments.named, self.value(keyword.value))
        results = []
        with self.doubting(conditional=len(callees) > 1):
            for callee in callees:
                self.line = node.lineno
                results.append(self.call(callee, arguments))
        return either(results)
