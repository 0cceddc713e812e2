"""Taking a Dag run to its end: a scheduler, worker and triggerer that take turns."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from pytest_windtunnel.compat.context import RETURN_KEY
from pytest_windtunnel.compat.coordinates import coordinates_of
from pytest_windtunnel.errors import DagRunDriveError
from pytest_windtunnel.running import attempts, instances, runs, scheduler, stubs, triggerer
from pytest_windtunnel.running.clock import NEVER_MET, Clock, now, skipping_waits
from pytest_windtunnel.running.following import TRIGGERS, WAITS, OtherDags, link_of, take_turns
from pytest_windtunnel.running.outcomes import Attempt, DagRunResult, TaskResult, task_key
from pytest_windtunnel.running.stubs import Stubs, StubTable
from pytest_windtunnel.running.workers import prepare_dag_runs, worker
from pytest_windtunnel.sandbox import database

# An instance in one of these waits for something that the test did not ask us to run.
_PARKED = ("deferred", "awaiting_input")
# Dags that start one another in a circle would never end.
_MOST_RUNS = 50


def execute_dag_run(
    dag_run: Any,
    dag: Any,
    *,
    stub: StubTable | None = None,
    session: Any = None,
    run_triggerer: bool = False,
    trigger_timeout: float = triggerer.DEFAULT_TRIGGER_TIMEOUT,
) -> DagRunResult:
    """Run a stored run of `dag` as far as it goes. Tasks' exceptions end up in the result."""
    __tracebackhide__ = True
    table = Stubs(stub)
    table.require_matches([dag])
    return drive(dag_run, dag, session or database.session(), table, run_triggerer, trigger_timeout)


def drive(
    run: Any,
    dag: Any,
    session: Any,
    stub_table: Stubs,
    run_triggerer: bool,
    trigger_timeout: float,
    others: OtherDags | None = None,
) -> DagRunResult:
    __tracebackhide__ = True
    triggerer.check_timeout(trigger_timeout)
    prepare_dag_runs()  # Before the clock, which patches the modules that are loaded.
    session.commit()
    if run.logical_date and run.logical_date > now() and not getattr(dag, "allow_future_exec_dates", False):
        raise DagRunDriveError(
            f"The scheduler starts no task of Dag {dag.dag_id!r} until {run.logical_date}, the run's logical "
            "date. Pass a logical_date in the past, or freeze time."
        )
    with skipping_waits() as clock:
        driver = _Driver(session, clock, stub_table, run_triggerer, trigger_timeout, others)
        driver.runs.append(_DrivenRun(run, dag, driver))
        while driver.step():
            pass
    return driver.result()


@dataclass
class _Driver:
    """Gives the runs of one call their turns, on one clock. The first is the test's, and `follow` adds the others."""

    session: Any
    clock: Clock
    stubs: Stubs
    run_triggerer: bool
    trigger_timeout: float
    others: OtherDags | None
    runs: list[_DrivenRun] = field(default_factory=list)

    @property
    def follows(self) -> bool:
        return self.others is not None and self.others.follows

    def step(self) -> bool:
        """Do what can be done next, in an order in which waiting comes last. False when nothing is left."""
        __tracebackhide__ = True
        started, active = now(), [run for run in self.runs if not run.has_ended]
        has_moved = False
        for run in active:
            has_moved |= run.step()
        if has_moved or self.adopt_runs():
            return True
        active = [run for run in active if not run.has_ended]
        if self.fire_a_trigger(active) or self.skip_a_wait(active, started) or self.start_a_sensor(active):
            return True
        for run in active:
            if not any(ti.state in _PARKED for ti in run.tis):
                raise run.stuck()
        return False

    def adopt_runs(self) -> bool:
        __tracebackhide__ = True
        started = self.others.start_runs() if self.others and self.follows else []
        for run, dag in started:
            if len(self.runs) > _MOST_RUNS:
                raise DagRunDriveError(
                    f"Dag {self.runs[0].dag.dag_id!r} has led to {_MOST_RUNS} runs, the latest of {dag.dag_id!r}. "
                    "If Dags start one another in a circle, stub a task of it."
                )
            if run.logical_date and run.logical_date > now():
                self.clock.skip_to(run.logical_date)
            self.runs.append(_DrivenRun(run, dag, self))
        return bool(started)

    def fire_a_trigger(self, active: list[_DrivenRun]) -> bool:
        __tracebackhide__ = True
        for position, run in enumerate(active):
            for ti in run.tis:
                if ti.state != "deferred":
                    continue
                if self.follows and link_of(run.task_of(ti)) == TRIGGERS:
                    is_due = run.targets.get(run.key_of(ti)) not in [
                        later.dag.dag_id for later in active[position + 1 :]
                    ]
                else:
                    is_due = self.run_triggerer
                if is_due:
                    run.fire(ti)
                    return True
        return False

    def skip_a_wait(self, active: list[_DrivenRun], last_pass: datetime) -> bool:
        """Move the clock to the next try, poke or timeout that was not yet due at the last pass."""
        moments = [(scheduler.wakes_at(ti, self.session), ti.state) for run in active for ti in run.tis]
        ahead = [moment for moment, state in moments if moment and (moment >= last_pass or state in _PARKED)]
        if ahead:
            self.clock.skip_to(min(ahead))
            if any(moment and state in _PARKED for moment, state in moments):
                scheduler.time_out_inputs(self.session)
            for run in active:
                run.reload()
        return bool(ahead)

    def start_a_sensor(self, active: list[_DrivenRun]) -> bool:
        """Of those that wait for another Dag, first one whose Dag has no run going, else that of the latest run."""
        __tracebackhide__ = True
        going = {run.dag.dag_id for run in active}
        held = [(run, ti) for run in reversed(active) for ti in run.tis if ti.state == "scheduled"]
        if held:
            run, ti = min(held, key=lambda pair: pair[0].targets.get(pair[0].key_of(pair[1])) in going)
            run.attempt(ti)
            run.reload()
        return bool(held)

    def result(self) -> DagRunResult:
        first, *followed = [run.result() for run in self.runs]
        counts: Counter[str] = Counter()
        for result in followed:
            first.runs[task_key(result.dag_id, counts[result.dag_id] or -1)] = result
            counts[result.dag_id] += 1
        return first


class _DrivenRun:
    """One Dag run, and what its attempts have left that the database does not hold."""

    def __init__(self, run: Any, dag: Any, driver: _Driver) -> None:
        __tracebackhide__ = True
        self.given_run = self.run = run
        self.given_tis = list(vars(run).get("task_instances", ()))
        self.given_dag = getattr(run, "dag", None)
        self.dag = dag
        self.driver, self.session, self.clock = driver, driver.session, driver.clock
        self.scheduler_dag = runs.scheduler_dag(run, self.session)
        self.position = instances.by_position(dag, self.session)
        self.has_ended = False
        # Only skipped waits count, or a breakpoint would time the run out.
        self.limit = None if dag.dagrun_timeout is None else self.clock.skipped + dag.dagrun_timeout
        # Each by an instance's key. The first is in the order of first attempts, with None where no worker ran.
        self.attempts: dict[str, Attempt | None] = {}
        self.trigger_errors: dict[str, Exception | None] = {}
        self.targets: dict[str, str | None] = {}
        self.callback_errors: list[BaseException] = []
        self.reload()
        if dag.tasks and not self.tis:
            raise DagRunDriveError(
                f"No task of Dag {dag.dag_id!r} runs on {self.run.logical_date}: it lies outside "
                "their start_date and end_date. Pass a logical_date between the two."
            )

    def reload(self) -> None:
        self.run, tis = runs.reload(self.run, self.scheduler_dag, self.session)
        self.tis = sorted(tis, key=self.position)

    def key_of(self, ti: Any) -> str:
        return instances.key_of(ti, self.session)

    def task_of(self, ti: Any) -> Any:
        return self.dag.task_dict[ti.task_id]

    def states(self) -> dict[str, Any]:
        return {self.key_of(ti): ti.state for ti in self.tis}

    def step(self) -> bool:
        """One pass of the scheduler, and an attempt at each instance that is due. True if another may do more."""
        __tracebackhide__ = True
        if self.driver.follows:
            self.reload()  # A task of another run may have changed this one.
        if self.limit is not None and self.clock.skipped > self.limit:
            return self.end(scheduler.time_out(self.run, self.tis, self.session))
        before = self.states()
        released, ending = scheduler.advance(self.run, self.session)
        self.reload()
        if self.run.state != "running":
            return self.end(ending)
        released_keys = {self.key_of(ti) for ti in released}
        due = [ti for ti in self.tis if ti.state == "scheduled" or self.key_of(ti) in released_keys]
        due = [ti for ti in due if not self.is_held(ti)]
        for ti in due:
            if ti is not due[0]:  # A sibling may have failed or skipped it.
                ti.refresh_from_db(session=self.session)
            # The scheduler finishes an EmptyOperator itself, and starts some tasks deferred.
            if ti.state in ("success", "deferred"):
                self.attempts.setdefault(self.key_of(ti))
                if self.answer_for(ti):
                    scheduler.restart(ti, self.session)
            if ti.state == "scheduled":
                self.attempt(ti)
        if due or self.states() != before:
            self.reload()
            return True
        return False

    def answer_for(self, ti: Any) -> stubs.Answer | None:
        return self.driver.stubs.answer_for(self.task_of(ti), coordinates_of(ti, self.session))

    def is_held(self, ti: Any) -> bool:
        """A sensor on a Dag that is followed starts only when nothing else can."""
        __tracebackhide__ = True
        if not self.driver.follows or link_of(self.task_of(ti)) != WAITS or self.answer_for(ti):
            return False
        self.prepare_target(ti)
        return True

    def prepare_target(self, ti: Any) -> None:
        __tracebackhide__ = True
        if self.driver.others and self.key_of(ti) not in self.targets:
            self.targets[self.key_of(ti)] = self.driver.others.prepare_target(ti, self.task_of(ti))

    def attempt(self, ti: Any) -> None:
        __tracebackhide__ = True
        key, task, answer = self.key_of(ti), self.task_of(ti), self.answer_for(ti)
        self.check_pool(ti)
        if link_of(task) == TRIGGERS and not answer:
            self.prepare_target(ti)

        def adjust(operator: Any) -> None:
            if answer:
                stubs.install(operator, answer)
            elif self.driver.follows:
                take_turns(operator)

        self.clock.begin(key, task.execution_timeout, self.limit)
        made = self.attempts[key] = instances.attempt(ti, task, self.session, adjust)
        self.callback_errors += made.callback_errors
        if (cause := self.trigger_errors.pop(key, None)) and made.error:
            made.error.__cause__ = cause
        if ti.state == "up_for_retry":
            scheduler.delay_retry(ti, self.session, self.clock.skipped)
        elif ti.state == "up_for_reschedule":
            self.clock.count_round((self.run.id, key), NEVER_MET)
        elif ti.state == "deferred":
            self.clock.count_round((self.run.id, key), "it defers again after every event")

    def fire(self, ti: Any) -> None:
        __tracebackhide__ = True
        task = self.task_of(ti)
        self.trigger_errors[self.key_of(ti)] = triggerer.fire(
            ti, task, self.session, self.driver.trigger_timeout
        )
        self.callback_errors += triggerer.call_back_if_ended(ti, task, self.session)
        self.reload()

    def check_pool(self, ti: Any) -> None:
        __tracebackhide__ = True
        if ti.pool == "default_pool" and ti.pool_slots == 1:
            return
        slots = scheduler.pool_slots(self.session).get(ti.pool)
        if slots is None or 0 <= slots < ti.pool_slots:
            state = "does not exist" if slots is None else f"has {slots}"
            raise DagRunDriveError(
                f"Task {self.key_of(ti)!r} can never start: it needs {ti.pool_slots} slot(s) of pool "
                f"{ti.pool!r}, which {state}. Declare the pool in the airflow_pools ini key."
            )

    def stuck(self) -> DagRunDriveError:
        lines = [f"Run {self.run.run_id!r} of Dag {self.dag.dag_id!r} can make no progress:"]
        for ti in self.tis:
            if not scheduler.is_finished(ti):
                reasons = scheduler.unmet_dependencies(ti, self.session)
                lines.append(f"  {self.key_of(ti)}: {' '.join(reasons) or f'it is left {ti.state}'}")
        return DagRunDriveError("\n".join(lines))

    def end(self, ending: Any) -> bool:
        """True if other runs, which may wait for this one, need another pass."""
        __tracebackhide__ = True
        self.has_ended = True
        succeeded = self.run.state == "success"
        callbacks = self.dag.on_success_callback if succeeded else self.dag.on_failure_callback
        if ending and callbacks and self.tis:
            named = (ti for ti in self.tis if (ti.task_id, ti.map_index) == ending.about)
            ti, subject = next(named, self.tis[-1]), f"Dag {self.dag.dag_id!r}"
            self.callback_errors += attempts.call_back(
                callbacks, subject, ti, self.task_of(ti), self.session, reason=ending.reason
            )
            self.reload()
        if not all(map(scheduler.is_finished, self.tis)):  # Airflow saw a deadlock.
            raise self.stuck()
        return self.driver.follows

    def task_result(self, ti: Any, xcoms: dict[str, Any]) -> TaskResult:
        attempt = self.attempts.get(self.key_of(ti))
        if attempt and attempt.choice is not None:
            xcoms.setdefault(RETURN_KEY, attempt.choice)
        place = coordinates_of(ti, self.session)
        tries = scheduler.tries_begun(ti)
        return TaskResult(
            task_id=ti.task_id,
            map_index=place.map_index,
            iteration=place.iteration,
            state=scheduler.state_of(ti),
            xcom=xcoms.get(RETURN_KEY),
            error=attempt.error if attempt else None,
            ti=ti,
            rendered=attempt.rendered if attempt else {},
            xcoms=xcoms,
            tries=max(tries, 1) if self.key_of(ti) in self.attempts else tries,
        )

    def result(self) -> DagRunResult:
        if self.driver.follows:
            self.reload()
        tasks = []
        for ti, stored in zip(self.tis, runs.stored_xcoms(self.run, self.tis, self.session), strict=True):
            xcoms = {key: worker().decode(value) for key, value in stored.items()}
            tasks.append(self.task_result(ti, xcoms))
        fresh = {self.key_of(ti): ti for ti in self.tis}
        for ti in self.given_tis:
            if self.key_of(ti) in fresh:
                scheduler.copy_columns(fresh[self.key_of(ti)], ti)
        scheduler.copy_columns(self.run, self.given_run)
        self.given_run.dag = self.given_dag or self.scheduler_dag
        self.session.commit()
        return DagRunResult(self.run, tuple(tasks), tuple(self.attempts), self.callback_errors)
