"""Running one stored task instance."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from sqlalchemy.orm import Session

from pytest_windtunnel.compat.coordinates import coordinates_of
from pytest_windtunnel.compat.dag_protocols import Dag, Operator
from pytest_windtunnel.compat.run_protocols import AirflowObject, TaskInstance
from pytest_windtunnel.errors import TaskResolutionError
from pytest_windtunnel.running import attempts, dags, runs, scheduler, triggerer
from pytest_windtunnel.running.isolation import fresh_copy, isolated, pass_on_interruption
from pytest_windtunnel.running.outcomes import TaskAttempt, task_key
from pytest_windtunnel.running.workers import prepare_dag_runs, worker
from pytest_windtunnel.sandbox import database


class InstancePosition(NamedTuple):
    """Where an instance stands in the order of its run."""

    # Of its task, with upstream tasks first.
    rank: int
    iteration: int
    map_index: int


def key_of(ti: TaskInstance, session: Session) -> str:
    """The name by which results and messages know the instance."""
    return task_key(*coordinates_of(ti, session))


def attempt(
    ti: TaskInstance, task: Operator, session: Session, adjust: attempts.Adjustment | None = None
) -> TaskAttempt:
    """Make one attempt at the instance, whatever its dependencies say. The caller refreshes `ti`."""
    __tracebackhide__ = True
    prepare_dag_runs()
    scheduled_task = ti.task
    key = key_of(ti, session)

    def execute() -> TaskAttempt:
        return worker().execute(ti, fresh_copy(task), session)

    try:
        with isolated(task, f"Task {key!r}"):
            made = attempts.observed(execute, adjust)
    finally:
        if not scheduler.authoring_dag_schedules():
            ti.task = scheduled_task
    pass_on_interruption(made.error)
    attempts.warn_of(made.callback_errors, f"task {key!r}")
    return made


def run_once(
    ti: TaskInstance,
    task: Operator,
    *,
    session: Session | None = None,
    mark_success: bool = False,
    run_triggerer: bool = False,
    trigger_timeout: float = triggerer.DEFAULT_TRIGGER_TIMEOUT,
    **ignored: bool,
) -> TaskAttempt | None:
    """Run the instance if its dependencies allow, and raise what the task raises.

    `ignored` has Airflow's flags for the dependencies to leave out. Returns None if the task's code did not run.
    """
    __tracebackhide__ = True
    triggerer.check_timeout(trigger_timeout)
    session = session or database.session()
    session.commit()
    if ti.task is None:
        ti.task = runs.stored_dag(ti.dag_id, session).get_task(ti.task_id)
    if not scheduler.admit(ti, session, mark_success=mark_success, **ignored):
        return None
    if mark_success:
        scheduler.mark_success(ti, session)
        return None
    made = attempt(ti, task, session)
    scheduler.refresh(ti, session)
    if run_triggerer and ti.state == "deferred":
        made = _resume(ti, task, session, trigger_timeout) or made
    runs.refresh_held(ti, session)
    if made.error is not None:
        raise made.error
    return made


def _resume(ti: TaskInstance, task: Operator, session: Session, trigger_timeout: float) -> TaskAttempt | None:
    """Run a deferred instance's trigger, and then the task again unless the trigger has ended it."""
    __tracebackhide__ = True
    trigger_error = triggerer.fire(ti, task, session, trigger_timeout)
    triggerer.call_back_if_ended(ti, task, session)
    if ti.state != "scheduled":
        return None
    made = attempt(ti, task, session)
    scheduler.refresh(ti, session)
    if trigger_error is not None and made.error is not None:
        made.error.__cause__ = trigger_error
    return made


def run_task_instance(
    ti: AirflowObject,
    task: AirflowObject = None,
    *,
    ignore_depends_on_past: bool = False,
    ignore_task_deps: bool = False,
    ignore_ti_state: bool = False,
    mark_success: bool = False,
    run_triggerer: bool = False,
    trigger_timeout: float = triggerer.DEFAULT_TRIGGER_TIMEOUT,
    session: Session | None = None,
) -> AirflowObject:
    """Make one attempt if the instance's dependencies are met, and return it refreshed.

    The task's own exception is raised.
    """
    __tracebackhide__ = True
    run_once(
        ti,
        task or _operator_of(ti),
        ignore_depends_on_past=ignore_depends_on_past,
        ignore_task_deps=ignore_task_deps,
        ignore_ti_state=ignore_ti_state,
        mark_success=mark_success,
        run_triggerer=run_triggerer,
        trigger_timeout=trigger_timeout,
        session=session,
    )
    return ti


def _operator_of(ti: TaskInstance) -> Operator:
    """The instance's operator as its author wrote it."""
    __tracebackhide__ = True
    dag = dags.authored.get(ti.dag_id)
    if dag is not None and ti.task_id in dag.task_dict:
        return dag.task_dict[ti.task_id]
    task = getattr(ti, "task", None)
    if task is not None and dags.is_operator(task):
        return task
    raise TaskResolutionError(
        f"The database keeps no code for {ti.dag_id}.{ti.task_id}: pass its operator as `task`."
    )


def by_position(dag: Dag, session: Session) -> Callable[[TaskInstance], InstancePosition]:
    """A sort key that puts upstream instances first, then earlier iterations, then lower map indexes."""
    ranks = {}
    for rank, task in enumerate(dag.topological_sort()):
        ranks[task.task_id] = rank

    def position(ti: TaskInstance) -> InstancePosition:
        place = coordinates_of(ti, session)
        rank = ranks.get(ti.task_id, len(ranks))
        return InstancePosition(rank, place.iteration or 0, place.map_index)

    return position


def ordered_task_instances(
    dag_run: AirflowObject, dag: AirflowObject, *, session: Session | None = None
) -> list[AirflowObject]:
    """A run's instances, upstream first and then by map index."""
    session = session or database.session()
    found = runs.instances(dag_run, session)
    return sorted(found, key=by_position(dag, session))
