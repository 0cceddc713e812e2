"""`run_dag`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any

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
        dag: Any,
        *,
        conf: Mapping[str, Any] | None = None,
        stub: StubTable | None = None,
        follow: bool | Iterable[Any] = False,
        asset_events: assets.AssetEvents | None = None,
        run_id: str | None = None,
        logical_date: datetime | UnsetType | None = UNSET,
        run_after: datetime | None = None,
        start_date: datetime | None = None,
        dag_run_kwargs: Mapping[str, Any] | None = None,
        run_triggerer: bool = False,
        trigger_timeout: float = DEFAULT_TRIGGER_TIMEOUT,
    ) -> DagRunResult:
        """Run a Dag, or the one with this id, as far as it goes. Tasks' exceptions end up in the result."""
        __tracebackhide__ = True
        stubs = Stubs(stub)
        folder = self._folder if self._searches_folder or isinstance(dag, str) else None
        dag = self._dag(dag)
        named = {"conf": conf, "run_id": run_id, "run_after": run_after, "start_date": start_date}
        named = {name: value for name, value in named.items() if value is not None}
        given = runs.merged(
            dag_run_kwargs, named if logical_date is UNSET else {**named, "logical_date": logical_date}
        )

        session = given.pop("session", None) or database.session()
        others = OtherDags(self._stored_dags, folder, session, follows=bool(follow))
        for other in () if isinstance(follow, bool) else follow:
            others.include(self._dag(other))
        stored = others.include(dag)
        if not others.has_open_targets:
            stubs.require_matches(others.included.values())

        by_assets = assets.run_defaults(dag, given, has_events=bool(asset_events))
        if asset_events:
            events = assets.new_events(dag, asset_events, session)
        else:
            events = assets.unconsumed_events(dag, session) if by_assets else []
        arguments = runs.current_run(stored, self._stored_dags.new_run_id(dag), by_assets | given)
        run = runs.create(stored, session, **arguments)
        if events:
            assets.consume(run, events, session)
        result = drive(run, dag, session, stubs, run_triggerer, trigger_timeout, others)
        if others.has_open_targets:
            stubs.require_matches(others.included.values())
        return result

    def _dag(self, given: Any) -> Any:
        __tracebackhide__ = True
        if not isinstance(given, str):
            return dags.checked(given, "run_dag")
        # A file is imported anew for each run, since its top level may read what the test has changed.
        is_tests_own = given in dags.authored and not self._folder().has_given(dags.authored[given])
        return dags.authored[given] if is_tests_own else self._folder().require(given)
