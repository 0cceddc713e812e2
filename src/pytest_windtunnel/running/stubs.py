"""`stub=`: a value, an exception or a function in place of a task's own work.

Only the work is replaced. The task renders its templates first, and Airflow does with the value what it would.
"""

from __future__ import annotations

import difflib
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import jinja2

from pytest_windtunnel.compat import names, operators
from pytest_windtunnel.compat.coordinates import Coordinates
from pytest_windtunnel.compat.processor import GENERATED
from pytest_windtunnel.running.clock import now
from pytest_windtunnel.running.memory import real_path
from pytest_windtunnel.running.outcomes import task_key

Answer = Callable[[Any], Any]
StubTable = Mapping[Any, Any]
_INSTANCE_KEY = re.compile(r"(?P<task_id>.*?)(?P<iteration>@\d+)?(?P<map_index>\[\d+\])?", re.DOTALL)


class Stubs:
    """The `stub` argument of one call."""

    def __init__(self, table: StubTable | None) -> None:
        __tracebackhide__ = True
        if not isinstance(table, Mapping | None):
            raise TypeError(f"stub takes a dict, as in stub={{'load': None}}, not {type(table).__name__}.")
        self._table = dict(table or {})
        for key in self._table:
            if not isinstance(key, str | type):
                raise TypeError(f"A key of stub is a task id, a glob or an operator class, not {key!r}.")

    def require_matches(self, dags: Iterable[Any]) -> None:
        """A misspelt key would let the real task run."""
        __tracebackhide__ = True
        tasks = [task for dag in dags for task in dag.tasks]
        ids = sorted({task.task_id for task in tasks})
        for key in self._table:
            if isinstance(key, str) and any(_names_an_instance(key, task) for task in tasks):
                continue
            if not any(_matches(key, task) for task in tasks):
                name = key if isinstance(key, str) else key.__name__
                nearest = difflib.get_close_matches(name, ids) or ids
                raise ValueError(
                    f"stub: {name!r} matches no task. The nearest ids: {', '.join(nearest[:10])}."
                )

    def answer_for(self, task: Any, place: Coordinates) -> Answer | None:
        """An instance's own key wins, then the task's id, then the first glob or class that matches."""
        own_keys = [
            task_key(*place),
            task_key(place.task_id, iteration=place.iteration),
            task_key(place.task_id, place.map_index),
            place.task_id,
        ]
        exact = [key for key in own_keys if key in self._table]
        keys = exact or [key for key in self._table if _matches(key, task)]
        return _answer(self._table[keys[0]]) if keys else None


def _names_an_instance(key: str, task: Any) -> bool:
    """Whether the key is one such as `load[0]` or `load@2`, and the task can have that instance."""
    parts = _INSTANCE_KEY.fullmatch(key)
    if parts is None or parts["task_id"] != task.task_id:
        return False
    if parts["iteration"] and operators.loop_of(task) is None:
        return False
    return not parts["map_index"] or bool(operators.expand_inputs(task))


def _matches(key: str | type, task: Any) -> bool:
    if isinstance(key, str):
        return fnmatchcase(task.task_id, key)
    # A test imports a class of a Dag file from a second copy of that file.
    return any(
        base is key or (base.__module__.startswith(GENERATED) and _definition(base) == _definition(key))
        for base in operators.class_of(task).__mro__
    )


def _definition(kind: type) -> tuple[str, str]:
    return real_path(str(getattr(sys.modules.get(kind.__module__), "__file__", ""))), kind.__qualname__


def _answer(value: Any) -> Answer:
    def answer(context: Any) -> Any:
        __tracebackhide__ = True
        if isinstance(value, BaseException):
            raise value.with_traceback(None)
        if isinstance(value, type) and issubclass(value, BaseException):
            raise value
        context["task"] = context["ti"].task  # On Airflow 3.0 it is not the rendered one.
        result = value(context) if callable(value) else value
        _drop_unknown_label(context)
        return result

    return answer


def _drop_unknown_label(context: Any) -> None:
    """`map_index_template` is rendered last, and may read names that the task's own work would have set."""
    if template := context.get("map_index_template"):
        try:
            context["task"].dag.get_template_env().from_string(template).render(context)
        except jinja2.UndefinedError:
            context["map_index_template"] = None


def install(operator: Any, answer: Answer) -> None:
    """On the rendered operator, which is the attempt's own copy."""
    own = vars(operator)
    if operators.is_a(operator, "ShortCircuitOperator"):
        own["execute_callable"] = lambda: answer(names.get_current_context())
    elif operators.is_a(operator, "BaseSensorOperator"):
        # Airflow's own loop, past any `execute` that defers, so that `soft_fail` and `timeout` still act.
        own["poke"] = lambda context: _as_poke(answer(context))
        own["execute"] = lambda context: inspect.unwrap(names.BaseSensorOperator.execute)(operator, context)
    elif operators.is_a(operator, "HITLOperator"):
        own["execute"] = lambda context: operator.execute_complete(
            context, _response(operator, answer(context))
        )
    elif operators.is_a(operator, "LoopGateOperator"):
        # The gate's own work records the decision. A stub takes the place of `until`.
        own["until"] = lambda: answer(names.get_current_context())
    elif hasattr(operator, "do_branch"):
        own["execute"] = lambda context: operator.do_branch(context, answer(context))
    elif operators.is_a(operator, "BranchSQLOperator"):
        own["execute"] = lambda context: _branch_on_query(operator, context, answer(context))
    else:
        own["execute"] = lambda context: answer(context)


def _as_poke(value: Any) -> Any:
    if isinstance(value, names.PokeReturnValue):
        return value
    return names.PokeReturnValue(is_done=value is not False, xcom_value=value)


def _response(operator: Any, value: Any) -> dict[str, Any]:
    """A person's answer: options, or some fields of the event. True is the first option, and False the last."""
    if value is None or isinstance(value, bool):
        chosen = {None: operator.defaults or operator.options[:1], True: operator.options[:1]}
        value = chosen.get(value, operator.options[-1:])
    if not isinstance(value, Mapping):
        value = {"chosen_options": [value] if isinstance(value, str) else list(value)}
    return {
        "chosen_options": operator.defaults or operator.options[:1],
        "params_input": dict(operator.params),
        "responded_at": now(),
        "responded_by_user": {"id": "test", "name": "test"},
        **value,
    }


def _branch_on_query(operator: Any, context: Any, value: Any) -> Any:
    if isinstance(value, bool):
        value = operator.follow_task_ids_if_true if value else operator.follow_task_ids_if_false
    operator.skip_all_except(context["ti"], value)
    return value
