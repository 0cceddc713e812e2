"""Take a Dag to the scheduler's representation and back, and ask it for its first run."""

from __future__ import annotations

import json
from typing import Any

from airflow.serialization import serialized_objects

from pytest_windtunnel.compat.version import AIRFLOW

_Serializer = serialized_objects.DagSerialization if AIRFLOW >= (3, 2) else serialized_objects.SerializedDAG


def serialize(dag: Any) -> str:
    """JSON text, as the database holds it. `to_dict` checks the schema; `serialize_dag` alone would not."""
    return json.dumps(_Serializer.to_dict(dag), sort_keys=True)


def deserialize(text: str) -> Any:
    return _Serializer.from_dict(json.loads(text))


def first_run(scheduler_dag: Any) -> Any:
    """Asks the timetable itself, because the Dag's own method swallows exceptions."""
    timetable, restriction = scheduler_dag.timetable, scheduler_dag._time_restriction
    if hasattr(timetable, "next_dagrun_info_v2"):
        return timetable.next_dagrun_info_v2(last_dagrun_info=None, restriction=restriction)
    return timetable.next_dagrun_info(last_automated_data_interval=None, restriction=restriction)


def skip_operator_links() -> None:
    """The scheduler runs no code of operator links, and neither does a parsing process."""
    _Serializer._load_operator_extra_links = False
