"""`run_dag`."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

from pytest_windtunnel.running import dags, runs
from pytest_windtunnel.running.dags import StoredDags
from pytest_windtunnel.running.driver import execute_dag_run
from pytest_windtunnel.running.outcomes import DagRunResult
from pytest_windtunnel.running.runs import UNSET, UnsetType
from pytest_windtunnel.running.triggerer import DEFAULT_TRIGGER_TIMEOUT
from pytest_windtunnel.running.workers import prepare_dag_runs
from pytest_windtunnel.sandbox import database

_BUNDLE = "dags-folder"


class RunDag:
    def __init__(self, stored_dags: StoredDags, folder_dags: Callable[[], Mapping[str, Any]]) -> None:
        prepare_dag_runs()
        self._stored_dags = stored_dags
        self._folder_dags = folder_dags

    def __call__(
        self,
        dag: Any,
        *,
        run_id: str | None = None,
        logical_date: datetime | UnsetType | None = UNSET,
        run_after: datetime | None = None,
        start_date: datetime | None = None,
        dag_run_kwargs: Mapping[str, Any] | None = None,
        run_triggerer: bool = False,
        trigger_timeout: float = DEFAULT_TRIGGER_TIMEOUT,
    ) -> DagRunResult:
        """Run a Dag, dated now, as far as it goes. Tasks' exceptions end up in the result."""
        __tracebackhide__ = True
        if not dags.is_dag(dag):
            raise TypeError(
                f"run_dag takes a Dag, such as dag_bag.dags['orders'], not {dag!r}. "
                "A @dag function gives one when it is called."
            )
        given = dict(dag_run_kwargs or {})
        named = {"run_id": run_id, "run_after": run_after, "start_date": start_date}
        named = {name: value for name, value in named.items() if value is not None}
        own = named if logical_date is UNSET else {**named, "logical_date": logical_date}
        if twice := sorted(own.keys() & given.keys()):
            raise ValueError(f"{', '.join(twice)}: given both directly and in dag_run_kwargs.")

        session = given.pop("session", None) or database.session()
        for target in self._triggered_by(dag):
            self._stored_dags.store(target, _BUNDLE, None, session)
        stored = self._stored_dags.store(dag, _BUNDLE, None, session).dag
        name = re.sub(r"[^A-Za-z0-9_-]", "_", dag.dag_id)[:200]
        derived_id = f"manual__pytest-windtunnel-{name}-{self._stored_dags.digest()}"
        arguments = runs.current_run(stored, derived_id, {**given, **own})
        return execute_dag_run(
            runs.create(stored, session, **arguments),
            dag,
            session=session,
            run_triggerer=run_triggerer,
            trigger_timeout=trigger_timeout,
        )

    def _triggered_by(self, dag: Any) -> list[Any]:
        """The folder's Dags that this one starts. In production they would be stored too."""
        named = [
            getattr(task, "partial_kwargs", {}).get("trigger_dag_id") or getattr(task, "trigger_dag_id", None)
            for task in dag.tasks
        ]
        wanted = {name for name in named if isinstance(name, str)} - {dag.dag_id, *dags.authored}
        folder = self._folder_dags() if wanted else {}
        return [folder[name] for name in sorted(wanted) if name in folder]
