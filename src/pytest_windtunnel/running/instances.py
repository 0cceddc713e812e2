"""Running one stored task instance."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pytest_windtunnel.compat import running as airflow
from pytest_windtunnel.compat.running.records import Attempt, TaskResolutionError
from pytest_windtunnel.running import triggers, warmup, workspace
from pytest_windtunnel.running.containment import contained, fresh_copy


def attempt(ti: Any, task: Any, session: Any) -> Attempt:
    __tracebackhide__ = True
    warmup.load(*warmup.TO_RUN_DAGS)
    scheduled_task = ti.task
    try:
        with contained(task):
            return airflow.worker.execute(ti, fresh_copy(task), session)
    finally:
        if not airflow.scheduler.authoring_dag_schedules():
            ti.task = scheduled_task


def run_once(
    ti: Any,
    task: Any,
    *,
    session: Any = None,
    mark_success: bool = False,
    run_triggerer: bool = False,
    trigger_timeout: float = triggers.DEFAULT_TRIGGER_TIMEOUT,
    **ignored: bool,
) -> Attempt | None:
    """Run the instance if its dependencies allow, and raise what the task raises."""
    __tracebackhide__ = True
    triggers.check_timeout(trigger_timeout)
    session = session or airflow.orm.session()
    session.commit()
    if ti.task is None:
        ti.task = airflow.runs.stored_dag(ti, session).get_task(ti.task_id)
    if not airflow.scheduler.admit(ti, session, mark_success=mark_success, **ignored):
        return None
    if mark_success:
        airflow.scheduler.mark_success(ti, session)
        return None
    made = attempt(ti, task, session)
    if run_triggerer and ti.state == "deferred":
        cause = triggers.fire(ti, task, session, trigger_timeout)
        if ti.state == "scheduled":
            made = attempt(ti, task, session)
        if cause is not None and made.error is not None:
            made.error.__cause__ = cause
    airflow.runs.refresh_held(ti, session)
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
    trigger_timeout: float = triggers.DEFAULT_TRIGGER_TIMEOUT,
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
    dag = workspace.authored.get(ti.dag_id)
    if dag is not None and ti.task_id in dag.task_dict:
        return dag.task_dict[ti.task_id]
    if airflow.dags.is_operator(getattr(ti, "task", None)):
        return ti.task
    raise TaskResolutionError(
        f"The database keeps no code for {ti.dag_id}.{ti.task_id}: pass its operator as `task`."
    )


def by_position(dag: Any) -> Callable[[Any], tuple[int, int]]:
    """A sort key that puts upstream instances first, then lower map indexes."""
    places = {task.task_id: place for place, task in enumerate(dag.topological_sort())}
    return lambda ti: (places.get(ti.task_id, len(places)), ti.map_index)


def ordered_task_instances(dag_run: Any, dag: Any, *, session: Any = None) -> list[Any]:
    """A run's instances, upstream first and then by map index."""
    found = airflow.runs.instances(dag_run, session or airflow.orm.session())
    return sorted(found, key=by_position(dag))
