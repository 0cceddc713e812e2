"""The part of a Dag that changed, as a Mermaid flowchart."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from pytest_windtunnel.checks.shared import dag_diff

# More than this cannot be read, and Mermaid refuses a chart of over 500 edges.
_MOST_TASKS = 40
_MOST_EDGES = 120
_STYLES = {
    "added": "stroke:#1a7f37,stroke-width:3px",
    "removed": "stroke:#cf222e,stroke-width:3px,stroke-dasharray:5",
    "changed": "stroke:#bf8700,stroke-width:3px",
}
# A label is Markdown and HTML too. Within a word, these three mean nothing to either.
_SPECIAL = re.compile(r"[^\w.-]|(?<![^\W_])[_.-]|[_.-](?![^\W_])|(?<=www)\.")


def flowchart(before: Mapping[str, Any], after: Mapping[str, Any]) -> str:
    """The changed tasks and their neighbours. It is empty if only the Dag's own fields differ."""
    diff = dag_diff.diff(before, after)
    marks = dict.fromkeys(diff.added_tasks, "added") | dict.fromkeys(diff.removed_tasks, "removed")
    rewired = [edge for edge in (*diff.added_edges, *diff.removed_edges) if marks.keys().isdisjoint(edge)]
    marks |= dict.fromkeys(sorted(diff.changed_tasks), "changed")
    changed = dict.fromkeys([*marks, *(name for edge in rewired for name in edge)])
    arrows = dict.fromkeys(diff.added_edges, "==>|added|") | dict.fromkeys(
        diff.removed_edges, "-.->|removed|"
    )
    for edge in sorted(dag_diff.edges(after)):
        if not changed.keys().isdisjoint(edge):
            arrows.setdefault(edge, "-->")
    tasks = list(dict.fromkeys([*changed, *(name for edge in arrows for name in edge)]))
    # Numbered, since an id such as `end` is a word of Mermaid's.
    nodes = {name: f"t{number}" for number, name in enumerate(tasks[:_MOST_TASKS])}
    lines = [
        f'{node}["{label(name)} ({marks[name]})"]:::{marks[name]}'
        if name in marks
        else f'{node}["{label(name)}"]'
        for name, node in nodes.items()
    ]
    drawn = [edge for edge in arrows if nodes.keys() >= set(edge)][:_MOST_EDGES]
    lines += [f"{nodes[first]} {arrows[first, second]} {nodes[second]}" for first, second in drawn]
    if len(nodes) < len(tasks) or len(drawn) < len(arrows):
        lines.append(
            f'more["Not drawn: {len(tasks) - len(nodes):,} tasks, {len(arrows) - len(drawn):,} dependencies"]'
        )
    lines += [f"classDef {mark} {style}" for mark, style in _STYLES.items() if mark in marks.values()]
    return "\n    ".join(["flowchart LR", *lines]) if nodes else ""


def label(name: str) -> str:
    return _SPECIAL.sub(lambda match: f"#{ord(match[0])};", name)
