"""Building, serializing and storing Dags."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from airflow import plugins_manager
from airflow.models.dag import DagModel
from airflow.models.dagcode import DagCode
from airflow.models.serialized_dag import SerializedDagModel
from airflow.serialization import serialized_objects
from airflow.utils.file import correct_maybe_zipped
from sqlalchemy import delete, select

from pytest_windtunnel.compat.version import AIRFLOW

if AIRFLOW >= (3, 0):
    from airflow.models.asset import AssetActive
    from airflow.models.dagbundle import DagBundleModel
    from airflow.sdk import DAG, BaseOperator
    from airflow.sdk.definitions.mappedoperator import MappedOperator
else:
    from airflow.models.baseoperator import BaseOperator
    from airflow.models.dag import DAG
    from airflow.models.mappedoperator import MappedOperator

if AIRFLOW >= (3, 2):
    from airflow.serialization.definitions.dag import SerializedDAG

    _serializer = serialized_objects.DagSerialization
else:
    _serializer = SerializedDAG = serialized_objects.SerializedDAG


def new(dag_id: str, **arguments: Any) -> Any:
    if AIRFLOW < (3, 0) and {"schedule_interval", "timetable"} & set(arguments):
        del arguments["schedule"]
    return DAG(dag_id, **arguments)


def is_dag(value: Any) -> bool:
    """Whether this is a Dag as its author wrote it, whose tasks can run."""
    return isinstance(value, DAG) and not isinstance(value, SerializedDAG)


def is_operator(value: Any) -> bool:
    return isinstance(value, BaseOperator | MappedOperator) and not (
        value.has_dag() and isinstance(value.dag, SerializedDAG)
    )


def is_mapped(task: Any) -> bool:
    return isinstance(task, MappedOperator)


def empty_operator(**arguments: Any) -> Any:
    if AIRFLOW >= (3, 0):
        from airflow.providers.standard.operators.empty import EmptyOperator
    else:
        from airflow.operators.empty import EmptyOperator
    return EmptyOperator(**arguments)


def locate(dag: Any, fileloc: str, relative_fileloc: str | None = None) -> None:
    dag.fileloc = fileloc
    if AIRFLOW >= (3, 0):  # Airflow 2 derives it.
        dag.relative_fileloc = relative_fileloc or os.path.basename(fileloc)


def bag_of(dags: dict[str, Any]) -> Any:
    if AIRFLOW >= (3, 2):
        from airflow.dag_processing.dagbag import DagBag
    else:
        from airflow.models.dagbag import DagBag
    bag = DagBag(dag_folder=os.devnull, collect_dags=False)
    bag.dags = dags
    return bag


def ensure_bundle(name: str, session: Any) -> None:
    if AIRFLOW >= (3, 0) and session.get(DagBundleModel, name) is None:
        session.add(DagBundleModel(name=name))
        session.flush()


def store(dag: Any, bundle: str, version: str | None, session: Any, *, activate_assets: bool = True) -> Any:
    """Write what the Dag processor writes, commit, and return the serialized Dag's row."""
    with ExitStack() as stack:
        stack.push(lambda failed, *_: failed and session.rollback())
        if not os.path.exists(correct_maybe_zipped(dag.fileloc)):
            reader = "get_code_from_file" if AIRFLOW >= (3, 0) else "bulk_sync_to_db"
            stack.enter_context(mock.patch.object(DagCode, reader, return_value="# No file."))
        if AIRFLOW >= (3, 0):
            _write(dag, bundle, version, session, activate_assets)
        else:
            DAG.bulk_write_to_db([dag], session=session)
            SerializedDagModel.write_dag(dag, session=session)
        session.commit()
    for row in list(session):
        # A row caches its data, which no refresh clears.
        if isinstance(row, SerializedDagModel):
            session.expunge(row)
    rows = session.scalars(select(SerializedDagModel).filter_by(dag_id=dag.dag_id)).all()
    if len(rows) == 1:
        return rows[0]
    return max(rows, key=lambda row: row.dag_version.version_number)


def _write(dag: Any, bundle: str, version: str | None, session: Any, activate: bool) -> None:
    if dag.relative_fileloc is None:
        locate(dag, dag.fileloc)
    data = serialized_objects.LazyDeserializedDAG(data=_serializer.to_dict(dag))
    ensure_bundle(bundle, session)
    active = [] if activate else session.scalars(select(AssetActive.name)).all()
    SerializedDAG.bulk_write_to_db(bundle, version, [data], session=session)
    SerializedDagModel.write_dag(data, bundle, version, session=session)
    if not activate:
        session.execute(delete(AssetActive).where(AssetActive.name.not_in(active)))


def model(dag_id: str, session: Any) -> Any:
    return session.get(DagModel, dag_id)


@contextmanager
def timetable_registered(dag: Any) -> Iterator[None]:
    """Airflow serializes only timetables that a plugin names; a test's own has no plugin."""
    kind = type(dag.timetable)
    if kind.__module__.startswith(("airflow.timetables.", "airflow.sdk.")):
        yield
        return
    if AIRFLOW >= (3, 2):
        registry = plugins_manager.get_timetables_plugins()
    else:
        plugins_manager.initialize_timetables_plugins()
        registry = plugins_manager.timetable_classes
    names = (f"{kind.__module__}.{name}" for name in (kind.__name__, kind.__qualname__))
    with mock.patch.dict(registry, dict.fromkeys(names, kind)):
        yield
