"""Follow a module's source as an import would run it, resolving names through imports and assignments."""

from __future__ import annotations

import ast
from collections import ChainMap
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_windtunnel.corpus.source import vocabulary

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_MAPPING = ("partial", "override", "expand", "expand_kwargs")


class Body(NamedTuple):
    node: _Function
    scope: ChainMap[str, Value]
    kind: str


class Value(NamedTuple):
    """What is known of an expression."""

    name: str | None = None
    body: Body | None = None
    # The name and the call that make it differ from parse to parse.
    varies: tuple[str, ast.Call] | None = None
    # Only some member varies, so taking one out proves nothing.
    is_container: bool = False
    is_dag: bool = False


class Varying(NamedTuple):
    line: int
    owner: str
    argument: str
    name: str
    source: ast.Call


@dataclass
class Trace:
    calls: list[tuple[str, ast.Call]] = field(default_factory=list)
    varying: list[Varying] = field(default_factory=list)


_UNKNOWN = Value()


def trace(tree: ast.Module, task_lines: Collection[int | None] = ()) -> Trace:
    """`task_lines` are the lines on which the real parse made a task."""
    walker = _Walker(task_lines)
    walker.run(tree.body)
    return walker.found


class _Walker:
    def __init__(self, task_lines: Collection[int | None]) -> None:
        self.found = Trace()
        self._task_lines = task_lines
        self._scope: ChainMap[str, Value] = ChainMap()
        self._followed: set[_Function] = set()
        self._in_dag = self._in_helper = self._seeded = False

    def run(self, statements: Iterable[ast.stmt]) -> None:
        for node in statements:
            if self._in_helper and isinstance(node, ast.If | ast.Match):
                # A helper's arguments choose its branch, so what lies behind one is not certain to run.
                if any(isinstance(inner, ast.Return | ast.Raise) for inner in ast.walk(node)):
                    return
                continue
            getattr(self, f"_run_{type(node).__name__}", self._run_children)(node)

    def _run_children(self, node: ast.AST) -> None:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.expr):
                self.value(child)
            elif isinstance(child, ast.stmt):
                self.run([child])
            else:
                self._run_children(child)

    def _run_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            top = alias.name.partition(".")[0]
            self._scope[alias.asname or top] = Value(alias.name if alias.asname else top)

    def _run_ImportFrom(self, node: ast.ImportFrom) -> None:
        for alias in node.names:
            self._scope[alias.asname or alias.name] = Value(
                None if node.level else f"{node.module}.{alias.name}"
            )

    def _run_Assign(self, node: ast.Assign) -> None:
        value = self.value(node.value)
        for target in node.targets:
            self._bind(target, value)

    def _run_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self._bind(node.target, self.value(node.value))

    def _run_If(self, node: ast.If) -> None:
        self.value(node.test)
        truth = self._truth(node.test)
        self.run([*(() if truth is False else node.body), *(() if truth else node.orelse)])

    def _run_Try(self, node: ast.Try) -> None:
        self.run(node.body)
        # A fallback such as `requests = None` must not hide what the body bound.
        bound = dict(self._scope.maps[0])
        for handler in () if self._in_helper else node.handlers:
            self.run(handler.body)
        self._scope.update(bound)
        self.run([*node.orelse, *node.finalbody])

    def _run_With(self, node: ast.With) -> None:
        outer = self._in_dag
        for item in node.items:
            value = self.value(item.context_expr)
            self._in_dag |= value.is_dag
            if item.optional_vars:
                self._bind(item.optional_vars, value)
        self.run(node.body)
        self._in_dag = outer

    def _run_FunctionDef(self, node: _Function) -> None:
        kinds = {vocabulary.decorator_kind(self.value(decorator).name) for decorator in node.decorator_list}
        kind = next((kind for kind in ("task", "dag", "group", "unknown") if kind in kinds), "plain")
        self._run_defaults(node.args)
        self._scope[node.name] = Value(body=Body(node, self._scope, kind))

    _run_AsyncFunctionDef = _run_FunctionDef

    def _run_ClassDef(self, node: ast.ClassDef) -> None:
        for expression in (*node.decorator_list, *node.bases, *(keyword.value for keyword in node.keywords)):
            self.value(expression)
        outer, self._scope = self._scope, self._scope.new_child()
        self.run(node.body)
        constructor = self._scope.maps[0].get("__init__", _UNKNOWN).body
        self._scope = outer
        self._scope[node.name] = Value(body=constructor and constructor._replace(scope=outer))

    def _run_defaults(self, arguments: ast.arguments) -> None:
        for default in (*arguments.defaults, *arguments.kw_defaults):
            if default:
                self.value(default)

    def _bind(self, target: ast.expr, value: Value) -> None:
        if isinstance(target, ast.Name):
            self._scope[target.id] = value
            return
        if isinstance(target, ast.Subscript) and isinstance(target.value, ast.Name):
            # The member that varied may be the one being replaced.
            self._scope[target.value.id] = _UNKNOWN
        self.value(target)

    def _truth(self, test: ast.expr) -> bool | None:
        """What a condition is during a parse, if that is certain."""
        if isinstance(test, ast.Constant):
            return bool(test.value)
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            return None if (inner := self._truth(test.operand)) is None else not inner
        if isinstance(test, ast.BoolOp):
            decisive = isinstance(test.op, ast.Or)
            return decisive if decisive in map(self._truth, test.values) else None
        if isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Eq | ast.NotEq | ast.Is):
            sides = {
                getattr(side, "id", None) or getattr(side, "value", None)
                for side in (test.left, *test.comparators)
            }
            return isinstance(test.ops[0], ast.NotEq) if sides == {"__name__", "__main__"} else None
        if isinstance(test, ast.Name | ast.Attribute) and (self.value(test).name or "").endswith(
            ".TYPE_CHECKING"
        ):
            return False
        return None

    def value(self, node: ast.expr) -> Value:
        if isinstance(node, ast.Constant):
            return _UNKNOWN
        if isinstance(node, ast.Name):
            if not isinstance(node.ctx, ast.Load):
                self._scope[node.id] = _UNKNOWN
            return self._scope.get(node.id, _UNKNOWN)
        if isinstance(node, ast.Attribute):
            base = self.value(node.value)
            body = base.body if node.attr in _MAPPING else None
            return Value(
                base.name and f"{base.name}.{node.attr}", body, None if base.is_container else base.varies
            )
        if isinstance(node, ast.Call):
            return self._call(node)
        if isinstance(node, ast.Lambda):
            self._run_defaults(node.args)
            return _UNKNOWN
        if isinstance(node, ast.NamedExpr):
            self._bind(node.target, value := self.value(node.value))
            return value
        if isinstance(node, ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp):
            return self._comprehension(node)
        return self._compound(node)

    def _comprehension(self, node: ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp) -> Value:
        outer, self._scope = self._scope, self._scope.new_child()
        for generator in node.generators:
            for part in (generator.iter, generator.target, *generator.ifs):
                self.value(part)
        value = self._compound(node)
        self._scope = outer
        return value._replace(is_container=True)

    def _compound(self, node: ast.expr) -> Value:
        parts = [self.value(child) for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
        if isinstance(node, ast.Compare) or (isinstance(node, ast.Subscript) and parts[0].is_container):
            return _UNKNOWN
        if isinstance(node, ast.IfExp):
            del parts[0]
        varying = next((part for part in parts if part.varies), _UNKNOWN)
        is_container = isinstance(node, ast.Dict | ast.List | ast.Tuple | ast.Set) or varying.is_container
        return Value(varies=varying.varies, is_container=is_container)

    def _call(self, node: ast.Call) -> Value:
        callee = self.value(node.func)
        arguments = [
            (f"argument {number}", each, self.value(each)) for number, each in enumerate(node.args, 1)
        ]
        arguments += [(each.arg or "**kwargs", each.value, self.value(each.value)) for each in node.keywords]
        if callee.name:
            self.found.calls.append((callee.name, node))
            self._seeded |= callee.name == "random.seed" and bool(node.args)
        made = callee.name and f"{callee.name}()"
        is_dag = vocabulary.makes_dag(callee.name)
        if is_dag or self._makes_task(node, callee, [value for _, _, value in arguments]):
            self.found.varying += [
                Varying(expression.lineno, "Dag" if is_dag else "task", argument, *value.varies)
                for argument, expression, value in arguments
                if value.varies and argument not in vocabulary.NEVER_SERIALIZED
            ]
        if callee.body:
            if getattr(node.func, "attr", None) in ("partial", "override"):
                return Value(body=callee.body)
            self._follow(callee.body)
        if callee.name and vocabulary.varies(callee.name, node, seeded=self._seeded):
            return Value(varies=(callee.name, node))
        varies = callee.varies
        if not varies and vocabulary.passes_variation_on(callee.name, node.func):
            varies = next((value.varies for _, _, value in arguments if value.varies), None)
        return Value(made, None, varies, getattr(node.func, "id", "") in ("dict", "list", "tuple"), is_dag)

    def _makes_task(self, node: ast.Call, callee: Value, arguments: list[Value]) -> bool:
        if vocabulary.is_named_like_task(node.func) or (callee.body and callee.body.kind == "task"):
            return True
        if callee.body or vocabulary.passes_variation_on(callee.name, node.func):
            return False
        named = any(keyword.arg == "task_id" for keyword in node.keywords)
        if any(value.is_dag for value in arguments):
            return named or node.lineno in self._task_lines
        return self._in_dag and (named or node.lineno in self._task_lines)

    def _follow(self, body: Body) -> None:
        node = body.node
        if (
            body.kind in ("task", "unknown")
            or node in self._followed
            or isinstance(node, ast.AsyncFunctionDef)
        ):
            return
        self._followed.add(node)
        if body.kind == "plain" and any(
            isinstance(inner, ast.Yield | ast.YieldFrom) for inner in ast.walk(node)
        ):
            return
        outer = self._scope, self._in_dag, self._in_helper
        parameters = (each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg))
        self._scope = body.scope.new_child(dict.fromkeys(parameters, _UNKNOWN))
        self._in_helper = body.kind == "plain"
        self._in_dag |= not self._in_helper
        self.run(node.body)
        self._scope, self._in_dag, self._in_helper = outer
