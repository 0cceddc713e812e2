"""The one interpreter. It follows source through the user's helpers and constants, and runs none of it."""

from __future__ import annotations

import ast
import builtins
import functools
import random
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from types import FunctionType, MethodType, ModuleType
from typing import Any

from pytest_windtunnel.analysis import operations
from pytest_windtunnel.analysis.program import Program, imported, live_attribute, module_name, statements
from pytest_windtunnel.analysis.values import (
    NONE,
    TEXT,
    UNKNOWN,
    Arguments,
    Bound,
    Class,
    Deferred,
    Doubt,
    Function,
    FunctionNode,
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
    flattened,
    is_scalar,
    is_text,
    members,
    only,
)

_DEEPEST = 8
_MOST_CALLS = 400
_CACHED = type(functools.cache(print))
_CHOICE = random.Random.choice
_CONTAINERS = (Many, Table, dict, list, tuple, set, frozenset)
# What a read of something that the context lacks may raise.
_ERRORS = (KeyError, AttributeError, RuntimeError, TypeError)
# A name in a condition which asks what is installed.
_ABOUT_VERSIONS = re.compile(
    r"(?i)(.*_)?(version|airflow\d?|hasattr|find_spec|platform|has_\w+|available|installed)(_.*)?"
)
_Comprehension = ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp


class _Doubting:
    """A walk's doubt for the length of a `with` block. A generator would slow the whole walk by a tenth."""

    def __init__(self, walk: Interpreter, doubt: Doubt) -> None:
        self._walk, self._before, walk.doubt = walk, walk.doubt, doubt

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self._walk.doubt = self._before


class Interpreter:
    """Walks statements in the order in which they run, and keeps for each value the things that it may be.

    `walk` starts at a block and `call` at a function. Calls into the user's code are followed with their arguments
    bound. A subclass watches by overriding `call`, `attribute`, `item`, `use` and `escape`, and finds in `places`
    and `doubt` where the walk stands and how sure it is to get there.
    """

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
        # False once some of the user's code was called but not followed.
        self.is_complete = True
        self.calls = 0
        self._running: list[FunctionNode] = []
        self._returns: list[Value] = []

    def escape(self, value: Value) -> None:
        """The value goes where it cannot be followed."""

    def use(self, value: Value, *, needed: bool) -> None:
        """The value is formatted, or is `needed` as an operand."""

    @property
    def places(self) -> Places:
        return ((self.scope.path, self.line), *self.callers)

    def doubting(self, **reasons: bool) -> _Doubting:
        return _Doubting(self, self.doubt.adding(reasons))

    def value(self, node: ast.expr) -> Value:
        return _handler(type(self), "_value_", type(node))(self, node)

    def truth(self, value: Value) -> bool | None:
        truths = {
            bool(choice) if is_scalar(choice) else choice is Vague.SOMETHING or None for choice in value
        }
        return truths.pop() if len(truths) == 1 and self.trusts_conditions else None

    def condition(self, test: ast.expr) -> bool | None:
        if type(test) is ast.UnaryOp and type(test.op) is ast.Not:
            return None if (truth := self.condition(test.operand)) is None else not truth
        if type(test) is not ast.BoolOp:
            return self.truth(self.value(test))
        decisive = isinstance(test.op, ast.Or)
        truth = not decisive
        with self.doubting():
            for operand in test.values:
                if (own := self.condition(operand)) is decisive:
                    return decisive
                if own is None:
                    truth = None
                    self._doubt_after(operand)
        return truth

    def _doubt_after(self, operand: ast.expr) -> None:
        """For what follows an undecided operand of `and` or `or`."""
        self.doubt = self.doubt._replace(
            conditional=True, caught=True, muted=self.doubt.muted or _asks_version(operand)
        )

    def decide(self, test: ast.expr) -> tuple[bool | None, dict[str, bool]]:
        """A condition's truth if it is known, and the doubt that it casts on what it guards."""
        if (truth := self.condition(test)) is not None:
            return truth, {}
        for node in ast.walk(test):
            # The condition may rule out some of the things that a variable can hold.
            if type(node) is ast.Name and (known := self.scope.names.get(node.id)):
                is_record = len(known) > 1 and any(type(choice) in _CONTAINERS for choice in known)
                blurred = (TEXT if is_text(choice) else (choice,) for choice in known)
                if is_record:
                    self.escape(known)
                self.scope.names[node.id] = UNKNOWN if is_record else either(blurred)
        return None, {"conditional": True, "branched": True, "muted": _asks_version(test)}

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
        return (vars(builtins)[name],) if name in vars(builtins) else self.undefined(name)

    def undefined(self, name: str) -> Value:
        """For a name that the walk has seen nothing bind."""
        return UNKNOWN

    def resolved(self, value: Value) -> Value:
        found = tuple(
            self.program.resolve(choice.name) if type(choice) is Named else choice for choice in value
        )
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
            return self.resolved((Named(f"{module_name(owner)}.{name}"),))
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
        return next((member for member in inherited if member is not Vague.ANYTHING), Vague.ANYTHING)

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
        return operations.compute(lambda *texts: "".join(map(str, texts)), parts, TEXT)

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
                if isinstance(node, ast.DictComp):
                    self.value(node.key)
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
                    found.append(
                        tuple(choice for choice in value if self.truth((choice,)) is not (not decisive))
                    )
                    self._doubt_after(operand)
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
        # In a loop, since generated code may add up more terms than the stack has room for.
        chain = [node]
        while type(inner := chain[-1].left) is ast.BinOp:
            chain.append(inner)
        result = self.value(chain[-1].left)
        for step in reversed(chain):
            left, right = result, self.value(step.right)
            self.use((*left, *right), needed=not isinstance(step.op, ast.Mod))
            result = (
                right if isinstance(step.op, ast.RShift | ast.LShift) else self.combine(step.op, left, right)
            )
            if result[0] is Vague.ANYTHING:
                self.escape((*left, *right))
        return result

    def _value_Call(self, node: ast.Call) -> Value:
        callees, arguments = self.value(node.func), Arguments()
        for argument in node.args:
            value = self.value(argument.value if type(argument) is ast.Starred else argument)
            if type(argument) is not ast.Starred and not arguments.is_open:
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

    def run(self, body: Iterable[ast.stmt]) -> bool:
        """Whether the end of the block can be reached."""
        for node in body:
            self.line = node.lineno
            if _handler(type(self), "_run_", type(node))(self, node) is False:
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
            for index, element in enumerate(target.elts):
                self.bind(element, many.items[index] if fits else UNKNOWN)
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
                is_replaced = len(owners) == 1 and not self.doubt.conditional
                owner.items[key] = either([value, () if is_replaced else owner.items.get(key, ())])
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
        decorators = tuple(choice for decorator in node.decorator_list for choice in self.value(decorator))
        self.scope.names[node.name] = (Function(node, self.scope, decorators),)

    _run_AsyncFunctionDef = _run_FunctionDef

    def _run_ClassDef(self, node: ast.ClassDef) -> None:
        bases = tuple(choice for base in node.bases for choice in self.value(base))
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
        return self._branch(arms if is_exhaustive else [*arms, []], {"conditional": True, "branched": True})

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
            name: _merged([end[name] for end in ends if name in end]) for name in set().union(*ends)
        }
        if any(
            isinstance(statement, ast.Return | ast.Continue | ast.Break)
            for arm in arms
            for statement in statements(arm)
        ):
            # What follows is the other arm in all but indentation.
            self.doubt = self.doubt.adding(reasons)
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
            outer, self.doubt = self.doubt, self.doubt._replace(swallowed=(BaseException,))
            goes_on = self._branch([node.body, []], {"caught": True})
            self.doubt = self.doubt._replace(swallowed=outer.swallowed)
            return goes_on
        return self.run(node.body)

    _run_AsyncWith = _run_With

    def _run_Try(self, node: ast.Try) -> bool:
        swallowed = [
            _as_exception(handled)
            for handler in node.handlers
            if not isinstance(handler.body[-1], ast.Raise)
            for handled in (flattened(self.value(handler.type)) if handler.type else [BaseException])
        ]
        before, outer = dict(self.scope.names), self.doubt
        caught = outer.caught or any(issubclass(error, tuple(swallowed)) for error in _ERRORS)
        self.doubt = outer._replace(caught=caught, swallowed=(*outer.swallowed, *swallowed))
        goes_on = self.run(node.body)
        self.doubt = self.doubt._replace(caught=outer.caught, swallowed=outer.swallowed)
        goes_on = goes_on and self.run(node.orelse)
        for handler in node.handlers:
            names = self.scope.names
            self.scope.names = {**before, **names, handler.name or "": UNKNOWN}
            # A fallback import is for another version.
            is_fallback = bool(_words(handler.type) & {"ImportError", "ModuleNotFoundError"})
            with self.doubting(conditional=True, branched=True, caught=True, muted=is_fallback):
                recovers = self.run(handler.body)
            if recovers and not is_fallback:
                names = {
                    name: either([value, names.get(name, ())]) for name, value in self.scope.names.items()
                }
            self.scope.names, goes_on = names, goes_on or recovers
        return self.run(node.finalbody) and goes_on

    _run_TryStar = _run_Try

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
            named = {name: (given,) for name, given in callee.keywords.items()} | arguments.named.items
            arguments = replace(arguments, named=replace(arguments.named, items=named))
            return self.call(callee.func, arguments.after(*((given,) for given in callee.args)))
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
        return UNKNOWN if type(callee) is Vague else (Made(callee, arguments, self.places),)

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
        if any(cls is kind for kind in (list, tuple, set)):
            return (Many([members(first)] if arguments.positional else [], is_exact=False),)
        made = Made(cls, arguments, self.places)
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
        ordered = [parameter.arg for parameter in (*spec.posonlyargs, *spec.args)]
        keywords = [parameter.arg for parameter in spec.kwonlyargs]
        if live:
            values = dict(zip(ordered[::-1], (live.__defaults__ or ())[::-1], strict=False))
            defaults = {name: (default,) for name, default in (values | (live.__kwdefaults__ or {})).items()}
        else:
            nodes = (
                *zip(ordered[::-1], spec.defaults[::-1], strict=False),
                *zip(keywords, spec.kw_defaults, strict=True),
            )
            defaults = {name: self.value(default) for name, default in nodes if default}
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
            others = {name: value for name, value in named.items() if given.named.role or name not in bound}
            bound[spec.kwarg.arg] = (Table(others, given.named.is_open, given.named.role),)
        return bound

    def omitted(self, name: str, default: Value | None, given: Arguments, live: FunctionType | None) -> Value:
        return default or UNKNOWN

    def undefer(self, deferred: Deferred) -> Value:
        node = deferred.node
        if not deferred.value:
            deferred.value = UNKNOWN
            reader = Interpreter(self.program)
            reader.walk([node], scope := deferred.scope.child())
            deferred.value = next(iter(scope.names.values()), UNKNOWN)
            # The rest of the module may add to a container.
            if type(only(deferred.value)) is Many:
                only(deferred.value).is_exact = False
            elif type(only(deferred.value)) is Table:
                only(deferred.value).is_open = True
        return deferred.value


def _find_handler(walker: type, prefix: str, node: type) -> Any:
    return getattr(walker, prefix + node.__name__, None) or getattr(walker, f"{prefix}other")


_handler: Callable[[type, str, type], Any] = functools.cache(_find_handler)


def _merged(values: list[Value]) -> Value:
    # Most names are as they were before the branch.
    return values[0] if values[0] is values[-1] and len(values) < 3 else either(values)


def _as_exception(handled: Any) -> type:
    """The class that an `except` names. One of a library that is not loaded catches none of Python's own errors."""
    if type(handled) in (Named, Class):
        return Warning
    return handled if issubclass(type(handled), type) else BaseException


@functools.cache
def _asks_version(test: ast.expr) -> bool:
    return any(map(_ABOUT_VERSIONS.fullmatch, _words(test)))


def _words(node: ast.AST | None) -> set[str]:
    return (
        {getattr(inner, "id", None) or getattr(inner, "attr", "") for inner in ast.walk(node)}
        if node
        else set()
    )
