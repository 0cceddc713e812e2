"""The members that we use of a live Dag and of the objects in it, for the type checker.

Airflow's own classes move and change between versions, so mypy sees none of them. These Protocols stand in for
them in annotations, and import no Airflow. List a member here only if every supported version has it. One that
only some have, or that is private, is reached through a function of `compat`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from datetime import datetime, timedelta, tzinfo
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import jinja2


class Dag(Protocol):
    """A Dag as its file made it."""

    dag_id: str
    dag_display_name: str
    description: str | None
    doc_md: str | None
    # The path of its file.
    fileloc: str
    tags: Collection[str]
    # The owners of all its tasks, joined by commas.
    owner: str
    owner_links: Mapping[str, str]
    # For each role, its actions by resource.
    access_control: Mapping[str, Any] | None

    timetable: Timetable
    timezone: tzinfo
    start_date: datetime | None
    end_date: datetime | None
    catchup: bool
    dagrun_timeout: timedelta | None
    is_paused_upon_creation: bool | None

    tasks: Sequence[Operator]
    task_ids: Sequence[str]
    task_dict: Mapping[str, Operator]
    # Every group but the root, by its full id.
    task_group_dict: Mapping[str, TaskGroup]
    default_args: Mapping[str, Any]
    params: Params

    user_defined_macros: Mapping[str, Any] | None
    user_defined_filters: Mapping[str, Any] | None
    jinja_environment_kwargs: Mapping[str, Any] | None

    # Each is one callback, a list of them, or None.
    on_success_callback: object
    on_failure_callback: object

    def __enter__(self) -> Dag: ...

    def __exit__(self, *exc_info: object) -> None: ...

    def add_task(self, task: Operator) -> None:
        """Make the task one of this Dag's."""

    def topological_sort(self) -> Sequence[Operator]:
        """Its tasks, each after those upstream of it."""

    def get_task(self, task_id: str) -> Operator:
        """The task of that id. It raises if there is none."""

    def get_template_env(self) -> jinja2.Environment:
        """A new Jinja environment, with the Dag's search path, macros and filters."""


class DagBag(Protocol):
    """The Dags of a folder, and the errors of its files."""

    dags: dict[str, Dag]
    # By the path of the file.
    import_errors: dict[str, str]


class Operator(Protocol):
    """A task of a Dag, mapped or not. `compat.operators` reads the arguments that it was given."""

    task_id: str
    # The name of the operator's class, also for a mapped task.
    task_type: str
    dag_id: str
    dag: Dag
    owner: str
    email: str | Collection[str] | None

    start_date: datetime | None
    end_date: datetime | None
    retries: int | None
    retry_delay: timedelta
    max_retry_delay: timedelta | None
    execution_timeout: timedelta | None
    # A member of Airflow's `TriggerRule`, which equals its own text.
    trigger_rule: str
    is_teardown: bool
    pool: str
    pool_slots: int
    # Airflow checks its type only for a task that is not mapped, and lets None through.
    priority_weight: object
    queue: str
    max_active_tis_per_dag: int | None
    executor_config: Mapping[str, Any] | None

    upstream_task_ids: Collection[str]
    downstream_task_ids: Collection[str]
    upstream_list: Sequence[Operator]
    downstream_list: Sequence[Operator]
    # Assets, or any other object that stands for lineage.
    inlets: Sequence[object]
    outlets: Sequence[object]

    template_fields: Collection[str]
    # The endings by which Airflow takes a field's text for the name of a file.
    template_ext: Collection[str]
    # A mapped task may have a plain dict.
    params: Params | None

    # A mapped task has this only once it is rendered.
    do_xcom_push: bool

    def prepare_for_execution(self) -> Operator:
        """A copy to run, in which setting an attribute no longer changes the Dag."""

    def has_dag(self) -> bool:
        """Whether it has been added to a Dag. Reading `dag` raises until then."""

    def get_flat_relative_ids(self, *, upstream: bool) -> set[str]:
        """The ids of all the tasks before it, or after it, at any distance."""

    def iter_mapped_task_groups(self) -> Iterator[TaskGroup]:
        """The mapped groups around it, from the innermost outwards."""

    def get_closest_mapped_task_group(self) -> TaskGroup | None:
        """The innermost mapped group around it."""


class MappedOperator(Operator, Protocol):
    """A task that `expand` or `expand_kwargs` made. It has no instance of its class until it runs."""

    operator_class: type
    # The arguments that all its instances share.
    partial_kwargs: Mapping[str, Any]


class TaskGroup(Protocol):
    """A group of tasks within a Dag."""

    # With the ids of the groups around it. The root group has none.
    group_id: str | None
    # Its tasks that wait for no other task of the group.
    roots: Sequence[Operator]
    # Its tasks that no other task of the group waits for.
    leaves: Sequence[Operator]
    parent_group: TaskGroup | None
    default_args: Mapping[str, Any]
    # What `>>` has put directly before it and after it.
    upstream_task_ids: Collection[str]
    downstream_task_ids: Collection[str]
    upstream_group_ids: Collection[str]
    downstream_group_ids: Collection[str]

    def iter_tasks(self) -> Iterator[Operator]:
        """Its tasks, and those of the groups within it."""


class XComArg(Protocol):
    """One key of a task's output, as given to another task's argument."""

    operator: Operator
    key: str


class Notifier(Protocol):
    """A callback that has templated fields, which Airflow renders before it calls it."""

    template_fields: Collection[str]
    template_ext: Collection[str]


class Params(Protocol):
    """The params of a Dag or a task. Iterating gives their names."""

    def __iter__(self) -> Iterator[str]: ...

    def __len__(self) -> int: ...

    def __contains__(self, name: object) -> bool: ...

    def get_param(self, name: str) -> Param:
        """The param itself, where indexing would validate it and give its value."""

    def dump(self) -> dict[str, Any]:
        """The value of each, or None where that is not valid."""


class Param(Protocol):
    """One param, with its default and the JSON schema that a value must fit."""

    value: Any
    has_value: bool
    schema: dict[str, Any]
    # Called with a value, it validates and keeps that. Called with none, it validates the default.
    resolve: Callable[..., Any]


class Timetable(Protocol):
    """A Dag's schedule. `compat.timetables` tells its kinds apart."""

    # False where runs start only by hand.
    can_be_scheduled: bool


class DataInterval(Protocol):
    """The span of time that a run is to process."""

    start: datetime
    end: datetime


class DagRunInfo(Protocol):
    """The dates of a run that a timetable has scheduled."""

    logical_date: datetime
    data_interval: DataInterval
    run_after: datetime
