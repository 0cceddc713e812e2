"""The one-task shortcuts that Airflow's own tests build on `dag_maker`."""

from __future__ import annotations

from typing import Any

from pytest_windtunnel.compat import names
from pytest_windtunnel.running import instances
from pytest_windtunnel.running.clock import now
from pytest_windtunnel.running.dag_maker import DagMaker
from pytest_windtunnel.running.isolation import fresh_copy, inside_task
from pytest_windtunnel.running.runs import UNSET
from pytest_windtunnel.running.workers import worker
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
# Seconds, as in Airflow's own fixture. A test calls `execute` itself, so no wait is skipped.
_SENSOR_TIMEOUT = 7
_COLUMNS = ("hostname", "unixname", "pid", "external_executor_id", "last_heartbeat_at")


class RunnableInstance:
    """A stored task instance that also knows its operator, and so can run and render."""

    __slots__ = ("_operator", "_ti")

    def __init__(self, ti: Any, operator: Any) -> None:
        object.__setattr__(self, "_ti", ti)
        object.__setattr__(self, "_operator", operator)

    def run(self, **flags: Any) -> Any:
        """Make one attempt; return the instance as the task saw it."""
        __tracebackhide__ = True
        attempt = instances.run_once(self._ti, self._operator, **flags)
        return attempt.ti if attempt else self._ti

    def get_template_context(self, session: Any = None) -> Any:
        session = session or database.session()
        return worker().lasting_context(self._ti, self._operator, session)

    def render_templates(self, context: Any = None) -> Any:
        """Return a rendered copy of the operator."""
        __tracebackhide__ = True
        task, session = fresh_copy(self._operator), database.session()
        with inside_task(task, f"Task {task.task_id!r}"), worker().context_of(self._ti, task, session) as own:
            own.update({k: v for k, v in (context or {}).items() if k not in ("ti", "task")})
            return worker().render(own["ti"], own)

    # These two let a session take the wrapper for the instance.
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._ti)

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        return vars(self._ti)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ti, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._ti, name, value)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._ti

    def __hash__(self) -> int:
        return hash(self._ti)

    def __repr__(self) -> str:
        return repr(self._ti)


def _empty_task(task_id: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Take the task's arguments out of the Dag's."""
    taken = {name: arguments.pop(name) for name in _TASK_ARGUMENTS if name in arguments}
    return {"task_id": task_id, **{name: v for name, v in taken.items() if v is not None}}


class _Companion:
    def __init__(self, maker: DagMaker) -> None:
        self._maker = maker


class CreateTaskOfOperator(_Companion):
    def __call__(self, operator_class: Any, *, dag_id: str, session: Any = None, **kwargs: Any) -> Any:
        """Store a Dag of one operator, and return the operator."""
        __tracebackhide__ = True
        if issubclass(operator_class, names.BaseSensorOperator):
            kwargs.setdefault("timeout", _SENSOR_TIMEOUT)
        with self._maker(dag_id, session=session):
            return operator_class(**kwargs)


class CreateTaskInstanceOfOperator(_Companion):
    def __call__(
        self,
        operator_class: Any,
        *,
        dag_id: str,
        template_searchpath: Any = None,
        logical_date: Any = UNSET,
        session: Any = None,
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
        with_dagrun_type: Any = "scheduled",
        **kwargs: Any,
    ) -> tuple[Any, Any]:
        """Store a Dag of one `EmptyOperator` and, unless the type is None, a run."""
        __tracebackhide__ = True
        arguments = _empty_task(task_id, kwargs)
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
        logical_date: Any = UNSET,
        state: Any = None,
        dagrun_state: Any = None,
        run_id: str | None = None,
        run_type: Any = None,
        map_index: int = -1,
        *,
        data_interval: Any = UNSET,
        run_after: Any = None,
        task: Any = None,
        **kwargs: Any,
    ) -> RunnableInstance:
        """Store a Dag of one `EmptyOperator` and a run dated now; return the task's instance."""
        __tracebackhide__ = True
        arguments = _empty_task(task_id, kwargs)
        columns = {name: kwargs.pop(name) for name in _COLUMNS if name in kwargs}
        with self._maker(dag_id, **kwargs):
            operator = task or names.EmptyOperator(**arguments)
            if not operator.has_dag():
                self._maker.dag.add_task(operator)
        run = self._maker.create_dagrun(
            logical_date=now() if logical_date is UNSET else logical_date,
            data_interval=data_interval,
            run_after=run_after,
            state=dagrun_state,
            run_id=run_id,
            run_type=run_type,
        )
        ti = self._maker.create_ti(operator.task_id, run)
        for name, value in {"state": state, "map_index": map_index, **columns}.items():
            setattr(ti, name, value)
        self._maker.session.commit()
        return RunnableInstance(ti, operator)
