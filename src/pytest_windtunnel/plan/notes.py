"""What the plan tells a file's child, and what that notes. All that it notes is masked, and survives JSON."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from pytest_windtunnel.parsing import codec
from pytest_windtunnel.parsing.jobs import FileCheck
from pytest_windtunnel.parsing.records import FileRecord, Location, RenderedField

USAGE = FileCheck("plan_usage", "pytest_windtunnel.plan.file_usage")
BEHAVIOUR = FileCheck("plan_behaviour", "pytest_windtunnel.plan.behaviour")
BACKLOG = FileCheck("plan_backlog", "pytest_windtunnel.plan.backlog")

# The arguments of a Dag or a task that the plan leaves out.
DOCUMENTATION = ("doc", "doc_md", "doc_json", "doc_yaml", "doc_rst")


@dataclass(frozen=True)
class Viewpoint:
    """What makes the two sides comparable. It is the argument of a job with `BEHAVIOUR`."""

    moment: datetime
    # Folders, each with the text that takes its place, in the order in which they are replaced.
    labels: tuple[tuple[str, str], ...]
    # For the base: the checkout, and its copy.
    checkout: str = ""
    copy: str = ""


@dataclass(frozen=True)
class Need:
    """One use of something that production must have."""

    # "Variable", "Connection", "pool", "queue" or "module".
    kind: str
    name: str
    location: Location
    # False for a key that has a default, or that is only an operator's default.
    is_certain: bool = True


@dataclass(frozen=True)
class TaskLink:
    """A task, or a Dag's callback, that names another Dag or task."""

    dag_id: str
    task_id: str
    # Such as "waits for" or "triggers".
    verb: str
    target: str
    target_tasks: tuple[str, ...]
    location: Location


@dataclass(frozen=True)
class AssetLink:
    """An asset that a Dag's tasks update, or that its schedule waits for."""

    dag_id: str
    # Its name, its URI, or both.
    names: tuple[str, ...]


@dataclass(frozen=True)
class FileUsage:
    """What one file reads and uses."""

    # The user's files that it read or may import later, and the folders that it listed.
    read: tuple[str, ...] = ()
    listed: tuple[str, ...] = ()
    # Whether its import starts a program, which may read any file.
    starts_programs: bool = False
    needs: tuple[Need, ...] = ()
    links: tuple[TaskLink, ...] = ()
    updated_assets: tuple[AssetLink, ...] = ()
    awaited_assets: tuple[AssetLink, ...] = ()


@dataclass(frozen=True)
class CodePart:
    """A function, a class without its methods, a value or an import that a task's code reaches."""

    # Such as "function purge".
    name: str
    # It differs if the part does. Comments, layout and the part's file play no role.
    digest: str
    # What a reviewer is shown of it.
    text: str
    location: Location
    # The files that its strings, or its value, may name.
    file_names: tuple[str, ...] = ()


@dataclass(frozen=True)
class TaskBehaviour:
    """What one task does."""

    task_id: str
    # Its operator, its dependencies and those of its arguments that are not templates, as `dag_diff` reads them.
    arguments: dict[str, Any]
    # Its templated fields: rendered, and by argument as they are written.
    rendered: tuple[RenderedField, ...]
    written: dict[str, Any]
    # Positions in `FileBehaviour.parts`.
    code: tuple[int, ...]


@dataclass(frozen=True)
class DateRange:
    """The dates between which a Dag catches up, as timestamps. None leaves an end open."""

    earliest: float | None = None
    latest: float | None = None


@dataclass(frozen=True)
class DagBehaviour:
    """What one Dag does."""

    dag_id: str
    location: Location
    # Why it cannot be described. The fields below are then empty.
    problem: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    tasks: tuple[TaskBehaviour, ...] = ()
    group_ids: tuple[str, ...] = ()
    # The code of its own callbacks and of its timetable, and what its file sets for all tasks.
    code: tuple[int, ...] = ()
    schedule: str = ""
    next_runs: tuple[str, ...] = ()
    # None if it does not catch up.
    catches_up: DateRange | None = None


@dataclass(frozen=True)
class FileBehaviour:
    """What the Dags of one file do."""

    dags: tuple[DagBehaviour, ...]
    parts: tuple[CodePart, ...]
    # For each loaded file of the user's, the lines that the import ran. Then those that constructed a Dag or a task.
    lines_run: dict[str, tuple[int, ...]]
    constructions: tuple[Location, ...]


@dataclass(frozen=True)
class Backlog:
    """The runs that a Dag which catches up is behind with."""

    dag_id: str
    # All that are due, and those of them that the base did not schedule.
    due: int
    new: int
    is_estimate: bool
    # The date of the first new one.
    first_day: str


@dataclass(frozen=True)
class FileBacklogs:
    """The backlogs that a job with `BACKLOG` asked for."""

    backlogs: tuple[Backlog, ...]


def usage_of(record: FileRecord) -> FileUsage:
    """It is empty for a file whose parse crashed."""
    if USAGE.name not in record.facts:
        return FileUsage()
    return codec.decode(FileUsage, record.facts[USAGE.name])
