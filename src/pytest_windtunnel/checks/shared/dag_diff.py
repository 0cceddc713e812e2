"""How two serialized forms of a Dag differ. The snapshot check and the version check both ask."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from typing import Any, NamedTuple

_LONGEST_VALUE = 60
_TASKS_NAMED = 3
_EDGES = "downstream_task_ids"
_DATES = ("start_date", "end_date")
_DURATIONS = ("retry_delay", "max_retry_delay", "execution_timeout", "dagrun_timeout")


class Change(NamedTuple):
    # Empty for a field of the Dag itself.
    task_id: str
    path: tuple[str, ...]
    # None where Airflow left the default out.
    before: Any
    after: Any


@dataclass
class DagDiff:
    added_tasks: list[str]
    removed_tasks: list[str]
    added_edges: list[tuple[str, str]]
    removed_edges: list[tuple[str, str]]
    # The Dag's own fields first, and then those of the tasks that both sides have.
    changes: list[Change]

    @property
    def changed_tasks(self) -> set[str]:
        """Those with a change to any field but their dependencies."""
        return {change.task_id for change in self.changes if change.task_id and change.path != (_EDGES,)}

    def in_words(self) -> list[str]:
        lines = [f"task {name!r} added" for name in self.added_tasks]
        lines += [f"task {name!r} removed" for name in self.removed_tasks]
        lines += sorted(f"dependency {first} >> {second} added" for first, second in self.added_edges)
        lines += sorted(f"dependency {first} >> {second} removed" for first, second in self.removed_edges)
        alike: dict[str, list[str]] = {}
        for change in self.changes:
            words = f"{'.'.join(change.path)} {_shown(change.before)} to {_shown(change.after)}"
            if not change.task_id:
                lines.append(f"Dag: {words}")
            elif change.path != (_EDGES,):
                alike.setdefault(words, []).append(change.task_id)
        return lines + [f"{_naming(names)}: {words}" for words, names in alike.items()]


def diff(before: Mapping[str, Any], after: Mapping[str, Any]) -> DagDiff:
    old, new = _tasks(before), _tasks(after)
    old_edges, new_edges = edges(before), edges(after)
    # Task groups repeat the list of tasks.
    told = {"tasks", "task_group", "_task_group"} if old.keys() != new.keys() else {"tasks"}
    changes = list(_changes("", _without(before, told), _without(after, told)))
    for name in sorted(old.keys() & new.keys()):
        changes += _changes(name, old[name], new[name])
    return DagDiff(
        sorted(new.keys() - old.keys()),
        sorted(old.keys() - new.keys()),
        sorted(new_edges - old_edges),
        sorted(old_edges - new_edges),
        changes,
    )


def _tasks(dag: Any) -> dict[str, Any]:
    return {
        str(task["task_id"]): task for task in (wrapped.get("__var", wrapped) for wrapped in dag["tasks"])
    }


def edges(dag: Mapping[str, Any]) -> set[tuple[str, str]]:
    return {(name, str(after)) for name, task in _tasks(dag).items() for after in task.get(_EDGES, ())}


def _without(fields: Mapping[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in names}


def _changes(task_id: str, before: Any, after: Any, path: tuple[str, ...] = ()) -> Iterator[Change]:
    name = path[-1] if path else ""
    before, after = _plain(before, name), _plain(after, name)
    if isinstance(before, dict) or isinstance(after, dict):
        sides: list[Any] = [{} if side is None else side for side in (before, after)]
        if all(isinstance(side, dict) for side in sides):
            for key in sorted({*sides[0], *sides[1]}):
                inner = path if key == "partial_kwargs" else (*path, key.lstrip("_"))
                yield from _changes(task_id, sides[0].get(key), sides[1].get(key), inner)
            return
    if before != after:
        yield Change(task_id, path, before, after)


def _plain(value: Any, name: str) -> Any:
    """Without Airflow's type tags. Dates and durations are stored as seconds."""
    kind = "datetime" if name in _DATES else "timedelta" if name in _DURATIONS else ""
    if isinstance(value, dict) and value.keys() == {"__type", "__var"}:
        kind, value = str(value["__type"]), value["__var"]
        if "." in kind and isinstance(value, dict):
            return {"class": kind.rpartition(".")[2], **value}
    if kind in ("datetime", "timedelta") and isinstance(value, int | float) and abs(value) < 1e10:
        return datetime.fromtimestamp(value, timezone.utc) if kind == "datetime" else timedelta(seconds=value)
    if name == "params" and isinstance(value, list) and all(_is_pair(pair) for pair in value):
        return dict(value)
    return value


def _is_pair(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and isinstance(value[0], str)


def _shown(value: Any) -> str:
    if value is None:
        # Airflow leaves out whatever has its default value.
        return "default"
    text = str(value) if isinstance(value, datetime | timedelta) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}…"


def _naming(tasks: list[str]) -> str:
    more = f" and {len(tasks) - _TASKS_NAMED:,} more" if len(tasks) > _TASKS_NAMED else ""
    return f"task{'s' * (len(tasks) > 1)} {', '.join(map(repr, tasks[:_TASKS_NAMED]))}{more}"
