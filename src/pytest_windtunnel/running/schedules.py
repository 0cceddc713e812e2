"""The runs that a Dag's timetable schedules: for `next_runs`, and for a scheduled run or a backfill."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta, timezone
from itertools import islice
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from pytest_windtunnel.compat import names, operators, processor
from pytest_windtunnel.compat.dag_protocols import DagRunInfo
from pytest_windtunnel.compat.patching import replaced
from pytest_windtunnel.compat.run_protocols import AirflowObject, CoreTimetable, SchedulerDag
from pytest_windtunnel.running import dags
from pytest_windtunnel.running.clock import aware, now

if TYPE_CHECKING:
    from pytest_windtunnel.parsing.live_bag import DagFinder

# Each of these holds the timetable of its timed runs.
_WITH_ASSETS = {"AssetOrTimeSchedule", "AssetAndTimeSchedule", "DatasetOrTimeSchedule"}


class ScheduledRun(NamedTuple):
    # When the scheduler creates it.
    run_after: datetime
    logical_date: datetime | None
    # A pair with `start` and `end`.
    data_interval: AirflowObject


class NextRuns:
    def __init__(self, folder: Callable[[], DagFinder]) -> None:
        self._folder = folder

    def __call__(
        self, dag: AirflowObject, *, after: datetime | str | None = None, count: int = 1
    ) -> list[ScheduledRun]:
        """The first runs that are due later than `after`, by default now. There are fewer if the schedule ends."""
        __tracebackhide__ = True
        if type(count) is not int or count < 1:
            raise ValueError(f"count must be a whole number above 0, not {count!r}.")
        if isinstance(dag, str):
            dag = self._folder().require(dag)
        dag = dags.checked(dag, "next_runs")
        with dags.timetable_registered(dag):
            scheduler_dag = processor.deserialize(processor.serialize(dag))
        return runs_after(scheduler_dag, aware(after or now()), count)


def runs_after(scheduler_dag: AirflowObject, moment: datetime, count: int) -> list[ScheduledRun]:
    """The first runs of the Dag's schedule that are due later than the moment."""
    __tracebackhide__ = True
    timetable = _timed_timetable(scheduler_dag)
    restriction = names.read(scheduler_dag, "time_restriction")
    catchup = _must_walk_from_start(timetable, restriction.catchup)
    restriction = restriction._replace(catchup=catchup)
    if catchup and not restriction.earliest:
        restriction = restriction._replace(earliest=moment)
    with _present_moved(timetable, moment):
        later = (info for info in _runs(timetable, restriction) if info.run_after > moment)
        return [
            ScheduledRun(info.run_after, info.logical_date, info.data_interval)
            for info in islice(later, count)
        ]


def runs_from(dag: SchedulerDag, moment: datetime) -> Iterator[DagRunInfo]:
    """The runs that the scheduler would catch up on, from the first whose logical date is not before the moment."""
    timetable = _timed_timetable(dag)
    restriction = names.read(dag, "time_restriction")
    earliest = restriction.earliest or moment
    if not _must_walk_from_start(timetable, restriction.catchup):
        earliest = max(earliest, moment)
    elif _built_in_module(timetable):
        earliest = _last_step_before(timetable, earliest, moment)
    for info in _runs(timetable, restriction._replace(earliest=earliest, catchup=True)):
        if date_of(info) >= moment:
            yield info


def date_of(info: DagRunInfo) -> datetime:
    """The run's logical date. A run for a partition has none, and goes by when it is due."""
    return info.logical_date or info.run_after


def _last_step_before(timetable: AirflowObject, start: datetime, moment: datetime) -> datetime:
    """A later start that gives a fixed step the same dates. Years of steps of a minute would take long to walk."""
    seconds = timetable.serialize().get("delta")
    if not isinstance(seconds, float) or moment <= start:
        return start
    steps = (moment.timestamp() - start.timestamp()) // seconds
    return aware(start.astimezone(timezone.utc) + timedelta(seconds=steps * seconds))


def _timed_timetable(dag: AirflowObject) -> CoreTimetable:
    """The timetable of the Dag's timed runs."""
    if operators.lineage(type(dag.timetable)) & _WITH_ASSETS:
        return dag.timetable.timetable
    return dag.timetable


def _built_in_module(timetable: CoreTimetable) -> ModuleType | None:
    """The timetable's module, if it is one of Airflow's whose clock we can set."""
    module = sys.modules[type(timetable).__module__]
    if module in (names.interval_timetables, names.trigger_timetables):
        return module
    return None


def _must_walk_from_start(timetable: CoreTimetable, catchup: bool) -> bool:
    """Whether the runs must be counted from the Dag's start, where others can begin at a given moment."""
    if _built_in_module(timetable) is None:
        # Without catchup it would go by the real clock.
        return True
    # With catchup, the dates of a fixed step depend on where it began.
    return catchup and type(timetable).__name__.startswith("Delta")


@contextmanager
def _present_moved(timetable: CoreTimetable, moment: datetime) -> Iterator[None]:
    """Make one of Airflow's own timetables take the moment for now."""
    module = _built_in_module(timetable)
    if module is None:
        yield
        return
    with replaced(module, "utcnow", lambda: moment), replaced(names.timezone, "utcnow", lambda: moment):
        yield


def _runs(timetable: CoreTimetable, restriction: AirflowObject) -> Iterator[DagRunInfo]:
    last = None
    while timetable.can_be_scheduled:
        info = _next_info(timetable, restriction, last)
        if info is None or info == last:
            return
        yield info
        # A continuous Dag's next run has no time until the last has ended.
        if "ContinuousTimetable" in operators.lineage(type(timetable)):
            return
        last = info


def _next_info(
    timetable: CoreTimetable, restriction: AirflowObject, last: AirflowObject | None
) -> AirflowObject:
    if hasattr(names.Timetable, "next_dagrun_info_v2"):
        return timetable.next_dagrun_info_v2(last_dagrun_info=last, restriction=restriction)
    covered = None
    if last is not None:
        covered = last.data_interval
    return timetable.next_dagrun_info(last_automated_data_interval=covered, restriction=restriction)
