"""Running a task on Airflow 2. `workers.Worker` says what each public function is for.

Its tasks query the metadata database themselves, so the inputs of a task that runs on its own are written there.
The caller puts the database back afterwards.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any, NoReturn

from sqlalchemy import insert, select
from sqlalchemy.orm import Session

from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.context import RETURN_KEY
from pytest_windtunnel.compat.dag_protocols import Operator
from pytest_windtunnel.compat.patching import replaced, wrapped
from pytest_windtunnel.compat.run_protocols import (
    AirflowObject,
    DagRun,
    RunningInstance,
    TaskInstance,
    TemplateContext,
)
from pytest_windtunnel.errors import WindtunnelError
from pytest_windtunnel.running import alerts, dags, runs, scheduler, seeding
from pytest_windtunnel.running.clock import aware, now
from pytest_windtunnel.running.guard.exits import call_task_code
from pytest_windtunnel.running.outcomes import TaskAttempt
from pytest_windtunnel.running.task_inputs import TaskInputs, XComKey
from pytest_windtunnel.sandbox import database

NEEDS_DATABASE = True

current_context = names.set_current_context

_Callback = Callable[[TemplateContext], object]
_FINAL_CALLBACKS = ("on_success_callback", "on_failure_callback", "on_retry_callback", "on_skipped_callback")


def prepare_dag_runs() -> None:
    names.load("TaskMap", "xcom_backends", "task_sessions", "TaskInstanceState", "DagRunState")


def _own_task_session() -> AbstractContextManager[None]:
    """Clear Airflow's global task session. Rendering leaves one there, and the next run would refuse to start."""
    return replaced(names.task_sessions, names.spelling("current_task_session"), None)


def execute(ti: TaskInstance, task: Operator, session: Session) -> TaskAttempt:
    started = now()
    is_resumed = bool(ti.next_method)
    if is_resumed and ti.start_date:
        started = ti.start_date
    scheduler.update(ti, session, state=names.TaskInstanceState.RUNNING, start_date=started, end_date=None)
    ti.task = task
    error = _run_raw_task(ti, session)
    session.commit()
    ti.refresh_from_db(session=session)
    if error is not None and ti.state == names.TaskInstanceState.RUNNING:
        raise error  # From before the task began, such as a param that is not valid.
    return TaskAttempt(scheduler.state_of(ti), error, ti)


def _run_raw_task(ti: TaskInstance, session: Session) -> BaseException | None:
    """Run the task as `airflow tasks run --raw` does, and return what it raised."""
    module = names.task_instance_module
    with (
        wrapped(names.TaskInstance, names.spelling("send_failure_email"), alerts.send_failure_email),
        wrapped(module, names.spelling("store_rendered_fields"), _store_rendered_fields),
        wrapped(module, names.spelling("call_operator"), _runner_of_task_code),
        _own_task_session(),
        names.parsing_context(dag_id=ti.dag_id, task_id=ti.task_id),
    ):
        try:
            names.run_raw_task(ti, session=session)
        except BaseException as error:
            # Airflow has recorded the failure. The caller passes on what is pytest's.
            return error
    return None


def _runner_of_task_code(
    real: Callable[..., AirflowObject], *args: object, **kwargs: object
) -> SimpleNamespace:
    """Mark the operator's work as the task's code. Airflow calls it through a runner, and then pushes the result."""
    runner = real(*args, **kwargs)
    return SimpleNamespace(run=functools.partial(call_task_code, runner.run))


def _store_rendered_fields(real: Callable[..., None], *, ti: TaskInstance, rendered_fields: object) -> None:
    json.dumps(rendered_fields, allow_nan=False, default=str, skipkeys=True)  # Postgres refuses NaN.
    real(ti=ti, rendered_fields=rendered_fields)


@contextmanager
def context_of(
    ti: TaskInstance, task: Operator, session: Session, process: str | None = None
) -> Iterator[TemplateContext]:
    # Every process of Airflow 2 has the database, so each can do the same.
    with _own_task_session():
        yield lasting_context(ti, task, session)


def lasting_context(ti: AirflowObject, task: Operator, session: Session) -> TemplateContext:
    ti.task = task
    return ti.get_template_context(session=session)


def as_received(event: AirflowObject) -> AirflowObject:
    # The triggerer writes an event to the database itself.
    return event


@contextmanager
def noting_callback_errors(note: Callable[[BaseException], None]) -> Iterator[None]:
    def call(callback: _Callback, context: TemplateContext) -> None:
        try:
            call_task_code(callback, context)
        except Exception as error:
            note(error)
            raise

    def noting(callbacks: Any) -> list[_Callback]:
        if not isinstance(callbacks, list):
            callbacks = [callbacks]
        return [functools.partial(call, callback) for callback in callbacks if callback]

    def on_finish(real: Callable[..., None], *, callbacks: object, context: TemplateContext) -> None:
        real(callbacks=noting(callbacks), context=context)

    def on_execute(
        real: Callable[..., None], ti: TaskInstance, context: TemplateContext, task: AirflowObject
    ) -> None:
        stand_in = SimpleNamespace(on_execute_callback=noting(task.on_execute_callback))
        real(ti, context, stand_in)

    with (
        wrapped(names.task_instance_module, names.spelling("run_callbacks"), on_finish),
        wrapped(names.TaskInstance, names.spelling("run_execute_callback"), on_execute),
    ):
        yield


def mocked_comms() -> NoReturn:
    raise WindtunnelError("Airflow 2 has no supervisor to mock; use run_task or task_context.")


def instance(task: Operator, inputs: TaskInputs) -> NoReturn:
    raise WindtunnelError("Airflow 2 has no runtime task instance; use task_context.")


def encode(key: XComKey, value: object) -> object:
    return names.xcom_backends.XCom.serialize_value(value, **key._asdict())


def decode(stored: object) -> object:
    return names.xcom_backends.XCom.deserialize_value(SimpleNamespace(value=stored))


@contextmanager
def instance_with(task: Operator, inputs: TaskInputs) -> Iterator[RunningInstance]:
    __tracebackhide__ = True
    session = database.session()
    dags.forget(_dag_ids(inputs), session)
    seeding.store_variables(inputs.variables, session)
    seeding.store_connections(inputs.connections, session)
    # The session holds its rows weakly, and one that it read anew would have lost its Dag.
    _run = _store_run(task, inputs, session)
    ti = _store_instance(task, inputs, session)
    for key, stored in inputs.xcoms.items():
        _store_xcom(key, stored, session)
    for task_id in task.dag.task_ids:
        _store_stand_ins(task, inputs, task_id, session)
    session.commit()

    def xcom_pull(task_ids: Any = None, *args: object, **kwargs: object) -> object:
        # Only now is it known which tasks an operator without a Dag expects upstream.
        asked = task_ids
        if isinstance(task_ids, str | None):
            asked = [task_ids]
        for task_id in asked:
            _store_stand_ins(task, inputs, task_id or "", session)
        session.commit()
        return names.TaskInstance.xcom_pull(ti, task_ids, *args, **kwargs)

    ti.xcom_pull = xcom_pull
    try:
        with _own_task_session():
            yield ti
    finally:
        collect(inputs)


def _dag_ids(inputs: TaskInputs) -> set[str]:
    """The task's own Dag, and those of the XComs that it can see."""
    return {inputs.dag_id} | {key.dag_id for key in inputs.xcoms}


def _store_run(task: Operator, inputs: TaskInputs, session: Session) -> DagRun:
    date = aware(inputs.logical_date or now())
    is_manual = inputs.run_type == "manual"
    run = names.DagRun(
        dag_id=inputs.dag_id,
        run_id=inputs.run_id,
        execution_date=date,
        start_date=inputs.start_date,
        data_interval=runs.infer_interval(task.dag, date, manual=is_manual),
        external_trigger=is_manual,
        run_type=inputs.run_type,
        conf=inputs.conf,
        state=names.DagRunState.RUNNING,
    )
    run.dag = task.dag
    session.add(run)
    session.flush()
    return run


def _store_instance(task: Operator, inputs: TaskInputs, session: Session) -> AirflowObject:
    ti = names.TaskInstance(task, run_id=inputs.run_id, map_index=inputs.map_index)
    ti.dag_id = inputs.dag_id
    ti.try_number = inputs.try_number
    ti.start_date = inputs.start_date
    if inputs.max_tries is not None:
        ti.max_tries = inputs.max_tries
    session.add(ti)
    session.flush()
    return ti


def _store_stand_ins(puller: Operator, inputs: TaskInputs, task_id: str, session: Session) -> None:
    """Write the XComs that were seeded by key alone as those of one task. An empty id stands for any task."""
    if task_id == puller.task_id:
        return
    for name, stored in inputs.xcoms_of_any_task.items():
        if task_id and not inputs.stands_in(puller, inputs.dag_id, task_id, name):
            continue
        key = XComKey(inputs.dag_id, inputs.run_id, task_id, -1, name)
        has_own_seed = any(own.unmapped() == key for own in inputs.xcoms)
        if not has_own_seed and key not in inputs.stood_in:
            inputs.stood_in.add(key)
            _store_xcom(key, stored, session)


def _store_xcom(key: XComKey, stored: object, session: Session) -> None:
    """Write an XCom, with the run and the task instance that its row must refer to."""
    run = _ensure_run(key, session)
    owner = key._asdict()
    del owner["key"]
    existing = session.scalar(select(names.TaskInstance.task_id).filter_by(**owner))
    if existing is None:
        new_instance = insert(names.TaskInstance.__table__)
        session.execute(
            new_instance.values(**owner, state=names.TaskInstanceState.SUCCESS, pool="default_pool")
        )
    new_xcom = insert(names.xcom_backends.XCom.__table__)
    session.execute(new_xcom.values(**owner, key=key.key, dag_run_id=run.id, value=stored))
    value = decode(stored)
    if key.key == RETURN_KEY and isinstance(value, Sequence | Mapping):
        session.add(names.TaskMap(**owner, length=len(value), keys=None))


def _ensure_run(key: XComKey, session: Session) -> DagRun:
    run = session.scalar(select(names.DagRun).filter_by(dag_id=key.dag_id, run_id=key.run_id))
    if run is None:
        run = names.DagRun(key.dag_id, key.run_id, execution_date=now(), run_type="manual")
        session.add(run)
        session.flush()
    return run


def collect(inputs: TaskInputs) -> None:
    model = names.xcom_backends.XCom
    key_columns = [getattr(model, name) for name in XComKey._fields]
    query = select(model.value, *key_columns).where(model.dag_id.in_(_dag_ids(inputs)))
    rows = database.session().execute(query).all()
    inputs.xcoms.clear()
    for value, *fields in rows:
        key = XComKey(*fields)
        if key not in inputs.stood_in:
            inputs.xcoms[key] = value


def execute_alone(ti: AirflowObject, *, callbacks: bool) -> TaskAttempt:
    task = ti.task
    if not callbacks:
        arguments = dags.arguments_of(task)
        for name in _FINAL_CALLBACKS:
            arguments[name] = None
    context = ti.get_template_context()
    attempt = execute(ti, task, database.session())
    attempt.context = context
    return attempt
