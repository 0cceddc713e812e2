"""`run_dag` and `backfill`: running one of the team's Dags from start to end, now or on its scheduled dates."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from datetime import date, datetime
from typing import TYPE_CHECKING, NamedTuple

from sqlalchemy.orm import Session

from pytest_windtunnel.compat import timetables
from pytest_windtunnel.compat.dag_protocols import Dag, DagRunInfo
from pytest_windtunnel.compat.run_protocols import AirflowObject, Arguments, DagRun, SchedulerDag
from pytest_windtunnel.running import assets, dags, runs, schedules
from pytest_windtunnel.running.clock import aware
from pytest_windtunnel.running.driver import DriveOptions, drive
from pytest_windtunnel.running.following import OtherDags
from pytest_windtunnel.running.outcomes import BackfillResult, DagRunResult
from pytest_windtunnel.running.runs import UNSET, UnsetType
from pytest_windtunnel.running.stubs import Stubs, StubTable
from pytest_windtunnel.running.triggerer import DEFAULT_TRIGGER_TIMEOUT
from pytest_windtunnel.running.workers import prepare_dag_runs
from pytest_windtunnel.sandbox import database
from pytest_windtunnel.sandbox.home import Sandbox

if TYPE_CHECKING:
    from pytest_windtunnel.parsing.live_bag import DagFinder


_MOST_BACKFILL_RUNS = 1000


class _PreparedDag(NamedTuple):
    """A stored Dag, and how its runs are to be driven."""

    authored: Dag
    stored: SchedulerDag
    others: OtherDags
    session: Session


class _DagRunner:
    """What `run_dag` and `backfill` share: finding and storing the Dag."""

    def __init__(
        self,
        sandbox: Sandbox,
        stored_dags: dags.StoredDags,
        folder: Callable[[], DagFinder],
        *,
        searches_folder: bool,
    ) -> None:
        """With `searches_folder`, the Dags that a run leads to are looked for in the folder too."""
        prepare_dag_runs()
        self._sandbox = sandbox
        self._stored_dags = stored_dags
        self._folder = folder
        self._searches_folder = searches_folder

    @contextmanager
    def _prepared(
        self, given: object, stubs: Stubs, follow: bool | Iterable[object], session: Session | None
    ) -> Iterator[_PreparedDag]:
        """Store the Dag and those that it leads to, and see that each key of the stubs names a task of one."""
        __tracebackhide__ = True
        folder = None
        if self._searches_folder or isinstance(given, str):
            folder = self._folder
        dag = self._dag(given)
        session = session or database.session()
        others = OtherDags(self._stored_dags, folder, session, follows=bool(follow))
        if not isinstance(follow, bool):
            for other in follow:
                others.include(self._dag(other))
        stored = others.include(dag)
        # A stub may be for a Dag that a task names only once it is rendered, and is then checked after the run.
        if not others.has_open_targets:
            stubs.require_matches(others.included.values())
        yield _PreparedDag(dag, stored, others, session)
        if others.has_open_targets:
            stubs.require_matches(others.included.values())

    def _dag(self, given: object) -> Dag:
        """The Dag that an argument stands for: itself, or the one with that id."""
        __tracebackhide__ = True
        if not isinstance(given, str):
            return dags.checked(given, "run_dag")
        stored = dags.authored.get(given)
        if stored is not None and not self._folder().has_given(stored):
            return stored
        # A file is imported anew for each run, since its top level may read what the test has changed.
        return self._folder().require(given)


class RunDag(_DagRunner):
    def __call__(
        self,
        dag: AirflowObject,
        *,
        scheduled: date | str | None = None,
        conf: Mapping[str, object] | None = None,
        stub: StubTable | None = None,
        only: Iterable[str | type] | None = None,
        follow: bool | Iterable[AirflowObject] = False,
        asset_events: assets.AssetEvents | None = None,
        run_id: str | None = None,
        logical_date: datetime | UnsetType | None = UNSET,
        run_after: datetime | None = None,
        start_date: datetime | None = None,
        dag_run_kwargs: Mapping[str, object] | None = None,
        executor: str | type | None = None,
        run_triggerer: bool = False,
        trigger_timeout: float = DEFAULT_TRIGGER_TIMEOUT,
    ) -> DagRunResult:
        """Run a Dag, or the one with this id, as far as it goes. Tasks' exceptions end up in the result."""
        __tracebackhide__ = True
        stubs = Stubs(stub, only)
        named = _without_none(conf=conf, run_id=run_id, run_after=run_after, start_date=start_date)
        if logical_date is not UNSET:
            named["logical_date"] = logical_date
        given = runs.merged(dag_run_kwargs, named)
        if scheduled is not None and asset_events:
            raise ValueError("Pass scheduled or asset_events, not both: a run has one cause.")
        chosen = None
        if executor is not None:
            if stub is not None or only is not None:
                raise ValueError(
                    "A run with an executor takes neither stub nor only: its tasks run in a real worker."
                )
            from pytest_windtunnel.running import executors

            chosen = executors.chosen(executor, self._sandbox)
        with self._prepared(dag, stubs, follow, given.pop("session", None)) as prepared:
            options = DriveOptions(stubs, run_triggerer, trigger_timeout, prepared.others, executor=chosen)
            if scheduled is not None:
                return _run_scheduled(prepared, _first_run(prepared, scheduled), given, options)
            run = self._unscheduled_run(prepared, given, asset_events)
            return drive(run, prepared.authored, prepared.session, options)

    def _unscheduled_run(
        self, prepared: _PreparedDag, given: Arguments, asset_events: assets.AssetEvents | None
    ) -> DagRun:
        """A new run that a person or assets have started."""
        __tracebackhide__ = True
        dag = prepared.authored
        by_assets = assets.run_defaults(dag, given, has_events=bool(asset_events))
        events = _starting_events(dag, asset_events, prepared.session, is_started_by_assets=bool(by_assets))
        run_id = self._stored_dags.new_run_id(dag)
        arguments = runs.current_run(prepared.stored, run_id, by_assets | given)
        run = runs.create(prepared.stored, prepared.session, **arguments)
        if events:
            assets.consume(run, events, prepared.session)
        return run


class Backfill(_DagRunner):
    def __call__(
        self,
        dag: AirflowObject,
        start: date | str,
        end: date | str,
        *,
        conf: Mapping[str, object] | None = None,
        stub: StubTable | None = None,
        only: Iterable[str | type] | None = None,
        follow: bool | Iterable[AirflowObject] = False,
        run_triggerer: bool = False,
        trigger_timeout: float = DEFAULT_TRIGGER_TIMEOUT,
    ) -> BackfillResult:
        """Make each scheduled run with a logical date from `start` to `end`, in order. A day alone counts whole."""
        __tracebackhide__ = True
        stubs = Stubs(stub, only)
        results = BackfillResult()
        with self._prepared(dag, stubs, follow, None) as prepared:
            options = DriveOptions(stubs, run_triggerer, trigger_timeout, prepared.others)
            for info in _runs_between(prepared, start, end):
                results.append(_run_scheduled(prepared, info, _without_none(conf=conf), options))
        return results


def _run_scheduled(
    prepared: _PreparedDag, info: DagRunInfo, given: Arguments, options: DriveOptions
) -> DagRunResult:
    __tracebackhide__ = True
    arguments = runs.scheduled_run(prepared.stored, info, given)
    run = runs.create(prepared.stored, prepared.session, **arguments)
    return drive(run, prepared.authored, prepared.session, replace(options, may_be_held_back=True))


def _first_run(prepared: _PreparedDag, earliest: date | str) -> DagRunInfo:
    __tracebackhide__ = True
    later_runs = schedules.runs_from(prepared.stored, _first_moment(earliest))
    first = next(later_runs, None)
    if first is None:
        raise _no_run(prepared.authored, f"on or after {earliest}")
    return first


def _runs_between(prepared: _PreparedDag, start: date | str, end: date | str) -> list[DagRunInfo]:
    __tracebackhide__ = True
    latest = _last_moment(end)
    found: list[DagRunInfo] = []
    for info in schedules.runs_from(prepared.stored, _first_moment(start)):
        if schedules.date_of(info) > latest:
            break
        if len(found) == _MOST_BACKFILL_RUNS:
            raise ValueError(
                f"Dag {prepared.authored.dag_id!r} has over {_MOST_BACKFILL_RUNS:,} runs from {start} to {end}. "
                "Give a shorter range."
            )
        found.append(info)
    if not found:
        raise _no_run(prepared.authored, f"from {start} to {end}")
    return found


def _no_run(dag: Dag, when: str) -> ValueError:
    schedule = timetables.schedule_text(dag)
    return ValueError(
        f"Dag {dag.dag_id!r} has no scheduled run {when}. Its schedule is {schedule!r}, "
        f"its start_date {dag.start_date} and its end_date {dag.end_date}."
    )


def _first_moment(given: date | str) -> datetime:
    __tracebackhide__ = True
    if isinstance(given, datetime | str):
        return aware(given)
    if isinstance(given, date):
        return aware(given.isoformat())
    raise TypeError(f"Give a date, a datetime, or text such as '2025-03-01', not {given!r}.")


def _last_moment(given: date | str) -> datetime:
    """The moment itself, or the end of the day if only a day is given."""
    __tracebackhide__ = True
    moment = _first_moment(given)
    if isinstance(given, datetime) or not re.fullmatch(r"\d{4}-\d\d-\d\d", str(given)):
        return moment
    return moment.replace(hour=23, minute=59, second=59, microsecond=999_999)


def _without_none(**arguments: object) -> Arguments:
    return {name: value for name, value in arguments.items() if value is not None}


def _starting_events(
    dag: Dag, given: assets.AssetEvents | None, session: Session, *, is_started_by_assets: bool
) -> list[AirflowObject]:
    """The asset events that the run gets: those given, or else those that the test's earlier runs sent."""
    __tracebackhide__ = True
    if given:
        return assets.new_events(dag, given, session)
    if is_started_by_assets:
        return assets.unconsumed_events(dag, session)
    return []
