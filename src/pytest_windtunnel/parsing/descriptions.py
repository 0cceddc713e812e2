"""Describe a live Dag as the plain values that a record holds and `dag_corpus` shows."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from datetime import timedelta

from pytest_windtunnel.compat import operators, processor, timetables
from pytest_windtunnel.compat.dag_protocols import Dag, Operator
from pytest_windtunnel.parsing.records import CorpusDag, CorpusTask, Location


def describe_dag(dag: Dag, origin_of: Callable[[Dag | Operator], Location]) -> CorpusDag:
    """The Dag and its tasks. A task whose own line is unknown is put at the Dag's."""
    dag_location = origin_of(dag)
    tasks = []
    for task in dag.tasks:
        location = origin_of(task)
        if not location.line:
            location = dag_location
        tasks.append(_describe_task(task, location))
    return CorpusDag(
        dag_id=dag.dag_id,
        tags=frozenset(map(str, dag.tags or ())),
        tasks=tuple(tasks),
        can_be_scheduled=bool(dag.timetable.can_be_scheduled),
        catchup=bool(dag.catchup),
        fileloc=os.fspath(dag.fileloc),
        location=dag_location,
        schedule=timetables.schedule_text(dag),
        description=str(dag.description or ""),
    )


def _describe_task(task: Operator, location: Location) -> CorpusTask:
    inputs = operators.expand_inputs(task)
    most_active = None
    if inputs:
        most_active = task.max_active_tis_per_dag
    timeout = None
    if isinstance(task.execution_timeout, timedelta):
        timeout = task.execution_timeout
    return CorpusTask(
        task_id=task.task_id,
        owner=str(task.owner),
        pool=str(task.pool),
        is_mapped=bool(inputs),
        mapped_over_runtime_data=any(map(_is_length_unknown, inputs)),
        max_active_tis_per_dag=most_active,
        location=location,
        operator=_operator_path(task),
        retries=int(task.retries or 0),
        email=_addresses(task),
        email_on_failure=bool(getattr(task, "email_on_failure", False)),
        execution_timeout=timeout,
        queue=str(task.queue),
        pool_slots=task.pool_slots,
        trigger_rule=str(getattr(task.trigger_rule, "value", task.trigger_rule)),
        upstream=tuple(sorted(task.upstream_task_ids)),
        downstream=tuple(sorted(task.downstream_task_ids)),
    )


def _is_length_unknown(expand_input: object) -> bool:
    """Whether only a run knows how many instances the input makes. A literal list of XComs has a known length."""
    values = [expand_input]
    if isinstance(expand_input, dict):
        values = list(expand_input.values())
    for value in values:
        if operators.is_xcom(value) or type(value).__name__ == "MappedArgument":
            return True
    return False


def _operator_path(task: Operator) -> str:
    """The dotted name of the task's class, without the prefix that Airflow gives the module of a Dag file."""
    cls = operators.class_of(task)
    module = cls.__module__
    if module.startswith(processor.GENERATED):
        module = module.split("_", 3)[3]
    return f"{module}.{cls.__qualname__}"


def _addresses(task: Operator) -> tuple[str, ...]:
    email = task.email or ()
    # Airflow does not check the type of a mapped task's argument.
    if isinstance(email, str) or not isinstance(email, Iterable):
        return (str(email),)
    return tuple(map(str, email))
