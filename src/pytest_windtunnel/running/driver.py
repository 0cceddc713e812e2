"""Taking a Dag run to its end: a scheduler, worker and triggerer that take turns."""

from __future__ import annotations

from datetime import datetime
from typing import Any

from pytest_windtunnel.errors import DagRunDriveError
from pytest_windtunnel.running import instances, runs, scheduler, triggerer
from pytest_windtunnel.running.clock import NEVER_MET, now, skipping_waits
from pytest_windtunnel.running.isolation import isolated, pass_on_interruption
from pytest_windtunnel.running.outcomes import DagRunResult, TaskResult, task_key
from pytest_windtunnel.running.workers import prepare_dag_runs, worker
from pytest_windtunnel.sandbox import database

# An instance in one of these waits for something that the test did not ask us to run.
_PARKED = ("deferred", "awaiting_input")


def execute_dag_run(
    dag_run: Any,
    dag: Any,
    *,
    session: Any = None,
    run_triggerer: bool = False,
    trigger_timeout: float = triggerer.DEFAULT_TRIGGER_TIMEOUT,
) -> DagRunResult:
    """Run a stored run of `dag` as far as it goes. Tasks' exceptions end up in the result."""
    __tracebackhide__ = True
    triggerer.check_timeout(trigger_timeout)
    prepare_dag_runs()  # Before the clock, which patches the modules that are loaded.
    session = session or database.session()
    session.commit()
    with skipping_waits() as clock:
        driver = _Driver(dag_run, dag, session, clock, trigger_timeout if run_triggerer else None)
        while driver.step():
            pass
    return driver.result()


def _key(ti: Any) -> str:
    return task_key(ti.task_id, ti.map_index)


class _Driver:
    def __init__(self, run: Any, dag: Any, session: Any, clock: Any, trigger_timeout: float | None) -> None:
        self.given_run = self.run = run
        self.given_tis = list(vars(run).get("task_instances", ()))
        self.given_dag = getattr(run, "dag", None)
        self.dag = dag
        self.session = session
        self.clock = clock
        self.trigger_timeout = trigger_timeout
        self.scheduler_dag = runs.scheduler_dag(run, session)
        self.position = instances.by_position(dag)
        self.order: dict[str, None] = {}
        self.errors: dict[str, BaseException | None] = {}
        self.trigger_errors: dict[str, Exception | None] = {}
        self.reload()
        if dag.tasks and not self.tis:
            raise DagRunDriveError(
                f"No task of Dag {dag.dag_id!r} runs on {self.run.logical_date}: it lies outside "
                "their start_date and end_date. Pass a logical_date between the two."
            )

    def reload(self) -> None:
        self.run, tis = runs.reload(self.run, self.scheduler_dag, self.session)
        self.tis = sorted(tis, key=self.position)

    def states(self) -> dict[str, Any]:
        return {_key(ti): ti.state for ti in self.tis}

    def step(self) -> bool:
        """Do what can be done next; False when nothing is left."""
        __tracebackhide__ = True
        limit = self.dag.dagrun_timeout
        # Only skipped waits count, or a breakpoint would time the run out.
        if limit is not None and self.clock.skipped > limit:
            return self.end(scheduler.time_out(self.run, self.tis, self.session))
        before, started = self.states(), now()
        released, ending = scheduler.advance(self.run, self.session)
        if self.run.state != "running":
            return self.end(ending)
        self.reload()
        released_keys = {_key(ti) for ti in released}
        due = [ti for ti in self.tis if ti.state == "scheduled" or _key(ti) in released_keys]
        for ti in due:
            if ti is not due[0]:  # A sibling may have failed or skipped it.
                ti.refresh_from_db(session=self.session)
            self.execute(ti)
        if due or self.states() != before or self.fire_a_trigger() or self.skip_a_wait(started):
            self.reload()
            return True
        if not any(ti.state in _PARKED for ti in self.tis):
            raise self.stuck()
        return False

    def execute(self, ti: Any) -> None:
        __tracebackhide__ = True
        key = _key(ti)
        if ti.state != "scheduled":
            # The scheduler finishes an EmptyOperator itself, and starts some tasks deferred.
            if ti.state in ("success", "deferred"):
                self.order[key] = None
            return
        self.check_pool(ti)
        task = self.dag.task_dict[ti.task_id]
        self.order[key] = None
        self.clock.begin(key, task.execution_timeout)
        error = self.errors[key] = instances.attempt(ti, task, self.session).error
        pass_on_interruption(error)
        if (cause := self.trigger_errors.pop(key, None)) and error:
            error.__cause__ = cause
        if ti.state == "up_for_retry":
            # The delay counts from here, and Airflow 3's worker does not read our clock.
            scheduler.update(ti, self.session, end_date=now())
        elif ti.state == "up_for_reschedule":
            self.clock.count_round(key, NEVER_MET)
        elif ti.state == "deferred":
            self.clock.count_round(key, "it defers again after every event")

    def check_pool(self, ti: Any) -> None:
        __tracebackhide__ = True
        if ti.pool == "default_pool" and ti.pool_slots == 1:
            return
        slots = scheduler.pool_slots(self.session).get(ti.pool)
        if slots is None or 0 <= slots < ti.pool_slots:
            state = "does not exist" if slots is None else f"has {slots}"
            raise DagRunDriveError(
                f"Task {_key(ti)!r} can never start: it needs {ti.pool_slots} slot(s) of pool "
                f"{ti.pool!r}, which {state}. Declare the pool in the airflow_pools ini key."
            )

    def fire_a_trigger(self) -> bool:
        __tracebackhide__ = True
        ti = next((ti for ti in self.tis if ti.state == "deferred"), None)
        if ti is None or self.trigger_timeout is None:
            return False
        task = self.dag.task_dict[ti.task_id]
        self.trigger_errors[_key(ti)] = triggerer.fire(ti, task, self.session, self.trigger_timeout)
        return True

    def skip_a_wait(self, last_pass: datetime) -> bool:
        """Move the clock to the next try or poke that was not yet due at the last pass."""
        moments = [scheduler.wakes_at(ti, self.session) for ti in self.tis]
        ahead = [moment for moment in moments if moment and moment >= last_pass]
        if ahead:
            self.clock.skip_to(min(ahead))
        return bool(ahead)

    def stuck(self) -> DagRunDriveError:
        lines = [f"Run {self.run.run_id!r} of Dag {self.dag.dag_id!r} can make no progress:"]
        for ti in self.tis:
            if not scheduler.is_finished(ti):
                reasons = scheduler.unmet_dependencies(ti, self.session)
                lines.append(f"  {_key(ti)}: {' '.join(reasons) or f'it is left {ti.state}'}")
        return DagRunDriveError("\n".join(lines))

    def end(self, ending: Any) -> bool:
        __tracebackhide__ = True
        self.reload()
        succeeded = self.run.state == "success"
        callbacks = self.dag.on_success_callback if succeeded else self.dag.on_failure_callback
        if ending and callbacks and self.tis:
            named = (ti for ti in self.tis if (ti.task_id, ti.map_index) == ending.about)
            ti = next(named, self.tis[-1])
            task = self.dag.task_dict[ti.task_id]
            with isolated(task), worker().context_of(ti, task, self.session) as context:
                context["reason"] = ending.reason
                scheduler.call_back(callbacks, context)
            self.reload()
        if not all(map(scheduler.is_finished, self.tis)):  # Airflow saw a deadlock.
            raise self.stuck()
        return False

    def result(self) -> DagRunResult:
        values = worker().return_values(self.run, self.session)
        tasks = tuple(
            TaskResult(
                task_id=ti.task_id,
                map_index=ti.map_index,
                state=scheduler.state_of(ti),
                xcom=values.get((ti.task_id, ti.map_index)),
                error=self.errors.get(_key(ti)),
                ti=ti,
            )
            for ti in self.tis
        )
        fresh = {_key(ti): ti for ti in self.run.task_instances}
        for ti in self.given_tis:
            if _key(ti) in fresh:
                scheduler.copy_columns(fresh[_key(ti)], ti)
        scheduler.copy_columns(self.run, self.given_run)
        self.given_run.dag = self.given_dag or self.scheduler_dag
        self.session.commit()
        return DagRunResult(self.run, tasks, tuple(self.order))
