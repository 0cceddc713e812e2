"""Every scheduled Dag has a first run, and runs on the schedule that was written for it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from inspect import signature
from typing import Any

from pytest_windtunnel.checks.shared.wording import names_of, subject_of
from pytest_windtunnel.compat import operators, timetables
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.records import Finding

_SCHEDULES = ("schedule", "schedule_interval", "timetable")
# The trigger rules that do not wait for every upstream task.
_NEEDING_ONE = ("always", "one_success", "one_failed", "one_done")
_DAG_SETTINGS = (
    "catchup",
    "max_active_runs",
    "max_active_tasks",
    "dagrun_timeout",
    "is_paused_upon_creation",
)


def check_file(file: ParsedFile) -> Iterator[Finding]:
    for dag in file.dags:
        with file.guarded():
            yield from _ignored_settings(file, dag)
            findings = list(_reversed_dates(file, dag))
            if not dag.tasks and timetables.runs_unasked(dag):
                message = f"Dag {dag.dag_id!r} has no task, so each of its runs succeeds with nothing done"
                fix = "Check the loop or the selection that should make its tasks."
                findings.append(
                    Finding(file.origin(dag), message, fix, True, subject=(dag.dag_id, "no task"))
                )
            if file.described[dag.dag_id].sampled:
                findings += (replace(finding, sampled_dag=dag.dag_id) for finding in _first_run(file, dag))
            yield from (file.unless_guessed(finding, "value") for finding in findings)


def _first_run(file: ParsedFile, dag: Any) -> Iterator[Finding]:
    trip, place, who = file.round_trip(dag), file.origin(dag), subject_of(dag, None)
    # A Dag that never reaches the scheduler is the round trip's finding.
    if trip.failure or not dag.timetable.can_be_scheduled:
        return
    try:
        timetables.first_run(trip.scheduler_dag)
        has_run = _is_wholly_reversed(dag) or timetables.has_any_run(trip.scheduler_dag)
    except Exception as error:
        failure, schedule = file.locator.failure(error, place), timetables.schedule_text(dag)
        if not file.is_placeholder((schedule, failure.message)):
            yield Finding(
                failure.location,
                f"{who} cannot compute its first run from {schedule!r}: {failure.message}",
                "Correct the schedule. The scheduler only logs this error, and never starts a run.",
                frames=failure.frames,
                subject=(dag.dag_id,),
            )
        return
    yield from _left_out_upstreams(file, dag)
    if not has_run:
        yield Finding(
            place,
            f"{who} has no run between its start_date and its end_date",
            "Correct the dates or the schedule.",
            subject=(dag.dag_id, "start_date"),
        )


def _left_out_upstreams(file: ParsedFile, dag: Any) -> Iterator[Finding]:
    """A run has no instance of a task whose dates exclude it, and those that wait for that task never start."""
    if len({(task.start_date, task.end_date) for task in dag.tasks}) < 2 or not (run := file.next_run(dag)):
        return
    file.is_dated, date = True, run.logical_date

    def excluding(task: Any) -> str | None:
        is_early, is_late = task.start_date and date < task.start_date, task.end_date and task.end_date < date
        return "start_date" if is_early else "end_date" if is_late else None

    for task in dag.tasks:
        if (field := excluding(task)) and not _is_reversed(task):
            waiting = [after for after in task.downstream_list if not excluding(after)]
            if stuck := sorted(after.task_id for after in waiting if after.trigger_rule not in _NEEDING_ONE):
                yield Finding(
                    file.origin(task),
                    f"{subject_of(dag, task)} is left out of the next run by its {field}, so {stuck[0]!r} never starts",
                    "Such a run deadlocks. Give its downstream tasks the same date, or remove the dependency.",
                    detail=f"{field} {getattr(task, field).isoformat()}",
                    subject=names_of(dag, task, field),
                )


def _reversed_dates(file: ParsedFile, dag: Any) -> Iterator[Finding]:
    late = [task for task in dag.tasks if _is_reversed(task)]
    is_whole = _is_wholly_reversed(dag)
    for dated in [dag if _is_reversed(dag) else late[0]] if is_whole else late:
        who = subject_of(dag, None if is_whole else dated)
        yield Finding(
            file.origin(dag if is_whole else dated),
            f"{who} has an end_date before its start_date, so it is never scheduled",
            "Correct the dates, which may come from default_args.",
            warning=not timetables.runs_by_time(dag),
            subject=names_of(dag, None if is_whole else dated, "end_date"),
            detail=f"start_date {dated.start_date.isoformat()}, end_date {dated.end_date.isoformat()}",
        )


def _is_reversed(dag_or_task: Any) -> bool:
    start, end = dag_or_task.start_date, dag_or_task.end_date
    return bool(start and end and end < start)


def _is_wholly_reversed(dag: Any) -> bool:
    return _is_reversed(dag) or (bool(dag.tasks) and all(map(_is_reversed, dag.tasks)))


def _ignored_settings(file: ParsedFile, dag: Any) -> Iterator[Finding]:
    """A Dag's settings that were put where only tasks look."""
    schedule = timetables.schedule_of(dag)
    for name in (*_SCHEDULES, *_DAG_SETTINGS):
        if name not in dag.default_args or any(_takes(task, name) for task in dag.tasks):
            continue
        is_schedule, written = name in _SCHEDULES, dag.default_args[name]
        is_applied = written == (schedule if is_schedule else getattr(dag, name))
        if not is_applied and not (is_schedule and type(written) is type(dag.timetable)):
            is_unscheduled = is_schedule and schedule in (None, timetables.DEFAULT_SCHEDULE)
            yield Finding(
                file.origin(dag),
                f"Dag {dag.dag_id!r} has {name!r} in default_args, where it is ignored",
                f"Pass `{'schedule' if is_schedule else name}` to the Dag itself.",
                cause=None if is_unscheduled else f"{name} in default_args",
                warning=not is_unscheduled,
                subject=(dag.dag_id, name),
            )


def _takes(task: Any, name: str) -> bool:
    """Whether Airflow hands it this key of default_args."""
    takers = [
        vars(base)["__init__"] for base in operators.class_of(task).__mro__[:-1] if "__init__" in vars(base)
    ]
    if operators.is_a(task, "DecoratedOperator"):
        takers += operators.values_of(task, "python_callable")
    return any(name in signature(taker).parameters for taker in takers)
