"""What a task that runs on its own is given, from the arguments of `run_task` and its kin."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any, NamedTuple

from pytest_windtunnel.compat import operators
from pytest_windtunnel.compat.context import RETURN_KEY
from pytest_windtunnel.running import assets, dags, runs
from pytest_windtunnel.running.clock import aware, now
from pytest_windtunnel.running.isolation import fresh_copy
from pytest_windtunnel.running.runs import DEFAULT_DATE
from pytest_windtunnel.running.seeding import checked_connections, checked_variables
from pytest_windtunnel.running.workers import worker

_RUNTIME_DATE = datetime(2024, 12, 1, 1, tzinfo=timezone.utc)


class XComKey(NamedTuple):
    dag_id: str
    run_id: str
    task_id: str
    map_index: int
    key: str


@dataclass
class TaskInputs:
    """All that a task run on its own can see, and the XComs and messages that it leaves behind."""

    dag_id: str
    run_id: str
    logical_date: datetime | None
    start_date: datetime
    run_type: str = "manual"
    conf: dict[str, Any] | None = None
    map_index: int = -1
    iteration: int = 1
    try_number: int = 1
    max_tries: int | None = None
    should_retry: bool | None = None
    task_reschedule_count: int = 0
    ti_id: Any = None
    xcoms: dict[XComKey, Any] = field(default_factory=dict)
    # What the iteration before has pushed, for a task of a loop.
    previous_xcoms: dict[XComKey, Any] = field(default_factory=dict)
    xcoms_of_any_task: dict[str, Any] = field(default_factory=dict)
    stood_in: set[XComKey] = field(default_factory=set)  # Where those were written, on Airflow 2.
    variables: dict[str, str] = field(default_factory=dict, repr=False)
    connections: dict[str, dict[str, Any]] = field(default_factory=dict, repr=False)
    sent: list[Any] = field(default_factory=list, repr=False)

    def stands_in(self, puller: Any, dag_id: str, task_id: str, key: str) -> bool:
        """Whether a value seeded by key alone answers for this task.

        A misspelt task id gets nothing, unless the puller has no upstream to spell.
        """
        exists = task_id in puller.dag.task_dict or not puller.upstream_task_ids
        return key in self.xcoms_of_any_task and dag_id == self.dag_id and exists


def operator_in(task: Any) -> Any:
    """The operator itself, also when given what a `@task` call returns."""
    __tracebackhide__ = True
    operator = task if dags.is_operator(task) else getattr(task, "operator", None)
    if not dags.is_operator(operator):
        raise TypeError(f"Pass an operator, such as dag.get_task('load') or a called @task, not {task!r}.")
    return operator


def bound_copy(task: Any, dag_id: str) -> Any:
    """A copy to run, in a Dag of its own if the operator has none."""
    __tracebackhide__ = True
    task = fresh_copy(operator_in(task))
    if not task.has_dag():
        _bind(task, dag_id)
    return task


def _bind(task: Any, dag_id: str) -> None:
    dags.new(dag_id, schedule=None, start_date=DEFAULT_DATE).add_task(task)


def check_names(arguments: Mapping[str, Any], fixture: str) -> None:
    __tracebackhide__ = True
    known = inputs_for.__kwdefaults__ or {}
    if unknown := sorted(arguments.keys() - known.keys()):
        raise TypeError(f"{fixture}() has no argument {unknown[0]!r}; it takes {', '.join(known)}.")


def inputs_for(
    task: Any,
    *,
    dag_id: str | None = None,
    run_id: str = "in-process-test",
    logical_date: datetime | None = None,
    params: Mapping[str, Any] | None = None,
    conf: Mapping[str, Any] | None = None,
    xcoms: Mapping[Any, Any] | None = None,
    variables: Mapping[str, Any] | None = None,
    connections: Mapping[str, Any] | None = None,
    map_index: int = -1,
    iteration: int = 1,
    try_number: int = 1,
    run_type: Any = None,
    start_date: datetime | None = None,
    max_tries: int | None = None,
    ti_id: Any = None,
) -> TaskInputs:
    __tracebackhide__ = True
    if operators.is_mapped(task) and map_index < 0:
        raise ValueError(f"Task {task.task_id!r} is mapped: pass map_index to choose an instance.")
    started = now()
    run = {"run_type": run_type or "manual", "logical_date": started}
    run |= assets.run_defaults(task.dag, {"run_type": run_type})
    inputs = TaskInputs(
        dag_id=dag_id or task.dag_id,
        run_id=run_id,
        logical_date=aware(logical_date or run["logical_date"]),
        start_date=aware(start_date or started),
        run_type=runs.run_type(run["run_type"]).value,
        conf={**(conf or {}), **(params or {})},
        map_index=map_index,
        iteration=iteration,
        try_number=try_number,
        max_tries=max_tries,
        ti_id=ti_id,
        variables=checked_variables({} if variables is None else variables),
        connections=checked_connections({} if connections is None else connections),
    )
    for name, value in (xcoms or {}).items():
        _seed(inputs, task, name, value)
    inputs.previous_xcoms = dict(inputs.xcoms)
    return inputs


def _seed(inputs: TaskInputs, task: Any, name: Any, value: Any) -> None:
    __tracebackhide__ = True
    match name:
        case str() if name in task.dag.task_dict and name != task.task_id:
            task_id, key, index = name, RETURN_KEY, None
        case str():
            anywhere = XComKey(inputs.dag_id, inputs.run_id, task.task_id, -1, name)
            inputs.xcoms_of_any_task[name] = worker().encode(anywhere, value)
            return
        case (str() as task_id, str() as key):
            index = None
        case (str() as task_id, int() as index):
            key = RETURN_KEY
        case (str() as task_id, str() as key, int() as index):
            pass
        case _:
            raise TypeError(
                "An XCom is seeded under a task id, (task_id, key), (task_id, map_index) or "
                f"(task_id, key, map_index), not {name!r}."
            )
    by_index = {-1 if index is None else index: value}
    if index is None and _has_instances(task.dag.task_dict.get(task_id)):
        if not isinstance(value, list | tuple):
            raise TypeError(f"Task {task_id!r} is mapped: seed a list, one value per instance.")
        by_index = dict(enumerate(value))
    for position, item in by_index.items():
        place = XComKey(inputs.dag_id, inputs.run_id, task_id, position, key)
        inputs.xcoms[place] = worker().encode(place, item)
        source = task.dag.task_dict.get(task_id)
        if key == RETURN_KEY and getattr(source, "multiple_outputs", False):
            for part in item if isinstance(item, Mapping) else ():
                own = place._replace(key=part)
                inputs.xcoms[own] = worker().encode(own, item[part])


def _has_instances(task: Any) -> bool:
    return task is not None and (
        operators.is_mapped(task) or task.get_closest_mapped_task_group() is not None
    )


def create_runtime_ti(
    task: Any,
    dag_id: str = "test_dag",
    run_id: str = "test_run",
    logical_date: datetime | str | None = _RUNTIME_DATE,
    start_date: datetime | str = _RUNTIME_DATE,
    run_type: Any = "manual",
    try_number: int = 1,
    map_index: int | None = -1,
    task_reschedule_count: int = 0,
    conf: dict[str, Any] | None = None,
    *,
    ti_id: Any = None,
    should_retry: bool | None = None,
    max_tries: int | None = None,
) -> Any:
    """A `RuntimeTaskInstance` that needs no database. A task without a Dag is given one."""
    __tracebackhide__ = True
    task = operator_in(task)
    if not task.has_dag():
        _bind(task, dag_id)
    inputs = TaskInputs(
        dag_id=dag_id,
        run_id=run_id,
        logical_date=aware(logical_date),
        start_date=aware(start_date),
        run_type=runs.run_type(run_type).value,
        conf=conf,
        map_index=-1 if map_index is None else map_index,
        try_number=try_number,
        max_tries=max_tries,
        should_retry=should_retry,
        task_reschedule_count=task_reschedule_count,
        ti_id=ti_id,
    )
    return worker().instance(task, inputs)
