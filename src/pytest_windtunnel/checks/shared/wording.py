"""Phrases that several checks share."""

import difflib
from collections.abc import Iterable
from typing import Any


def subject(dag_id: str, task_id: str | None = None) -> str:
    return f"task {task_id!r} of Dag {dag_id!r}" if task_id else f"Dag {dag_id!r}"


def subject_of(dag: Any, task: Any) -> str:
    return subject(dag.dag_id, task and task.task_id)


def names_of(dag: Any, task: Any, *more: str) -> tuple[str, ...]:
    """A finding's `subject`."""
    return tuple(filter(None, (dag.dag_id, task and task.task_id, *more)))


def nearest(name: str, known: Iterable[str], likeness: float = 0.6) -> str | None:
    """A name in a task group comes first, since leaving out the group is the commonest slip."""
    names = sorted(known)
    grouped = [other for other in names if other.endswith(f".{name}") or name.endswith(f".{other}")]
    return next(iter(grouped or difflib.get_close_matches(name, names, 1, likeness)), None)


def suggestion(name: str, known: Iterable[str]) -> str:
    return f"Did you mean {near!r}? " if (near := nearest(name, known)) else ""
