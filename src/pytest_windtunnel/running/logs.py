"""A task's log, as pytest and `cap_structlog` see it. Airflow 3 logs through structlog, past pytest's handlers."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from _pytest.logging import LogCaptureHandler, _FileHandler, _LiveLoggingStreamHandler

from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.version import AIRFLOW


class StructlogCapture(logging.Handler):
    """Every log event of a test as a dict, from structlog and from `logging` alike."""

    def __init__(self) -> None:
        super().__init__()
        self.entries: list[dict[str, Any]] = []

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

    def __contains__(self, wanted: str | Mapping[str, Any]) -> bool:
        """A string is one event, exactly; a dict is some of one entry's fields."""
        if not isinstance(wanted, str | Mapping):
            raise TypeError(f"Look for an event's text or a dict of fields, not {wanted!r}.")
        fields = {"event": wanted} if isinstance(wanted, str) else wanted
        return any(
            all(name in entry and value == entry[name] for name, value in fields.items())
            for entry in self.entries
        )

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self.entries)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.entries[index]

    def __repr__(self) -> str:
        return f"<StructlogCapture {[entry.get('event') for entry in self.entries]}>"


@contextmanager
def capturing() -> Iterator[StructlogCapture]:
    capture = StructlogCapture()
    logging.getLogger().addHandler(capture)
    try:
        yield capture
    finally:
        logging.getLogger().removeHandler(capture)


_HANDLERS = (LogCaptureHandler, _FileHandler, _LiveLoggingStreamHandler, StructlogCapture)


_LEVELS = {"debug": 10, "warn": 30, "warning": 30, "error": 40, "exception": 40}
_LEVELS |= {"critical": 50, "fatal": 50}
_NEVER_SECRET = {"timestamp", "level", "logger", "loc", "exc_info", "dag_id", "task_id", "run_id"}

# True in a thread while it does the API server's work.
serving = ContextVar("serving", default=False)


@contextmanager
def on_servers_side() -> Iterator[None]:
    """Within it, this thread is on the server's side."""
    token = serving.set(True)
    try:
        yield
    finally:
        serving.reset(token)


class _CurrentStdout:
    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stdout, name)


def follow_stdout() -> None:
    """Airflow keeps the `sys.stdout` of its import, which may be a `capsys` that soon closes."""
    for handler in logging.getLogger().handlers:
        if type(handler) is logging.StreamHandler and handler.name == "default":
            handler.stream = _CurrentStdout()


def redact(value: Any) -> Any:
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

    def forward(logger: Any, method: str, event: dict[str, Any]) -> dict[str, Any]:
        event = event | redact({key: event[key] for key in event.keys() - _NEVER_SECRET})
        record = _record(getattr(logger, "name", None), method, event)
        for handler in logging.getLogger().handlers:
            if isinstance(handler, _HANDLERS) and record.levelno >= handler.level:
                handler.handle(record)
        return event

    def drop_servers_chatter(logger: Any, method: str, event: dict[str, Any]) -> dict[str, Any]:
        if serving.get() and method in ("debug", "info"):
            raise structlog.DropEvent
        return event

    with ExitStack() as stack:
        if not structlog.is_configured():
            # Airflow 3.0 leaves that to its worker; the default prints secrets at debug level.
            structlog.configure(
                processors=[structlog.processors.add_log_level, _renderer()],
                wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
            )
            stack.callback(structlog.reset_defaults)
        processors = structlog.get_config()["processors"]  # Live loggers share this list.
        processors.insert(-1, forward)
        stack.callback(processors.remove, forward)
        processors.insert(0, drop_servers_chatter)
        stack.callback(processors.remove, drop_servers_chatter)
        yield


def _renderer() -> Any:
    from structlog import dev

    return dev.ConsoleRenderer(colors=False, exception_formatter=dev.plain_traceback)


def _record(name: str | None, method: str, event: dict[str, Any]) -> logging.LogRecord:
    error = event.get("exc_info")
    if isinstance(error, BaseException):
        error = (type(error), error, error.__traceback__)
    elif not isinstance(error, tuple):
        error = sys.exc_info() if error else None
    name = event.get("logger") or event.get("logger_name") or name or "airflow"
    level = _LEVELS.get(method, logging.INFO)
    path, _, line = str(event.get("loc", ":0")).rpartition(":")
    number = int(line) if line.isdigit() else 0
    record = logging.LogRecord(name, level, path, number, event.get("event"), (), error)
    record.structlog_event = dict(event)
    return record


@contextmanager
def masked() -> Iterator[None]:
    """Airflow masks secrets in its own handlers. Pytest's print too, when a test fails."""

    def mask(record: logging.LogRecord) -> bool:
        with suppress(TypeError, ValueError):  # A wrong format is the handler's to report.
            if (text := redact(record.getMessage())) != record.getMessage():
                record.msg, record.args = text, ()
        return True

    with ExitStack() as stack:
        for handler in logging.getLogger().handlers:
            handler.addFilter(mask)
            stack.callback(handler.removeFilter, mask)
        yield


@contextmanager
def task_level_followed() -> Iterator[None]:
    """Let `caplog.set_level(DEBUG)` reach an operator's `self.log`, which filters by itself."""
    level = min(logging.getLogger(name).getEffectiveLevel() for name in ("", "airflow.task"))
    if AIRFLOW < (3, 1) or level != logging.DEBUG:
        yield
        return

    before = [
        (levels, levels.get("airflow.task")) for levels in (names.logger_levels, names.sdk_logger_levels)
    ]
    for levels, _ in before:
        levels["airflow.task"] = level
    try:
        yield
    finally:
        for levels, previous in before:
            del levels["airflow.task"]
            if previous is not None:
                levels["airflow.task"] = previous


def maskers() -> list[Any]:
    return [get() for get in (names.secrets_masker, names.sdk_secrets_masker) if get]


@contextmanager
def masks_forgotten() -> Iterator[None]:
    """One test's password, say "test", would otherwise turn into *** in every later test."""
    before = [(masker, set(masker.patterns), masker.replacer) for masker in maskers()]
    try:
        yield
    finally:
        for masker, patterns, replacer in before:
            masker.patterns, masker.replacer = patterns, replacer
