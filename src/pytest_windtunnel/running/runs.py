"""Dating Dag runs, creating them and reading them back. `dag` is always the scheduler's kind."""

from __future__ import annotations

import enum
import functools
import warnings
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timezone
from typing import Any

from sqlalchemy import bindparam, select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm.attributes import set_committed_value

from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.version import AIRFLOW
from pytest_windtunnel.running import dags
from pytest_windtunnel.running.clock import aware, now

DEFAULT_DATE = datetime(2016, 1, 1, tzinfo=timezone.utc)


class UnsetType(enum.Enum):
    """The default of an argument for which None means something else."""

    UNSET = "UNSET"

    def __repr__(self) -> str:
        return "UNSET"


UNSET = UnsetType.UNSET


HAS_UNDATED_RUNS = AIRFLOW >= (3, 0)


def run_type(value: Any) -> Any:
    return names.DagRunType(value)


def interval(start: datetime, end: datetime) -> Any:
    return names.DataInterval(aware(start), aware(end))


def next_info(dag: Any, after: Any = None) -> Any:
    """What the timetable schedules first, or after the given run; None if nothing."""
    covered = None
    if after is not None and after.data_interval_start is not None:
        covered = interval(after.data_interval_start, after.data_interval_end)
    elif after is not None and after.logical_date is not None:
        covered = infer_interval(dag, aware(after.logical_date), manual=False)
    if AIRFLOW < (3, 2):
        return dag.next_dagrun_info(covered)
    last = after and names.DagRunInfo(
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
    """For the author's Dag too."""
    timetable = names.coerce_to_core_timetable(dag.timetable) if AIRFLOW >= (3, 2) else dag.timetable
    # Automated inference knows four kinds of timetable; all of them can infer a manual interval.
    with suppress(ValueError):
        if not manual and AIRFLOW >= (3, 1):
            return names.infer_automated_data_interval(timetable, logical_date)
        if not manual:
            return names.infer_interval_method(dag, logical_date)
    return timetable.infer_manual_data_interval(run_after=logical_date)


def generate_id(dag: Any, kind: Any, moment: datetime, covered: Any) -> str:
    date = {"run_after" if AIRFLOW >= (3, 0) else "logical_date": moment}
    return dag.timetable.generate_run_id(run_type=kind, data_interval=covered, **date)


def create(dag: Any, session: Any, **arguments: Any) -> Any:
    """Commit a run whose task instances carry their tasks."""
    __tracebackhide__ = True
    arguments["state"] = names.DagRunState(arguments.get("state") or "running")
    if AIRFLOW >= (3, 0):
        source = arguments.get("triggered_by") or "test"
        arguments["triggered_by"] = names.DagRunTriggeredByType(source)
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
    query = select(names.TaskInstance).filter_by(dag_id=bindparam("dag"), run_id=bindparam("run"))
    return query.execution_options(populate_existing=True)


def reload(run: Any, dag: Any, session: Any) -> tuple[Any, list[Any]]:
    """The run and its task instances as the database has them now."""
    tis = session.scalars(_reload_query(), {"dag": run.dag_id, "run": run.run_id}).unique().all()
    fresh = session.get(names.DagRun, run.id, populate_existing=not tis)  # Else it came joined.
    if fresh is None:
        raise ValueError(f"Run {run.run_id!r} of Dag {run.dag_id!r} is not in the database.")
    fresh.dag = dag
    set_committed_value(fresh, names.spelling("run_state_column"), names.DagRunState(fresh.state))
    for ti in tis:
        ti.task = dag.task_dict.get(ti.task_id)
    return fresh, list(tis)


def stored_dag(run: Any, session: Any) -> Any:
    return names.SerializedDagModel.get_dag(run.dag_id, session=session)


def scheduler_dag(run: Any, session: Any) -> Any:
    """The serialized Dag that the run was made from, else the stored one."""
    own = getattr(run, "dag", None)
    return stored_dag(run, session) if own is None or dags.is_dag(own) else own


def instances(run: Any, session: Any) -> list[Any]:
    query = select(names.TaskInstance).filter_by(dag_id=run.dag_id, run_id=run.run_id)
    return list(session.scalars(query).unique())


def stored_xcoms(run: Any, tis: list[Any], session: Any) -> list[dict[str, Any]]:
    """What each of these instances has pushed, by key and still encoded."""
    model = names.XComModel
    if AIRFLOW >= (3, 4):
        # Earlier tries keep their rows.
        owner_columns = [model.task_instance_id]
        owners: list[tuple[object, ...]] = [(ti.id,) for ti in tis]
    else:
        owner_columns = [model.task_id, model.map_index]
        owners = [(ti.task_id, ti.map_index) for ti in tis]
    query = select(model.key, model.value, *owner_columns).filter_by(dag_id=run.dag_id, run_id=run.run_id)
    pushed: defaultdict[tuple[object, ...], dict[str, Any]] = defaultdict(dict)
    for key, value, *owner in session.execute(query):
        pushed[tuple(owner)][key] = value
    return [pushed[owner] for owner in owners]


def refresh_held(ti: Any, session: Any) -> None:
    """A task can skip or fail its siblings, and the session would go on showing their old states."""
    for held in list(session):
        if isinstance(held, names.TaskInstance) and (held.dag_id, held.run_id) == (ti.dag_id, ti.run_id):
            held.refresh_from_db(session=session)


def expand(unexpanded: Any, task: Any, session: Any) -> None:
    """Turn the one row of a mapped task into its instances."""
    if AIRFLOW >= (3, 4):
        unexpanded.task = task
        unexpanded.expand_mapped_task(session=session)
    elif AIRFLOW >= (3, 0):
        names.TaskMap.expand_mapped_task(task, unexpanded.run_id, session=session)
    else:
        task.expand_mapped_task(unexpanded.run_id, session=session)
    session.commit()


def can_expand(task: Any, run: Any, session: Any) -> bool:
    """Expanding too early would mark the task upstream_failed."""
    done = {ti.task_id for ti in instances(run, session) if ti.state == "success"}
    groups = task.iter_mapped_task_groups()
    sources = [task, *groups] if hasattr(task, "partial_kwargs") else list(groups)
    needed = {op.task_id for source in sources for op in source.iter_mapped_dependencies()}
    return bool(sources) and needed <= done


def dag_start_date(arguments: dict[str, Any], test_module: Any) -> datetime | None:
    if "start_date" in arguments:  # Even None, which asks for a Dag without one.
        return arguments["start_date"]
    if from_defaults := (arguments.get("default_args") or {}).get("start_date"):
        return from_defaults
    from_module = getattr(test_module, "DEFAULT_DATE", None)
    return from_module if isinstance(from_module, datetime) else aware(DEFAULT_DATE)


def made_run(dag: Any, start_date: datetime | None, given: dict[str, Any]) -> dict[str, Any]:
    """`dag_maker`'s run: at the Dag's start, as Airflow's own fixture dates it."""
    run = _stated(given)
    kind = run["run_type"] = run_type(run.get("run_type", "manual"))
    if "logical_date" not in run:
        info = None if kind == "manual" else next_info(dag)
        fallback = {"logical_date": start_date or now()}
        run = (arguments_of(info) if info else fallback) | run
    _add_interval(dag, run)
    run.setdefault("start_date", start_date or now())
    if "run_id" not in run and given.get("run_type") is None:
        run["run_id"] = "test"
    elif "run_id" not in run:
        moment = run["logical_date"] or run.get("run_after") or now()
        run["run_id"] = generate_id(dag, kind, moment, run["data_interval"])
    return run


def current_run(dag: Any, run_id: str, given: dict[str, Any]) -> dict[str, Any]:
    """`run_dag`'s run: now, whatever its type, since the Dag's start may be years ago."""
    moment = now()
    run = {"run_id": run_id, "logical_date": moment, "start_date": moment} | _stated(given)
    run["run_type"] = run_type(run.get("run_type", "manual"))
    if HAS_UNDATED_RUNS:
        run.setdefault("run_after", moment)
    _add_interval(dag, run, as_manual="logical_date" not in _stated(given))
    return run


def merged(dag_run_kwargs: Mapping[str, Any] | None, direct: dict[str, Any]) -> dict[str, Any]:
    __tracebackhide__ = True
    if twice := sorted(direct.keys() & (dag_run_kwargs or {}).keys()):
        raise ValueError(f"{', '.join(twice)}: given both directly and in dag_run_kwargs.")
    return {**(dag_run_kwargs or {}), **direct}


def _stated(given: dict[str, Any]) -> dict[str, Any]:
    """Without the arguments left open. For two of them, None is an answer."""
    run = {
        name: value
        for name, value in given.items()
        if value is not UNSET and (value is not None or name in ("logical_date", "data_interval"))
    }
    if "execution_date" in run:
        if "logical_date" in run:
            raise TypeError("execution_date is the old name of logical_date: pass one of them.")
        if HAS_UNDATED_RUNS:
            message = "execution_date is deprecated; use logical_date."
            warnings.warn(message, DeprecationWarning, stacklevel=4)
        run["logical_date"] = run.pop("execution_date")
    return run


def _add_interval(dag: Any, run: dict[str, Any], *, as_manual: bool = False) -> None:
    date = run["logical_date"] = aware(run["logical_date"])
    if "data_interval" not in run:
        manual = as_manual or run["run_type"] == "manual"
        run["data_interval"] = date and infer_interval(dag, date, manual=manual)
    elif run["data_interval"] is not None:
        run["data_interval"] = interval(*run["data_interval"])
