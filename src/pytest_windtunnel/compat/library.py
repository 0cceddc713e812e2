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
    """What a task would import from Airflow, or None. No provider is imported, since some take seconds."""
    if not dotted.startswith("airflow."):
        return None
    parent, _, name = dotted.rpartition(".")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with suppress(Exception):
            return getattr(sys.modules[parent], name)
        if not dotted.startswith("airflow.providers."):
            with suppress(Exception):
                return importlib.import_module(dotted)
    return None


def name_of(thing: Any) -> str:
    """The plain name of one of Airflow's functions or classes. It is empty for anything else."""
    is_named = type(thing) is FunctionType or issubclass(type(thing), type)
    if is_named and str(thing.__module__).startswith("airflow."):
        return thing.__name__
    return ""


def is_variable_get(thing: object) -> bool:
    """Whether it is the function behind `Variable.get`, of the models or of the task SDK."""
    return name_of(thing) == "get" and getattr(thing, "__qualname__", "") == "Variable.get"


def is_of_task_sdk(function: object) -> bool:
    return str(getattr(function, "__module__", "")).startswith("airflow.sdk.")


def is_task_function(thing: object) -> bool:
    """Whether it is a function under `@task`."""
    return names.spelling("TaskDecorator") in lineage(type(thing))


def is_task_decorator(thing: object) -> bool:
    """Whether it is `task` itself, as in `@task` and `@task.bash`."""
    return "TaskDecoratorCollection" in lineage(type(thing))


def dag_function(thing: object) -> FunctionType | None:
    """The function under `@dag`, if this is what that decorator made of one."""
    if type(thing) is not FunctionType:
        return None
    code = thing.__code__
    if code.co_name != "factory" or not code.co_filename.endswith("/dag.py"):
        return None
    return vars(thing).get("__wrapped__")


def is_session(thing: object) -> bool:
    """Whether it is `settings.Session`, which Airflow 3 replaces with a class that has nothing."""
    settings = vars(names.settings)
    return "Session" in settings and thing is settings["Session"]


def database_access(callee: Any, positional: int, named: Iterable[str]) -> str | None:
    """The name of the callee, if calling it with these arguments opens a session on the metadata database."""
    if is_session(callee):
        return "Session"
    if name_of(callee) in ("create_session", "create_session_async"):
        return callee.__name__
    if type(callee) is not FunctionType or callee.__code__ is not _code_of_provide_session():
        return None
    parameters = list(inspect.signature(callee).parameters)
    is_given_a_session = "session" in named or "session" in parameters[:positional]
    if is_given_a_session or _FORWARDED.match(callee.__qualname__):
        return None
    return callee.__qualname__


@functools.cache
def _code_of_provide_session() -> CodeType:
    """The code that every function under `@provide_session` shares."""
    return names.provide_session(lambda session=None: None).__code__


def is_engine(owner: object, name: str) -> bool:
    """Whether that attribute of the owner is the engine of the metadata database."""
    return owner is names.settings and name == "engine"


@functools.cache
def script_globals() -> frozenset[str]:
    """The names that the script around an isolated task's function defines for it."""
    script = Path(names.virtualenv_utils.__file__).with_name("python_virtualenv_script.jinja2")
    imports = re.findall(r"(?m)^import (\w+)$", script.read_text())
    return frozenset({*imports, "pickle", "dill", "cloudpickle", "virtualenv_string_args"})


def team_of_folder() -> str | None:
    """The team that the Dag folder's bundle belongs to, on an Airflow that is set up for several."""
    if AIRFLOW < (3, 2) or not names.conf.getboolean("core", "multi_team", fallback=False):
        return None
    for bundle in names.conf.getjson("dag_processor", "dag_bundle_config_list") or ():
        if bundle.get("team_name"):
            return bundle["team_name"]
    return None


def type_of_scheme(scheme: str) -> str:
    """The `conn_type` that Airflow gives a Connection whose URI starts so."""
    return names.normalize_conn_type(scheme)


def has_database_hook(conn_type: str | None) -> bool | None:
    """Whether the type's hook runs SQL. None if no provider here knows the type, or its hook cannot be imported."""
    if conn_type in (None, "", "generic"):
        return False
    hook = names.ProvidersManager().hooks.get(conn_type)
    try:
        hook_class = pkgutil.resolve_name(hook.hook_class_name)
        return "DbApiHook" in lineage(hook_class)
    except Exception:
        return None
