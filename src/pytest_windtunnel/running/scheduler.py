"""The scheduler's decisions, each made by Airflow's own code."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from datetime import datetime, timedelta
from types import SimpleNamespace
from typing import Any, NamedTuple

from sqlalchemy import inspect, select
from sqlalchemy.orm import make_transient, make_transient_to_detached
from sqlalchemy.orm.attributes import set_committed_value

from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.patching import wrapped
from pytest_windtunnel.compat.version import AIRFLOW
from pytest_windtunnel.running.clock import now

log = logging.getLogger("airflow.task")


class Ending(NamedTuple):
    """What a Dag's callback is told."""

    reason: str
    about: tuple[str, int] | None = None


def state_of(ti: Any) -> Any:
    return ti.state and names.TaskInstanceState(ti.state)


def is_finished(ti: Any) -> bool:
    return ti.state in names.State.finished


def advance(run: Any, session: Any) -> tuple[list[Any], Ending | None]:
    """One pass over a run: the instances released, and how it ended if a callback is due."""
    ready, request = run.update_state(session=session, execute_callbacks=False)
    session.flush()
    run.schedule_tis(ready, session=session)
    session.commit()
    if request is None:
        return ready, None
    last = getattr(getattr(request, "context_from_server", None), "last_ti", None)
    return ready, Ending(request.msg, last and (last.task_id, last.map_index))


def time_out(run: Any, tis: list[Any], session: Any) -> Ending:
    """End a run that outlived its `dagrun_timeout`."""
    run.set_state(names.DagRunState.FAILED)
    for ti in tis:
        if not is_finished(ti):
            ti.state = names.TaskInstanceState.SKIPPED
    session.commit()
    return Ending("timed_out")


def wakes_at(ti: Any, session: Any) -> datetime | None:
    """When an instance that waits for its next try, its next poke or a person is due."""
    if ti.state == names.TaskInstanceState.UP_FOR_RETRY:
        return ti.next_retry_datetime()
    if ti.state == names.TaskInstanceState.UP_FOR_RESCHEDULE:
        query = names.TaskReschedule.stmt_for_task_instance(ti, descending=True)
        return session.scalar(query.with_only_columns(names.TaskReschedule.reschedule_date).limit(1))
    if ti.state == "awaiting_input":
        return ti.trigger_timeout
    return None


def time_out_inputs(session: Any) -> None:
    """A task that waits for a person takes its defaults, or fails, once its `response_timeout` has passed."""
    names.time_out_inputs(SimpleNamespace(log=log), session=session)
    session.commit()


def restart(ti: Any, session: Any) -> None:
    """Give a worker an instance that the scheduler has finished or deferred by itself."""
    columns = dict.fromkeys(("trigger_id", "trigger_timeout", "next_method", "next_kwargs"))
    update(ti, session, state=names.TaskInstanceState.SCHEDULED, try_number=max(ti.try_number, 1), **columns)


def unmet_dependencies(ti: Any, session: Any) -> list[str]:
    statuses = ti.get_failed_dep_statuses(dep_context=names.DepContext(), session=session)
    return [status.reason for status in statuses]


def admit(ti: Any, session: Any, **ignored: bool) -> bool:
    """Check an instance's dependencies as a worker does, and count the try if they are met."""
    refresh(ti, session)
    new_try = ti.try_number == tries_begun(ti) and (ti.try_number == 0 or ti.state == "up_for_retry")
    # Nothing queued it, which the metric would report with a warning in the test's log.
    with wrapped(names.TaskInstance, "emit_state_change_metric", lambda *args: None):
        if not ti.check_and_change_state_before_execution(session=session, **ignored):
            return False
    if new_try:
        update(ti, session, try_number=ti.try_number + 1)
    return True


def mark_success(ti: Any, session: Any) -> None:
    update(ti, session, state=names.TaskInstanceState.SUCCESS, end_date=now())


def update(ti: Any, session: Any, **values: Any) -> None:
    """Write columns straight to the row, since the object may have left its session."""
    table = type(ti).__table__
    key = ["dag_id", "run_id", "task_id", "map_index"]
    if AIRFLOW >= (3, 4):
        key = ["id"]
    row = [table.c[name] == getattr(ti, name) for name in key]
    session.execute(table.update().where(*row).values(**values))
    session.commit()
    for name, value in values.items():
        set_committed_value(ti, name, value)


def refresh(ti: Any, session: Any) -> None:
    """Read the instance again. Airflow 3.4 gives each try a row of its own, and `ti` moves on to the newest."""
    ti.refresh_from_db(session=session)
    if AIRFLOW < (3, 4) or ti.working_set:
        return
    model = names.TaskInstance
    same = ("dag_id", "run_id", "task_id", "region_id", "region_index")
    # Queries leave the rows of earlier tries out.
    newest = session.scalar(select(model).filter_by(**{name: getattr(ti, name) for name in same}))
    if newest is None:
        return
    session.expunge(newest)
    make_transient(ti)
    ti.id = newest.id
    make_transient_to_detached(ti)
    session.add(ti)
    ti.refresh_from_db(session=session)


def tries_begun(ti: Any) -> int:
    """How many tries the instance has had. Airflow 3.4 numbers a retry as soon as it is planned."""
    if AIRFLOW >= (3, 4) and ti.state == "up_for_retry":
        return ti.try_number - 1
    return ti.try_number


def delay_retry(ti: Any, session: Any, skipped: timedelta) -> None:
    """Count the delay before the next try on our clock, which is `skipped` ahead of an Airflow 3 worker's."""
    if AIRFLOW >= (3, 4):
        update(ti, session, retry_at=ti.next_retry_datetime(session=session) + skipped)
    else:
        update(ti, session, end_date=now())


def authoring_dag_schedules() -> bool:
    """Airflow 2's tests call `ti.run()`, which needs the author's operator in `ti.task`."""
    return AIRFLOW < (3, 0)


def copy_columns(source: Any, target: Any) -> None:
    """Bring a test's own object up to date, whether or not a session still holds it."""
    if source is not target:
        for column in inspect(type(source)).column_attrs:
            set_committed_value(target, column.key, getattr(source, column.key))


def pool_slots(session: Any) -> Mapping[str, int]:
    return dict(session.execute(select(names.Pool.pool, names.Pool.slots)).all())
