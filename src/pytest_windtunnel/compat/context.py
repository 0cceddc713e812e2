"""What a running task finds in its context."""

from __future__ import annotations

import enum
import functools
from typing import Any

from pytest_windtunnel.compat import names, operators
from pytest_windtunnel.compat.version import AIRFLOW

_FOR_CALLBACKS = frozenset({"exception", "reason", "try_number"})
# Airflow 3 still declares these, and sets them nowhere.
_NEVER_SET = frozenset({"test_mode", "expanded_ti_count", "start_date"} if AIRFLOW >= (3, 0) else ())
DATE_KEYS = frozenset(
    {"logical_date", "ds", "ds_nodash", "ts", "ts_nodash", "ts_nodash_with_tz"}
    | {f"data_interval_{end}" for end in ("start", "end")}
    | {f"prev_data_interval_{end}_success" for end in ("start", "end")}
)
_KEYS_OF_AIRFLOW_2 = frozenset(
    {"conf", "execution_date", "prev_execution_date_success", "triggering_dataset_events"}
    | {f"{when}_execution_date" for when in ("prev", "next")}
    | {f"{when}_ds{form}" for when in ("prev", "next", "yesterday", "tomorrow") for form in ("", "_nodash")}
)
# What Airflow 2's objects had, and tasks often used. The installed classes say whether each is still there.
_ONCE_THERE = {
    "ti": {
        "execution_date",
        "logical_date",
        "get_dagrun",
        "dag_run",
        "previous_ti",
        "current_state",
        "set_state",
    },
    "dag_run": {"execution_date", "external_trigger", "get_task_instance", "get_task_instances", "get_dag"},
    "dag": {"schedule_interval", "get_dagrun", "get_last_dagrun", "following_schedule", "previous_schedule"},
}


class Absence(enum.Enum):
    """Why the context has no such key. The value ends a sentence about that key."""

    REMOVED = "which Airflow 3 removed from the context"
    UNDATED = "but this Dag's runs have no logical date"
    UNKNOWN = "which is not in the context"


@functools.cache
def keys(*, dated: bool = True, callback: bool = False) -> frozenset[str]:
    declared = frozenset(names.KNOWN_CONTEXT_KEYS or names.Context.__annotations__)
    present = declared if callback else declared - _FOR_CALLBACKS - _NEVER_SET
    return present if dated else present - DATE_KEYS


def is_key_on_any_version(name: str) -> bool:
    return name in keys(callback=True) or name in _KEYS_OF_AIRFLOW_2


def absence(key: str) -> Absence:
    if key in _KEYS_OF_AIRFLOW_2 and key not in keys(callback=True):
        return Absence.REMOVED
    return Absence.UNDATED if key in DATE_KEYS else Absence.UNKNOWN


def isolated_keys(cls: type) -> tuple[frozenset[str], frozenset[str]]:
    """The keys that a task in another interpreter always gets, and those that it may get."""
    base, *others = (
        frozenset(getattr(cls, f"{name}_SERIALIZABLE_CONTEXT_KEYS"))
        for name in ("BASE", "PENDULUM", "AIRFLOW")
    )
    return base, base.union(*others, {"templates_dict"})


def lacks(owner: str, name: str, dag: Any) -> bool:
    """Whether the context's `ti`, `dag_run` or `dag` has lost this attribute."""
    if AIRFLOW < (3, 0) or name not in _ONCE_THERE[owner]:
        return False
    cls = {"ti": names.RuntimeTaskInstance, "dag_run": names.RuntimeDagRun}.get(owner, type(dag))
    return not operators.definer(cls, name) and name not in getattr(cls, "model_fields", ())


@functools.cache
def macro_names() -> frozenset[str]:
    plugins = names.plugins_manager.get_plugin_info(["macros"])
    return frozenset({*dir(names.macros), *(plugin["name"] for plugin in plugins)})
