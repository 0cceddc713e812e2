"""Running one stored task instance."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pytest_windtunnel.compat.coordinates import coordinates_of
from pytest_windtunnel.errors import TaskResolutionError
from pytest_windtunnel.running import attempts, dags, runs, scheduler, triggerer
from pytest_windtunnel.running.isolation import fresh_copy, isolated, pass_on_interruption
from pytest_windtunnel.running.outcomes import Attempt, task_key
from pytest_windtunnel.running.workers import prepare_dag_runs, worker
from pytest_windtunnel.sandbox import database


def key_of(ti: Any, session: Any) -> str:
    """The name by which results and messages know the instance."""
    return task_key(*coordinates_of(ti, session))


def attempt(ti: Any, task: Any, session: Any, adjust: Callable[[Any], None] | None = None) -> Attempt:
    """`adjust` may change the rendered operator before it executes."""
    __tracebackhide__ = True
    prepare_dag_runs()
    scheduled_task, key = ti.task, key_of(ti, session)
    try:
        with isolated(task, f"Task {key!r}"):
            made = attempts.observed(lambda: worker().execute(ti, fresh_copy(task), session), adjust)
    finally:
        if not scheduler.authoring_dag_schedules():
            ti.task = scheduled_task
    pass_on_interruption(made.error)
    attempts.warn_of(made.callback_errors, f"task {key!r}")
    return made


def run_once(
    ti: Any,
    task: Any,
    *,
    session: Any = None,
    mark_success: bool = False,
    run_triggerer: bool = False,
    trigger_timeout: float = triggerer.DEFAULT_TRIGGER_TIMEOUT,
    **ignored: bool,
) -> Attempt | None:
    """Run the instance if its dependencies allow, and raise what the task raises."""
    __tracebackhide__ = True
    triggerer.check_timeout(trigger_timeout)
    session = session or database.session()
    session.commit()
    if ti.task is None:
        ti.task = runs.stored_dag(ti, session).get_task(ti.task_id)
    if not scheduler.admit(ti, session, mark_success=mark_success, **ignored):
        return None
    if mark_success:
        scheduler.mark_success(ti, session)
        return None
    made = attempt(ti, task, session)
    if run_triggerer and ti.state == "deferred":
        cause = triggerer.fire(ti, task, session, trigger_timeout)
        triggerer.call_back_if_ended(ti, task, session)
        if ti.state == "scheduled":
            made = attempt(ti, task, session)
        if cause is not None and made.error is not None:
            made.error.__cause__ = cause
    runs.refresh_held(ti, session)
    if made.error is not None:
        raise made.error
    return made


def run_task_instance(
    ti: Any,
    task: Any = None,
    *,
    ignore_depends_on_past: bool = False,
    ignore_task_deps: bool = False,
    ignore_ti_state: bool = False,
    mark_success: bool = False,
    run_triggerer: bool = False,
    trigger_timeout: float = triggerer.DEFAULT_TRIGGER_TIMEOUT,
    session: Any = None,
) -> Any:
    """Make one attempt if the instance's dependencies are met, and return it refreshed.

    The task's own exception is raised.
    """
    __tracebackhide__ = True
    run_once(
        ti,
        task or operator_of(ti),
        ignore_depends_on_past=ignore_depends_on_past,
        ignore_task_deps=ignore_task_deps,
        ignore_ti_state=ignore_ti_state,
        mark_success=mark_success,
        run_triggerer=run_triggerer,
        trigger_timeout=trigger_timeout,
        session=session,
    )
    return ti


def operator_of(ti: Any) -> Any:
    __tracebackhide__ = True
    dag = dags.authored.get(ti.dag_id)
    if dag is not None and ti.task_id in dag.task_dict:
        return dag.task_dict[ti.task_id]
    if dags.is_operator(getattr(ti, "task", None)):
        return ti.task
    raise TaskResolutionError(
        f"The database keeps no code for {ti.dag_id}.{ti.task_id}: pass its operator as `task`."
    )


def by_position(dag: Any, session: Any) -> Callable[[Any], tuple[int, int, int]]:
    """A sort key that puts upstream instances first, then earlier iterations, then lower map indexes."""
    ranks = {task.task_id: rank for rank, task in enumerate(dag.topological_sort())}

    def position(ti: Any) -> tuple[int, int, int]:
        place = coordinates_of(ti, session)
        return ranks.get(ti.task_id, len(ranks)), place.iteration or 0, place.map_index

    return position


def ordered_task_instances(dag_run: Any, dag: Any, *, session: Any = None) -> list[Any]:
    """A run's instances, upstream first and then by map index."""
    session = session or database.session()
    return sorted(runs.instances(dag_run, session), key=by_position(dag, session))
