"""List what a parsed Jinja template reads and calls, and how sure each is to be reached."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jinja2 import nodes

SURE, CONDITIONAL, GUARDED = range(3)
_IMPLICIT = {"loop", "caller", "varargs", "kwargs", "self", "super"}
_DEFAULTS = ("default", "d")
_GETTERS = (("var", "value", "get"), ("var", "json", "get"), ("conn", "get"))
_KINDS_OF_RUN = ("run_type", "logical_date", "run_id")


class Read(NamedTuple):
    # A name, and the constant attributes or keys that follow it.
    path: tuple[str, ...]
    line: int
    doubt: int
    # The last part may be undefined.
    has_default: bool


class Use(NamedTuple):
    node: Any
    doubt: int


@dataclass
class Outline:
    assigned: set[str] = field(default_factory=lambda: set(_IMPLICIT))
    reads: list[Read] = field(default_factory=list)
    # Filters and tests.
    helpers: list[Use] = field(default_factory=list)
    pulls: list[Use] = field(default_factory=list)
    # Each call of `var.value.get`, `var.json.get` and `conn.get`.
    lookups: list[Use] = field(default_factory=list)
    includes: list[Use] = field(default_factory=list)
    # The names that `{% set %}` gives one constant.
    constants: dict[str, Any] = field(default_factory=dict)
    # It calls, filters or computes something.
    computes: bool = False


def outline(template: nodes.Template, *, skipped_blocks: frozenset[str] = frozenset()) -> Outline:
    reader = _Reader(skipped_blocks)
    reader.visit(template, SURE)
    return reader.found


def constant(node: nodes.Node | None, found: Outline) -> Any:
    """Its value if it is a literal, and else the node itself."""
    if isinstance(node, nodes.List | nodes.Tuple):
        return [constant(element, found) for element in node.items]
    if isinstance(node, nodes.Name):
        return found.constants.get(node.name, node)
    if isinstance(node, nodes.Concat | nodes.Add):
        parts = [constant(child, found) for child in node.iter_child_nodes()]
        return "".join(parts) if all(isinstance(part, str) for part in parts) else node
    return node.value if isinstance(node, nodes.Const) else node


def _path(node: nodes.Node) -> tuple[str, ...] | None:
    if isinstance(node, nodes.Name):
        return (node.name,)
    if isinstance(node, nodes.Getattr):
        return (*start, node.attr) if (start := _path(node.node)) else None
    if isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Const) and type(node.arg.value) is str:
        return (*start, node.arg.value) if (start := _path(node.node)) else None
    return None


def _within(node: nodes.Node) -> Iterator[nodes.Node]:
    yield node
    yield from node.find_all(nodes.Node)


def _guards(test: nodes.Node) -> bool:
    """Whether the condition asks if something is there."""
    asked = test.node if isinstance(test, nodes.Not) else test
    return _path(asked) in (("logical_date",), ("data_interval_start",), ("data_interval_end",)) or any(
        isinstance(node, nodes.Test)
        or (
            isinstance(node, nodes.Operand) and node.op in ("in", "notin") and _path(node.expr) == ("params",)
        )
        or (isinstance(node, nodes.Filter) and node.name in _DEFAULTS)
        or _path(node) in (("params", "get"), *(("dag_run", name) for name in _KINDS_OF_RUN))
        or _path(node) == ("triggering_asset_events",)
        for node in _within(test)
    )


class _Reader:
    def __init__(self, skipped_blocks: frozenset[str]) -> None:
        self.found = Outline()
        self._skipped = skipped_blocks

    def visit(self, node: Any, doubt: int, *, has_default: bool = False) -> None:
        found = self.found
        found.computes |= isinstance(node, nodes.Call | nodes.Filter | nodes.BinExpr | nodes.Getitem)
        if isinstance(node, nodes.Name) and node.ctx != "load":
            found.constants.pop(node.name, None)
            found.assigned.add(node.name)
        elif path := _path(node):
            found.reads.append(Read(path, node.lineno, doubt, has_default))
        elif isinstance(node, nodes.If | nodes.CondExpr | nodes.And | nodes.Or):
            test = node.left if isinstance(node, nodes.And | nodes.Or) else node.test
            self.visit(test, doubt)
            if isinstance(node, nodes.If):
                # A later arm is guarded by the tests of the earlier ones.
                for arm in (node, *node.elif_):
                    if arm is not node:
                        self.visit(arm.test, doubt)
                    doubt = max(doubt, GUARDED if _guards(arm.test) else CONDITIONAL)
                    self._all(arm.body, doubt)
                self._all(node.else_, doubt)
            else:
                doubt = max(doubt, GUARDED if _guards(test) else CONDITIONAL)
                self._all(node.iter_child_nodes(exclude=("test", "left")), doubt)
        elif isinstance(node, nodes.Filter | nodes.Test):
            found.helpers.append(Use(node, doubt))
            is_default = node.name in _DEFAULTS
            if node.node:
                self.visit(node.node, doubt, has_default=is_default or isinstance(node, nodes.Test))
            self._all(node.iter_child_nodes(exclude=("node",)), GUARDED if is_default else doubt)
        elif isinstance(node, nodes.Assign):
            name = getattr(node.target, "name", "")
            is_new = name not in found.assigned
            self._all(node.iter_child_nodes(), doubt)
            if is_new and doubt == SURE and not isinstance(value := constant(node.node, found), nodes.Node):
                found.constants[name] = value
        elif not (isinstance(node, nodes.Block) and node.name in self._skipped):
            self._other(node, doubt)

    def _other(self, node: Any, doubt: int) -> None:
        found = self.found
        if isinstance(node, nodes.Call) and _path(node.node) in (
            ("ti", "xcom_pull"),
            ("task_instance", "xcom_pull"),
        ):
            found.pulls.append(Use(node, doubt))
        elif isinstance(node, nodes.Call) and _path(node.node) in _GETTERS:
            found.lookups.append(Use(node, doubt))
        elif isinstance(node, nodes.Include | nodes.Import | nodes.FromImport | nodes.Extends):
            found.includes.append(Use(node, doubt))
            found.assigned.add(getattr(node, "target", ""))
            found.assigned.update(
                alias if type(alias) is str else alias[1] for alias in getattr(node, "names", ())
            )
        elif isinstance(node, nodes.Macro):
            found.assigned.add(node.name)
            doubt = max(doubt, CONDITIONAL)
        elif isinstance(node, nodes.For) and node.test:
            doubt = max(doubt, GUARDED if _guards(node.test) else doubt)
        self._all(node.iter_child_nodes(), doubt)

    def _all(self, children: Any, doubt: int) -> None:
        for child in children:
            self.visit(child, doubt)
