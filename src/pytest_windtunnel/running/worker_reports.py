"""How a real worker's processes tell the test what Airflow's records leave out: errors, rendered fields and mail."""

from __future__ import annotations

import fcntl
import functools
import io
import os
import pickle
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.patching import wrapped
from pytest_windtunnel.compat.version import AIRFLOW
from pytest_windtunnel.running import alerts, attempts, outbox
from pytest_windtunnel.running.outcomes import TaskAttempt
from pytest_windtunnel.sandbox.secret_lookups import LookupLog, noting_lookups


class _Report(NamedTuple):
    """One thing that a worker tells."""

    # A field of `TaskAttempt` or of `Outbox`, or "lookup".
    subject: str
    value: Any


class _WorkerTraceback(Exception):
    """The cause given to an error that has crossed from a worker. Its text is the traceback that it had there."""


class _Mailbox:
    """A file without a name, to which forked processes add reports."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._pid = os.getpid()
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)

    def send(self, subject: str, value: object) -> None:
        if os.getpid() != self._pid:
            os.write(self._descriptor, pickle.dumps(_Report(subject, value)))

    def reports(self) -> Iterator[_Report]:
        size = os.fstat(self._descriptor).st_size
        stream = io.BytesIO(os.pread(self._descriptor, size, 0))
        while stream.tell() < size:
            yield pickle.load(stream)


@contextmanager
def reporting(lookups: LookupLog, adjust: attempts.Adjustment | None) -> Iterator[TaskAttempt]:
    """Have the workers that are forked within the block report. The attempt is filled in when the block ends."""
    made = TaskAttempt(state=None, error=None, ti=None)
    with tempfile.TemporaryFile() as file, ExitStack() as patches:
        mailbox = _Mailbox(file.fileno())
        # The test's report masks the values that the worker has looked up.
        patches.enter_context(noting_lookups(lambda *lookup: mailbox.send("lookup", lookup)))
        mailer = names.task_runner or names.TaskInstance
        patches.enter_context(
            wrapped(mailer, names.spelling("send_failure_email"), alerts.send_failure_email)
        )
        observe = functools.partial(_observe, mailbox, adjust)
        if AIRFLOW >= (3, 0):
            patches.enter_context(wrapped(names.task_runner, "run", observe))
            patches.enter_context(wrapped(names.task_runner, "finalize", observe))
        else:
            patches.enter_context(wrapped(names.TaskInstance, names.spelling("run_raw_task"), observe))
        try:
            yield made
        finally:
            for report in mailbox.reports():
                _take(report, made, lookups)


def _observe(
    mailbox: _Mailbox,
    adjust: attempts.Adjustment | None,
    real: Callable[..., Any],
    *args: object,
    **kwargs: object,
) -> object:
    """Wraps a step of the worker, in the task's own process."""
    returned = None
    raised: BaseException | None = None

    def execute() -> TaskAttempt:
        nonlocal returned, raised
        try:
            returned = real(*args, **kwargs)
        except BaseException as error:
            raised = error
            return TaskAttempt("failed", error, None)
        # Airflow 3's runner returns the task's error, where Airflow 2's raises it.
        if isinstance(returned, tuple):
            state, _, failure = returned
            return TaskAttempt(state, failure, None)
        return TaskAttempt("success", None, None)

    box = outbox.current() or outbox.Outbox()
    box.emails.clear()
    box.notifications.clear()
    _send_all(mailbox, attempts.observed(execute, adjust), box)
    if raised is not None:
        raise raised
    return returned


def _send_all(mailbox: _Mailbox, made: TaskAttempt, box: outbox.Outbox) -> None:
    if made.error is not None:
        mailbox.send("error", _portable_error(made.error))
    if made.choice is not None:
        mailbox.send("choice", _portable(made.choice))
    if made.pod is not None:
        mailbox.send("pod", _portable(made.pod))
    for name, value in made.rendered.items():
        mailbox.send("rendered", {name: _portable(value)})
    for error in made.callback_errors:
        mailbox.send("callback_errors", _portable_error(error))
    for mail in box.emails:
        mailbox.send("emails", mail)
    for notifier in box.notifications:
        fields = {name: _portable(getattr(notifier, name)) for name in notifier.template_fields}
        mailbox.send("notifications", _portable(notifier, otherwise=_PlainNotifier(fields)))


class _PlainNotifier:
    """The rendered fields of a notifier that cannot be pickled."""

    def __init__(self, fields: dict[str, object]) -> None:
        vars(self).update(fields)


class _PickledValue:
    """Arrives in the test's process as the value that it holds, or as `otherwise` if that cannot be loaded there."""

    def __init__(self, value: object, otherwise: object) -> None:
        self._data = pickle.dumps(value)
        self._otherwise = otherwise

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickled, (self._data, self._otherwise)


def _unpickled(data: bytes, otherwise: object) -> object:
    try:
        return pickle.loads(data)
    except Exception:
        # The test's process may lack the module of its class.
        return otherwise


def _portable(value: object, otherwise: object = None) -> Any:
    """What to send for a value. One that cannot be pickled arrives as `otherwise`, by default its repr."""
    if otherwise is None:
        otherwise = repr(value)
    try:
        return _PickledValue(value, otherwise)
    except Exception:
        return otherwise


def _portable_error(error: BaseException) -> tuple[object, str]:
    """The error, and its traceback as text."""
    summary = RuntimeError(f"{type(error).__name__}: {error}")
    return _portable(error, otherwise=summary), "".join(traceback.format_exception(error))


def _arrived_error(error: BaseException, traceback_text: str) -> BaseException:
    error.__cause__ = _WorkerTraceback(f"\n{traceback_text}")
    return error


def _take(report: _Report, made: TaskAttempt, lookups: LookupLog) -> None:
    if report.subject == "lookup":
        lookups.note(*report.value)
    elif report.subject == "error":
        made.error = _arrived_error(*report.value)
    elif report.subject == "callback_errors":
        made.callback_errors.append(_arrived_error(*report.value))
    elif report.subject in ("choice", "pod"):
        setattr(made, report.subject, report.value)
    elif report.subject == "rendered":
        made.rendered.update(report.value)
    else:
        getattr(outbox.current(), report.subject).append(report.value)
