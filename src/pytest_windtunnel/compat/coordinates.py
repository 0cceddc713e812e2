"""What tells a task instance from the others of its run: its task, its map index and, in a loop, its iteration."""

from __future__ import annotations

from typing import Any, NamedTuple

from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.version import AIRFLOW


class Coordinates(NamedTuple):
    """A task instance's place in its run."""

    task_id: str
    # Counted from 0. An instance that is not mapped has -1.
    map_index: int = -1
    # Counted from 1. An instance outside a loop has None.
    iteration: int | None = None


def coordinates_of(ti: Any, session: Any) -> Coordinates:
    """The place of a stored task instance.

    From Airflow 3.4 a row has an index within a region, and the region says whether that counts the instances of a
    mapped task or the iterations of a loop.
    """
    if AIRFLOW < (3, 4) or ti.region_id == names.NO_REGION:
        return Coordinates(ti.task_id, ti.map_index)
    region = _region_of(ti, session)
    if region.node_id == ti.task_id:
        return Coordinates(ti.task_id, map_index=ti.region_index, iteration=region.parent_region_index)
    return Coordinates(ti.task_id, iteration=ti.region_index)


def _region_of(ti: Any, session: Any) -> Any:
    # A session holds its rows weakly, and would read this one again at each call.
    regions = session.info.setdefault("windtunnel_regions", {})
    if ti.region_id not in regions:
        table = names.DynamicRegion.__table__
        regions[ti.region_id] = session.execute(table.select().filter_by(id=ti.region_id)).one()
    return regions[ti.region_id]
