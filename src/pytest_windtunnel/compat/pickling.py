"""What a task pickles for a function that runs in another interpreter, as under `@task.virtualenv`."""

from __future__ import annotations

import functools
import importlib
import inspect
import pickle
import re
from collections.abc import Mapping
from datetime import datetime, timezone
from io import BytesIO
from types import FunctionType
from typing import Any

from pytest_windtunnel.compat import context, names, operators
from pytest_windtunnel.compat.dag_protocols import Operator
from pytest_windtunnel.compat.processor import GENERATED

# The keys of the context that hold live objects. The others are plain data, or come from the database.
OBJECT_KEYS = frozenset({"task", "dag", "macros", "conf"})
_ANY_TIME = datetime(2025, 1, 15, tzinfo=timezone.utc)


def calls_function_in_container(task: Operator) -> bool:
    """Whether `@task.docker` or `@task.kubernetes` made the task."""
    if not operators.is_a(task, "DecoratedOperator"):
        return False
    return operators.is_a(task, names.spelling("DockerTask"), names.spelling("KubernetesTask"))


def pickles_arguments(task: Operator) -> bool:
    """Whether the task's operator pickles `op_args` and `op_kwargs` in Airflow's own way."""
    has_own_python = operators.is_a(task, names.spelling("OtherPythonOperator"))
    if not has_own_python and not calls_function_in_container(task):
        return False
    for method in ("execute", "execute_callable", "determine_kwargs", "pre_execute"):
        owner = operators.definer(operators.class_of(task), method)
        if owner and not owner.__module__.startswith("airflow."):
            return False
    return True


def serializer_of(task: Operator) -> str:
    """The name of the module that pickles for the task."""
    arguments = operators.given(task)
    if arguments.get("use_dill"):
        return "dill"
    return arguments.get("serializer") or "pickle"


def pickling_error(serializer: str, value: object) -> str | None:
    """Why that module cannot pickle the value. It raises `ImportError` if the module is not installed."""
    module = importlib.import_module(serializer)
    try:
        module.dumps(value)
    except Exception as error:
        # Addresses and generated names differ from run to run.
        return re.sub(rf" at 0x[0-9a-f]+|{GENERATED}[0-9a-f]+_", "", f"{type(error).__name__}: {error}")
    return None


def name_from_dag_file(value: object) -> str | None:
    """A class or a function of the Dag file that the value is pickled with, by name alone."""
    pickler = _NamingPickler()
    try:
        pickler.dump(value)
    except Exception:
        # Another serializer may send its code along.
        return None
    return next(iter(pickler.names), None)


class _NamingPickler(pickle.Pickler):
    """Notes the classes and functions of a Dag file that it meets."""

    def __init__(self) -> None:
        super().__init__(BytesIO())
        self.names: list[str] = []

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, type | FunctionType) and str(thing.__module__).startswith(GENERATED):
            self.names.append(thing.__qualname__)
        return NotImplemented


def with_known_values(given: object) -> object:
    """An argument with None in place of each part that only a run knows, such as another task's output."""
    if type(given) is dict:
        return {key: with_known_values(value) for key, value in given.items()}
    if type(given) is list or type(given) is tuple or type(given) is set:
        return [with_known_values(value) for value in given]
    if "ResolveMixin" in operators.lineage(type(given)):
        return None
    return given


def context_sent(task: Operator) -> Mapping[str, list[object]]:
    """The keys of the context that a virtualenv task is sure to offer its function, with objects that each holds."""
    if not operators.is_a(task, "PythonVirtualenvOperator"):
        # What another operator offers depends on the packages of an interpreter that is not here.
        return {}
    running = _context_of_a_running_task()
    sent = {key: [running[key]] for key in _keys_offered(task) if key in running}
    if "dag" in sent:
        sent["dag"] = [task.dag]
    if "task" in sent and not operators.is_mapped(task):
        sent["task"].append(task)
    return sent


def _keys_offered(task: Operator) -> set[str]:
    # A mapped task has no instance of its class yet.
    operator: Any = object.__new__(operators.class_of(task))
    arguments = operators.given(task)
    requirements = arguments.get("requirements") or []
    if isinstance(requirements, str):
        requirements = [requirements]
    vars(operator)["requirements"] = requirements
    vars(operator)["system_site_packages"] = all(operators.values_of(task, "system_site_packages"))
    try:
        return set(names.read(operator, "virtualenv_context_keys")())
    except (ValueError, TypeError):
        # A template or a task's output is among the requirements.
        return set()


def _give_context(**values: object) -> Mapping[str, object]:
    return values


@functools.cache
def _context_of_a_running_task() -> dict[str, object]:
    """Airflow's context, with a Python task of ours as its `task`, in the state in which it calls its function."""
    dag = names.DAG("sample", schedule=None)
    task = names.PythonOperator(
        task_id="sample", python_callable=_give_context, dag=dag, show_return_value_in_logs=False
    )
    values = context.sample_context(dag, task, (_ANY_TIME, _ANY_TIME))
    # Unwrapped, since Airflow warns of a call from outside a worker.
    inspect.unwrap(names.PythonOperator.execute)(task, {})
    return {key: values[key] for key in OBJECT_KEYS if key in values}
