"""Notice which libraries the user's code asks for, whether by an import statement or through a call.

A library here is any module that is not the user's and that Airflow's start has not loaded.
"""

from __future__ import annotations

import ast
import builtins
import functools
import importlib
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from pytest_windtunnel.compat import package_metadata
from pytest_windtunnel.compat.patching import replaced
from pytest_windtunnel.parsing.stopwatch import Stopwatch
from pytest_windtunnel.parsing.user_code import UserCode, module_variables, read_source, shared_tree

_SLOW_SECONDS = 0.1
# A file that reads the metadata of more packages than this is going through all of them.
_FEW_PACKAGES = 20


@dataclass(frozen=True)
class LoadedModules:
    """Modules of libraries: what each one imports, and how long its own code takes to load."""

    imports: dict[str, list[str]] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    # Those that took long together with their imports, in the order in which they finished.
    slow: list[str] = field(default_factory=list)


class ImportGraph:
    """All the modules of libraries that are known, and the modules that each leads to."""

    def __init__(self) -> None:
        self.imports: dict[str, list[str]] = {}
        self._reaches: dict[str, frozenset[str]] = {}

    def add(self, name: str, imports: list[str]) -> None:
        self.imports[name] = imports
        self._reaches.pop(name, None)

    def reach(self, library: str) -> frozenset[str]:
        """The modules that importing the library brings, itself included."""
        if library not in self._reaches:
            self._reaches[library] = _reachable(library, self.imports)
        return self._reaches[library]

    def importers_of(self, libraries: Iterable[str]) -> dict[str, frozenset[str]]:
        """For each library, the modules whose import brings it, itself included."""
        importers: dict[str, list[str]] = {}
        for importer, imports in self.imports.items():
            for name in imports:
                importers.setdefault(name, []).append(importer)
        return {library: _reachable(library, importers) for library in libraries}


def _reachable(start: str, edges: Mapping[str, list[str]]) -> frozenset[str]:
    found = {start}
    todo = [start]
    while todo:
        new = set(edges.get(todo.pop(), ())) - found
        found |= new
        todo += new
    return frozenset(found)


@dataclass(frozen=True)
class Sighting:
    """What the import of one Dag file was seen to load."""

    # The libraries that it asked for, in that order, without those that must not be loaded ahead of it.
    libraries: tuple[str, ...] = ()
    # The files of the user's modules that it imported.
    helpers: tuple[str, ...] = ()
    # The modules that were not loaded before.
    loaded: LoadedModules = field(default_factory=LoadedModules)
    has_failed: bool = False
    # Whether it went through the metadata of the installed packages.
    lists_packages: bool = False
    # Whether the scout had to interrupt it, as it does a file that makes very many tasks.
    is_long: bool = False


class _Line(NamedTuple):
    """A top-level line of a module of the user's."""

    path: str
    number: int
    variables: dict[str, Any]


@dataclass
class _Importer:
    """A module that is loading, a helper that has loaded, or the Dag file."""

    name: str = ""
    # By the spy's stopwatch.
    started: float = 0.0
    # The modules that it asked for, each with the user's line that did so.
    asked: dict[str, _Line | None] = field(default_factory=dict)
    seconds_in_imports: float = 0.0
    # Of a helper.
    path: str = ""
    variables: dict[str, Any] = field(default_factory=dict)


class LibrarySpy:
    """Hears every import within `watching()`, also that of a module which is loaded already.

    It adds the libraries that load to `graph`. It remembers what each helper asked for, so one spy can watch
    several files that share a helper.
    """

    def __init__(self, graph: ImportGraph, user_code: UserCode) -> None:
        self.graph = graph
        # Called with each library or helper that some module asks for.
        self.on_ask: Callable[[str], object] = lambda library: None
        # Called before each module loads.
        self.on_load: Callable[[], object] = lambda: None
        self._user_code = user_code
        self._stopwatch = Stopwatch()
        self._thread = threading.get_ident()
        self._stack = [_Importer()]
        self._helpers: dict[str, _Importer] = {}
        self._loaded = LoadedModules()
        # By its id, the package of each object that the user's code took with `from package import name`.
        self._packages_of_objects: dict[int, str] = {}

    @property
    def is_importing(self) -> bool:
        return len(self._stack) > 1

    @property
    def asks(self) -> int:
        """How many modules the file itself has asked for so far."""
        return len(self._stack[0].asked)

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._stack = [_Importer()]
        self._loaded = LoadedModules()
        self._packages_before = package_metadata.number_parsed()
        # Every load passes through this function, and so does every call of `importlib.import_module`.
        machinery = importlib._bootstrap
        find_and_load = functools.partial(self._find_and_load, machinery._find_and_load)  # type: ignore[attr-defined]
        # Not `wrapped`, whose stand-in would stay and slow every later import.
        with (
            replaced(machinery, "_find_and_load", find_and_load),
            replaced(builtins, "__import__", functools.partial(self._import, builtins.__import__)),
        ):
            yield

    def sighting(self, *, has_failed: bool) -> Sighting:
        """What the latest `watching()` saw."""
        walk = self._walk(self._stack[:1])
        helpers = tuple(helper.path for helper in walk.visited.values() if helper.path)
        lists_packages = package_metadata.number_parsed() - self._packages_before > _FEW_PACKAGES
        return Sighting(tuple(walk.loadable_ahead), helpers, self._loaded, has_failed, lists_packages)

    def slow_library(self) -> str:
        """The library that the user's code is waiting for, if it has been loading for a while."""
        library = None
        for importer in reversed(self._stack):
            if self._is_the_users_importer(importer):
                break
            # A module whose package is still loading may yet turn out to be the user's.
            if importer.name in sys.modules:
                library = importer
        if library and self._stopwatch.seconds - library.started >= _SLOW_SECONDS:
            return library.name
        return ""

    def asked_so_far(self) -> tuple[str, ...]:
        """The libraries that the file has loaded, also through the helpers that are still loading."""
        importers = [importer for importer in self._stack if self._is_the_users_importer(importer)]
        return tuple(self._walk(importers).loadable_ahead)

    def _is_the_users_importer(self, importer: _Importer) -> bool:
        if importer is self._stack[0]:
            return True
        return self._is_users(module_variables(sys.modules.get(importer.name)))

    def _walk(self, importers: list[_Importer]) -> _ImportWalk:
        walk = _ImportWalk(self.graph, self._helpers, self._packages_of_objects, self._user_code)
        for importer in importers:
            walk.visit(importer)
        return walk

    def _import(
        self,
        real: Callable[..., ModuleType],
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] = (),
        level: int = 0,
    ) -> ModuleType:
        __tracebackhide__ = True
        module = real(name, globals, locals, fromlist, level)
        members = module_variables(module)
        if level:
            name = members.get("__name__", "")
        self._note(name)
        if fromlist and "__path__" in members:
            for member in fromlist:
                self._note(f"{name}.{member}")
        if fromlist and name in self.graph.imports and self._is_users(globals or {}):
            for member in fromlist:
                if member in members:
                    self._packages_of_objects[id(members[member])] = name.partition(".")[0]
        return module

    def _find_and_load(self, real: Callable[..., ModuleType], name: str, *args: object) -> ModuleType:
        __tracebackhide__ = True
        if name in sys.modules or threading.get_ident() != self._thread:
            self._note(name)
            return real(name, *args)
        self.on_load()
        importer = _Importer(name, self._stopwatch.seconds)
        self._stack.append(importer)
        # Known from now on, for a circle of imports that leads back to it.
        self.graph.imports.setdefault(name, [])
        try:
            return real(name, *args)
        finally:
            self._stack.pop()
            self._finish(importer)
            self._note(name)

    def _finish(self, importer: _Importer) -> None:
        name = importer.name
        seconds = self._stopwatch.seconds - importer.started
        outer = self._stack[-1]
        outer.seconds_in_imports += seconds
        members = module_variables(sys.modules.get(name))
        if name not in sys.modules:
            # It failed. What it had imported by then stays loaded.
            self.graph.imports.pop(name, None)
            for asked, line in importer.asked.items():
                # Its own submodules stay too, but cannot be imported without it.
                if not asked.startswith(f"{name}."):
                    outer.asked.setdefault(asked, line)
        elif self._is_users(members):
            self.graph.imports.pop(name, None)
            importer.path = members.get("__file__") or ""
            importer.variables = members
            self._helpers[name] = importer
        else:
            parent = name.rpartition(".")[0]
            if parent in self.graph.imports:
                importer.asked[parent] = None
            self.graph.add(name, list(importer.asked))
            self._loaded.imports[name] = list(importer.asked)
            self._loaded.seconds[name] = seconds - importer.seconds_in_imports
            if seconds >= _SLOW_SECONDS:
                self._loaded.slow.append(name)

    def _note(self, name: str) -> None:
        """Notes that the running module has asked for this one, and so for the packages above it."""
        asked = self._stack[-1].asked
        if name in asked:
            return
        if "." in name:
            self._note(name.rpartition(".")[0])
        is_known = name in self.graph.imports or name in self._helpers
        if is_known and threading.get_ident() == self._thread:
            asked[name] = self._users_line()
            self.on_ask(name)

    def _users_line(self) -> _Line | None:
        """The line of the module whose top-level code is running, if that is the user's."""
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        if frame and frame.f_code.co_filename in self._user_code:
            return _Line(frame.f_code.co_filename, frame.f_lineno, frame.f_globals)
        return None

    def _is_users(self, members: Mapping[str, Any]) -> bool:
        """Whether the module with these members is the user's. A namespace package has folders and no file."""
        path = members.get("__file__")
        if isinstance(path, str):
            return path in self._user_code
        return any(folder in self._user_code for folder in members.get("__path__") or ())


class _ImportWalk:
    """Goes through a file's imports in the order in which they would run, and into each helper once.

    A library can be loaded ahead of the file unless the file has put to use, before it asked for the library, a
    package that the library imports. That code could see the difference, say in a registry that the library fills.
    """

    def __init__(
        self,
        graph: ImportGraph,
        helpers: Mapping[str, _Importer],
        packages_of_objects: Mapping[int, str],
        user_code: UserCode,
    ) -> None:
        self.loadable_ahead: list[str] = []
        self.visited: dict[str, _Importer] = {}
        self._graph = graph
        self._helpers = helpers
        self._packages_of_objects = packages_of_objects
        self._user_code = user_code
        self._asked: set[str] = set()
        self._used: set[str] = set()
        # Code that has run, and is looked at only if a library is asked for after it.
        self._unread: dict[str, _Line] = {}
        self._read_up_to: dict[str, int] = {}
        self._reads: dict[str, list[NameRead]] = {}

    def visit(self, importer: _Importer) -> None:
        for name, line in importer.asked.items():
            if line:
                self._unread[line.path] = line
            if name in self._helpers:
                self._visit_helper(name)
            elif name in self._graph.imports and name not in self._asked:
                self._visit_library(name)

    def _visit_helper(self, name: str) -> None:
        if name not in self.visited:
            helper = self.visited[name] = self._helpers[name]
            self.visit(helper)
            if helper.path.endswith(".py"):
                self._unread[helper.path] = _Line(helper.path, sys.maxsize, helper.variables)

    def _visit_library(self, name: str) -> None:
        for line in self._unread.values():
            self._note_uses_before(line)
        self._unread.clear()
        self._asked.add(name)
        if not self._used or self._used.isdisjoint(self._graph.reach(name)):
            self.loadable_ahead.append(name)

    def _note_uses_before(self, line: _Line) -> None:
        start = self._read_up_to.get(line.path, 0)
        self._read_up_to[line.path] = line.number
        if line.path not in self._reads:
            self._reads[line.path] = names_read(read_source(line.path))
        for read in self._reads[line.path]:
            if start <= read.line < line.number:
                value = line.variables.get(read.name)
                self._note_use(value, read.attribute)
                if read.is_called:
                    self._note_uses_in(value, set())

    def _note_uses_in(self, function: object, seen: set[FunctionType]) -> None:
        """Notes the packages that a function of the user's names, and those of the functions that it names."""
        if type(function) is not FunctionType or function in seen:
            return
        if function.__code__.co_filename in self._user_code:
            seen.add(function)
            for name in function.__code__.co_names:
                value = function.__globals__.get(name)
                self._note_use(value, "")
                self._note_uses_in(value, seen)

    def _note_use(self, value: object, attribute: str) -> None:
        module = module_variables(value).get("__name__", "")
        package = module.partition(".")[0] or self._packages_of_objects.get(id(value), "")
        if package in self._graph.imports and package not in sys.stdlib_module_names:
            self._used.add(package)
        # `xml.etree` is there after a bare `import xml` only if something else has imported it.
        submodule = f"{module}.{attribute}"
        if submodule in self._graph.imports and submodule not in self._asked:
            self._used.add(submodule)


class NameRead(NamedTuple):
    line: int
    name: str
    # The attribute that the code takes from it, if any.
    attribute: str = ""
    is_called: bool = False


@functools.lru_cache(maxsize=512)
def names_read(source: bytes) -> list[NameRead]:
    """The names that a module's top-level code reads, outside its definitions. Children inherit the answers."""
    reads = []
    todo: list[ast.AST] = list(shared_tree(source).body)
    while todo:
        node = todo.pop()
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() | ast.Lambda():
                continue
            case ast.Attribute(value=ast.Name(id=name), attr=attribute):
                reads.append(NameRead(node.lineno, name, attribute))
            case ast.Call(func=ast.Name(id=name)):
                reads.append(NameRead(node.lineno, name, is_called=True))
            case ast.Name(id=name, ctx=ast.Load()):
                reads.append(NameRead(node.lineno, name))
        todo.extend(ast.iter_child_nodes(node))
    return reads
