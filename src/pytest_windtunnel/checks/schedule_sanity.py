"""Every scheduled Dag has a first run, and runs on the schedule that was written for it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime

from pytest_windtunnel.checks.shared import wording
from pytest_windtunnel.compat import operators, timetables
from pytest_windtunnel.compat.dag_protocols import Dag, Operator
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.records import Basis, Finding

# The arguments of a Dag that people put in its default_args, where only tasks look.
_SCHEDULE_ARGUMENTS = ("schedule", "schedule_interval", "timetable")
_OTHER_DAG_ARGUMENTS = (
    "catchup",
    "max_active_runs",
    "max_active_tasks",
    "dagrun_timeout",
    "is_paused_upon_creation",
)
# The trigger rules that do not wait for every upstream task.
_RULES_NEEDING_ONE = ("always", "one_success", "one_failed", "one_done")
# All hours, or spans such as 9-17, in which a run every minute is likely to be meant.
_UNBROKEN_HOURS = re.compile(r"\*|\d+-\d+(,\d+-\d+)*")
_DAILY = ("@daily", "@midnight", "0 0 * * *")
_ON_DATES = Basis(plain_value=True)


def check_file(file: ParsedFile) -> Iterator[Finding]:
    for dag in file.dags:
        with file.guarded():
            yield from _ignored_schedules(file, dag)
            yield from _ignored_settings(file, dag)
            yield from _runs_every_minute(file, dag)
            yield from _reversed_dates(file, dag)
            if not dag.tasks and timetables.runs_unasked(dag):
                yield _has_no_task(file, dag)
            if file.described[dag.dag_id].sampled:
                for finding in _check_runs(file, dag):
                    yield replace(finding, sampled_dag=dag.dag_id)


def _has_no_task(file: ParsedFile, dag: Dag) -> Finding:
    return Finding(
        file.origin(dag),
        f"Dag {dag.dag_id!r} has no task, so each of its runs succeeds with nothing done",
        "Check the loop or the selection that should make its tasks.",
        warning=True,
        subject=(dag.dag_id, "no task"),
    )


# A Dag's arguments in default_args.


def _ignored_schedules(file: ParsedFile, dag: Dag) -> Iterator[Finding]:
    schedule = timetables.schedule_of(dag)
    for name in _unused_default_args(dag, _SCHEDULE_ARGUMENTS):
        written = dag.default_args[name]
        # Timetables have no equality.
        if written == schedule or type(written) is type(dag.timetable):
            continue
        finding = _ignored_argument(file, dag, name, dag_argument="schedule")
        if schedule and schedule == timetables.DEFAULT_SCHEDULE and written in _DAILY:
            fix = f"{finding.fix} It runs daily only because that is Airflow 2's default, which Airflow 3 drops."
            finding = replace(finding, fix=fix, cause=f"daily {name} in default_args")
        # With no schedule of its own, the Dag surely does not run as was meant.
        elif schedule in (None, timetables.DEFAULT_SCHEDULE):
            finding = replace(finding, warning=False, cause=None)
        yield finding


def _ignored_settings(file: ParsedFile, dag: Dag) -> Iterator[Finding]:
    for name in _unused_default_args(dag, _OTHER_DAG_ARGUMENTS):
        if dag.default_args[name] != getattr(dag, name):
            yield _ignored_argument(file, dag, name, dag_argument=name)


def _ignored_argument(file: ParsedFile, dag: Dag, name: str, dag_argument: str) -> Finding:
    return Finding(
        file.origin(dag),
        f"Dag {dag.dag_id!r} has {name!r} in default_args, where it is ignored",
        f"Pass `{dag_argument}` to the Dag itself.",
        warning=True,
        cause=f"{name} in default_args",
        subject=(dag.dag_id, name),
    )


def _unused_default_args(dag: Dag, names: tuple[str, ...]) -> Iterator[str]:
    """Those of the names that are in the Dag's default_args, and that none of its tasks takes."""
    for name in names:
        if name not in dag.default_args:
            continue
        if not any(operators.takes_default(task, name) for task in dag.tasks):
            yield name


# A cron text that fires far more often than was meant.


def _runs_every_minute(file: ParsedFile, dag: Dag) -> Iterator[Finding]:
    for cron in timetables.cron_texts(dag):
        minute, hour, *rest = [*cron.split(), ""]
        if minute != "*" or _UNBROKEN_HOURS.fullmatch(hour):
            continue
        once = " ".join(["0", hour, *rest]).strip()
        yield Finding(
            file.origin(dag),
            f"Dag {dag.dag_id!r} starts 60 runs in each of its hours, since {cron!r} has * for the minute",
            f"For one run, write {once!r}. If every minute is meant, write 0-59 for the *.",
            warning=True,
            subject=(dag.dag_id, "every minute"),
            rests_on=Basis(about=cron),
        )


# An end_date before the start_date.


def _reversed_dates(file: ParsedFile, dag: Dag) -> Iterator[Finding]:
    if _is_reversed(dag):
        yield _ends_before_start(file, dag, None, dates_of=dag)
    elif _are_all_tasks_reversed(dag):
        # The dates are in default_args, so it is one fault of the Dag.
        yield _ends_before_start(file, dag, None, dates_of=dag.tasks[0])
    else:
        for task in dag.tasks:
            if _is_reversed(task):
                yield _ends_before_start(file, dag, task, dates_of=task)


def _ends_before_start(
    file: ParsedFile, dag: Dag, task: Operator | None, dates_of: Dag | Operator
) -> Finding:
    assert dates_of.start_date
    assert dates_of.end_date
    return Finding(
        file.origin(task or dag),
        f"{wording.subject_of(dag, task)} has an end_date before its start_date, so it is never scheduled",
        "Correct the dates, which may come from default_args.",
        warning=not timetables.runs_by_time(dag),
        detail=f"start_date {dates_of.start_date.isoformat()}, end_date {dates_of.end_date.isoformat()}",
        subject=wording.names_of(dag, task, "end_date"),
        rests_on=_ON_DATES,
    )


def _is_reversed(dated: Dag | Operator) -> bool:
    if not dated.start_date or not dated.end_date:
        return False
    return dated.end_date < dated.start_date


def _are_all_tasks_reversed(dag: Dag) -> bool:
    return bool(dag.tasks) and all(map(_is_reversed, dag.tasks))


# The runs that the scheduler will start.


def _check_runs(file: ParsedFile, dag: Dag) -> Iterator[Finding]:
    trip = file.round_trip(dag)
    # A Dag that never reaches the scheduler is reported by the check of the round trip.
    if trip.failure or not dag.timetable.can_be_scheduled:
        return
    is_reported = _is_reversed(dag) or _are_all_tasks_reversed(dag)
    try:
        # Without catchup the first run is the next one, which rendering needs too.
        if dag.catchup or not file.next_run(dag):
            timetables.first_run(trip.scheduler_dag)
        has_no_run = not is_reported and not timetables.has_any_run(trip.scheduler_dag)
    except Exception as error:
        yield _timetable_raised(file, dag, error)
        return
    yield from _deadlocks(file, dag)
    if has_no_run:
        yield Finding(
            file.origin(dag),
            f"Dag {dag.dag_id!r} has no run between its start_date and its end_date",
            "Correct the dates or the schedule.",
            subject=(dag.dag_id, "start_date"),
            rests_on=_ON_DATES,
        )


def _timetable_raised(file: ParsedFile, dag: Dag, error: Exception) -> Finding:
    failure = file.locator.failure(error, file.origin(dag))
    schedule = timetables.schedule_text(dag)
    return Finding(
        failure.location,
        f"Dag {dag.dag_id!r} cannot compute its first run from {schedule!r}: {failure.message}",
        "Correct the schedule. The scheduler only logs this error, and never starts a run.",
        frames=failure.frames,
        subject=(dag.dag_id,),
        rests_on=Basis(about=(schedule, failure.message), plain_value=True),
    )


def _deadlocks(file: ParsedFile, dag: Dag) -> Iterator[Finding]:
    """Finds the tasks whose own dates leave them out of the next run, although other tasks wait for them."""
    spans = {(task.start_date, task.end_date) for task in dag.tasks}
    if len(spans) < 2:
        return
    run = file.next_run(dag)
    if not run:
        return
    file.is_dated = True
    for task in dag.tasks:
        field = _field_excluding(task, run.logical_date)
        if not field or _is_reversed(task):
            continue
        stuck = _tasks_that_wait_for(task, run.logical_date)
        if stuck:
            who = wording.subject_of(dag, task)
            yield Finding(
                file.origin(task),
                f"{who} is left out of the next run by its {field}, so {min(stuck)!r} never starts",
                "Such a run deadlocks. Give its downstream tasks the same date, or remove the dependency.",
                detail=f"{field} {getattr(task, field).isoformat()}",
                subject=wording.names_of(dag, task, field),
                rests_on=_ON_DATES,
            )


def _field_excluding(task: Operator, date: datetime) -> str | None:
    """The name of the task's date that leaves it out of the run of that logical date, if one does."""
    if task.start_date and date < task.start_date:
        return "start_date"
    if task.end_date and task.end_date < date:
        return "end_date"
    return None


def _tasks_that_wait_for(task: Operator, date: datetime) -> list[str]:
    """The ids of the tasks in the run of that logical date that cannot start without this one."""
    waiting = []
    for child in task.downstream_list:
        if not _field_excluding(child, date) and child.trigger_rule not in _RULES_NEEDING_ONE:
            waiting.append(child.task_id)
    return waiting
