"""What starts a Dag's runs, and which dates they get."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.operators import lineage
from pytest_windtunnel.compat.version import AIRFLOW

_BY_ASSETS = {"AssetTriggeredTimetable", "DatasetTriggeredTimetable"}
_BY_EITHER = {"AssetOrTimeSchedule", "DatasetOrTimeSchedule"}
_NEVER_DATED = {"AssetTriggeredTimetable", "PartitionedAssetTimetable", "CronPartitionTimetable"}
# What a Dag that names no schedule gets.
DEFAULT_SCHEDULE = None if AIRFLOW >= (3, 0) else timedelta(days=1)


def _builtin_name(timetable: Any) -> str:
    """Empty for a timetable of the user's, which may do anything."""
    return type(timetable).__name__ if type(timetable).__module__.startswith("airflow.") else ""


def _setting(timetable: Any, name: str) -> Any:
    return getattr(timetable, f"_{name}", None) or getattr(timetable, name, None)


def schedule_of(dag: Any) -> Any:
    return dag.schedule if AIRFLOW >= (3, 0) else dag.schedule_interval


def schedule_text(dag: Any) -> str | None:
    """The cron text, the interval, or the timetable's class name."""
    given = schedule_of(dag)
    if given is None or isinstance(given, str | timedelta):
        return None if given is None else str(given)
    cron = _setting(dag.timetable, "expression")
    return cron if isinstance(cron, str) else type(dag.timetable).__name__


def waits_for_assets(dag: Any) -> bool:
    return not _BY_ASSETS.isdisjoint(lineage(type(dag.timetable)))


def is_held_for_assets(dag: Any) -> bool:
    """Whether its runs go by time, and each starts only once its assets have been updated too."""
    return AIRFLOW >= (3, 4) and bool(dag.timetable.asset_gated)


def runs_unasked(dag: Any) -> bool:
    """Whether it has runs that nobody gives a conf."""
    return bool(dag.timetable.can_be_scheduled) or waits_for_assets(dag)


def runs_by_time(dag: Any) -> bool:
    either = not _BY_EITHER.isdisjoint(lineage(type(dag.timetable)))
    return either or (bool(dag.timetable.can_be_scheduled) and not waits_for_assets(dag))


def undated_runs(dag: Any) -> str | None:
    """Which of the runs that Airflow starts have no logical date: "all", "some" or None."""
    name = _builtin_name(dag.timetable) if AIRFLOW >= (3, 0) else ""
    return "all" if name in _NEVER_DATED else "some" if name in _BY_EITHER else None


def logical_dates(dag: Any) -> list[dict[str, Any]] | None:
    """The series of dates that its scheduled runs get, if these do not depend on when it is switched on."""
    timetable = dag.timetable.timetable if _builtin_name(dag.timetable) in _BY_EITHER else dag.timetable
    name = _builtin_name(timetable)
    if name in ("DeltaDataIntervalTimetable", "DeltaTriggerTimetable"):
        return _steps(dag, _setting(timetable, "delta"), _setting(timetable, "interval") or timedelta())
    if name not in ("CronTriggerTimetable", "CronDataIntervalTimetable", "MultipleCronTriggerTimetable"):
        return None
    series = []
    for part in _setting(timetable, "timetables") or [timetable]:
        expression, zone = _setting(part, "expression"), _setting(part, "timezone")
        interval = _setting(part, "interval") or timedelta()
        if not isinstance(interval, timedelta):
            return None
        cron = names.cron_presets.get(expression, expression)
        series.append(
            {"cron": cron, "zone": getattr(zone, "name", str(zone)), "back": interval.total_seconds()}
        )
    return series


def _steps(dag: Any, delta: Any, back: Any) -> list[dict[str, Any]] | None:
    start = min(filter(None, (dated.start_date for dated in (dag, *dag.tasks))), default=None)
    if start and dag.catchup and type(delta) is type(back) is timedelta and dag.timezone.name == "UTC":
        return [{"every": delta.total_seconds(), "from": (start - back).timestamp()}]
    return None


def asset_conditions(dag: Any) -> list[Any]:
    if not waits_for_assets(dag) and not is_held_for_assets(dag):
        return []
    return [dag.timetable.asset_condition if AIRFLOW >= (3, 0) else dag.timetable.dataset_condition]


def assets(things: Any) -> Iterator[Any]:
    """The assets, references and aliases among inlets, outlets or conditions."""
    for thing in things or ():
        kinds = lineage(type(thing))
        if kinds & {"Asset", "Dataset", "AssetRef"} or is_alias(thing):
            yield thing
        elif kinds & {"MultiAssetDefinition"}:
            yield from assets(thing.iter_outlets())
        elif kinds:
            yield from assets(getattr(thing, "objects", ()))


def is_alias(asset: Any) -> bool:
    return bool(lineage(type(asset)) & {"AssetAlias", "DatasetAlias", names.spelling("AliasCondition")})


def is_reference(asset: Any) -> bool:
    """It has only a name or a URI, and stands for whichever asset has that."""
    return "AssetRef" in lineage(type(asset))


def first_run(scheduler_dag: Any, **restrictions: Any) -> Any:
    """Asks the timetable itself, because the Dag's own method swallows exceptions."""
    timetable, restriction = (
        scheduler_dag.timetable,
        names.read(scheduler_dag, "time_restriction")._replace(**restrictions),
    )
    if hasattr(timetable, "next_dagrun_info_v2"):
        return timetable.next_dagrun_info_v2(last_dagrun_info=None, restriction=restriction)
    return timetable.next_dagrun_info(last_automated_data_interval=None, restriction=restriction)


def next_run(scheduler_dag: Any) -> Any:
    """The run that a schedule which has caught up starts next, if it has a logical date."""
    try:
        info = first_run(scheduler_dag, catchup=False) if runs_by_time(scheduler_dag) else None
    except Exception:
        return None  # The schedule check's finding.
    return info if info and info.data_interval else None


def has_any_run(scheduler_dag: Any) -> bool:
    """Whether a run falls between its start and end, even if it was switched on in time."""
    restriction = names.read(scheduler_dag, "time_restriction")
    is_regular = _builtin_name(scheduler_dag.timetable).startswith(("Cron", "Delta"))
    is_bounded = restriction.earliest and restriction.latest
    return not (is_bounded and is_regular) or bool(first_run(scheduler_dag, catchup=True))
