"""A Dag's next run as far as it can be known: Airflow's real context objects, and stand-ins for the rest."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from datetime import datetime, timedelta, timezone
from functools import cached_property
from typing import Any

from pytest_windtunnel.analysis.sample_render import OpenParams, SampleParams, TextRefused, plain_copy
from pytest_windtunnel.analysis.stand_ins import Opaque, StandIn, mark_of
from pytest_windtunnel.analysis.task_code import declared_params
from pytest_windtunnel.compat import context, names, operators, timetables
from pytest_windtunnel.compat.dag_protocols import Dag, Operator
from pytest_windtunnel.parsing.parsed_file import ParsedFile

# The date of the run of a Dag that no schedule starts.
_ANY_DAY = datetime(2025, 1, 15, tzinfo=timezone.utc)
_ABSENT = object()


class SampleRun:
    """The context of one Dag's next run. It is made when it is first needed."""

    def __init__(self, file: ParsedFile, dag: Dag) -> None:
        self._file = file
        self._dag = dag

    def lacks(self, key: str, name: str) -> bool:
        """Whether the context's `ti`, `dag_run` or `dag` is sure to have no attribute of that name."""
        real = self.real_object(key)
        if real is None or inspect.getattr_static(real, name, _ABSENT) is not _ABSENT:
            return False
        # Pydantic keeps these apart.
        return name not in getattr(type(real), "__private_attributes__", ())

    def real_object(self, key: str) -> object:
        """The context's `ti`, `dag_run` or `dag`."""
        if key == "dag":
            return self._dag
        return self._context.get(key)

    def values(self, task: Operator | None) -> dict[str, object]:
        """What a template of this task is rendered with. With no task, what one of a Dag's notifier is."""
        values = dict(self._values_of_run)
        known = {"dag_id": self._dag.dag_id, "run_id": values["run_id"]}
        values["dag_run"] = Opaque("dag_run", self._context.get("dag_run"), dict(known))
        values["params"] = StandIn("params")
        if task is not None:
            known["task_id"] = task.task_id
            values["params"] = self._params(task)
            if not operators.is_mapped(task):
                values["task"] = Opaque("task", task, {"task_id": task.task_id})
        values["ti"] = values["task_instance"] = Opaque("ti", self._context["ti"], known)
        return values

    @cached_property
    def interval(self) -> tuple[datetime, datetime]:
        """The run's data interval. The run starts at its end."""
        moment = self._file.job.moment
        if moment:
            return self._interval_after(moment) or (moment, moment)
        run = self._file.next_run(self._dag)
        if run:
            return run.data_interval.start, run.data_interval.end
        return _ANY_DAY, _ANY_DAY + timedelta(days=1)

    def _interval_after(self, moment: datetime) -> tuple[datetime, datetime] | None:
        # Imported late, since only a run that is given a moment needs it.
        from pytest_windtunnel.running.schedules import runs_after

        if not timetables.runs_by_time(self._dag):
            return None
        try:
            runs = runs_after(self._file.round_trip(self._dag).scheduler_dag, moment, 1)
        except Exception:
            # Other checks report a Dag that cannot be stored or scheduled.
            return None
        if runs and runs[0].data_interval:
            return runs[0].data_interval.start, runs[0].data_interval.end
        return None

    def _params(self, task: Operator) -> object:
        if declared_params(self._dag, task) is None:
            return StandIn("params")
        defaults = _default_params(self._dag, task)
        if timetables.runs_unasked(self._dag):
            return SampleParams(defaults)
        # Whoever starts a run by hand is asked for the Dag's params, and may be meant to fill in an empty one.
        params = OpenParams(defaults)
        for name, default in defaults.items():
            if name in self._dag.params or default is None or default == "":
                params[name] = StandIn(f"params.{name}")
        return params

    @cached_property
    def _context(self) -> dict[str, Any]:
        # The context of a task with inlets may ask the supervisor for them.
        plain = (task for task in self._dag.tasks if not operators.expand_inputs(task) and not task.inlets)
        return context.sample_context(self._dag, next(plain, None), self.interval)

    @cached_property
    def _values_of_run(self) -> dict[str, object]:
        """The values that are the same for every task."""
        real = self._context
        values: dict[str, object] = {}
        for key, value in real.items():
            values[key] = StandIn(key)
            # `isinstance` would wake a lazy value, which then asks the database.
            if issubclass(type(value), str | datetime):
                values[key] = plain_copy(value, key)
        # These are of the one task for which the context was made.
        values["task_instance_key_str"] = mark_of("task_instance_key_str")
        values["map_index_template"] = StandIn("map_index_template")
        if not timetables.runs_by_time(self._dag):
            values["run_id"] = mark_of("run_id")
        refusal = context.refusal_of_text_keys(real["inlet_events"])
        if refusal:
            values["inlet_events"] = TextRefused("inlet_events", refusal)
        values["dag"] = Opaque("dag", self._dag, {"dag_id": self._dag.dag_id})
        values["macros"] = names.macros
        values["var"] = {
            "value": _with_every_key("var.value", real["var"]["value"].get, mark_of),
            "json": _with_every_key("var.json", real["var"]["json"].get, StandIn),
        }
        connection = context.connection_class()(conn_id="sample", conn_type="generic")
        values["conn"] = _with_every_key("conn", real["conn"].get, lambda name: Opaque(name, connection))
        return values


def sample_runs(file: ParsedFile) -> dict[str, SampleRun]:
    """The sample run of each Dag, by its id. Use it through `file.shared`."""
    return {dag.dag_id: SampleRun(file, dag) for dag in file.dags}


def _default_params(dag: Dag, task: Operator) -> dict[str, object]:
    defaults = {}
    for declared in (dag.params, task.params):
        for name, default in context.defaults_of(declared).items():
            defaults[name] = plain_copy(default, f"params.{name}")
    return defaults


class _EveryKey(dict[str, object]):
    """A dict that makes a value for every key that was not put in it."""

    def __init__(self, expression: str, make: Callable[[str], object]) -> None:
        super().__init__()
        self._expression = expression
        self._make = make

    def __contains__(self, key: object) -> bool:
        return True

    def __missing__(self, key: str) -> object:
        return self._make(f"{self._expression}.{key}")


def _with_every_key(expression: str, real_get: object, make: Callable[[str], object]) -> Opaque:
    """What stands for `var.value`, `var.json` or `conn`. Its `get` has the signature of the real one."""
    members = _EveryKey(expression, make)
    members["get"] = Opaque(f"{expression}.get", real_get)
    return Opaque(expression, None, members)
