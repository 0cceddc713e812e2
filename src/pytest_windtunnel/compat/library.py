"""Recognise Airflow's own functions and objects among those that a task's code names."""

from __future__ import annotations

import functools
import importlib
import inspect
import pkgutil
import re
import sys
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.operators import lineage
from pytest_windtunnel.compat.version import AIRFLOW

ORM_IS_BLOCKED = AIRFLOW >= (3, 0)
ENGINE = "airflow.settings.engine"
# Their methods go through the task's supervisor when there is one.
_FORWARDED = re.compile(r"(Variable|Connection|\w*Operator)\.")


def load(dotted: str) -> Any:
    """What a task would import from Airflow. Providers are left alone, since some take seconds to import."""
    parent, _, name = dotted.rpartition(".")
    if not dotted.startswith("airflow.") or (
        dotted.startswith("airflow.providers.") and parent not in sys.modules
    ):
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with suppress(Exception):
            return getattr(sys.modules[parent], name)
        with suppress(Exception):
            return None if dotted.startswith("airflow.providers.") else importlib.import_module(dotted)
    return None


def name_of(thing: Any) -> str:
    """The plain name of one of Airflow's functions or classes, or else nothing."""
    is_named = type(thing) is FunctionType or issubclass(type(thing), type)
    return thing.__name__ if is_named and str(thing.__module__).startswith("airflow.") else ""


def is_task_function(thing: Any) -> bool:
    """A function under `@task`."""
    return names.spelling("TaskDecorator") in lineage(type(thing))


def is_task_decorator(thing: Any) -> bool:
    return "TaskDecoratorCollection" in lineage(type(thing))


def dag_function(thing: Any) -> FunctionType | None:
    """The function under `@dag`, if this is one."""
    if type(thing) is not FunctionType or thing.__code__.co_name != "factory":
        return None
    return vars(thing).get("__wrapped__") if thing.__code__.co_filename.endswith("/dag.py") else None


def database_access(callee: Any, positional: int, named: Iterable[str]) -> str | None:
    """The name of the callee, if calling it with these arguments opens a session on the metadata database."""
    if callee is vars(names.settings).get("Session", names.settings):
        return "Session"
    if name_of(callee) in ("create_session", "create_session_async"):
        return callee.__name__
    if type(callee) is not FunctionType or callee.__code__ is not _session_wrapper():
        return None
    brings_own = "session" in (*named, *list(inspect.signature(callee).parameters)[:positional])
    return None if brings_own or _FORWARDED.match(callee.__qualname__) else callee.__qualname__


@functools.cache
def _session_wrapper() -> CodeType:
    return names.provide_session(lambda session=None: None).__code__


def is_engine(owner: Any, name: str) -> bool:
    return owner is names.settings and name == "engine"


@functools.cache
def script_globals() -> frozenset[str]:
    """The names that the script around an isolated task's function defines for it."""
    script = Path(names.virtualenv_utils.__file__).with_name("python_virtualenv_script.jinja2")
    imports = re.findall(r"(?m)^import (\w+)$", script.read_text())
    return frozenset({*imports, "pickle", "dill", "cloudpickle", "virtualenv_string_args"})


def type_of_scheme(scheme: str) -> str:
    """The `conn_type` that Airflow gives a Connection whose URI starts so."""
    return names.normalize_conn_type(scheme)


def has_database_hook(conn_type: str | None) -> bool | None:
    """None if no provider here knows the type, or its hook cannot be imported."""
    if conn_type in (None, "", "generic"):
        return False
    hook = names.ProvidersManager().hooks.get(conn_type)
    try:
        return "DbApiHook" in lineage(pkgutil.resolve_name(hook.hook_class_name))
    except Exception:
        return None
