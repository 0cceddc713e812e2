"""Putting back the settings of the whole process that a task has changed. A worker's would end with the task."""

from __future__ import annotations

import asyncio
import decimal
import locale
import logging
import os
import signal
import socket
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from pytest_windtunnel.compat.patching import replaced
from pytest_windtunnel.running.user_modules import users_file

# Copying `os.environ` itself would decode every variable.
_encoded_environment: dict[bytes, bytes] = vars(os.environb)["_data"]
# Not SIGALRM, which `compat.alarm` keeps together with its timer.
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD, signal.SIGPIPE, signal.SIGUSR1)


@contextmanager
def process_restored() -> Iterator[None]:
    """Give the block an event loop of its own, and afterwards put back each setting that it changed."""
    with ExitStack() as undo:
        undo.callback(os.chdir, os.getcwd())
        undo.callback(_restore_import_path, list(sys.path))
        undo.callback(_restore_environment, dict(_encoded_environment))
        undo.callback(_restore_signals, {number: signal.getsignal(number) for number in _SIGNALS})
        undo.callback(os.umask, _umask())
        undo.callback(socket.setdefaulttimeout, socket.getdefaulttimeout())
        undo.callback(sys.setrecursionlimit, sys.getrecursionlimit())
        undo.callback(locale.setlocale, locale.LC_ALL, locale.setlocale(locale.LC_ALL))
        undo.callback(_restore_warning_filters, list(warnings.filters))
        undo.enter_context(_logging_restored())
        undo.enter_context(decimal.localcontext())
        undo.enter_context(_own_event_loop())
        yield


def _restore_import_path(before: list[str]) -> None:
    sys.path[:] = before


def _restore_environment(before: dict[bytes, bytes]) -> None:
    has_changed_zone = _encoded_environment.get(b"TZ") != before.get(b"TZ")
    added = _encoded_environment.keys() - before.keys()
    for name in added:
        del os.environb[name]
    changed = before.items() - _encoded_environment.items()
    os.environb.update(changed)
    if has_changed_zone:
        time.tzset()


def _restore_signals(before: dict[signal.Signals, Callable[..., object] | int | None]) -> None:
    for number, handler in before.items():
        # None stands for a handler that C code has set, which Python cannot set again.
        if handler is not None and signal.getsignal(number) is not handler:
            signal.signal(number, handler)


def _umask() -> int:
    # It can be read only by setting it.
    mask = os.umask(0o077)
    os.umask(mask)
    return mask


def _restore_warning_filters(before: list[Any]) -> None:
    if warnings.filters != before:
        # This also has Python forget which warnings it has shown under the task's filters.
        warnings.resetwarnings()
        filters: Any = warnings.filters
        filters.extend(before)


class _LoggerSettings(NamedTuple):
    level: int = logging.NOTSET
    handlers: tuple[logging.Handler, ...] = ()
    propagate: bool = True
    disabled: bool = False


@contextmanager
def _logging_restored() -> Iterator[None]:
    manager = logging.root.manager
    disabled_level = manager.disable
    known_names = set(manager.loggerDict)
    before = _configured_loggers()
    try:
        yield
    finally:
        # Setting it empties the cache of every logger.
        if manager.disable != disabled_level:
            logging.disable(disabled_level)
        after = _configured_loggers()
        for logger in before.keys() | after.keys():
            is_new = logger not in before and logger.name not in known_names
            if before.get(logger) != after.get(logger) and not (is_new and _is_set_up_by_its_module(logger)):
                _configure(logger, before.get(logger, _LoggerSettings()))


def _configured_loggers() -> dict[logging.Logger, _LoggerSettings]:
    """The settings of each logger that has any. Airflow brings hundreds that have none."""
    settings = {}
    for logger in (logging.root, *logging.root.manager.loggerDict.values()):
        if not isinstance(logger, logging.Logger):
            continue
        if logger.level or logger.handlers or logger.disabled or not logger.propagate:
            handlers = tuple(logger.handlers)
            settings[logger] = _LoggerSettings(logger.level, handlers, logger.propagate, logger.disabled)
    return settings


def _configure(logger: logging.Logger, settings: _LoggerSettings) -> None:
    logger.setLevel(settings.level)
    logger.handlers[:] = settings.handlers
    logger.propagate = settings.propagate
    logger.disabled = settings.disabled


def _is_set_up_by_its_module(logger: logging.Logger) -> bool:
    """Whether a new logger is named after a library, whose import has set it up and will not do so again."""
    package, _, _ = logger.name.partition(".")
    return package in sys.modules and not users_file(package)


@contextmanager
def _own_event_loop() -> Iterator[None]:
    """Start from no event loop, as a new process does. After `asyncio.run`, a thread gets no new one by itself."""
    # The public functions for this are deprecated in Python 3.14.
    events: Any = asyncio.events
    with replaced(events, "_event_loop_policy", None):
        try:
            yield
        finally:
            state = getattr(events._event_loop_policy, "_local", None)
            loop = getattr(state, "_loop", None)
            if loop is not None and not loop.is_running():
                loop.close()
