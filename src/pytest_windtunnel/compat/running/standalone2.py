"""One task on Airflow 2.

Its tasks query the metadata database themselves, so the scene is written there. The caller
puts the database back afterwards.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from airflow.models.dagrun import DagRun
from airflow.models.taskinstance import TaskInstance, set_current_context
from airflow.models.taskmap import TaskMap
from airflow.models.xcom import XCom
from airflow.utils.state import DagRunState, TaskInstanceState
from sqlalchemy import insert, select

from pytest_windtunnel.compat.running import orm, secrets, worker2
from pytest_windtunnel.compat.running.clock import aware, now
from pytest_windtunnel.compat.running.records import RETURN_KEY, Attempt, Scene, XComKey
from pytest_windtunnel.errors import WindtunnelError

NEEDS_DATABASE = True

current_context = set_current_context
render = worker2.render

_CALLBACKS = [f"on_{event}_callback" for event in ("success", "failure", "retry", "skipped")]


def mocked_comms() -> Any:
    raise WindtunnelError("Airflow 2 has no supervisor to mock; use run_task or task_context.")


def instance(task: Any, scene: Scene) -> Any:
    raise WindtunnelError("Airflow 2 has no runtime task instance; use task_context.")


def encode(key: XComKey, value: Any) -> Any:
    return XCom.serialize_value(value, **key._asdict())


def decode(stored: Any) -> Any:
    return XCom.deserialize_value(SimpleNamespace(value=stored))


@contextmanager
def staged(task: Any, scene: Scene) -> Iterator[Any]:
    """Yield the task's instance, with the scene in the database."""
    __tracebackhide__ = True
    session = orm.session()
    orm.forget_dags({scene.dag_id} | {key.dag_id for key in scene.xcoms}, session)
    secrets.store_variables(scene.variables, session)
    secrets.store_connections(scene.connections, session)
    date = aware(scene.logical_date)
    run = DagRun(
        dag_id=scene.dag_id,
        run_id=scene.run_id,
        execution_date=date,
        start_date=scene.start_date,
        data_interval=task.dag.timetable.infer_manual_data_interval(run_after=date),
        external_trigger=scene.run_type == "manual",
        run_type=scene.run_type,
        conf=scene.conf,
        state=DagRunState.RUNNING,
    )
    run.dag = task.dag
    session.add(run)
    session.flush()
    ti = TaskInstance(task, run_id=scene.run_id, map_index=scene.map_index)
    ti.dag_id, ti.try_number = scene.dag_id, scene.try_number
    if scene.max_tries is not None:
        ti.max_tries = scene.max_tries
    session.add(ti)
    session.flush()
    for key, stored in scene.xcoms.items():
        _seed(key, stored, session)
    for other in task.dag.task_ids:
        _seed_stand_ins(task, scene, other, session)
    session.commit()

    def xcom_pull(task_ids: Any = None, *args: Any, **kwargs: Any) -> Any:
        # Only now is it known which tasks an operator without a Dag expects upstream.
        for name in [task_ids] if isinstance(task_ids, str | None) else task_ids:
            _seed_stand_ins(task, scene, name or "", session)
        session.commit()
        return TaskInstance.xcom_pull(ti, task_ids, *args, **kwargs)

    ti.xcom_pull = xcom_pull
    try:
        with worker2.own_task_session():
            yield ti
    finally:
        collect(scene)


def _seed_stand_ins(task: Any, scene: Scene, task_id: str, session: Any) -> None:
    for name, stored in scene.xcoms_of_any_task.items():
        key = XComKey(scene.dag_id, scene.run_id, task_id, -1, name)
        seeded = any(own._replace(map_index=-1) == key for own in scene.xcoms)
        known = not task_id or scene.stands_in(task, scene.dag_id, task_id, name)
        if known and not seeded and task_id != task.task_id and key not in scene.stood_in:
            scene.stood_in.add(key)
            _seed(key, stored, session)


def _seed(key: XComKey, stored: Any, session: Any) -> None:
    run = session.scalar(select(DagRun).filter_by(dag_id=key.dag_id, run_id=key.run_id))
    if run is None:
        run = DagRun(key.dag_id, key.run_id, execution_date=now(), run_type="manual")
        session.add(run)
        session.flush()
    owner = {name: value for name, value in key._asdict().items() if name != "key"}
    if session.scalar(select(TaskInstance.task_id).filter_by(**owner)) is None:
        row = {**owner, "state": TaskInstanceState.SUCCESS, "pool": "default_pool"}
        session.execute(insert(TaskInstance.__table__).values(**row))
    row = {**key._asdict(), "dag_run_id": run.id, "value": stored}
    session.execute(insert(XCom.__table__).values(**row))
    value = decode(stored)
    if key.key == RETURN_KEY and isinstance(value, Sequence | Mapping):
        session.add(TaskMap(**owner, length=len(value), keys=None))


def collect(scene: Scene) -> None:
    """Bring `scene.xcoms` up to date."""
    columns = [getattr(XCom, name) for name in XComKey._fields]
    dag_ids = {scene.dag_id} | {key.dag_id for key in scene.xcoms}
    rows = orm.session().execute(select(*columns, XCom.value).where(XCom.dag_id.in_(dag_ids)))
    found = {XComKey(*row[:-1]): row[-1] for row in rows}
    scene.xcoms.clear()
    scene.xcoms.update({key: value for key, value in found.items() if key not in scene.stood_in})


def execute(ti: Any, *, callbacks: bool) -> Attempt:
    task = ti.task
    if not callbacks:
        arguments = task.partial_kwargs if hasattr(task, "partial_kwargs") else vars(task)
        arguments.update(dict.fromkeys(_CALLBACKS))
    context = ti.get_template_context()
    attempt = worker2.execute(ti, task, orm.session())
    attempt.context = context
    return attempt
