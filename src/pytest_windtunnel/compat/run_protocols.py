"""The members that we use of Dag runs and task instances, for the type checker.

As in `dag_protocols`, these stand in for Airflow's classes in annotations, and import no Airflow. A member that only
some versions have says so, and is read only behind a check of the version.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias
from uuid import UUID

from pytest_windtunnel.compat.dag_protocols import DataInterval, Operator

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

# An object of Airflow's that no Protocol describes. Either a test gives or gets it, and may use any of its members, or
# its class is one of many, as with the messages to the supervisor.
AirflowObject: TypeAlias = Any
# What a task's code and templates are given, by name.
TemplateContext: TypeAlias = MutableMapping[str, Any]
# Keyword arguments on their way to Airflow.
Arguments: TypeAlias = dict[str, Any]


class SchedulerDag(Protocol):
    """A Dag as the scheduler has it: read back from its serialized form, without its code."""

    dag_id: str
    timetable: CoreTimetable
    task_dict: Mapping[str, Operator]
    # The arguments of these two differ between versions.
    create_dagrun: Callable[..., DagRun]
    next_dagrun_info: Callable[..., AirflowObject]
    # So do those of these two, which find and clear the instances to run again.
    partial_subset: Callable[..., SchedulerDag]
    clear: Callable[..., int]

    def get_task(self, task_id: str) -> Operator:
        """The task of that id. It raises if there is none."""


class CoreTimetable(Protocol):
    """A timetable that can compute runs. From Airflow 3.2, the one in an author's Dag cannot."""

    can_be_scheduled: bool
    generate_run_id: Callable[..., str]
    next_dagrun_info: Callable[..., AirflowObject]
    # From Airflow 3.2.
    next_dagrun_info_v2: Callable[..., AirflowObject]

    def infer_manual_data_interval(self, *, run_after: datetime) -> DataInterval:
        """The interval of a run that is started by hand at that moment."""


class DagRun(Protocol):
    """A row of the table of Dag runs."""

    id: int
    dag_id: str
    run_id: str
    # A member of Airflow's `DagRunState`, which equals its own text.
    state: str
    logical_date: datetime | None
    start_date: datetime | None
    data_interval_start: datetime | None
    data_interval_end: datetime | None
    # From Airflow 3.0.
    run_after: datetime
    # From Airflow 3.2.
    partition_key: str | None
    # Not a column: whoever reads the row sets it.
    dag: SchedulerDag
    task_instances: Sequence[TaskInstance]

    def notify_dagrun_state_changed(self, msg: str) -> None:
        """Tell the listeners of the run's present state."""

    def set_state(self, state: str) -> None:
        """Change the state, and the dates that go with it."""

    def update_state(
        self, *, session: Session, execute_callbacks: bool
    ) -> tuple[list[TaskInstance], AirflowObject | None]:
        """The scheduler's pass: the instances that may start, and the request for the Dag's callback if one is due."""

    def schedule_tis(self, tis: Iterable[TaskInstance], *, session: Session) -> int:
        """Mark the instances as scheduled, or finish those that need no worker."""


class TaskInstance(Protocol):
    """A row of the table of task instances."""

    # From Airflow 3.0.
    id: UUID | str
    dag_id: str
    run_id: str
    task_id: str
    # From Airflow 3.4 this also counts a loop's iterations, which `compat.coordinates` tells apart.
    map_index: int
    # A member of Airflow's `TaskInstanceState`, which equals its own text. None until it is scheduled.
    state: str | None
    try_number: int
    max_tries: int
    # From Airflow 3.4, where each try has a row. False for that of an earlier try.
    working_set: bool
    start_date: datetime | None
    end_date: datetime | None
    pool: str
    pool_slots: int

    # These three are set while it is deferred.
    trigger_id: int | None
    trigger_timeout: datetime | None
    next_method: str | None

    # Not a column: whoever reads the row sets it. It may be the scheduler's operator or the author's.
    task: Operator | None

    check_and_change_state_before_execution: Callable[..., bool]
    get_failed_dep_statuses: Callable[..., Iterable[AirflowObject]]
    handle_failure: Callable[..., None]
    next_retry_datetime: Callable[..., datetime]
    # From Airflow 3.4.
    expand_mapped_task: Callable[..., object]

    def refresh_from_db(self, *, session: Session) -> None:
        """Read the columns again."""

    def refresh_from_task(self, task: Operator) -> None:
        """Set `task`, and copy its settings to the columns."""


class RunningInstance(Protocol):
    """What a task's code knows as `ti`: a `RuntimeTaskInstance` on Airflow 3, and the row itself on Airflow 2."""

    id: UUID
    task_id: str
    task: Operator
    state: str | None
    start_date: datetime
    end_date: datetime | None

    def get_template_context(self) -> TemplateContext:
        """A context for the task."""

    def render_templates(self, *, context: TemplateContext) -> object:
        """Render the fields of `task` in place. A mapped task is first replaced with an operator of its class."""
