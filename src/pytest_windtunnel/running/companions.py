"""The one-task shortcuts that Airflow's own tests build on `dag_maker`."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from sqlalchemy.orm import Session

from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.dag_protocols import Operator
from pytest_windtunnel.compat.run_protocols import AirflowObject, Arguments, TaskInstance
from pytest_windtunnel.running import instances
from pytest_windtunnel.running.clock import now
from pytest_windtunnel.running.dag_maker import DagMaker
from pytest_windtunnel.running.isolation import fresh_copy, inside_task
from pytest_windtunnel.running.runs import UNSET, UnsetType
from pytest_windtunnel.running.workers import render_operator, worker
from pytest_windtunnel.sandbox import database

# These go to the EmptyOperator; other keywords go to the Dag.
_TASK_ARGUMENTS = (
    "task_display_name",
    "max_active_tis_per_dag",
    "max_active_tis_per_dagrun",
    "pool",
    "executor_config",
    "trigger_rule",
    "on_success_callback",
    "on_execute_callback",
    "on_failure_callback",
    "on_retry_callback",
    "on_skipped_callback",
    "inlets",
    "outlets",
    "email",
)
# Seconds, as in Airflow's own fixture. The test calls `execute` itself, so the sensor really waits.
_SENSOR_TIMEOUT = 7
# These are set on the task instance.
_COLUMNS = ("hostname", "unixname", "pid", "external_executor_id", "last_heartbeat_at")


class RunnableInstance:
    """A stored task instance that also knows its operator, and so can run and render."""

    __slots__ = ("_operator", "_ti")

    def __init__(self, ti: TaskInstance, operator: Operator) -> None:
        object.__setattr__(self, "_ti", ti)
        object.__setattr__(self, "_operator", operator)

    def run(self, **flags: Any) -> AirflowObject:
        """Make one attempt; return the instance as the task saw it."""
        __tracebackhide__ = True
        attempt = instances.run_once(self._ti, self._operator, **flags)
        if attempt is None:
            return self._ti
        return attempt.ti

    def get_template_context(self, session: Session | None = None) -> AirflowObject:
        session = session or database.session()
        return worker().lasting_context(self._ti, self._operator, session)

    def render_templates(self, context: Mapping[str, object] | None = None) -> AirflowObject:
        """Return a rendered copy of the operator."""
        __tracebackhide__ = True
        task = fresh_copy(self._operator)
        session = database.session()
        with inside_task(task, f"Task {task.task_id!r}"), worker().context_of(self._ti, task, session) as own:
            for name, value in (context or {}).items():
                if name not in ("ti", "task"):
                    own[name] = value
            return render_operator(own["ti"], own)

    # These two let a session take the wrapper for the instance.
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._ti)

    @property
    def __dict__(self) -> dict[str, object]:  # type: ignore[override]
        return self._ti.__dict__

    def __getattr__(self, name: str) -> AirflowObject:
        return getattr(self._ti, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._ti, name, value)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._ti

    def __hash__(self) -> int:
        return hash(self._ti)

    def __repr__(self) -> str:
        return repr(self._ti)


def _take(wanted: tuple[str, ...], arguments: Arguments) -> Arguments:
    """Remove the wanted arguments, and return them."""
    taken = {}
    for name in wanted:
        if name in arguments:
            taken[name] = arguments.pop(name)
    return taken


def _take_task_arguments(task_id: str, arguments: Arguments) -> Arguments:
    """Remove the EmptyOperator's arguments from among the Dag's, and return those that are not None."""
    own = {"task_id": task_id}
    for name, value in _take(_TASK_ARGUMENTS, arguments).items():
        if value is not None:
            own[name] = value
    return own


class _Companion:
    def __init__(self, maker: DagMaker) -> None:
        self._maker = maker


class CreateTaskOfOperator(_Companion):
    def __call__(
        self, operator_class: type, *, dag_id: str, session: Session | None = None, **kwargs: Any
    ) -> AirflowObject:
        """Store a Dag of one operator, and return the operator."""
        __tracebackhide__ = True
        if issubclass(operator_class, names.BaseSensorOperator):
            kwargs.setdefault("timeout", _SENSOR_TIMEOUT)
        with self._maker(dag_id, session=session):
            return operator_class(**kwargs)


class CreateTaskInstanceOfOperator(_Companion):
    def __call__(
        self,
        operator_class: type,
        *,
        dag_id: str,
        template_searchpath: object = None,
        logical_date: datetime | UnsetType | None = UNSET,
        session: Session | None = None,
        **kwargs: Any,
    ) -> RunnableInstance:
        """Store a Dag of one operator and a run, and return the task's instance."""
        __tracebackhide__ = True
        with self._maker(dag_id, template_searchpath=template_searchpath, session=session):
            operator = operator_class(**kwargs)
        ti = self._maker.create_ti(operator.task_id, dag_run_kwargs={"logical_date": logical_date})
        return RunnableInstance(ti, operator)


class CreateDummyDag(_Companion):
    def __call__(
        self,
        dag_id: str = "dag",
        task_id: str = "op1",
        with_dagrun_type: str | None = "scheduled",
        **kwargs: Any,
    ) -> tuple[AirflowObject, AirflowObject]:
        """Store a Dag of one `EmptyOperator` and, unless the type is None, a run."""
        __tracebackhide__ = True
        arguments = _take_task_arguments(task_id, kwargs)
        with self._maker(dag_id, **kwargs) as dag:
            operator = names.EmptyOperator(**arguments)
        if with_dagrun_type is not None:
            self._maker.create_dagrun(run_type=with_dagrun_type)
        return dag, operator


class CreateTaskInstance(_Companion):
    def __call__(
        self,
        dag_id: str = "dag",
        task_id: str = "op1",
        logical_date: datetime | UnsetType | None = UNSET,
        state: str | None = None,
        dagrun_state: str | None = None,
        run_id: str | None = None,
        run_type: str | None = None,
        map_index: int = -1,
        *,
        data_interval: object = UNSET,
        run_after: datetime | None = None,
        task: AirflowObject = None,
        **kwargs: Any,
    ) -> RunnableInstance:
        """Store a Dag of one `EmptyOperator` and a run dated now; return the task's instance."""
        __tracebackhide__ = True
        arguments = _take_task_arguments(task_id, kwargs)
        columns = _take(_COLUMNS, kwargs)
        with self._maker(dag_id, **kwargs):
            operator = task or names.EmptyOperator(**arguments)
            if not operator.has_dag():
                self._maker.dag.add_task(operator)
        if logical_date is UNSET:
            logical_date = now()
        run = self._maker.create_dagrun(
            logical_date=logical_date,
            data_interval=data_interval,
            run_after=run_after,
            state=dagrun_state,
            run_id=run_id,
            run_type=run_type,
        )
        ti = self._maker.create_ti(operator.task_id, run)
        ti.state = state
        ti.map_index = map_index
        for name, value in columns.items():
            setattr(ti, name, value)
        self._maker.session.commit()
        return RunnableInstance(ti, operator)
