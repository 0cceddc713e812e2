"""What is known about a Dag folder: plain, frozen values that survive JSON."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path
from types import MappingProxyType
from typing import Any

# The kind of a `Failure` that arose in the plugin's own work, and so says nothing about the file.
OWN_FAILURE = "windtunnel"


@dataclass(frozen=True)
class Location:
    """A place in a Dag file. `via` is the place in a helper that the line leads to."""

    path: str
    line: int | None = None
    via: Location | None = None


@dataclass(frozen=True)
class Frame:
    """One step of a traceback, in the user's code."""

    path: str
    line: int
    function: str
    source: str = ""

    def __str__(self) -> str:
        return f'  File "{self.path}", line {self.line}, in {self.function}\n    {self.source}'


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
    # Another run on the same files may not fail, as after a full disk or a missing system library.
    may_be_the_machines: bool = False

    @property
    def is_fatal(self) -> bool:
        """Whether the import never came back: it ran out of time, crashed or ended its process."""
        return self.kind in ("timeout", "crash", "exit")

    def __str__(self) -> str:
        if not self.frames:
            return self.message
        return "\n".join(["Traceback (most recent call last):", *map(str, self.frames), self.message])


@dataclass(frozen=True)
class Basis:
    """What a finding rests on that a placeholder may have made up. `lookups/placeholders.py` decides what follows.

    A finding that is `about` a placeholder is dropped. Each of the other fields can put it in doubt, and a failure
    that is in doubt becomes a warning. A finding with no basis, such as one about the source text, always stands.
    """

    # The values that it judges.
    about: object = ()
    # Other values that it depends on. It is in doubt if a placeholder made one.
    inputs: object = ()
    # Which Dags and tasks the file built. It is in doubt if a placeholder chose a branch, as are the next two.
    structure: bool = False
    # A number, a date or a flag. It is in doubt if a placeholder was taken for one, which leaves no mark.
    plain_value: bool = False
    # That a key, an argument or a param is not there. It is in doubt if the file used a placeholder's members.
    absence: bool = False
    # Any field of the file's Dags and tasks, for a rule that does not say which it read.
    any_field: bool = False
    # That the file built all that it would in production. It is in doubt if any lookup found no value.
    complete_parse: bool = False


@dataclass(frozen=True)
class Finding:
    """One thing that a check has to say: where it is, what is wrong, and what to do."""

    location: Location
    # One line. It holds no line number or timing, so that it stays the same while the fault does.
    message: str
    fix: str = ""
    # Likely, not certain, to misbehave. It does not fail the run.
    warning: bool = False
    # Findings with the same cause are shown as one, with a count.
    cause: str | None = None
    # Shown below the message: the user's frames, and then text such as a diff.
    frames: tuple[Frame, ...] = ()
    detail: str = ""
    # The name of the warning's class in `errors`.
    category: str = "SmokeWarning"
    # The name by which comments and the baseline know it. Left empty, it is that of the item.
    check: str = ""
    # The findings that this one sums up in the terminal. Each is accepted, and annotated, on its own.
    parts: tuple[Finding, ...] = ()
    # The Dag whose serialized form it rests on. It is dropped if that Dag is not in the sample.
    sampled_dag: str | None = None
    # The plain names that it is about, such as a Dag, a task and a key. They outlive a rewording of the message.
    subject: tuple[str, ...] = ()
    # The check that tells the same cause in full. The reports then count and annotate only that one.
    echoes: str = ""
    # For one that stands at a helper's line: the places in Dag files that lead there.
    origins: tuple[Location, ...] = ()
    # The names by which it is known at its innermost line, whatever leads there. Findings that agree in them are one.
    subject_at_helper: tuple[str, ...] = ()
    # Other forms in which a baseline may hold it, such as the finding for each task that leads to the helper.
    aliases: tuple[Finding, ...] = field(default=(), repr=False, compare=False)
    # A Mermaid flowchart, for the Markdown report.
    graph: str = ""
    # What a placeholder may have caused. It is weighed, and taken off, before the finding is stored or shown.
    rests_on: Basis | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        # A house rule may well pass the Dag, the task or a path.
        place = getattr(self.location, "location", self.location)
        if isinstance(place, str | os.PathLike):
            place = Location(os.fspath(place))
        if not isinstance(place, Location) or not isinstance(self.message, str):
            raise TypeError(
                "Finding takes a place, such as dag.location or task.location, and then a message"
            )
        object.__setattr__(self, "location", place)
        names = self.subject
        if isinstance(names, str):
            names = (names,)
        object.__setattr__(self, "subject", tuple(str(name) for name in names if name not in (None, "")))


@dataclass(frozen=True)
class CorpusTask:
    """The plain facts of one task."""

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
    """The plain facts of one Dag."""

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


@dataclass(frozen=True)
class CorpusDagFileStat:
    """How long one file took to parse, and what it held."""

    file: str
    duration: timedelta
    dag_num: int
    task_num: int


@dataclass(frozen=True)
class SecretsLookup:
    """One Variable or Connection that a file asked for as it was imported."""

    kind: str
    key: str
    # The innermost frame inside the Dag folder.
    file: str | None
    line: int | None
    location: Location = Location("")
    # "found", "missing" or "placeholder".
    outcome: str = "found"
    # What the file took from a placeholder beyond its text: a "value" such as 1, a "branch", or its "members".
    guesses: tuple[str, ...] = ()
    # It was given a default that is not empty.
    has_fallback: bool = False
    # An installed library made it for itself, under a key that the file did not give it.
    by_library: bool = False
    # It got a placeholder along with other keys that the file might do without, and so may not need a value.
    is_one_of_many: bool = False


@dataclass(frozen=True)
class Gap:
    """Something of one task that a check had to leave out. The summary counts these, and -v names each."""

    # What the summary counts the tasks by. It follows "3 tasks", as "with code that was not followed" does.
    kind: str
    # The task or the Dag, as a message names it.
    subject: str
    reason: str
    location: Location


@dataclass(frozen=True)
class Miss:
    """Why the cache did not have a file's record."""

    # What the summary counts by, such as "a file changed".
    reason: str
    # The path or the name of the input.
    subject: str = ""
    location: Location | None = None
    # The Dag file.
    path: str = ""


@dataclass(frozen=True)
class RenderedField:
    """One thing that a task sends, as text, with secrets masked. What only a run knows stands as `«var.value.key»`."""

    # Such as `sql`, `sql[1]` in a list or a mapped task, `configuration.query.query`, or `pod`.
    name: str
    # "sql", "command", "pod" or "other". A pod, and any value that is no string, is written as YAML.
    kind: str
    # A condition on what only a run knows is taken to hold. A template that was not rendered stands as written.
    text: str
    # The text if no such condition holds. None if that makes no difference.
    other_text: str | None = None
    # Why it was not rendered, or not all of it.
    not_rendered: str = ""


@dataclass(frozen=True)
class RenderedTask:
    """What one task sends in one run. Fields that are empty are left out."""

    dag_id: str
    task_id: str
    fields: tuple[RenderedField, ...]


@dataclass(frozen=True)
class FileRecord:
    """All that is known of one Dag file after its parse."""

    path: str
    seconds: float = 0.0
    timeout: float = 0.0
    dags: tuple[CorpusDag, ...] = ()
    failures: tuple[Failure, ...] = ()
    lookups: tuple[SecretsLookup, ...] = ()
    findings: tuple[Finding, ...] = ()
    # For the checks that need the whole folder: what each noted of this file, by the check's name.
    facts: dict[str, Any] = field(default_factory=dict)
    # The checks that could not judge all of the file, because they raised or met a placeholder.
    unsure: tuple[str, ...] = ()
    gaps: tuple[Gap, ...] = ()
    # The user's files that the parse imported or read as templates.
    sources: tuple[str, ...] = ()
    output: str = ""
    # For the cache: fingerprints of what the parse read, or None if that cannot be checked later.
    inputs: dict[str, str] | None = None
    # The file and line that first read each input, and what the parse did that cannot be checked later.
    read_at: dict[str, tuple[str, int]] = field(default_factory=dict, repr=False, compare=False)
    unrepeatable: Miss | None = field(default=None, compare=False)
    # The secrets that its Dags and facts hold whole, with their labels. Only a sealed cache entry stores these.
    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    # What went wrong on the file's own defaults, before placeholders took their place.
    excused: Failure | None = None
    # It was never imported: it is listed in airflow_smoke_skip_files, or is in another language.
    is_left_out: bool = False
    # Only if the job has the check `catalog.RENDERED_FIELDS`. In the order of the ids.
    rendered: tuple[RenderedTask, ...] = ()

    @property
    def may_hide_dags(self) -> bool:
        """Whether production may find Dags in the file that this record lacks."""
        return self.is_left_out or bool(self.failures)

    def without_inputs(self) -> FileRecord:
        """The record without what only the cache needs."""
        if self.inputs is None and not self.read_at:
            return self
        return replace(self, inputs=None, read_at={})

    def is_slow(self, share: float) -> bool:
        """Whether it took more than that share of its timeout."""
        return 0 < self.timeout * share < self.seconds

    @property
    def placeholders(self) -> list[SecretsLookup]:
        return placeholder_lookups(self.lookups)


def placeholder_lookups(lookups: tuple[SecretsLookup, ...]) -> list[SecretsLookup]:
    """One for each key that got a placeholder."""
    unique = {(lookup.kind, lookup.key): lookup for lookup in lookups if lookup.outcome == "placeholder"}
    return list(unique.values())


@dataclass(frozen=True)
class Listing:
    """The files of a Dag folder, as Airflow finds them."""

    files: tuple[str, ...] = ()
    # Not ignored, but passed over by safe mode.
    skipped: tuple[str, ...] = ()
    plugin_errors: dict[str, str] = field(default_factory=dict)
    inputs: dict[str, str] | None = None
    # Those of `files` that define Dags in another language. They are never parsed.
    foreign: tuple[str, ...] = ()


@dataclass(frozen=True)
class ServerStart:
    """What the fork server says once Airflow is up."""

    import_timeout: float = 0.0
    inputs: dict[str, str] | None = None


@dataclass(frozen=True)
class ParsedFolder:
    """Everything that a corpus is made from. This is what workers share."""

    path: str
    listing: Listing
    files: tuple[FileRecord, ...]
    # The folders of the user's that a Dag file can import from.
    import_folders: tuple[str, ...] = ()
    producer_pid: int = 0
    producer_worker: str = "master"
    seconds: float = 0.0
    reused: int = 0
    misses: tuple[Miss, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def is_one_file(self) -> bool:
        return self.path in self.listing.files


@dataclass(frozen=True)
class DagCorpus:
    """The plain facts of a whole Dag folder."""

    dags: Mapping[str, CorpusDag]
    import_errors: Mapping[str, str]
    dagbag_stats: tuple[CorpusDagFileStat, ...]
    runtime_lookups: tuple[SecretsLookup, ...] | None
    producer_pid: int
    producer_worker: str
    folder: ParsedFolder = field(default=ParsedFolder("", Listing(), ()), repr=False)

    def __repr__(self) -> str:
        return f"<DagCorpus of {len(self.dags)} Dags, {len(self.import_errors)} import errors>"


def dags_under(corpus: DagCorpus, dag_folder: str | Path, subdir: str | Path) -> Mapping[str, CorpusDag]:
    """A read-only view of the Dags whose files lie at or below `dag_folder/subdir`."""
    base = Path(dag_folder, subdir)
    spelled = os.path.abspath(base)
    resolved = base.resolve()
    found = {}
    for dag_id, dag in corpus.dags.items():
        file = Path(dag.fileloc)
        # The path as it is spelled counts too, since a link in the folder may lead out of it.
        if file.is_relative_to(spelled) or file.resolve().is_relative_to(resolved):
            found[dag_id] = dag
    return MappingProxyType(found)
