"""What a module does when it is imported: its calls, the Dags and tasks that it builds, and the sets that it walks.

Libraries are known by name alone, so this needs no Airflow.
"""

from __future__ import annotations

import ast
import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType
from typing import TYPE_CHECKING, Any

from pytest_windtunnel.analysis.interpreter import Interpreter
from pytest_windtunnel.analysis.program import Program, first_line, statements
from pytest_windtunnel.analysis.values import (
    UNKNOWN,
    Arguments,
    Class,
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
    is_scalar,
    only,
)

if TYPE_CHECKING:
    from pytest_windtunnel.parsing.parsed_file import ParsedFile

_DAG = re.compile(
    r"airflow\..*\bDAG|cosmos\..*DbtDag|dagfactory\..*(load_yaml_dags|generate_dags)|gusty\..*create_dag"
)
_LIKE_DAG = re.compile(r"(?!airflow\.).*\.(\w*(DAG|Dag)|(build|create|generate|load|make)_(\w+_)?dags?)")
_TASK = re.compile(r"airflow\..*(Operator|Sensor|_TaskDecorator)")
_MAPPING = ("partial", "override", "expand", "expand_kwargs")
# Their result does not follow the order of a set that they are given.
_ORDERLESS = ("sorted", "len", "min", "max", "sum", "any", "all", "set", "frozenset")
# A helper that is called in every line of a generated file is followed only this often.
_MOST_ENTRIES = 3
_LONGEST_ARGUMENT = 80


@dataclass(eq=False)
class Member:
    """An attribute of what a library returned."""

    owner: Any
    name: str


@dataclass(eq=False)
class Computed:
    """The unknown result of arithmetic or of formatting."""

    operands: Value


@dataclass
class Call:
    """A call that the import may make."""

    node: ast.Call
    places: Places
    callee: Any
    # Each with its expression, by "argument 1", by its keyword, or by "**kwargs".
    arguments: list[tuple[str, ast.expr, Value]]
    # False in a helper's branch, which its arguments choose, and in code that nothing is seen to call.
    is_sure: bool
    is_in_dag: bool

    @property
    def name(self) -> str:
        return dotted_name(self.callee)

    @property
    def spelling(self) -> str:
        return _spelling(self.node.func)

    @property
    def literal(self) -> Any:
        """The first argument, if it is written out and fit to show. Further ones are often passwords or defaults."""
        first = self.node.args[0] if self.node.args else None
        value = first.value if isinstance(first, ast.Constant) else None
        return value if "@" not in str(value) and len(repr(value)) <= _LONGEST_ARGUMENT else None

    @property
    def text(self) -> str:
        shown = [] if self.literal is None else [repr(self.literal)]
        return f"{self.spelling}({', '.join([*shown, *['...'][: len(self.arguments) - len(shown)]])})"


class ImportWalker(Interpreter):
    """`walk_module` fills `seen_calls` and the other results. A task's body is never entered."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.seen_calls: dict[ast.Call, Call] = {}
        # Where the first of each was built: "dag", "task", or "maybe" for a library that seems to build Dags.
        self.built: dict[str, Places] = {}
        # The functions under `@dag` whose definition ran.
        self.dag_functions: list[Function] = []
        # What was put to any use beyond a bare statement or an alias: functions, own names, and others' names.
        self.used_functions: dict[FunctionNode, Function] = {}
        self.used_names: set[str] = set()
        self.used_imports: set[str] = set()
        # Whether the order of a set may show, or `hash` or `id` is called.
        self.may_follow_process = False
        self._sets: set[Many] = set()
        self._defined: dict[FunctionNode, Function] = {}
        self._entries: Counter[FunctionNode] = Counter()
        self._idle: set[ast.AST] = set()
        self._orderless: set[ast.AST] = set()
        self._values: dict[ast.AST, Value] = {}
        self._is_in_dag = self._is_in_helper = self._is_guessing = False

    def walk_module(self, path: str, name: str = "") -> None:
        package = name if path.endswith("__init__.py") else name.rpartition(".")[0]
        scope = Scope(path, names={"__name__": (name or Path(path).stem,)}, package=package)
        self.doubt, self.calls = Doubt(), 0
        self.walk(self.program.tree(path).body, scope)
        if name:
            self.program.add_module(name, scope)

    def follow_loose_ends(self, skipped: Collection[tuple[str, int]] = (), *, every: bool = False) -> None:
        """Walks the functions that were handed on, or whose name was read from an unknown object; or `every` one.

        `skipped` holds the files and first lines of those that are known not to run.
        """
        self._is_guessing = True
        with self.doubting(muted=True):
            while loose := [
                function
                for node, function in self._defined.items()
                if not self._entries[node] and (function.scope.path, first_line(node)) not in skipped  # type: ignore[arg-type]
                if (kind := kind_of(function)) != "task" and (kind != "dag" or node in self.used_functions)
                if every or node in self.used_functions or getattr(node, "name", "") in self.used_imports
            ]:
                for function in loose:
                    self.calls = 0
                    self._enter(function, Arguments(is_open=True), None)
        self._is_guessing = False

    def value(self, node: ast.expr) -> Value:
        value = self._values[node] = super().value(node)
        if node not in self._idle:
            self._note_use(node, value)
        return value

    def _note_use(self, node: ast.expr, value: Value) -> None:
        if type(node) is ast.Attribute:
            self.used_imports.add(node.attr)
        for choice in value:
            if type(choice) is Function:
                self.used_functions[choice.node] = choice
            elif type(choice) is Many and choice in self._sets and node not in self._orderless:
                self.may_follow_process = True
            if type(node) is ast.Name and type(choice) is Named:
                self.used_imports.add(choice.name.rpartition(".")[2])
            elif type(node) is ast.Name:
                self.used_names.add(node.id)

    def condition(self, test: ast.expr) -> bool | None:
        # These two hold even where no other condition is trusted.
        if type(test) is ast.Compare and type(test.ops[0]) in (ast.Eq, ast.NotEq, ast.Is):
            sides = [
                getattr(side, "id", None) or getattr(side, "value", None)
                for side in (test.left, *test.comparators)
            ]
            if sides in (["__name__", "__main__"], ["__main__", "__name__"]):
                return type(test.ops[0]) is ast.NotEq
        if getattr(test, "id", None) == "TYPE_CHECKING" or getattr(test, "attr", None) == "TYPE_CHECKING":
            return False
        return super().condition(test)

    def decide(self, test: ast.expr) -> tuple[bool | None, dict[str, bool]]:
        truth, reasons = super().decide(test)
        # Whichever version is installed, the import is the same on every parse.
        return truth, reasons | {"muted": False}

    def attribute(self, owner: Any, name: str) -> Value:
        if type(owner) is Function and name in _MAPPING:
            return (owner,) if name.startswith("expand") else (Method(owner, "same"),)
        if type(owner) in (Member, Computed) or (type(owner) is Made and type(owner.maker) is not Class):
            return (Member(owner, name),)
        return super().attribute(owner, name)

    def item(self, owner: Any, key: Value) -> Value:
        if type(owner) in (Made, Member, Computed):
            return (Computed((owner,)),)
        return super().item(owner, key) if all(map(is_scalar, key)) else UNKNOWN

    def combine(self, kind: ast.operator, left: Value, right: Value) -> Value:
        return _computed(super().combine(kind, left, right), (*left, *right))

    def call(self, callee: Any, arguments: Arguments) -> Value:
        if type(callee) is Method and callee.name == "same":
            return (callee.owner,)
        names, kind = dotted_names(callee), kind_of(callee)
        # `dag(...)` gives a decorator, and that a function whose call builds the Dag.
        is_decorated = type(callee) is Made and not arguments.positional and is_decorator(callee, "dag")
        if is_decorated or kind == "dag" or any(map(_DAG.fullmatch, names)):
            self._build("dag")
        elif kind == "task" or any(map(_TASK.fullmatch, names)):
            self._build("task")
        elif type(callee) is Named and _LIKE_DAG.fullmatch(callee.name):
            self._build("maybe")
        self.may_follow_process |= callee is hash or callee is id
        if callee is set or callee is frozenset:
            given = only(arguments.get(0, "", UNKNOWN))
            return self._as_set(Many(list(given.items) if type(given) is Many else [UNKNOWN], is_exact=False))
        if callee is dict and not arguments.positional:
            return (Table(dict(arguments.named.items), arguments.named.is_open),)
        result = UNKNOWN if kind == "task" else super().call(callee, arguments)
        is_formatting = callee is str or (
            type(callee) is Method and callee.name in ("format", "join", "replace")
        )
        return _computed(result, arguments.everything()) if is_formatting else result

    def enter(self, function: Function, arguments: Arguments, live: FunctionType | None) -> Value:
        node, kind = function.node, kind_of(function)
        if self._entries[node] >= _MOST_ENTRIES or isinstance(node, ast.AsyncFunctionDef):
            return UNKNOWN
        # A generator's body runs only when it is walked, and the user's decorator may do anything.
        is_generator = not isinstance(node, ast.Lambda) and any(
            map(_yields, statements(node.body, into_definitions=False))
        )
        with self.doubting(muted=kind == "unknown" or is_generator or not self._is_sure):
            result = self._enter(function, arguments, live)
        return UNKNOWN if is_generator else result

    def _enter(self, function: Function, arguments: Arguments, live: FunctionType | None) -> Value:
        self._entries[function.node] += 1
        outer = self._is_in_dag, self._is_in_helper, self.doubt
        self._is_in_helper = kind_of(function) not in ("dag", "group")
        self._is_in_dag |= not self._is_in_helper
        self.doubt = self.doubt._replace(branched=False)
        result = super().enter(function, arguments, live)
        self._is_in_dag, self._is_in_helper, self.doubt = outer
        return result

    @property
    def _is_sure(self) -> bool:
        return not self.doubt.muted and not (self._is_in_helper and self.doubt.branched)

    def _build(self, kind: str) -> None:
        if not self._is_guessing:
            self.built.setdefault(kind, self.places)

    def _as_set(self, many: Many) -> Value:
        self._sets.add(many)
        return (many,)

    def _value_Set(self, node: ast.Set) -> Value:  # type: ignore[override]
        return self._as_set(only(super()._value_Set(node)))

    def _value_SetComp(self, node: ast.SetComp) -> Value:  # type: ignore[override]
        return self._as_set(only(super()._value_SetComp(node)))

    def _value_BinOp(self, node: ast.BinOp) -> Value:
        sides = (getattr(getattr(side, "func", None), "attr", None) for side in (node.left, node.right))
        if type(node.op) in (ast.Sub, ast.BitAnd, ast.BitOr, ast.BitXor) and "keys" in sides:
            # The difference of two dictionaries' keys is a set.
            super()._value_BinOp(node)
            return self._as_set(Many([UNKNOWN], is_exact=False))
        return super()._value_BinOp(node)

    def _value_JoinedStr(self, node: ast.JoinedStr) -> Value:
        result = super()._value_JoinedStr(node)
        parts = (part.value for part in node.values if type(part) is ast.FormattedValue)
        return _computed(result, tuple(choice for part in parts for choice in self._values[part]))

    def _value_Compare(self, node: ast.Compare) -> Value:
        self._orderless.update((node.left, *node.comparators))
        return super()._value_Compare(node)

    def _value_Lambda(self, node: ast.Lambda) -> Value:
        return (self._define(Function(node, self.scope)),)

    def _value_Call(self, node: ast.Call) -> Value:
        if getattr(node.func, "id", None) in _ORDERLESS:
            self._orderless.update(node.args)
        is_sure = self._is_sure
        result = super()._value_Call(node)
        if (earlier := self.seen_calls.get(node)) is None or (is_sure and not earlier.is_sure):
            given = [(f"argument {number}", value) for number, value in enumerate(node.args, 1)]
            given += [(keyword.arg or "**kwargs", keyword.value) for keyword in node.keywords]
            arguments = [(label, value, self._values[_unstarred(value)]) for label, value in given]
            places = ((self.scope.path, node.lineno), *self.callers)
            callee = self._values[node.func][0]
            self.seen_calls[node] = Call(node, places, callee, arguments, is_sure, self._is_in_dag)
        return result

    def _run_Expr(self, node: ast.Expr) -> None:
        self._idle.add(node.value)
        super()._run_Expr(node)

    def _run_Assign(self, node: ast.Assign | ast.AnnAssign) -> None:
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        # Operators often list their fields from a set, and Airflow sorts that list.
        if node.value and getattr(targets[0], "id", None) == "template_fields":
            self._orderless.update(ast.walk(node.value))
        elif node.value and all(map(_is_variable, targets)):
            self._idle.add(node.value)
        super()._run_Assign(node)

    _run_AnnAssign = _run_Assign

    def _run_With(self, node: ast.With | ast.AsyncWith) -> bool:
        outer = self._is_in_dag
        for item in node.items:
            maker = getattr(item.context_expr, "func", item.context_expr)
            if type(maker) is ast.Name:
                self._is_in_dag |= any(map(is_dag, self.lookup(maker.id)))
            else:
                self._is_in_dag |= getattr(maker, "attr", None) == "DAG"
        goes_on = super()._run_With(node)
        self._is_in_dag = outer
        return goes_on

    def _run_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        super()._run_FunctionDef(node)
        function = self._define(self.scope.names[node.name][0])
        if any(is_decorator(decorator, "asset") for decorator in function.decorators):
            self._build("dag")
        # A decorator above `@dag` may be what calls it.
        if function.decorators and is_decorator(function.decorators[0], "dag") and not self._is_guessing:
            self.dag_functions.append(function)

    _run_AsyncFunctionDef = _run_FunctionDef

    def _run_ClassDef(self, node: ast.ClassDef) -> None:
        super()._run_ClassDef(node)
        for expression in (*node.decorator_list, *(keyword.value for keyword in node.keywords)):
            self.value(expression)
        outer, self.scope = self.scope, self.scope.child()
        self.run(node.body)
        # Its attributes are not followed.
        for value in self.scope.names.values():
            if type(only(value)) is Many:
                self._note_use(node, value)  # type: ignore[arg-type]
        self.scope = outer

    def _define(self, function: Function) -> Function:
        spec = function.node.args
        for default in filter(None, (*spec.defaults, *spec.kw_defaults)):
            self.value(default)
        self._defined[function.node] = function
        return function


def walk_import(file: ParsedFile) -> ImportWalker:
    """The walk of a Dag file's import, its helpers first. Use it through `file.shared`."""
    walker = ImportWalker(Program(file.user_code, ()))
    for name, path in file.modules.items():
        if path not in file.trees and path.endswith(".py"):
            walker.walk_module(path, name)
    for path in file.trees:
        walker.walk_module(path)
    return walker


def own_calls(file: ParsedFile) -> list[Call]:
    """The calls that are written in the Dag file itself and run at import."""
    calls = file.shared(walk_import).seen_calls.values()
    return [call for call in calls if call.is_sure and call.places[0][0] in file.trees]


def dotted_name(thing: Any) -> str:
    """The name through imports, or else nothing. `a.B().c` is a method of an instance of `a.B`."""
    if type(thing) is Made:
        return (maker := dotted_name(thing.maker)) and f"{maker}()"
    if type(thing) is Member:
        return (owner := dotted_name(thing.owner)) and f"{owner}.{thing.name}"
    return thing.name if type(thing) is Named else ""


def dotted_names(thing: Any) -> list[str]:
    """Those of a function, or of a class and its bases. Here live objects count too."""
    if type(thing) is Class:
        return [name for base in thing.bases for name in dotted_names(base)]
    if name := dotted_name(thing):
        return [name]
    kinds = [thing] if type(thing) is FunctionType else thing.__mro__ if issubclass(type(thing), type) else []
    kinds = kinds or [base for base in type(thing).__mro__ if base.__name__ == "_TaskDecorator"]
    return [f"{kind.__module__}.{kind.__name__}" for kind in kinds]


def is_decorator(thing: Any, name: str) -> bool:
    """Whether it is Airflow's decorator of that name, called or not."""
    while type(thing) is Made:
        thing = thing.maker
    return any(
        dotted.startswith("airflow.") and dotted.endswith(f".{name}") for dotted in dotted_names(thing)
    )


def is_dag(thing: Any) -> bool:
    """The class of Dags, or a Dag."""
    return any(map(_DAG.fullmatch, dotted_names(thing.maker if type(thing) is Made else thing)))


def kind_of(function: Any) -> str:
    """What a call of the user's function does: "dag", "group" and "plain" run its body, and "task" does not."""
    if type(function) is FunctionType:
        code = function.__code__
        return "dag" if code.co_name == "factory" and code.co_filename.endswith("/dag.py") else "plain"
    kinds = set(map(_decorator_kind, function.decorators)) if type(function) is Function else ()
    return next((kind for kind in ("task", "dag", "group", "unknown") if kind in kinds), "plain")


def _decorator_kind(decorator: Any) -> str:
    if is_decorator(decorator, "dag"):
        return "dag"
    if is_decorator(decorator, "task_group"):
        return "group"
    name = dotted_name(decorator)
    if name.startswith("functools.") or any(decorator is plain for plain in (staticmethod, classmethod)):
        return "plain"
    return "task" if name.startswith("airflow.") and "provide_session" not in name else "unknown"


def _computed(result: Value, operands: Iterable[Any]) -> Value:
    unknown = tuple(operand for operand in operands if type(operand) in (Made, Member, Computed, Many, Table))
    return (Computed(unknown),) if unknown and type(result[0]) is Vague else result


def _is_variable(target: ast.expr) -> bool:
    is_global = (
        isinstance(target, ast.Subscript)
        and getattr(getattr(target.value, "func", None), "id", "") == "globals"
    )
    return is_global or isinstance(target, ast.Name)


def _yields(statement: ast.AST) -> bool:
    return isinstance(getattr(statement, "value", None), ast.Yield | ast.YieldFrom)


def _unstarred(node: ast.expr) -> ast.expr:
    return node.value if isinstance(node, ast.Starred) else node


def _spelling(node: ast.expr) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_spelling(node.value)}.{node.attr}"
    if isinstance(node, ast.Call):
        return f"{_spelling(node.func)}()"
    return node.id if isinstance(node, ast.Name) else "..."
