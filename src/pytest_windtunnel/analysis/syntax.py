"""Questions about Python's syntax trees that need no values."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterable, Iterator

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_BLOCKS = ("body", "handlers", "cases", "orelse", "finalbody")
# At the top of a module, each of these can bind names that its source does not show.
_BINDING_ANY = ("globals", "exec", "vars", "locals")


def statements(body: Iterable[ast.AST], *, into_definitions: bool = True) -> Iterator[ast.AST]:
    """Every statement, `except` and `case` of a block, at any depth. It is much quicker than `ast.walk`."""
    for node in body:
        yield node
        if not into_definitions and isinstance(node, DEFINITIONS):
            continue
        for part in _BLOCKS:
            block = getattr(node, part, None)
            if block:
                yield from statements(block, into_definitions=into_definitions)


def first_line(node: ast.stmt | ast.expr) -> int:
    """The line on which a node starts, counting its decorators as `co_firstlineno` does."""
    decorators = getattr(node, "decorator_list", ())
    return min(part.lineno for part in (node, *decorators))


def lines_of(node: ast.stmt | ast.expr) -> range:
    """The lines that a node spans."""
    last = node.end_lineno or node.lineno
    return range(node.lineno, last + 1)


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


@functools.cache
def global_names(tree: ast.Module) -> frozenset[str] | None:
    """Every name that a module may give itself, with `*` for a star import. None if it may give itself any."""
    names: set[str] = set()
    waiting: list[tuple[ast.AST, bool]] = [(tree, True)]
    while waiting:
        node, is_at_top = waiting.pop()
        if type(node) is ast.Name and _may_bind_any(node, is_at_top=is_at_top):
            return None
        if type(node) is ast.Global:
            names.update(node.names)
        elif is_at_top:
            names.update(names_bound_by(node))
        if isinstance(node, (*DEFINITIONS, ast.Lambda)):
            is_at_top = False
        for child in _children_that_run(node):
            waiting.append((child, is_at_top))
    return frozenset(names)


def _may_bind_any(name: ast.Name, *, is_at_top: bool) -> bool:
    if is_at_top:
        return name.id in _BINDING_ANY
    return name.id == "globals"


def _children_that_run(node: ast.AST) -> Iterable[ast.AST]:
    if type(node) is ast.If and ast.unparse(node.test).endswith("TYPE_CHECKING"):
        return node.orelse
    return ast.iter_child_nodes(node)
