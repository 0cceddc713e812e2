"""Phrases that the messages and fixes of several checks share."""

import difflib
from collections.abc import Iterable

from pytest_windtunnel.compat.dag_protocols import Dag, Operator


def subject(dag_id: str, task_id: str | None = None) -> str:
    """The words by which a message names a task, or without a task a Dag."""
    if task_id:
        return f"task {task_id!r} of Dag {dag_id!r}"
    return f"Dag {dag_id!r}"


def subject_of(dag: Dag, task: Operator | None) -> str:
    """The words by which a message names a live task, or without a task a live Dag."""
    if task:
        return subject(dag.dag_id, task.task_id)
    return subject(dag.dag_id)


def names_of(dag: Dag, task: Operator | None, *more: str) -> tuple[str, ...]:
    """The `subject` of a finding about a task or a Dag: their ids, and then the other names that it is about."""
    if task:
        return (dag.dag_id, task.task_id, *more)
    return (dag.dag_id, *more)


def count(number: int, noun: str) -> str:
    """The number with its noun, as in `1 file` and `1,200 files`."""
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {noun}s"


def nearest(name: str, known: Iterable[str], likeness: float = 0.6) -> str | None:
    """The known name that was most likely meant, if any is near enough."""
    candidates = sorted(known)
    # Leaving out a task's group, or adding one, is the commonest slip.
    for candidate in candidates:
        if candidate.endswith(f".{name}") or name.endswith(f".{candidate}"):
            return candidate
    for candidate in candidates:
        if candidate != name and candidate.casefold() == name.casefold():
            return candidate
    matches = difflib.get_close_matches(name, candidates, n=1, cutoff=likeness)
    if matches:
        return matches[0]
    by_folded = {candidate.casefold(): candidate for candidate in candidates}
    matches = difflib.get_close_matches(name.casefold(), by_folded, n=1, cutoff=likeness)
    if matches:
        return by_folded[matches[0]]
    return None


def suggestion(name: str, known: Iterable[str]) -> str:
    """A "Did you mean" sentence, with a space after it, to start a fix with. It is empty if no name is near."""
    near = nearest(name, known)
    if near:
        return f"Did you mean {near!r}? "
    return ""
