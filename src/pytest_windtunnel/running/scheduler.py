"""The scheduler's decisions, each made by Airflow's own code."""

from __future__ import annotations

import functools
import logging
from collections.abc import Mapping
from datetime import datetime, timedelta
from types import SimpleNamespace
from typing import NamedTuple

from sqlalchemy import bindparam, inspect, select
from sqlalchemy.orm import Session, make_transient, make_transient_to_detached
from sqlalchemy.orm.attributes import set_committed_value
from sqlalchemy.sql import Update

from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.patching import wrapped
from pytest_windtunnel.compat.run_protocols import Arguments, DagRun, SchedulerDag, TaskInstance
from pytest_windtunnel.compat.version import AIRFLOW
from pytest_windtunnel.running.clock import now

log = logging.getLogger("airflow.task")
_INSTANCE_KEY = ["dag_id", "run_id", "task_id", "map_index"]
if AIRFLOW >= (3, 4):
    _INSTANCE_KEY = ["id"]


class RunEnding(NamedTuple):
    """What a Dag's callback is told: why the run ended and, where Airflow names one, with which instance."""

    reason: str
    task_id: str | None = None
    map_index: int | None = None


class SchedulerPass(NamedTuple):
    # The instances whose dependencies are now met.
    released: list[TaskInstance]
    # None unless the run has ended and has a callback for that.
    ending: RunEnding | None


def state_of(ti: TaskInstance) -> str | None:
    """The instance's state as a member of Airflow's enum. A row that was just read holds plain text."""
    if not ti.state:
        return None
    return names.TaskInstanceState(ti.state)


def is_finished(ti: TaskInstance) -> bool:
    return ti.state in names.State.finished


def has_listeners() -> bool:
    """Whether the scheduler's own work calls code of the user's."""
    return bool(names.get_listener_manager().has_listeners)


def advance(run: DagRun, session: Session) -> SchedulerPass:
    """Make one pass over a run."""
    released, request = run.update_state(session=session, execute_callbacks=False)
    session.flush()
    run.schedule_tis(released, session=session)
    session.commit()
    if request is None:
        return SchedulerPass(released, None)
    context = getattr(request, "context_from_server", None)
    last = getattr(context, "last_ti", None)
    if last is None:
        return SchedulerPass(released, RunEnding(request.msg))
    return SchedulerPass(released, RunEnding(request.msg, last.task_id, last.map_index))


def time_out(run: DagRun, tis: list[TaskInstance], session: Session) -> RunEnding:
    """End a run that outlived its `dagrun_timeout`."""
    run.set_state(names.DagRunState.FAILED)
    for ti in tis:
        if not is_finished(ti):
            ti.state = names.TaskInstanceState.SKIPPED
    session.commit()
    return RunEnding("timed_out")


def wakes_at(ti: TaskInstance, session: Session) -> datetime | None:
    """When an instance that waits for its next try, its next poke or a person is due."""
    if ti.state == names.TaskInstanceState.UP_FOR_RETRY:
        return ti.next_retry_datetime()
    if ti.state == names.TaskInstanceState.UP_FOR_RESCHEDULE:
        query = names.TaskReschedule.stmt_for_task_instance(ti, descending=True)
        query = query.with_only_columns(names.TaskReschedule.reschedule_date)
        return session.scalar(query.limit(1))
    if ti.state == "awaiting_input":
        return ti.trigger_timeout
    return None


def time_out_inputs(session: Session) -> None:
    """Let each task that has waited for a person past its `response_timeout` take its defaults, or fail."""
    names.time_out_inputs(SimpleNamespace(log=log), session=session)
    session.commit()


def restart(ti: TaskInstance, session: Session) -> None:
    """Give a worker an instance that the scheduler has finished or deferred by itself."""
    update(
        ti,
        session,
        state=names.TaskInstanceState.SCHEDULED,
        try_number=max(ti.try_number, 1),
        trigger_id=None,
        trigger_timeout=None,
        next_method=None,
        next_kwargs=None,
    )


def unmet_dependencies(ti: TaskInstance, session: Session) -> list[str]:
    statuses = ti.get_failed_dep_statuses(dep_context=names.DepContext(), session=session)
    return [status.reason for status in statuses]


def waits_for_earlier_run(ti: TaskInstance, session: Session) -> bool:
    """Whether `depends_on_past` or `wait_for_downstream` keeps the instance from starting."""
    statuses = ti.get_failed_dep_statuses(dep_context=names.DepContext(), session=session)
    return any(status.dep_name == names.PrevDagrunDep.NAME for status in statuses)


def clear(run: DagRun, chosen: list[str | tuple[str, int]], session: Session) -> None:
    """Clear tasks, or single instances by their map index, and all downstream of them. The run is then running."""
    dag = run.dag
    whole_tasks = {target for target in chosen if isinstance(target, str)}
    task_ids: list[str | tuple[str, int]] = [*_with_downstream(dag, whole_tasks)]
    for target in chosen:
        if isinstance(target, tuple):
            task_id, _ = target
            task_ids.append(target)
            task_ids += _with_downstream(dag, {task_id}) - {task_id}
    which_run: Arguments = {"run_id": run.run_id}
    if AIRFLOW < (3, 0):
        which_run = {"start_date": run.logical_date, "end_date": run.logical_date}
        which_run.update(include_subdags=False, include_parentdag=False)
    dag.clear(task_ids=task_ids, dag_run_state=names.DagRunState.RUNNING, session=session, **which_run)
    session.commit()


def _with_downstream(dag: SchedulerDag, task_ids: set[str]) -> set[str]:
    """The tasks and all downstream of them. As in the UI, that takes in the setups and teardowns around them."""
    subset = dag.partial_subset(task_ids, include_downstream=True, include_upstream=False)
    return set(subset.task_dict)


def admit(ti: TaskInstance, session: Session, **ignored: bool) -> bool:
    """Check an instance's dependencies as a worker does, and count the try if they are met."""
    refresh(ti, session)
    needs_number = _next_try_lacks_a_number(ti)
    # Nothing queued it, which the metric would report with a warning in the test's log.
    with wrapped(names.TaskInstance, "emit_state_change_metric", lambda *args: None):
        may_start = ti.check_and_change_state_before_execution(session=session, **ignored)
    if may_start and needs_number:
        update(ti, session, try_number=ti.try_number + 1)
    return may_start


def _next_try_lacks_a_number(ti: TaskInstance) -> bool:
    if ti.try_number != tries_begun(ti):
        return False
    return ti.try_number == 0 or ti.state == "up_for_retry"


def fail_lost_try(ti: TaskInstance, session: Session) -> None:
    """Fail a try, or plan the next, when the executor is done with it and its worker has not reported."""
    ti.handle_failure(error="The worker ended without reporting a result.", session=session)
    session.commit()
    refresh(ti, session)


def mark_success(ti: TaskInstance, session: Session) -> None:
    update(ti, session, state=names.TaskInstanceState.SUCCESS, end_date=now())


def update(ti: TaskInstance, session: Session, **values: object) -> None:
    """Write columns straight to the row, since the object may have left its session."""
    own_row = {f"own_{name}": getattr(ti, name) for name in _INSTANCE_KEY}
    session.execute(_update_of_one_row(), own_row | values)
    session.commit()
    for name, value in values.items():
        set_committed_value(ti, name, value)


@functools.cache
def _update_of_one_row() -> Update:
    """It runs before every attempt, and building it costs more than running it."""
    table = names.TaskInstance.__table__
    is_own_row = [table.c[name] == bindparam(f"own_{name}") for name in _INSTANCE_KEY]
    return table.update().where(*is_own_row)


def refresh(ti: TaskInstance, session: Session) -> None:
    """Read the instance again. Airflow 3.4 gives each try a row of its own, and `ti` moves on to the newest."""
    ti.refresh_from_db(session=session)
    if AIRFLOW < (3, 4) or ti.working_set:
        return
    key = ("dag_id", "run_id", "task_id", "region_id", "region_index")
    same_instance = {name: getattr(ti, name) for name in key}
    # Queries leave the rows of earlier tries out.
    newest = session.scalar(select(names.TaskInstance).filter_by(**same_instance))
    if newest is None:
        return
    session.expunge(newest)
    make_transient(ti)
    ti.id = newest.id
    make_transient_to_detached(ti)
    session.add(ti)
    ti.refresh_from_db(session=session)


def tries_begun(ti: TaskInstance) -> int:
    """How many tries the instance has had. Airflow 3.4 numbers a retry as soon as it is planned."""
    if AIRFLOW >= (3, 4) and ti.state == "up_for_retry":
        return ti.try_number - 1
    return ti.try_number


def delay_retry(ti: TaskInstance, session: Session, skipped: timedelta) -> None:
    """Count the delay before the next try on our clock, which is `skipped` ahead of an Airflow 3 worker's."""
    if AIRFLOW >= (3, 4):
        due = ti.next_retry_datetime(session=session)
        update(ti, session, retry_at=due + skipped)
    else:
        update(ti, session, end_date=now())


def authoring_dag_schedules() -> bool:
    """Whether instances carry the author's operator in `ti.task`. Airflow 2's tests call `ti.run()`, which needs it."""
    return AIRFLOW < (3, 0)


def copy_columns(source: object, target: object) -> None:
    """Bring a test's own row object up to date, whether or not a session still holds it."""
    if source is target:
        return
    for column in inspect(type(source)).column_attrs:
        set_committed_value(target, column.key, getattr(source, column.key))


def pool_slots(session: Session) -> Mapping[str, int]:
    query = select(names.Pool.pool, names.Pool.slots)
    return dict(session.execute(query).all())
