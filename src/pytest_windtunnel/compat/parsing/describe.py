"""Reduce Airflow's Dags and tasks to plain values."""

from __future__ import annotations

import copy
import re
from datetime import timedelta
from typing import Any

from pytest_windtunnel.compat.version import AIRFLOW

if AIRFLOW >= (3, 0):
    from airflow.sdk import XComArg
    from airflow.sdk.definitions.mappedoperator import MappedOperator
else:
    from airflow.models.mappedoperator import MappedOperator
    from airflow.models.xcom_arg import XComArg


def describe_dag(dag: Any) -> dict[str, Any]:
    return {
        "dag_id": dag.dag_id,
        "tags": frozenset(map(str, dag.tags or ())),
        "can_be_scheduled": bool(dag.timetable.can_be_scheduled),
        "catchup": bool(dag.catchup),
        "fileloc": str(dag.fileloc),
        "schedule": _schedule(dag),
        "description": str(dag.description or ""),
    }


def outline(dag: Any) -> str:
    """Equal for two Dags that do the same, as far as their templated fields show."""
    fields = [
        (task.task_id, [getattr(task, name, None) for name in task.template_fields]) for task in dag.tasks
    ]
    return re.sub(r"0x[0-9a-f]+", "", repr((_schedule(dag), fields)))


def _schedule(dag: Any) -> str | None:
    given = dag.schedule if AIRFLOW >= (3, 0) else dag.schedule_interval
    if given is None or isinstance(given, str | timedelta):
        return None if given is None else str(given)
    cron = getattr(dag.timetable, "expression", None) or getattr(dag.timetable, "_expression", None)
    return cron if isinstance(cron, str) else type(dag.timetable).__name__


def describe_task(task: Any) -> dict[str, Any]:
    expansions = [group._expand_input for group in task.iter_mapped_task_groups()]
    operator = type(task)
    if isinstance(task, MappedOperator):
        expansions.append(task._get_specified_expand_input())
        operator = task.operator_class
    email = task.email or ()
    timeout = task.execution_timeout
    return {
        "task_id": task.task_id,
        "owner": str(task.owner),
        "pool": str(task.pool),
        "is_mapped": bool(expansions),
        "mapped_over_runtime_data": any(map(_known_only_at_runtime, expansions)),
        "max_active_tis_per_dag": task.max_active_tis_per_dag if expansions else None,
        "operator": f"{_stable_module(operator)}.{operator.__qualname__}",
        "retries": int(task.retries or 0),
        "email": (email,) if isinstance(email, str) else tuple(map(str, email)),
        "email_on_failure": bool(getattr(task, "email_on_failure", False)),
        "execution_timeout": timeout if isinstance(timeout, timedelta) else None,
        "queue": str(task.queue),
        "pool_slots": task.pool_slots,
        "trigger_rule": str(getattr(task.trigger_rule, "value", task.trigger_rule)),
        "upstream": tuple(sorted(task.upstream_task_ids)),
        "downstream": tuple(sorted(task.downstream_task_ids)),
    }


def _known_only_at_runtime(expansion: Any) -> bool:
    # A literal list is bounded even when its members are XComs.
    values = expansion.value.values() if isinstance(expansion.value, dict) else [expansion.value]
    return any(isinstance(value, XComArg) or type(value).__name__ == "MappedArgument" for value in values)


def _stable_module(cls: type) -> str:
    """Airflow names a Dag file's module `unusual_prefix_<hash of its path>_<stem>`."""
    return cls.__module__.split("_", 3)[3] if cls.__module__.startswith("unusual_prefix_") else cls.__module__


def param_problems(dag: Any, values: dict[str, Any]) -> list[str]:
    """Why a run of `dag` with this conf would be refused."""
    declared = sorted(dag.params)
    problems = [
        f"has no param {name!r} (it has {', '.join(declared) or 'none'})"
        for name in values
        if name not in declared
    ]
    params = copy.deepcopy(dag.params)
    for name in declared:
        param = params.get_param(name)
        try:
            param.resolve(values[name]) if name in values else param.resolve()
        except Exception as error:
            problems.append(f"rejects param {name!r}: {str(error).splitlines()[0]}")
    return problems
