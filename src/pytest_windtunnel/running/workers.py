"""The worker for the installed Airflow, and loading it ahead: a test's body may run under a frozen clock or a mock."""

from __future__ import annotations

import functools
import importlib
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import yaml
from sqlalchemy.orm import configure_mappers

from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.onimport import lasting_objects
from pytest_windtunnel.compat.patching import replaced
from pytest_windtunnel.compat.version import AIRFLOW
from pytest_windtunnel.running import logs


@contextmanager
def _loading() -> Iterator[None]:
    # Airflow's warnings about its own imports are not the test's, even under `-W error`.
    with lasting_objects(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        importlib.import_module("airflow")  # First and whole, since the sandbox reacts to it.
        yield


@functools.cache
def worker() -> Any:
    """The module `worker2` or `worker3`. Both have the same functions."""
    with _loading():
        return importlib.import_module(f"{__package__}.worker{min(AIRFLOW[0], 3)}")


@functools.cache
def prepare_tasks() -> None:
    with _loading():
        logs.follow_stdout()
        names.load("secrets_masker", "sdk_secrets_masker", "timezone", "SerializedDagModel", "DagCode")
        worker()
        # The first metric would read these with PyYAML's slow loader.
        with replaced(yaml, "SafeLoader", getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
            for read in filter(None, (names.metrics_registry, names.sdk_metrics_registry)):
                read()


@functools.cache
def prepare_models() -> None:
    with _loading():
        # On Airflow 2, notes have a foreign key to the user table, which only Airflow's CLI imports.
        names.load("DagRun", "SerializedDagModel", "user_models")
        configure_mappers()


@functools.cache
def prepare_dag_runs() -> None:
    prepare_models()
    with _loading():
        names.load("DepContext", "Trigger", "TaskReschedule", "DagBundleModel", "AssetActive", "Pool")
        worker().prepare_dag_runs()
        if "freezegun" in sys.modules:  # Pydantic cannot define a model while it fakes `datetime`.
            names.load("to_dag_processor", "to_triggerer", "time_out_inputs", "EmptyOperator", "DagBag")
