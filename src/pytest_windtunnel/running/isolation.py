"""In production each attempt has a process of its own. Here it must leave the test's as it was."""

from __future__ import annotations

import bdb
import copy
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytest
from _pytest.outcomes import OutcomeException

from pytest_windtunnel.compat import operators
from pytest_windtunnel.compat.alarm import alarm_kept
from pytest_windtunnel.errors import DagRunDriveError
from pytest_windtunnel.running import dags, logs, patches
from pytest_windtunnel.running.guard.doors import guarded
from pytest_windtunnel.running.memory import memory_restored

# Airflow takes these for the task's failure, but they are addressed to pytest.
_NOT_THE_TASKS = (
    KeyboardInterrupt,
    bdb.BdbQuit,
    OutcomeException,
    pytest.exit.Exception,
    DagRunDriveError,
)
# Copying `os.environ` itself would decode every variable.
_encoded_environment: dict[bytes, bytes] = vars(os.environb)["_data"]


@contextmanager
def isolated(task: Any, subject: str) -> Iterator[None]:
    """For an attempt, a trigger or a callback. `subject` names it at the start of a sentence."""
    __tracebackhide__ = True
    with inside_task(task, subject), memory_restored(task):
        yield


@contextmanager
def inside_task(task: Any, subject: str) -> Iterator[None]:
    """All of `isolated` but the undoing of changes to objects, for a test that goes on to read them."""
    __tracebackhide__ = True
    with (
        _process_restored(),
        alarm_kept(),
        patches.borrowed(task),
        logs.masked(),
        logs.task_level_followed(),
        guarded(subject, task),
    ):
        yield


@contextmanager
def _process_restored() -> Iterator[None]:
    environment, directory, import_path = dict(_encoded_environment), os.getcwd(), list(sys.path)
    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if on_terminate is not None and signal.getsignal(signal.SIGTERM) is not on_terminate:
            signal.signal(signal.SIGTERM, on_terminate)
        for name in _encoded_environment.keys() - environment.keys():
            del os.environb[name]
        os.environb.update(environment.items() - _encoded_environment.items())
        sys.path[:] = import_path
        os.chdir(directory)


def pass_on_interruption(error: BaseException | None) -> None:
    __tracebackhide__ = True
    if isinstance(error, _NOT_THE_TASKS):
        raise error


def fresh_copy(task: Any) -> Any:
    """A copy to render: Airflow renders nested objects in place, which a later run would see."""
    task = copy.copy(task)
    if operators.is_mapped(task):
        task.partial_kwargs = dict(task.partial_kwargs)
        fields = task.partial_kwargs
    else:
        fields = vars(task)
    for name in fields.keys() & set(task.template_fields):
        fields[name] = unshared(fields[name])
    return task


def unshared(value: Any, within: frozenset[int] = frozenset()) -> Any:
    if id(value) in within:
        return value
    within = within | {id(value)}
    if type(value) in (list, tuple):
        return type(value)(unshared(item, within) for item in value)
    if type(value) is dict:
        return {key: unshared(item, within) for key, item in value.items()}
    if type(value).__module__.startswith("kubernetes."):  # Its operators render these by type.
        return copy.deepcopy(value)
    names = _template_fields(value)
    if names and not dags.is_operator(value):
        value = copy.copy(value)
        for name in vars(value).keys() & set(names):
            vars(value)[name] = unshared(vars(value)[name], within)
    return value


def _template_fields(value: Any) -> Any:
    own = getattr(value, "__dict__", None)
    if not isinstance(own, dict):
        return ()
    names = own.get("template_fields") or getattr(type(value), "template_fields", ())
    return names if isinstance(names, list | tuple) else ()
