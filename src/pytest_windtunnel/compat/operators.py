"""What a task was given, whether it is mapped or not."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeGuard

from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.dag_protocols import Dag, MappedOperator, Operator
from pytest_windtunnel.compat.version import AIRFLOW

TASK_CALLBACKS = (
    "on_execute_callback",
    "on_failure_callback",
    "on_retry_callback",
    "on_skipped_callback",
    "on_success_callback",
)
# The number of arguments that Airflow passes to each.
_TASK_HOOKS = {"pre_execute": 1, "post_execute": 2}
_DAG_CALLBACKS = {"on_failure_callback": 1, "on_success_callback": 1}
if AIRFLOW < (3, 0):
    _DAG_CALLBACKS["sla_miss_callback"] = 5


def is_mapped(task: object) -> TypeGuard[MappedOperator]:
    """Whether `expand` or `expand_kwargs` made the task. A task that is only inside a mapped group is not."""
    return names.MappedOperator in type(task).__mro__


def loop_of(task: Operator) -> Any:
    """The loop group around the task, or None. Loops came with Airflow 3.4."""
    if AIRFLOW < (3, 4):
        return None
    return names.enclosing_loop(task)


def class_of(task: object) -> type:
    """The class of the operator that will run the task."""
    if is_mapped(task):
        return task.operator_class
    return type(task)


def lineage(cls: type) -> frozenset[str]:
    """The names of Airflow's classes among the class and its bases. Such classes move, but keep their names."""
    return _lineage(cls)


@functools.cache
def _lineage(cls: Any) -> frozenset[str]:
    return frozenset(base.__name__ for base in cls.__mro__ if base.__module__.startswith("airflow."))


def is_a(task: object, *class_names: str) -> bool:
    """Whether the task's operator is one of these classes of Airflow's, or derives from one."""
    return not lineage(class_of(task)).isdisjoint(class_names)


def does_nothing(task: object) -> bool:
    """Whether it is an empty task, which succeeds without running."""
    return is_a(task, "EmptyOperator") and not overrides(class_of(task), "execute")


def definer(cls: type, name: str) -> type | None:
    """The class, of this one and its bases, whose attribute of that name is in effect."""
    for base in cls.__mro__:
        if name in vars(base):
            return base
    return None


def constructors(cls: type) -> list[Callable[..., object]]:
    """The `__init__` of the class and of each of its bases that has one, short of `object`."""
    return [vars(base)["__init__"] for base in cls.__mro__[:-1] if "__init__" in vars(base)]


@functools.cache
def constructor_parameters(cls: Any) -> frozenset[str]:
    """The names that the constructors of the class and of its bases take, short of `*args` and `**kwargs`."""
    taken: set[str] = set()
    for constructor in constructors(cls):
        for parameter in inspect.signature(constructor).parameters.values():
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                taken.add(parameter.name)
    return frozenset(taken - {"self"})


def takes_default(task: Operator, name: str) -> bool:
    """Whether Airflow hands the task this key of default_args."""
    if name in constructor_parameters(class_of(task)):
        return True
    if not is_a(task, "DecoratedOperator"):
        return False
    functions = values_of(task, "python_callable")
    return any(name in inspect.signature(function).parameters for function in functions)


@functools.cache
def overrides(cls: Any, *methods: str) -> bool:
    """Whether anything but Airflow's core and its standard operators defines one of these methods."""
    for method in methods:
        owner = definer(cls, method)
        if owner and not _is_core_or_standard(owner.__module__):
            return True
    return False


def _is_core_or_standard(module: str) -> bool:
    if module.startswith("airflow.providers."):
        return f"{module}.".startswith("airflow.providers.standard.")
    return module.startswith("airflow.")


def is_operator_class(thing: Any) -> bool:
    return _is_subclass(thing, names.BaseOperator)


def is_dag_class(thing: Any) -> bool:
    return _is_subclass(thing, names.DAG)


def _is_subclass(thing: Any, base: type) -> bool:
    # `isinstance` and `issubclass` would run the code of a lazy proxy or of a metaclass.
    return issubclass(type(thing), type) and base in thing.__mro__


def is_xcom(thing: object) -> bool:
    """Whether it stands for a task's output."""
    return names.XComArg in type(thing).__mro__


def given(task: object) -> Mapping[str, Any]:
    """The arguments of the task's constructor, defaults included. Of a mapped task, those that all instances share."""
    if is_mapped(task):
        return task.partial_kwargs
    return names.read(task, "init_kwargs")


def expansions(task: Operator) -> list[dict[str, list[Any]]] | None:
    """The sets of arguments that the task is mapped over, with their possible values. None if only a run can tell."""
    if not is_mapped(task):
        return [{}]
    mapped_over = _own_expand_input(task)
    if isinstance(mapped_over, dict):
        return [{name: _possible_values(value) for name, value in mapped_over.items()}]
    if not isinstance(mapped_over, list | tuple):
        return None
    sets = []
    for arguments in mapped_over:
        if not isinstance(arguments, dict):
            return None
        sets.append({name: [value] for name, value in arguments.items()})
    return sets


def _possible_values(mapped_over: Any) -> list[Any]:
    if type(mapped_over) in (list, tuple):
        return list(mapped_over)
    return [mapped_over]


def _own_expand_input(task: MappedOperator) -> Any:
    get_expand_input = names.read(task, "get_expand_input")
    return get_expand_input().value


def expand_inputs(task: Operator) -> list[Any]:
    """What the task and the groups around it are mapped over: each a dict of arguments, a list or an XCom."""
    inputs = [names.read(group, "groups_expand_input").value for group in task.iter_mapped_task_groups()]
    if is_mapped(task):
        inputs.append(_own_expand_input(task))
    return inputs


def expands_callable(task: Operator) -> bool:
    """Whether the task is mapped over its function's arguments, and not over the operator's."""
    return is_mapped(task) and names.read(task, "expand_input_attr") == "op_kwargs_expand_input"


def values_of(task: Operator, name: str) -> list[Any]:
    """Every value that the task's attribute of that name is known to take."""
    if not is_mapped(task):
        return _value_if_present(vars(task), name)
    if expands_callable(task):
        if name == "python_callable":
            return [getattr(task, name)]
        return _value_if_present(task.partial_kwargs, name)
    values: list[Any] = []
    for arguments in expansions(task) or ():
        values.extend(arguments.get(name, ()))
    return values or _value_if_present(task.partial_kwargs, name)


def _value_if_present(values: Mapping[str, Any], name: str) -> list[Any]:
    if name in values:
        return [values[name]]
    return []


class GivenCallback(NamedTuple):
    """One callback of a task or a Dag."""

    # The argument that named it, such as `on_failure_callback`.
    argument: str
    callback: Any
    # How many arguments Airflow passes to it.
    argument_count: int


def callbacks(owner: Dag | Operator) -> Iterator[GivenCallback]:
    """Each callback of a task or a Dag."""
    if is_dag_class(type(owner)):
        for name, count in _DAG_CALLBACKS.items():
            yield from _each_callback(name, getattr(owner, name, None), count)
        return
    arguments = given(owner)
    for name in TASK_CALLBACKS:
        # The attribute also shows what a cluster policy has set. A mapped task has none.
        if is_mapped(owner):
            yield from _each_callback(name, arguments.get(name), 1)
        else:
            yield from _each_callback(name, getattr(owner, name, None), 1)
    for name, count in _TASK_HOOKS.items():
        yield from _each_callback(name, arguments.get(name), count)


def _each_callback(argument: str, value: Any, argument_count: int) -> Iterator[GivenCallback]:
    if not value:
        return
    for callback in _possible_values(value):
        yield GivenCallback(argument, callback, argument_count)


class DeadlineCallback(NamedTuple):
    """The callback of one of a Dag's deadlines, as Airflow stores it."""

    path: str
    kwargs: Mapping[str, object]
    runs_in_triggerer: bool


def deadline_callbacks(dag: Dag) -> Iterator[DeadlineCallback]:
    """The callback of each deadline. Deadlines came with Airflow 3.1."""
    if AIRFLOW < (3, 1):
        return
    for alert in _possible_values(dag.deadline or []):  # type: ignore[attr-defined]
        callback = alert.callback
        yield DeadlineCallback(callback.path, callback.kwargs or {}, is_a(callback, "AsyncCallback"))
