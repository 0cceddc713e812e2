"""The part of a Dag that changed, as a Mermaid flowchart."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from pytest_windtunnel.checks.shared import dag_diff
from pytest_windtunnel.checks.shared.dag_diff import DagDiff, Edge

# More than this cannot be read, and Mermaid refuses a chart of over 500 edges.
_MOST_TASKS = 40
_MOST_EDGES = 120
_STYLES = {
    "added": "stroke:#1a7f37,stroke-width:3px",
    "removed": "stroke:#cf222e,stroke-width:3px,stroke-dasharray:5",
    "changed": "stroke:#bf8700,stroke-width:3px",
}
# A label is read as Markdown and as HTML too. Only within a word do `_`, `.` and `-` mean nothing to either.
_SPECIAL_CHARACTER = re.compile(r"[^\w.-]|(?<![^\W_])[_.-]|[_.-](?![^\W_])|(?<=www)\.")


def flowchart(before: Mapping[str, Any], after: Mapping[str, Any], also_changed: Sequence[str] = ()) -> str:
    """A chart of the changed tasks and their neighbours. It is empty if only the Dag's own fields differ.

    `also_changed` are tasks with a change that the two forms do not show, as in their code.
    """
    diff = dag_diff.diff(before, after)
    marks = dict.fromkeys(also_changed, "changed") | _marks(diff)
    changed = [*_changed_or_rewired(diff), *also_changed]
    arrows = _arrows(diff, dag_diff.edges(after), set(changed))
    # The changed tasks come first, so that they are the last to be left out.
    task_ids = dict.fromkeys(changed)
    for edge in arrows:
        task_ids.update(dict.fromkeys(edge))
    if not task_ids:
        return ""

    # Numbered, since an id such as `end` is a word of Mermaid's.
    nodes = {task_id: f"t{number}" for number, task_id in enumerate(list(task_ids)[:_MOST_TASKS])}
    drawable = [edge for edge in arrows if edge.upstream in nodes and edge.downstream in nodes]
    drawn = drawable[:_MOST_EDGES]
    lines = ["flowchart LR"]
    for task_id, node in nodes.items():
        lines.append(_box(node, task_id, marks.get(task_id)))
    for edge in drawn:
        lines.append(f"{nodes[edge.upstream]} {arrows[edge]} {nodes[edge.downstream]}")
    tasks_left_out = len(task_ids) - len(nodes)
    edges_left_out = len(arrows) - len(drawn)
    if tasks_left_out or edges_left_out:
        lines.append(f'more["Not drawn: {tasks_left_out:,} tasks, {edges_left_out:,} dependencies"]')
    for mark, style in _STYLES.items():
        if mark in marks.values():
            lines.append(f"classDef {mark} {style}")
    return "\n    ".join(lines)


def _marks(diff: DagDiff) -> dict[str, str]:
    """What happened to each task that was added, removed or changed."""
    marks = dict.fromkeys(diff.added_tasks, "added")
    marks |= dict.fromkeys(diff.removed_tasks, "removed")
    marks |= dict.fromkeys(diff.changed_tasks, "changed")
    return marks


def _changed_or_rewired(diff: DagDiff) -> list[str]:
    """The tasks whose neighbours are drawn. A task may be listed twice."""
    task_ids = [*diff.added_tasks, *diff.removed_tasks, *sorted(diff.changed_tasks)]
    came_or_went = {*diff.added_tasks, *diff.removed_tasks}
    for edge in diff.added_edges + diff.removed_edges:
        if came_or_went.isdisjoint(edge):
            task_ids += edge
    return task_ids


def _arrows(diff: DagDiff, current_edges: set[Edge], changed: set[str]) -> dict[Edge, str]:
    """Mermaid's arrow for each dependency that changed or that touches a changed task."""
    arrows = dict.fromkeys(diff.added_edges, "==>|added|")
    arrows |= dict.fromkeys(diff.removed_edges, "-.->|removed|")
    for edge in sorted(current_edges):
        if not changed.isdisjoint(edge):
            arrows.setdefault(edge, "-->")
    return arrows


def _box(node: str, task_id: str, mark: str | None) -> str:
    if mark:
        return f'{node}["{label(task_id)} ({mark})"]:::{mark}'
    return f'{node}["{label(task_id)}"]'


def label(name: str) -> str:
    """A name as text that Mermaid shows as it is."""
    return _SPECIAL_CHARACTER.sub(lambda match: f"#{ord(match[0])};", name)
