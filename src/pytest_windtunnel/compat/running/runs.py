"""Creating Dag runs and reading them back. `dag` is always the scheduler's kind."""

from __future__ import annotations

import functools
from datetime import datetime
from typing import Any

from airflow.models import dag as dag_module
from airflow.models.dagrun import DagRun
from airflow.models.taskinstance import TaskInstance
from airflow.timetables.base import DagRunInfo, DataInterval
from airflow.utils import types
from airflow.utils.state import DagRunState
from sqlalchemy import bindparam, select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm.attributes import set_committed_value

from pytest_windtunnel.compat.running.clock import aware, now
from pytest_windtunnel.compat.running.dags import is_dag
from pytest_windtunnel.compat.version import AIRFLOW

HAS_UNDATED_RUNS = AIRFLOW >= (3, 0)


def run_type(value: Any) -> Any:
    return types.DagRunType(value)


def interval(start: datetime, end: datetime) -> Any:
    return DataInterval(aware(start), aware(end))


def next_info(dag: Any, after: Any = None) -> Any:
    """What the timetable schedules first, or after the given run; None if nothing."""
    covered = None
    if after is not None and after.data_interval_start is not None:
        covered = interval(after.data_interval_start, after.data_interval_end)
    elif after is not None and after.logical_date is not None:
        covered = infer_interval(dag, aware(after.logical_date), manual=False)
    if AIRFLOW < (3, 2):
        return dag.next_dagrun_info(covered)
    last = after and DagRunInfo(
        run_after=aware(after.run_after),
        data_interval=covered,
        partition_date=aware(getattr(after, "partition_date", None)),
        partition_key=after.partition_key,
    )
    return dag.next_dagrun_info(last_automated_run_info=last)


def arguments_of(info: Any) -> dict[str, Any]:
    """The run that a timetable's answer describes."""
    arguments = {"logical_date": info.logical_date, "data_interval": info.data_interval}
    if AIRFLOW >= (3, 2) and info.partition_key is not None:
        arguments |= {"partition_key": info.partition_key, "partition_date": info.partition_date}
        arguments["run_after"] = info.run_after
    return arguments


def infer_interval(dag: Any, logical_date: datetime, *, manual: bool) -> Any:
    if not manual:
        try:
            if AIRFLOW >= (3, 1):
                return dag_module.infer_automated_data_interval(dag.timetable, logical_date)
            return dag.infer_automated_data_interval(logical_date)
        except ValueError:
            pass  # It knows four kinds of timetable; all of them can infer a manual interval.
    return dag.timetable.infer_manual_data_interval(run_after=logical_date)


def generate_id(dag: Any, kind: Any, moment: datetime, covered: Any) -> str:
    date = {"run_after" if AIRFLOW >= (3, 0) else "logical_date": moment}
    return dag.timetable.generate_run_id(run_type=kind, data_interval=covered, **date)


def create(dag: Any, session: Any, **arguments: Any) -> Any:
    """Commit a run whose task instances carry their tasks."""
    __tracebackhide__ = True
    arguments["state"] = DagRunState(arguments.get("state") or "running")
    if AIRFLOW >= (3, 0):
        source = arguments.get("triggered_by") or "test"
        arguments["triggered_by"] = types.DagRunTriggeredByType(source)
        covered = arguments["data_interval"]
        if arguments.get("run_after") is None:
            arguments["run_after"] = covered.end if covered else now()
    else:
        if arguments.pop("run_after", None) is not None:
            raise ValueError("run_after needs Airflow 3; date the run with logical_date.")
        if arguments["logical_date"] is None:
            raise ValueError("logical_date=None needs Airflow 3, where a run may have no date.")
        arguments.pop("triggered_by", None)
        arguments["execution_date"] = arguments.pop("logical_date")
        arguments.setdefault("external_trigger", arguments["run_type"] == "manual")
    try:
        run = dag.create_dagrun(session=session, **arguments)
    except IntegrityError as error:
        session.rollback()
        error.add_detail("Each run of a Dag needs its own run_id and its own logical_date")
        raise
    session.commit()
    for ti in run.task_instances:
        ti.refresh_from_task(dag.get_task(ti.task_id))
    session.commit()
    return run


@functools.cache
def _reload_query() -> Any:
    """Built once: it runs twice in every pass, and building costs as much as running."""
    query = select(TaskInstance).filter_by(dag_id=bindparam("dag"), run_id=bindparam("run"))
    return query.execution_options(populate_existing=True)


def reload(run: Any, dag: Any, session: Any) -> tuple[Any, list[Any]]:
    """The run and its task instances as the database has them now."""
    tis = session.scalars(_reload_query(), {"dag": run.dag_id, "run": run.run_id}).unique().all()
    fresh = session.get(DagRun, run.id, populate_existing=not tis)  # Else it came joined.
    if fresh is None:
        raise ValueError(f"Run {run.run_id!r} of Dag {run.dag_id!r} is not in the database.")
    fresh.dag = dag
    set_committed_value(fresh, "_state", DagRunState(fresh.state))
    for ti in tis:
        ti.task = dag.task_dict.get(ti.task_id)
    return fresh, list(tis)


def stored_dag(run: Any, session: Any) -> Any:
    from airflow.models.serialized_dag import SerializedDagModel

    return SerializedDagModel.get_dag(run.dag_id, session=session)


def scheduler_dag(run: Any, session: Any) -> Any:
    """The serialized Dag that the run was made from, else the stored one."""
    own = getattr(run, "dag", None)
    return stored_dag(run, session) if own is None or is_dag(own) else own


def instances(run: Any, session: Any) -> list[Any]:
    query = select(TaskInstance).filter_by(dag_id=run.dag_id, run_id=run.run_id)
    return list(session.scalars(query).unique())


def refresh_held(ti: Any, session: Any) -> None:
    """A task can skip or fail its siblings, and the session would go on showing their old states."""
    for held in list(session):
        if isinstance(held, TaskInstance) and (held.dag_id, held.run_id) == (ti.dag_id, ti.run_id):
            held.refresh_from_db(session=session)


def expand(task: Any, run: Any, session: Any) -> None:
    """Turn a mapped task's placeholder into its instances, if its input is there yet."""
    if AIRFLOW >= (3, 0):
        from airflow.models.taskmap import TaskMap

        TaskMap.expand_mapped_task(task, run.run_id, session=session)
    else:
        task.expand_mapped_task(run.run_id, session=session)
    session.commit()


def can_expand(task: Any, run: Any, session: Any) -> bool:
    """Expanding too early would mark the task upstream_failed."""
    done = {ti.task_id for ti in instances(run, session) if ti.state == "success"}
    groups = task.iter_mapped_task_groups()
    sources = [task, *groups] if hasattr(task, "partial_kwargs") else list(groups)
    needed = {op.task_id for source in sources for op in source.iter_mapped_dependencies()}
    return bool(sources) and needed <= done
