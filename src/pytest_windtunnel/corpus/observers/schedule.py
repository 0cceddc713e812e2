"""Dates between which no run fits, and a Dag's settings that were put where only tasks look."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from inspect import signature
from typing import Any

from pytest_windtunnel.compat.probing import operators, timetables
from pytest_windtunnel.corpus.observers.scene import Observer, Scene
from pytest_windtunnel.corpus.records import Observation

_SCHEDULES = ("schedule", "schedule_interval", "timetable")
_SETTINGS = ("catchup", "max_active_runs", "max_active_tasks", "dagrun_timeout", "is_paused_upon_creation")


def inspect(scene: Scene) -> Iterator[Observation]:
    for dag in scene.dags:
        yield from _dates(scene, dag)
        schedule = timetables.schedule_of(dag)
        for name in (*_SCHEDULES, *_SETTINGS):
            if name in dag.default_args and not any(_takes(task, name) for task in dag.tasks):
                written, actual = (
                    dag.default_args[name],
                    schedule if name in _SCHEDULES else getattr(dag, name),
                )
                if written != actual and not (name in _SCHEDULES and type(written) is type(dag.timetable)):
                    data = {
                        "name": name,
                        "unscheduled": name in _SCHEDULES and schedule in (None, timetables.DEFAULT_SCHEDULE),
                    }
                    yield Observation("schedule", "ignored", scene.origin(dag), dag.dag_id, data=data)


def _dates(scene: Scene, dag: Any) -> Iterator[Observation]:
    def is_reversed(each: Any) -> bool:
        return bool(each.start_date and each.end_date and each.end_date < each.start_date)

    late = [task for task in dag.tasks if is_reversed(task)]
    is_whole = is_reversed(dag) or (late and len(late) == len(dag.tasks))
    data = {"by_time": timetables.runs_by_time(dag)}
    for each in [dag if is_reversed(dag) else late[0]] if is_whole else late:
        place, task_id = (scene.origin(dag), None) if is_whole else (scene.origin(each), each.task_id)
        dates = each.start_date.isoformat(), each.end_date.isoformat()
        yield Observation("schedule", "reversed", place, dag.dag_id, task_id, data, dates)
    if not is_whole and (scheduler_dag := scene.scheduler_dags.get(dag.dag_id)):
        # A timetable that raises has been noted already.
        with suppress(Exception):
            if not timetables.has_any_run(scheduler_dag):
                yield Observation("schedule", "no_run", scene.origin(dag), dag.dag_id)


def _takes(task: Any, name: str) -> bool:
    """Whether Airflow hands it this key of default_args."""
    takers = [
        vars(base)["__init__"] for base in operators.class_of(task).__mro__[:-1] if "__init__" in vars(base)
    ]
    if operators.is_a(task, "DecoratedOperator"):
        takers += operators.values_of(task, "python_callable")
    return any(name in signature(each).parameters for each in takers)


OBSERVER = Observer(inspect=inspect)
