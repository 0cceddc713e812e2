"""In production each attempt has a process of its own. Here it must leave the test's as it was."""

from __future__ import annotations

import bdb
import copy
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytest
from _pytest.outcomes import OutcomeException

from pytest_windtunnel.errors import DagRunDriveError
from pytest_windtunnel.running import dags, logs, patches

# Airflow takes these for the task's failure, but they are addressed to pytest.
_NOT_THE_TASKS = (
    KeyboardInterrupt,
    bdb.BdbQuit,
    OutcomeException,
    pytest.exit.Exception,
    DagRunDriveError,
)


@contextmanager
def isolated(task: Any) -> Iterator[None]:
    environment = dict(os.environ)
    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        with patches.borrowed(task), logs.masked(), logs.task_level_followed():
            yield
    finally:
        if on_terminate is not None and signal.getsignal(signal.SIGTERM) is not on_terminate:
            signal.signal(signal.SIGTERM, on_terminate)
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update({k: v for k, v in environment.items() if os.environ.get(k) != v})


def pass_on_interruption(error: BaseException | None) -> None:
    __tracebackhide__ = True
    if isinstance(error, _NOT_THE_TASKS):
        raise error


def fresh_copy(task: Any) -> Any:
    """A copy to render: Airflow renders nested objects in place, which a later run would see."""
    task = copy.copy(task)
    if dags.is_mapped(task):
        task.partial_kwargs = dict(task.partial_kwargs)
        fields = task.partial_kwargs
    else:
        fields = vars(task)
    for name in fields.keys() & set(task.template_fields):
        fields[name] = _unshared(fields[name], set())
    return task


def _unshared(value: Any, within: set[int]) -> Any:
    if id(value) in within:
        return value
    within = within | {id(value)}
    if type(value) in (list, tuple):
        return type(value)(_unshared(item, within) for item in value)
    if type(value) is dict:
        return {key: _unshared(item, within) for key, item in value.items()}
    if type(value).__module__.startswith("kubernetes."):  # Its operators render these by type.
        return copy.deepcopy(value)
    names = _template_fields(value)
    if names and not dags.is_operator(value):
        value = copy.copy(value)
        for name in vars(value).keys() & set(names):
            vars(value)[name] = _unshared(vars(value)[name], within)
    return value


def _template_fields(value: Any) -> Any:
    own = getattr(value, "__dict__", None)
    if not isinstance(own, dict):
        return ()
    names = own.get("template_fields") or getattr(type(value), "template_fields", ())
    return names if isinstance(names, list | tuple) else ()
