"""What a task that runs on its own can see, in place of a Dag run and a database."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple
from uuid import UUID

from pytest_windtunnel.compat.dag_protocols import Operator
from pytest_windtunnel.compat.run_protocols import AirflowObject, Arguments


class XComKey(NamedTuple):
    dag_id: str
    run_id: str
    task_id: str
    map_index: int
    key: str

    def unmapped(self) -> XComKey:
        """The same key of the same task, whichever of its instances pushed it."""
        return self._replace(map_index=-1)


@dataclass
class TaskInputs:
    """All that a task run on its own can see, and the XComs and messages that it leaves behind."""

    dag_id: str
    run_id: str
    logical_date: datetime | None
    start_date: datetime
    run_type: str = "manual"
    conf: dict[str, object] | None = None
    map_index: int = -1
    iteration: int = 1
    try_number: int = 1
    max_tries: int | None = None
    should_retry: bool | None = None
    task_reschedule_count: int = 0
    ti_id: UUID | str | None = None
    # The values of XComs are encoded, as the database would hold them.
    xcoms: dict[XComKey, object] = field(default_factory=dict)
    # What the iteration before has pushed, for a task of a loop.
    previous_xcoms: dict[XComKey, object] = field(default_factory=dict)
    # Those that were seeded by key alone, and stand in for the XCom of whichever task is asked.
    xcoms_of_any_task: dict[str, object] = field(default_factory=dict)
    # On Airflow 2, the rows that were written for those.
    stood_in: set[XComKey] = field(default_factory=set)
    variables: dict[str, str] = field(default_factory=dict, repr=False)
    connections: dict[str, Arguments] = field(default_factory=dict, repr=False)
    # The task's messages to the supervisor.
    sent: list[AirflowObject] = field(default_factory=list, repr=False)

    def stands_in(self, puller: Operator, dag_id: str, task_id: str, key: str) -> bool:
        """Whether a value seeded by key alone answers when `puller` asks for this task's XCom.

        A misspelt task id gets nothing. A puller with no upstream task may ask for any id.
        """
        if key not in self.xcoms_of_any_task or dag_id != self.dag_id:
            return False
        return task_id in puller.dag.task_dict or not puller.upstream_task_ids

    def is_pushed_by(self, task_id: str, key: XComKey) -> bool:
        """Whether the XCom belongs to the instance of that task which these inputs are for."""
        return key == XComKey(self.dag_id, self.run_id, task_id, self.map_index, key.key)
