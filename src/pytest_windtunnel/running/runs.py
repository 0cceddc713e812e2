"""Dating Dag runs, creating them and reading them back."""

from __future__ import annotations

import enum
import functools
import warnings
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timezone
from types import ModuleType

from sqlalchemy import bindparam, select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session
from sqlalchemy.orm.attributes import set_committed_value
from sqlalchemy.sql import Select

from pytest_windtunnel.compat import names, timetables
from pytest_windtunnel.compat.dag_protocols import Dag, DataInterval
from pytest_windtunnel.compat.run_protocols import (
    AirflowObject,
    Arguments,
    DagRun,
    SchedulerDag,
    TaskInstance,
)
from pytest_windtunnel.compat.version import AIRFLOW
from pytest_windtunnel.running import dags
from pytest_windtunnel.running.clock import aware, now

DEFAULT_DATE = datetime(2016, 1, 1, tzinfo=timezone.utc)
# For these arguments of a run, None is an answer. For the others it leaves the choice to us.
_MAY_BE_NONE = ("logical_date", "data_interval")


class UnsetType(enum.Enum):
    """The default of an argument for which None means something else."""

    UNSET = "UNSET"

    def __repr__(self) -> str:
        return "UNSET"


UNSET = UnsetType.UNSET


def interval(start: datetime, end: datetime | None) -> DataInterval:
    return names.DataInterval(aware(start), aware(end))


def next_info(dag: SchedulerDag, after: DagRun | None = None) -> AirflowObject | None:
    """What the timetable schedules first, or after the given run. None if it schedules nothing."""
    covered = None
    if after is not None:
        covered = _interval_of(dag, after)
    if AIRFLOW < (3, 2):
        return dag.next_dagrun_info(covered)
    last = None
    if after is not None:
        last = names.DagRunInfo(
            run_after=aware(after.run_after),
            data_interval=covered,
            partition_date=aware(getattr(after, "partition_date", None)),
            partition_key=after.partition_key,
        )
    return dag.next_dagrun_info(last_automated_run_info=last)


def _interval_of(dag: SchedulerDag, run: DagRun) -> DataInterval | None:
    if run.data_interval_start is not None:
        return interval(run.data_interval_start, run.data_interval_end)
    if run.logical_date is not None:
        return infer_interval(dag, aware(run.logical_date), manual=False)
    return None


def arguments_of(info: AirflowObject) -> Arguments:
    """The arguments of the run that a timetable's answer describes."""
    arguments = {"logical_date": info.logical_date, "data_interval": info.data_interval}
    if AIRFLOW >= (3, 2) and info.partition_key is not None:
        arguments["partition_key"] = info.partition_key
        arguments["partition_date"] = info.partition_date
        arguments["run_after"] = info.run_after
    return arguments


def infer_interval(dag: Dag | SchedulerDag, logical_date: datetime, *, manual: bool) -> DataInterval:
    """The data interval of a run on that date."""
    timetable: AirflowObject = dag.timetable
    if AIRFLOW >= (3, 2):
        timetable = names.coerce_to_core_timetable(timetable)
    if not manual:
        # Airflow infers a scheduled run's interval for four kinds of timetable, and a manual run's for all.
        with suppress(ValueError):
            if AIRFLOW >= (3, 1):
                return names.infer_automated_data_interval(timetable, logical_date)
            return names.infer_interval_method(dag, logical_date)
    return timetable.infer_manual_data_interval(run_after=logical_date)


def create(dag: SchedulerDag, session: Session, **arguments: object) -> DagRun:
    """Commit a run, with its task instances."""
    __tracebackhide__ = True
    arguments["state"] = names.DagRunState(arguments.get("state") or "running")
    if AIRFLOW >= (3, 0):
        _adapt_to_airflow_3(arguments)
    else:
        _adapt_to_airflow_2(arguments)
    try:
        run = dag.create_dagrun(session=session, **arguments)
    except IntegrityError as error:
        session.rollback()
        error.add_detail("Each run of a Dag needs its own run_id and its own logical_date")
        raise
    session.commit()
    return run


def give_tasks(run: DagRun, session: Session) -> None:
    """Give each instance of a new run its task, as Airflow's own fixture does for a test that goes on to use them."""
    for ti in run.task_instances:
        ti.refresh_from_task(run.dag.get_task(ti.task_id))
    session.commit()


def _adapt_to_airflow_3(arguments: Arguments) -> None:
    __tracebackhide__ = True
    source = arguments.get("triggered_by") or "test"
    arguments["triggered_by"] = names.DagRunTriggeredByType(source)
    if arguments.get("run_after") is not None:
        return
    if arguments["data_interval"]:
        arguments["run_after"] = arguments["data_interval"].end
    else:
        arguments["run_after"] = now()


def _adapt_to_airflow_2(arguments: Arguments) -> None:
    __tracebackhide__ = True
    if arguments.pop("run_after", None) is not None:
        raise ValueError("run_after needs Airflow 3; date the run with logical_date.")
    if arguments["logical_date"] is None:
        raise ValueError("logical_date=None needs Airflow 3, where a run may have no date.")
    arguments.pop("triggered_by", None)
    arguments["execution_date"] = arguments.pop("logical_date")
    arguments.setdefault("external_trigger", arguments["run_type"] == "manual")


@functools.cache
def _reload_query() -> Select:
    """The query for a run's instances. It runs twice in every pass, and building it costs as much as running it."""
    query = select(names.TaskInstance).filter_by(dag_id=bindparam("dag"), run_id=bindparam("run"))
    return query.execution_options(populate_existing=True)


def reload(run: DagRun, dag: SchedulerDag, session: Session) -> tuple[DagRun, list[TaskInstance]]:
    """The run and its task instances as the database has them now."""
    parameters = {"dag": run.dag_id, "run": run.run_id}
    tis = list(session.scalars(_reload_query(), parameters).unique())
    # The query has refreshed the run as well, if it found any instance to join it to.
    fresh = session.get(names.DagRun, run.id, populate_existing=not tis)
    if fresh is None:
        raise ValueError(f"Run {run.run_id!r} of Dag {run.dag_id!r} is not in the database.")
    fresh.dag = dag
    state = names.DagRunState(fresh.state)
    set_committed_value(fresh, names.spelling("run_state_column"), state)
    for ti in tis:
        ti.task = dag.task_dict.get(ti.task_id)
    return fresh, tis


def stored_dag(dag_id: str, session: Session) -> SchedulerDag:
    return names.SerializedDagModel.get_dag(dag_id, session=session)


def scheduler_dag(run: DagRun, session: Session) -> SchedulerDag:
    """The serialized Dag that the run was made from, or else the stored one."""
    own = getattr(run, "dag", None)
    if own is None or dags.is_dag(own):
        return stored_dag(run.dag_id, session)
    return own


def instances(run: DagRun, session: Session) -> list[TaskInstance]:
    query = select(names.TaskInstance).filter_by(dag_id=run.dag_id, run_id=run.run_id)
    return list(session.scalars(query).unique())


def stored_xcoms(run: DagRun, tis: list[TaskInstance], session: Session) -> list[dict[str, object]]:
    """What each of these instances has pushed, by key and still encoded."""
    model = names.XComModel
    owners: list[tuple[object, ...]]
    if AIRFLOW >= (3, 4):
        # Earlier tries keep their rows.
        owner_columns = [model.task_instance_id]
        owners = [(ti.id,) for ti in tis]
    else:
        owner_columns = [model.task_id, model.map_index]
        owners = [(ti.task_id, ti.map_index) for ti in tis]
    query = select(model.key, model.value, *owner_columns)
    query = query.filter_by(dag_id=run.dag_id, run_id=run.run_id)
    pushed: defaultdict[tuple[object, ...], dict[str, object]] = defaultdict(dict)
    for key, value, *owner in session.execute(query):
        pushed[tuple(owner)][key] = value
    return [pushed[owner] for owner in owners]


def refresh_held(ti: TaskInstance, session: Session) -> None:
    """Refresh the instances of this one's run that the session holds. A task can skip or fail its siblings."""
    for held in list(session):
        if not isinstance(held, names.TaskInstance):
            continue
        if held.dag_id == ti.dag_id and held.run_id == ti.run_id:
            held.refresh_from_db(session=session)


def expand(unexpanded: TaskInstance, task: AirflowObject, session: Session) -> None:
    """Turn the one row of a mapped task into its instances."""
    if AIRFLOW >= (3, 4):
        unexpanded.task = task
        unexpanded.expand_mapped_task(session=session)
    elif AIRFLOW >= (3, 0):
        names.TaskMap.expand_mapped_task(task, unexpanded.run_id, session=session)
    else:
        task.expand_mapped_task(unexpanded.run_id, session=session)
    session.commit()


def can_expand(task: AirflowObject, run: DagRun, session: Session) -> bool:
    """Whether all that the task is mapped over has succeeded. Expanding sooner would mark it upstream_failed."""
    expanders = list(task.iter_mapped_task_groups())
    if hasattr(task, "partial_kwargs"):
        expanders.append(task)
    if not expanders:
        return False
    succeeded = {ti.task_id for ti in instances(run, session) if ti.state == "success"}
    for expander in expanders:
        for source in expander.iter_mapped_dependencies():
            if source.task_id not in succeeded:
                return False
    return True


def dag_start_date(arguments: Arguments, test_module: ModuleType | None) -> datetime | None:
    """The start date of a Dag of `dag_maker`: as given, or from `default_args`, or the test module's `DEFAULT_DATE`."""
    if "start_date" in arguments:  # Even None, which asks for a Dag without one.
        return arguments["start_date"]
    default_args = arguments.get("default_args") or {}
    if default_args.get("start_date"):
        return default_args["start_date"]
    from_module = getattr(test_module, "DEFAULT_DATE", None)
    if isinstance(from_module, datetime):
        return from_module
    return aware(DEFAULT_DATE)


def made_run(dag: SchedulerDag, start_date: datetime | None, given: Arguments) -> Arguments:
    """The arguments of a run of `dag_maker`: at the Dag's start, as Airflow's own fixture dates it."""
    run = _stated(given)
    run["run_type"] = names.DagRunType(run.get("run_type", "manual"))
    if "logical_date" not in run:
        run = _first_dates(dag, run["run_type"], start_date) | run
    _add_interval(dag, run)
    run.setdefault("start_date", start_date or now())
    if given.get("run_type") is None:
        run.setdefault("run_id", "test")
    if "run_id" not in run:
        run["run_id"] = _generated_id(dag, run)
    return run


def _first_dates(dag: SchedulerDag, run_type: str, start_date: datetime | None) -> Arguments:
    if run_type != "manual":
        info = next_info(dag)
        if info:
            return arguments_of(info)
    return {"logical_date": start_date or now()}


def _generated_id(dag: SchedulerDag, run: Arguments) -> str:
    moment = run["logical_date"] or run.get("run_after") or now()
    arguments = {"run_type": run["run_type"], "data_interval": run["data_interval"]}
    if AIRFLOW >= (3, 0):
        arguments["run_after"] = moment
    else:
        arguments["logical_date"] = moment
    return dag.timetable.generate_run_id(**arguments)


def current_run(dag: SchedulerDag, run_id: str, given: Arguments) -> Arguments:
    """The arguments of a run of `run_dag`: now, whatever its type, since the Dag's start may be years ago."""
    moment = now()
    stated = _stated(given)
    run: Arguments = {"run_id": run_id, "logical_date": moment, "start_date": moment}
    run.update(stated)
    run["run_type"] = names.DagRunType(run.get("run_type", "manual"))
    if AIRFLOW >= (3, 0):
        run.setdefault("run_after", moment)
    _add_interval(dag, run, as_manual="logical_date" not in stated)
    return run


def scheduled_run(dag: SchedulerDag, info: AirflowObject, given: Arguments) -> Arguments:
    """The arguments with which the scheduler creates the run that a timetable's answer describes."""
    __tracebackhide__ = True
    run = arguments_of(info)
    run["run_type"] = names.DagRunType.SCHEDULED
    stated = _stated(given)
    chosen = sorted(stated.keys() & {*run, "run_after"})
    if chosen:
        raise ValueError(f"The schedule gives a scheduled run its {', '.join(chosen)}: leave that out.")
    if AIRFLOW >= (3, 0):
        run["run_after"] = info.run_after
        run["triggered_by"] = "timetable"
    run["run_id"] = timetables.scheduled_run_id(dag, info)
    run["start_date"] = now()
    return run | stated


def merged(dag_run_kwargs: Mapping[str, object] | None, direct: Arguments) -> Arguments:
    """The arguments of a run, from `dag_run_kwargs` and from those that a fixture takes by name."""
    __tracebackhide__ = True
    arguments = dict(dag_run_kwargs or {})
    twice = sorted(direct.keys() & arguments.keys())
    if twice:
        raise ValueError(f"{', '.join(twice)}: given both directly and in dag_run_kwargs.")
    return arguments | direct


def _stated(given: Arguments) -> Arguments:
    """The arguments that the test has not left open, under their present names."""
    run = {}
    for name, value in given.items():
        if value is UNSET:
            continue
        if value is not None or name in _MAY_BE_NONE:
            run[name] = value
    if "execution_date" not in run:
        return run
    if "logical_date" in run:
        raise TypeError("execution_date is the old name of logical_date: pass one of them.")
    if AIRFLOW >= (3, 0):
        warnings.warn("execution_date is deprecated; use logical_date.", DeprecationWarning, stacklevel=4)
    run["logical_date"] = run.pop("execution_date")
    return run


def _add_interval(dag: SchedulerDag, run: Arguments, *, as_manual: bool = False) -> None:
    date = aware(run["logical_date"])
    run["logical_date"] = date
    if run.get("data_interval") is not None:
        run["data_interval"] = interval(*run["data_interval"])
    elif "data_interval" in run or date is None:
        run["data_interval"] = None
    else:
        manual = as_manual or run["run_type"] == "manual"
        run["data_interval"] = infer_interval(dag, date, manual=manual)
