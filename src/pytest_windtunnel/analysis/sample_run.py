"""A Dag's next run as far as it can be known: Airflow's real context objects, and stand-ins for the rest."""

from __future__ import annotations

import inspect
from datetime import datetime, timedelta, timezone
from functools import cached_property
from typing import Any

from pytest_windtunnel.analysis.sample_render import STAND_IN, UNKNOWN_TEXT, Opaque, Params, plain
from pytest_windtunnel.compat import context, names, operators, timetables
from pytest_windtunnel.parsing.parsed_file import ParsedFile

# For a Dag that no schedule starts.
_ANY_DAY = datetime(2025, 1, 15, tzinfo=timezone.utc)
_OBJECTS = ("ti", "task_instance", "dag_run")


class SampleRun:
    def __init__(self, file: ParsedFile, dag: Any) -> None:
        self._file, self._dag = file, dag

    @cached_property
    def _context(self) -> dict[str, Any]:
        run = self._file.next_run(self._dag)
        interval = tuple(run.data_interval) if run else (_ANY_DAY, _ANY_DAY + timedelta(days=1))
        task = next((task for task in self._dag.tasks if not operators.expand_inputs(task)), None)
        return context.sample_context(self._dag, task, interval)

    def members_lacking(self, role: str, name: str) -> list[str] | None:
        """If the context's `ti`, `dag_run` or `dag` has no attribute of that name, those that it has."""
        real = self._dag if role == "dag" else self._context.get(role)
        if real is None or inspect.getattr_static(real, name, self) is not self:
            return None
        return None if name in getattr(type(real), "__private_attributes__", ()) else dir(real)

    def class_name(self, role: str) -> str:
        return type(self._dag if role == "dag" else self._context[role]).__name__

    @cached_property
    def _shared_values(self) -> dict[str, Any]:
        real = self._context
        # A lazy value asks the database, and `type` leaves it asleep.
        values = {
            key: plain(value) if issubclass(type(value), str | datetime) else STAND_IN
            for key, value in real.items()
        }
        dag = Opaque(self._dag, {"dag_id": self._dag.dag_id})
        known = {"dag_id": self._dag.dag_id, "run_id": UNKNOWN_TEXT}
        values |= {key: Opaque(real[key], known) for key in _OBJECTS if key in real}
        connection = Opaque(context.connection_class()(conn_id="sample", conn_type="generic"))
        values |= {"dag": dag, "macros": names.macros}
        kinds = {"value": UNKNOWN_TEXT, "json": STAND_IN}
        values["var"] = {kind: _any_key(real["var"][kind], value) for kind, value in kinds.items()}
        values["conn"] = _any_key(real["conn"], connection)
        return values

    def values(self, task: Any, *, with_params: bool) -> dict[str, Any]:
        """What a template of this task is rendered with. With no task, that of a Dag's notifier."""
        is_known = task is not None and not operators.is_mapped(task)
        params = Params()
        # Whoever starts a run by hand may give any param another value.
        if with_params and is_known and timetables.runs_unasked(self._dag):
            for declared in filter(None, (self._dag.params, task.params)):
                params |= {
                    name: plain(declared.get_param(name).value)
                    for name in declared
                    if hasattr(declared, "get_param")
                }
        own = {"task": Opaque(task, {"task_id": task.task_id}) if is_known else STAND_IN, "params": params}
        if task is not None and operators.loop_of(task) is not None:
            own["loop"] = STAND_IN
        return self._shared_values | own


class _AnyKey(dict[str, Any]):
    """The members of `var.value` or `conn`: any key gives a value of the right kind."""

    def __init__(self, accessor: Any, value: Any) -> None:
        super().__init__(get=Opaque(accessor.get))
        self._value = value

    def __contains__(self, key: object) -> bool:
        return True

    def __missing__(self, key: str) -> Any:
        return self._value


def _any_key(accessor: Any, value: Any) -> Opaque:
    return Opaque(None, _AnyKey(accessor, value))


def sample_runs(file: ParsedFile) -> dict[str, SampleRun]:
    """By Dag id. Use it through `file.shared`."""
    return {dag.dag_id: SampleRun(file, dag) for dag in file.dags}
