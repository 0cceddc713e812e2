"""Making one attempt, or calling callbacks, and noting what Airflow's own records leave out."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Any

from pytest_windtunnel.compat import names, operators
from pytest_windtunnel.compat.patching import wrapped
from pytest_windtunnel.errors import CallbackErrorWarning
from pytest_windtunnel.running.guard.exits import task_code
from pytest_windtunnel.running.isolation import isolated, unshared
from pytest_windtunnel.running.outcomes import Attempt
from pytest_windtunnel.running.workers import worker

log = logging.getLogger("airflow.task")


def observed(execute: Callable[[], Attempt], adjust: Callable[[Any], None] | None = None) -> Attempt:
    """`adjust` gets the operator once it is rendered, and unmapped if it was mapped."""
    __tracebackhide__ = True
    rendered: list[dict[str, Any]] = []
    choices: list[Any] = []
    callback_errors: list[BaseException] = []

    def render(real: Callable[..., Any], ti: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        original = real(ti, *args, **kwargs)
        if not rendered:  # The task's own code may render again.
            rendered.append({name: _kept(getattr(ti.task, name, None)) for name in ti.task.template_fields})
            chooser = "skip_all_except" if operators.is_a(ti.task, "BranchSQLOperator") else "do_branch"
            if ti.task.do_xcom_push and hasattr(ti.task, chooser):
                patches.enter_context(wrapped(type(ti.task), chooser, branch))
            if adjust:
                adjust(ti.task)
        return original

    def branch(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Airflow 3 ends a branching task with an exception, before its value is pushed."""
        __tracebackhide__ = True
        choice = [*args, *kwargs.values()][-1]
        if not isinstance(choice, Iterator):
            choices.append(choice)
        return real(*args, **kwargs)

    with ExitStack() as patches:
        patches.enter_context(
            wrapped(names.RuntimeTaskInstance or names.TaskInstance, "render_templates", render)
        )
        patches.enter_context(worker().noting_callback_errors(callback_errors.append))
        attempt = execute()
    attempt.rendered = rendered[0] if rendered else {}
    attempt.choice = choices[-1] if choices and attempt.state == "success" else None
    attempt.callback_errors = callback_errors
    return attempt


def _kept(value: Any) -> Any:
    """As it is now: the task may change it, and the values of a mapped task can be read only while this one runs."""
    if type(value) in (list, tuple):
        return type(value)(map(_kept, value))
    if type(value) is dict:
        return {key: _kept(item) for key, item in value.items()}
    if isinstance(value, names.LazyXComSequence):
        with suppress(Exception):  # The task's to meet, if it reads them.
            return list(value)
    return unshared(value)


def call_back(
    callbacks: Any, subject: str, ti: Any, task: Any, session: Any, **extra: Any
) -> list[BaseException]:
    """As the Dag processor does it: a callback's failure is logged and changes no state."""
    __tracebackhide__ = True
    errors: list[BaseException] = []
    with (
        isolated(task, f"A callback of {subject}"),
        worker().context_of(ti, task, session, process="dag_processor") as context,
    ):
        context.update(extra)
        for callback in callbacks if isinstance(callbacks, list | tuple) else [callbacks]:
            try:
                with task_code():
                    callback(context)
            except Exception as error:
                log.exception("Callback %r failed", callback)
                errors.append(error)
    warn_of(errors, subject)
    return errors


def warn_of(callback_errors: list[BaseException], subject: str) -> None:
    """At the line that raised. Airflow only logs these, so an alert that never goes out would pass unseen."""
    __tracebackhide__ = True
    for error in callback_errors:
        trace = error.__traceback__
        while trace and trace.tb_next:
            trace = trace.tb_next
        place = (trace.tb_frame.f_code.co_filename, trace.tb_lineno) if trace else (__file__, 0)
        message = f"A callback of {subject} raised {type(error).__name__}: {error}"
        warnings.warn_explicit(message, CallbackErrorWarning, *place)
