"""Taking a Dag run to its end: a scheduler, worker and triggerer that take turns."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, NamedTuple

from sqlalchemy.orm import Session
from sqlalchemy.orm.attributes import set_committed_value

from pytest_windtunnel.compat.context import RETURN_KEY
from pytest_windtunnel.compat.coordinates import coordinates_of
from pytest_windtunnel.compat.dag_protocols import Dag, Operator
from pytest_windtunnel.compat.run_protocols import AirflowObject, DagRun, TaskInstance
from pytest_windtunnel.errors import DagRunDriveError
from pytest_windtunnel.running import (
    alerts,
    assets,
    attempts,
    instances,
    runs,
    scheduler,
    stand_in_tasks,
    stubs,
    task_keys,
    triggerer,
)
from pytest_windtunnel.running.clock import NEVER_MET, Clock, now, skipping_waits
from pytest_windtunnel.running.following import OtherDags, take_turns, triggers_a_dag, waits_for_a_dag
from pytest_windtunnel.running.guard.doors import guarded
from pytest_windtunnel.running.outbox import Outbox
from pytest_windtunnel.running.outcomes import DagRunResult, TaskAttempt, TaskResult, task_key
from pytest_windtunnel.running.stubs import Stubs, StubTable
from pytest_windtunnel.running.task_keys import TaskKey
from pytest_windtunnel.running.workers import prepare_dag_runs, worker
from pytest_windtunnel.sandbox import database

if TYPE_CHECKING:
    from pytest_windtunnel.running.executors import ChosenExecutor

# An instance in one of these waits for something that the test did not ask us to run.
_PARKED = ("deferred", "awaiting_input")
# Dags that start one another in a circle would never end.
_MOST_RUNS = 50


@dataclass(frozen=True)
class DriveOptions:
    """How the test wants its runs taken to their end."""

    stubs: Stubs
    run_triggerer: bool
    trigger_timeout: float
    others: OtherDags | None = None
    # Whether a run may end up waiting for an earlier one, as a scheduled run does. For any other that is an error.
    may_be_held_back: bool = False
    # None to run each task in this process.
    executor: ChosenExecutor | None = None


def execute_dag_run(
    dag_run: AirflowObject,
    dag: AirflowObject,
    *,
    stub: StubTable | None = None,
    only: Iterable[TaskKey] | None = None,
    session: Session | None = None,
    run_triggerer: bool = False,
    trigger_timeout: float = triggerer.DEFAULT_TRIGGER_TIMEOUT,
) -> DagRunResult:
    """Run a stored run of `dag` as far as it goes. Tasks' exceptions end up in the result."""
    __tracebackhide__ = True
    table = Stubs(stub, only)
    table.require_matches([dag])
    session = session or database.session()
    return drive(dag_run, dag, session, DriveOptions(table, run_triggerer, trigger_timeout))


def drive(
    run: DagRun,
    dag: Dag,
    session: Session,
    options: DriveOptions,
    earlier_attempts: Mapping[str, TaskAttempt | None] | None = None,
) -> DagRunResult:
    """Take the run as far as it goes, and with it the runs of other Dags that are followed.

    In a rerun, `earlier_attempts` are those of the instances that were not cleared.
    """
    __tracebackhide__ = True
    triggerer.check_timeout(options.trigger_timeout)
    prepare_dag_runs()  # Before the clock, which patches the modules that are loaded.
    session.commit()
    if _is_in_the_future(run) and not getattr(dag, "allow_future_exec_dates", False):
        raise DagRunDriveError(
            f"The scheduler starts no task of Dag {dag.dag_id!r} until {run.logical_date}, the run's logical "
            "date. Pass a logical_date in the past, or freeze time."
        )
    with skipping_waits() as clock:
        driver = _Driver(session, clock, options)
        driver.runs.append(_DrivenRun(run, dag, driver, earlier_attempts))
        while driver.step():
            pass
    return driver.result()


def _is_in_the_future(run: DagRun) -> bool:
    return run.logical_date is not None and run.logical_date > now()


class _HeldSensor(NamedTuple):
    """A sensor on a followed Dag, which has been kept from starting."""

    run: _DrivenRun
    ti: TaskInstance


@dataclass
class _Driver:
    """Gives the runs of one call their turns, on one clock. The first is the test's, and `follow` adds the others."""

    session: Session
    clock: Clock
    options: DriveOptions
    runs: list[_DrivenRun] = field(default_factory=list)

    @property
    def others(self) -> OtherDags | None:
        return self.options.others

    @property
    def follows(self) -> bool:
        return self.others is not None and self.others.follows

    def active_runs(self) -> list[_DrivenRun]:
        return [run for run in self.runs if not run.has_ended]

    def step(self) -> bool:
        """Do what can be done next, in an order in which waiting comes last. False when nothing is left."""
        __tracebackhide__ = True
        started = now()
        has_moved = False
        for run in self.active_runs():
            if run.step():
                has_moved = True
        if has_moved or self.adopt_runs():
            return True
        active = self.active_runs()
        if self.fire_a_trigger(active) or self.skip_a_wait(active, started) or self.start_a_sensor(active):
            return True
        for run in active:
            if not run.is_parked() and not run.is_held_back():
                raise run.stuck()
        return False

    def adopt_runs(self) -> bool:
        """Take on the runs that tasks have triggered or that assets call for. False if there are none."""
        __tracebackhide__ = True
        if self.others is None or not self.follows:
            return False
        started = self.others.start_runs()
        for run, dag in started:
            if len(self.runs) > _MOST_RUNS:
                raise DagRunDriveError(
                    f"Dag {self.runs[0].dag.dag_id!r} has led to {_MOST_RUNS} runs, the latest of {dag.dag_id!r}. "
                    "If Dags start one another in a circle, stub a task of it."
                )
            if run.logical_date and _is_in_the_future(run):
                self.clock.skip_to(run.logical_date)
            self.runs.append(_DrivenRun(run, dag, self))
        return bool(started)

    def fire_a_trigger(self, active: list[_DrivenRun]) -> bool:
        """Run the first trigger that is due. False if none is."""
        __tracebackhide__ = True
        for position, run in enumerate(active):
            later_runs = active[position + 1 :]
            for ti in run.tis:
                if ti.state == "deferred" and self._is_trigger_due(run, ti, later_runs):
                    run.fire(ti)
                    return True
        return False

    def _is_trigger_due(self, run: _DrivenRun, ti: TaskInstance, later_runs: list[_DrivenRun]) -> bool:
        if not self.follows or not triggers_a_dag(run.task_of(ti)):
            return self.options.run_triggerer
        # The task waits for the run that it triggered.
        return run.target_of(ti) not in _dag_ids(later_runs)

    def skip_a_wait(self, active: list[_DrivenRun], last_pass: datetime) -> bool:
        """Move the clock to the next try, poke or timeout that was not yet due at the last pass. False if none is."""
        ahead = []
        waits_for_a_person = False
        for run in active:
            for ti in run.tis:
                moment = scheduler.wakes_at(ti, self.session)
                if moment is None:
                    continue
                if ti.state in _PARKED:
                    waits_for_a_person = True
                if ti.state in _PARKED or moment >= last_pass:
                    ahead.append(moment)
        if not ahead:
            return False
        self.clock.skip_to(min(ahead))
        if waits_for_a_person:
            scheduler.time_out_inputs(self.session)
        for run in active:
            run.reload()
        return True

    def start_a_sensor(self, active: list[_DrivenRun]) -> bool:
        """Start one of the sensors that wait for another Dag. False if there are none."""
        __tracebackhide__ = True
        sensor = _next_sensor(active)
        if sensor is None:
            return False
        sensor.run.attempt(sensor.ti)
        sensor.run.reload()
        return True

    def result(self) -> DagRunResult:
        first, *followed = [run.result() for run in self.runs]
        earlier_runs: Counter[str] = Counter()
        for result in followed:
            key = result.dag_id
            if earlier_runs[result.dag_id]:
                key = task_key(result.dag_id, earlier_runs[result.dag_id])
            first.runs[key] = result
            earlier_runs[result.dag_id] += 1
        return first


def _dag_ids(some_runs: list[_DrivenRun]) -> set[str]:
    return {run.dag.dag_id for run in some_runs}


def _next_sensor(active: list[_DrivenRun]) -> _HeldSensor | None:
    """The held sensor to start: one whose Dag has no run going if there is any, and else one of the latest run."""
    held = []
    for run in reversed(active):
        for ti in run.tis:
            if ti.state == "scheduled":
                held.append(_HeldSensor(run, ti))
    going = _dag_ids(active)
    for sensor in held:
        if sensor.run.target_of(sensor.ti) not in going:
            return sensor
    return next(iter(held), None)


class _DrivenRun:
    """One Dag run, and what its attempts have left that the database does not hold."""

    def __init__(
        self,
        run: DagRun,
        dag: Dag,
        driver: _Driver,
        earlier_attempts: Mapping[str, TaskAttempt | None] | None = None,
    ) -> None:
        __tracebackhide__ = True
        self.run = run
        self.dag = dag
        self.driver = driver
        self.session = driver.session
        self.clock = driver.clock
        self.stubs = driver.options.stubs
        # The test's own objects, which are brought up to date at the end.
        self.given_run = run
        self.given_tis = list(vars(run).get("task_instances", ()))
        self.given_dag = getattr(run, "dag", None)
        self.scheduler_dag = runs.scheduler_dag(run, self.session)
        self.position = instances.by_position(dag, self.session)
        self.has_ended = False
        # The skipped time at which the run times out. Real time does not count, or a breakpoint would end the run.
        self.limit: timedelta | None = None
        if dag.dagrun_timeout is not None:
            self.limit = self.clock.skipped + dag.dagrun_timeout
        # These three are by an instance's key. The first is in the order of first attempts, with None where the
        # scheduler needed no worker.
        self.attempts: dict[str, TaskAttempt | None] = {}
        self.trigger_errors: dict[str, Exception | None] = {}
        self.targets: dict[str, str | None] = {}
        self.callback_errors: list[BaseException] = []
        self.outbox = Outbox()
        # What the run had done before it was cleared.
        self.earlier_attempts = dict(earlier_attempts or {})
        self.earlier_event_count = 0
        if earlier_attempts is not None:
            self.earlier_event_count = len(assets.sent_events(run, dag, self.session))
        self.reload()
        if dag.tasks and not self.tis:
            raise DagRunDriveError(
                f"No task of Dag {dag.dag_id!r} runs on {self.run.logical_date}: it lies outside "
                "their start_date and end_date. Pass a logical_date between the two."
            )
        with self.listeners_guarded():
            self.run.notify_dagrun_state_changed(msg="started")

    def reload(self) -> None:
        self.run, tis = runs.reload(self.run, self.scheduler_dag, self.session)
        self.tis = sorted(tis, key=self.position)

    def key_of(self, ti: TaskInstance) -> str:
        return instances.key_of(ti, self.session)

    def task_of(self, ti: TaskInstance) -> Operator:
        return self.dag.task_dict[ti.task_id]

    def target_of(self, ti: TaskInstance) -> str | None:
        """The id of the Dag that the task triggers or waits for."""
        return self.targets.get(self.key_of(ti))

    def answer_for(self, ti: TaskInstance) -> stubs.Answer | None:
        place = coordinates_of(ti, self.session)
        return self.stubs.answer_for(self.task_of(ti), place)

    def has_stand_in(self, ti: TaskInstance) -> bool:
        if self.stubs.only is None:
            return False
        return self.stubs.needs_stand_in(self.task_of(ti), coordinates_of(ti, self.session))

    def runs_for_real(self, ti: TaskInstance) -> bool:
        return not self.answer_for(ti) and not self.has_stand_in(ti)

    def states(self) -> dict[str, str | None]:
        return {self.key_of(ti): ti.state for ti in self.tis}

    def is_parked(self) -> bool:
        return any(ti.state in _PARKED for ti in self.tis)

    def is_held_back(self) -> bool:
        """Whether the run waits for an earlier run of its Dag, and may."""
        if not self.driver.options.may_be_held_back:
            return False
        waiting = [ti for ti in self.tis if not scheduler.is_finished(ti)]
        return any(scheduler.waits_for_earlier_run(ti, self.session) for ti in waiting)

    def step(self) -> bool:
        """Make one pass of the scheduler, and an attempt at each instance that is due. True if another may do more."""
        __tracebackhide__ = True
        if self.driver.follows:
            self.reload()  # A task of another run may have changed this one.
        if self.limit is not None and self.clock.skipped > self.limit:
            timed_out = scheduler.time_out(self.run, self.tis, self.session)
            return self.end(timed_out)
        before = self.states()
        were_all_finished = all(map(scheduler.is_finished, self.tis))
        with self.listeners_guarded():
            released, ending = scheduler.advance(self.run, self.session)
        if not were_all_finished:
            self.reload()
        if self.run.state != "running":
            return self.end(ending)
        due = self.due_instances(released)
        for position, ti in enumerate(due):
            if position:  # A sibling may have failed or skipped it.
                ti.refresh_from_db(session=self.session)
            self.start(ti)
        if not due and self.states() == before:
            return False
        self.reload()
        return True

    def due_instances(self, released: list[TaskInstance]) -> list[TaskInstance]:
        """The instances to start now. A sensor on a followed Dag is held until nothing else can run."""
        __tracebackhide__ = True
        released_keys = {self.key_of(ti) for ti in released}
        due = []
        for ti in self.tis:
            if ti.state != "scheduled" and self.key_of(ti) not in released_keys:
                continue
            if self.waits_for_followed_dag(ti):
                self.prepare_target(ti)
            else:
                due.append(ti)
        return due

    def waits_for_followed_dag(self, ti: TaskInstance) -> bool:
        return self.driver.follows and waits_for_a_dag(self.task_of(ti)) and self.runs_for_real(ti)

    def start(self, ti: TaskInstance) -> None:
        __tracebackhide__ = True
        # The scheduler finishes an EmptyOperator itself, and starts some tasks deferred.
        if ti.state in ("success", "deferred"):
            self.attempts.setdefault(self.key_of(ti))
            if self.answer_for(ti) or (ti.state == "deferred" and self.has_stand_in(ti)):
                scheduler.restart(ti, self.session)
        if ti.state == "scheduled":
            self.attempt(ti)

    def prepare_target(self, ti: TaskInstance) -> None:
        __tracebackhide__ = True
        key = self.key_of(ti)
        if self.driver.others and key not in self.targets:
            self.targets[key] = self.driver.others.prepare_target(ti, self.task_of(ti))

    def attempt(self, ti: TaskInstance) -> None:
        __tracebackhide__ = True
        key = self.key_of(ti)
        task = self.task_of(ti)
        if not self.has_stand_in(ti):
            self.check_pool(ti)
        if triggers_a_dag(task) and self.runs_for_real(ti):
            self.prepare_target(ti)
        self.clock.begin(key, task.execution_timeout, self.limit)
        with self.surroundings(is_stand_in=self.has_stand_in(ti)):
            made = self.make_attempt(ti, task)
        self.attempts[key] = made
        self.callback_errors += made.callback_errors
        trigger_error = self.trigger_errors.pop(key, None)
        if trigger_error and made.error:
            made.error.__cause__ = trigger_error
        if made.state != "success":
            self.note_wait(ti, key)

    def make_attempt(self, ti: TaskInstance, task: Operator) -> TaskAttempt:
        __tracebackhide__ = True
        executor = self.driver.options.executor
        if executor is None:
            return instances.attempt(ti, task, self.session, self.adjustment(ti))
        from pytest_windtunnel.running import executors

        return executors.attempt(ti, task, self.session, executor, self.adjustment(ti))

    @contextmanager
    def listeners_guarded(self) -> Iterator[None]:
        """Guard the scheduler's work in the block if it calls listeners, which can reach out as a task can."""
        if not scheduler.has_listeners():
            yield
            return
        with self.surroundings(), guarded(f"A listener of Dag {self.dag.dag_id!r}"):
            yield

    @contextmanager
    def surroundings(self, *, is_stand_in: bool = False) -> Iterator[None]:
        """Collect what the block sends, and under `only` answer what it asks of stand-ins."""

        def stub_for(notifier: object) -> stubs.Answer | None:
            answer = self.stubs.answer_for_notifier(notifier)
            if answer is None and is_stand_in:
                return stand_in_tasks.do_nothing
            return answer

        with ExitStack() as stack:
            stack.enter_context(alerts.collected(self.outbox, stub_for))
            if self.stubs.only is not None:
                task_ids = {ti.task_id for ti in self.tis if self.has_stand_in(ti)}
                stack.enter_context(stand_in_tasks.pulls_answered(task_ids))
            if is_stand_in:
                stack.enter_context(stand_in_tasks.lookups_answered())
            yield

    def adjustment(self, ti: TaskInstance) -> attempts.Adjustment | None:
        answer = self.answer_for(ti)
        if answer:
            return functools.partial(stubs.install, answer=answer)
        if self.has_stand_in(ti):
            return stand_in_tasks.install
        if self.driver.follows:
            return take_turns
        return None

    def note_wait(self, ti: TaskInstance, key: str) -> None:
        """If the attempt has ended in a wait, put that on the skipping clock."""
        __tracebackhide__ = True
        scheduler.refresh(ti, self.session)
        if ti.state == "up_for_retry":
            scheduler.delay_retry(ti, self.session, self.clock.skipped)
        elif ti.state == "up_for_reschedule":
            self.clock.count_round((self.run.id, key), NEVER_MET)
        elif ti.state == "deferred":
            self.clock.count_round((self.run.id, key), "it defers again after every event")

    def fire(self, ti: TaskInstance) -> None:
        __tracebackhide__ = True
        task = self.task_of(ti)
        with self.surroundings():
            error = triggerer.fire(ti, task, self.session, self.driver.options.trigger_timeout)
            self.trigger_errors[self.key_of(ti)] = error
            self.callback_errors += triggerer.call_back_if_ended(ti, task, self.session)
        self.reload()

    def check_pool(self, ti: TaskInstance) -> None:
        __tracebackhide__ = True
        if ti.pool == "default_pool" and ti.pool_slots == 1:
            return
        slots = scheduler.pool_slots(self.session).get(ti.pool)
        if slots is None:
            fault = "does not exist"
        elif 0 <= slots < ti.pool_slots:  # A pool with -1 has no limit.
            fault = f"has {slots}"
        else:
            return
        raise DagRunDriveError(
            f"Task {self.key_of(ti)!r} can never start: it needs {ti.pool_slots} slot(s) of pool "
            f"{ti.pool!r}, which {fault}. Declare the pool in the airflow_pools ini key."
        )

    def stuck(self) -> DagRunDriveError:
        """The error for a run that cannot go on, with the reason of each unfinished instance."""
        lines = [f"Run {self.run.run_id!r} of Dag {self.dag.dag_id!r} can make no progress:"]
        for ti in self.tis:
            if scheduler.is_finished(ti):
                continue
            unmet = scheduler.unmet_dependencies(ti, self.session)
            reason = " ".join(unmet) or f"it is left {ti.state}"
            lines.append(f"  {self.key_of(ti)}: {reason}")
        return DagRunDriveError("\n".join(lines))

    def end(self, ending: scheduler.RunEnding | None) -> bool:
        """Finish the run. True if other runs, which may wait for this one, need another pass."""
        __tracebackhide__ = True
        self.has_ended = True
        if ending and self.tis:
            self.call_back(ending)
        if not all(map(scheduler.is_finished, self.tis)):  # Airflow saw a deadlock.
            raise self.stuck()
        return self.driver.follows

    def call_back(self, ending: scheduler.RunEnding) -> None:
        __tracebackhide__ = True
        callbacks = self.dag.on_failure_callback
        if self.run.state == "success":
            callbacks = self.dag.on_success_callback
        if not callbacks:
            return
        ti = self.instance_for_callback(ending)
        subject = f"Dag {self.dag.dag_id!r}"
        with self.surroundings():
            errors = attempts.call_back(
                callbacks, subject, ti, self.task_of(ti), self.session, reason=ending.reason
            )
        self.callback_errors += errors
        self.reload()

    def instance_for_callback(self, ending: scheduler.RunEnding) -> TaskInstance:
        """The instance whose context the Dag's callback gets: the one that Airflow names, or else the last."""
        for ti in self.tis:
            if ti.task_id == ending.task_id and ti.map_index == ending.map_index:
                return ti
        return self.tis[-1]

    def result(self) -> DagRunResult:
        if self.driver.follows:
            self.reload()
        tasks = []
        stored_xcoms = runs.stored_xcoms(self.run, self.tis, self.session)
        for ti, stored in zip(self.tis, stored_xcoms, strict=True):
            tasks.append(self.task_result(ti, stored))
        self.update_given_objects()
        events = assets.sent_events(self.run, self.dag, self.session)
        return DagRunResult(
            self.run,
            tuple(tasks),
            tuple(self.attempts),
            callback_errors=self.callback_errors,
            outbox=self.outbox,
            asset_events=events[self.earlier_event_count :],
            rerun=self.rerun,
        )

    def rerun(self, keys: tuple[TaskKey, ...], stub: StubTable | None) -> DagRunResult:
        """Clear the tasks of a run that has ended, and drive it again."""
        __tracebackhide__ = True
        options = self.driver.options
        if stub is not None and options.executor:
            raise ValueError("A run with an executor takes no stub: its tasks run in a real worker.")
        if stub is not None:
            options = replace(options, stubs=Stubs(stub, self.stubs.only))
            options.stubs.require_matches(run.dag for run in self.driver.runs)
        self.reload()
        scheduler.clear(self.run, self.chosen(keys or ("*",)), self.session)
        self.reload()
        made = self.earlier_attempts | self.attempts
        kept = {key: made.get(key) for key, state in self.states().items() if state}
        return drive(self.run, self.dag, self.session, options, kept)

    def chosen(self, keys: Iterable[TaskKey]) -> list[str | tuple[str, int]]:
        """The ids of the tasks that the keys name. For a key such as `load[0]`, the id and the map index."""
        __tracebackhide__ = True
        keys = task_keys.checked(keys, "rerun")
        task_keys.require_matches(keys, self.dag.tasks, "rerun")
        found: list[str | tuple[str, int]] = []
        for key in keys:
            whole_tasks = [task.task_id for task in self.dag.tasks if task_keys.matches(key, task)]
            single = [(ti.task_id, ti.map_index) for ti in self.tis if self.key_of(ti) == key]
            if not whole_tasks and not single:
                raise ValueError(f"rerun: the run has no instance {key!r}.")
            found += whole_tasks or single
        return found

    def task_result(self, ti: TaskInstance, stored_xcoms: dict[str, object]) -> TaskResult:
        key = self.key_of(ti)
        xcoms = {name: worker().decode(value) for name, value in stored_xcoms.items()}
        tries = scheduler.tries_begun(ti)
        if key in self.attempts:
            tries = max(tries, 1)
        attempt = self.attempts.get(key) or self.earlier_attempts.get(key)
        if attempt is None:
            attempt = TaskAttempt(ti.state, error=None, ti=ti)
        if attempt.choice is not None:
            xcoms.setdefault(RETURN_KEY, attempt.choice)
        place = coordinates_of(ti, self.session)
        return TaskResult(
            task_id=ti.task_id,
            map_index=place.map_index,
            iteration=place.iteration,
            state=scheduler.state_of(ti),
            xcom=xcoms.get(RETURN_KEY),
            error=attempt.error,
            ti=ti,
            rendered=attempt.rendered,
            xcoms=xcoms,
            tries=tries,
            _pod=attempt.pod,
        )

    def update_given_objects(self) -> None:
        """Bring the run and the instances that the test holds up to date."""
        fresh = {self.key_of(ti): ti for ti in self.tis}
        for given in self.given_tis:
            key = self.key_of(given)
            if key in fresh:
                scheduler.copy_columns(fresh[key], given)
        scheduler.copy_columns(self.run, self.given_run)
        if not self.given_tis:
            # They could not be loaded later if a task has closed the session, as on Airflow 2.
            set_committed_value(self.given_run, "task_instances", self.tis)
        self.given_run.dag = self.given_dag or self.scheduler_dag
        self.session.commit()
