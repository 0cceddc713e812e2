"""`run_dag`: running one of the team's Dags from start to end, dated now."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import TYPE_CHECKING

from sqlalchemy.orm import Session

from pytest_windtunnel.compat.dag_protocols import Dag
from pytest_windtunnel.compat.run_protocols import AirflowObject, Arguments, DagRun, SchedulerDag
from pytest_windtunnel.running import assets, dags, runs
from pytest_windtunnel.running.driver import drive
from pytest_windtunnel.running.following import OtherDags
from pytest_windtunnel.running.outcomes import DagRunResult
from pytest_windtunnel.running.runs import UNSET, UnsetType
from pytest_windtunnel.running.stubs import Stubs, StubTable
from pytest_windtunnel.running.triggerer import DEFAULT_TRIGGER_TIMEOUT
from pytest_windtunnel.running.workers import prepare_dag_runs
from pytest_windtunnel.sandbox import database

if TYPE_CHECKING:
    from pytest_windtunnel.parsing.live_bag import DagFinder


class RunDag:
    def __init__(
        self, stored_dags: dags.StoredDags, folder: Callable[[], DagFinder], *, searches_folder: bool
    ) -> None:
        """With `searches_folder`, the Dags that a run leads to are looked for in the folder too."""
        prepare_dag_runs()
        self._stored_dags = stored_dags
        self._folder = folder
        self._searches_folder = searches_folder

    def __call__(
        self,
        dag: AirflowObject,
        *,
        conf: Mapping[str, object] | None = None,
        stub: StubTable | None = None,
        follow: bool | Iterable[AirflowObject] = False,
        asset_events: assets.AssetEvents | None = None,
        run_id: str | None = None,
        logical_date: datetime | UnsetType | None = UNSET,
        run_after: datetime | None = None,
        start_date: datetime | None = None,
        dag_run_kwargs: Mapping[str, object] | None = None,
        run_triggerer: bool = False,
        trigger_timeout: float = DEFAULT_TRIGGER_TIMEOUT,
    ) -> DagRunResult:
        """Run a Dag, or the one with this id, as far as it goes. Tasks' exceptions end up in the result."""
        __tracebackhide__ = True
        stubs = Stubs(stub)
        folder = None
        if self._searches_folder or isinstance(dag, str):
            folder = self._folder
        dag = self._dag(dag)
        named = _without_none(conf=conf, run_id=run_id, run_after=run_after, start_date=start_date)
        if logical_date is not UNSET:
            named["logical_date"] = logical_date
        given = runs.merged(dag_run_kwargs, named)
        session = given.pop("session", None) or database.session()

        others = OtherDags(self._stored_dags, folder, session, follows=bool(follow))
        if not isinstance(follow, bool):
            for other in follow:
                others.include(self._dag(other))
        stored = others.include(dag)
        # A stub may be for a Dag that a task names only once it is rendered, and is then checked after the run.
        if not others.has_open_targets:
            stubs.require_matches(others.included.values())

        by_assets = assets.run_defaults(dag, given, has_events=bool(asset_events))
        events = _starting_events(dag, asset_events, session, is_started_by_assets=bool(by_assets))
        run_id = self._stored_dags.new_run_id(dag)
        arguments = runs.current_run(stored, run_id, by_assets | given)
        run = _create_run(stored, arguments, events, session)
        result = drive(run, dag, session, stubs, run_triggerer, trigger_timeout, others)
        if others.has_open_targets:
            stubs.require_matches(others.included.values())
        return result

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


def _create_run(
    dag: SchedulerDag, arguments: Arguments, events: list[AirflowObject], session: Session
) -> DagRun:
    __tracebackhide__ = True
    run = runs.create(dag, session, **arguments)
    if events:
        assets.consume(run, events, session)
    return run
