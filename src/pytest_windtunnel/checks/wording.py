"""Phrases that several checks share."""

import difflib
from collections.abc import Iterable

from pytest_windtunnel.corpus.records import Observation


def subject(observation: Observation) -> str:
    dag = f"Dag {observation.dag_id!r}"
    return f"task {observation.task_id!r} of {dag}" if observation.task_id else dag


def nearest(name: str, known: Iterable[str]) -> str | None:
    """A name in a task group comes first, since leaving out the group is the commonest slip."""
    names = sorted(known)
    grouped = [each for each in names if each.endswith(f".{name}") or name.endswith(f".{each}")]
    return next(iter(grouped or difflib.get_close_matches(name, names, 1)), None)


def suggestion(name: str, known: Iterable[str]) -> str:
    return f"Did you mean {near!r}? " if (near := nearest(name, known)) else ""
