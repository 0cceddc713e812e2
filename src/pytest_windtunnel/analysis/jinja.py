"""The outline of a parsed Jinja template: what it reads and calls, and how sure each of those is to be reached."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from jinja2 import nodes

Helper = nodes.Filter | nodes.Test
Inclusion = nodes.Include | nodes.Import | nodes.FromImport | nodes.Extends
SomeNode = TypeVar("SomeNode", bound=nodes.Node)

# The names that Jinja itself defines within the body of each kind of node.
_NAMES_WITHIN: dict[type[nodes.Node], frozenset[str]] = {
    nodes.Template: frozenset({"self"}),
    nodes.For: frozenset({"loop"}),
    nodes.Macro: frozenset({"caller", "varargs", "kwargs"}),
    nodes.CallBlock: frozenset({"caller", "varargs", "kwargs"}),
    nodes.Block: frozenset({"super"}),
}
_DEFAULT_FILTERS = ("default", "d")
_PULLS = (("ti", "xcom_pull"), ("task_instance", "xcom_pull"))
_LOOKUPS = (("var", "value", "get"), ("var", "json", "get"), ("conn", "get"))
# A condition that is just one of these asks whether the run has dates.
_DATES = (("logical_date",), ("data_interval_start",), ("data_interval_end",))
# A condition that reads one of these anywhere asks what the run has, or what kind of run it is.
_ABOUT_THE_RUN = (
    ("params", "get"),
    ("dag_run", "run_type"),
    ("dag_run", "logical_date"),
    ("dag_run", "run_id"),
    ("triggering_asset_events",),
)


class Reach(enum.IntEnum):
    """How sure a part of a template is to be rendered. A higher one is less sure."""

    SURE = 0
    CONDITIONAL = 1
    # Behind a condition that asks whether something is there, so that what is missing may never be read.
    GUARDED = 2


class Read(NamedTuple):
    """A read of a name."""

    # The name, and the constant attributes or keys that follow it.
    path: tuple[str, ...]
    line: int
    reach: Reach
    # Whether the last part may be undefined, because a `default` filter or a test takes it.
    has_default: bool
    # Whether it stands in the second argument of a `get`, which is used only if the first is not there.
    is_fallback: bool = False

    @property
    def name(self) -> str:
        return self.path[0]

    @property
    def required_path(self) -> tuple[str, ...]:
        """The part of the path that must be there."""
        if self.has_default:
            return self.path[:-1]
        return self.path


@dataclass
class Use(Generic[SomeNode]):
    """A node of the template, and how sure it is to be rendered."""

    node: SomeNode
    reach: Reach


@dataclass
class Outline:
    """What one template does, without the files that it includes."""

    # The names that it defines for itself.
    assigned: set[str] = field(default_factory=set)
    # Those of them that `{% set %}` gives one constant, with that.
    constants: dict[str, object] = field(default_factory=dict)
    reads: list[Read] = field(default_factory=list)
    # Its filters and tests.
    helpers: list[Use[Helper]] = field(default_factory=list)
    pulls: list[Use[nodes.Call]] = field(default_factory=list)
    # Its calls of `var.value.get`, `var.json.get` and `conn.get`.
    lookups: list[Use[nodes.Call]] = field(default_factory=list)
    includes: list[Use[Inclusion]] = field(default_factory=list)
    # Whether it calls, filters or computes anything.
    computes: bool = False

    def constant(self, node: nodes.Node | None) -> object:
        """The value of an expression that is a constant. For any other, the node itself."""
        if isinstance(node, nodes.Const):
            return node.value
        if isinstance(node, nodes.Name):
            return self.constants.get(node.name, node)
        if isinstance(node, nodes.List | nodes.Tuple):
            return [self.constant(element) for element in node.items]
        if isinstance(node, nodes.Concat | nodes.Add):
            parts = [self.constant(child) for child in node.iter_child_nodes()]
            if all(isinstance(part, str) for part in parts):
                return "".join(map(str, parts))
        return node


def outline(template: nodes.Template, *, skipped_blocks: frozenset[str] = frozenset()) -> Outline:
    """The outline of a template. `skipped_blocks` names those that a template which extends it replaces."""
    outliner = _Outliner(skipped_blocks)
    outliner.visit(template, Reach.SURE)
    return outliner.found


def path_of(node: nodes.Node) -> tuple[str, ...]:
    """The parts of an expression such as `params.table` or `params["table"]`. Any other expression has none."""
    if isinstance(node, nodes.Name):
        return (node.name,)
    if isinstance(node, nodes.Getattr):
        last = node.attr
    elif (
        isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Const) and type(node.arg.value) is str
    ):
        last = node.arg.value
    else:
        return ()
    start = path_of(node.node)
    if not start:
        return ()
    return (*start, last)


class _Outliner:
    """Visits a template's nodes, and fills in `found`."""

    def __init__(self, skipped_blocks: frozenset[str]) -> None:
        self.found = Outline()
        self._skipped_blocks = skipped_blocks
        # The names that Jinja defines for the node that is being visited.
        self._jinjas_names: frozenset[str] = frozenset()
        # The ids of the nodes within the second argument of a `get`.
        self._fallbacks: set[int] = set()

    def visit(self, node: nodes.Node, reach: Reach, *, has_default: bool = False) -> None:
        if isinstance(node, nodes.Call | nodes.Filter | nodes.BinExpr | nodes.Getitem):
            self.found.computes = True
        path = path_of(node)
        if isinstance(node, nodes.Name) and node.ctx != "load":
            self.found.constants.pop(node.name, None)
            self.found.assigned.add(node.name)
        elif not path:
            outer_names = self._jinjas_names
            self._jinjas_names = outer_names.union(_NAMES_WITHIN.get(type(node), ()))
            self._visit_compound(node, reach)
            self._jinjas_names = outer_names
        elif path[0] not in self._jinjas_names:
            is_fallback = id(node) in self._fallbacks
            self.found.reads.append(Read(path, node.lineno, reach, has_default, is_fallback))

    def _visit_all(self, children: Iterable[nodes.Node], reach: Reach) -> None:
        for child in children:
            self.visit(child, reach)

    def _visit_compound(self, node: nodes.Node, reach: Reach) -> None:
        if isinstance(node, nodes.If):
            self._visit_if(node, reach)
        elif isinstance(node, nodes.CondExpr):
            self.visit(node.test, reach)
            self._visit_all(node.iter_child_nodes(exclude=("test",)), _behind(node.test, reach))
        elif isinstance(node, nodes.And | nodes.Or):
            self.visit(node.left, reach)
            self.visit(node.right, _behind(node.left, reach))
        elif isinstance(node, Helper):
            self._visit_helper(node, reach)
        elif isinstance(node, nodes.Assign):
            self._visit_assignment(node, reach)
        elif isinstance(node, nodes.Block) and node.name in self._skipped_blocks:
            return
        else:
            self._note(node, reach)
            self._visit_all(node.iter_child_nodes(), _within(node, reach))

    def _visit_if(self, node: nodes.If, reach: Reach) -> None:
        # Each arm is also behind the tests of the earlier ones.
        for arm in (node, *node.elif_):
            self.visit(arm.test, reach)
            reach = _behind(arm.test, reach)
            self._visit_all(arm.body, reach)
        self._visit_all(node.else_, reach)

    def _visit_helper(self, node: Helper, reach: Reach) -> None:
        self.found.helpers.append(Use(node, reach))
        is_default = node.name in _DEFAULT_FILTERS
        # The filter of a `{% filter %}` block has no operand.
        if node.node:
            self.visit(node.node, reach, has_default=is_default or isinstance(node, nodes.Test))
        if is_default:
            reach = Reach.GUARDED
        self._visit_all(node.iter_child_nodes(exclude=("node",)), reach)

    def _visit_assignment(self, node: nodes.Assign, reach: Reach) -> None:
        name = getattr(node.target, "name", "")
        is_first = name not in self.found.assigned
        self._visit_all(node.iter_child_nodes(), reach)
        if is_first and reach is Reach.SURE:
            value = self.found.constant(node.node)
            if not isinstance(value, nodes.Node):
                self.found.constants[name] = value

    def _note(self, node: nodes.Node, reach: Reach) -> None:
        """Notes a pull, a lookup, a fallback, an included file or a macro."""
        if isinstance(node, nodes.Call):
            callee = path_of(node.node)
            if callee in _PULLS:
                self.found.pulls.append(Use(node, reach))
            elif callee in _LOOKUPS:
                self.found.lookups.append(Use(node, reach))
            if isinstance(node.node, nodes.Getattr) and node.node.attr == "get":
                for fallback in node.args[1:]:
                    self._fallbacks.update(map(id, (fallback, *fallback.find_all(nodes.Node))))
        elif isinstance(node, Inclusion):
            self.found.includes.append(Use(node, reach))
            self.found.assigned.update(_names_imported_by(node))
        elif isinstance(node, nodes.Macro):
            self.found.assigned.add(node.name)


def _names_imported_by(node: Inclusion) -> list[str]:
    if isinstance(node, nodes.Import):
        return [node.target]
    names = []
    if isinstance(node, nodes.FromImport):
        for name in node.names:
            if isinstance(name, tuple):
                _, name = name
            names.append(name)
    return names


def _within(node: nodes.Node, reach: Reach) -> Reach:
    """The reach of what stands within a node that has this one."""
    if isinstance(node, nodes.Macro):
        return max(reach, Reach.CONDITIONAL)
    if isinstance(node, nodes.For) and node.test and _is_guard(node.test):
        return Reach.GUARDED
    return reach


def _behind(test: nodes.Node, reach: Reach) -> Reach:
    """The reach of what stands behind a test that has this one."""
    if _is_guard(test):
        return Reach.GUARDED
    return max(reach, Reach.CONDITIONAL)


def _is_guard(test: nodes.Node) -> bool:
    """Whether a condition asks if something is there."""
    asked = test
    if isinstance(test, nodes.Not):
        asked = test.node
    if path_of(asked) in _DATES:
        return True
    return any(map(_asks_for_presence, (test, *test.find_all(nodes.Node))))


def _asks_for_presence(node: nodes.Node) -> bool:
    if isinstance(node, nodes.Test):
        return True
    if isinstance(node, nodes.Filter):
        return node.name in _DEFAULT_FILTERS
    if isinstance(node, nodes.Operand):
        return node.op in ("in", "notin") and path_of(node.expr) == ("params",)
    return path_of(node) in _ABOUT_THE_RUN
