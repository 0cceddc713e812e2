"""What a running task finds in its context."""

from __future__ import annotations

import functools
import importlib
from typing import Any

from airflow import plugins_manager

from pytest_windtunnel.compat.probing import operators
from pytest_windtunnel.compat.version import AIRFLOW

if AIRFLOW >= (3, 0):
    from airflow.sdk.api.datamodels._generated import DagRun
    from airflow.sdk.definitions.context import Context
    from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

    _DECLARED = frozenset(Context.__annotations__)
    _RUNTIME = {"ti": RuntimeTaskInstance, "dag_run": DagRun}
else:
    from airflow.utils.context import KNOWN_CONTEXT_KEYS

    _DECLARED = frozenset(KNOWN_CONTEXT_KEYS)
    _RUNTIME = {}

_FOR_CALLBACKS = frozenset({"exception", "reason", "try_number"})
# Airflow 3 still declares these, and sets them nowhere.
_NEVER_SET = frozenset({"test_mode", "expanded_ti_count", "start_date"} if AIRFLOW >= (3, 0) else ())
_TASK_KEYS = _DECLARED - _FOR_CALLBACKS - _NEVER_SET
DATE_KEYS = frozenset(
    {"logical_date", "ds", "ds_nodash", "ts", "ts_nodash", "ts_nodash_with_tz"}
    | {f"data_interval_{end}" for end in ("start", "end")}
    | {f"prev_data_interval_{end}_success" for end in ("start", "end")}
)
REMOVED_KEYS = (
    frozenset(
        {"conf", "execution_date", "prev_execution_date_success", "triggering_dataset_events"}
        | {f"{when}_execution_date" for when in ("prev", "next")}
        | {
            f"{when}_ds{form}"
            for when in ("prev", "next", "yesterday", "tomorrow")
            for form in ("", "_nodash")
        }
    )
    - _DECLARED
)
ANY_KEY = _DECLARED | REMOVED_KEYS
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


def keys(*, dated: bool = True, callback: bool = False) -> frozenset[str]:
    present = _DECLARED if callback else _TASK_KEYS
    return present if dated else present - DATE_KEYS


def isolated_keys(cls: type) -> tuple[frozenset[str], frozenset[str]]:
    """The keys that a task in another interpreter always gets, and those that it may get."""
    base, *others = (
        frozenset(getattr(cls, f"{name}_SERIALIZABLE_CONTEXT_KEYS"))
        for name in ("BASE", "PENDULUM", "AIRFLOW")
    )
    return base, base.union(*others, {"templates_dict"})


def lacks(owner: str, name: str, dag: Any) -> bool:
    """Whether the context's `ti`, `dag_run` or `dag` has lost this attribute."""
    if not _RUNTIME or name not in _ONCE_THERE[owner]:
        return False
    cls = _RUNTIME.get(owner, type(dag))
    return not operators.definer(cls, name) and name not in getattr(cls, "model_fields", ())


@functools.cache
def macro_names() -> frozenset[str]:
    module = importlib.import_module("airflow.sdk.execution_time.macros" if _RUNTIME else "airflow.macros")
    return frozenset(
        {*dir(module), *(plugin["name"] for plugin in plugins_manager.get_plugin_info(["macros"]))}
    )
