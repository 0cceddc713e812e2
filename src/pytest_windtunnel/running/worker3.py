"""Running a task on Airflow 3, in Airflow's own task runner. `workers.Worker` says what each public function is for."""

from __future__ import annotations

import functools
import os
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import datetime, timezone
from types import SimpleNamespace
from typing import TYPE_CHECKING, NamedTuple
from unittest import mock
from uuid import UUID

import psutil
import structlog
from pydantic import TypeAdapter
from sqlalchemy import select
from sqlalchemy.engine import Engine
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from pytest_windtunnel.compat import names, operators
from pytest_windtunnel.compat.coordinates import coordinates_of
from pytest_windtunnel.compat.dag_protocols import Operator
from pytest_windtunnel.compat.names import comms, sdk_models, set_supervisor_comms, task_runner
from pytest_windtunnel.compat.patching import replaced, wrapped
from pytest_windtunnel.compat.processor import BUNDLE
from pytest_windtunnel.compat.run_protocols import (
    AirflowObject,
    Arguments,
    RunningInstance,
    TaskInstance,
    TemplateContext,
)
from pytest_windtunnel.compat.version import AIRFLOW
from pytest_windtunnel.errors import TaskExitError
from pytest_windtunnel.running import alerts, logs, runs, scheduler, user_modules, wire
from pytest_windtunnel.running.clock import aware
from pytest_windtunnel.running.guard.exits import call_task_code
from pytest_windtunnel.running.memory_comms import MemoryComms
from pytest_windtunnel.running.outcomes import TaskAttempt
from pytest_windtunnel.running.task_inputs import TaskInputs, XComKey

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

    from pytest_windtunnel.running.supervisor import Supervisor

NEEDS_DATABASE = False

current_context = task_runner.set_current_context
as_received = wire.as_received

# The runner would compile the same validator anew for every templated field.
_cached_adapter = functools.cache(TypeAdapter)


class _RunnerReport(NamedTuple):
    """How a try ended, as the task runner returns it."""

    state: str
    # The last message to the supervisor.
    msg: AirflowObject
    error: BaseException | None


def _runtime_instance(task: Operator, from_server: AirflowObject, columns: Arguments) -> RunningInstance:
    started = getattr(from_server, "start_date", None) or datetime.now(timezone.utc)
    fields = {"start_date": started} | columns
    folder = user_modules.folder_holding(task.dag)
    if folder is not None:
        # A task that starts another Python puts the bundle's folder on that one's path.
        fields["bundle_instance"] = names.LocalDagBundle(name=BUNDLE, path=folder)
    ti = task_runner.RuntimeTaskInstance.model_construct(
        **fields,
        task=task,
        max_tries=from_server.max_tries,
        state=sdk_models.TaskInstanceState.RUNNING,
    )
    names.write(ti, "context_from_server", from_server)
    return ti


def execute_alone(ti: RunningInstance, *, callbacks: bool) -> TaskAttempt:
    log = structlog.get_logger(logger_name="task")
    if AIRFLOW >= (3, 3):
        names.allow_deserialization(ti.task.dag, log)
    if AIRFLOW >= (3, 4):
        names.check_backend_supports_loops(ti.task.dag)
    context = ti.get_template_context()
    report = _run(ti, context, log)
    if AIRFLOW >= (3, 1):
        context["exception"] = report.error
    if callbacks:
        with (
            _without_orm(),
            wrapped(task_runner, names.spelling("send_failure_email"), alerts.send_failure_email),
        ):
            task_runner.finalize(ti, report.state, context, log, report.error)
    return TaskAttempt(report.state, report.error, ti, context, report.msg)


def _run(ti: RunningInstance, context: TemplateContext, log: FilteringBoundLogger) -> _RunnerReport:
    with (
        _without_orm(),
        _relayed(ti),
        replaced(task_runner, "TypeAdapter", _cached_adapter),
        wrapped(task_runner, names.spelling("call_operator"), call_task_code),
    ):
        try:
            return _RunnerReport(*task_runner.run(ti, context, log))
        except Exception as crash:
            # Before 3.3, an error in deferring or in triggering a run ends the worker.
            return _report_lost_try(ti, crash)


def _report_lost_try(ti: RunningInstance, error: BaseException) -> _RunnerReport:
    """Fail a try whose worker could not report its end, as the scheduler would."""
    ti.end_date = datetime.now(timezone.utc)
    if names.read(ti, "context_from_server").should_retry:
        state = sdk_models.TaskInstanceState.UP_FOR_RETRY
        msg = comms.RetryTask(end_date=ti.end_date)
    else:
        state = sdk_models.TaskInstanceState.FAILED
        msg = comms.TaskState(state="failed", end_date=ti.end_date)
    ti.state = state
    task_runner.SUPERVISOR_COMMS.send(msg)
    # On its way out the runner trips over the state that it never set, which hides the first error.
    if isinstance(error, UnboundLocalError) and error.__context__:
        error = error.__context__
    return _RunnerReport(state, msg, error)


class _Relay(names.InProcessSupervisor):
    """Passes the messages that come over a socket on to whoever answers the task itself."""

    send_msg = names.ActivitySubprocess.send_msg

    def pass_on(self, msg: AirflowObject, log: FilteringBoundLogger, req_id: int) -> None:
        if type(msg).__name__ == "ResendLoggingFD":
            names.handle_request(self, msg, log, req_id)
            return
        try:
            reply = task_runner.SUPERVISOR_COMMS.send(msg)
        except Exception as error:  # With no reply the child would wait for ever.
            detail = {"message": str(error)}
            failure = comms.ErrorResponse(error=names.ErrorType.API_SERVER_ERROR, detail=detail)
            self.send_msg(None, request_id=req_id, error=failure)
        else:
            self.send_msg(reply, request_id=req_id, by_alias=True)


setattr(_Relay, names.spelling("handle_request"), _Relay.pass_on)


@contextmanager
def _relayed(ti: RunningInstance) -> Iterator[None]:
    """Open a line to the supervisor for a task that starts another Python, such as `@task.virtualenv`."""
    if AIRFLOW < (3, 1) or not _starts_another_python(ti.task):
        yield
        return
    log = structlog.get_logger(logger_name="task").bind()
    relay = _Relay(id=ti.id, pid=os.getpid(), process=psutil.Process(), process_log=log, client=None)
    with names.open_subprocess_socket(relay):
        yield


def _starts_another_python(task: Operator) -> bool:
    return hasattr(operators.class_of(task), names.spelling("run_in_other_python"))


def prepare_dag_runs() -> None:
    from pytest_windtunnel.running import execution_api, supervisor  # noqa: F401

    execution_api.client()


def _supervising(ti_id: UUID) -> AbstractContextManager[Supervisor]:
    # Loaded on use: a task that runs on its own needs no execution API, which takes half a second to import.
    from pytest_windtunnel.running.supervisor import supervising

    return supervising(ti_id)


def _columns(ti: TaskInstance, session: Session) -> Arguments:
    """What the scheduler tells a worker of the instance."""
    fields = set(sdk_models.TaskInstance.model_fields) - {"hostname"}
    columns = {name: getattr(ti, name) for name in fields}
    columns["id"] = UUID(str(ti.id))
    columns["map_index"] = coordinates_of(ti, session).map_index
    return columns


def execute(ti: TaskInstance, task: Operator, session: Session) -> TaskAttempt:
    scheduler.update(ti, session, state=names.TaskInstanceState.QUEUED)
    columns = _columns(ti, session)
    ti_id = columns["id"]
    session.commit()
    with _supervising(ti_id) as supervisor:
        started = datetime.now(timezone.utc)
        from_server = supervisor.client.task_instances.start(ti_id, os.getpid(), started)
        runtime = _runtime_instance(task, from_server, columns)
        supervisor.ti = runtime
        attempt = execute_alone(runtime, callbacks=True)
        error = supervisor.error_in_sending(attempt.msg)
        if error is not None:
            # The runner only logs that it could not report the task's end.
            attempt.state, attempt.msg, attempt.error = _report_lost_try(runtime, error)
        supervisor.update_task_state_if_needed()
    return attempt


@contextmanager
def context_of(
    ti: TaskInstance, task: Operator, session: Session, process: str | None = None
) -> Iterator[TemplateContext]:
    from_server = _stored_run_context(ti, task, session)
    runtime = _runtime_instance(task, from_server, _columns(ti, session))
    runtime.state = ti.state
    runtime.start_date = ti.start_date or runtime.start_date
    runtime.end_date = ti.end_date
    session.commit()
    with ExitStack() as stack:
        supervisor = stack.enter_context(_supervising(runtime.id))
        if process:
            stack.enter_context(_without_orm())
        context = runtime.get_template_context()
        supervisor.act_for(process)
        yield context


def _stored_run_context(ti: TaskInstance, task: Operator, session: Session) -> AirflowObject:
    """What the server would tell the instance as it starts. Asking the server would change the instance's state."""
    run = session.scalar(select(names.DagRun).filter_by(dag_id=ti.dag_id, run_id=ti.run_id))
    run.consumed_asset_events  # noqa: B018  # The model takes only what is loaded.
    fields = names.ServerDagRun.model_validate(run, from_attributes=True).model_dump()
    from_server = sdk_models.TIRunContext(dag_run=fields, max_tries=ti.max_tries)
    if operators.loop_of(task) is not None:
        loop = names.CoordinateResolver.for_dag(None, session).get_loop_context(ti)
        from_server.loop = sdk_models.LoopContext(**loop.model_dump())
    return from_server


def lasting_context(ti: TaskInstance, task: Operator, session: Session) -> TemplateContext:
    with context_of(ti, task, session) as context:
        runtime = context["ti"]
    for name in ("xcom_pull", "xcom_push"):
        vars(runtime)[name] = _supervised(runtime.id, getattr(runtime, name))
    return context


def _supervised(ti_id: UUID, method: Callable[..., object]) -> Callable[..., object]:
    """The method, with a supervisor to answer it for the length of each call."""

    @functools.wraps(method)
    def call(*args: object, **kwargs: object) -> object:
        with _supervising(ti_id):
            return method(*args, **kwargs)

    return call


class _NotingLog:
    """Takes the place of the logger that the runner tells of each exception that it catches."""

    def __init__(self, log: FilteringBoundLogger, note: Callable[[BaseException], None]) -> None:
        self._log = log
        self._note = note

    def exception(self, event: str, *args: object, **kwargs: object) -> None:
        _, error, _ = sys.exc_info()
        if error:
            self._note(error)
        self._log.exception(event, *args, **kwargs)

    def __getattr__(self, name: str) -> object:
        return getattr(self._log, name)


@contextmanager
def noting_callback_errors(note: Callable[[BaseException], None]) -> Iterator[None]:
    def run_callbacks(
        real: Callable[..., None],
        task: Operator,
        kind: str,
        context: TemplateContext,
        log: FilteringBoundLogger,
    ) -> None:
        try:
            call_task_code(real, task, kind, context, _NotingLog(log, note))
        except TaskExitError as error:
            note(error)

    with wrapped(task_runner, names.spelling("run_callbacks"), run_callbacks):
        yield


@contextmanager
def _without_orm() -> Iterator[None]:
    """Refuse the ORM to the task, but not to the API's routes, which run in this process too.

    Airflow's own `block_orm_access` would do it to both, and cannot be undone.
    """
    settings = names.settings
    # The sandbox moves an Airflow that was imported early by giving its old objects the `__dict__` of the new ones.
    factories = [vars(settings.Session), vars(settings.NonScopedSession)]

    def make_session(real: Callable[..., Session], factory: object, **options: object) -> Session:
        __tracebackhide__ = True
        if not logs.serving.get() and any(vars(factory) is own for own in factories):
            names.BlockedDBSession()  # Making one raises Airflow's own error.
        return real(factory, **options)

    def connect(real: Callable[..., object], engine: Engine, *args: object, **kwargs: object) -> object:
        __tracebackhide__ = True
        if not logs.serving.get() and engine.url.database == settings.engine.url.database:
            names.BlockedDBSession()
        return real(engine, *args, **kwargs)

    with (
        wrapped(scoped_session, "__call__", make_session),
        wrapped(sessionmaker, "__call__", make_session),
        wrapped(Engine, "raw_connection", connect),
    ):
        yield


@contextmanager
def mocked_comms() -> Iterator[mock.NonCallableMock]:
    double = mock.create_autospec(comms.CommsDecoder, instance=True)
    with set_supervisor_comms(double):
        yield double


def instance(task: Operator, inputs: TaskInputs) -> RunningInstance:
    columns = {
        "id": inputs.ti_id or uuid.uuid4(),
        "dag_id": inputs.dag_id,
        "task_id": task.task_id,
        "run_id": inputs.run_id,
        "try_number": inputs.try_number,
        "map_index": inputs.map_index,
        "start_date": inputs.start_date,
    }
    if AIRFLOW >= (3, 1):
        columns["dag_version_id"] = uuid.uuid4()
    return _runtime_instance(task, _run_context(task, inputs), columns)


def _run_context(task: Operator, inputs: TaskInputs) -> AirflowObject:
    """What the server would tell a task with these inputs as it starts."""
    max_tries = inputs.max_tries
    if max_tries is None:
        max_tries = task.retries or 0
    should_retry = inputs.should_retry
    if should_retry is None:
        should_retry = inputs.try_number <= max_tries
    from_server = sdk_models.TIRunContext(
        dag_run=_runtime_dag_run(task, inputs),
        task_reschedule_count=inputs.task_reschedule_count,
        max_tries=max_tries,
        should_retry=should_retry,
    )
    if AIRFLOW < (3, 2):
        from_server.upstream_map_indexes = _upstream_map_indexes(task, inputs)
    if operators.loop_of(task) is not None:
        from_server.loop = _loop_context(task, inputs.iteration)
    return from_server


def _runtime_dag_run(task: Operator, inputs: TaskInputs) -> AirflowObject:
    fields: Arguments = {
        "dag_id": inputs.dag_id,
        "run_id": inputs.run_id,
        "logical_date": inputs.logical_date,
        "data_interval_start": None,
        "data_interval_end": None,
        "run_after": inputs.logical_date or inputs.start_date,
        "start_date": inputs.start_date,
        "run_type": inputs.run_type,
        "state": "running",
        "conf": inputs.conf or {},
        "consumed_asset_events": [],
    }
    if inputs.logical_date is not None:
        is_manual = inputs.run_type == "manual"
        interval = runs.infer_interval(task.dag, aware(inputs.logical_date), manual=is_manual)
        fields["data_interval_start"] = interval.start
        fields["data_interval_end"] = interval.end
    # Versions differ in the further fields that must be given, though they may be None.
    for name, field in names.RuntimeDagRun.model_fields.items():
        if field.is_required():
            fields.setdefault(name, None)
    return names.RuntimeDagRun(**fields)


def _loop_context(task: Operator, iteration: int) -> AirflowObject:
    """What the server tells a task about the loop around it."""
    loop = operators.loop_of(task)
    terminal = task.dag.get_task(loop.terminal_task_id)
    return sdk_models.LoopContext(
        node_id=loop.node_id,
        index=iteration,
        max_iterations=loop.max_iterations,
        terminal_task_id=terminal.task_id,
        terminal_is_mapped=bool(operators.expand_inputs(terminal)),
        region_id=uuid.uuid4(),
        trajectory=1,
    )


def _upstream_map_indexes(task: Operator, inputs: TaskInputs) -> dict[str, int | list[int]]:
    """Which instances of each upstream task in a mapped group feed this one. Before 3.2 the server tells that."""
    indexes: dict[str, int | list[int]] = {}
    for upstream in task.upstream_list:
        group = upstream.get_closest_mapped_task_group()
        if group is None:
            continue
        if group is task.get_closest_mapped_task_group():
            indexes[upstream.task_id] = inputs.map_index
        else:
            seeded = {key.map_index for key in inputs.xcoms if key.task_id == upstream.task_id}
            indexes[upstream.task_id] = sorted(seeded)
    return indexes


@contextmanager
def instance_with(task: Operator, inputs: TaskInputs) -> Iterator[RunningInstance]:
    # The test may have scripted answers with `mock_supervisor_comms`.
    double = getattr(task_runner, "SUPERVISOR_COMMS", None)
    if not isinstance(double, mock.NonCallableMock):
        double = None
    with set_supervisor_comms(MemoryComms(inputs, task, double)):
        yield instance(task, inputs)


def collect(inputs: TaskInputs) -> None:
    """Nothing is to be done, since `MemoryComms` writes to the inputs."""


def encode(key: XComKey, value: object) -> object:
    backend = names.xcom_backends.XCom
    if AIRFLOW < (3, 4):
        return backend.serialize_value(value, **key._asdict())
    place = names.XComCoordinate(key.dag_id, key.run_id, key.task_id)
    store = names.read(backend, "store_xcom")
    return store(place, key.map_index, key.key, value)


def decode(stored: object) -> object:
    backend = names.xcom_backends.XCom
    row = SimpleNamespace(value=stored)
    try:
        if AIRFLOW < (3, 4):
            return backend.deserialize_value(row)
        return names.read(backend, "load_xcom")(row)
    except ImportError:
        # Its class is not in allowed_deserialization_classes, which fails only a task that pulls it.
        return stored
