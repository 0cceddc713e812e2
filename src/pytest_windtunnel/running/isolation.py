"""Leaving the test's process as it was after an attempt, which in production has a process of its own."""

from __future__ import annotations

import bdb
import copy
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import jinja2
import pytest
from _pytest.outcomes import OutcomeException

from pytest_windtunnel.compat import names, operators
from pytest_windtunnel.compat.alarm import alarm_kept
from pytest_windtunnel.compat.dag_protocols import Operator
from pytest_windtunnel.compat.patching import wrapped
from pytest_windtunnel.errors import DagRunDriveError
from pytest_windtunnel.parsing.search_path import ProjectLoader
from pytest_windtunnel.running import dags, logs, patches, user_modules
from pytest_windtunnel.running.guard.doors import guarded
from pytest_windtunnel.running.process_state import process_restored
from pytest_windtunnel.running.undo import changes_undone
from pytest_windtunnel.sandbox.layout import bundle_root

# Airflow takes these for the task's failure, but they are addressed to pytest.
_NOT_THE_TASKS = (
    KeyboardInterrupt,
    bdb.BdbQuit,
    OutcomeException,
    pytest.exit.Exception,
    DagRunDriveError,
)


@contextmanager
def isolated(task: Operator, subject: str) -> Iterator[None]:
    """Run an attempt, a trigger or a callback as if in its own process. `subject` names it to start a sentence."""
    __tracebackhide__ = True
    with inside_task(task, subject), changes_undone(task):
        yield


@contextmanager
def inside_task(task: Operator, subject: str) -> Iterator[None]:
    """Like `isolated`, but changes to objects stay, for a test that goes on to read them."""
    __tracebackhide__ = True
    with (
        process_restored(),
        alarm_kept(),
        patches.borrowed(task),
        wrapped(names.DAG, "get_template_env", _with_projects_folders),
        logs.masked(),
        logs.task_level_followed(),
        guarded(subject, task),
    ):
        yield


def _with_projects_folders(real: Callable[..., Any], dag: object, **options: object) -> object:
    """The Dag's Jinja environment, with the project's folder for each one of the servers on its search path."""
    environment = real(dag, **options)
    sandbox = user_modules.open_sandbox()
    if sandbox and type(environment.loader) is jinja2.FileSystemLoader:
        dag_folder = bundle_root(sandbox.dag_folder)
        environment.loader = ProjectLoader(environment.loader, dag_folder, sandbox.settings.root)
    return environment


def pass_on_interruption(error: BaseException | None) -> None:
    """Raise a task's error if it was meant for pytest, as Ctrl-C and `pytest.fail` are."""
    __tracebackhide__ = True
    if isinstance(error, _NOT_THE_TASKS):
        raise error


def fresh_copy(task: Operator) -> Operator:
    """A copy of the task to render. Airflow renders nested objects in place, which a later run would see."""
    task = copy.copy(task)
    if operators.is_mapped(task):
        task.partial_kwargs = dict(task.partial_kwargs)
    fields = dags.arguments_of(task)
    for name in fields.keys() & set(task.template_fields):
        fields[name] = unshared(fields[name])
    return task


def unshared(value: Any, within: frozenset[int] = frozenset()) -> object:
    """A copy of the value, as deep as Airflow renders it. `within` has the ids of the objects around it."""
    if id(value) in within:
        return value
    within = within | {id(value)}
    kind = type(value)
    if kind in (list, tuple):
        return kind(unshared(item, within) for item in value)
    if kind is dict:
        return {key: unshared(item, within) for key, item in value.items()}
    if kind.__module__.startswith("kubernetes."):  # Its operators render these by type.
        return copy.deepcopy(value)
    fields = _template_fields(value)
    if not fields or dags.is_operator(value):
        return value
    value = copy.copy(value)
    attributes = vars(value)
    for name in attributes.keys() & set(fields):
        attributes[name] = unshared(attributes[name], within)
    return value


def _template_fields(value: object) -> Collection[str]:
    attributes = getattr(value, "__dict__", None)
    if not isinstance(attributes, dict):
        return ()
    fields = attributes.get("template_fields") or getattr(type(value), "template_fields", ())
    if isinstance(fields, list | tuple):
        return fields
    return ()
