"""What a parsing process is told."""

from __future__ import annotations

import functools
import hashlib
import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from pytest_windtunnel.parsing.lookups.placeholders import PlaceholderPolicy
from pytest_windtunnel.sandbox.seeds import Seeds
from pytest_windtunnel.settings import Settings

TIMED_OUT = "timed out: still running after the parse timeout of {:g} s"


class FileCheck(NamedTuple):
    """A check that has work to do in a file's child. `checks/catalog.py` describes the hooks."""

    name: str
    # The dotted name of its module.
    module: str

    def hook(self, name: str) -> Callable[..., Any] | None:
        return _hook(self.module, name)


@functools.cache
def _hook(module: str, name: str) -> Callable[..., Any] | None:
    return getattr(importlib.import_module(module), name, None)


@dataclass(frozen=True)
class Job:
    """One parse of one file."""

    path: str
    # The folder that production puts on sys.path.
    root: str
    checks: tuple[FileCheck, ...] = ()
    # Whether to serialize its Dags, and whether the record is to hold the serialized form too.
    serialize: bool = False
    keep_serialized: bool = False
    # Serialize only the Dags whose `sample_rank` is at most this.
    cutoff: str | None = None
    placeholders: PlaceholderPolicy = field(default_factory=PlaceholderPolicy)
    # Templates are rendered for each Dag's first run after this moment. Without one, the clock decides.
    moment: datetime | None = None
    # For a check that has a file parsed for a purpose of its own.
    argument: Any = None


def sample_rank(dag_id: str, settings: Settings) -> str:
    """The Dag's place in the order from which a sample is taken."""
    return hashlib.sha256(f"{settings.sample_seed}:{dag_id}".encode(errors="replace")).hexdigest()


@dataclass(frozen=True, repr=False)
class PytestCall:
    """How a new interpreter loads the root conftest files as this run did."""

    arguments: tuple[str, ...] = ()
    # The pickled value of each of pytest's options.
    options: dict[str, bytes] = field(default_factory=dict)
    # pytest's `sys.path`, from which a conftest imports.
    path: tuple[str, ...] = ()


@dataclass(frozen=True, repr=False)
class StartState:
    """The state that every parse starts from, taken once the root conftest files have run."""

    settings: Settings
    path: tuple[str, ...]
    environ: dict[str, str]
    cwd: str
    # The Dag, plugins and config folders.
    folders: tuple[str, ...]
    seeds: Seeds
    # Whether to note what each parse reads.
    caching: bool = False
    # The directory to remove if pytest is killed before it can do so.
    scratch: str | None = None
    # The modules that pytest and its plugins had loaded before any conftest.
    pytest_modules: frozenset[str] = frozenset()
    # The files of conftests and of other plugins that wrap a parse.
    conftests: tuple[str, ...] = ()
    wrap_hooks: tuple[Callable[..., Any], ...] = ()
    pytest_call: PytestCall = PytestCall()
