"""What starts a Dag's runs, and which dates they get."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from typing import Any

from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.dag_protocols import Dag
from pytest_windtunnel.compat.operators import definer, lineage
from pytest_windtunnel.compat.version import AIRFLOW

_BY_ASSETS = {"AssetTriggeredTimetable", "DatasetTriggeredTimetable"}
_BY_ASSETS_OR_TIME = {"AssetOrTimeSchedule", "DatasetOrTimeSchedule"}
_NEVER_DATED = {"AssetTriggeredTimetable", "PartitionedAssetTimetable", "CronPartitionTimetable"}
_BY_FIXED_STEP = {"DeltaDataIntervalTimetable", "DeltaTriggerTimetable"}
_BY_CRON = {"CronTriggerTimetable", "CronDataIntervalTimetable", "MultipleCronTriggerTimetable"}
# More than the days of a year, so that a daily schedule meets each holiday.
_RUNS_COMPARED = 400
# What a Dag that names no schedule gets.
DEFAULT_SCHEDULE: timedelta | None = None
if AIRFLOW < (3, 0):
    DEFAULT_SCHEDULE = timedelta(days=1)


def _builtin_name(timetable: object) -> str:
    """The name of the timetable's class. It is empty for a timetable of the user's, which may do anything."""
    kind = type(timetable)
    if kind.__module__.startswith("airflow."):
        return kind.__name__
    return ""


def _setting(timetable: object, name: str) -> Any:
    """An argument of one of Airflow's timetables. The task SDK's show it, and the scheduler's keep it private."""
    if type(timetable).__module__.startswith("airflow.sdk."):
        return getattr(timetable, name)
    return names.read(timetable, f"timetable_{name}")


def _look_back(timetable: object) -> object:
    """How far before the time of a run its logical date lies, beyond what the schedule itself says."""
    if _builtin_name(timetable).endswith("TriggerTimetable"):
        return _setting(timetable, "interval")
    return timedelta()


def by_time(timetable: Any) -> Any:
    """The part of a timetable that goes by the clock, which for most is the whole."""
    if _builtin_name(timetable) in _BY_ASSETS_OR_TIME:
        return timetable.timetable
    return timetable


def _cron_parts(timetable: object) -> list[object]:
    """The timetables with one cron text each that make up one of Airflow's. Any other kind has none."""
    name = _builtin_name(timetable)
    if name == "MultipleCronTriggerTimetable":
        return _setting(timetable, "timetables")
    if name and "CronMixin" in lineage(type(timetable)):
        return [timetable]
    return []


def cron_texts(dag: Dag) -> list[str]:
    """The cron texts that start the Dag's runs."""
    return [_setting(part, "expression") for part in _cron_parts(by_time(dag.timetable))]


def schedule_of(dag: Dag) -> Any:
    """The Dag's `schedule` argument."""
    if AIRFLOW >= (3, 0):
        return dag.schedule  # type: ignore[attr-defined]
    return dag.schedule_interval  # type: ignore[attr-defined]


def schedule_text(dag: Dag) -> str | None:
    """The Dag's cron text, its interval, or the name of its timetable's class. None if it has no schedule."""
    schedule = schedule_of(dag)
    if schedule is None:
        return None
    if isinstance(schedule, str | timedelta):
        return str(schedule)
    # A subclass of the user's need not have set it.
    for name in ("expression", names.spelling("timetable_expression")):
        cron = getattr(dag.timetable, name, None)
        if isinstance(cron, str):
            return cron
    return type(dag.timetable).__name__


def names_its_own_runs(dag: Dag) -> bool:
    """Whether the ids of its runs come from a timetable that is not Airflow's."""
    owner = definer(type(dag.timetable), "generate_run_id")
    return owner is not None and not owner.__module__.startswith("airflow.")


def waits_for_assets(dag: Dag) -> bool:
    """Whether updates of assets start runs of the Dag."""
    return not _BY_ASSETS.isdisjoint(lineage(type(dag.timetable)))


def is_held_for_assets(dag: Dag) -> bool:
    """Whether the Dag's runs go by time, and each starts only once its assets have been updated too."""
    return AIRFLOW >= (3, 4) and bool(getattr(dag.timetable, "asset_gated", False))


def runs_unasked(dag: Dag) -> bool:
    """Whether the Dag has runs that nobody gives a conf."""
    return bool(dag.timetable.can_be_scheduled) or waits_for_assets(dag)


def runs_by_time(dag: Dag) -> bool:
    """Whether the clock starts runs of the Dag."""
    if not _BY_ASSETS_OR_TIME.isdisjoint(lineage(type(dag.timetable))):
        return True
    return bool(dag.timetable.can_be_scheduled) and not waits_for_assets(dag)


def undated_runs(dag: Dag) -> str | None:
    """Which of the runs that Airflow starts have no logical date: "all", "some" or None."""
    if AIRFLOW < (3, 0):
        return None
    name = _builtin_name(dag.timetable)
    if name in _NEVER_DATED:
        return "all"
    if name in _BY_ASSETS_OR_TIME:
        return "some"
    return None


def logical_dates(dag: Dag) -> list[dict[str, Any]] | None:
    """The series of dates that the Dag's scheduled runs get, if these do not depend on when it is switched on."""
    timetable = by_time(dag.timetable)
    if _builtin_name(timetable) in _BY_FIXED_STEP:
        return _series_of_steps(dag, timetable)
    if _builtin_name(timetable) in _BY_CRON:
        return _series_of_crons(timetable)
    return None


def _series_of_crons(timetable: object) -> list[dict[str, Any]] | None:
    """For each cron text: its zone, and how many seconds back from each tick the logical date lies."""
    series = []
    for part in _cron_parts(timetable):
        interval = _look_back(part)
        if not isinstance(interval, timedelta):
            return None
        expression = _setting(part, "expression")
        cron = names.cron_presets.get(expression, expression)
        zone = _setting(part, "timezone")
        zone_name = getattr(zone, "name", str(zone))
        series.append({"cron": cron, "zone": zone_name, "back": interval.total_seconds()})
    return series


def _series_of_steps(dag: Dag, timetable: object) -> list[dict[str, Any]] | None:
    """The step and the first date. Only with catchup, and without daylight saving, are the dates fixed by those."""
    step = _setting(timetable, "delta")
    interval = _look_back(timetable)
    if type(step) is not timedelta or type(interval) is not timedelta:
        return None
    start_dates = [dag.start_date, *(task.start_date for task in dag.tasks)]
    start = min((date for date in start_dates if date), default=None)
    if start is None or not dag.catchup or getattr(dag.timezone, "name", None) != "UTC":
        return None
    return [{"every": step.total_seconds(), "from": (start - interval).timestamp()}]


def asset_conditions(dag: Dag) -> list[Any]:
    """The condition on assets that the Dag waits for, in a list that is empty if it has none."""
    if not waits_for_assets(dag) and not is_held_for_assets(dag):
        return []
    if AIRFLOW >= (3, 0):
        return [dag.timetable.asset_condition]  # type: ignore[attr-defined]
    return [dag.timetable.dataset_condition]  # type: ignore[attr-defined]


def assets(things: Iterable[Any] | None) -> Iterator[Any]:
    """The assets, references and aliases among inlets, outlets or conditions."""
    for thing in things or ():
        kinds = lineage(type(thing))
        if kinds & {"Asset", "Dataset", "AssetRef"} or is_alias(thing):
            yield thing
        elif "MultiAssetDefinition" in kinds:
            yield from assets(thing.iter_outlets())
        elif kinds:
            yield from assets(getattr(thing, "objects", ()))


def is_alias(asset: object) -> bool:
    """Whether it stands for assets that a task names only as it runs."""
    kinds = {"AssetAlias", "DatasetAlias", names.spelling("AliasCondition")}
    return not kinds.isdisjoint(lineage(type(asset)))


def is_reference(asset: object) -> bool:
    """Whether it has only a name or a URI, and stands for whichever asset has that."""
    return "AssetRef" in lineage(type(asset))


def first_run(scheduler_dag: Any, **restrictions: object) -> Any:
    """The first run that the timetable schedules, or None. The Dag's own method would swallow an exception."""
    timetable = scheduler_dag.timetable
    restriction = names.read(scheduler_dag, "time_restriction")._replace(**restrictions)
    if hasattr(timetable, "next_dagrun_info_v2"):
        return timetable.next_dagrun_info_v2(last_dagrun_info=None, restriction=restriction)
    return timetable.next_dagrun_info(last_automated_data_interval=None, restriction=restriction)


def give_different_runs(one: Any, other: Any, scheduler_dag: Any) -> bool:
    """Whether two timetables differ in their first runs from the Dag's start. An error of only one counts too."""
    restriction = names.read(scheduler_dag, "time_restriction")._replace(catchup=True)
    runs = _first_runs(one, restriction)
    # One that reads the clock differs even from itself.
    return runs != _first_runs(other, restriction) and runs == _first_runs(one, restriction)


def _first_runs(timetable: Any, restriction: object) -> list[object]:
    runs: list[object] = []
    interval = None
    for _ in range(_RUNS_COMPARED):
        try:
            run = timetable.next_dagrun_info(last_automated_data_interval=interval, restriction=restriction)
        except Exception as error:
            return [*runs, type(error).__name__]
        if run is None:
            break
        runs.append(run)
        interval = run.data_interval
    return runs


def next_run(scheduler_dag: Dag) -> Any:
    """The run that a schedule which has caught up starts next. None if there is none, or it has no logical date."""
    try:
        if not runs_by_time(scheduler_dag):
            return None
        run = first_run(scheduler_dag, catchup=False)
    except Exception:
        return None  # `test_schedule_sanity` reports it.
    if run and run.data_interval:
        return run
    return None


def has_any_run(scheduler_dag: Dag) -> bool:
    """Whether a run may fall between the Dag's start and end dates, had it been switched on in time."""
    restriction = names.read(scheduler_dag, "time_restriction")
    is_bounded = restriction.earliest and restriction.latest
    is_regular = _builtin_name(scheduler_dag.timetable).startswith(("Cron", "Delta"))
    if not is_bounded or not is_regular:
        return True
    return bool(first_run(scheduler_dag, catchup=True))


def scheduled_run_id(scheduler_dag: Any, run: Any) -> str:
    """The id that the scheduler gives the run which a timetable's answer describes."""
    parts = {"run_type": names.DagRunType.SCHEDULED, "data_interval": run.data_interval}
    date = date_in_run_id(run.logical_date, run.run_after)
    if AIRFLOW >= (3, 0):
        parts["run_after"] = date
    else:
        parts["logical_date"] = date
    if AIRFLOW >= (3, 2):
        parts["partition_key"] = run.partition_key
    return scheduler_dag.timetable.generate_run_id(**parts)


def date_in_run_id(logical_date: datetime, run_after: datetime) -> datetime:
    """The one of a scheduled run's dates by which the scheduler names it."""
    if AIRFLOW >= (3, 2):
        return run_after
    return logical_date
