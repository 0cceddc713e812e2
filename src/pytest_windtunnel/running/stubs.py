"""`stub=`: a value, an exception or a function in place of a task's own work.

Only the work is replaced. The task renders its templates first, and Airflow does with the value what it would.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jinja2

from pytest_windtunnel.compat import names, operators
from pytest_windtunnel.compat.coordinates import Coordinates
from pytest_windtunnel.compat.dag_protocols import Dag, Operator
from pytest_windtunnel.compat.run_protocols import AirflowObject, TemplateContext
from pytest_windtunnel.running import task_keys
from pytest_windtunnel.running.clock import now
from pytest_windtunnel.running.task_keys import TaskKey

# Does a stubbed task's work: it returns the stub's value, or raises its exception.
Answer = Callable[[TemplateContext], object]
# By task id, glob, or the class of an operator or a notifier.
StubTable = Mapping[Any, object]


class Stubs:
    """The arguments `stub` and `only` of one call, which say whose work is replaced."""

    def __init__(self, table: StubTable | None, only: Iterable[TaskKey] | None = None) -> None:
        __tracebackhide__ = True
        if not isinstance(table, Mapping | None):
            raise TypeError(f"stub takes a dict, as in stub={{'load': None}}, not {type(table).__name__}.")
        if isinstance(only, str | type):
            raise TypeError(f"only takes a list, as in only=['load'], not {only!r}.")
        self._table: dict[TaskKey, object] = dict(table or {})
        task_keys.checked(self._table, "stub")
        # None if every task without a stub is to run for real.
        self.only: list[TaskKey] | None = None
        if only is not None:
            self.only = task_keys.checked(only, "only")

    def require_matches(self, dags: Iterable[Dag]) -> None:
        """Raise for a key that matches no task of the Dags."""
        __tracebackhide__ = True
        tasks: list[Operator] = []
        for dag in dags:
            tasks += dag.tasks
        # A callback may make its notifier only when it is called.
        keys = [key for key in self._table if not _is_notifier_class(key)]
        task_keys.require_matches(keys, tasks, "stub")
        task_keys.require_matches(self.only or (), tasks, "only")

    def answer_for(self, task: Operator, place: Coordinates) -> Answer | None:
        """The instance's stub. Its own key wins, then the task's id, then the first glob or class that matches."""
        for own_key in task_keys.own_keys(place):
            if own_key in (self.only or ()):
                return None
            if own_key in self._table:
                return functools.partial(_answer, self._table[own_key])
        for key, value in self._table.items():
            if task_keys.matches(key, task):
                return functools.partial(_answer, value)
        return None

    def needs_stand_in(self, task: Operator, place: Coordinates) -> bool:
        """Whether `only` leaves the instance out, and it has no stub."""
        if self.only is None or self.answer_for(task, place):
            return False
        own_keys = task_keys.own_keys(place)
        return not any(key in own_keys or task_keys.matches(key, task) for key in self.only)

    def answer_for_notifier(self, notifier: object) -> Answer | None:
        """The stub of the notifier's class."""
        for key, value in self._table.items():
            if isinstance(key, type) and task_keys.is_subclass(type(notifier), key):
                return functools.partial(_value_of, value)
        return None


def _is_notifier_class(key: TaskKey) -> bool:
    return isinstance(key, type) and issubclass(key, names.BaseNotifier)


def _answer(stub: object, context: TemplateContext) -> object:
    __tracebackhide__ = True
    context["task"] = context["ti"].task  # On Airflow 3.0 it is not the rendered one.
    value = _value_of(stub, context)
    drop_unknown_label(context)
    return value


def _value_of(stub: object, context: TemplateContext) -> object:
    __tracebackhide__ = True
    if isinstance(stub, BaseException):
        raise stub.with_traceback(None)
    if isinstance(stub, type) and issubclass(stub, BaseException):
        raise stub
    if callable(stub):
        return stub(context)
    return stub


def drop_unknown_label(context: TemplateContext) -> None:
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
