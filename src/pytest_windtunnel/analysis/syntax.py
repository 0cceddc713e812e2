"""Questions about Python's syntax trees that need no values."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterable, Iterator

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_BLOCKS = ("body", "handlers", "cases", "orelse", "finalbody")
_ASSIGNING = {
    ast.Assign,
    ast.AnnAssign,
    ast.AugAssign,
    ast.Delete,
    ast.For,
    ast.AsyncFor,
    ast.With,
    ast.AsyncWith,
}
# The fields of nodes that hold no expression which runs.
_WITHOUT_CALLS = {"annotation", "arg", "attr", "conversion", "ctx", "id", "kind", "op", "ops", "type_comment"}


def statements(body: Iterable[ast.AST], *, into_definitions: bool = True) -> Iterator[ast.AST]:
    """Every statement, `except` and `case` of a block, at any depth. It is much quicker than `ast.walk`."""
    waiting = list(body)
    waiting.reverse()
    while waiting:
        node = waiting.pop()
        yield node
        kind: type = type(node)
        blocks = _blocks_last_first(kind)
        if blocks and (into_definitions or kind not in DEFINITIONS):
            for block in blocks:
                waiting += reversed(getattr(node, block))


@functools.cache
def _blocks_last_first(kind: type) -> tuple[str, ...]:
    return tuple(block for block in reversed(_BLOCKS) if block in getattr(kind, "_fields", ()))


def first_line(node: ast.stmt | ast.expr) -> int:
    """The line on which a node starts, counting its decorators as `co_firstlineno` does."""
    decorators = getattr(node, "decorator_list", ())
    return min(part.lineno for part in (node, *decorators))


def lines_of(node: ast.stmt | ast.expr) -> range:
    """The lines that a node spans."""
    last = node.end_lineno or node.lineno
    return range(node.lineno, last + 1)


@functools.cache
def definitions_in(module: ast.Module) -> list[Definition]:
    """The module's functions and classes, at any depth."""
    return [node for node in statements(module.body) if isinstance(node, DEFINITIONS)]


@functools.cache
def import_statements(module: ast.Module) -> list[ast.Import | ast.ImportFrom]:
    """Those that an import of the module, or a call of one of its functions, may run."""
    everything = statements(imported_body(module))
    return [node for node in everything if isinstance(node, ast.Import | ast.ImportFrom)]


def definitions_around(body: Iterable[ast.AST], line: int) -> list[Definition]:
    """The functions and classes that a line stands in, the outermost first."""
    for node in statements(body, into_definitions=False):
        if isinstance(node, DEFINITIONS) and line in lines_of(node):
            return [node, *definitions_around(node.body, line)]
    return []


def targets_of(node: ast.AST) -> list[ast.expr]:
    """What an assignment, a `for` or a `del` binds or unbinds. Any other statement has no targets."""
    if isinstance(node, ast.Assign | ast.Delete):
        return node.targets
    if isinstance(node, ast.AnnAssign | ast.AugAssign | ast.For | ast.AsyncFor):
        return [node.target]
    return []


def last_name(node: ast.AST) -> str:
    """The `a` of the name `a`, or the `b` of `a.b`. It is empty for any other expression."""
    if type(node) is ast.Name:
        return node.id
    if type(node) is ast.Attribute:
        return node.attr
    return ""


def is_name(node: ast.AST, *names: str) -> bool:
    """Whether the node is a plain name, and one of these."""
    return type(node) is ast.Name and node.id in names


def words_in(node: ast.AST) -> set[str]:
    """The names and attributes that stand anywhere in an expression."""
    return {last_name(inner) for inner in ast.walk(node)}


@functools.cache
def variables_in(node: ast.AST) -> tuple[str, ...]:
    """The plain names that stand anywhere in an expression."""
    return tuple(inner.id for inner in ast.walk(node) if type(inner) is ast.Name)


def handles_import_errors(handler: ast.ExceptHandler) -> bool:
    if handler.type is None:
        return False
    return bool(words_in(handler.type) & {"ImportError", "ModuleNotFoundError"})


def defaults_of(function: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> dict[str, ast.expr]:
    """The default of each parameter that has one."""
    spec = function.args
    # The defaults belong to the last parameters.
    by_position = zip(reversed(spec.posonlyargs + spec.args), reversed(spec.defaults), strict=False)
    by_keyword = zip(spec.kwonlyargs, spec.kw_defaults, strict=True)
    return {parameter.arg: default for parameter, default in (*by_position, *by_keyword) if default}


def constructor_in(cls: ast.ClassDef) -> ast.FunctionDef | None:
    for node in cls.body:
        if isinstance(node, ast.FunctionDef) and node.name == "__init__":
            return node
    return None


def names_bound_by(node: ast.AST) -> list[str]:
    """The names that this very node binds, leaving aside the nodes within it."""
    if type(node) is ast.Name:
        if isinstance(node.ctx, ast.Load):
            return []
        return [node.id]
    if type(node) is ast.alias:
        return [node.asname or node.name.partition(".")[0]]
    if type(node) is ast.arg:
        return [node.arg]
    # A definition, an `except ... as`, or a pattern of a `case`.
    name = getattr(node, "name", None) or getattr(node, "rest", None)
    if isinstance(name, str):
        return [name]
    return []


def assigned_by(statement: ast.AST) -> list[ast.expr]:
    """The names, attributes and items that a statement assigns to, with tuples taken apart."""
    if type(statement) not in _ASSIGNING:
        return []
    waiting = list(targets_of(statement))
    if isinstance(statement, ast.With | ast.AsyncWith):
        waiting = [item.optional_vars for item in statement.items if item.optional_vars]
    found = []
    while waiting:
        target = waiting.pop()
        if isinstance(target, ast.Tuple | ast.List):
            waiting += target.elts
        elif isinstance(target, ast.Starred):
            waiting.append(target.value)
        else:
            found.append(target)
    return found


def names_set_by(statement: ast.AST) -> list[str]:
    """The names that a statement binds, leaving aside the statements within it."""
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return [name for alias in statement.names for name in names_bound_by(alias)]
    if isinstance(statement, (*DEFINITIONS, ast.ExceptHandler)):
        return names_bound_by(statement)
    return [target.id for target in assigned_by(statement) if type(target) is ast.Name]


def names_set_in(block: Iterable[ast.AST], *, updates: bool = True) -> set[str]:
    """The names that the statements of a block bind. Without `updates`, `name += 1` binds none."""
    names: set[str] = set()
    for statement in block:
        names |= _names_set_within(statement, updates)
    return names


@functools.cache
def _names_set_within(outer: ast.AST, updates: bool) -> set[str]:
    names: set[str] = set()
    for statement in statements([outer], into_definitions=False):
        if updates or type(statement) is not ast.AugAssign:
            names.update(names_set_by(statement))
    return names


@functools.cache
def attributes_set_in(module: ast.Module) -> set[str]:
    """The attributes that a module, with its functions and classes, assigns to on any object."""
    names = set()
    for statement in statements(module.body):
        for target in assigned_by(statement):
            if type(target) is ast.Attribute:
                names.add(target.attr)
    return names


def root_name(node: ast.expr) -> str:
    """The `a` of `a.b[c]`."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return last_name(node)


def dotted_parts(node: ast.AST) -> list[str]:
    """The parts of `a.b.c`. There are none for any other kind of expression."""
    if type(node) is ast.Name:
        return [node.id]
    if type(node) is ast.Attribute:
        parts = dotted_parts(node.value)
        if parts:
            return [*parts, node.attr]
    return []


@functools.cache
def calls_in(owner: ast.Module | Definition | ast.For | ast.AsyncFor | ast.While) -> list[ast.Call]:
    """The calls in a body, without those in its functions and classes. It is much quicker than `ast.walk`."""
    calls = []
    waiting: list[object] = list(owner.body)
    for node in waiting:
        if type(node) is ast.Call:
            calls.append(node)
        kind: type = type(node)
        for field in _fields_with_calls(kind):
            child = getattr(node, field)
            if type(child) is list:
                waiting += child
            else:
                waiting.append(child)
    return calls


@functools.cache
def _fields_with_calls(kind: type) -> tuple[str, ...]:
    if kind is ast.Constant or kind in DEFINITIONS:
        return ()
    return tuple(field for field in getattr(kind, "_fields", ()) if field not in _WITHOUT_CALLS)


@functools.cache
def is_generator(node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> bool:
    if isinstance(node, ast.Lambda):
        return False
    for statement in statements(node.body, into_definitions=False):
        if isinstance(getattr(statement, "value", None), ast.Yield | ast.YieldFrom):
            return True
    return False


def compares_name_with_main(test: ast.expr) -> bool:
    """Whether the test is `__name__ == "__main__"`, or its opposite."""
    if type(test) is not ast.Compare or len(test.ops) > 1:
        return False
    if type(test.ops[0]) not in (ast.Eq, ast.NotEq, ast.Is):
        return False
    sides = (test.left, test.comparators[0])
    has_name = any(is_name(side, "__name__") for side in sides)
    has_main = any(type(side) is ast.Constant and side.value == "__main__" for side in sides)
    return has_name and has_main


def imported_body(tree: ast.Module) -> list[ast.stmt]:
    """A module's statements, without those that only a script or a type checker gets to."""
    body = []
    for node in tree.body:
        if type(node) is ast.If and _is_false_at_import(node.test):
            body += node.orelse
        else:
            body.append(node)
    return body


def _is_false_at_import(test: ast.expr) -> bool:
    if type(test) is ast.Compare and compares_name_with_main(test):
        return type(test.ops[0]) is not ast.NotEq
    return last_name(test) == "TYPE_CHECKING"
