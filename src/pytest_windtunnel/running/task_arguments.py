"""Checking the arguments of `run_task` and its kin, and turning them into a task's inputs."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime, timezone
from typing import Any, cast
from uuid import UUID

from pytest_windtunnel.compat import names, operators
from pytest_windtunnel.compat.context import RETURN_KEY
from pytest_windtunnel.compat.dag_protocols import Operator
from pytest_windtunnel.compat.run_protocols import AirflowObject
from pytest_windtunnel.running import assets, dags
from pytest_windtunnel.running.clock import aware, now
from pytest_windtunnel.running.isolation import fresh_copy
from pytest_windtunnel.running.runs import DEFAULT_DATE
from pytest_windtunnel.running.seeding import checked_connections, checked_variables
from pytest_windtunnel.running.task_inputs import TaskInputs, XComKey
from pytest_windtunnel.running.workers import worker

# As in the `create_runtime_ti` of Airflow's own tests.
_RUNTIME_DATE = datetime(2024, 12, 1, 1, tzinfo=timezone.utc)


def operator_in(task: object) -> Operator:
    """The operator itself, also when given what a `@task` call returns."""
    __tracebackhide__ = True
    operator = task
    if not dags.is_operator(operator):
        operator = getattr(task, "operator", None)
    if not dags.is_operator(operator):
        raise TypeError(f"Pass an operator, such as dag.get_task('load') or a called @task, not {task!r}.")
    return cast(Operator, operator)


def bound_copy(task: Operator, dag_id: str) -> Operator:
    """A copy of the operator to run, in a Dag of its own if it has none."""
    __tracebackhide__ = True
    task = fresh_copy(task)
    _ensure_dag(task, dag_id)
    return task


def _ensure_dag(task: Operator, dag_id: str) -> None:
    if not task.has_dag():
        dag = dags.new(dag_id, schedule=None, start_date=DEFAULT_DATE)
        dag.add_task(task)


def check_names(arguments: Mapping[str, object], fixture: str) -> None:
    """Raise for an argument that `inputs_for` does not take, in the name of the fixture that was called."""
    __tracebackhide__ = True
    known = inputs_for.__kwdefaults__ or {}
    unknown = arguments.keys() - known.keys()
    if unknown:
        raise TypeError(f"{fixture}() has no argument {min(unknown)!r}; it takes {', '.join(known)}.")


def inputs_for(
    task: Operator,
    *,
    dag_id: str | None = None,
    run_id: str = "in-process-test",
    logical_date: datetime | None = None,
    params: Mapping[str, object] | None = None,
    conf: Mapping[str, object] | None = None,
    xcoms: Mapping[Any, object] | None = None,
    variables: Mapping[str, object] | None = None,
    connections: object = None,
    map_index: int = -1,
    iteration: int = 1,
    try_number: int = 1,
    run_type: str | None = None,
    start_date: datetime | None = None,
    max_tries: int | None = None,
    ti_id: UUID | str | None = None,
) -> TaskInputs:
    __tracebackhide__ = True
    if operators.is_mapped(task) and map_index < 0:
        raise ValueError(f"Task {task.task_id!r} is mapped: pass map_index to choose an instance.")
    started = now()
    by_assets = assets.run_defaults(task.dag, {"run_type": run_type})
    run_type = by_assets.get("run_type", run_type or "manual")
    logical_date = logical_date or by_assets.get("logical_date", started)
    inputs = TaskInputs(
        dag_id=dag_id or task.dag_id,
        run_id=run_id,
        logical_date=aware(logical_date),
        start_date=aware(start_date or started),
        run_type=names.DagRunType(run_type).value,
        conf={**(conf or {}), **(params or {})},
        map_index=map_index,
        iteration=iteration,
        try_number=try_number,
        max_tries=max_tries,
        ti_id=ti_id,
    )
    if variables is not None:
        inputs.variables = checked_variables(variables)
    if connections is not None:
        inputs.connections = checked_connections(connections)
    for name, value in (xcoms or {}).items():
        _seed(inputs, task, name, value)
    inputs.previous_xcoms = dict(inputs.xcoms)
    return inputs


def _seed(inputs: TaskInputs, task: Operator, name: object, value: object) -> None:
    """Add one entry of the `xcoms` argument to the inputs."""
    __tracebackhide__ = True
    match name:
        case str() if name in task.dag.task_dict and name != task.task_id:
            _seed_task(inputs, task, name, RETURN_KEY, value)
        case str():
            anywhere = XComKey(inputs.dag_id, inputs.run_id, task.task_id, -1, name)
            inputs.xcoms_of_any_task[name] = worker().encode(anywhere, value)
        case (str() as task_id, str() as key):
            _seed_task(inputs, task, task_id, key, value)
        case (str() as task_id, int() as index):
            _seed_instance(inputs, task, task_id, RETURN_KEY, index, value)
        case (str() as task_id, str() as key, int() as index):
            _seed_instance(inputs, task, task_id, key, index, value)
        case _:
            raise TypeError(
                "An XCom is seeded under a task id, (task_id, key), (task_id, map_index) or "
                f"(task_id, key, map_index), not {name!r}."
            )


def _seed_task(inputs: TaskInputs, puller: Operator, task_id: str, key: str, value: object) -> None:
    """Seed the XCom of a whole task. A mapped one takes a list, with a value for each instance."""
    __tracebackhide__ = True
    source = puller.dag.task_dict.get(task_id)
    if source is None or not _has_instances(source):
        _seed_instance(inputs, puller, task_id, key, -1, value)
        return
    if not isinstance(value, list | tuple):
        raise TypeError(f"Task {task_id!r} is mapped: seed a list, one value per instance.")
    for index, item in enumerate(value):
        _seed_instance(inputs, puller, task_id, key, index, item)


def _seed_instance(
    inputs: TaskInputs, puller: Operator, task_id: str, key: str, index: int, value: object
) -> None:
    __tracebackhide__ = True
    place = XComKey(inputs.dag_id, inputs.run_id, task_id, index, key)
    inputs.xcoms[place] = worker().encode(place, value)
    source = puller.dag.task_dict.get(task_id)
    is_split = key == RETURN_KEY and getattr(source, "multiple_outputs", False)
    if is_split and isinstance(value, Mapping):
        for part, item in value.items():
            own = place._replace(key=part)
            inputs.xcoms[own] = worker().encode(own, item)


def _has_instances(task: Operator) -> bool:
    return operators.is_mapped(task) or task.get_closest_mapped_task_group() is not None


def create_runtime_ti(
    task: AirflowObject,
    dag_id: str = "test_dag",
    run_id: str = "test_run",
    logical_date: datetime | str | None = _RUNTIME_DATE,
    start_date: datetime | str = _RUNTIME_DATE,
    run_type: str = "manual",
    try_number: int = 1,
    map_index: int | None = -1,
    task_reschedule_count: int = 0,
    conf: dict[str, object] | None = None,
    *,
    ti_id: UUID | str | None = None,
    should_retry: bool | None = None,
    max_tries: int | None = None,
) -> AirflowObject:
    """A `RuntimeTaskInstance` that needs no database. A task without a Dag is given one."""
    __tracebackhide__ = True
    operator = operator_in(task)
    _ensure_dag(operator, dag_id)
    if map_index is None:
        map_index = -1
    inputs = TaskInputs(
        dag_id=dag_id,
        run_id=run_id,
        logical_date=aware(logical_date),
        start_date=aware(start_date),
        run_type=names.DagRunType(run_type).value,
        conf=conf,
        map_index=map_index,
        try_number=try_number,
        max_tries=max_tries,
        should_retry=should_retry,
        task_reschedule_count=task_reschedule_count,
        ti_id=ti_id,
    )
    return worker().instance(operator, inputs)
