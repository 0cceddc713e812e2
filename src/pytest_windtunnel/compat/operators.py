"""What a task was given, whether it is mapped or not."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any

from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.version import AIRFLOW

_CALLBACKS = tuple(f"on_{event}_callback" for event in ("execute", "failure", "retry", "skipped", "success"))
# The number of arguments that Airflow passes to each.
_TASK_HOOKS = {**dict.fromkeys(_CALLBACKS, 1), "pre_execute": 1, "post_execute": 2}
_DAG_HOOKS = {"on_failure_callback": 1, "on_success_callback": 1}
if AIRFLOW < (3, 0):
    _DAG_HOOKS["sla_miss_callback"] = 5


def is_mapped(task: Any) -> bool:
    return names.MappedOperator in type(task).__mro__


def loop_of(task: Any) -> Any:
    """The loop group around the task, or None. Loops came with Airflow 3.4."""
    if AIRFLOW < (3, 4):
        return None
    return names.enclosing_loop(task)


def class_of(task: Any) -> type:
    return task.operator_class if is_mapped(task) else type(task)


@functools.cache
def _lineage(cls: Any) -> frozenset[str]:
    return frozenset(base.__name__ for base in cls.__mro__ if base.__module__.startswith("airflow."))


def lineage(cls: Any) -> frozenset[str]:
    """The names of Airflow's classes among its bases. They keep their names, but not their modules."""
    return _lineage(cls)


def is_a(task: Any, *class_names: str) -> bool:
    return not lineage(class_of(task)).isdisjoint(class_names)


def definer(cls: type, name: str) -> type | None:
    return next((base for base in cls.__mro__ if name in vars(base)), None)


@functools.cache
def overrides(cls: Any, *methods: str) -> bool:
    """Whether anything but Airflow's core and its standard operators defines one of these methods."""
    modules = [owner.__module__ for name in methods if (owner := definer(cls, name))]
    return any(
        not module.startswith("airflow.")
        or (module.startswith("airflow.providers.") and module.split(".")[2] != "standard")
        for module in modules
    )


def is_operator_class(thing: Any) -> bool:
    return issubclass(type(thing), type) and names.BaseOperator in thing.__mro__


def is_dag_class(thing: Any) -> bool:
    return issubclass(type(thing), type) and names.DAG in thing.__mro__


def is_xcom(thing: object) -> bool:
    return names.XComArg in type(thing).__mro__


def given(task: Any) -> Mapping[str, Any]:
    """The arguments of its constructor, defaults included. Of a mapped task, those that all instances share."""
    return task.partial_kwargs if is_mapped(task) else names.read(task, "init_kwargs")


def expansions(task: Any) -> list[dict[str, list[Any]]] | None:
    """The sets of arguments that it is mapped over, each with its possible values. None if only a run can tell."""
    if not is_mapped(task):
        return [{}]
    value = names.read(task, "get_expand_input")().value
    if isinstance(value, dict):
        return [
            {name: list(given) if type(given) in (list, tuple) else [given] for name, given in value.items()}
        ]
    if isinstance(value, list | tuple) and all(isinstance(arguments, dict) for arguments in value):
        return [{name: [member] for name, member in arguments.items()} for arguments in value]
    return None


def expand_inputs(task: Any) -> list[Any]:
    """What the task and the groups around it are mapped over: each a dict of arguments, a list or an XCom."""
    inputs = [names.read(group, "groups_expand_input") for group in task.iter_mapped_task_groups()]
    return [
        given.value
        for given in (*inputs, *([names.read(task, "get_expand_input")()] if is_mapped(task) else []))
    ]


def expands_callable(task: Any) -> bool:
    """Whether it is mapped over its function's arguments, and not over the operator's."""
    return is_mapped(task) and names.read(task, "expand_input_attr") == "op_kwargs_expand_input"


def values_of(task: Any, name: str) -> list[Any]:
    """Every value that the attribute is known to take."""
    if not is_mapped(task):
        return [vars(task)[name]] if name in vars(task) else []
    if name == "python_callable" and expands_callable(task):
        return [task.python_callable]
    sets = [] if expands_callable(task) else expansions(task) or []
    mapped = [value for arguments in sets for value in arguments.get(name, ())]
    return mapped or ([task.partial_kwargs[name]] if name in task.partial_kwargs else [])


def callbacks(owner: Any) -> Iterator[tuple[str, Any, int]]:
    """Each callback of a task or a Dag: the argument that named it, itself, and how many arguments it gets."""
    is_dag = is_dag_class(type(owner))
    arguments, has_attributes = ({}, True) if is_dag else (given(owner), not is_mapped(owner))
    for name, count in (_DAG_HOOKS if is_dag else _TASK_HOOKS).items():
        is_attribute = is_dag or (has_attributes and name in _CALLBACKS)
        value = getattr(owner, name, None) if is_attribute else arguments.get(name)
        if value:
            yield from (
                (name, callback, count) for callback in (value if type(value) in (list, tuple) else [value])
            )
