"""The other Dags that a run needs stored, and with `follow=True` the runs of them that it starts or waits for."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sqlalchemy import select

from pytest_windtunnel.compat import names, operators, processor, timetables
from pytest_windtunnel.errors import MissingNameError
from pytest_windtunnel.running import assets, dags, runs
from pytest_windtunnel.running.clock import aware, now
from pytest_windtunnel.running.isolation import fresh_copy, isolated
from pytest_windtunnel.running.workers import worker

if TYPE_CHECKING:
    from pytest_windtunnel.parsing.live_bag import DagFinder

TRIGGERS, WAITS = "TriggerDagRunOperator", "ExternalTaskSensor"
_TARGET = {TRIGGERS: "trigger_dag_id", WAITS: "external_dag_id"}


def link_of(task: Any) -> str | None:
    """Whether a task `TRIGGERS` another Dag, or `WAITS` for one."""
    return next((link for link in _TARGET if operators.is_a(task, link)), None)


class OtherDags:
    """Lasts for one call of `run_dag`. In production every Dag is stored; here each is when it may be needed."""

    def __init__(
        self,
        stored_dags: dags.StoredDags,
        folder: Callable[[], DagFinder] | None,
        session: Any,
        follows: bool,
    ) -> None:
        self.follows = follows
        # The Dags that may get a run, by id.
        self.included: dict[str, Any] = {}
        # Whether a task names its Dag only once it is rendered.
        self.has_open_targets = False
        self._stored_dags, self._folder, self._session = stored_dags, folder, session
        self._consumers: list[Any] | None = None
        self._queued_earlier = {run.id for run in self._queued_runs()} if follows else set()

    def include(self, dag: Any) -> Any:
        """Store the Dag and, to follow it, all that it can lead to. Returns the scheduler's view of it."""
        __tracebackhide__ = True
        self.included[dag.dag_id] = dag
        stored = self._stored_dags.store(dag, processor.BUNDLE, None, self._session, is_paused=False).dag
        if self.follows:
            for task in filter(link_of, dag.tasks):
                target = _literal_target(task)
                self.has_open_targets |= target is None
                self._include_id(target)
            for consumer in self._consumers_of(dag):
                if consumer.dag_id not in self.included:
                    self.include(consumer)
        return stored

    def _include_id(self, dag_id: str | None) -> None:
        __tracebackhide__ = True
        if dag_id is None or dag_id in self.included:
            return
        if dag_id in dags.authored and not self.follows:
            return
        dag = dags.authored.get(dag_id) or (self._folder and self._folder().find(dag_id))
        if dag is not None:
            self.include(dag)

    def _consumers_of(self, dag: Any) -> list[Any]:
        outlets = assets.labels(asset for task in dag.tasks for asset in timetables.assets(task.outlets))
        if outlets and self._consumers is None:
            found = {dag.dag_id: dag for dag in self._folder().started_by_assets()} if self._folder else {}
            self._consumers = list((found | dags.authored).values())
        # Through an alias a task may update any asset.
        is_open = assets.has_alias(outlets)
        # A Dag that is only held for assets gets its runs from the clock.
        started = [other for other in self._consumers or () if timetables.waits_for_assets(other)]
        awaited = [(other, assets.awaited(other)) for other in started]
        return [other for other, wanted in awaited if wanted and (is_open or wanted & outlets)]

    def prepare_target(self, ti: Any, task: Any) -> str | None:
        """Before the task's attempt: store the Dag that it names, and queue the runs that it waits for."""
        __tracebackhide__ = True
        target, dates = _literal_target(task), list[Any]()
        if target is None or link_of(task) == WAITS:
            target, dates = self._rendered_target(ti, task)
        self._include_id(target)
        if target in self.included:
            for date in dates:
                self._queue_dated_run(self.included[target], aware(date))
        return target

    def _rendered_target(self, ti: Any, task: Any) -> tuple[str | None, list[Any]]:
        __tracebackhide__ = True
        scheduled_task, link = ti.task, link_of(task) or ""
        try:
            with (
                isolated(task, f"Task {ti.task_id!r}"),
                worker().context_of(ti, fresh_copy(task), self._session) as context,
            ):
                operator = worker().render(context["ti"], context)
                dates = names.read(operator, "dates_to_wait_for")(context) if link == WAITS else []
                return getattr(operator, _TARGET[link]), list(dates)
        except MissingNameError:
            raise
        except Exception:  # The attempt meets the same error, and fails with it.
            return None, []
        finally:
            ti.task = scheduled_task

    def _queue_dated_run(self, dag: Any, date: Any) -> None:
        existing = self._session.scalars(select(names.DagRun).filter_by(dag_id=dag.dag_id))
        if date not in [run.logical_date for run in existing]:
            run_type = "scheduled" if timetables.runs_by_time(dag) else "manual"
            self._queue(dag, {"run_type": run_type, "logical_date": date})

    def _queue(self, dag: Any, given: dict[str, Any]) -> Any:
        stored = names.SerializedDagModel.get_dag(dag.dag_id, session=self._session)
        arguments = runs.current_run(stored, self._stored_dags.new_run_id(dag), given)
        return runs.create(stored, self._session, **arguments, state="queued")

    def start_runs(self) -> list[tuple[Any, Any]]:
        """Start each run that is queued or that assets call for, and return it with its Dag."""
        __tracebackhide__ = True
        session = self._session
        for dag_id in assets.dags_due(session):
            dag = self.included.get(dag_id)
            if dag is None:
                continue
            for events in assets.events_by_run(dag, session):
                run = self._queue(dag, assets.run_defaults(dag, {}, has_events=True))
                assets.consume(run, events, session)
        started = []
        for run in self._queued_runs():
            self._include_id(run.dag_id if run.id not in self._queued_earlier else None)
            if run.id not in self._queued_earlier and run.dag_id in self.included:
                run.state, run.start_date = names.DagRunState.RUNNING, now()
                started.append((run, self.included[run.dag_id]))
                session.commit()
        return started

    def _queued_runs(self) -> list[Any]:
        query = select(names.DagRun).where(names.DagRun.state == "queued").order_by(names.DagRun.id)
        return list(self._session.scalars(query.execution_options(populate_existing=True)))


def take_turns(operator: Any) -> None:
    """Nothing else runs while a task does, so a task must not wait for another run within its attempt.

    One that triggered the run defers. A sensor starts once the run has ended, and pokes so that it can time out.
    """
    link = link_of(operator)
    if link == WAITS or (link == TRIGGERS and operator.wait_for_completion):
        name = "deferrable"
        if hasattr(operator, names.FORMER_DEFERRABLE):
            name = names.FORMER_DEFERRABLE
        setattr(operator, name, link == TRIGGERS)


def _literal_target(task: Any) -> str | None:
    arguments = task.partial_kwargs if operators.is_mapped(task) else vars(task)
    target = arguments.get(_TARGET[link_of(task) or ""])
    return target if isinstance(target, str) and "{" not in target else None
