"""`only=`: a stand-in for each task that the test neither runs nor stubs.

Such a task renders its templates, does none of its work, and succeeds with a value that fits any use.
"""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

from pytest_windtunnel.compat import names, operators
from pytest_windtunnel.compat.context import RETURN_KEY
from pytest_windtunnel.compat.context import keys as context_keys
from pytest_windtunnel.compat.dag_protocols import Operator
from pytest_windtunnel.compat.patching import wrapped
from pytest_windtunnel.compat.run_protocols import AirflowObject, RunningInstance, TemplateContext
from pytest_windtunnel.compat.version import AIRFLOW
from pytest_windtunnel.parsing.lookups.placeholder_values import connection_text, name_of
from pytest_windtunnel.running import stubs
from pytest_windtunnel.running.stand_in_values import StandInValue, any_mapping, is_name, revived
from pytest_windtunnel.sandbox.secret_lookups import parse_connection


def install(operator: AirflowObject) -> None:
    """Make the attempt's own, rendered copy of an operator a stand-in."""
    attributes = operator.__dict__
    for name in operators.TASK_CALLBACKS:
        attributes[name] = _notifiers_of(getattr(operator, name, None))
    # A hook could skip the task, or do work of its own.
    attributes["pre_execute"] = do_nothing
    attributes["post_execute"] = do_nothing
    attributes[names.spelling("pre_execute_hook")] = None
    attributes[names.spelling("post_execute_hook")] = None
    if operators.is_a(operator, "LoopGateOperator"):
        stubs.install(operator, lambda context: True)
        return
    attributes["multiple_outputs"] = False
    attributes["execute"] = MethodType(_work, operator)


def _notifiers_of(callbacks: object) -> list[object]:
    if not isinstance(callbacks, list | tuple):
        callbacks = [callbacks]
    return [callback for callback in callbacks if isinstance(callback, names.BaseNotifier)]


def do_nothing(*args: object, **kwargs: object) -> None:
    pass


def _work(operator: AirflowObject, context: TemplateContext) -> object:
    """The stand-in's value: its name, or a list of one if another task is mapped over it."""
    stubs.drop_unknown_label(context)
    name = name_of(operator.task_id)
    task = operator.dag.get_task(operator.task_id)
    mapped_over_it = list(task.iter_mapped_dependants())
    if not mapped_over_it:
        return name
    member: object = name_of(0, name)
    for dependant in mapped_over_it:
        if _takes_arguments_from(dependant, task):
            member = _required_arguments(dependant, name)
    # Each instance of a mapped task gives one member of the list.
    if operators.expand_inputs(task):
        return member
    return [member]


def _takes_arguments_from(dependant: AirflowObject, task: Operator) -> bool:
    """Whether a task or a group was given the task's output itself in `expand_kwargs`."""
    if operators.is_mapped(dependant):
        given = operators.expand_inputs(dependant)[-1]
    else:
        given = names.read(dependant, "groups_expand_input").value
    return getattr(getattr(given, "operator", None), "task_id", None) == task.task_id


def _required_arguments(dependant: AirflowObject, name: str) -> object:
    """One member of the list for `expand_kwargs`: a value for each argument that has no other."""
    if not operators.is_mapped(dependant):
        return any_mapping(name)
    given = set(dependant.partial_kwargs)
    if operators.expands_callable(dependant):
        given = set(dependant.partial_kwargs.get("op_kwargs") or ())
        given.update(context_keys())
        functions = operators.values_of(dependant, "python_callable")
    else:
        given.update(("self", "task_id"))
        functions = operators.constructors(dependant.operator_class)[:1]
    arguments = {}
    for function in functions:
        for parameter in inspect.signature(function).parameters.values():
            is_named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            if is_named and parameter.default is parameter.empty and parameter.name not in given:
                arguments[parameter.name] = name_of(parameter.name, name)
    return arguments


@contextmanager
def pulls_answered(task_ids: Collection[str]) -> Iterator[None]:
    """Within the block, a pull from one of these stand-ins finds a value under any key."""

    def pull(real: Callable[..., object], ti: RunningInstance, *args: Any, **kwargs: Any) -> object:
        __tracebackhide__ = True
        found = real(ti, *args, **kwargs)
        call = inspect.signature(real).bind(ti, *args, **kwargs).arguments
        return _filled_in(found, call, task_ids)

    def decode(real: Callable[..., object], *args: object, **kwargs: object) -> object:
        return revived(real(*args, **kwargs))

    def decode_json(real: Callable[..., object], decoder: object, text: str, *args: object) -> object:
        if is_name(text):
            return StandInValue(text)
        decoded = real(decoder, text, *args)
        if isinstance(decoded, dict) and decoded and all(map(is_name, decoded)):
            return revived(decoded)
        return decoded

    with (
        wrapped(names.RuntimeTaskInstance or names.TaskInstance, "xcom_pull", pull),
        wrapped(names.xcom_backends.XCom, names.spelling("load_xcom") or "deserialize_value", decode),
        wrapped(json.JSONDecoder, "decode", decode_json),
    ):
        yield


def _filled_in(found: object, call: dict[str, Any], stand_ins: Collection[str]) -> object:
    """What a pull has found, or else a value for the key that a stand-in's own work might have pushed."""
    key = call.get("key") or RETURN_KEY
    if key == RETURN_KEY:
        return found
    asked = call.get("task_ids")
    is_missing = found is None or found is call.get("default")
    # Airflow 2 takes a pull without a task for a pull from any.
    if asked is None and AIRFLOW < (3, 0) and stand_ins and is_missing:
        return StandInValue(name_of(key))
    if asked is None:
        return found
    if isinstance(asked, str):
        if asked in stand_ins and is_missing:
            return StandInValue(name_of(key, name_of(asked)))
        return found
    if all(task_id in stand_ins for task_id in asked):
        return [StandInValue(name_of(key, name_of(task_id))) for task_id in asked]
    return found


@contextmanager
def lookups_answered() -> Iterator[None]:
    """Within the block, a lookup that finds nothing and has no default gets a placeholder."""
    lookups = _PlaceholderLookups()
    with ExitStack() as patches:
        patches.enter_context(wrapped(names.MetastoreBackend, "get_variable", lookups.get_variable))
        patches.enter_context(wrapped(names.MetastoreBackend, "get_connection", lookups.get_connection))
        for owner in (names.Variable, names.VariableAccessor, names.ConnectionAccessor):
            patches.enter_context(wrapped(owner, "get", lookups.get))
        yield


class _PlaceholderLookups:
    """Each method wraps the one of that name in Airflow. The metastore is the last place that Airflow looks."""

    def __init__(self) -> None:
        self._has_default = False

    def get(self, real: Callable[..., object], owner: object, *args: object, **kwargs: object) -> object:
        __tracebackhide__ = True
        before = self._has_default
        self._has_default = before or len(args) > 1 or any(name.startswith("default") for name in kwargs)
        try:
            return real(owner, *args, **kwargs)
        finally:
            self._has_default = before

    def get_variable(
        self, real: Callable[..., object], backend: object, key: str, *args: object, **kwargs: object
    ) -> object:
        found = real(backend, key, *args, **kwargs)
        if found is None and not self._has_default:
            return name_of(key)
        return found

    def get_connection(
        self, real: Callable[..., object], backend: object, conn_id: str, *args: object, **kwargs: object
    ) -> object:
        found = real(backend, conn_id, *args, **kwargs)
        if found is None and not self._has_default:
            return parse_connection(conn_id, connection_text(name_of(conn_id)))
        return found
