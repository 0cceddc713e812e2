"""Load libraries into a branch of the fork server, and tell whether a file would have loaded them the same way."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from types import ModuleType

from pytest_windtunnel.parsing.jobs import StartState
from pytest_windtunnel.parsing.processes.messages import BranchReady, BranchRefused
from pytest_windtunnel.parsing.spies.environment_spies import watch_environment
from pytest_windtunnel.parsing.spies.input_tracing import InputTrace, joined
from pytest_windtunnel.parsing.spies.library_spies import ImportGraph, LibrarySpy
from pytest_windtunnel.parsing.stopwatch import Stopwatch
from pytest_windtunnel.parsing.user_code import Locator, UserCode, modules_after


@dataclass
class PreloadedLibrary:
    seconds: float = 0.0
    # The server's modules that bring it, itself included.
    importers: frozenset[str] = frozenset()
    # The top-level packages that it imports, by name.
    packages: dict[str, ModuleType | None] = field(default_factory=dict)
    # The environment variables that it read, and parts of the names that it sought.
    variables: set[str] = field(default_factory=set)
    sought: set[str] = field(default_factory=set)

    def has_read(self, variable: str) -> bool:
        return variable in self.variables or any(part in variable.upper() for part in self.sought)


@dataclass
class Preloaded:
    """What a fork server has imported beyond Airflow. Its children and branches inherit it."""

    libraries: dict[str, PreloadedLibrary] = field(default_factory=dict)
    graph: ImportGraph = field(default_factory=ImportGraph)
    # For the cache: what the imports read, and where.
    inputs: dict[str, str] | None = field(default_factory=dict)
    read_at: dict[str, tuple[str, int]] = field(default_factory=dict)

    def brought_by(self, modules: Iterable[str]) -> list[str]:
        """The preloaded libraries that are among the modules, or that those import."""
        reached: set[str] = set()
        for name in modules:
            if any(name in library.importers for library in self.libraries.values()):
                # It is the server's, so what it brings is known without a walk.
                reached.add(name)
            else:
                reached |= self.graph.reach(name)
        return [name for name, library in self.libraries.items() if not library.importers.isdisjoint(reached)]

    def load(
        self, names: tuple[str, ...], state: StartState, user_code: UserCode
    ) -> BranchReady | BranchRefused:
        """Imports the libraries into this process. After a refusal the process is of no further use."""
        from pytest_windtunnel.parsing.lookups.answers import Lookups
        from pytest_windtunnel.parsing.spies.network_spies import Attempt, watch_network

        def note_variable(variable: str) -> None:
            library.variables.add(variable)
            lookups.note_environment_read(variable)

        def has_acted() -> bool:
            has_started_thread = threading.active_count() > threads
            return bool(attempts or lookups.was_asked or lookups.secrets or has_started_thread)

        library = PreloadedLibrary()
        attempts: list[Attempt] = []
        lookups = Lookups(Locator("<preload>", user_code), state.seeds)
        trace = InputTrace(user_code, state.environ)
        spy = LibrarySpy(self.graph, user_code)
        # A library may prepare the ground for one that it imports, and that a server above has loaded already.
        surroundings = Surroundings(self)
        spy.on_ask = surroundings.note_ask
        threads = threading.active_count()
        with contextlib.ExitStack() as spies:
            if state.caching:
                spies.enter_context(trace.watching())
            spies.enter_context(
                watch_environment(user_code, note_variable, lambda part: library.sought.add(part))
            )
            spies.enter_context(watch_network(attempts.append))
            spies.enter_context(lookups.answering())
            spies.enter_context(lookups.without_database())
            spies.enter_context(spy.watching())
            for name in names:
                library = self.libraries[name] = PreloadedLibrary()
                newest = next(reversed(sys.modules))
                stopwatch = Stopwatch()
                try:
                    __import__(name)
                except BaseException:
                    return BranchRefused((name,))
                if surroundings.misfits or user_code.modules(modules_after(newest)):
                    return BranchRefused((name,))
                if has_acted():
                    return BranchRefused((name,), is_for_good=True)
                library.seconds = stopwatch.seconds
                if name not in self.graph.imports:
                    # No import has loaded it: its package made it, as Airflow does for modules that have moved.
                    self.graph.add(name, [])
                packages = [module for module in self.graph.reach(name) if "." not in module]
                library.packages = {package: sys.modules.get(package) for package in packages}
        for name, importers in self.graph.importers_of(self.libraries).items():
            self.libraries[name].importers = importers
        self.inputs = joined(self.inputs, trace.checkable)
        self.read_at = trace.read_at | self.read_at
        return BranchReady(spy.sighting(has_failed=False).loaded, self.inputs)


class Surroundings:
    """Made in a child before its file runs. It notes each preloaded library that the file would load differently.

    That is so if the file, by the time it asks for the library, has changed a variable that the library read,
    has gone to another directory, or has put a module of its own in the place of one that the library imports.
    """

    def __init__(self, preloaded: Preloaded) -> None:
        self.misfits: set[str] = set()
        self._unasked = dict(preloaded.libraries)
        # The mapping beneath `os.environ`, whose reading no spy takes for the file's.
        self._environ: dict[bytes, bytes] = vars(os.environb)["_data"]
        self._environ_before = dict(self._environ)
        self._path_before = list(sys.path)
        self._directory_before = os.getcwd()

    def restore(self) -> None:
        """Undoes the file's changes to them, before it is imported again."""
        os.chdir(self._directory_before)
        sys.path[:] = self._path_before
        for name in map(os.fsencode, self._changed_variables()):
            if name in self._environ_before:
                os.environb[name] = self._environ_before[name]
            else:
                del os.environb[name]

    def note_ask(self, name: str) -> None:
        """The module `name` has been asked for, and with it each preloaded library that it imports."""
        brought = [other for other, library in self._unasked.items() if name in library.importers]
        for other in brought:
            if not self._is_as_loaded(self._unasked.pop(other)):
                self.misfits.add(other)

    def _is_as_loaded(self, library: PreloadedLibrary) -> bool:
        try:
            if os.getcwd() != self._directory_before:
                return False
        except FileNotFoundError:
            return False
        if any(library.has_read(variable) for variable in self._changed_variables()):
            return False
        new_folders = self._folders_put_ahead()
        for package, module in library.packages.items():
            if sys.modules.get(package) is not module:
                return False
            if new_folders and PathFinder.find_spec(package, new_folders):
                return False
        return True

    def _changed_variables(self) -> set[str]:
        if self._environ == self._environ_before:
            return set()
        return {os.fsdecode(name) for name, _ in self._environ.items() ^ self._environ_before.items()}

    def _folders_put_ahead(self) -> list[str]:
        """The folders that the file has put on `sys.path` before any of those that were there."""
        folders = list(sys.path)
        while folders and folders[-1] not in self._path_before:
            folders.pop()
        return [folder for folder in folders if folder not in self._path_before]
