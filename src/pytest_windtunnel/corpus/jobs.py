"""What a parsing process is told."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pytest_windtunnel.corpus.placeholders import Placeholders
from pytest_windtunnel.sandbox.seeds import Seeds

# Besides these three, a job may want the topic of any observer.
SERIALIZE = "serialize"
# Send the serialized Dag itself, not only the outcome.
PAYLOAD = "payload"
# Note the calls of every file, because the user has named I/O modules of their own.
EVERY_CALL = "every call"

# The kind of failure with which a child asks for a template that has preloaded nothing.
NEEDS_SPARE = "needs spare"
TIMED_OUT = "timed out: still running after the parse timeout of {:g} s"


@dataclass(frozen=True)
class Job:
    path: str
    # The folder that production puts on sys.path.
    root: str
    wants: frozenset[str] = frozenset()
    # Serialize only Dags whose rank under `seed` is at most `cutoff`.
    seed: str = "0"
    cutoff: str | None = None
    placeholders: Placeholders = field(default_factory=Placeholders)
    # For observers, by topic.
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, repr=False)
class Setup:
    """The state that every parse starts from, taken once the root conftest files have run."""

    path: tuple[str, ...]
    environ: dict[str, str]
    cwd: str
    # The Dag, plugins and config folders.
    folders: tuple[str, ...]
    seeds: Seeds
    # Whether the user set airflow_dag_parse_timeout, which then outranks the processor's own limit.
    own_timeout: bool
    # Whether to note what each parse reads.
    caching: bool = False
    # The directory to remove if pytest is killed before it can do so.
    scratch: str | None = None
    # The files of conftests and of other plugins that wrap a parse, for an interpreter that did not inherit them.
    conftests: tuple[str, ...] = ()
    wrappers: tuple[Callable[..., Any], ...] = ()
