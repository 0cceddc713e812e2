"""Cuts a Python file into steps, and says for each how much of its effect the Dags of one side show."""

from __future__ import annotations

import ast
import copy
import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

from pytest_windtunnel.analysis import syntax
from pytest_windtunnel.parsing.user_code import parse_source, read_source
from pytest_windtunnel.plan import source_forms
from pytest_windtunnel.plan.module_finder import ImportNode
from pytest_windtunnel.plan.notes import DOCUMENTATION

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_CONDITIONS = (ast.If, ast.ExceptHandler, ast.match_case)
_BLOCKS = ("body", "handlers", "cases", "orelse", "finalbody")
# The result of these need not hold all that goes into them.
_SELECTING = (ast.Call, ast.Subscript, ast.BoolOp, ast.IfExp, ast.Compare, ast.comprehension)


class Sight(enum.Enum):
    """How much the plan sees of what a step does."""

    # All: a task reaches it, or it makes a Dag, a task or a dependency.
    COMPARED = enum.auto()
    # As much as of the steps that use the name which it binds.
    VALUE = enum.auto()
    # Of a library. It counts only if idle code is all that uses its name.
    IMPORT = enum.auto()
    # It ran at import, and may do more than the Dags show.
    RAN = enum.auto()
    # An `a if c else b` that ran, perhaps by one of its branches only.
    CHOICE = enum.auto()
    # Nothing: it did not run, and no task reaches it.
    IDLE = enum.auto()


@dataclass(frozen=True)
class CodeBranch:
    """A block that runs only under a condition."""

    # The head of its `if`, `except` or `case`.
    text: str
    # "body" or "orelse".
    block: str
    line: int = field(compare=False)


@dataclass(frozen=True)
class CodeStep:
    """A statement without its blocks, or an expression in it that selects."""

    sight: Sight
    line: int
    # The function or class that it stands in, such as `Store.read`.
    owner: str = ""
    is_in_function: bool = False
    conditions: tuple[CodeBranch, ...] = ()
    # Comments, layout and the place of the code play no role in it.
    text: str = ""
    node: ast.AST | None = field(default=None, compare=False)
    binds: frozenset[str] = frozenset()
    uses: frozenset[str] = frozenset()

    @property
    def form(self) -> tuple[object, ...]:
        """It is the same wherever the step is moved, short of another function or condition."""
        return self.owner, self.conditions, self.text


@dataclass
class FileSight:
    """What the parses of one side saw of one file, by line."""

    # Whether an import loaded it, or a task will.
    is_loaded: bool = False
    run: set[int] = field(default_factory=set)
    # Where a function or class starts that a task reaches.
    reached: set[int] = field(default_factory=set)
    # Where a Dag or a task was constructed.
    building: set[int] = field(default_factory=set)


class FileSteps:
    """The steps of one file."""

    def __init__(self, path: str, seen: FileSight, modules: set[str]) -> None:
        """`modules` has the names of the user's modules."""
        self._seen = seen
        self._modules = modules
        self._imports: dict[str, ImportNode] = {}
        self.names_in_documentation: set[str] = set()
        try:
            self.steps = self._steps_in(parse_source(read_source(path)))
        except RecursionError:
            # As for a sum of a thousand strings. Any change of the file is then told.
            self.steps = [CodeStep(Sight.IDLE, 1, text=repr(read_source(path)))]

    def _steps_in(self, tree: ast.Module) -> list[CodeStep]:
        tree.body = syntax.imported_body(tree)
        form = source_forms.trimmed(tree)
        self._imports = form.imports
        form.drop_modules(self._modules_in)
        cleaner = _WithoutDocumentation()
        cleaner.visit(tree)
        self.names_in_documentation = cleaner.names_in_documentation
        steps = [self._import_step(name, node) for name, node in form.imports.items()]
        steps += self._in_block(tree.body, CodeStep(Sight.RAN, 0), is_sure_to_run=self._seen.is_loaded)
        return steps

    def _original_of(self, name: str) -> str:
        """The `a` of `import a as b`."""
        if name not in self._imports:
            return name
        return source_forms.alias_for(self._imports[name], name).name

    def _modules_in(self, chain: source_forms.Chain) -> int:
        if chain[0] not in self._imports:
            return 0
        return len(list(takewhile(self._modules.__contains__, chain[:-1])))

    def _import_step(self, name: str, node: ImportNode) -> CodeStep:
        original = self._original_of(name)
        module = getattr(node, "module", None) or original
        # The user's own code may move.
        if module.rpartition(".")[2] in self._modules:
            return CodeStep(Sight.COMPARED, node.lineno)
        return CodeStep(
            Sight.IMPORT, node.lineno, text=f"{name} is {module}.{original}", binds=frozenset([name])
        )

    def _in_block(
        self, block: Sequence[Any], around: CodeStep, *, is_sure_to_run: bool = False
    ) -> Iterator[CodeStep]:
        """The top of a loaded module is sure to run, though that may be before the parse, or only in a task."""
        for node in block:
            head = _head_of(node)
            step = replace(around, line=_lines_of(node).start, text=ast.unparse(head), node=head)
            if isinstance(node, syntax.DEFINITIONS):
                step = replace(step, owner=f"{around.owner}.{node.name}".removeprefix("."))
            step = replace(step, sight=self._sight_of(node, around, is_sure_to_run))
            yield from self._in_head(head, step)
            for name in _BLOCKS:
                inner = step
                if isinstance(node, _FUNCTIONS):
                    inner = replace(step, is_in_function=True)
                elif isinstance(node, _CONDITIONS):
                    inner = replace(
                        step, conditions=(*step.conditions, CodeBranch(step.text, name, step.line))
                    )
                is_class = is_sure_to_run and isinstance(node, ast.ClassDef)
                yield from self._in_block(getattr(node, name, ()), inner, is_sure_to_run=is_class)

    def _sight_of(self, node: Any, around: CodeStep, is_sure_to_run: bool) -> Sight:
        is_function = isinstance(node, _FUNCTIONS)
        # A class is reached without its methods.
        is_method = is_function and not around.is_in_function
        is_in_reached_code = around.sight is Sight.COMPARED and not is_method
        if is_in_reached_code or getattr(node, "lineno", None) in self._seen.reached:
            return Sight.COMPARED
        lines = _lines_of(node)
        if is_function and node.body:
            lines = range(node.body[0].lineno, lines.stop)
        if (is_sure_to_run and not is_function) or not self._seen.run.isdisjoint(lines):
            return Sight.RAN
        return Sight.IDLE

    def _in_head(self, head: Any, step: CodeStep) -> Iterator[CodeStep]:
        """The statement, and the expressions in it that select."""
        constructors = [call for call in _selections_in(head, []) if self._builds(call)]
        selections = _selections_in(head, constructors)
        is_building = bool(constructors) or _is_dependency(head) or _sets_import_path(head)
        if not is_building and isinstance(head, ast.Assign | ast.AnnAssign):
            step = replace(step, binds=frozenset(syntax.names_set_by(head)))

        whole = replace(step, uses=self._names_in(head, selections))
        if step.sight is Sight.RAN and is_building:
            whole = replace(whole, sight=Sight.COMPARED)
        elif step.sight is Sight.RAN and step.binds:
            whole = replace(whole, sight=Sight.VALUE)
        yield whole

        if _sets_import_path(head):
            return
        for selection in selections:
            uses = self._names_in(selection, [])
            yield replace(step, text=ast.unparse(selection), node=selection, uses=uses)
        yield from _choices_in(head, step)

    def _builds(self, node: ast.AST) -> bool:
        return isinstance(node, ast.Call) and not self._seen.building.isdisjoint(syntax.lines_of(node))

    def _names_in(self, node: ast.AST, left_out: list[ast.AST]) -> frozenset[str]:
        names = set()
        waiting = [node]
        for inner in waiting:
            if not isinstance(getattr(inner, "ctx", None), ast.Store):
                name = syntax.last_name(inner)
                names |= {name, self._original_of(name)}
            waiting += [child for child in ast.iter_child_nodes(inner) if child not in left_out]
        return frozenset(names)


class _WithoutDocumentation(ast.NodeTransformer):
    def __init__(self) -> None:
        self.names_in_documentation: set[str] = set()

    def visit_keyword(self, node: ast.keyword) -> ast.AST | None:
        if node.arg in DOCUMENTATION:
            self.names_in_documentation |= syntax.words_in(node.value)
            return None
        return self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign) -> ast.AST | None:
        if all(getattr(target, "attr", None) in DOCUMENTATION for target in node.targets):
            self.names_in_documentation |= syntax.words_in(node.value)
            return None
        return self.generic_visit(node)


class _WithoutFields(ast.NodeTransformer):
    def __init__(self, fields: str) -> None:
        self._fields = fields

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        words = []
        if isinstance(node.value, str):
            words = node.value.split()
        # A single word could stand there by chance.
        if len(words) > 1 and " ".join(words) in self._fields:
            return ast.Constant("field")
        return node


def text_without_fields(step: CodeStep, fields: str) -> str:
    """The step's text, less the strings that stand in `fields`: all that the tasks have in templated fields."""
    if step.node is None:
        return step.text
    return ast.unparse(_WithoutFields(fields).visit(copy.deepcopy(step.node)))


def _choices_in(head: ast.AST, step: CodeStep) -> Iterator[CodeStep]:
    """The statement's `a if c else b`. Each is the same under whatever conditions the statement stands."""
    # The decorator of a task is no part of the code that the task reaches.
    is_decorated = bool(getattr(head, "decorator_list", None))
    # In idle or reached code, the statement's own step is enough.
    sight = Sight.COMPARED
    if step.sight is Sight.RAN or (step.sight is Sight.COMPARED and is_decorated):
        sight = Sight.CHOICE
    waiting = [head]
    for node in waiting:
        if isinstance(node, ast.IfExp):
            text = f"choice {ast.unparse(node)}"
            yield replace(step, sight=sight, line=node.lineno, conditions=(), text=text, node=None)
        elif not isinstance(node, ast.Lambda):
            waiting += ast.iter_child_nodes(node)


def _head_of(node: Any) -> Any:
    """The statement without its blocks."""
    head = copy.copy(node)
    for name in _BLOCKS:
        if hasattr(head, name):
            setattr(head, name, [])
    return head


def _lines_of(node: Any) -> range:
    if isinstance(node, ast.match_case):
        last = [node.pattern, *node.body][-1]
        return range(node.pattern.lineno, _lines_of(last).stop)
    return range(syntax.first_line(node), syntax.lines_of(node).stop)


def _selections_in(node: ast.AST, constructors: list[ast.AST]) -> list[ast.AST]:
    """The outermost expressions that select. A constructor takes all that it is given."""
    found: list[ast.AST] = []
    for child in ast.iter_child_nodes(node):
        if isinstance(child, _SELECTING) and child not in constructors:
            found.append(child)
        else:
            found += _selections_in(child, constructors)
    return found


def _is_dependency(node: ast.AST) -> bool:
    match node:
        case ast.Expr(value=ast.BinOp(op=ast.RShift() | ast.LShift())):
            return True
    return False


def _sets_import_path(node: ast.AST) -> bool:
    """Such a line changes when files move, and the import shows whether it is right."""
    match node:
        case ast.Expr(value=ast.Call(func=function)):
            return syntax.dotted_parts(function)[:2] == ["sys", "path"]
    return False
