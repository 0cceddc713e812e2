"""Building Dags, and storing them as the Dag processor would."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import cast

from sqlalchemy import delete, inspect, select, update
from sqlalchemy.orm import Session

from pytest_windtunnel.compat import names, operators, registries
from pytest_windtunnel.compat.dag_protocols import Dag, Operator
from pytest_windtunnel.compat.patching import wrapped
from pytest_windtunnel.compat.run_protocols import AirflowObject, Arguments
from pytest_windtunnel.compat.version import AIRFLOW

# The current test's Dags as their authors wrote them, by id. The database keeps no code to run.
authored: dict[str, Dag] = {}


def new(dag_id: str, **arguments: object) -> Dag:
    # Airflow 2 has two older names for a schedule, and takes only one of the three.
    if AIRFLOW < (3, 0) and ("schedule_interval" in arguments or "timetable" in arguments):
        del arguments["schedule"]
    return names.DAG(dag_id, **arguments)


def is_dag(value: object) -> bool:
    """Whether this is a Dag as its author wrote it, whose tasks can run."""
    return isinstance(value, names.DAG) and not isinstance(value, names.SerializedDAG)


def checked(value: object, fixture: str) -> Dag:
    """The value, if it is a Dag. `fixture` names the one that was given it."""
    __tracebackhide__ = True
    if not is_dag(value):
        raise TypeError(
            f"{fixture} takes a Dag or its id, not {value!r}. A @dag function gives one when it is called."
        )
    return cast(Dag, value)


def is_operator(value: object) -> bool:
    """Whether this is an operator as its author wrote it, which can run."""
    if not isinstance(value, names.BaseOperator | names.MappedOperator):
        return False
    task = cast(Operator, value)
    return not task.has_dag() or not isinstance(task.dag, names.SerializedDAG)


def arguments_of(task: Operator) -> Arguments:
    """The dict in which a task keeps its arguments. Changing it changes the task."""
    if operators.is_mapped(task):
        return cast(Arguments, task.partial_kwargs)
    return vars(task)


def locate(dag: AirflowObject, fileloc: str, relative_fileloc: str | None = None) -> None:
    """Tell the Dag which file it is from."""
    dag.fileloc = fileloc
    if AIRFLOW >= (3, 0):  # Airflow 2 derives it.
        dag.relative_fileloc = relative_fileloc or os.path.basename(fileloc)


def bag_of(by_id: dict[str, Dag]) -> AirflowObject:
    bag = names.DagBag(dag_folder=os.devnull, collect_dags=False)
    bag.dags = by_id
    return bag


def ensure_bundle(name: str, session: Session) -> None:
    if AIRFLOW >= (3, 0) and session.get(names.DagBundleModel, name) is None:
        session.add(names.DagBundleModel(name=name))
        session.flush()


def _store(dag: Dag, bundle: str, version: str | None, session: Session, activate_assets: bool) -> None:
    """Write what the Dag processor writes, and commit."""
    _forget_references(dag, session)
    try:
        with _missing_source_tolerated(dag):
            if AIRFLOW >= (3, 0):
                _write_on_airflow_3(dag, bundle, version, session, activate_assets)
            else:
                names.DAG.bulk_write_to_db([dag], session=session)
                names.SerializedDagModel.write_dag(dag, session=session)
            session.commit()
    except BaseException:
        session.rollback()
        raise


def _forget_references(dag: Dag, session: Session) -> None:
    """Have the Dag's row read its relations anew. Airflow adds some unseen by the session, and would do so twice."""
    for held in session:
        if isinstance(held, names.DagModel) and inspect(held).identity == (dag.dag_id,):
            session.expire(held, inspect(names.DagModel).relationships.keys())


def _missing_source_tolerated(dag: Dag) -> AbstractContextManager[None]:
    """Airflow stores a Dag's source with it, but a test may name a file that does not exist."""
    if os.path.exists(names.correct_maybe_zipped(dag.fileloc)):
        return nullcontext()
    reader = "get_code_from_file"
    if AIRFLOW < (3, 0):
        reader = "bulk_sync_to_db"
    return wrapped(names.DagCode, reader, lambda *args, **kwargs: "# No file.")


def _write_on_airflow_3(
    dag: AirflowObject, bundle: str, version: str | None, session: Session, activate_assets: bool
) -> None:
    if dag.relative_fileloc is None:
        locate(dag, dag.fileloc)
    data = names.LazyDeserializedDAG(data=names.DagSerialization.to_dict(dag))
    ensure_bundle(bundle, session)
    active_before = []
    if not activate_assets:
        active_before = session.scalars(select(names.AssetActive.name)).all()
    names.SerializedDAG.bulk_write_to_db(bundle, version, [data], session=session)
    names.SerializedDagModel.write_dag(data, bundle, version, session=session)
    if not activate_assets:
        is_new = names.AssetActive.name.not_in(active_before)
        session.execute(delete(names.AssetActive).where(is_new))


def _latest_serialized_row(dag_id: str, session: Session) -> AirflowObject:
    for held in list(session):
        # A row caches its data, which no refresh clears.
        if isinstance(held, names.SerializedDagModel):
            session.expunge(held)
    query = select(names.SerializedDagModel).filter_by(dag_id=dag_id)
    rows = session.scalars(query).all()
    if len(rows) == 1:
        return rows[0]
    return max(rows, key=lambda row: row.dag_version.version_number)


def model(dag_id: str, session: Session) -> AirflowObject:
    return session.get(names.DagModel, dag_id)


@contextmanager
def timetable_registered(dag: Dag) -> Iterator[None]:
    """Let Airflow serialize the Dag's timetable. It takes only those that a plugin names, and a test's has none."""
    kind = type(dag.timetable)
    if kind.__module__.startswith(("airflow.timetables.", "airflow.sdk.")):
        yield
        return
    registry = registries.timetables()
    paths = {f"{kind.__module__}.{kind.__name__}", f"{kind.__module__}.{kind.__qualname__}"}
    before = {path: registry[path] for path in paths if path in registry}
    for path in paths:
        registry[path] = kind
    try:
        yield
    finally:
        for path in paths:
            registry.pop(path, None)
        registry.update(before)


def forget(dag_ids: Iterable[str], session: Session) -> None:
    """Delete every row that names one of the Dags."""
    names.import_all_models()
    dag_ids = list(dag_ids)
    for table in reversed(names.Base.metadata.sorted_tables):
        for column in ("dag_id", "source_dag_id", "target_dag_id"):
            if column in table.c:
                names_a_dag = table.c[column].in_(dag_ids)
                session.execute(delete(table).where(names_a_dag))
    session.commit()
    session.expunge_all()


def forget_all(session: Session) -> None:
    """Delete every Dag, run and bundle."""
    dag_ids = set(session.scalars(select(names.DagModel.dag_id)))
    dag_ids.update(session.scalars(select(names.DagRun.dag_id)))
    forget(dag_ids, session)
    if names.DagBundleModel:
        session.execute(delete(names.DagBundleModel))
        session.commit()


class StoredDags:
    """The Dags that one test has stored. They are forgotten when the stack closes."""

    def __init__(self, test_id: str, stack: ExitStack) -> None:
        self._test_id = test_id
        self._stack = stack
        self._digests = 0
        # Each is called with a Dag that is about to be stored.
        self.before_storing: list[Callable[[Dag], None]] = []
        stack.callback(authored.clear)

    def _digest(self) -> str:
        """Sixteen hex digits: new at each call, and the same whenever this test runs."""
        self._digests += 1
        seed = f"{self._test_id}:{self._digests}"
        return hashlib.sha256(seed.encode()).hexdigest()[:16]

    def new_dag_id(self) -> str:
        without_parameters, _, _ = self._test_id.partition("[")
        _, _, test_name = without_parameters.rpartition("::")
        valid_name = re.sub(r"[^A-Za-z0-9_]", "_", test_name)
        return f"{valid_name[:80]}-{self._digest()[:8]}"

    def new_run_id(self, dag: Dag) -> str:
        valid_name = re.sub(r"[^A-Za-z0-9_-]", "_", dag.dag_id)
        return f"manual__pytest-windtunnel-{valid_name[:200]}-{self._digest()}"

    def store(
        self,
        dag: Dag,
        bundle: str,
        version: str | None,
        session: Session,
        *,
        is_paused: bool,
        activate_assets: bool = True,
    ) -> AirflowObject:
        """Write a Dag to the database and return its serialized row. `is_paused` acts only the first time."""
        __tracebackhide__ = True
        for prepare in self.before_storing:
            prepare(dag)
        self._stack.enter_context(timetable_registered(dag))
        _store(dag, bundle, version, session, activate_assets)
        row = _latest_serialized_row(dag.dag_id, session)
        if dag.dag_id not in authored:
            own_row = update(names.DagModel).filter_by(dag_id=dag.dag_id)
            session.execute(own_row.values(is_paused=is_paused))
            session.commit()
        authored[dag.dag_id] = dag
        return row
