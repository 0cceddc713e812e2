"""Import the libraries that several files share once, in a fork server of their own.

An import cannot be undone, so the servers form a tree, and each holds only libraries that all of its files would
import themselves. A library is named `module`, or `module:name` for `from module import name`.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.machinery import PathFinder
from typing import Any, NamedTuple

from pytest_windtunnel.compat.patching import replaced
from pytest_windtunnel.parsing.jobs import StartState
from pytest_windtunnel.parsing.spies.environment_spies import watch_environment
from pytest_windtunnel.parsing.spies.input_tracing import InputTrace, joined
from pytest_windtunnel.parsing.stopwatch import Stopwatch
from pytest_windtunnel.parsing.user_code import Locator, UserCode, modules_after, parse_source, read_source

# For each library that a file is sure to import: the modules that it has put to use by then.
Imports = dict[str, frozenset[str]]
# A lighter library does not split the files that may share a heavy one.
HEAVY_SECONDS = 0.05
# What a server must save to pay for itself.
_LEAST_SAVING = 0.04
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class _Step(NamedTuple):
    """A top-level statement: the library or helper that it imports, or the modules that it puts to use."""

    library: str = ""
    helper: str = ""
    uses: frozenset[str] = frozenset()


class ImportReader:
    """Reads which libraries a file imports unconditionally, itself or through the user's helpers."""

    def __init__(self, folders: Sequence[str]) -> None:
        self.folders = folders
        self._steps: dict[str, list[_Step]] = {}
        self._files: dict[str, list[str] | None] = {}
        self.helpers: dict[str, int] = {}

    def read_ahead(self, path: str) -> None:
        if path not in self._steps:
            self._steps[path] = list(self._read(path))

    def imports_of(self, path: str) -> Imports:
        imports: Imports = {}
        visited, used = {path}, frozenset[str]()

        def visit(file: str) -> None:
            nonlocal used
            self.read_ahead(file)
            for step in self._steps[file]:
                if step.library:
                    imports.setdefault(step.library, used)
                elif step.uses:
                    used |= step.uses
                elif step.helper not in visited:
                    visited.add(step.helper)
                    self.helpers[step.helper] = self.helpers.get(step.helper, 0) + 1
                    visit(step.helper)

        if path.endswith(".py"):
            visit(path)
        return imports

    def _read(self, path: str) -> Iterator[_Step]:
        # By the name that it is bound to: a module, and whether `import module` bound it.
        bound: dict[str, tuple[str, bool]] = {}
        modules: set[str] = set()
        pending: list[ast.stmt] = []
        for statement in parse_source(read_source(path)).body:
            # Only the first statement of a `try` is sure to run, and a helper there may stop half way.
            node = statement.body[0] if isinstance(statement, ast.Try) else statement
            if not isinstance(node, ast.Import | ast.ImportFrom):
                pending += [] if isinstance(statement, _DEFINITIONS) else [statement]
                continue
            # Most code follows a file's last import, and is never looked at.
            if uses := frozenset(_modules_used(pending, bound, modules)):
                yield _Step(uses=uses)
            pending = []
            for alias in node.names:
                steps = self._steps_of(node, alias, path)
                yield from (step for step in steps if node is statement or step.library)
                if steps and steps[0].library:
                    module = steps[0].library
                    is_bare = isinstance(node, ast.Import) and not alias.asname
                    name = module.partition(".")[0] if is_bare else alias.asname or alias.name
                    bound[name] = name if is_bare else module, isinstance(node, ast.Import)
                    modules.add(module)

    def _steps_of(self, node: ast.Import | ast.ImportFrom, alias: ast.alias, path: str) -> list[_Step]:
        if isinstance(node, ast.Import):
            module, member = alias.name, ""
        else:
            module, member = node.module or "", "" if alias.name == "*" else alias.name
        dotted = ".".join(filter(None, (module, member)))
        if level := getattr(node, "level", 0):
            files: list[str] | None = _files_of(
                os.path.normpath(os.path.join(path, *[os.pardir] * level)), dotted
            )
        else:
            if dotted not in self._files:
                top = module.partition(".")[0]
                stems = [os.path.join(folder, top) for folder in self.folders if top != "airflow"]
                stem = next(
                    (stem for stem in stems if os.path.isdir(stem) or os.path.isfile(f"{stem}.py")), None
                )
                self._files[dotted] = _files_of(os.path.dirname(stem), dotted) if stem else None
            files = self._files[dotted]
        if files is None:
            return [_Step(module), *([_Step(f"{module}:{member}")] if member else [])]
        return [_Step(helper=file) for file in files]


def _files_of(folder: str, dotted: str) -> list[str]:
    parts = dotted.split(".")
    stems = [os.path.join(folder, *parts[:end]) for end in range(1, len(parts) + 1)]
    return [file for stem in stems for file in (f"{stem}/__init__.py", f"{stem}.py") if os.path.isfile(file)]


def _modules_used(
    code: list[ast.stmt], bound: Mapping[str, tuple[str, bool]], imported: set[str]
) -> Iterator[str]:
    """The packages that the code names, and the submodules that it may reach without having imported them."""
    for node in (node for statement in code for node in ast.walk(statement)):
        if type(node) is ast.Name and node.id in bound:
            yield bound[node.id][0].partition(".")[0]
        elif type(node) is ast.Attribute and type(node.value) is ast.Name and node.value.id in bound:
            module, is_module = bound[node.value.id]
            if is_module and not any(f"{name}.".startswith(f"{module}.{node.attr}.") for name in imported):
                yield f"{module}.{node.attr}"


class PreloadPlan:
    """The files that wait at one server of the tree, and the libraries that a branch for some of them would add.

    A library's weight is learnt by importing it. The one with the most users is tried first, and a branch that
    turns out light is given up again.
    """

    def __init__(self, files: dict[str, Imports], parent: PreloadPlan | None = None) -> None:
        self.files = files
        self.light: dict[str, float] = dict(parent.light) if parent else {}
        # Shared by the whole tree: the libraries that each file must import for itself, and the files that are parsed
        # several times, for which alone a branch pays.
        self.refused: set[str] = parent.refused if parent else set()
        self.repeated: set[str] = parent.repeated if parent else set()
        self._choice: tuple[list[str], list[str]] | None = None

    def add_repeated(self, path: str, imports: Imports) -> None:
        self._choice = None
        self.files[path] = imports
        self.repeated.add(path)

    def choose(self) -> tuple[list[str], list[str]] | None:
        """The libraries for the next branch and the files that share them, if a branch is worth a try."""
        if self._choice or not self.files:
            return self._choice
        users: dict[str, list[str]] = {}
        for path, imports in self.files.items():
            for name in imports:
                if name not in self.refused:
                    users.setdefault(name, []).append(path)
        unknown = {
            name: float(len(paths))
            for name, paths in users.items()
            if name not in self.light and (paths[1:] or paths[0] in self.repeated)
        }
        savings = {name: (len(paths) - 1) * self.light.get(name, 0) for name, paths in users.items()}
        if candidates := unknown or {
            name: saving for name, saving in savings.items() if saving >= _LEAST_SAVING
        }:
            paths = users[max(candidates, key=candidates.__getitem__)]
            self._choice = [name for name in users if users[name] == paths], paths
        return self._choice

    def take(self, paths: Iterable[str]) -> dict[str, Imports]:
        self._choice = None
        return {path: self.files.pop(path) for path in list(paths)}

    def take_for(self, libraries: list[str], result: BranchResult) -> dict[str, Imports]:
        """The files that can go on in a branch that exists already."""
        return self.take(
            path
            for path, imports in self.files.items()
            if all(name in imports and not imports[name] & result.touched for name in libraries)
        )

    def settle(
        self, libraries: list[str], files: dict[str, Imports], result: BranchResult
    ) -> dict[str, Imports]:
        """The files that go on in the new branch. The others wait here again."""
        self._choice = None
        self.refused.update(result.refused)
        is_worth_it = (
            result.seconds >= HEAVY_SECONDS or not self.files or any(name in self.light for name in libraries)
        )
        staying = {}
        for path, imports in files.items():
            # Code that ran before the file's own import would find what the libraries have changed.
            early = [name for name in libraries if imports[name] & result.touched]
            if is_worth_it and not result.refused and not early:
                staying[path] = {name: used for name, used in imports.items() if name not in libraries}
            else:
                self.files[path] = {name: used for name, used in imports.items() if name not in early}
        if not is_worth_it and not result.refused:
            self.light |= dict.fromkeys(libraries, result.seconds)
        return staying


class BranchResult(NamedTuple):
    seconds: float = 0.0
    # The modules that the libraries loaded, and the packages beyond Airflow's own that they imported.
    touched: frozenset[str] = frozenset()
    # The libraries that failed, or did what each file must be seen to do, such as a lookup or a connection.
    refused: tuple[str, ...] = ()


@dataclass(frozen=True)
class Preloaded:
    """What a fork server has imported beyond Airflow, which its children inherit."""

    seconds: dict[str, float] = field(default_factory=dict)
    packages: frozenset[str] = frozenset()
    # The environment variables that the libraries read, and parts of the names that they sought.
    variables: frozenset[str] = frozenset()
    sought: frozenset[str] = frozenset()
    inputs: dict[str, str] | None = field(default_factory=dict)
    read_at: dict[str, tuple[str, int]] = field(default_factory=dict)
    path: tuple[str, ...] = ()

    def surroundings(self) -> tuple[object, ...]:
        """What the libraries' own import depends on. A file that changes it must import them itself."""
        environ = {os.fsdecode(name): value for name, value in os.environb.items()}
        read = {
            n: v
            for n, v in environ.items()
            if n in self.variables or any(part in n.upper() for part in self.sought)
        }
        last = max((index for index, folder in enumerate(sys.path) if folder in self.path), default=0)
        ahead = [folder for folder in sys.path[:last] if folder not in self.path]
        shadowed = [name for name in self.packages if ahead and PathFinder.find_spec(name, ahead)]
        return read, shadowed, [id(sys.modules.get(name)) for name in self.packages]


def still_missing(libraries: Iterable[str]) -> set[str]:
    """Those that this process has yet to import."""

    def is_missing(library: str) -> bool:
        module, _, member = library.partition(":")
        members = getattr(sys.modules.get(module), "__dict__", None)
        return members is None or (bool(member) and "__path__" in members and member not in members)

    return set(filter(is_missing, libraries))


def preload(
    libraries: list[str], before: Preloaded, state: StartState, user_code: UserCode
) -> tuple[Preloaded, BranchResult]:
    """Imports them into this process."""
    from pytest_windtunnel.parsing.lookups.answers import Lookups
    from pytest_windtunnel.parsing.spies.network_spies import Attempt, watch_network

    seconds: dict[str, float] = {}
    imported: set[str] = set()
    variables: set[str] = set()
    sought: set[str] = set()
    attempts: list[Attempt] = []

    def note_import(real: Callable[..., Any], name: str, *args: Any, **kwargs: Any) -> Any:
        imported.add(name.partition(".")[0])
        return real(name, *args, **kwargs)

    def note_variable(name: str) -> None:
        variables.add(name)
        lookups.note_environment_read(name)

    lookups, trace = (
        Lookups(Locator("<preload>", user_code), state.seeds),
        InputTrace(user_code, state.environ),
    )
    known, newest, threads = set(sys.modules), next(reversed(sys.modules)), threading.active_count()
    with (
        trace.watching() if state.caching else contextlib.nullcontext(),
        watch_environment(user_code, note_variable, sought.add),
        watch_network(attempts.append),
        lookups.answering(),
        lookups.without_database(),
        # Not `wrapped`, whose stand-in would stay and slow every import in the children.
        replaced(builtins, "__import__", partial(note_import, builtins.__import__)),
    ):
        for library in libraries:
            module, _, member = library.partition(":")
            stopwatch = Stopwatch()
            try:
                __import__(module, fromlist=[member] if member else [])
            except BaseException:
                return before, BranchResult(refused=(library,))
            seconds[library] = stopwatch.seconds
            has_acted = attempts or lookups.was_asked or lookups.secrets or threading.active_count() > threads
            if has_acted or user_code.modules(modules_after(newest)):
                return before, BranchResult(refused=(library,))
    loaded = sys.modules.keys() - known
    after = replace(
        before,
        seconds=before.seconds | seconds,
        packages=before.packages | {name for name in loaded if "." not in name},
        variables=before.variables | variables,
        sought=before.sought | sought,
        inputs=joined(before.inputs, trace.checkable),
        read_at=trace.read_at | before.read_at,
        path=tuple(sys.path),
    )
    return after, BranchResult(sum(seconds.values()), frozenset(loaded | (imported & before.packages)))
