"""A Dag's next run as far as it can be known: Airflow's real context objects, and stand-ins for the rest."""

from __future__ import annotations

import inspect
from datetime import datetime, timedelta, timezone
from functools import cached_property
from typing import Any

from pytest_windtunnel.analysis.sample_render import STAND_IN, UNKNOWN_TEXT, Opaque, SampleParams, plain_copy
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

    def values(self, task: Operator | None, *, with_params: bool) -> dict[str, object]:
        """What a template of this task is rendered with. With no task, what one of a Dag's notifier is."""
        values = dict(self._values_of_run)
        values["task"] = STAND_IN
        values["params"] = SampleParams()
        if task is not None and not operators.is_mapped(task):
            values["task"] = Opaque(task, {"task_id": task.task_id})
            # Whoever starts a run by hand may give any param another value.
            if with_params and timetables.runs_unasked(self._dag):
                values["params"] = _default_params(self._dag, task)
        if task is not None and operators.loop_of(task) is not None:
            values["loop"] = STAND_IN
        return values

    @cached_property
    def _context(self) -> dict[str, Any]:
        interval = (_ANY_DAY, _ANY_DAY + timedelta(days=1))
        run = self._file.next_run(self._dag)
        if run:
            interval = (run.data_interval.start, run.data_interval.end)
        unmapped = (task for task in self._dag.tasks if not operators.expand_inputs(task))
        return context.sample_context(self._dag, next(unmapped, None), interval)

    @cached_property
    def _values_of_run(self) -> dict[str, object]:
        """The values that are the same for every task."""
        real = self._context
        values: dict[str, object] = dict.fromkeys(real, STAND_IN)
        for key, value in real.items():
            # `isinstance` would wake a lazy value, which then asks the database.
            if issubclass(type(value), str | datetime):
                values[key] = plain_copy(value)
        dag_id = self._dag.dag_id
        values["dag"] = Opaque(self._dag, {"dag_id": dag_id})
        for key in ("ti", "task_instance", "dag_run"):
            if key in real:
                values[key] = Opaque(real[key], {"dag_id": dag_id, "run_id": UNKNOWN_TEXT})
        values["macros"] = names.macros
        values["var"] = {
            "value": _with_every_key(real["var"]["value"].get, UNKNOWN_TEXT),
            "json": _with_every_key(real["var"]["json"].get, STAND_IN),
        }
        connection = context.connection_class()(conn_id="sample", conn_type="generic")
        values["conn"] = _with_every_key(real["conn"].get, Opaque(connection))
        return values


def sample_runs(file: ParsedFile) -> dict[str, SampleRun]:
    """The sample run of each Dag, by its id. Use it through `file.shared`."""
    return {dag.dag_id: SampleRun(file, dag) for dag in file.dags}


def _default_params(dag: Dag, task: Operator) -> SampleParams:
    params = SampleParams()
    for declared in (dag.params, task.params):
        if declared and hasattr(declared, "get_param"):
            for name in declared:
                params[name] = plain_copy(declared.get_param(name).value)
    return params


class _EveryKey(dict[str, object]):
    """A dict that has one value for every key that was not put in it."""

    def __init__(self, value: object) -> None:
        super().__init__()
        self._value = value

    def __contains__(self, key: object) -> bool:
        return True

    def __missing__(self, key: str) -> object:
        return self._value


def _with_every_key(real_get: object, value: object) -> Opaque:
    """What stands for `var.value`, `var.json` or `conn`. Its `get` has the signature of the real one."""
    members = _EveryKey(value)
    members["get"] = Opaque(real_get)
    return Opaque(None, members)
