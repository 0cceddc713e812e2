"""In a file's child: how many runs a Dag that catches up is behind with, by its own timetable.

Walking a timetable is slow, so only the Dags whose catch-up has grown are asked, in a parse of their own.
"""

from __future__ import annotations

import math
from datetime import datetime, timezone

from pytest_windtunnel.compat.dag_protocols import Dag
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.plan.notes import Backlog, DateRange, FileBacklogs
from pytest_windtunnel.running.schedules import date_of, runs_from

# The runs that are counted one by one for a file. The rest are taken to come at the same pace.
_MOST_RUNS = 30_000
_LEAST_RUNS_OF_A_DAG = 200
_LONG_AGO = datetime(1900, 1, 1, tzinfo=timezone.utc)


def describe_file(file: ParsedFile) -> FileBacklogs:
    """The job's argument has, for each Dag to count, the range in which the base caught up, or None."""
    covered: dict[str, DateRange | None] = file.job.argument
    most = max(_LEAST_RUNS_OF_A_DAG, _MOST_RUNS // len(covered))
    backlogs = []
    for dag in file.dags:
        if dag.dag_id in covered:
            with file.guarded():
                backlogs.append(_backlog_of(file, dag, covered[dag.dag_id], most))
    return FileBacklogs(tuple(backlogs))


def _backlog_of(file: ParsedFile, dag: Dag, covered: DateRange | None, most: int) -> Backlog:
    moment = file.job.moment
    assert moment
    dates: list[float] = []
    for run in runs_from(file.round_trip(dag).scheduler_dag, _LONG_AGO):
        if run.run_after > moment or len(dates) > most:
            break
        dates.append(date_of(run).timestamp())
    new_dates = [date for date in dates if not _lies_in(covered, date)]
    due = len(dates)
    new = len(new_dates)
    is_estimate = len(dates) > most
    if is_estimate:
        pace = most / (dates[-1] - dates[0])
        end = min(moment, dag.end_date or moment).timestamp()
        due += round(pace * (end - dates[-1]))
        new += round(pace * _seconds_outside(covered, dates[-1], end))
    first_day = ""
    if new_dates:
        first_day = datetime.fromtimestamp(new_dates[0], dag.timezone).strftime("%Y-%m-%d")
    return Backlog(dag.dag_id, due, new, is_estimate, first_day)


def _lies_in(covered: DateRange | None, date: float) -> bool:
    if covered is None:
        return False
    return (covered.earliest or -math.inf) <= date <= (covered.latest or math.inf)


def _seconds_outside(covered: DateRange | None, start: float, end: float) -> float:
    if covered is None:
        return end - start
    shared = min(end, covered.latest or math.inf) - max(start, covered.earliest or -math.inf)
    return end - start - max(0, shared)
