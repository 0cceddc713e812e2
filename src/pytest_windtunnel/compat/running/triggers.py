"""What the triggerer does for a deferred task."""

from __future__ import annotations

from datetime import datetime, timezone
from pkgutil import resolve_name
from typing import Any

from airflow.models.trigger import Trigger
from airflow.utils.state import TaskInstanceState

from pytest_windtunnel.compat.running import scheduler
from pytest_windtunnel.compat.version import AIRFLOW


def row_of(ti: Any, session: Any) -> Any:
    return session.get(Trigger, ti.trigger_id)


def deadline(ti: Any) -> datetime:
    return ti.trigger_timeout.replace(tzinfo=timezone.utc)  # Airflow 2 stores it without a zone.


def rebuild(row: Any, task: Any, context: Any) -> Any:
    """The trigger as the triggerer gets it: from its class path and serialized arguments."""
    arguments = row.kwargs
    if AIRFLOW >= (3, 3):
        from airflow.serialization.decoders import smart_decode_trigger_kwargs

        arguments = {name: smart_decode_trigger_kwargs(v) for name, v in arguments.items()}
    trigger = resolve_name(row.classpath)(**arguments)
    trigger.task_instance = context["ti"]
    trigger.trigger_id = row.id
    if AIRFLOW >= (3, 3) and getattr(task, "start_from_trigger", False):
        trigger.render_template_fields(context=context)
    return trigger


def submit_event(ti: Any, event: Any, session: Any) -> None:
    if ti in session:
        session.expire(ti, ["next_kwargs"])  # Changed in place, which only a real load tracks.
    Trigger.submit_event(ti.trigger_id, event, session=session)
    _settle(ti, session)


def submit_failure(ti: Any, error: Exception, session: Any) -> None:
    Trigger.submit_failure(ti.trigger_id, error, session=session)
    _settle(ti, session)


def submit_timeout(ti: Any, session: Any) -> None:
    reason = "Trigger timeout" if AIRFLOW >= (3, 0) else "Trigger/execution timeout"
    scheduler.update(
        ti,
        session,
        state=TaskInstanceState.SCHEDULED,
        next_method="__fail__",
        next_kwargs={"error": reason},
        trigger_id=None,
    )


def _settle(ti: Any, session: Any) -> None:
    session.commit()
    ti.refresh_from_db(session=session)
