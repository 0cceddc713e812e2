"""No Dag goes missing without an import error: never called, skipped by safe mode, or lost to a logged error."""

from __future__ import annotations

import ast
import builtins
import logging
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, NamedTuple

from pytest_windtunnel.analysis.at_import import ImportWalker, walk_import
from pytest_windtunnel.analysis.callees import Built
from pytest_windtunnel.analysis.program import Program, live_scope
from pytest_windtunnel.analysis.syntax import first_line, is_name, lines_of, statements
from pytest_windtunnel.analysis.values import Function, Places, Scope
from pytest_windtunnel.checks.shared.facts import facts_of
from pytest_windtunnel.compat import library, names, operators
from pytest_windtunnel.compat.patching import wrapped
from pytest_windtunnel.compat.version import AIRFLOW
from pytest_windtunnel.parsing.records import Basis, DagCorpus, Finding, Location, ParsedFolder
from pytest_windtunnel.parsing.user_code import UserCode, read_source
from pytest_windtunnel.settings import Settings

if TYPE_CHECKING:
    from pytest_windtunnel.parsing.parsed_file import ParsedFile

_NAME = "test_no_lost_dags"
_TEST_MODULE = re.compile(r"test_.*|.*_test\.py|conftest\.py")
# The modules between a line that logs and our spy.
_LOGGING_MODULES = (
    "logging",
    "structlog",
    "traceback",
    "pytest_windtunnel",
    *filter(None, [names.place_of("shared_logging"), names.place_of("sdk_shared_logging")]),
)
_ERROR_LEVELS = ("error", "exception", "critical", "fatal")
_EFFECTS = {Built.DAG: "a Dag is missing", Built.TASK: "a task is missing", None: "the import went on"}
_MOST_LOGGED = 200
_LONGEST_TEXT = 300


# Functions under `@dag` that their own file does not call.


@dataclass(frozen=True)
class Uncalled:
    """A function under `@dag` that its own file does not call."""

    location: Location
    name: str


@dataclass(frozen=True)
class DagFunctions:
    """What this check notes of one file. Only the whole folder shows whether another file calls a function."""

    uncalled: tuple[Uncalled, ...]
    # Where the functions of other files that this one called are defined.
    borrowed: tuple[Location, ...]


def describe_file(file: ParsedFile) -> DagFunctions:
    # The origin of a Dag from `@dag` is the first line of its function.
    called = set()
    for dag in file.made:
        origin = file.origin(dag)
        called.add(origin.via or origin)
    borrowed = [place for place in called if not file.locator.in_file(place.path)]
    uncalled: list[Uncalled] = []
    # A file that fails has lost all its Dags, and is reported for that.
    if not file.failures:
        for path in file.trees:
            uncalled += _uncalled_in(file, path, called)
    return DagFunctions(tuple(uncalled), tuple(sorted(borrowed, key=repr)))


def _uncalled_in(file: ParsedFile, path: str, called: set[Location]) -> Iterator[Uncalled]:
    in_source = _dag_functions_in_source(file, path)
    in_globals = _dag_functions_in_globals(file, path)
    idle = {*in_source, *in_globals} - called
    if not idle:
        return
    # Production's settings may lead to a call that this parse did not make.
    mentions = _walk_everything(path, file.user_code)
    for place in sorted(idle, key=repr):
        if place in in_globals:
            name = in_globals[place][0]
            is_mentioned = not mentions.used_names.isdisjoint(in_globals[place])
        else:
            name = in_source[place].name
            is_mentioned = in_source[place].node in mentions.used_functions
        if is_mentioned:
            continue
        if place.path == path:
            yield Uncalled(place, name)
        else:
            yield Uncalled(Location(path, via=place), name)


def _dag_functions_in_source(file: ParsedFile, path: str) -> dict[Location, Function]:
    """The functions under `@dag`, by their first line. Only the source shows those within another function."""
    functions = {}
    for function in file.shared(walk_import).dag_functions:
        if function.scope.path != path:
            continue
        # One at the top of the file but under a condition may not even have been defined.
        if function.scope.parent or function.node in file.trees[path].body:
            functions[Location(path, first_line(function.node))] = function
    return functions


def _dag_functions_in_globals(file: ParsedFile, path: str) -> dict[Location, list[str]]:
    """The global names of each function under `@dag`, its own name first, by its first line.

    Only the globals show those under the user's own decorators, and those that a factory returned.
    """
    by_line: dict[Location, list[str]] = {}
    for module, source in file.modules.items():
        if source != path:
            continue
        for name, thing in vars(sys.modules[module]).items():
            code = getattr(library.dag_function(thing), "__code__", None)
            # One that was only imported from another file is that file's.
            if not code or (code.co_filename != path and "<locals>" not in thing.__qualname__):
                continue
            aliases = by_line.setdefault(Location(code.co_filename, code.co_firstlineno), [])
            if name == code.co_name:
                aliases.insert(0, name)
            else:
                aliases.append(name)
    return by_line


def _walk_everything(path: str, user_code: UserCode) -> ImportWalker:
    """A walk of every branch and function of a file but its `__main__` block, to see what they put to use."""
    walker = ImportWalker(Program(user_code, ()))
    walker.trusts_conditions = False
    walker.walk_module(path)
    walker.follow_loose_ends(every=True)
    return walker


# The whole folder: functions that no file calls, and files that safe mode skips.


def check_folder(corpus: DagCorpus, settings: Settings) -> Iterator[Finding]:
    folder = corpus.folder
    user_code = UserCode(folder.import_folders)
    helpers: set[str] = set()
    for record in folder.files:
        helpers.update(path for path in record.sources if path != record.path)
    for uncalled in _called_by_no_file(corpus, user_code):
        yield Finding(
            uncalled.location,
            f"the @dag function {uncalled.name!r} is never called, so its Dag does not exist",
            'Call it when the file is imported, and not only under `if __name__ == "__main__"`.',
            # In a module that others import it may be a spare part.
            warning=uncalled.location.path in helpers,
            subject=(uncalled.name,),
        )
    program = Program(user_code, folder.import_folders)
    for path in folder.listing.skipped:
        if path not in helpers and _is_production_module(path) and not settings.reason_to_skip(path):
            yield from _check_skipped_file(program, path, folder)


def _called_by_no_file(corpus: DagCorpus, user_code: UserCode) -> Iterator[Uncalled]:
    files = facts_of(corpus, _NAME, DagFunctions)
    borrowed: set[Location] = set()
    for file in files:
        borrowed.update(file.borrowed)
    for file in files:
        for uncalled in file.uncalled:
            if uncalled.location not in borrowed and not _is_used_elsewhere(
                uncalled, corpus.folder, user_code
            ):
                yield uncalled


def _is_used_elsewhere(uncalled: Uncalled, folder: ParsedFolder, user_code: UserCode) -> bool:
    """Whether another module imports a function of that name and puts it to use, on any branch."""
    for path in folder.listing.files + folder.listing.skipped:
        if path == uncalled.location.path or not _is_production_module(path):
            continue
        # The search is much quicker than the walk.
        if uncalled.name.encode() not in read_source(path):
            continue
        if uncalled.name in _walk_everything(path, user_code).used_imports:
            return True
    return False


def _is_production_module(path: str) -> bool:
    return path.endswith(".py") and not _TEST_MODULE.fullmatch(os.path.basename(path))


def _check_skipped_file(program: Program, path: str, folder: ParsedFolder) -> Iterator[Finding]:
    """Reads a file that safe mode skips, for a Dag that it would build. Production never runs it, so neither do we."""
    relative = Path(os.path.relpath(path, folder.path))
    scope = Scope(path, names={"__name__": (relative.stem,)}, package=".".join(relative.parent.parts))
    walker = ImportWalker(program)
    try:
        walker.walk(program.tree(path).body, scope)
    except RecursionError:
        message = "was not fully checked: its source is nested too deeply to follow"
        yield Finding(Location(path), message, warning=True)
    if Built.DAG in walker.built:
        yield _never_imported(walker.built[Built.DAG], "builds", warning=False)
    elif Built.MAYBE_DAG in walker.built:
        yield _never_imported(walker.built[Built.MAYBE_DAG], "seems to build", warning=True)


def _never_imported(built_at: Places, verb: str, *, warning: bool) -> Finding:
    innermost = built_at[0]
    outermost = built_at[-1]
    via = None
    if innermost.path != outermost.path:
        via = Location(innermost.path, innermost.line)
    words = '"airflow" and "dag"'
    if AIRFLOW >= (3, 0):
        words += ' (or "asset")'
    return Finding(
        Location(outermost.path, outermost.line, via),
        f"this file {verb} a Dag, but Airflow never imports it",
        f'Safe mode skips a file without the words {words}. Add a comment such as "# Airflow Dag".',
        warning=warning,
        subject=("never", "imports"),
    )


# Errors that the import logged, and went on.


@dataclass
class _LoggedError:
    """An error that was logged during the import, or anything that was logged or printed while one was handled."""

    place: Location
    text: str
    is_error_level: bool
    # Whether it comes from an installed library that builds Dags, and not from the user's code.
    is_by_factory: bool
    error: BaseException | None
    # The variables of the frame that caught the error, as they were then.
    variables: dict[str, object]


class _LogSpy:
    """Notes the errors that one file's import logs or prints. Use it through `file.shared`.

    Each public method wraps one way of logging, and is given the real function first.
    """

    def __init__(self, file: ParsedFile) -> None:
        self._file = file
        self.logged: list[_LoggedError] = []

    def handle(
        self, real: Callable[..., object], logger: logging.Logger, record: logging.LogRecord
    ) -> object:
        error = None
        if record.exc_info:
            _, error, _ = record.exc_info
        self._note(record.getMessage, is_error_level=record.levelno >= logging.ERROR, error=error)
        return real(logger, record)

    def structlog(
        self,
        real: Callable[..., object],
        logger: object,
        level: str,
        event: object = None,
        *args: object,
        **kw: object,
    ) -> object:
        self._note(lambda: event, is_error_level=level in _ERROR_LEVELS)
        return real(logger, level, event, *args, **kw)

    def print(self, real: Callable[..., object], *args: object, **kwargs: object) -> object:
        self._note(lambda: " ".join(map(str, args)), is_error_level=False)
        return real(*args, **kwargs)

    def print_exc(self, real: Callable[..., object], *args: object, **kwargs: object) -> object:
        self._note(lambda: "a traceback", is_error_level=False)
        return real(*args, **kwargs)

    def _note(
        self, text: Callable[[], object], *, is_error_level: bool, error: BaseException | None = None
    ) -> None:
        """Notes one message, if it may be about an error. `text` is called only then, since formatting takes time."""
        if error is None:
            _, error, _ = sys.exc_info()
        if not (is_error_level or error) or len(self.logged) >= _MOST_LOGGED:
            return
        caller = self._caller()
        if caller is None:
            return
        is_by_library = caller.f_code.co_filename not in self._file.user_code
        if is_by_library and not (is_error_level and _is_in_dag_factory(caller)):
            return
        # A message that cannot be formatted must not break the import.
        with suppress(Exception):
            variables = {}
            if error and error.__traceback__:
                variables = dict(error.__traceback__.tb_frame.f_locals)
            entry = _LoggedError(
                self._file.locator.here(),
                str(text()),
                is_error_level=is_error_level,
                is_by_factory=is_by_library,
                error=error,
                variables=variables,
            )
            self.logged.append(entry)

    def _caller(self) -> FrameType | None:
        """The frame that logs. None if the Dag file is not what led to it."""
        for frame in self._file.locator.stack():
            if not str(frame.f_globals.get("__name__")).startswith(_LOGGING_MODULES):
                return frame
        return None


@contextmanager
def watch(file: ParsedFile) -> Iterator[None]:
    spy = file.shared(_LogSpy)
    with ExitStack() as patches:
        patches.enter_context(wrapped(logging.Logger, "handle", spy.handle))
        patches.enter_context(wrapped(traceback, "print_exc", spy.print_exc))
        patches.enter_context(wrapped(builtins, "print", spy.print))
        structlog = sys.modules.get("structlog")
        if structlog:
            patches.enter_context(wrapped(structlog.BoundLoggerBase, "_proxy_to_logger", spy.structlog))
        yield


def _is_in_dag_factory(frame: FrameType) -> bool:
    """Whether the frame is in a library, other than Airflow, of which some module has imported the class of Dags."""
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    if package == "airflow":
        return False
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == package:
            members = list(getattr(module, "__dict__", {}).values())
            if any(map(operators.is_dag_class, members)):
                return True
    return False


def check_file(file: ParsedFile) -> Iterator[Finding]:
    if file.failures:
        return
    # One error may be logged at several levels, and the highest says most.
    highest_first = sorted(file.shared(_LogSpy).logged, key=lambda logged: not logged.is_error_level)
    ids_of_told_errors = set()
    for logged in highest_first:
        if logged.error and id(logged.error) in ids_of_told_errors:
            continue
        ids_of_told_errors.add(id(logged.error))
        loss = _loss_to(file, logged)
        if logged.is_error_level or loss.lost:
            yield _only_logged(file, logged, loss)


class _Loss(NamedTuple):
    """What an error that was caught kept from being built."""

    lost: Built | None = None
    # Whether its handler catches every error, and so was not written for an expected one.
    is_caught_broadly: bool = False


def _only_logged(file: ParsedFile, logged: _LoggedError, loss: _Loss) -> Finding:
    text = _first_line_of(logged.text)
    is_unexpected = logged.is_error_level or loss.is_caught_broadly
    # Production has the network that this parse may have lacked.
    used_network = any(attempt.host for _, attempt in file.attempts)
    is_sure = loss.lost is not None and is_unexpected and not used_network
    detail = ""
    if logged.error:
        detail = file.locator.failure(logged.error).message
    return Finding(
        logged.place,
        f"an error was only logged, and {_EFFECTS[loss.lost]}: {text}",
        "Correct the cause. An error that is raised shows as an import error; one that is logged shows nowhere.",
        warning=not is_sure,
        detail=detail,
        subject=(text,),
        rests_on=Basis(complete_parse=True),
    )


def _first_line_of(text: str) -> str:
    lines = text.strip().splitlines() or [""]
    if len(lines[0]) <= _LONGEST_TEXT:
        return lines[0]
    # Cut between words, since half of a secret would not be masked.
    return lines[0][:_LONGEST_TEXT].rpartition(" ")[0]


def _loss_to(file: ParsedFile, logged: _LoggedError) -> _Loss:
    """What the error kept from being built, found by walking the statements that it made the import skip."""
    if not logged.error or not logged.error.__traceback__:
        return _Loss()
    if logged.is_by_factory:
        return _Loss(Built.DAG, is_caught_broadly=True)
    # A traceback starts at the frame that caught the error.
    catcher: TracebackType = logged.error.__traceback__
    path = catcher.tb_frame.f_code.co_filename
    if path not in file.user_code:
        return _Loss()
    program = Program(file.user_code, sys.path, load=library.load)
    module = program.tree(path)
    block = _try_around(module, catcher.tb_lineno)
    if block is None:
        return _Loss()
    walker = ImportWalker(program)
    walker.trusts_conditions = False
    scope = live_scope(path, catcher.tb_frame.f_globals).child(live=logged.variables)
    walker.walk(_skipped_statements(module, block, catcher.tb_lineno), scope)
    for kind in (Built.DAG, Built.TASK):
        if kind in walker.built:
            return _Loss(kind, is_caught_broadly=any(map(_catches_everything, block.handlers)))
    return _Loss()


def _try_around(module: ast.Module, line: int) -> ast.Try | None:
    """The innermost `try` with a handler whose body holds the line."""
    innermost = None
    for node in statements(module.body):
        if (
            isinstance(node, ast.Try)
            and node.handlers
            and node.body[0].lineno <= line <= _last_line(node.body[-1])
        ):
            innermost = node
    return innermost


def _last_line(statement: ast.stmt) -> int:
    return lines_of(statement)[-1]


def _skipped_statements(module: ast.Module, block: ast.Try, line: int) -> list[ast.stmt]:
    """The statements that did not run, or not to their end, because that line of the `try` raised."""
    skipped = [statement for statement in block.body if _last_line(statement) >= line]
    skipped += block.orelse
    last_statements = [handler.body[-1] for handler in block.handlers]
    if all(isinstance(last, ast.Continue | ast.Return | ast.Break) for last in last_statements):
        skipped += _statements_after(block, module)
    return skipped


def _statements_after(block: ast.Try, module: ast.Module) -> list[ast.stmt]:
    """The statements that follow a `try` in the body of the module, or of the statement, that holds it."""
    for parent in (module, *statements(module.body)):
        body = getattr(parent, "body", [])
        if isinstance(parent, ast.Module | ast.stmt) and block in body:
            return body[body.index(block) + 1 :]
    return []


def _catches_everything(handler: ast.ExceptHandler) -> bool:
    return handler.type is None or is_name(handler.type, "Exception", "BaseException")
