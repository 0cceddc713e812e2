"""What is known about a Dag folder: plain, frozen values that survive JSON."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from types import MappingProxyType
from typing import Any


@dataclass(frozen=True)
class Location:
    """A place in a Dag file. `via` is the place in a helper that the line leads to."""

    path: str
    line: int | None = None
    via: Location | None = None


@dataclass(frozen=True)
class Frame:
    path: str
    line: int
    function: str
    source: str = ""


@dataclass(frozen=True)
class Failure:
    """An exception, or the end of a parsing process."""

    location: Location
    # The exception's class, or "timeout", "crash" or "exit".
    kind: str
    message: str
    frames: tuple[Frame, ...] = ()
    dag_id: str | None = None
    missing_module: str | None = None

    def __str__(self) -> str:
        stack = "".join(
            f'  File "{f.path}", line {f.line}, in {f.function}\n    {f.source}\n' for f in self.frames
        )
        return (f"Traceback (most recent call last):\n{stack}" if stack else "") + self.message


@dataclass(frozen=True)
class CorpusTask:
    task_id: str
    owner: str
    pool: str
    is_mapped: bool
    mapped_over_runtime_data: bool
    max_active_tis_per_dag: int | None
    location: Location = Location("")
    operator: str = ""
    retries: int = 0
    email: tuple[str, ...] = ()
    email_on_failure: bool = False
    execution_timeout: timedelta | None = None
    queue: str = "default"
    pool_slots: int = 1
    trigger_rule: str = "all_success"
    upstream: tuple[str, ...] = ()
    downstream: tuple[str, ...] = ()


@dataclass(frozen=True)
class CorpusDag:
    dag_id: str
    tags: frozenset[str]
    tasks: tuple[CorpusTask, ...]
    can_be_scheduled: bool
    catchup: bool
    fileloc: str
    serialized: dict[str, Any] | None = None
    serialization_error: str | None = None
    serialization_seconds: float = 0.0
    location: Location = Location("")
    schedule: str | None = None
    description: str = ""
    # False for a Dag outside the sample, and when no item needs serialization.
    sampled: bool = False
    serialize_failure: Failure | None = None
    deserialize_failure: Failure | None = None
    first_run_failure: Failure | None = None


@dataclass(frozen=True)
class CorpusDagFileStat:
    file: str
    duration: timedelta
    dag_num: int
    task_num: int


@dataclass(frozen=True)
class SecretsLookup:
    kind: str
    key: str
    # The innermost frame inside the Dag folder.
    file: str | None
    line: int | None
    location: Location = Location("")
    # "found", "missing" or "placeholder".
    outcome: str = "found"
    # What else the file took from a placeholder: a "value" that does not quote it, such as 1, or a "branch".
    guess: str = ""


@dataclass(frozen=True)
class Observation:
    """One fact noted by an observer. Its `topic` says which, and only that topic's checks read it."""

    topic: str
    kind: str
    location: Location
    dag_id: str | None = None
    task_id: str | None = None
    # Names and numbers, kept as they are.
    data: dict[str, Any] = field(default_factory=dict)
    # Text from the user's values or exceptions. Secrets are masked in it.
    quotes: tuple[str, ...] = ()


@dataclass(frozen=True)
class FileRecord:
    path: str
    seconds: float = 0.0
    timeout: float = 0.0
    dags: tuple[CorpusDag, ...] = ()
    failures: tuple[Failure, ...] = ()
    lookups: tuple[SecretsLookup, ...] = ()
    observations: tuple[Observation, ...] = ()
    output: str = ""
    # Things to warn of: a second try was needed, or an observer could not do its work.
    notes: tuple[str, ...] = ()
    # For the cache: fingerprints of what the parse read, or None if that cannot be checked later.
    inputs: dict[str, str] | None = None

    @property
    def placeholders(self) -> list[SecretsLookup]:
        unique = {(each.kind, each.key): each for each in self.lookups if each.outcome == "placeholder"}
        return list(unique.values())


@dataclass(frozen=True)
class Listing:
    files: tuple[str, ...] = ()
    # Not ignored, but passed over by safe mode.
    skipped: tuple[str, ...] = ()
    plugin_errors: dict[str, str] = field(default_factory=dict)
    inputs: dict[str, str] | None = None


@dataclass(frozen=True)
class Start:
    """What the template says once Airflow is up."""

    parsing_processes: int = 1
    inputs: dict[str, str] | None = None


@dataclass(frozen=True)
class Survey:
    """Everything that a corpus is made from. This is what workers share."""

    folder: str
    listing: Listing
    files: tuple[FileRecord, ...]
    # About the folder, or about files that were not imported.
    observations: tuple[Observation, ...] = ()
    producer_pid: int = 0
    producer_worker: str = "master"
    seconds: float = 0.0
    reused: int = 0
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class DagCorpus:
    dags: Mapping[str, CorpusDag]
    import_errors: Mapping[str, str]
    dagbag_stats: tuple[CorpusDagFileStat, ...]
    runtime_lookups: tuple[SecretsLookup, ...] | None
    producer_pid: int
    producer_worker: str
    survey: Survey = field(default=Survey("", Listing(), ()), repr=False)

    def __repr__(self) -> str:
        return f"<DagCorpus of {len(self.dags)} Dags, {len(self.import_errors)} import errors>"

    def observations(self, topic: str) -> Iterator[Observation]:
        for noted in (*(record.observations for record in self.survey.files), self.survey.observations):
            yield from (each for each in noted if each.topic == topic)


def dags_under(corpus: DagCorpus, dag_folder: str | Path, subdir: str | Path) -> Mapping[str, CorpusDag]:
    """A read-only view of the Dags whose files lie at or below `dag_folder/subdir`."""
    base = Path(dag_folder, subdir)
    real = base.resolve()

    def inside(fileloc: str) -> bool:
        # The plain path counts too, since a link in the folder may lead out of it.
        return Path(fileloc).resolve().is_relative_to(real) or Path(fileloc).is_relative_to(
            os.path.abspath(base)
        )

    return MappingProxyType({dag_id: dag for dag_id, dag in corpus.dags.items() if inside(dag.fileloc)})
