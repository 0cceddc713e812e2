"""Making one attempt, or calling callbacks, and noting what Airflow's own records leave out."""

from __future__ import annotations

import logging
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Any

from sqlalchemy.orm import Session

from pytest_windtunnel.compat import names, operators, pods
from pytest_windtunnel.compat.dag_protocols import Operator
from pytest_windtunnel.compat.patching import wrapped
from pytest_windtunnel.compat.run_protocols import RunningInstance, TaskInstance
from pytest_windtunnel.errors import CallbackErrorWarning
from pytest_windtunnel.running.guard.exits import task_code
from pytest_windtunnel.running.isolation import isolated, unshared
from pytest_windtunnel.running.outcomes import TaskAttempt
from pytest_windtunnel.running.workers import worker
from pytest_windtunnel.sandbox import linked_files

log = logging.getLogger("airflow.task")

# Changes an operator once it is rendered, and unmapped if it was mapped, before it executes.
Adjustment = Callable[[Operator], None]


def observed(execute: Callable[[], TaskAttempt], adjust: Adjustment | None = None) -> TaskAttempt:
    """Make the attempt, and add to it the rendered fields, a branch's choice and the errors of callbacks."""
    __tracebackhide__ = True
    callback_errors: list[BaseException] = []
    instance_class = names.RuntimeTaskInstance or names.TaskInstance
    with ExitStack() as patches:
        observer = _AttemptObserver(patches, adjust)
        patches.enter_context(wrapped(instance_class, "render_templates", observer.on_render))
        patches.enter_context(worker().noting_callback_errors(callback_errors.append))
        attempt = execute()
    attempt.rendered = observer.rendered or {}
    if attempt.state == "success":
        attempt.choice = observer.choice
    attempt.callback_errors = callback_errors
    # An operator that ran for real may have changed its pod before it asked for it.
    attempt.pod = getattr(observer.pod_operator, "pod_request_obj", None) or observer.pod
    return attempt


class _AttemptObserver:
    """Notes what an operator is given and what it chooses. Each `on_` method wraps one of Airflow's."""

    def __init__(self, patches: ExitStack, adjust: Adjustment | None) -> None:
        self.rendered: dict[str, object] | None = None
        self.choice: object = None
        self.pod_operator: Operator | None = None
        # Its pod, or the error of building that.
        self.pod: object = None
        self._patches = patches
        self._adjust = adjust

    def on_render(
        self, real: Callable[..., object], ti: RunningInstance, *args: object, **kwargs: object
    ) -> object:
        __tracebackhide__ = True
        result = real(ti, *args, **kwargs)
        # The task's own code may render again.
        if self.rendered is None:
            self.rendered = _rendered_fields(ti.task)
            self._watch_for_choice(ti.task)
            if pods.starts_pod(ti.task):
                self._build_pod(ti.task, kwargs.get("context") or args[0])
            if self._adjust:
                self._adjust(ti.task)
            # A stub or a stand-in is in that place, and opens no file.
            if "execute" not in vars(ti.task):
                linked_files.copy_those_named_in(self.rendered)
        return result

    def _build_pod(self, operator: Operator, context: Any) -> None:
        self.pod_operator = operator
        try:
            self.pod = pods.build_in_run(operator, context)
        except Exception as error:
            # Only a test that asks for the pod gets this error. A stubbed task does not fail of it.
            self.pod = error

    def _watch_for_choice(self, operator: Operator) -> None:
        """Airflow 3 ends a branching task with an exception, before its value is pushed."""
        chooser = "do_branch"
        if operators.is_a(operator, "BranchSQLOperator"):
            chooser = "skip_all_except"
        if operator.do_xcom_push and hasattr(operator, chooser):
            self._patches.enter_context(wrapped(type(operator), chooser, self.on_branch))

    def on_branch(self, real: Callable[..., object], *args: object, **kwargs: object) -> object:
        __tracebackhide__ = True
        *_, choice = (*args, *kwargs.values())
        if not isinstance(choice, Iterator):
            self.choice = choice
        return real(*args, **kwargs)


def _rendered_fields(operator: Operator) -> dict[str, object]:
    fields = {}
    for name in operator.template_fields:
        fields[name] = _kept(getattr(operator, name, None))
    return fields


def _kept(value: Any) -> object:
    """A copy of a field's value. The task may change it, and a mapped task's values are readable only during it."""
    kind = type(value)
    if kind in (list, tuple):
        return kind(map(_kept, value))
    if kind is dict:
        return {key: _kept(item) for key, item in value.items()}
    if isinstance(value, names.LazyXComSequence):
        with suppress(Exception):  # The task meets the same error if it reads them.
            return list(value)
    return unshared(value)


def call_back(
    callbacks: Any, subject: str, ti: TaskInstance, task: Operator, session: Session, **extra: object
) -> list[BaseException]:
    """Call one callback or several, as the Dag processor does: a failure is logged and changes no state.

    `extra` is added to their context. Returns what they raised.
    """
    __tracebackhide__ = True
    if not isinstance(callbacks, list | tuple):
        callbacks = [callbacks]
    errors: list[BaseException] = []
    with (
        isolated(task, f"A callback of {subject}"),
        worker().context_of(ti, task, session, process="dag_processor") as context,
    ):
        context.update(extra)
        for callback in callbacks:
            try:
                with task_code():
                    callback(context)
            except Exception as error:
                log.exception("Callback %r failed", callback)
                errors.append(error)
    warn_of(errors, subject)
    return errors


def warn_of(callback_errors: list[BaseException], subject: str) -> None:
    """Warn at the line that raised each error. Airflow only logs them, so an alert that fails would pass unseen."""
    __tracebackhide__ = True
    for error in callback_errors:
        file = __file__
        line = 0
        for frame, number in traceback.walk_tb(error.__traceback__):
            file = frame.f_code.co_filename
            line = number
        message = f"A callback of {subject} raised {type(error).__name__}: {error}"
        warnings.warn_explicit(message, CallbackErrorWarning, file, line)
