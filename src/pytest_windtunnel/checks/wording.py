"""Phrases and judgements that several checks share."""

import difflib
from collections.abc import Iterable

from pytest_windtunnel.corpus.records import FileRecord, Observation


def subject(observation: Observation) -> str:
    dag = f"Dag {observation.dag_id!r}"
    return f"task {observation.task_id!r} of {dag}" if observation.task_id else dag


def nearest(name: str, known: Iterable[str], likeness: float = 0.6) -> str | None:
    """A name in a task group comes first, since leaving out the group is the commonest slip."""
    names = sorted(known)
    grouped = [each for each in names if each.endswith(f".{name}") or name.endswith(f".{each}")]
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
    "conf": "dag_run.conf",
    "external_trigger": "dag_run.run_type",
    "get_task_instances": "ti.get_task_states(...)",
    "get_task_instance": "ti.get_task_states(...)",
    "schedule_interval": "dag.schedule",
}
_ABSENCES = {
    "removed": "which Airflow 3 removed from the context",
    "undated": "but this Dag's runs have no logical date",
    "unknown": "which is not in the context",
}


def absence(why: str) -> str:
    return _ABSENCES[why]


def replacement(name: str, why: str = "removed") -> str:
    """What to write for a name that the context lacks."""
    if why == "undated":
        return "Use `dag_run.run_after`, which every run has."
    if name in _INSTEAD:
        return f"Use `{_INSTEAD[name]}`."
    return "Derive it from `logical_date`, the data interval or `dag_run`."


def depends_on_lookups(record: FileRecord) -> bool:
    """Whether the file may make other tasks in production, where its Variables have values."""
    return any(lookup.outcome != "found" for lookup in record.lookups)
