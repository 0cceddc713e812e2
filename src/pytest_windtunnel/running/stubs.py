"""`stub=`: a value, an exception or a function in place of a task's own work.

Only the work is replaced. The task renders its templates first, and Airflow does with the value what it would.
"""

from __future__ import annotations

import difflib
import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import jinja2

from pytest_windtunnel.compat import names, operators
from pytest_windtunnel.compat.coordinates import Coordinates
from pytest_windtunnel.compat.dag_protocols import Dag, Operator
from pytest_windtunnel.compat.processor import GENERATED
from pytest_windtunnel.compat.run_protocols import AirflowObject, TemplateContext
from pytest_windtunnel.running.clock import now
from pytest_windtunnel.running.outcomes import task_key
from pytest_windtunnel.running.user_modules import real_path

# Does a stubbed task's work: it returns the stub's value, or raises its exception.
Answer = Callable[[TemplateContext], object]
# By task id, glob or operator class.
StubTable = Mapping[Any, object]
_INSTANCE_KEY = re.compile(r"(?P<task_id>.*?)(?P<iteration>@\d+)?(?P<map_index>\[\d+\])?", re.DOTALL)


class Stubs:
    """The `stub` argument of one call."""

    def __init__(self, table: StubTable | None) -> None:
        __tracebackhide__ = True
        if not isinstance(table, Mapping | None):
            raise TypeError(f"stub takes a dict, as in stub={{'load': None}}, not {type(table).__name__}.")
        self._table: dict[str | type, object] = dict(table or {})
        for key in self._table:
            if not isinstance(key, str | type):
                raise TypeError(f"A key of stub is a task id, a glob or an operator class, not {key!r}.")

    def require_matches(self, dags: Iterable[Dag]) -> None:
        """Raise for a key that matches no task of the Dags. A misspelt key would let the real task run."""
        __tracebackhide__ = True
        tasks: list[Operator] = []
        for dag in dags:
            tasks += dag.tasks
        for key in self._table:
            if not any(_names_an_instance(key, task) or _matches(key, task) for task in tasks):
                raise _unmatched(key, tasks)

    def answer_for(self, task: Operator, place: Coordinates) -> Answer | None:
        """The instance's stub. Its own key wins, then the task's id, then the first glob or class that matches."""
        own_keys = [
            task_key(*place),
            task_key(place.task_id, iteration=place.iteration),
            task_key(place.task_id, place.map_index),
            place.task_id,
        ]
        for own_key in own_keys:
            if own_key in self._table:
                return functools.partial(_answer, self._table[own_key])
        for key, value in self._table.items():
            if _matches(key, task):
                return functools.partial(_answer, value)
        return None


def _unmatched(key: str | type, tasks: list[Operator]) -> ValueError:
    if not isinstance(key, str):
        key = key.__name__
    ids = sorted({task.task_id for task in tasks})
    nearest = difflib.get_close_matches(key, ids) or ids
    return ValueError(f"stub: {key!r} matches no task. The nearest ids: {', '.join(nearest[:10])}.")


def _names_an_instance(key: str | type, task: Operator) -> bool:
    """Whether the key is one such as `load[0]` or `load@2`, and the task can have that instance."""
    if not isinstance(key, str):
        return False
    parts = _INSTANCE_KEY.fullmatch(key)
    if parts is None or parts["task_id"] != task.task_id:
        return False
    if parts["iteration"] and operators.loop_of(task) is None:
        return False
    return not parts["map_index"] or bool(operators.expand_inputs(task))


def _matches(key: str | type, task: Operator) -> bool:
    if isinstance(key, str):
        return fnmatchcase(task.task_id, key)
    return any(_is_same_class(base, key) for base in operators.class_of(task).__mro__)


def _is_same_class(loaded: type, imported: type) -> bool:
    """Whether two classes are one. A test that imports a class from a Dag file gets a second copy of it."""
    if loaded is imported:
        return True
    if not loaded.__module__.startswith(GENERATED):
        return False
    return loaded.__qualname__ == imported.__qualname__ and _file_of(loaded) == _file_of(imported)


def _file_of(cls: type) -> str:
    module = sys.modules.get(cls.__module__)
    return real_path(str(getattr(module, "__file__", "")))


def _answer(stub: object, context: TemplateContext) -> object:
    __tracebackhide__ = True
    if isinstance(stub, BaseException):
        raise stub.with_traceback(None)
    if isinstance(stub, type) and issubclass(stub, BaseException):
        raise stub
    context["task"] = context["ti"].task  # On Airflow 3.0 it is not the rendered one.
    value = stub
    if callable(stub):
        value = stub(context)
    _drop_unknown_label(context)
    return value


def _drop_unknown_label(context: TemplateContext) -> None:
    """Drop a `map_index_template` that reads a name which the task's own work would have set."""
    template = context.get("map_index_template")
    if not template:
        return
    environment = context["task"].dag.get_template_env()
    try:
        environment.from_string(template).render(context)
    except jinja2.UndefinedError:
        context["map_index_template"] = None


def install(operator: AirflowObject, answer: Answer) -> None:
    """Put the stub in place of the operator's work. The operator is the attempt's own, rendered copy."""
    stubbed = _StubbedMethods(operator, answer)
    methods = operator.__dict__
    if operators.is_a(operator, "ShortCircuitOperator"):
        methods["execute_callable"] = stubbed.answer_now
    elif operators.is_a(operator, "BaseSensorOperator"):
        methods["poke"] = stubbed.poke
        methods["execute"] = stubbed.run_sensor_loop
    elif operators.is_a(operator, "HITLOperator"):
        methods["execute"] = stubbed.respond
    elif operators.is_a(operator, "LoopGateOperator"):
        # The gate's own work records the decision. A stub takes the place of `until`.
        methods["until"] = stubbed.answer_now
    elif hasattr(operator, "do_branch"):
        methods["execute"] = stubbed.branch
    elif operators.is_a(operator, "BranchSQLOperator"):
        methods["execute"] = stubbed.branch_on_query
    else:
        methods["execute"] = stubbed.work


class _StubbedMethods:
    """What each kind of operator does with a stub's value."""

    def __init__(self, operator: AirflowObject, answer: Answer) -> None:
        self._operator = operator
        self._answer = answer

    def work(self, context: TemplateContext) -> object:
        return self._answer(context)

    def answer_now(self) -> object:
        return self._answer(names.get_current_context())

    def poke(self, context: TemplateContext) -> AirflowObject:
        value = self._answer(context)
        if isinstance(value, names.PokeReturnValue):
            return value
        return names.PokeReturnValue(is_done=value is not False, xcom_value=value)

    def run_sensor_loop(self, context: TemplateContext) -> object:
        """Run Airflow's own loop in place of an `execute` that may defer, so that `soft_fail` and `timeout` act."""
        loop = inspect.unwrap(names.BaseSensorOperator.execute)
        return loop(self._operator, context)

    def respond(self, context: TemplateContext) -> object:
        response = _response(self._operator, self._answer(context))
        return self._operator.execute_complete(context, response)

    def branch(self, context: TemplateContext) -> object:
        return self._operator.do_branch(context, self._answer(context))

    def branch_on_query(self, context: TemplateContext) -> object:
        choice = self._answer(context)
        if choice is True:
            choice = self._operator.follow_task_ids_if_true
        elif choice is False:
            choice = self._operator.follow_task_ids_if_false
        self._operator.skip_all_except(context["ti"], choice)
        return choice


def _response(operator: AirflowObject, value: object) -> dict[str, object]:
    """The event with a person's answer. The stub gives the chosen options, or some fields of the event."""
    response = {
        "chosen_options": operator.defaults or operator.options[:1],
        "params_input": dict(operator.params),
        "responded_at": now(),
        "responded_by_user": {"id": "test", "name": "test"},
    }
    if isinstance(value, Mapping):
        response.update(value)
    else:
        response["chosen_options"] = _chosen_options(operator, value)
    return response


def _chosen_options(operator: AirflowObject, value: Any) -> list[str]:
    if value is None:
        value = operator.defaults or operator.options[:1]
    elif value is True:
        value = operator.options[:1]
    elif value is False:
        value = operator.options[-1:]
    if isinstance(value, str):
        return [value]
    return list(value)
