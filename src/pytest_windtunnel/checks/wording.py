"""Phrases that several checks share."""

import difflib
from collections.abc import Iterable
from typing import Any

from pytest_windtunnel.compat.context import Absence
from pytest_windtunnel.compat.version import AIRFLOW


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


_INSTEAD = {
    "execution_date": "logical_date",
    "next_execution_date": "data_interval_end",
    "next_ds": "data_interval_end | ds",
    "next_ds_nodash": "data_interval_end | ds_nodash",
    "prev_execution_date_success": "prev_data_interval_start_success",
    "yesterday_ds": "macros.ds_add(ds, -1)",
    "tomorrow_ds": "macros.ds_add(ds, 1)",
    "triggering_dataset_events": "triggering_asset_events",
    "conf": "airflow.configuration.conf",
    "external_trigger": "dag_run.run_type",
    "get_task_instances": "ti.get_task_states(...)",
    "get_task_instance": "ti.get_task_states(...)",
    "schedule_interval": "dag.schedule",
}


def lack(name: str, class_name: str, members: Iterable[str]) -> tuple[str, str]:
    """For an attribute that an object of the context does not have: the end of the message, and the fix."""
    if name in _INSTEAD and AIRFLOW >= (3, 0):
        return "which Airflow 3 removed", replacement(name)
    fix = suggestion(name, (member for member in members if not member.startswith("_")))
    return f"which {class_name} does not have", fix or "Read it from another object of the context."


def replacement(name: str, absence: Absence = Absence.REMOVED) -> str:
    """What to write for a name that the context lacks."""
    if absence is Absence.UNDATED:
        return "Use `dag_run.run_after`, which every run has."
    if name in _INSTEAD:
        return f"Use `{_INSTEAD[name]}`."
    return "Derive it from `logical_date`, the data interval or `dag_run`."
