"""Building Dags, and storing them as the Dag processor would."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from sqlalchemy import delete, select, update

from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.patching import wrapped
from pytest_windtunnel.compat.version import AIRFLOW

# The current test's Dags as their authors wrote them. The database keeps no code to run.
authored: dict[str, Any] = {}


def new(dag_id: str, **arguments: Any) -> Any:
    if AIRFLOW < (3, 0) and {"schedule_interval", "timetable"} & set(arguments):
        del arguments["schedule"]
    return names.DAG(dag_id, **arguments)


def is_dag(value: Any) -> bool:
    """Whether this is a Dag as its author wrote it, whose tasks can run."""
    return isinstance(value, names.DAG) and not isinstance(value, names.SerializedDAG)


def checked(value: Any, caller: str) -> Any:
    __tracebackhide__ = True
    if not is_dag(value):
        raise TypeError(
            f"{caller} takes a Dag or its id, not {value!r}. A @dag function gives one when it is called."
        )
    return value


def is_operator(value: Any) -> bool:
    return isinstance(value, names.BaseOperator | names.MappedOperator) and not (
        value.has_dag() and isinstance(value.dag, names.SerializedDAG)
    )


def locate(dag: Any, fileloc: str, relative_fileloc: str | None = None) -> None:
    dag.fileloc = fileloc
    if AIRFLOW >= (3, 0):  # Airflow 2 derives it.
        dag.relative_fileloc = relative_fileloc or os.path.basename(fileloc)


def bag_of(by_id: dict[str, Any]) -> Any:
    bag = names.DagBag(dag_folder=os.devnull, collect_dags=False)
    bag.dags = by_id
    return bag


def ensure_bundle(name: str, session: Any) -> None:
    if AIRFLOW >= (3, 0) and session.get(names.DagBundleModel, name) is None:
        session.add(names.DagBundleModel(name=name))
        session.flush()


def _store(dag: Any, bundle: str, version: str | None, session: Any, *, activate_assets: bool = True) -> Any:
    """Write what the Dag processor writes, commit, and return the serialized Dag's row."""
    with ExitStack() as stack:
        stack.push(lambda failed, *_: failed and session.rollback())
        if not os.path.exists(names.correct_maybe_zipped(dag.fileloc)):
            reader = "get_code_from_file" if AIRFLOW >= (3, 0) else "bulk_sync_to_db"
            stack.enter_context(wrapped(names.DagCode, reader, lambda *args, **kwargs: "# No file."))
        if AIRFLOW >= (3, 0):
            _write(dag, bundle, version, session, activate_assets)
        else:
            names.DAG.bulk_write_to_db([dag], session=session)
            names.SerializedDagModel.write_dag(dag, session=session)
        session.commit()
    for row in list(session):
        # A row caches its data, which no refresh clears.
        if isinstance(row, names.SerializedDagModel):
            session.expunge(row)
    rows = session.scalars(select(names.SerializedDagModel).filter_by(dag_id=dag.dag_id)).all()
    if len(rows) == 1:
        return rows[0]
    return max(rows, key=lambda row: row.dag_version.version_number)


def _write(dag: Any, bundle: str, version: str | None, session: Any, activate: bool) -> None:
    if dag.relative_fileloc is None:
        locate(dag, dag.fileloc)
    data = names.LazyDeserializedDAG(data=names.DagSerialization.to_dict(dag))
    ensure_bundle(bundle, session)
    active = [] if activate else session.scalars(select(names.AssetActive.name)).all()
    names.SerializedDAG.bulk_write_to_db(bundle, version, [data], session=session)
    names.SerializedDagModel.write_dag(data, bundle, version, session=session)
    if not activate:
        session.execute(delete(names.AssetActive).where(names.AssetActive.name.not_in(active)))


def model(dag_id: str, session: Any) -> Any:
    return session.get(names.DagModel, dag_id)


@contextmanager
def timetable_registered(dag: Any) -> Iterator[None]:
    """Airflow serializes only timetables that a plugin names; a test's own has no plugin."""
    kind = type(dag.timetable)
    if kind.__module__.startswith(("airflow.timetables.", "airflow.sdk.")):
        yield
        return
    if AIRFLOW >= (3, 2):
        registry = names.plugins_manager.get_timetables_plugins()
    else:
        names.plugins_manager.initialize_timetables_plugins()
        registry = names.plugins_manager.timetable_classes
    added = {f"{kind.__module__}.{name}" for name in (kind.__name__, kind.__qualname__)}
    before = {path: registry[path] for path in added if path in registry}
    registry.update(dict.fromkeys(added, kind))
    try:
        yield
    finally:
        for path in added:
            registry.pop(path, None)
        registry.update(before)


def forget(dag_ids: Iterable[str], session: Any) -> None:
    """Delete every row that names one of the Dags."""
    names.import_all_models()
    dag_ids = list(dag_ids)
    for table in reversed(names.Base.metadata.sorted_tables):
        for name in ("dag_id", "source_dag_id", "target_dag_id"):
            if name in table.c:
                session.execute(delete(table).where(table.c[name].in_(dag_ids)))
    session.commit()
    session.expunge_all()


def forget_all(session: Any) -> None:
    """Delete every Dag, run and bundle."""
    forget(
        {*session.scalars(select(names.DagModel.dag_id)), *session.scalars(select(names.DagRun.dag_id))},
        session,
    )
    if names.DagBundleModel:
        session.execute(delete(names.DagBundleModel))
        session.commit()


class StoredDags:
    """The Dags that one test has stored. They are forgotten when the stack closes."""

    def __init__(self, test_id: str, stack: ExitStack) -> None:
        self._test_id = test_id
        self._stack = stack
        self._digests = 0
        stack.callback(authored.clear)

    def _digest(self) -> str:
        """Sixteen hex digits: new at each call, and the same whenever this test runs."""
        self._digests += 1
        return hashlib.sha256(f"{self._test_id}:{self._digests}".encode()).hexdigest()[:16]

    def new_dag_id(self) -> str:
        name = self._test_id.partition("[")[0].rpartition("::")[2]
        return f"{re.sub(r'[^A-Za-z0-9_]', '_', name)[:80]}-{self._digest()[:8]}"

    def new_run_id(self, dag: Any) -> str:
        return (
            f"manual__pytest-windtunnel-{re.sub(r'[^A-Za-z0-9_-]', '_', dag.dag_id)[:200]}-{self._digest()}"
        )

    def store(
        self,
        dag: Any,
        bundle: str,
        version: str | None,
        session: Any,
        *,
        is_paused: bool,
        activate_assets: bool = True,
    ) -> Any:
        """Write a Dag to the database and return its serialized row. `is_paused` acts the first time."""
        __tracebackhide__ = True
        self._stack.enter_context(timetable_registered(dag))
        row = _store(dag, bundle, version, session, activate_assets=activate_assets)
        if dag.dag_id not in authored:
            session.execute(update(names.DagModel).filter_by(dag_id=dag.dag_id).values(is_paused=is_paused))
            session.commit()
        authored[dag.dag_id] = dag
        return row
