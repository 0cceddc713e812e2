"""`dag_maker`: writing a Dag in a test, storing it and running it, with the defaults of Airflow's own fixture."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from types import ModuleType, TracebackType
from typing import Any

from sqlalchemy.orm import Session

from pytest_windtunnel.compat import names, operators
from pytest_windtunnel.compat.coordinates import Coordinates, coordinates_of
from pytest_windtunnel.compat.dag_protocols import Dag, Operator
from pytest_windtunnel.compat.run_protocols import (
    AirflowObject,
    Arguments,
    DagRun,
    SchedulerDag,
    TaskInstance,
)
from pytest_windtunnel.running import assets, dags, instances, runs, scheduler
from pytest_windtunnel.running.dags import StoredDags
from pytest_windtunnel.running.driver import DriveOptions, drive
from pytest_windtunnel.running.outcomes import DagRunResult, task_key
from pytest_windtunnel.running.runs import UNSET, UnsetType
from pytest_windtunnel.running.stubs import Stubs, StubTable
from pytest_windtunnel.running.triggerer import DEFAULT_TRIGGER_TIMEOUT
from pytest_windtunnel.running.workers import prepare_dag_runs
from pytest_windtunnel.sandbox import database


class SerializedDagProxy:
    """What `with dag_maker(serialized=True)` yields: the author's Dag in the block, the scheduler's after it."""

    __slots__ = ("_authored", "_current")

    def __init__(self, authored: Dag, current: Callable[[], Dag | SchedulerDag]) -> None:
        object.__setattr__(self, "_authored", authored)
        object.__setattr__(self, "_current", current)

    @property
    def task(self) -> AirflowObject:
        return self._authored.task

    def add_task(self, task: AirflowObject) -> None:
        self._authored.add_task(task)
        self._current()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._current())

    def __getattr__(self, name: str) -> AirflowObject:
        return getattr(self._current(), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._current(), name, value)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._current() or bool(self._current() == other)

    def __hash__(self) -> int:
        return hash(self._authored.dag_id)

    def __repr__(self) -> str:
        return repr(self._current())


@dataclass
class _MadeDag:
    """The Dag of one call to `dag_maker`, and what has been stored of it."""

    dag: Dag
    start_date: datetime | None
    session: Session
    bundle_name: str
    bundle_version: str | None
    activate_assets: bool
    wants_proxy: bool
    # Whether its `with` block is running.
    is_open: bool = False
    # Its row in the table of serialized Dags, and the Dag that was read back from that.
    row: AirflowObject = None
    serialized: SchedulerDag | None = None
    # The latest.
    run: DagRun | None = None


class DagMaker:
    """Call it to make a Dag, and add the tasks in a `with` block. Attributes follow the latest."""

    def __init__(
        self, stored_dags: StoredDags, test_file: str, module: ModuleType | None, serialized: bool
    ) -> None:
        prepare_dag_runs()
        self._stored_dags = stored_dags
        self._test_file = test_file
        self._module = module
        self._serialized_by_default = serialized
        self._all: dict[str, _MadeDag] = {}
        self._latest: _MadeDag | None = None
        self._entered: list[_MadeDag] = []

    def __call__(
        self,
        dag_id: str | None = None,
        schedule: object = UNSET,
        serialized: bool | None = None,
        activate_assets: bool = True,
        fileloc: str | None = None,
        relative_fileloc: str | None = None,
        bundle_name: str | None = None,
        bundle_version: str | None = None,
        session: Session | None = None,
        **dag_kwargs: object,
    ) -> DagMaker:
        __tracebackhide__ = True
        start_date = runs.dag_start_date(dag_kwargs, self._module)
        dag_kwargs["start_date"] = start_date
        if schedule is UNSET:
            schedule = _default_schedule(start_date)
        if dag_id is None:
            dag_id = self._stored_dags.new_dag_id()
        if serialized is None:
            serialized = self._serialized_by_default
        dag = dags.new(dag_id, schedule=schedule, **dag_kwargs)
        dags.locate(dag, str(fileloc or self._test_file), relative_fileloc)
        if start_date:
            # The Dag's own has the Dag's time zone, where the given one had none.
            start_date = dag.start_date
        self._latest = _MadeDag(
            dag=dag,
            start_date=start_date,
            session=session or database.session(),
            bundle_name=bundle_name or "dag_maker",
            bundle_version=bundle_version,
            activate_assets=activate_assets,
            wants_proxy=serialized,
        )
        self._all[dag_id] = self._latest
        return self

    def __enter__(self) -> AirflowObject:
        __tracebackhide__ = True
        made = self._made
        made.dag.__enter__()
        made.is_open = True
        self._entered.append(made)
        if made.wants_proxy:
            return SerializedDagProxy(made.dag, lambda: self._serialized(made) or made.dag)
        return made.dag

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        __tracebackhide__ = True
        made = self._entered.pop()
        made.dag.__exit__(kind, error, trace)
        made.is_open = False
        if kind is None:
            self._store(made)

    @property
    def _made(self) -> _MadeDag:
        __tracebackhide__ = True
        if self._latest is None:
            raise RuntimeError("There is no Dag yet: write `with dag_maker(): ...` first.")
        return self._latest

    @property
    def _stored(self) -> _MadeDag:
        __tracebackhide__ = True
        if self._made.row is None:
            raise RuntimeError("The Dag is stored when its `with dag_maker(...)` block ends.")
        return self._made

    def _store(self, made: _MadeDag) -> None:
        __tracebackhide__ = True
        for task in made.dag.tasks:
            _unwrap_dag_of(task, made.dag)
        made.serialized = None
        made.row = self._stored_dags.store(
            made.dag,
            made.bundle_name,
            made.bundle_version,
            made.session,
            is_paused=bool(made.dag.is_paused_upon_creation),
            activate_assets=made.activate_assets,
        )

    def _serialized(self, made: _MadeDag) -> SchedulerDag | None:
        """The scheduler's view of the Dag. None until it is stored, and while a proxy stands for the author's."""
        if made.row is None or (made.is_open and made.wants_proxy):
            return None
        serialized = made.serialized or made.row.dag
        added_through_proxy = made.dag.task_dict.keys() - serialized.task_dict.keys()
        if made.wants_proxy and added_through_proxy:
            self._store(made)
            serialized = made.row.dag
        made.serialized = serialized
        return serialized

    @property
    def dag(self) -> AirflowObject:
        """The Dag as written, never the serialized one."""
        return self._made.dag

    @property
    def session(self) -> Session:
        return self._made.session

    @property
    def start_date(self) -> datetime | None:
        if self._latest is None:
            return None
        return self._latest.start_date

    @property
    def bundle_name(self) -> str:
        return self._made.bundle_name

    @property
    def bundle_version(self) -> str | None:
        return self._made.bundle_version

    @property
    def serialized_dag(self) -> AirflowObject:
        if self._latest is None:
            return None
        return self._serialized(self._latest)

    @property
    def serialized_model(self) -> AirflowObject:
        return self._stored.row

    @serialized_model.setter
    def serialized_model(self, row: AirflowObject) -> None:
        self._made.row = row
        self._made.serialized = None

    @property
    def dag_model(self) -> AirflowObject:
        return dags.model(self._stored.dag.dag_id, self.session)

    @property
    def timetable(self) -> AirflowObject:
        """The scheduler's timetable, which can compute runs."""
        return self._scheduler_dag().timetable

    @property
    def dag_run(self) -> AirflowObject:
        """The latest run of the latest Dag."""
        if self._made.run is None:
            raise RuntimeError("There is no run yet: call dag_maker.create_dagrun() first.")
        return self._made.run

    @property
    def dagbag(self) -> AirflowObject:
        """A `DagBag` of all the Dags that this test has stored."""
        stored = {dag_id: made.dag for dag_id, made in self._all.items() if made.row is not None}
        return dags.bag_of(stored)

    def _scheduler_dag(self) -> SchedulerDag:
        __tracebackhide__ = True
        made = self._stored
        return self._serialized(made) or made.row.dag

    def get_serialized_data(self) -> dict[str, Any]:
        return self.serialized_model.data

    def sync_dag_to_db(self) -> AirflowObject:
        """Store the latest Dag again, and return the scheduler's view of it."""
        __tracebackhide__ = True
        self._store(self._made)
        return self.serialized_dag

    def sync_dagbag_to_db(self) -> AirflowObject:
        """Store all of this test's Dags again, and return the scheduler's view of the latest."""
        __tracebackhide__ = True
        for made in self._all.values():
            if made.row is not None and made is not self._latest:
                self._store(made)
        return self.sync_dag_to_db()

    def create_dagrun(
        self, *, logical_date: datetime | UnsetType | None = UNSET, **kwargs: object
    ) -> AirflowObject:
        """Commit and return a run: manual, running, at the Dag's start and named `test`."""
        __tracebackhide__ = True
        run = self._new_run({"logical_date": logical_date, **kwargs})
        runs.give_tasks(run, kwargs.get("session") or self.session)
        return run

    def _new_run(self, given: Arguments) -> DagRun:
        __tracebackhide__ = True
        made = self._stored
        dag: AirflowObject = self._scheduler_dag()
        given = dict(given)
        session = given.pop("session", None) or made.session
        arguments = runs.made_run(dag, made.start_date, given)
        if scheduler.authoring_dag_schedules() and not made.wants_proxy:
            dag = made.dag
        made.run = runs.create(dag, session, **arguments)
        return made.run

    def create_dagrun_after(self, dagrun: AirflowObject, **kwargs: object) -> AirflowObject:
        """Create the run that the timetable schedules after this one."""
        __tracebackhide__ = True
        info = runs.next_info(self._scheduler_dag(), dagrun)
        if info is None:
            raise ValueError(f"The timetable schedules no run after {dagrun.run_id!r}.")
        following = runs.arguments_of(info)
        if "logical_date" in kwargs:
            del following["data_interval"]
        following["run_type"] = "scheduled"
        following.update(kwargs)
        return self.create_dagrun(**following)

    def _run_for(self, dag_run: DagRun | None, dag_run_kwargs: Arguments | None) -> DagRun:
        """The given run, or else a new one."""
        __tracebackhide__ = True
        if dag_run is None:
            return self.create_dagrun(**(dag_run_kwargs or {}))
        if dag_run_kwargs is not None:
            raise ValueError("Pass dag_run, or dag_run_kwargs to create one, not both.")
        if dag_run.dag_id != self.dag.dag_id:
            raise ValueError(f"The run is of Dag {dag_run.dag_id!r}, not {self.dag.dag_id!r}.")
        return dag_run

    def create_ti(
        self,
        task_id: str,
        dag_run: AirflowObject = None,
        dag_run_kwargs: Arguments | None = None,
        map_index: int = -1,
    ) -> AirflowObject:
        """The task's instance in the given run, or in a new one."""
        __tracebackhide__ = True
        dag = self._scheduler_dag()
        if task_id not in self.dag.task_dict:
            raise ValueError(f"No task {task_id!r}; the Dag has {sorted(self.dag.task_ids)}.")
        run = self._run_for(dag_run, dag_run_kwargs)
        self.session.flush()
        task = dag.task_dict.get(task_id)
        unexpanded = self._latest_instance(run, task_id, -1)
        if map_index >= 0 and unexpanded and runs.can_expand(task, run, self.session):
            runs.expand(unexpanded, task, self.session)
        ti = self._latest_instance(run, task_id, map_index)
        if ti is None:
            keys = sorted(instances.key_of(ti, self.session) for ti in runs.instances(run, self.session))
            raise ValueError(f"No instance {task_key(task_id, map_index)!r}; the run has {keys}.")
        ti.task = task
        if scheduler.authoring_dag_schedules():
            ti.task = self.dag.task_dict[task_id]
        return ti

    def _latest_instance(self, run: DagRun, task_id: str, map_index: int) -> TaskInstance | None:
        """The run's instance with that index, or None. In a loop, it is that of the latest iteration."""
        of_task = [ti for ti in runs.instances(run, self.session) if ti.task_id == task_id]
        places = [coordinates_of(ti, self.session) for ti in of_task]
        iterations = [place.iteration for place in places if place.iteration]
        wanted = Coordinates(task_id, map_index, max(iterations, default=None))
        for ti, place in zip(of_task, places, strict=True):
            if place == wanted:
                return ti
        return None

    def run_ti(
        self,
        task_id: str,
        dag_run: AirflowObject = None,
        dag_run_kwargs: Arguments | None = None,
        map_index: int = -1,
        **flags: Any,
    ) -> AirflowObject:
        """Make one attempt at a task, if its dependencies are met, and raise what it raises.

        The flags are those of `run_task_instance`.
        """
        __tracebackhide__ = True
        ti = self.create_ti(task_id, dag_run, dag_run_kwargs, map_index)
        self.session.commit()
        flags["session"] = flags.get("session") or self.session
        return instances.run_task_instance(ti, self.dag.task_dict[task_id], **flags)

    def run(
        self,
        dag_run: AirflowObject = None,
        *,
        conf: Mapping[str, object] | None = None,
        stub: StubTable | None = None,
        only: Iterable[str | type] | None = None,
        dag_run_kwargs: Arguments | None = None,
        run_triggerer: bool = False,
        trigger_timeout: float = DEFAULT_TRIGGER_TIMEOUT,
    ) -> DagRunResult:
        """Run the whole Dag. Tasks' exceptions end up in the result."""
        __tracebackhide__ = True
        stubs = Stubs(stub, only)
        stubs.require_matches([self.dag])
        if conf is not None:
            if dag_run is not None:
                raise ValueError("Pass dag_run, or conf for a new one, not both.")
            dag_run_kwargs = runs.merged(dag_run_kwargs, {"conf": conf})
        if dag_run is None:
            run = self._new_run_to_drive(dag_run_kwargs or {})
        else:
            run = self._run_for(dag_run, dag_run_kwargs)
        return drive(run, self.dag, self.session, DriveOptions(stubs, run_triggerer, trigger_timeout))

    def _new_run_to_drive(self, given: Arguments) -> DagRun:
        """A new run. If it is of the type that assets start, it gets the Dag's unconsumed events."""
        __tracebackhide__ = True
        arguments = assets.run_defaults(self.dag, given)
        if not arguments:
            return self._new_run(given)
        arguments["run_id"] = "test"
        arguments.update(given)
        events = assets.unconsumed_events(self.dag, self.session)
        run = self._new_run(arguments)
        assets.consume(run, events, self.session)
        return run

    def cleanup(self) -> None:
        """Delete this test's Dags and their runs now. The end of the test does so anyway."""
        for made in self._all.values():
            made.session.rollback()
        dags.forget(self._all, database.session())


def _default_schedule(start_date: datetime | None) -> timedelta | None:
    # Airflow 2 refuses a schedule with no start.
    if not start_date:
        return None
    return timedelta(days=1)


def _unwrap_dag_of(task: Operator, dag: Dag) -> None:
    """Give the real Dag to a task that was made with `Operator(dag=proxy)`."""
    if type(task.dag) is not SerializedDagProxy:
        return
    attribute = names.spelling("operators_dag")
    if operators.is_mapped(task):
        attribute = "dag"
    object.__setattr__(task, attribute, dag)
