"""What a module does when it is imported: its calls, the Dags and tasks that it builds, and the sets that it walks.

Libraries are known by name alone, so this needs no Airflow.
"""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType
from typing import TYPE_CHECKING, NamedTuple

from pytest_windtunnel.analysis.callees import (
    Built,
    Computed,
    FunctionKind,
    Member,
    built_by,
    dotted_name,
    is_dag,
    is_decorator,
    kind_of,
)
from pytest_windtunnel.analysis.interpreter import Comprehension, Interpreter
from pytest_windtunnel.analysis.program import Program
from pytest_windtunnel.analysis.syntax import (
    compares_name_with_main,
    defaults_of,
    first_line,
    is_generator,
    is_name,
    last_name,
    targets_of,
)
from pytest_windtunnel.analysis.values import (
    MUTED,
    NO_DOUBT,
    RETURNS_OWNER,
    UNKNOWN,
    Arguments,
    Class,
    Doubt,
    Function,
    FunctionNode,
    KnownDict,
    KnownList,
    Made,
    Method,
    Named,
    Place,
    Places,
    Scope,
    Vague,
    Value,
    is_scalar,
    only,
)

if TYPE_CHECKING:
    from pytest_windtunnel.parsing.parsed_file import ParsedFile

# Their result does not follow the order of a set that they are given.
_ORDERLESS = ("sorted", "len", "min", "max", "sum", "any", "all", "set", "frozenset")
_SET_OPERATORS = (ast.Sub, ast.BitAnd, ast.BitOr, ast.BitXor)
# A helper that is called in every line of a generated file is followed only this often.
_MOST_ENTRIES = 3
_LONGEST_ARGUMENT = 80


class WrittenArgument(NamedTuple):
    """One argument of a call, as the source has it."""

    # Its keyword, or else "argument 1" or "**kwargs".
    label: str
    node: ast.expr
    value: Value


@dataclass
class ImportCall:
    """A call that the import may make."""

    node: ast.Call
    places: Places
    callee: object
    arguments: list[WrittenArgument]
    # False in a helper's branch, which its arguments choose, and in code that nothing is seen to call.
    is_sure: bool
    # Whether it stands within `with DAG(...)`, or in a function under `@dag` or `@task_group`.
    is_in_dag: bool

    @property
    def place(self) -> Place:
        """The line on which the call itself starts."""
        return self.places[0]

    @property
    def name(self) -> str:
        """The callee's dotted name, through imports and aliases."""
        return dotted_name(self.callee)

    @property
    def spelling(self) -> str:
        """The callee as the source spells it."""
        return _spelling(self.node.func)

    @property
    def literal(self) -> object:
        """The first argument, if it is written out and fit to show. Further ones are often passwords or defaults."""
        if not self.node.args or not isinstance(self.node.args[0], ast.Constant):
            return None
        value = self.node.args[0].value
        # A URL with an `@` may hold a password.
        if "@" in str(value) or len(repr(value)) > _LONGEST_ARGUMENT:
            return None
        return value

    @property
    def text(self) -> str:
        """The call as a finding quotes it, such as `requests.get('url', ...)`."""
        shown = []
        if self.literal is not None:
            shown.append(repr(self.literal))
        if len(self.arguments) > len(shown):
            shown.append("...")
        return f"{self.spelling}({', '.join(shown)})"


class ImportWalker(Interpreter):
    """Walks modules as their import runs them, and never enters a task's body.

    Call `walk_module` for each module, and `follow_loose_ends` if wanted. The public attributes hold the results.
    """

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.seen_calls: dict[ast.Call, ImportCall] = {}
        # Where the first of each kind was built.
        self.built: dict[Built, Places] = {}
        # The functions under `@dag` whose definition ran.
        self.dag_functions: list[Function] = []
        # What was put to any use beyond a bare statement or an alias: functions, own names, and others' names.
        self.used_functions: set[FunctionNode] = set()
        self.used_names: set[str] = set()
        self.used_imports: set[str] = set()
        # Whether the order of a set may show, or `hash` or `id` is called.
        self.may_follow_process = False

        self._defined: dict[FunctionNode, Function] = {}
        # How often each function has been walked.
        self._entries: Counter[FunctionNode] = Counter()
        # The latest value of each expression.
        self._values: dict[ast.AST, Value] = {}
        # The lists that stand for sets.
        self._sets: set[KnownList] = set()
        # The expressions whose value is put to no use, and those whose order does not matter.
        self._unused: set[ast.AST] = set()
        self._orderless: set[ast.AST] = set()
        self._is_in_dag = False
        self._is_in_helper = False
        self._is_on_loose_ends = False

    def walk_module(self, path: str, name: str = "") -> None:
        """Walks the body of a module. With its dotted `name`, modules that are walked later can import it."""
        package = name
        if not path.endswith("__init__.py"):
            package = name.rpartition(".")[0]
        scope = Scope(path, names={"__name__": (name or Path(path).stem,)}, package=package)
        self.doubt = NO_DOUBT
        self.calls = 0
        self.walk(self.program.tree(path).body, scope)
        if name:
            self.program.add_module(name, scope)

    def follow_loose_ends(self, skipped: Collection[tuple[str, int]] = (), *, every: bool = False) -> None:
        """Walks the functions that the import may have run although no call of them was seen.

        They are those that were handed on, or whose name was read from an unknown object; or `every` one. `skipped`
        holds the file and first line of each that is known not to run.
        """
        self._is_on_loose_ends = True
        with self.doubting(MUTED):
            while True:
                loose = self._loose_ends(skipped, every=every)
                if not loose:
                    break
                for function in loose:
                    self.calls = 0
                    self._walk_function(function, Arguments(is_open=True), None)
        self._is_on_loose_ends = False

    def _loose_ends(self, skipped: Collection[tuple[str, int]], *, every: bool) -> list[Function]:
        loose = []
        for node, function in self._defined.items():
            if self._entries[node] or (function.scope.path, first_line(node)) in skipped:
                continue
            if self._may_have_run(function, every=every):
                loose.append(function)
        return loose

    def _may_have_run(self, function: Function, *, every: bool) -> bool:
        kind = kind_of(function)
        if kind is FunctionKind.TASK:
            return False
        if function.node in self.used_functions:
            return True
        if kind is FunctionKind.DAG:
            return False
        return every or function.name in self.used_imports

    # What is used.

    def value(self, node: ast.expr) -> Value:
        value = super().value(node)
        self._values[node] = value
        if node not in self._unused:
            self._note_use(node, value)
        return value

    def _note_use(self, node: ast.AST, value: Value) -> None:
        if type(node) is ast.Attribute:
            self.used_imports.add(node.attr)
        for choice in value:
            if type(choice) is Function:
                self.used_functions.add(choice.node)
            elif type(choice) is KnownList and choice in self._sets and node not in self._orderless:
                self.may_follow_process = True
            if type(node) is ast.Name:
                if type(choice) is Named:
                    self.used_imports.add(choice.name.rpartition(".")[2])
                else:
                    self.used_names.add(node.id)

    def run_Expr(self, node: ast.Expr) -> bool:
        self._unused.add(node.value)
        return super().run_Expr(node)

    def run_Assign(self, node: ast.Assign | ast.AnnAssign) -> bool:
        if node.value:
            targets = targets_of(node)
            if is_name(targets[0], "template_fields"):
                # Operators often list their fields from a set, and Airflow sorts that list.
                self._orderless.update(ast.walk(node.value))
            elif all(map(_is_variable, targets)):
                self._unused.add(node.value)
        return super().run_Assign(node)

    run_AnnAssign = run_Assign

    # Conditions.

    def condition(self, test: ast.expr) -> bool | None:
        # These two are known even where no other condition is trusted.
        if type(test) is ast.Compare and compares_name_with_main(test):
            return type(test.ops[0]) is ast.NotEq
        if last_name(test) == "TYPE_CHECKING":
            return False
        return super().condition(test)

    @property
    def _is_sure(self) -> bool:
        """Whether the import is taken to run the code at hand."""
        if self.doubt.muted:
            return False
        return not (self._is_in_helper and self.doubt.branched)

    # Values that come from libraries.

    def attribute(self, owner: object, name: str) -> Value:
        if type(owner) is Function:
            # These call a function under `@task` or `@task_group`, or set it up.
            if name in ("expand", "expand_kwargs"):
                return (owner,)
            if name in ("partial", "override"):
                return (Method(owner, RETURNS_OWNER),)
        if type(owner) in (Member, Computed) or (type(owner) is Made and type(owner.maker) is not Class):
            return (Member(owner, name),)
        return super().attribute(owner, name)

    def item(self, owner: object, key: Value) -> Value:
        if type(owner) in (Made, Member, Computed):
            return (Computed((owner,)),)
        if all(map(is_scalar, key)):
            return super().item(owner, key)
        return UNKNOWN

    def combine(self, kind: ast.operator, left: Value, right: Value) -> Value:
        result = super().combine(kind, left, right)
        return _traced(result, left + right)

    def eval_JoinedStr(self, node: ast.JoinedStr) -> Value:
        result = super().eval_JoinedStr(node)
        operands: list[object] = []
        for part in node.values:
            if type(part) is ast.FormattedValue:
                operands += self._values[part.value]
        return _traced(result, tuple(operands))

    # Sets.

    def _as_set(self, value: Value) -> Value:
        built = only(value)
        assert type(built) is KnownList
        self._sets.add(built)
        return value

    def eval_Set(self, node: ast.List | ast.Tuple | ast.Set) -> Value:
        return self._as_set(self.eval_List(node))

    def eval_SetComp(self, node: Comprehension) -> Value:
        return self._as_set(self.eval_ListComp(node))

    def eval_BinOp(self, node: ast.BinOp) -> Value:
        result = super().eval_BinOp(node)
        # The difference of two dicts' keys is a set.
        if type(node.op) in _SET_OPERATORS and (_calls_keys(node.left) or _calls_keys(node.right)):
            return self._new_set(UNKNOWN)
        return result

    def _new_set(self, source: Value) -> Value:
        """The result of `set(source)`."""
        items = [UNKNOWN]
        given = only(source)
        if type(given) is KnownList:
            items = list(given.items)
        return self._as_set((KnownList(items, is_exact=False),))

    def eval_Compare(self, node: ast.Compare) -> Value:
        self._orderless.add(node.left)
        self._orderless.update(node.comparators)
        return super().eval_Compare(node)

    # Calls.

    def eval_Call(self, node: ast.Call) -> Value:
        if is_name(node.func, *_ORDERLESS):
            self._orderless.update(node.args)
        is_sure = self._is_sure
        result = super().eval_Call(node)
        earlier = self.seen_calls.get(node)
        if earlier is None or (is_sure and not earlier.is_sure):
            self.seen_calls[node] = ImportCall(
                node,
                places=(Place(self.scope.path, node.lineno), *self.callers),
                callee=self._values[node.func][0],
                arguments=self._written_arguments(node),
                is_sure=is_sure,
                is_in_dag=self._is_in_dag,
            )
        return result

    def _written_arguments(self, call: ast.Call) -> list[WrittenArgument]:
        arguments = []
        for number, node in enumerate(call.args, 1):
            value = self._values[_unstarred(node)]
            arguments.append(WrittenArgument(f"argument {number}", node, value))
        for keyword in call.keywords:
            value = self._values[keyword.value]
            arguments.append(WrittenArgument(keyword.arg or "**kwargs", keyword.value, value))
        return arguments

    def call(self, callee: object, arguments: Arguments) -> Value:
        built = built_by(callee, has_positional=bool(arguments.positional))
        if built:
            self._note_built(built)
        if callee is hash or callee is id:
            self.may_follow_process = True
        if callee is set or callee is frozenset:
            return self._new_set(arguments.first)
        if callee is dict and not arguments.positional:
            return (KnownDict(dict(arguments.named.items), arguments.named.is_open),)
        if built and kind_of(callee) is FunctionKind.TASK:
            return UNKNOWN
        result = super().call(callee, arguments)
        if _formats_text(callee):
            return _traced(result, arguments.everything())
        return result

    def _note_built(self, built: Built) -> None:
        if not self._is_on_loose_ends:
            self.built.setdefault(built, self.places)

    def enter(self, function: Function, arguments: Arguments, live: FunctionType | None) -> Value:
        node = function.node
        if self._entries[node] >= _MOST_ENTRIES or isinstance(node, ast.AsyncFunctionDef):
            return UNKNOWN
        # A generator's body runs only when it is walked, and the user's decorator may do anything.
        yields = is_generator(node)
        may_not_run = yields or kind_of(function) is FunctionKind.UNKNOWN or not self._is_sure
        with self.doubting(Doubt(muted=may_not_run)):
            result = self._walk_function(function, arguments, live)
        if yields:
            return UNKNOWN
        return result

    def _walk_function(self, function: Function, arguments: Arguments, live: FunctionType | None) -> Value:
        self._entries[function.node] += 1
        callers_state = self._is_in_dag, self._is_in_helper, self.doubt
        if kind_of(function) in (FunctionKind.DAG, FunctionKind.GROUP):
            self._is_in_dag = True
            self._is_in_helper = False
        else:
            self._is_in_helper = True
        # Only the helper's own branches are chosen by its arguments.
        self.doubt = self.doubt._replace(branched=False)
        result = super().enter(function, arguments, live)
        self._is_in_dag, self._is_in_helper, self.doubt = callers_state
        return result

    def run_With(self, node: ast.With | ast.AsyncWith) -> bool:
        was_in_dag = self._is_in_dag
        if any(map(self._opens_dag, node.items)):
            self._is_in_dag = True
        goes_on = super().run_With(node)
        self._is_in_dag = was_in_dag
        return goes_on

    def _opens_dag(self, item: ast.withitem) -> bool:
        manager = item.context_expr
        if isinstance(manager, ast.Call):
            manager = manager.func
        if type(manager) is ast.Name:
            return any(map(is_dag, self.lookup(manager.id)))
        return last_name(manager) == "DAG"

    # Definitions.

    def eval_Lambda(self, node: ast.Lambda) -> Value:
        function = Function(node, self.scope)
        self._define(function)
        return (function,)

    def run_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
        super().run_FunctionDef(node)
        function = only(self.scope.names[node.name])
        assert type(function) is Function
        self._define(function)
        decorators = function.decorators
        # `@asset` builds its Dag at once.
        if any(is_decorator(decorator, "asset") for decorator in decorators):
            self._note_built(Built.DAG)
        # Only the outermost counts, since a decorator above `@dag` may be what calls it.
        if decorators and is_decorator(decorators[0], "dag") and not self._is_on_loose_ends:
            self.dag_functions.append(function)
        return True

    run_AsyncFunctionDef = run_FunctionDef

    def _define(self, function: Function) -> None:
        # The defaults are computed where the function is defined.
        for default in defaults_of(function.node).values():
            self.value(default)
        self._defined[function.node] = function

    def run_ClassDef(self, node: ast.ClassDef) -> bool:
        super().run_ClassDef(node)
        for decorator in node.decorator_list:
            self.value(decorator)
        for keyword in node.keywords:
            self.value(keyword.value)
        outer = self.scope
        self.scope = outer.child()
        self.run(node.body)
        # Its attributes are not followed, so a set among them counts as used.
        for value in self.scope.names.values():
            if type(only(value)) is KnownList:
                self._note_use(node, value)
        self.scope = outer
        return True


def walk_import(file: ParsedFile) -> ImportWalker:
    """The walk of a Dag file's import, its helpers first. Use it through `file.shared`."""
    walker = ImportWalker(Program(file.user_code, ()))
    for name, path in file.modules.items():
        if path not in file.trees and path.endswith(".py"):
            walker.walk_module(path, name)
    for path in file.trees:
        walker.walk_module(path)
    return walker


def own_calls(file: ParsedFile) -> list[ImportCall]:
    """The calls that are written in the Dag file itself, and that run when it is imported."""
    calls = file.shared(walk_import).seen_calls.values()
    return [call for call in calls if call.is_sure and call.place.path in file.trees]


def _traced(result: Value, operands: Value) -> Value:
    """The result of an operation. If it is unknown, it keeps the operands that a check may trace it back to."""
    if type(result[0]) is not Vague:
        return result
    traceable = (Made, Member, Computed, KnownList, KnownDict)
    kept = tuple(operand for operand in operands if type(operand) in traceable)
    if kept:
        return (Computed(kept),)
    return result


def _formats_text(callee: object) -> bool:
    if type(callee) is Method:
        return callee.name in ("format", "join", "replace")
    return callee is str


def _calls_keys(node: ast.expr) -> bool:
    return type(node) is ast.Call and type(node.func) is ast.Attribute and node.func.attr == "keys"


def _is_variable(target: ast.expr) -> bool:
    """Whether the target of an assignment is a name, or `globals()[...]`."""
    if isinstance(target, ast.Subscript) and isinstance(target.value, ast.Call):
        return is_name(target.value.func, "globals")
    return isinstance(target, ast.Name)


def _unstarred(node: ast.expr) -> ast.expr:
    if isinstance(node, ast.Starred):
        return node.value
    return node


def _spelling(node: ast.expr) -> str:
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute):
        return f"{_spelling(node.value)}.{node.attr}"
    if isinstance(node, ast.Call):
        return f"{_spelling(node.func)}()"
    return "..."
