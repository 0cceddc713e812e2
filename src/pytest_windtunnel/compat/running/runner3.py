"""Airflow 3's task runner, whoever answers its messages."""

from __future__ import annotations

import functools
from datetime import datetime, timezone
from typing import Any
from unittest import mock

import structlog
from airflow.sdk.api.datamodels._generated import TaskInstanceState
from airflow.sdk.execution_time import comms, task_runner
from pydantic import TypeAdapter

from pytest_windtunnel.compat.running import relay
from pytest_windtunnel.compat.running.records import Attempt
from pytest_windtunnel.compat.version import AIRFLOW

_SEND_EMAIL = "_send_error_email_notification" if AIRFLOW >= (3, 2) else "_send_task_error_email"
_adapter = functools.cache(TypeAdapter)


def runtime_instance(task: Any, from_server: Any, **columns: Any) -> Any:
    started = getattr(from_server, "start_date", None) or datetime.now(timezone.utc)
    return task_runner.RuntimeTaskInstance.model_construct(
        **{"start_date": started, **columns},
        task=task,
        _ti_context_from_server=from_server,
        max_tries=from_server.max_tries,
        state=TaskInstanceState.RUNNING,
    )


def run(ti: Any, *, callbacks: bool = True) -> Attempt:
    log = structlog.get_logger(logger_name="task")
    if AIRFLOW >= (3, 3):
        task_runner._register_deserialization_allowed_classes(ti.task.dag, log)
    context = ti.get_template_context()
    # The runner compiles the same validator anew for every templated field.
    with relay.opened_for(ti), mock.patch.object(task_runner, "TypeAdapter", _adapter, create=True):
        try:
            state, msg, error = task_runner.run(ti, context, log)
        except Exception as crash:
            state, msg, error = _report_crash(ti, crash)
    if AIRFLOW >= (3, 1):
        context["exception"] = error
    if callbacks:
        # A test's failure must not mail the people on call.
        with mock.patch.object(task_runner, _SEND_EMAIL, lambda *args, **kwargs: None):  # noqa: PT008
            task_runner.finalize(ti, state, context, log, error)
    return Attempt(state, error, ti, context, msg)


def _report_crash(ti: Any, crash: Exception) -> tuple[Any, Any, BaseException]:
    """Before 3.3, an error in deferring or in triggering a run ends the worker, and so the try."""
    ti.end_date = datetime.now(timezone.utc)
    if ti._ti_context_from_server.should_retry:
        ti.state, msg = TaskInstanceState.UP_FOR_RETRY, comms.RetryTask(end_date=ti.end_date)
    else:
        ti.state, msg = TaskInstanceState.FAILED, comms.TaskState(state="failed", end_date=ti.end_date)
    task_runner.SUPERVISOR_COMMS.send(msg)
    # On its way out the runner trips over the state that it never set.
    return ti.state, msg, (isinstance(crash, UnboundLocalError) and crash.__context__) or crash


def render(ti: Any, context: Any) -> Any:
    ti.task = context["task"] = ti.task.prepare_for_execution()
    with task_runner.set_current_context(context):
        ti.render_templates(context=context)
    return ti.task
