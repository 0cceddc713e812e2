"""The other Dags that a run needs stored, and with `follow=True` the runs of them that it starts or waits for."""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime
from typing import TYPE_CHECKING, NamedTuple

from sqlalchemy import select
from sqlalchemy.orm import Session

from pytest_windtunnel.compat import names, operators, processor, timetables
from pytest_windtunnel.compat.dag_protocols import Dag, Operator
from pytest_windtunnel.compat.run_protocols import (
    AirflowObject,
    Arguments,
    DagRun,
    SchedulerDag,
    TaskInstance,
)
from pytest_windtunnel.errors import MissingNameError
from pytest_windtunnel.running import assets, dags, runs
from pytest_windtunnel.running.clock import aware, now
from pytest_windtunnel.running.isolation import fresh_copy, isolated
from pytest_windtunnel.running.workers import render_operator, worker

if TYPE_CHECKING:
    from pytest_windtunnel.parsing.live_bag import DagFinder


class StartedRun(NamedTuple):
    run: DagRun
    dag: Dag


class _TargetDag(NamedTuple):
    """The Dag that a task triggers or waits for."""

    # None if it is not known.
    dag_id: str | None
    # Those of the runs that a sensor waits for.
    dates: tuple[datetime, ...] = ()


def triggers_a_dag(task: Operator) -> bool:
    return operators.is_a(task, "TriggerDagRunOperator")


def waits_for_a_dag(task: Operator) -> bool:
    return operators.is_a(task, "ExternalTaskSensor")


class OtherDags:
    """The Dags of one call of `run_dag`. In production every Dag is stored; here each is once it may be needed."""

    def __init__(
        self,
        stored_dags: dags.StoredDags,
        folder: Callable[[], DagFinder] | None,
        session: Session,
        follows: bool,
    ) -> None:
        self.follows = follows
        # The Dags that may get a run, by id.
        self.included: dict[str, Dag] = {}
        # Whether a task names its Dag only once it is rendered.
        self.has_open_targets = False
        self._stored_dags = stored_dags
        self._folder = folder
        self._session = session
        # The Dags that assets might start. They are looked for once some task has an outlet.
        self._candidates: list[Dag] | None = None
        # The ids of the runs that were queued before this call, and are not its to start.
        self._queued_earlier: set[int] = set()
        if follows:
            self._queued_earlier = {run.id for run in self._queued_runs()}

    def include(self, dag: Dag) -> SchedulerDag:
        """Store the Dag and, to follow it, all that it can lead to. Returns the scheduler's view of it."""
        __tracebackhide__ = True
        self.included[dag.dag_id] = dag
        row = self._stored_dags.store(dag, processor.BUNDLE, None, self._session, is_paused=False)
        stored = row.dag
        if self.follows:
            self._include_targets(dag)
            self._include_consumers(dag)
        return stored

    def _include_targets(self, dag: Dag) -> None:
        __tracebackhide__ = True
        for task in dag.tasks:
            if not triggers_a_dag(task) and not waits_for_a_dag(task):
                continue
            dag_id = _literal_target(task)
            if dag_id is None:
                self.has_open_targets = True
            self._include_id(dag_id)

    def _include_id(self, dag_id: str | None) -> None:
        __tracebackhide__ = True
        if dag_id is None or dag_id in self.included:
            return
        if dag_id in dags.authored and not self.follows:
            return
        dag = dags.authored.get(dag_id)
        if dag is None and self._folder:
            dag = self._folder().find(dag_id)
        if dag is not None:
            self.include(dag)

    def _include_consumers(self, dag: Dag) -> None:
        """Include the Dags that this one's outlets can start."""
        __tracebackhide__ = True
        outlets = set()
        for task in dag.tasks:
            outlets |= assets.labels(timetables.assets(task.outlets))
        if not outlets:
            return
        for other in self._asset_candidates():
            if other.dag_id not in self.included and _can_start(outlets, other):
                self.include(other)

    def _asset_candidates(self) -> list[Dag]:
        __tracebackhide__ = True
        if self._candidates is None:
            by_id = {}
            if self._folder:
                by_id = {dag.dag_id: dag for dag in self._folder().started_by_assets()}
            by_id.update(dags.authored)
            self._candidates = list(by_id.values())
        return self._candidates

    def prepare_target(self, ti: TaskInstance, task: Operator) -> str | None:
        """Store the Dag that the task names, and queue the runs that it waits for. Returns that Dag's id."""
        __tracebackhide__ = True
        target = _TargetDag(_literal_target(task))
        if target.dag_id is None or waits_for_a_dag(task):
            target = self._rendered_target(ti, task)
        self._include_id(target.dag_id)
        if target.dag_id in self.included:
            for date in target.dates:
                self._queue_dated_run(self.included[target.dag_id], aware(date))
        return target.dag_id

    def _rendered_target(self, ti: TaskInstance, task: Operator) -> _TargetDag:
        __tracebackhide__ = True
        scheduled_task = ti.task
        try:
            with (
                isolated(task, f"Task {ti.task_id!r}"),
                worker().context_of(ti, fresh_copy(task), self._session) as context,
            ):
                operator = render_operator(context["ti"], context)
                dates = ()
                if waits_for_a_dag(task):
                    dates = names.read(operator, "dates_to_wait_for")(context)
                dag_id = getattr(operator, _target_argument(task))
                return _TargetDag(dag_id, tuple(dates))
        except MissingNameError:
            raise
        except Exception:  # The attempt meets the same error, and fails with it.
            return _TargetDag(None)
        finally:
            ti.task = scheduled_task

    def _queue_dated_run(self, dag: Dag, date: datetime) -> None:
        query = select(names.DagRun).filter_by(dag_id=dag.dag_id)
        taken = [run.logical_date for run in self._session.scalars(query)]
        if date in taken:
            return
        run_type = "manual"
        if timetables.runs_by_time(dag):
            run_type = "scheduled"
        self._queue(dag, {"run_type": run_type, "logical_date": date})

    def _queue(self, dag: Dag, given: Arguments) -> DagRun:
        stored = runs.stored_dag(dag.dag_id, self._session)
        run_id = self._stored_dags.new_run_id(dag)
        arguments = runs.current_run(stored, run_id, given)
        return runs.create(stored, self._session, **arguments, state="queued")

    def start_runs(self) -> list[StartedRun]:
        """Start each run that is queued or that assets call for."""
        __tracebackhide__ = True
        self._queue_runs_for_assets()
        started = []
        for run in self._queued_runs():
            if run.id in self._queued_earlier:
                continue
            self._include_id(run.dag_id)
            if run.dag_id not in self.included:
                continue
            run.state = names.DagRunState.RUNNING
            run.start_date = now()
            started.append(StartedRun(run, self.included[run.dag_id]))
            self._session.commit()
        return started

    def _queue_runs_for_assets(self) -> None:
        __tracebackhide__ = True
        for dag_id in assets.dags_due(self._session):
            dag = self.included.get(dag_id)
            if dag is None:
                continue
            for events in assets.events_by_run(dag, self._session):
                arguments = assets.run_defaults(dag, {}, has_events=True)
                run = self._queue(dag, arguments)
                assets.consume(run, events, self._session)

    def _queued_runs(self) -> list[DagRun]:
        model = names.DagRun
        query = select(model).where(model.state == "queued").order_by(model.id)
        query = query.execution_options(populate_existing=True)
        return list(self._session.scalars(query))


def _can_start(outlets: set[assets.AssetLabel], dag: Dag) -> bool:
    """Whether events of these outlets may give the Dag a run."""
    # A Dag that is only held for assets gets its runs from the clock.
    if not timetables.waits_for_assets(dag):
        return False
    wanted = assets.awaited(dag)
    # Through an alias a task may update any asset.
    if assets.has_alias(outlets):
        return bool(wanted)
    return bool(wanted & outlets)


def take_turns(operator: AirflowObject) -> None:
    """Keep an operator from waiting for another run within its attempt, since nothing else runs meanwhile.

    One that triggered the run defers. A sensor starts once the run has ended, and pokes so that it can time out.
    """
    if triggers_a_dag(operator):
        if operator.wait_for_completion:
            _set_deferrable(operator, True)
    elif waits_for_a_dag(operator):
        _set_deferrable(operator, False)


def _set_deferrable(operator: Operator, is_deferrable: bool) -> None:
    name = "deferrable"
    if hasattr(operator, names.FORMER_DEFERRABLE):
        name = names.FORMER_DEFERRABLE
    setattr(operator, name, is_deferrable)


def _target_argument(task: Operator) -> str:
    if triggers_a_dag(task):
        return "trigger_dag_id"
    return "external_dag_id"


def _literal_target(task: Operator) -> str | None:
    """The id of the Dag that the task names. None if it is a template or an XCom."""
    target = dags.arguments_of(task).get(_target_argument(task))
    if isinstance(target, str) and "{" not in target:
        return target
    return None
