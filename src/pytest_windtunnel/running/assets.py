"""Runs that assets start, and the events that they get. Airflow 2 calls an asset a dataset."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from sqlalchemy import delete, or_, select

from pytest_windtunnel.compat import names, timetables
from pytest_windtunnel.compat.version import AIRFLOW

_ASSET = "asset" if AIRFLOW >= (3, 0) else "dataset"
RUN_TYPE = f"{_ASSET}_triggered"
AssetEvents = Mapping[Any, Any]
# What some assets are known by: pairs of "name", "uri" or "alias" and its text.
Labels = set[tuple[str, str]]


def labels(assets: Iterable[Any]) -> Labels:
    found: Labels = set()
    for asset in assets:
        if timetables.is_alias(asset):
            found.add(("alias", asset.name))
        else:
            found |= {(kind, str(text)) for kind in ("name", "uri") if (text := getattr(asset, kind, None))}
    return found


def awaited(dag: Any) -> Labels:
    return labels(timetables.assets(timetables.asset_conditions(dag)))


def has_alias(some: Labels) -> bool:
    return any(kind == "alias" for kind, _ in some)


def run_defaults(dag: Any, given: Mapping[str, Any], *, has_events: bool = False) -> dict[str, Any]:
    """What makes a run one that assets started, if the Dag has no others or the test asks for one. Else nothing."""
    if timetables.is_held_for_assets(dag):
        return {}
    has_no_others = timetables.waits_for_assets(dag) and not timetables.runs_by_time(dag)
    if (given.get("run_type") or (RUN_TYPE if has_events or has_no_others else None)) != RUN_TYPE:
        return {}
    is_dated = AIRFLOW < (3, 0) or "execution_date" in given
    return {"run_type": RUN_TYPE} | ({} if is_dated else {"logical_date": None})


def new_events(dag: Any, given: AssetEvents, session: Any) -> list[Any]:
    """From `{asset: extra}`, or a list of extras for several events. An asset may be given by its name or URI."""
    __tracebackhide__ = True
    wanted = awaited(dag)
    known = {text for kind, text in wanted if kind != "alias"}
    events = []
    for asset, extras in given.items():
        uri = asset if isinstance(asset, str) else getattr(asset, "uri", None)
        name = getattr(asset, "name", uri)
        # Through an alias, any asset may start it.
        if not uri or not (known & {name, uri} or has_alias(wanted)):
            waits = f"it waits for {', '.join(sorted(known))}" if known else "no asset starts it"
            raise ValueError(
                f"asset_events: Dag {dag.dag_id!r} does not wait for {name or asset!r}; {waits}."
            )
        row = _asset_row(name, uri, session)
        for extra in extras if isinstance(extras, list) else [extras]:
            if not isinstance(extra, Mapping | None):
                raise TypeError(
                    f"asset_events: the extra of {name!r} must be a dict, not {type(extra).__name__}."
                )
            events.append(names.AssetEvent(**{f"{_ASSET}_id": row.id}, extra=dict(extra or {})))
    session.add_all(events)
    session.commit()
    return events


def _asset_row(name: Any, uri: str, session: Any) -> Any:
    model = names.AssetModel
    columns = {"name": name, "uri": uri} if AIRFLOW >= (3, 0) else {"uri": uri}
    row = session.scalar(select(model).where(or_(*(getattr(model, key) == columns[key] for key in columns))))
    if row is None:
        session.add(row := model(**columns))
        session.flush()
    return row


def unconsumed_events(dag: Any, session: Any) -> list[Any]:
    """Those that the test's earlier runs sent for the Dag's assets, also from before the Dag was stored."""
    wanted, event = awaited(dag), names.AssetEvent
    fresh = select(event).where(~event.created_dagruns.any(dag_id=dag.dag_id)).order_by(event.id)

    def is_awaited(row: Any) -> bool:
        aliases = {("alias", alias.name) for alias in row.source_aliases}
        return bool(wanted & (labels([getattr(row, _ASSET)]) | aliases))

    return list(filter(is_awaited, session.scalars(fresh).unique()))


def events_by_run(dag: Any, session: Any) -> list[list[Any]]:
    """The Dag's unconsumed events, grouped as the scheduler groups them. From 3.4 each may get a run of its own."""
    if timetables.is_held_for_assets(dag):
        return []
    events = unconsumed_events(dag, session)
    if AIRFLOW < (3, 4) or not events:
        return [events]
    timetable = names.coerce_to_core_timetable(dag.timetable)
    latest = max(event.timestamp for event in events)
    return [list(group) for _, group in timetable.group_asset_events(events, latest)]


def consume(run: Any, events: list[Any], session: Any) -> None:
    for event in events:
        getattr(run, f"consumed_{_ASSET}_events").append(event)
        session.flush()  # One at a time, or their order would be left to chance.
    session.execute(delete(names.AssetDagRunQueue).filter_by(target_dag_id=run.dag_id))
    session.commit()


def dags_due(session: Any) -> list[str]:
    """The Dags whose condition the queued events meet, as the scheduler finds them."""
    if session.scalar(select(names.AssetDagRunQueue.target_dag_id).limit(1)) is None:
        return []
    _, due = names.DagModel.dags_needing_dagruns(session)
    session.commit()
    return sorted(due)
