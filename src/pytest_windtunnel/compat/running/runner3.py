"""Airflow 3's task runner, whoever answers its messages."""

from __future__ import annotations

import functools
from datetime import datetime, timezone
from typing import Any
from unittest import mock

import structlog
from airflow.sdk.api.datamodels._generated import TaskInstanceState
from airflow.sdk.execution_time import task_runner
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
        state, msg, error = task_runner.run(ti, context, log)
    if AIRFLOW >= (3, 1):
        context["exception"] = error
    if callbacks:
        # A test's failure must not mail the people on call.
        with mock.patch.object(task_runner, _SEND_EMAIL, lambda *args, **kwargs: None):  # noqa: PT008
            task_runner.finalize(ti, state, context, log, error)
    return Attempt(state, error, ti, context, msg)


def render(ti: Any, context: Any) -> Any:
    ti.task = context["task"] = ti.task.prepare_for_execution()
    with task_runner.set_current_context(context):
        ti.render_templates(context=context)
    return ti.task
