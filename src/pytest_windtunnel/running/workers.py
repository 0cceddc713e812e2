"""The worker for the installed Airflow, and loading Airflow's modules ahead of their use.

A test's body may run under a frozen clock or a mock, under which some of those modules cannot be imported.
"""

from __future__ import annotations

import functools
import gc
import importlib
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol, cast

import yaml
from sqlalchemy.orm import Session, configure_mappers

from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.dag_protocols import Operator
from pytest_windtunnel.compat.onimport import lasting_objects
from pytest_windtunnel.compat.patching import replaced
from pytest_windtunnel.compat.run_protocols import (
    AirflowObject,
    RunningInstance,
    TaskInstance,
    TemplateContext,
)
from pytest_windtunnel.compat.version import AIRFLOW
from pytest_windtunnel.running import logs
from pytest_windtunnel.running.outcomes import TaskAttempt
from pytest_windtunnel.running.task_inputs import TaskInputs, XComKey

_OBJECTS_BETWEEN_COLLECTIONS = 50_000


class Worker(Protocol):
    """What the modules `worker2` and `worker3` each provide."""

    # Whether a task that runs on its own needs the database.
    NEEDS_DATABASE: bool

    def prepare_dag_runs(self) -> None:
        """Load what a run needs."""

    def execute(self, ti: TaskInstance, task: Operator, session: Session) -> TaskAttempt:
        """Make one attempt at a stored instance. `ti` may be out of date afterwards."""

    def execute_alone(self, ti: RunningInstance, *, callbacks: bool) -> TaskAttempt:
        """Make one attempt at an instance from `instance_with`."""

    def instance(self, task: Operator, inputs: TaskInputs) -> RunningInstance:
        """An instance as the supervisor would start it. Airflow 3 only."""

    def instance_with(self, task: Operator, inputs: TaskInputs) -> AbstractContextManager[RunningInstance]:
        """An instance of the task, whose inputs answer what it asks within the block."""

    def collect(self, inputs: TaskInputs) -> None:
        """Bring `inputs.xcoms` up to date with what the task has pushed."""

    def context_of(
        self, ti: TaskInstance, task: Operator, session: Session, process: str | None = None
    ) -> AbstractContextManager[TemplateContext]:
        """A stored instance's context, with lookups answered within the block. The instance's state does not change.

        With a `process`, "dag_processor" or "triggerer", the block can do only what code in that process can.
        """

    def lasting_context(self, ti: TaskInstance, task: Operator, session: Session) -> TemplateContext:
        """A stored instance's context for the test to keep. Its `ti` can still pull and push."""

    def current_context(self, context: TemplateContext) -> AbstractContextManager[object]:
        """Make this the context that `get_current_context()` returns within the block."""

    def noting_callback_errors(self, note: Callable[[BaseException], None]) -> AbstractContextManager[None]:
        """Pass `note` each error that a task's callback raises within the block."""

    def mocked_comms(self) -> AbstractContextManager[AirflowObject]:
        """A mock in place of the task's line to its supervisor. Airflow 3 only."""

    def as_received(self, event: AirflowObject) -> AirflowObject:
        """A trigger's event as it arrives in the database."""

    def encode(self, key: XComKey, value: object) -> object:
        """An XCom's value as the database would hold it."""

    def decode(self, stored: object) -> object:
        """A stored XCom's value as a task would pull it."""


@contextmanager
def _loading() -> Iterator[None]:
    # Airflow's warnings about its own imports are not the test's, even under `-W error`.
    with lasting_objects(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        importlib.import_module("airflow")  # First and whole, since the sandbox reacts to it.
        yield


@functools.cache
def worker() -> Worker:
    name = "worker3"
    if AIRFLOW < (3, 0):
        name = "worker2"
    with _loading():
        module = importlib.import_module(f"{__package__}.{name}")
    return cast(Worker, module)


def render_operator(ti: RunningInstance, context: TemplateContext) -> Operator:
    """Render the instance's task, and return the rendered operator."""
    ti.task = ti.task.prepare_for_execution()
    context["task"] = ti.task
    with worker().current_context(context):
        ti.render_templates(context=context)
    return ti.task


@functools.cache
def prepare_tasks() -> None:
    """Load what any task needs."""
    _collect_garbage_seldom()
    with _loading():
        logs.follow_stdout()
        names.load("secrets_masker", "sdk_secrets_masker", "timezone", "SerializedDagModel", "DagCode")
        names.load("BaseNotifier")
        worker()
        _read_metric_registries()


def _collect_garbage_seldom() -> None:
    """A Dag run makes some ten thousand objects that last until its end. Python would search them every 700."""
    young, *older = gc.get_threshold()
    # 0 means that the user has turned the collector off.
    if young:
        gc.set_threshold(max(young, _OBJECTS_BETWEEN_COLLECTIONS), *older)


def _read_metric_registries() -> None:
    """Read Airflow's lists of metrics now. The first metric would read them with PyYAML's slow loader."""
    fast_loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    with replaced(yaml, "SafeLoader", fast_loader):
        for read in (names.metrics_registry, names.sdk_metrics_registry):
            if read:
                read()


@functools.cache
def prepare_models() -> None:
    """Load what any use of the database needs."""
    with _loading():
        # On Airflow 2, notes have a foreign key to the user table, which only Airflow's CLI imports.
        names.load("DagRun", "SerializedDagModel", "user_models")
        configure_mappers()


@functools.cache
def prepare_dag_runs() -> None:
    """Load what a whole run needs."""
    prepare_models()
    with _loading():
        names.load("DepContext", "Trigger", "TaskReschedule", "DagBundleModel", "AssetActive", "Pool")
        worker().prepare_dag_runs()
        if "freezegun" in sys.modules:  # Pydantic cannot define a model while it fakes `datetime`.
            names.load("to_dag_processor", "to_triggerer", "time_out_inputs", "EmptyOperator", "DagBag")
