"""`next_runs`: the runs that a Dag's timetable schedules."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from datetime import datetime
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from pytest_windtunnel.compat import names, operators, processor
from pytest_windtunnel.compat.patching import replaced
from pytest_windtunnel.running import dags
from pytest_windtunnel.running.clock import aware, now

if TYPE_CHECKING:
    from pytest_windtunnel.parsing.live_bag import DagFinder


class ScheduledRun(NamedTuple):
    # When the scheduler creates it.
    run_after: datetime
    logical_date: datetime | None
    # A pair with `start` and `end`.
    data_interval: Any


class NextRuns:
    def __init__(self, folder: Callable[[], DagFinder]) -> None:
        self._folder = folder

    def __call__(
        self, dag: Any, *, after: datetime | str | None = None, count: int = 1
    ) -> list[ScheduledRun]:
        """The first runs that are due later than `after`, by default now. There are fewer if the schedule ends."""
        __tracebackhide__ = True
        if type(count) is not int or count < 1:
            raise ValueError(f"count must be a whole number above 0, not {count!r}.")
        dag = self._folder().require(dag) if isinstance(dag, str) else dags.checked(dag, "next_runs")
        with dags.timetable_registered(dag):
            scheduler_dag = processor.deserialize(processor.serialize(dag))
        moment = aware(after or now())
        timetable, restriction = scheduler_dag.timetable, names.read(scheduler_dag, "time_restriction")
        kinds = operators.lineage(type(timetable))
        if kinds & {"AssetOrTimeSchedule", "AssetAndTimeSchedule", "DatasetOrTimeSchedule"}:
            timetable = timetable.timetable
        module = sys.modules[type(timetable).__module__]
        with ExitStack() as stack:
            if module in (names.interval_timetables, names.trigger_timetables):
                # These can start at a given moment, which spares a walk from the Dag's start. Only the dates of a
                # fixed step with catchup are counted from there.
                for owner in (module, names.timezone):
                    stack.enter_context(replaced(owner, "utcnow", lambda: moment))
                catchup = restriction.catchup and type(timetable).__name__.startswith("Delta")
            else:
                catchup = True  # Any other would go by the real clock.
            if catchup:
                restriction = restriction._replace(earliest=restriction.earliest or moment)
            scheduled = _runs(timetable, restriction._replace(catchup=catchup))
            return list(islice((run for run in scheduled if run.run_after > moment), count))


def _runs(timetable: Any, restriction: Any) -> Iterator[ScheduledRun]:
    last = None
    while timetable.can_be_scheduled:
        if hasattr(names.Timetable, "next_dagrun_info_v2"):
            info = timetable.next_dagrun_info_v2(last_dagrun_info=last, restriction=restriction)
        else:
            covered = last and last.data_interval
            info = timetable.next_dagrun_info(last_automated_data_interval=covered, restriction=restriction)
        # A continuous Dag's next run has no time until the last has ended.
        if (
            info is None
            or info == last
            or (last and operators.lineage(type(timetable)) & {"ContinuousTimetable"})
        ):
            return
        yield ScheduledRun(info.run_after, info.logical_date, info.data_interval)
        last = info
