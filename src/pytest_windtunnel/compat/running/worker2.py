"""Running a stored task instance on Airflow 2."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from airflow.models.taskinstance import TaskInstance, set_current_context
from airflow.models.xcom import XCom
from airflow.utils import task_instance_session
from airflow.utils.state import TaskInstanceState
from sqlalchemy import select

from pytest_windtunnel.compat.running import scheduler
from pytest_windtunnel.compat.running.clock import now
from pytest_windtunnel.compat.running.records import RETURN_KEY, Attempt


def own_task_session() -> Any:
    """Rendering outside a run leaves a session in this global, and the next run refuses to start."""
    return mock.patch.object(task_instance_session, "__current_task_instance_session", None)


def execute(ti: Any, task: Any, session: Any) -> Attempt:
    """Make one attempt, and refresh `ti`."""
    started = ti.start_date if ti.next_method and ti.start_date else now()
    scheduler.update(ti, session, state=TaskInstanceState.RUNNING, start_date=started, end_date=None)
    ti.task = task
    error = None
    # A test's failure must not mail the people on call.
    with mock.patch.object(TaskInstance, "email_alert"), own_task_session():
        try:
            ti._run_raw_task(session=session)
        except BaseException as raised:  # Airflow has recorded the failure; the caller sorts it.
            error = raised
    session.commit()
    ti.refresh_from_db(session=session)
    if error is not None and ti.state == TaskInstanceState.RUNNING:
        raise error  # From before the task began, such as a param that is not valid.
    return Attempt(ti.state and TaskInstanceState(ti.state), error, ti)


@contextmanager
def context_of(ti: Any, task: Any, session: Any) -> Iterator[Any]:
    """The instance's template context, with no change of state."""
    with own_task_session():
        yield lasting_context(ti, task, session)


def lasting_context(ti: Any, task: Any, session: Any) -> Any:
    ti.task = task
    return ti.get_template_context(session=session)


def render(ti: Any, context: Any) -> Any:
    ti.task = context["task"] = ti.task.prepare_for_execution()
    with set_current_context(context):
        ti.render_templates(context=context)
    return ti.task


def return_values(run: Any, session: Any) -> dict[tuple[str, int], Any]:
    """Each instance's return value, as a downstream task would get it."""
    owner = {"dag_id": run.dag_id, "run_id": run.run_id, "key": RETURN_KEY}
    query = select(XCom.task_id, XCom.map_index, XCom.value).filter_by(**owner)
    rows = session.execute(query).all()
    return {(row.task_id, row.map_index): XCom.deserialize_value(row) for row in rows}
