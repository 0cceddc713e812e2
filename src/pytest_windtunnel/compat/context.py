"""What a running task finds in its context."""

from __future__ import annotations

import enum
import functools
import inspect
from datetime import datetime, timezone
from types import SimpleNamespace
from typing import Any

from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.patching import replaced
from pytest_windtunnel.compat.version import AIRFLOW

# Airflow 2 asks the database for the previous run.
_EMPTY_DATABASE = SimpleNamespace(scalar=lambda query: None)
_FOR_CALLBACKS = frozenset({"exception", "reason", "try_number"})
# Airflow 3 still declares these, and sets them nowhere.
_NEVER_SET = frozenset({"test_mode", "expanded_ti_count", "start_date"} if AIRFLOW >= (3, 0) else ())
# From Airflow 3.4, only for the tasks of a loop.
_LOOP_KEY = "loop"
# The XCom key of what a task returns.
RETURN_KEY = "return_value"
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


class Absence(enum.Enum):
    """Why the context has no such key. The value ends a sentence about that key."""

    REMOVED = "which Airflow 3 removed from the context"
    UNDATED = "but this Dag's runs have no logical date"
    UNKNOWN = "which is not in the context"


@functools.cache
def keys(*, dated: bool = True, callback: bool = False, in_loop: bool = False) -> frozenset[str]:
    """The keys of a task's context, or of a callback's."""
    present = frozenset(names.KNOWN_CONTEXT_KEYS or names.Context.__annotations__)
    if not callback:
        present -= _FOR_CALLBACKS | _NEVER_SET
    if not callback and not in_loop:
        present -= {_LOOP_KEY}
    if not dated:
        present -= DATE_KEYS
    return present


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


def sample_context(dag: Any, task: Any, interval: tuple[datetime, datetime]) -> dict[str, Any]:
    """Airflow's own context for a scheduled run, made with no database and no supervisor.

    It has no params and no plugin's macros, for which the task SDK would run every plugin again. A mapped
    task has no context before it is expanded, so `task` may be None.
    """
    if task is None:
        task = names.EmptyOperator(task_id="sample", dag=names.DAG(dag.dag_id, schedule=None))
    with replaced(names.macro_integrator, "integrate_macros_plugins", lambda: None):
        return _sample_context(dag, task, interval)


def _sample_context(dag: Any, task: Any, interval: tuple[datetime, datetime]) -> dict[str, Any]:
    start, end = (datetime.fromtimestamp(date.timestamp(), timezone.utc) for date in interval)
    run = {
        "dag_id": dag.dag_id,
        "run_id": f"scheduled__{end.isoformat()}",
        "run_type": "scheduled",
        "start_date": end,
    }
    if AIRFLOW < (3, 0):
        instance = names.TaskInstance(task, run_id=run["run_id"])
        instance.dag_run = names.DagRun(**run, execution_date=start, data_interval=(start, end))
        instance.start_date = end
        with replaced(inspect.getmodule(names.TaskInstance), "process_params", lambda *args, **kwargs: {}):
            return dict(names.read(instance.get_template_context(session=_EMPTY_DATABASE), "context_values"))
    dates = {"logical_date": start, "data_interval_start": start, "data_interval_end": end, "run_after": end}
    instance = _construct(
        names.RuntimeTaskInstance, run | {"task": task, "task_id": task.task_id, "try_number": 1}
    )
    dag_run = _construct(names.RuntimeDagRun, run | dates | {"consumed_asset_events": []})
    names.write(instance, "context_from_server", _construct(names.comms.TIRunContext, {"dag_run": dag_run}))
    with replaced(names.task_runner, "process_params", lambda *args, **kwargs: {}):
        return dict(instance.get_template_context())


def _construct(model: Any, values: dict[str, Any]) -> Any:
    """With every field, and None for each that is required and not given."""
    required = {name: None for name, field in model.model_fields.items() if field.is_required()}
    return model.model_construct(
        **required | {name: values[name] for name in values.keys() & model.model_fields.keys()}
    )


def object_class(key: str) -> type:
    """That of the context's `ti` or `dag_run`."""
    if key == "ti":
        return names.RuntimeTaskInstance or names.TaskInstance
    return names.RuntimeDagRun or names.DagRun


def instance_method(name: str) -> Any:
    """A method of the context's `ti`, as a plain function."""
    return inspect.unwrap(getattr(object_class("ti"), name))


def connection_class() -> type:
    """That of what `conn.x` gives."""
    return names.SdkConnection or names.ConnectionModel


@functools.cache
def macro_names() -> frozenset[str]:
    plugins = names.plugins_manager.get_plugin_info(["macros"])
    return frozenset({*dir(names.macros), *(plugin["name"] for plugin in plugins)})
