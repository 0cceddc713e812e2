"""What the triggerer does for a deferred task, in the test's process."""

from __future__ import annotations

import asyncio
import os
from datetime import datetime, timedelta, timezone
from pkgutil import resolve_name
from typing import Any

from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.alarm import real_seconds
from pytest_windtunnel.compat.coordinates import coordinates_of
from pytest_windtunnel.compat.processor import GENERATED
from pytest_windtunnel.compat.version import AIRFLOW
from pytest_windtunnel.errors import TriggerExecutionError
from pytest_windtunnel.running import attempts, scheduler
from pytest_windtunnel.running.clock import now
from pytest_windtunnel.running.guard.doors import guarded
from pytest_windtunnel.running.guard.exits import task_code
from pytest_windtunnel.running.isolation import isolated
from pytest_windtunnel.running.memory import dag_folder, real_path, users_file
from pytest_windtunnel.running.outcomes import task_key
from pytest_windtunnel.running.workers import worker
from pytest_windtunnel.sandbox import lifecycle

DEFAULT_TRIGGER_TIMEOUT = 10.0


class _TooSlow(TriggerExecutionError):
    pass


def run_trigger(trigger: Any, *, timeout: float = DEFAULT_TRIGGER_TIMEOUT) -> Any:
    """Return the trigger's first event. Its `cleanup()` is always awaited."""
    __tracebackhide__ = True
    check_timeout(timeout)
    with guarded(type(trigger).__name__), task_code():
        return asyncio.run(_first_event(trigger, timeout))


def check_timeout(timeout: float) -> None:
    __tracebackhide__ = True
    if not timeout > 0:
        raise ValueError(f"A trigger's timeout must be above 0 seconds, not {timeout!r}.")


async def _first_event(trigger: Any, timeout: float) -> Any:
    __tracebackhide__ = True
    name = type(trigger).__name__
    if isinstance(loop := asyncio.get_running_loop(), asyncio.BaseEventLoop):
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


def fire(ti: Any, task: Any, session: Any, timeout: float) -> Exception | None:
    """Do the triggerer's part for a deferred instance; return the trigger's own exception."""
    __tracebackhide__ = True
    left = float("inf")
    if ti.trigger_timeout is not None:
        left = (_deadline(ti) - now()).total_seconds()
    row = _row_of(ti, session)
    try:
        with (
            isolated(task, f"The trigger of task {task_key(*coordinates_of(ti, session))!r}"),
            worker().context_of(ti, task, session, process="triggerer") as context,
            task_code(),
        ):
            trigger = _rebuild(row, task, context)
            event = asyncio.run(_first_event(trigger, max(min(timeout, left), 0.001)))
            event = worker().as_received(event)
    except TriggerExecutionError as error:
        if left > timeout or not isinstance(error, _TooSlow):
            raise TriggerExecutionError(f"Task {ti.task_id!r}: {error}") from None
        _submit_timeout(ti, session)
    except Exception as error:
        _submit_failure(ti, error, session)
        return error
    else:
        _submit_event(ti, event, session)
    return None


def call_back_if_ended(ti: Any, task: Any, session: Any) -> list[BaseException]:
    """An event can end a task by itself, and then no worker runs its callbacks."""
    event = {"success": "success", "failed": "failure", "up_for_retry": "retry"}.get(ti.state)
    if event and (callbacks := getattr(task, f"on_{event}_callback")):
        return attempts.call_back(
            callbacks, f"task {task_key(*coordinates_of(ti, session))!r}", ti, task, session
        )
    return []


def _row_of(ti: Any, session: Any) -> Any:
    return session.get(names.Trigger, ti.trigger_id)


def _deadline(ti: Any) -> datetime:
    return ti.trigger_timeout.replace(tzinfo=timezone.utc)  # Airflow 2 stores it without a zone.


def _rebuild(row: Any, task: Any, context: Any) -> Any:
    """The trigger as the triggerer gets it: from its class path and serialized arguments."""
    arguments = row.kwargs
    if AIRFLOW >= (3, 3):
        arguments = {name: names.decode_trigger_argument(value) for name, value in arguments.items()}
    kind = resolve_name(row.classpath)
    _require_importable(row.classpath)
    trigger = kind(**arguments)
    if type(trigger).__name__ == "HITLTrigger" and trigger.timeout_datetime:
        trigger.timeout_datetime = datetime.now(timezone.utc) - timedelta(seconds=1)  # Nobody will answer.
    trigger.task_instance = context["ti"]
    trigger.trigger_id = row.id
    if AIRFLOW >= (3, 3) and getattr(task, "start_from_trigger", False):
        trigger.render_template_fields(context=context)
    return trigger


def _require_importable(classpath: str) -> None:
    """No triggerer has a Dag file's generated module, and Airflow 3's lacks the Dag folder on its path."""
    package, folder, test = classpath.partition(".")[0], dag_folder(), lifecycle.running_test
    is_missing = package.startswith(GENERATED)
    if AIRFLOW >= (3, 0) and folder and test:
        # As for the catalog, these two say what production has on its path.
        declared = [*test.config.getini("pythonpath"), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
        if folder not in [os.path.join(os.path.realpath(path), "") for path in declared if path]:
            file = users_file(classpath.rpartition(".")[0])
            is_from_folder = real_path(file).startswith(
                (f"{folder}{package}{os.sep}", f"{folder}{package}.py")
            )
            is_missing |= is_from_folder and file != str(test.path)
    if is_missing:
        raise ModuleNotFoundError(
            f"The triggerer cannot import {classpath}: move the class to the plugins folder or a package.",
            name=package,
        )


def _submit_event(ti: Any, event: Any, session: Any) -> None:
    if ti in session:
        session.expire(ti, ["next_kwargs"])  # Changed in place, which only a real load tracks.
    names.Trigger.submit_event(ti.trigger_id, event, session=session)
    _settle(ti, session)


def _submit_failure(ti: Any, error: Exception, session: Any) -> None:
    names.Trigger.submit_failure(ti.trigger_id, error, session=session)
    _settle(ti, session)


def _submit_timeout(ti: Any, session: Any) -> None:
    reason = "Trigger timeout" if AIRFLOW >= (3, 0) else "Trigger/execution timeout"
    scheduler.update(
        ti,
        session,
        state=names.TaskInstanceState.SCHEDULED,
        next_method="__fail__",
        next_kwargs={"error": reason},
        trigger_id=None,
    )


def _settle(ti: Any, session: Any) -> None:
    session.commit()
    scheduler.refresh(ti, session)
