"""What a running task finds in its context."""

from __future__ import annotations

import enum
import functools
import inspect
from collections.abc import Sequence
from datetime import datetime, timezone
from types import SimpleNamespace
from typing import Any, NamedTuple

from pytest_windtunnel.compat import names, operators, timetables
from pytest_windtunnel.compat.dag_protocols import Dag, Operator, Params
from pytest_windtunnel.compat.patching import replaced
from pytest_windtunnel.compat.version import AIRFLOW

# The XCom key of what a task returns.
RETURN_KEY = "return_value"
# A run without a logical date has none of these.
DATE_KEYS = frozenset(
    {
        "logical_date",
        "ds",
        "ds_nodash",
        "ts",
        "ts_nodash",
        "ts_nodash_with_tz",
        "data_interval_start",
        "data_interval_end",
        "prev_data_interval_start_success",
        "prev_data_interval_end_success",
    }
)
_ONLY_FOR_CALLBACKS = frozenset({"exception", "reason", "try_number"})
_AFTER_AN_ERROR = ("on_failure_callback", "on_retry_callback")
_BEFORE_THE_WORK = ("on_execute_callback", "pre_execute")
_OF_A_MISSED_SLA = frozenset({"dag", "task_list", "blocking_task_list", "slas", "blocking_tis"})
_ONLY_IN_LOOPS = frozenset({"loop"})
# Airflow 3 still declares these, and sets them nowhere.
_NEVER_SET = frozenset({"test_mode", "expanded_ti_count", "start_date"})
_KEYS_OF_AIRFLOW_2 = frozenset(
    {
        "conf",
        "execution_date",
        "next_execution_date",
        "prev_execution_date",
        "prev_execution_date_success",
        "triggering_dataset_events",
        "next_ds",
        "next_ds_nodash",
        "prev_ds",
        "prev_ds_nodash",
        "tomorrow_ds",
        "tomorrow_ds_nodash",
        "yesterday_ds",
        "yesterday_ds_nodash",
    }
)
# Airflow 2 asks the database for the previous run.
_EMPTY_DATABASE = SimpleNamespace(scalar=lambda query: None)


class Absence(enum.Enum):
    """Why the context has no such key. The value ends a sentence about that key."""

    REMOVED = "which Airflow 3 removed from the context"
    UNDATED = "but this Dag's runs have no logical date"
    UNKNOWN = "which is not in the context"


@functools.cache
def keys(*, dated: bool = True, callback: bool = False, in_loop: bool = False) -> frozenset[str]:
    """The keys of a task's context, or of a callback's."""
    present = frozenset(names.KNOWN_CONTEXT_KEYS or names.Context.__annotations__)
    if not dated:
        present -= DATE_KEYS
    if callback:
        return present
    present -= _ONLY_FOR_CALLBACKS
    if AIRFLOW >= (3, 0):
        present -= _NEVER_SET
    if not in_loop:
        present -= _ONLY_IN_LOOPS
    return present


def template_keys(task: Operator) -> frozenset[str]:
    """The keys that a task's templates can read."""
    # `PythonOperator` adds this one only after its templates are rendered.
    present = keys(in_loop=operators.loop_of(task) is not None) - {"templates_dict"}
    if not any(timetables.assets([*task.inlets, *task.outlets])):
        present -= {"asset_state_store"}
    return present


def notifier_keys(task: Operator | None, argument: str) -> frozenset[str]:
    """The keys that a notifier can read when it is this callback of the task, or without a task of a Dag."""
    if argument == "sla_miss_callback":
        return _OF_A_MISSED_SLA
    if task is None:
        return (keys() - {"templates_dict"}) | {"reason"}
    present = template_keys(task)
    if argument in _AFTER_AN_ERROR:
        present |= {"exception"}
    if argument not in _BEFORE_THE_WORK and operators.is_a(task, "PythonOperator", "PythonSensor"):
        present |= {"templates_dict"}
    return present


def defaults_of(params: Params | None) -> dict[str, object]:
    """The default of each param, which is not validated."""
    if params is None:
        return {}
    # A mapped task may have a plain dict.
    if isinstance(params, dict):
        params = names.ParamsDict(params)
    return {name: params.get_param(name).value for name in params}


def refusal_of_text_keys(inlet_events: Any) -> TypeError | None:
    """The error with which the context's `inlet_events` refuses a URI as its key, if it does."""
    try:
        # With a scheme, Airflow 2 would import every provider that knows one.
        inlet_events["inlet"]
    except TypeError as error:
        return error
    except Exception:
        return None
    return None


def is_key_on_any_version(name: str) -> bool:
    """Whether the installed Airflow, or Airflow 2, ever puts that name in a context."""
    return name in keys(callback=True) or name in _KEYS_OF_AIRFLOW_2


def absence(key: str) -> Absence:
    """Why a context that lacks this key does."""
    if key in _KEYS_OF_AIRFLOW_2 and key not in keys(callback=True):
        return Absence.REMOVED
    if key in DATE_KEYS:
        return Absence.UNDATED
    return Absence.UNKNOWN


class IsolatedKeys(NamedTuple):
    """The keys of the context that reach a task in another interpreter."""

    always: frozenset[str]
    # Those too that it gets only where that interpreter has Airflow or pendulum.
    at_most: frozenset[str]


def isolated_keys(cls: Any) -> IsolatedKeys:
    """The keys that an operator such as `PythonVirtualenvOperator` hands on to its function."""
    always = frozenset(cls.BASE_SERIALIZABLE_CONTEXT_KEYS)
    optional = {
        *cls.PENDULUM_SERIALIZABLE_CONTEXT_KEYS,
        *cls.AIRFLOW_SERIALIZABLE_CONTEXT_KEYS,
        "templates_dict",
    }
    return IsolatedKeys(always=always, at_most=always | optional)


def sample_context(dag: Dag, task: Operator | None, interval: Sequence[datetime]) -> dict[str, Any]:
    """Airflow's own context for a scheduled run, made with no database and no supervisor.

    It has no params and no plugin's macros, for which the task SDK would run every plugin again. A mapped
    task has no context before it is expanded, so `task` may be None.
    """
    sample_task = task or names.EmptyOperator(task_id="sample", dag=names.DAG(dag.dag_id, schedule=None))
    start, end = (datetime.fromtimestamp(date.timestamp(), timezone.utc) for date in interval)
    date_in_id = timetables.date_in_run_id(logical_date=start, run_after=end)
    run = {
        "dag_id": dag.dag_id,
        "run_id": f"scheduled__{date_in_id.isoformat()}",
        "run_type": "scheduled",
        "start_date": end,
    }
    with replaced(names.macro_integrator, "integrate_macros_plugins", lambda: None):
        if AIRFLOW < (3, 0):
            return _context_on_airflow_2(sample_task, run, start, end)
        return _context_on_airflow_3(sample_task, run, start, end)


def _context_on_airflow_2(
    task: Operator, run: dict[str, Any], start: datetime, end: datetime
) -> dict[str, Any]:
    instance = names.TaskInstance(task, run_id=run["run_id"])
    instance.dag_run = names.DagRun(**run, execution_date=start, data_interval=(start, end))
    instance.start_date = end
    with replaced(names.task_instance_module, "process_params", _no_params):
        context = instance.get_template_context(session=_EMPTY_DATABASE)
    # The context itself warns of each deprecated key that is read.
    return dict(names.read(context, "context_values"))


def _context_on_airflow_3(
    task: Operator, run: dict[str, Any], start: datetime, end: datetime
) -> dict[str, Any]:
    dag_run = _construct(
        names.RuntimeDagRun,
        **run,
        logical_date=start,
        data_interval_start=start,
        data_interval_end=end,
        run_after=end,
        consumed_asset_events=[],
    )
    instance = _construct(names.RuntimeTaskInstance, **run, task=task, task_id=task.task_id, try_number=1)
    names.write(instance, "context_from_server", _construct(names.comms.TIRunContext, dag_run=dag_run))
    with replaced(names.task_runner, "process_params", _no_params):
        return dict(instance.get_template_context())


def _no_params(*args: object, **kwargs: object) -> dict[str, object]:
    return {}


def _construct(model: Any, **values: object) -> Any:
    """An unvalidated pydantic model, with those of the values that it has, and None for any other required field."""
    fields = {}
    for name, field in model.model_fields.items():
        if name in values or field.is_required():
            fields[name] = values.get(name)
    return model.model_construct(**fields)


def object_class(key: str) -> type:
    """The class of the context's `ti` or `dag_run`."""
    if key == "ti":
        return names.RuntimeTaskInstance or names.TaskInstance
    return names.RuntimeDagRun or names.DagRun


def instance_method(name: str) -> Any:
    """A method of the context's `ti`, as a plain function."""
    return inspect.unwrap(getattr(object_class("ti"), name))


def connection_class() -> type:
    """The class of what `conn.x` gives in a template."""
    return names.SdkConnection or names.ConnectionModel


@functools.cache
def macro_names() -> frozenset[str]:
    """All that `macros.x` can name in a template: Airflow's own macros, and each plugin."""
    plugins = names.plugins_manager.get_plugin_info(["macros"])
    plugin_names = {plugin["name"] for plugin in plugins}
    return frozenset(dir(names.macros)) | plugin_names
