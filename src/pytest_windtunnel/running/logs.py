"""A task's log, as pytest and `cap_structlog` see it. Airflow 3 logs through structlog, past pytest's handlers."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from types import TracebackType
from typing import Any, TypeVar

from _pytest.logging import LogCaptureHandler, _FileHandler, _LiveLoggingStreamHandler

from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.run_protocols import AirflowObject
from pytest_windtunnel.compat.version import AIRFLOW

LogEvent = dict[str, Any]
_ExcInfo = tuple[type[BaseException], BaseException, TracebackType | None] | tuple[None, None, None]
_Loggable = TypeVar("_Loggable", str, LogEvent)

_PYTESTS_HANDLERS = (LogCaptureHandler, _FileHandler, _LiveLoggingStreamHandler)
# By the name of the structlog method. Any other is INFO.
_LEVELS = {
    "debug": logging.DEBUG,
    "warn": logging.WARNING,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "exception": logging.ERROR,
    "critical": logging.CRITICAL,
    "fatal": logging.CRITICAL,
}
_NEVER_SECRET = {"timestamp", "level", "logger", "loc", "exc_info", "dag_id", "task_id", "run_id"}

# True in a thread while it does the API server's work.
serving = ContextVar("serving", default=False)


class StructlogCapture(logging.Handler):
    """Every log event of a test as a dict, from structlog and from `logging` alike."""

    def __init__(self) -> None:
        super().__init__()
        self.entries: list[LogEvent] = []

    def emit(self, record: logging.LogRecord) -> None:
        entry = getattr(record, "structlog_event", None)
        if entry is None:
            entry = {"event": redact(record.getMessage()), "logger": record.name}
            if record.exc_info:
                entry["exc_info"] = record.exc_info
        self.entries.append({**entry, "log_level": record.levelname.lower()})

    @property
    def text(self) -> str:
        """The events, one to a line."""
        return "\n".join(str(entry.get("event")) for entry in self.entries)

    def clear(self) -> None:
        self.entries.clear()

    def __contains__(self, wanted: str | Mapping[str, object]) -> bool:
        """Whether there is an event with exactly this text, or with these fields among its own."""
        if isinstance(wanted, str):
            wanted = {"event": wanted}
        if not isinstance(wanted, Mapping):
            raise TypeError(f"Look for an event's text or a dict of fields, not {wanted!r}.")
        return any(_has_fields(entry, wanted) for entry in self.entries)

    def __iter__(self) -> Iterator[LogEvent]:
        return iter(self.entries)

    def __getitem__(self, index: int) -> LogEvent:
        return self.entries[index]

    def __repr__(self) -> str:
        return f"<StructlogCapture {[entry.get('event') for entry in self.entries]}>"


def _has_fields(entry: LogEvent, fields: Mapping[str, object]) -> bool:
    return all(name in entry and value == entry[name] for name, value in fields.items())


@contextmanager
def capturing() -> Iterator[StructlogCapture]:
    capture = StructlogCapture()
    logging.getLogger().addHandler(capture)
    try:
        yield capture
    finally:
        logging.getLogger().removeHandler(capture)


@contextmanager
def on_servers_side() -> Iterator[None]:
    """Mark the block as the API server's work, which may use the ORM and stays out of the task's log."""
    token = serving.set(True)
    try:
        yield
    finally:
        serving.reset(token)


class _CurrentStdout:
    """Stands for whatever `sys.stdout` is at the time of each call."""

    def __getattr__(self, name: str) -> object:
        return getattr(sys.stdout, name)


def follow_stdout() -> None:
    """Make Airflow log to the current `sys.stdout`. It keeps that of its import, which `capsys` may soon close."""
    for handler in logging.getLogger().handlers:
        if type(handler) is logging.StreamHandler and handler.name == "default":
            handler.stream = _CurrentStdout()


def redact(value: _Loggable) -> _Loggable:
    """The value with Airflow's secrets masked."""
    for masker in maskers():
        value = masker.redact(value)
    return value


@contextmanager
def forwarded() -> Iterator[None]:
    """Hand each structlog event, masked, to pytest's handlers and to `cap_structlog`.

    The record carries the whole event as `structlog_event`.
    """
    if AIRFLOW < (3, 0):
        yield
        return

    import structlog

    with ExitStack() as stack:
        if not structlog.is_configured():
            # Airflow 3.0 leaves that to its worker; the default prints secrets at debug level.
            structlog.configure(
                processors=[structlog.processors.add_log_level, _renderer()],
                wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
            )
            stack.callback(structlog.reset_defaults)
        processors = structlog.get_config()["processors"]  # Live loggers share this list.
        processors.insert(-1, _forward)
        stack.callback(processors.remove, _forward)
        processors.insert(0, _drop_servers_chatter)
        stack.callback(processors.remove, _drop_servers_chatter)
        yield


def _forward(logger: object, method: str, event: LogEvent) -> LogEvent:
    maskable = {key: event[key] for key in event.keys() - _NEVER_SECRET}
    event = event | redact(maskable)
    record = _record(getattr(logger, "name", None), method, event)
    for handler in logging.getLogger().handlers:
        is_tests = isinstance(handler, (*_PYTESTS_HANDLERS, StructlogCapture))
        if is_tests and record.levelno >= handler.level:
            handler.handle(record)
    return event


def _drop_servers_chatter(logger: object, method: str, event: LogEvent) -> LogEvent:
    import structlog

    if serving.get() and method in ("debug", "info"):
        raise structlog.DropEvent
    return event


def _renderer() -> Any:
    from structlog import dev

    return dev.ConsoleRenderer(colors=False, exception_formatter=dev.plain_traceback)


def _record(logger_name: str | None, method: str, event: LogEvent) -> logging.LogRecord:
    """A structlog event as a record of `logging`."""
    name = event.get("logger") or event.get("logger_name") or logger_name or "airflow"
    level = _LEVELS.get(method, logging.INFO)
    path, _, line = str(event.get("loc", ":0")).rpartition(":")
    number = 0
    if line.isdigit():
        number = int(line)
    exc_info = _exc_info(event.get("exc_info"))
    record = logging.LogRecord(name, level, path, number, event.get("event"), (), exc_info)
    record.structlog_event = dict(event)
    return record


def _exc_info(given: object) -> _ExcInfo | None:
    """An event's `exc_info` as `logging` takes it. structlog also takes an exception, or True for the current one."""
    if isinstance(given, BaseException):
        return type(given), given, given.__traceback__
    if isinstance(given, tuple):
        return given
    if given:
        return sys.exc_info()
    return None


@contextmanager
def masked() -> Iterator[None]:
    """Mask secrets in pytest's log handlers, which print when a test fails. Airflow does so only in its own."""

    def mask(record: logging.LogRecord) -> bool:
        with suppress(TypeError, ValueError):  # A wrong format is the handler's to report.
            message = record.getMessage()
            redacted = redact(message)
            if redacted != message:
                record.msg = redacted
                record.args = ()
        return True

    with ExitStack() as stack:
        for handler in logging.getLogger().handlers:
            handler.addFilter(mask)
            stack.callback(handler.removeFilter, mask)
        yield


@contextmanager
def task_level_followed() -> Iterator[None]:
    """Let `caplog.set_level(DEBUG)` reach an operator's `self.log`, which filters by itself."""
    root_level = logging.getLogger().getEffectiveLevel()
    task_level = logging.getLogger("airflow.task").getEffectiveLevel()
    if AIRFLOW < (3, 1) or min(root_level, task_level) != logging.DEBUG:
        yield
        return
    with _task_level_debug(names.logger_levels), _task_level_debug(names.sdk_logger_levels):
        yield


@contextmanager
def _task_level_debug(levels: dict[str, int]) -> Iterator[None]:
    previous = levels.get("airflow.task")
    levels["airflow.task"] = logging.DEBUG
    try:
        yield
    finally:
        del levels["airflow.task"]
        if previous is not None:
            levels["airflow.task"] = previous


def maskers() -> list[AirflowObject]:
    """Airflow's maskers of secrets. From 3.1 the task SDK has one of its own."""
    getters = (names.secrets_masker, names.sdk_secrets_masker)
    return [get() for get in getters if get]


@contextmanager
def masks_forgotten() -> Iterator[None]:
    """Forget the secrets that the block adds. One test's password, say "test", would be *** in every later test."""
    with ExitStack() as stack:
        for masker in maskers():
            stack.callback(setattr, masker, "patterns", set(masker.patterns))
            stack.callback(setattr, masker, "replacer", masker.replacer)
        yield
