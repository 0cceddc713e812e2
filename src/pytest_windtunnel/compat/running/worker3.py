"""Running a stored task instance on Airflow 3."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timezone
from typing import Any
from uuid import UUID

from airflow.api_fastapi.execution_api.datamodels import taskinstance as server_models
from airflow.models.dagrun import DagRun
from airflow.models.xcom import XComModel
from airflow.sdk.api.datamodels import _generated as sdk_models
from airflow.sdk.execution_time.xcom import XCom
from airflow.utils.state import TaskInstanceState
from sqlalchemy import select

from pytest_windtunnel.compat.running import api, runner3, scheduler
from pytest_windtunnel.compat.running.records import RETURN_KEY, Attempt
from pytest_windtunnel.compat.running.supervisor import supervising

render = runner3.render


def _columns(ti: Any) -> dict[str, Any]:
    names = set(sdk_models.TaskInstance.model_fields) - {"hostname"}
    return {name: getattr(ti, name) for name in names} | {"id": UUID(str(ti.id))}


def execute(ti: Any, task: Any, session: Any) -> Attempt:
    """Make one attempt, and refresh `ti`."""
    scheduler.update(ti, session, state=TaskInstanceState.QUEUED)
    columns = _columns(ti)
    session.commit()
    with supervising(columns["id"]) as supervisor:
        from_server = supervisor.client.task_instances.start(
            columns["id"], os.getpid(), datetime.now(timezone.utc)
        )
        supervisor.ti = runner3.runtime_instance(task, from_server, **columns)
        attempt = runner3.run(supervisor.ti)
        supervisor.update_task_state_if_needed()
    ti.refresh_from_db(session=session)
    return attempt


@contextmanager
def context_of(ti: Any, task: Any, session: Any) -> Iterator[Any]:
    """The instance's template context, with lookups answered, and no change of state."""
    run = session.scalar(select(DagRun).filter_by(dag_id=ti.dag_id, run_id=ti.run_id))
    fields = server_models.DagRun.model_validate(run, from_attributes=True).model_dump()
    from_server = sdk_models.TIRunContext(dag_run=fields, max_tries=ti.max_tries)
    runtime = runner3.runtime_instance(task, from_server, **_columns(ti))
    runtime.state, runtime.end_date = ti.state, ti.end_date
    runtime.start_date = ti.start_date or runtime.start_date
    session.commit()
    with supervising(runtime.id):
        yield runtime.get_template_context()


def lasting_context(ti: Any, task: Any, session: Any) -> Any:
    """A context for the test to keep, whose `ti` can still pull and push."""
    with context_of(ti, task, session) as context:
        runtime = context["ti"]
    for name in ("xcom_pull", "xcom_push"):
        vars(runtime)[name] = supervising(runtime.id)(getattr(runtime, name))
    return context


def return_values(run: Any, session: Any) -> dict[tuple[str, int], Any]:
    """Each instance's return value, as a downstream task would get it."""
    owner = {"dag_id": run.dag_id, "run_id": run.run_id, "key": RETURN_KEY}
    query = select(XComModel.task_id, XComModel.map_index, XComModel.value).filter_by(**owner)
    values = {}
    for row in session.execute(query).all():
        try:
            values[row.task_id, row.map_index] = XCom.deserialize_value(row)
        except ImportError:  # Not in allowed_deserialization_classes; only a puller minds.
            values[row.task_id, row.map_index] = row.value
    return values


def prepare() -> None:
    api.client()
