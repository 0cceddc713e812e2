"""What the triggerer does for a deferred task, in the test's process."""

from __future__ import annotations

import asyncio
import math
import os
from datetime import datetime, timedelta, timezone
from pkgutil import resolve_name

import pytest
from sqlalchemy.orm import Session

from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.alarm import real_seconds
from pytest_windtunnel.compat.coordinates import coordinates_of
from pytest_windtunnel.compat.dag_protocols import Operator
from pytest_windtunnel.compat.processor import GENERATED
from pytest_windtunnel.compat.run_protocols import AirflowObject, TaskInstance, TemplateContext
from pytest_windtunnel.compat.version import AIRFLOW
from pytest_windtunnel.errors import TriggerExecutionError
from pytest_windtunnel.running import attempts, scheduler
from pytest_windtunnel.running.clock import now
from pytest_windtunnel.running.guard.doors import guarded
from pytest_windtunnel.running.guard.exits import task_code
from pytest_windtunnel.running.isolation import isolated
from pytest_windtunnel.running.outcomes import task_key
from pytest_windtunnel.running.user_modules import dag_folder, is_running_test, real_path, users_file
from pytest_windtunnel.running.workers import worker
from pytest_windtunnel.sandbox import lifecycle

DEFAULT_TRIGGER_TIMEOUT = 10.0
# A trigger whose deferral has already timed out still gets this long.
_SHORTEST_TIMEOUT = 0.001
_CALLBACK_BY_STATE = {
    "success": "on_success_callback",
    "failed": "on_failure_callback",
    "up_for_retry": "on_retry_callback",
}


class _TooSlow(TriggerExecutionError):
    """A trigger was still running when its time was up."""


def run_trigger(trigger: AirflowObject, *, timeout: float = DEFAULT_TRIGGER_TIMEOUT) -> AirflowObject:
    """Return the trigger's first event. Its `cleanup()` is always awaited."""
    __tracebackhide__ = True
    check_timeout(timeout)
    with guarded(type(trigger).__name__), task_code():
        return asyncio.run(_first_event(trigger, timeout))


def check_timeout(timeout: float) -> None:
    __tracebackhide__ = True
    if not timeout > 0:
        raise ValueError(f"A trigger's timeout must be above 0 seconds, not {timeout!r}.")


async def _first_event(trigger: AirflowObject, timeout: float) -> AirflowObject:
    __tracebackhide__ = True
    name = type(trigger).__name__
    loop = asyncio.get_running_loop()
    if isinstance(loop, asyncio.BaseEventLoop):
        vars(loop)["time"] = real_seconds  # Under a frozen clock no sleep would end.
    first = asyncio.ensure_future(anext(trigger.run(), None))
    try:
        # Not wait_for: a TimeoutError of the trigger's own is its failure, not our limit.
        await asyncio.wait([first], timeout=timeout)
        if not first.done():
            first.cancel()
            await asyncio.wait([first], timeout=timeout)
            raise _TooSlow(
                f"{name} gave no event within {timeout:g} s. "
                "Mock what it waits for, or raise trigger_timeout."
            )
        if first.result() is None:
            raise TriggerExecutionError(f"{name} ended without an event.")
        return first.result()
    finally:
        await trigger.cleanup()


def fire(ti: TaskInstance, task: Operator, session: Session, timeout: float) -> Exception | None:
    """Do the triggerer's part for a deferred instance. Returns the trigger's own exception, if it raised one."""
    __tracebackhide__ = True
    left = _seconds_until_deferral_times_out(ti)
    allowed = max(min(timeout, left), _SHORTEST_TIMEOUT)
    row = session.get(names.Trigger, ti.trigger_id)
    try:
        event = _event_of(row, ti, task, session, allowed)
    except TriggerExecutionError as error:
        has_deferral_timed_out = isinstance(error, _TooSlow) and left <= timeout
        if not has_deferral_timed_out:
            raise TriggerExecutionError(f"Task {ti.task_id!r}: {error}") from None
        _submit_timeout(ti, session)
    except Exception as error:
        _submit_failure(ti, error, session)
        return error
    else:
        _submit_event(ti, event, session)
    return None


def _seconds_until_deferral_times_out(ti: TaskInstance) -> float:
    if ti.trigger_timeout is None:
        return math.inf
    deadline = ti.trigger_timeout.replace(tzinfo=timezone.utc)  # Airflow 2 stores it without a zone.
    return (deadline - now()).total_seconds()


def _event_of(
    row: AirflowObject, ti: TaskInstance, task: Operator, session: Session, timeout: float
) -> AirflowObject:
    """Run a stored trigger, and return its first event as that arrives in the database."""
    __tracebackhide__ = True
    key = task_key(*coordinates_of(ti, session))
    with (
        isolated(task, f"The trigger of task {key!r}"),
        worker().context_of(ti, task, session, process="triggerer") as context,
        task_code(),
    ):
        trigger = _rebuild(row, task, context)
        event = asyncio.run(_first_event(trigger, timeout))
        return worker().as_received(event)


def call_back_if_ended(ti: TaskInstance, task: Operator, session: Session) -> list[BaseException]:
    """Call the callbacks of a task that its trigger's event has ended, since no worker will. Returns their errors."""
    if ti.state not in _CALLBACK_BY_STATE:
        return []
    callbacks = getattr(task, _CALLBACK_BY_STATE[ti.state])
    if not callbacks:
        return []
    key = task_key(*coordinates_of(ti, session))
    return attempts.call_back(callbacks, f"task {key!r}", ti, task, session)


def _rebuild(row: AirflowObject, task: Operator, context: TemplateContext) -> AirflowObject:
    """The trigger as the triggerer gets it: from its class path and serialized arguments."""
    arguments = row.kwargs
    if AIRFLOW >= (3, 3):
        arguments = {name: names.decode_trigger_argument(value) for name, value in arguments.items()}
    kind = resolve_name(row.classpath)
    _require_importable(row.classpath)
    trigger = kind(**arguments)
    if type(trigger).__name__ == "HITLTrigger" and trigger.timeout_datetime:
        # Nobody will answer.
        trigger.timeout_datetime = datetime.now(timezone.utc) - timedelta(seconds=1)
    trigger.task_instance = context["ti"]
    trigger.trigger_id = row.id
    if AIRFLOW >= (3, 3) and getattr(task, "start_from_trigger", False):
        trigger.render_template_fields(context=context)
    return trigger


def _require_importable(classpath: str) -> None:
    """Raise as a real triggerer would for a class that this process can import and it cannot."""
    module, _, _ = classpath.rpartition(".")
    package, _, _ = classpath.partition(".")
    # Only the process that parsed a Dag file has its generated module.
    if package.startswith(GENERATED) or _is_off_the_triggerers_path(module, package):
        raise ModuleNotFoundError(
            f"The triggerer cannot import {classpath}: move the class to the plugins folder or a package.",
            name=package,
        )


def _is_off_the_triggerers_path(module: str, package: str) -> bool:
    """Whether the module was found through the Dag folder, which Airflow 3's triggerer does not have on its path."""
    folder = dag_folder()
    test = lifecycle.running_test
    if AIRFLOW < (3, 0) or folder is None or test is None:
        return False
    if folder in _production_import_path(test.config):
        return False
    file = users_file(module)
    if is_running_test(file):
        return False
    return real_path(file).startswith((f"{folder}{package}{os.sep}", f"{folder}{package}.py"))


def _production_import_path(config: pytest.Config) -> list[str]:
    """The folders that production is said to have on its path, each with a separator at its end."""
    declared = list(config.getini("pythonpath"))
    declared += os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return [os.path.join(os.path.realpath(path), "") for path in declared if path]


def _submit_event(ti: TaskInstance, event: AirflowObject, session: Session) -> None:
    if ti in session:
        # Airflow changes this dict in place, which the session notices only in one that it has loaded itself.
        session.expire(ti, ["next_kwargs"])
    names.Trigger.submit_event(ti.trigger_id, event, session=session)
    session.commit()
    scheduler.refresh(ti, session)


def _submit_failure(ti: TaskInstance, error: Exception, session: Session) -> None:
    names.Trigger.submit_failure(ti.trigger_id, error, session=session)
    session.commit()
    scheduler.refresh(ti, session)


def _submit_timeout(ti: TaskInstance, session: Session) -> None:
    reason = "Trigger timeout"
    if AIRFLOW < (3, 0):
        reason = "Trigger/execution timeout"
    scheduler.update(
        ti,
        session,
        state=names.TaskInstanceState.SCHEDULED,
        next_method="__fail__",
        next_kwargs={"error": reason},
        trigger_id=None,
    )
