"""How two serialized forms of a Dag differ: in their tasks, their dependencies and their fields."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, timezone
from typing import Any, NamedTuple

from pytest_windtunnel.checks.shared import text_diff
from pytest_windtunnel.checks.shared.stable_form import untagged

_EDGES_FIELD = "downstream_task_ids"
# Airflow stores these as a number of seconds, with no tag of their type.
_DATE_FIELDS = ("start_date", "end_date")
_DURATION_FIELDS = ("retry_delay", "max_retry_delay", "execution_timeout", "dagrun_timeout")
# Python has no date for a much greater number.
_MOST_SECONDS = 1e10
_LONGEST_VALUE = 60
_TASKS_NAMED = 3


class Lines(str):
    """A text, such as a query, that is compared by lines however short it is."""


class Difference(NamedTuple):
    """One change in words."""

    # Such as "retries 1 to 3", or "sql changed".
    words: str
    # For a long value, a diff by lines.
    lines: tuple[str, ...] = ()


class Edge(NamedTuple):
    """A dependency between two tasks."""

    upstream: str
    downstream: str


class Change(NamedTuple):
    """One field that differs."""

    # Empty for a field of the Dag itself.
    task_id: str
    # The field's name, and the keys within it.
    path: tuple[str, ...]
    # None where Airflow left the default out.
    before: object
    after: object

    @property
    def is_of_edges(self) -> bool:
        return self.path == (_EDGES_FIELD,)

    @property
    def difference(self) -> Difference:
        field = ".".join(self.path)
        if self.before is None and isinstance(self.after, dict):
            return Difference(f"{field} added", (f"+ {_shown(self.after)}",))
        if self.after is None and isinstance(self.before, dict):
            return Difference(f"{field} removed", (f"- {_shown(self.before)}",))
        if not _needs_lines(self.before) and not _needs_lines(self.after):
            before, after = text_diff.around_difference(
                self._in_words(self.before), self._in_words(self.after), _LONGEST_VALUE
            )
            return Difference(f"{field} {before} to {after}")
        lines = text_diff.changed_lines(_as_lines(self.before), _as_lines(self.after))
        if not lines:
            return Difference(f"{field} changed only in its line ends or its type")
        return Difference(f"{field} changed", lines)

    def _in_words(self, value: object) -> str:
        # A param's default cannot itself be "default".
        if value is None and self.path[-1] == "default":
            return "None"
        return _shown(value)


@dataclass
class DagDiff:
    """All that differs between two forms of a Dag."""

    added_tasks: list[str]
    removed_tasks: list[str]
    added_edges: list[Edge]
    removed_edges: list[Edge]
    # The Dag's own fields first, and then those of the tasks that both sides have.
    changes: list[Change]

    @property
    def changed_tasks(self) -> set[str]:
        """The tasks with a change to any field but their dependencies."""
        return {change.task_id for change in self.changes if change.task_id and not change.is_of_edges}

    def renaming(self, new_ids: Mapping[str, str]) -> DagDiff:
        """The same without the dependencies that came and went only because these tasks got new ids."""
        followed = {Edge(*(new_ids.get(name, name) for name in edge)): edge for edge in self.removed_edges}
        added = [edge for edge in self.added_edges if edge not in followed]
        removed = [old for new, old in followed.items() if new not in self.added_edges]
        return replace(self, added_edges=added, removed_edges=removed)

    def edges_in_words(self) -> list[str]:
        """A line for each dependency that came or went."""
        lines = sorted(f"dependency {edge.upstream} >> {edge.downstream} added" for edge in self.added_edges)
        lines += sorted(
            f"dependency {edge.upstream} >> {edge.downstream} removed" for edge in self.removed_edges
        )
        return lines

    def in_words(self) -> list[str]:
        """A line for each difference, and below some an indented diff. What several tasks share is told once."""
        lines = [f"task {name!r} added" for name in self.added_tasks]
        lines += [f"task {name!r} removed" for name in self.removed_tasks]
        lines += self.edges_in_words()
        tasks_by_difference: dict[Difference, list[str]] = {}
        for change in self.changes:
            if not change.task_id:
                lines += _told("Dag", change.difference)
            elif not change.is_of_edges:
                tasks_by_difference.setdefault(change.difference, []).append(change.task_id)
        for difference, task_ids in tasks_by_difference.items():
            lines += _told(tasks_in_words(task_ids, _TASKS_NAMED), difference)
        return lines


def _told(subject: str, difference: Difference) -> list[str]:
    return [f"{subject}: {difference.words}", *(f"    {line}" for line in difference.lines)]


def diff(before: Mapping[str, Any], after: Mapping[str, Any]) -> DagDiff:
    """How the serialized Dag `after` differs from `before`."""
    old_tasks = _tasks_by_id(before)
    new_tasks = _tasks_by_id(after)
    left_out = {"tasks"}
    if old_tasks.keys() != new_tasks.keys():
        # The groups would only repeat which tasks came and went.
        left_out |= {"task_group", "_task_group"}
    changes = list(_changes("", (), _without(before, left_out), _without(after, left_out)))
    for task_id in sorted(old_tasks.keys() & new_tasks.keys()):
        changes += _changes(task_id, (), old_tasks[task_id], new_tasks[task_id])
    old_edges = edges(before)
    new_edges = edges(after)
    return DagDiff(
        added_tasks=sorted(new_tasks.keys() - old_tasks.keys()),
        removed_tasks=sorted(old_tasks.keys() - new_tasks.keys()),
        added_edges=sorted(new_edges - old_edges),
        removed_edges=sorted(old_edges - new_edges),
        changes=changes,
    )


def edges(dag: Mapping[str, Any]) -> set[Edge]:
    """Every dependency of a serialized Dag."""
    found = set()
    for task_id, task in _tasks_by_id(dag).items():
        for downstream in task.get(_EDGES_FIELD, ()):
            found.add(Edge(task_id, str(downstream)))
    return found


def _tasks_by_id(dag: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    return {str(task["task_id"]): task for task in map(untagged, dag["tasks"])}


def _without(fields: Mapping[str, object], names: set[str]) -> dict[str, object]:
    return {name: value for name, value in fields.items() if name not in names}


def _changes(task_id: str, path: tuple[str, ...], before: object, after: object) -> Iterator[Change]:
    """The changes within the field at `path`. Dicts are compared key by key, and anything else as a whole."""
    if path:
        before = _decoded(path[-1], before)
        after = _decoded(path[-1], after)
    # Such as a param, which is one change with all its keys.
    has_come_or_gone = len(path) > 1 and (before is None or after is None) and bool(before or after)
    if isinstance(before, dict | None) and isinstance(after, dict | None) and not has_come_or_gone:
        old = before or {}
        new = after or {}
        for key in sorted(old.keys() | new.keys()):
            yield from _changes(task_id, _path_to(key, path), old.get(key), new.get(key))
    elif before != after:
        yield Change(task_id, path, before, after)


def _path_to(key: str, path: tuple[str, ...]) -> tuple[str, ...]:
    """The path of a key as the user wrote it: a mapped task's arguments are its own, and none starts with `_`."""
    if key == "partial_kwargs":
        return path
    return (*path, key.lstrip("_"))


def _decoded(field: str, value: object) -> object:
    """A stored value without the tag of its type, with seconds as a date or a duration and params as a dict."""
    kind = _untagged_type_of(field)
    if isinstance(value, dict) and value.keys() == {"__type", "__var"}:
        kind = str(value["__type"])
        value = value["__var"]
        if "." in kind and isinstance(value, dict):
            return {"class": kind.rpartition(".")[2], **value}
    if isinstance(value, int | float) and abs(value) < _MOST_SECONDS:
        if kind == "datetime":
            return datetime.fromtimestamp(value, timezone.utc)
        if kind == "timedelta":
            return timedelta(seconds=value)
    if field == "params" and isinstance(value, list) and all(map(_is_named_pair, value)):
        return dict(value)
    return value


def _untagged_type_of(field: str) -> str:
    if field in _DATE_FIELDS:
        return "datetime"
    if field in _DURATION_FIELDS:
        return "timedelta"
    return ""


def _is_named_pair(value: object) -> bool:
    return isinstance(value, list) and len(value) == 2 and isinstance(value[0], str)


def _needs_lines(value: object) -> bool:
    if isinstance(value, str):
        return isinstance(value, Lines) or "\n" in value.strip()
    return isinstance(value, dict | list) and len(_shown(value)) > _LONGEST_VALUE


def _as_lines(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return "\n".join(map(_shown, value))
    return _shown(value)


def _shown(value: object) -> str:
    # Airflow leaves out whatever has its default value.
    if value is None:
        return "default"
    if isinstance(value, datetime | timedelta):
        return str(value)
    return json.dumps(_without_tags(value), ensure_ascii=False, default=str)


def _without_tags(value: object) -> object:
    value = _decoded("", value)
    if isinstance(value, dict):
        return {key: _without_tags(member) for key, member in value.items()}
    if isinstance(value, list):
        return [_without_tags(member) for member in value]
    return value


def tasks_in_words(task_ids: Sequence[str], most: int) -> str:
    """Such as "task 'a'", "tasks 'a', 'b'" or "12 tasks ('a', 'b' and 10 more)"."""
    if len(task_ids) == 1:
        return f"task {task_ids[0]!r}"
    if len(task_ids) <= _TASKS_NAMED:
        return f"tasks {listed(task_ids, most)}"
    return f"{len(task_ids):,} tasks ({listed(task_ids, most)})"


def listed(names: Sequence[str], most: int) -> str:
    """The first few names in quotes, and a count of the others."""
    named = ", ".join(map(repr, names[:most]))
    if len(names) > most:
        return f"{named} and {len(names) - most:,} more"
    return named
