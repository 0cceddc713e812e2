"""Say in words how a Dag differs from its snapshot."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta, timezone
from typing import Any

_LONGEST_VALUE = 60
_TASKS_NAMED = 3
_DATES = ("start_date", "end_date")
_DURATIONS = ("retry_delay", "max_retry_delay", "execution_timeout", "dagrun_timeout")


def in_words(before: Any, after: Mapping[str, Any]) -> list[str]:
    try:
        old, new = _tasks(before), _tasks(after)
        old_edges, new_edges = _edges(old), _edges(new)
    except (AttributeError, KeyError, TypeError):
        return ["the committed file is not a snapshot of a Dag"]
    lines = [f"task {name!r} added" for name in sorted(new.keys() - old.keys())]
    lines += [f"task {name!r} removed" for name in sorted(old.keys() - new.keys())]
    lines += [f"dependency {edge} added" for edge in sorted(new_edges - old_edges)]
    lines += [f"dependency {edge} removed" for edge in sorted(old_edges - new_edges)]
    # Task groups repeat the list of tasks.
    told = {"tasks", "task_group", "_task_group"} if old.keys() != new.keys() else {"tasks"}
    lines += [f"Dag: {change}" for change in _changes(_without(before, told), _without(after, told))]
    alike: dict[str, list[str]] = {}
    for name in sorted(old.keys() & new.keys()):
        was, now = (_without(side[name], {"downstream_task_ids"}) for side in (old, new))
        for change in _changes(was, now):
            alike.setdefault(change, []).append(name)
    return lines + [f"{_naming(names)}: {change}" for change, names in alike.items()]


def _tasks(dag: Any) -> dict[str, Any]:
    return {str(task["task_id"]): task for task in (each.get("__var", each) for each in dag["tasks"])}


def _edges(tasks: Mapping[str, Any]) -> set[str]:
    return {
        f"{name} >> {after}" for name, task in tasks.items() for after in task.get("downstream_task_ids", ())
    }


def _without(fields: Mapping[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in names}


def _changes(before: Any, after: Any, path: str = "") -> Iterator[str]:
    name = path.rpartition(".")[2]
    before, after = _plain(before, name), _plain(after, name)
    if isinstance(before, dict) or isinstance(after, dict):
        sides: list[Any] = [{} if side is None else side for side in (before, after)]
        if all(isinstance(side, dict) for side in sides):
            for key in sorted({*sides[0], *sides[1]}):
                inner = path if key == "partial_kwargs" else f"{path}.{key.lstrip('_')}".lstrip(".")
                yield from _changes(sides[0].get(key), sides[1].get(key), inner)
            return
    if before != after:
        yield f"{path} {_shown(before)} to {_shown(after)}"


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
