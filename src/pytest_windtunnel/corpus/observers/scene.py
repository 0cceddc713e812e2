"""What an observer sees, and what it is."""

from __future__ import annotations

import ast
import zipfile
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import CodeType
from typing import Any, TypeVar

from pytest_windtunnel.corpus.jobs import Job
from pytest_windtunnel.corpus.records import Failure, Location, Observation
from pytest_windtunnel.corpus.usercode import Locator

T = TypeVar("T")


@dataclass
class Scene:
    """One file's parse, with Airflow's live objects. Observers read them and never change them."""

    job: Job
    locator: Locator
    # The Dags that Airflow accepted, by dag_id order.
    dags: list[Any] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    # Every Dag that was constructed, also those that Airflow never saw.
    made: list[Any] = field(default_factory=list)
    # The files of the user's modules that this parse imported, the Dag file among them, by module name.
    modules: dict[str, str] = field(default_factory=dict)
    # By dag_id, for the Dags that were serialized: the JSON text, and the scheduler's Dag.
    serialized: dict[str, str] = field(default_factory=dict)
    scheduler_dags: dict[str, Any] = field(default_factory=dict)
    observations: list[Observation] = field(default_factory=list)
    _origins: dict[int, tuple[Any, Location]] = field(default_factory=dict)
    _shared: dict[object, Any] = field(default_factory=dict)

    def shared(self, make: Callable[[Scene], T]) -> T:
        """Work that is done once for a file, whichever observers ask for it."""
        if make not in self._shared:
            self._shared[make] = make(self)
        return self._shared[make]

    def origin(self, dag_or_task: Any) -> Location:
        """The line that made it."""
        return self._origins.get(id(dag_or_task), (None, Location(self.job.path)))[1]

    def saw_dag(self, dag: Any, function: CodeType | None) -> None:
        self.made.append(dag)
        self._origins[id(dag)] = (
            dag,
            self.locator.function(function) if function else self.locator.maker_of(dag),
        )

    def saw_task(self, task: Any) -> None:
        # The object is kept so that its id is not given to another.
        self._origins.setdefault(id(task), (task, self.locator.maker_of(task)))

    @cached_property
    def sources(self) -> dict[str, bytes]:
        """The Dag file's source, or that of each zip member that was imported, by path."""
        path = self.job.path
        if path.endswith(".py") or not zipfile.is_zipfile(path):
            return {path: Path(path).read_bytes()}
        seen = {*self.modules.values(), *(failure.location.path for failure in self.failures)}
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if name.endswith(".py") and f"{path}/{name}" in seen]
            return {f"{path}/{name}": archive.read(name) for name in names}

    @cached_property
    def trees(self) -> dict[str, ast.Module]:
        trees = {}
        for path, source in self.sources.items():
            # A syntax error is the import's finding.
            with suppress(SyntaxError, ValueError):
                trees[path] = ast.parse(source)
        return trees


@dataclass(frozen=True)
class Observer:
    # Entered around the import. It appends to `scene.observations`.
    watch: Callable[[Scene], AbstractContextManager[object]] | None = None
    # Called after the import and serialization, also when they failed.
    inspect: Callable[[Scene], Iterable[Observation]] | None = None
