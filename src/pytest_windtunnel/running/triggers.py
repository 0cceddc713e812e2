"""Running a trigger in the test's process."""

from __future__ import annotations

import asyncio
from typing import Any

from pytest_windtunnel.compat import running as airflow
from pytest_windtunnel.compat.running.records import TriggerExecutionError
from pytest_windtunnel.running.containment import contained

DEFAULT_TRIGGER_TIMEOUT = 10.0


class _TooSlow(TriggerExecutionError):
    pass


def run_trigger(trigger: Any, *, timeout: float = DEFAULT_TRIGGER_TIMEOUT) -> Any:
    """Return the trigger's first event. Its `cleanup()` is always awaited."""
    __tracebackhide__ = True
    check_timeout(timeout)
    return asyncio.run(_first_event(trigger, timeout))


def check_timeout(timeout: float) -> None:
    __tracebackhide__ = True
    if not timeout > 0:
        raise ValueError(f"A trigger's timeout must be above 0 seconds, not {timeout!r}.")


async def _first_event(trigger: Any, timeout: float) -> Any:
    __tracebackhide__ = True
    name = type(trigger).__name__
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
        left = (airflow.triggers.deadline(ti) - airflow.clock.now()).total_seconds()
    row = airflow.triggers.row_of(ti, session)
    try:
        with contained(task), airflow.worker.context_of(ti, task, session) as context:
            trigger = airflow.triggers.rebuild(row, task, context)
            event = run_trigger(trigger, timeout=max(min(timeout, left), 0.001))
    except TriggerExecutionError as error:
        if left > timeout or not isinstance(error, _TooSlow):
            raise TriggerExecutionError(f"Task {ti.task_id!r}: {error}") from None
        airflow.triggers.submit_timeout(ti, session)
    except Exception as error:
        airflow.triggers.submit_failure(ti, error, session)
        return error
    else:
        airflow.triggers.submit_event(ti, event, session)
        _call_back_if_ended(ti, task, session)
    return None


def _call_back_if_ended(ti: Any, task: Any, session: Any) -> None:
    """An event can end a task by itself, and then no worker runs its callbacks."""
    event = {"success": "success", "failed": "failure", "up_for_retry": "retry"}.get(ti.state)
    if event and (callbacks := getattr(task, f"on_{event}_callback")):
        with contained(task), airflow.worker.context_of(ti, task, session) as context:
            airflow.scheduler.call_back(callbacks, context)
