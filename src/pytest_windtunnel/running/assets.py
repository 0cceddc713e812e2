"""Runs that assets start, and the events that they get. Airflow 2 calls an asset a dataset."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from sqlalchemy import delete, or_, select
from sqlalchemy.orm import Session, joinedload

from pytest_windtunnel.compat import names, timetables
from pytest_windtunnel.compat.dag_protocols import Dag
from pytest_windtunnel.compat.run_protocols import AirflowObject, Arguments, DagRun
from pytest_windtunnel.compat.version import AIRFLOW

# The word in the names of Airflow's columns and run types.
_ASSET = "asset"
if AIRFLOW < (3, 0):
    _ASSET = "dataset"
RUN_TYPE = f"{_ASSET}_triggered"
# By asset, or by its name or URI: the extra of one event, or a list with those of several.
AssetEvents = Mapping[Any, Any]


class AssetLabel(NamedTuple):
    """One of the names by which an asset is known."""

    # "name", "uri" or "alias".
    kind: str
    text: str


def labels(assets: Iterable[AirflowObject]) -> set[AssetLabel]:
    found = set()
    for asset in assets:
        if timetables.is_alias(asset):
            found.add(AssetLabel("alias", asset.name))
            continue
        for kind in ("name", "uri"):
            text = getattr(asset, kind, None)
            if text:
                found.add(AssetLabel(kind, str(text)))
    return found


def awaited(dag: Dag) -> set[AssetLabel]:
    """The labels of the assets in the Dag's schedule."""
    conditions = timetables.asset_conditions(dag)
    return labels(timetables.assets(conditions))


def has_alias(some: set[AssetLabel]) -> bool:
    return any(label.kind == "alias" for label in some)


def run_defaults(dag: Dag, given: Mapping[str, object], *, has_events: bool = False) -> Arguments:
    """The arguments that make a run one that assets started. Empty if the run is of another type."""
    if not _is_started_by_assets(dag, given.get("run_type"), has_events):
        return {}
    defaults: Arguments = {"run_type": RUN_TYPE}
    if AIRFLOW >= (3, 0) and "execution_date" not in given:
        defaults["logical_date"] = None
    return defaults


def _is_started_by_assets(dag: Dag, run_type: object, has_events: bool) -> bool:
    """Whether the test asks for such a run, or the Dag has no others."""
    if timetables.is_held_for_assets(dag):
        return False
    if run_type:
        return run_type == RUN_TYPE
    if has_events:
        return True
    return timetables.waits_for_assets(dag) and not timetables.runs_by_time(dag)


def new_events(dag: Dag, given: AssetEvents, session: Session) -> list[AirflowObject]:
    """Store the events that a test gives as `asset_events`, and return their rows."""
    __tracebackhide__ = True
    events = []
    for asset, extras in given.items():
        uri: Any = asset
        if not isinstance(asset, str):
            uri = getattr(asset, "uri", None)
        name = getattr(asset, "name", uri)
        _require_awaited(dag, asset, name, uri)
        row = _asset_row(name, uri, session)
        if not isinstance(extras, list):
            extras = [extras]
        for extra in extras:
            events.append(_new_event(row, name, extra))
    session.add_all(events)
    session.commit()
    return events


def _require_awaited(dag: Dag, asset: object, name: str | None, uri: str | None) -> None:
    __tracebackhide__ = True
    wanted = awaited(dag)
    known = {label.text for label in wanted if label.kind != "alias"}
    # Through an alias, any asset may start it.
    if uri and (name in known or uri in known or has_alias(wanted)):
        return
    waits = "no asset starts it"
    if known:
        waits = f"it waits for {', '.join(sorted(known))}"
    raise ValueError(f"asset_events: Dag {dag.dag_id!r} does not wait for {name or asset!r}; {waits}.")


def _new_event(asset_row: AirflowObject, name: str, extra: object) -> AirflowObject:
    __tracebackhide__ = True
    if not isinstance(extra, Mapping | None):
        raise TypeError(f"asset_events: the extra of {name!r} must be a dict, not {type(extra).__name__}.")
    owner = {f"{_ASSET}_id": asset_row.id}
    return names.AssetEvent(**owner, extra=dict(extra or {}))


def _asset_row(name: str, uri: str, session: Session) -> AirflowObject:
    """The stored asset with this name or this URI. It is added if there is none."""
    model = names.AssetModel
    columns = {"uri": uri}
    if AIRFLOW >= (3, 0):
        columns["name"] = name
    matches = [getattr(model, column) == value for column, value in columns.items()]
    row = session.scalar(select(model).where(or_(*matches)))
    if row is None:
        row = model(**columns)
        session.add(row)
        session.flush()
    return row


def unconsumed_events(dag: Dag, session: Session) -> list[AirflowObject]:
    """The events of the Dag's assets that no run of it has had, also those from before the Dag was stored."""
    wanted = awaited(dag)
    model = names.AssetEvent
    is_consumed = model.created_dagruns.any(dag_id=dag.dag_id)
    query = select(model).where(~is_consumed).order_by(model.id)
    events = session.scalars(query).unique()
    return [event for event in events if wanted & _labels_of_event(event)]


def _labels_of_event(event: AirflowObject) -> set[AssetLabel]:
    found = labels([getattr(event, _ASSET)])
    for alias in event.source_aliases:
        found.add(AssetLabel("alias", alias.name))
    return found


def events_by_run(dag: Dag, session: Session) -> list[list[AirflowObject]]:
    """The Dag's unconsumed events, grouped as the scheduler groups them. From 3.4 each may get a run of its own."""
    if timetables.is_held_for_assets(dag):
        return []
    events = unconsumed_events(dag, session)
    if AIRFLOW < (3, 4) or not events:
        return [events]
    timetable = names.coerce_to_core_timetable(dag.timetable)
    latest = max(event.timestamp for event in events)
    groups = timetable.group_asset_events(events, latest)
    return [list(group) for _, group in groups]


def consume(run: DagRun, events: list[AirflowObject], session: Session) -> None:
    """Give the events to the run, and empty its Dag's queue."""
    for event in events:
        consumed = getattr(run, f"consumed_{_ASSET}_events")
        consumed.append(event)
        session.flush()  # One at a time, or their order would be left to chance.
    session.execute(delete(names.AssetDagRunQueue).filter_by(target_dag_id=run.dag_id))
    session.commit()


def sent_events(run: DagRun, dag: Dag, session: Session) -> list[AirflowObject]:
    """The events that the run's tasks have sent, in order."""
    if not any(task.outlets for task in dag.tasks):
        return []
    model = names.AssetEvent
    query = select(model).filter_by(source_dag_id=run.dag_id, source_run_id=run.run_id).order_by(model.id)
    # An event's URI is its asset's, which could no longer be loaded once a later task has closed the session.
    query = query.options(joinedload(getattr(model, _ASSET)))
    return list(session.scalars(query).unique())


def dags_due(session: Session) -> list[str]:
    """The ids of the Dags whose condition the queued events meet, as the scheduler finds them."""
    any_queued = select(names.AssetDagRunQueue.target_dag_id).limit(1)
    if session.scalar(any_queued) is None:
        return []
    _, due = names.DagModel.dags_needing_dagruns(session)
    session.commit()
    return sorted(due)
