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
from types import FrameType
from typing import TYPE_CHECKING, Any

from pytest_windtunnel.analysis.at_import import ImportWalker, walk_import
from pytest_windtunnel.analysis.program import Program, first_line, statements
from pytest_windtunnel.analysis.values import Scope
from pytest_windtunnel.compat import library, operators
from pytest_windtunnel.compat.patching import wrapped
from pytest_windtunnel.compat.version import AIRFLOW
from pytest_windtunnel.parsing import codec
from pytest_windtunnel.parsing.records import DagCorpus, Finding, Location, ParsedFolder
from pytest_windtunnel.parsing.user_code import UserCode, read_source
from pytest_windtunnel.settings import Settings

if TYPE_CHECKING:
    from pytest_windtunnel.parsing.parsed_file import ParsedFile

_NAME = "test_no_lost_dags"
_SAFE_MODE_WORDS = '"airflow" and "dag"' + (' (or "asset")' if AIRFLOW >= (3, 0) else "")
_TEST_MODULE = re.compile(r"test_.*|.*_test\.py|conftest\.py")
_PLUMBING = (
    "logging",
    "structlog",
    "traceback",
    "pytest_windtunnel",
    "airflow._shared.logging",
    "airflow.sdk._shared.logging",
)
_ERROR_LEVELS = ("error", "exception", "critical", "fatal")
_MOST_LOGGED = 200
_LONGEST_TEXT = 300


@dataclass(frozen=True)
class Uncalled:
    """A function under `@dag` that its own file does not call."""

    location: Location
    name: str


@dataclass(frozen=True)
class DagFunctions:
    uncalled: tuple[Uncalled, ...]
    # The functions of other files that this one called.
    borrowed: tuple[Location, ...]


def describe_file(file: ParsedFile) -> DagFunctions:
    ran = {origin.via or origin for origin in map(file.origin, file.made)}
    borrowed = sorted((place for place in ran if not file.locator.in_file(place.path)), key=repr)
    # A file that fails has lost all its Dags, and is reported for that.
    uncalled = [] if file.failures else [found for path in file.trees for found in _uncalled(file, path, ran)]
    return DagFunctions(tuple(uncalled), tuple(borrowed))


def _uncalled(file: ParsedFile, path: str, ran: set[Location]) -> Iterator[Uncalled]:
    # The source shows those that are defined in a function, and so leave no trace.
    nodes = {
        Location(path, first_line(function.node)): function.node  # type: ignore[arg-type]
        for function in file.shared(walk_import).dag_functions
        # Under a condition, one at the top may not even have been defined.
        if function.scope.path == path and (function.scope.parent or function.node in file.trees[path].body)
    }
    # The globals show those under the user's own decorators, and those that a factory returned.
    names: dict[Location, list[str]] = {}
    for module in (sys.modules[name] for name, source in file.modules.items() if source == path):
        for name, thing in vars(module).items():
            code = getattr(library.dag_function(thing), "__code__", None)
            if code and (code.co_filename == path or "<locals>" in thing.__qualname__):
                aliases = names.setdefault(Location(code.co_filename, code.co_firstlineno), [])
                aliases.insert(0 if name == code.co_name else len(aliases), name)
    if idle := sorted({*nodes, *names} - ran, key=repr):
        mentions = _mentions(path, file.user_code)
        for place in idle:
            node = nodes.get(place)
            is_used = (
                mentions.used_names.intersection(names[place])
                if place in names
                else node in mentions.used_functions
            )
            if not is_used:
                name = names[place][0] if place in names else getattr(node, "name", "")
                yield Uncalled(place if place.path == path else Location(path, None, place), name)


def _mentions(path: str, user_code: UserCode) -> ImportWalker:
    """What any part of a file but `__main__` puts to use. Production's settings may lead to any of them."""
    walker = ImportWalker(Program(user_code, ()))
    walker.trusts_conditions = False
    walker.walk_module(path)
    walker.follow_loose_ends(every=True)
    return walker


def check_folder(corpus: DagCorpus, settings: Settings) -> Iterator[Finding]:
    folder = corpus.folder
    user_code = UserCode(folder.import_folders)
    described = [
        codec.decode(DagFunctions, record.facts[_NAME]) for record in folder.files if _NAME in record.facts
    ]
    borrowed = {place for functions in described for place in functions.borrowed}
    helpers = {path for record in folder.files for path in record.sources if path != record.path}
    modules = [path for path in (*folder.listing.files, *folder.listing.skipped) if _may_hold_dags(path)]
    for uncalled in (uncalled for functions in described for uncalled in functions.uncalled):
        place, name = uncalled.location, uncalled.name
        others = (path for path in modules if path != place.path and name.encode() in read_source(path))
        if place not in borrowed and not any(
            name in _mentions(path, user_code).used_imports for path in others
        ):
            yield Finding(
                place,
                f"the @dag function {name!r} is never called, so its Dag does not exist",
                'Call it when the file is imported, and not only under `if __name__ == "__main__"`.',
                # In a module that others import it may be a spare part.
                warning=place.path in helpers,
                subject=(name,),
            )
    program = Program(user_code, folder.import_folders)
    for path in folder.listing.skipped:
        if path not in helpers and _may_hold_dags(path) and not settings.reason_to_skip(path):
            yield from _skipped(program, path, folder)


def _may_hold_dags(path: str) -> bool:
    return path.endswith(".py") and not _TEST_MODULE.fullmatch(os.path.basename(path))


def _skipped(program: Program, path: str, folder: ParsedFolder) -> Iterator[Finding]:
    """Production never runs such a file, and neither do we."""
    walker = ImportWalker(program)
    package = ".".join(Path(os.path.relpath(path, folder.path)).parts[:-1])
    try:
        walker.walk(
            program.tree(path).body, Scope(path, names={"__name__": (Path(path).stem,)}, package=package)
        )
    except RecursionError:
        yield Finding(
            Location(path), "was not fully checked: its source is nested too deeply to follow", warning=True
        )
    is_sure = "dag" in walker.built
    if places := walker.built.get("dag") or walker.built.get("maybe"):
        yield Finding(
            Location(*places[-1], Location(*places[0]) if places[0][0] != path else None),
            f"this file {'builds' if is_sure else 'seems to build'} a Dag, but Airflow never imports it",
            f'Safe mode skips a file without the words {_SAFE_MODE_WORDS}. Add a comment such as "# Airflow Dag".',
            warning=not is_sure,
            subject=("never", "imports"),
        )


@dataclass
class _Logged:
    """An error that was logged or printed during the import."""

    place: Location
    text: str
    is_error_level: bool
    # It comes from an installed library that builds Dags.
    is_by_factory: bool
    error: BaseException | None
    # The variables of the frame that caught the error, as they were then.
    variables: dict[str, Any]


def _logged(file: ParsedFile) -> list[_Logged]:
    return []


@contextmanager
def watch(file: ParsedFile) -> Iterator[None]:
    logged = file.shared(_logged)

    def note(text: Callable[[], object], is_error_level: bool, error: BaseException | None = None) -> None:
        error = error or sys.exc_info()[1]
        if (
            not (is_error_level or error)
            or len(logged) >= _MOST_LOGGED
            or not (frames := file.locator.stack())
        ):
            return
        outside = (
            frame for frame in frames if not str(frame.f_globals.get("__name__")).startswith(_PLUMBING)
        )
        caller = next(outside, frames[-1])
        is_the_users = caller.f_code.co_filename in file.user_code
        if is_the_users or (is_error_level and _is_factory(caller)):
            with suppress(Exception):
                variables = (
                    dict(error.__traceback__.tb_frame.f_locals) if error and error.__traceback__ else {}
                )
                logged.append(
                    _Logged(
                        file.locator.here(), str(text()), is_error_level, not is_the_users, error, variables
                    )
                )

    def handle(real: Callable[..., Any], logger: logging.Logger, record: logging.LogRecord) -> Any:
        note(
            record.getMessage,
            record.levelno >= logging.ERROR,
            record.exc_info[1] if record.exc_info else None,
        )
        return real(logger, record)

    def structured(
        real: Callable[..., Any], logger: Any, level: str, event: Any = None, *args: Any, **kw: Any
    ) -> Any:
        note(lambda: event, level in _ERROR_LEVELS)
        return real(logger, level, event, *args, **kw)

    def printed(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        note(lambda: " ".join(map(str, args)) if real.__name__ == "print" else "a traceback", False)
        return real(*args, **kwargs)

    with ExitStack() as patches:
        patches.enter_context(wrapped(logging.Logger, "handle", handle))
        patches.enter_context(wrapped(traceback, "print_exc", printed))
        patches.enter_context(wrapped(builtins, "print", printed))
        if structlog := sys.modules.get("structlog"):
            patches.enter_context(wrapped(structlog.BoundLoggerBase, "_proxy_to_logger", structured))
        yield


def _is_factory(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == package]
    members = (member for module in modules for member in list(getattr(module, "__dict__", {}).values()))
    return package != "airflow" and any(map(operators.is_dag_class, members))


def check_file(file: ParsedFile) -> Iterator[Finding]:
    told: set[int] = set()
    # One error may be logged at several levels, and the highest says most.
    for logged in (
        () if file.failures else sorted(file.shared(_logged), key=lambda entry: not entry.is_error_level)
    ):
        if logged.error and id(logged.error) in told:
            continue
        told.add(id(logged.error))
        lost, is_broad = _loss(file, logged)
        if not (logged.is_error_level or lost):
            continue
        text = next(iter(logged.text.strip().splitlines()), "")
        text = text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT].rpartition(" ")[0]
        effect = {"dag": "a Dag is missing", "task": "a task is missing", None: "the import went on"}[lost]
        # Production has the Variables and the network that this parse may have lacked.
        may_differ = file.lacks_values or any(attempt.host for _, attempt in file.attempts)
        yield Finding(
            logged.place,
            f"an error was only logged, and {effect}: {text}",
            "Correct the cause. An error that is raised shows as an import error; one that is logged shows nowhere.",
            warning=not lost or not (logged.is_error_level or is_broad) or may_differ,
            detail=file.locator.failure(logged.error).message if logged.error else "",
            subject=(text,),
        )


def _loss(file: ParsedFile, logged: _Logged) -> tuple[str | None, bool]:
    """What the error kept from being built, "dag" or "task", and whether its handler catches everything."""
    if not logged.error or not (start := logged.error.__traceback__):
        return None, False
    if logged.is_by_factory:
        return "dag", True
    program, path = Program(file.user_code, sys.path, load=library.load), start.tb_frame.f_code.co_filename
    body = program.tree(path).body if path in file.user_code else []
    around = [
        node for node in statements(body) if isinstance(node, ast.stmt) and _spans([node], start.tb_lineno)
    ]
    tries = [
        node
        for node in around
        if isinstance(node, ast.Try) and node.handlers and _spans(node.body, start.tb_lineno)
    ]
    if not tries:
        return None, False
    block = tries[-1]
    skipped = [node for node in block.body if (node.end_lineno or 0) >= start.tb_lineno] + block.orelse
    if all(isinstance(handler.body[-1], ast.Continue | ast.Return | ast.Break) for handler in block.handlers):
        bodies = (body, *(getattr(node, "body", []) for node in around))
        siblings = next((outer for outer in bodies if block in outer), [block])
        skipped += siblings[siblings.index(block) + 1 :]
    walker, names = ImportWalker(program), start.tb_frame.f_globals
    walker.trusts_conditions = False
    walker.walk(
        skipped, Scope(path, live=names, package=names.get("__package__") or "").child(live=logged.variables)
    )
    caught = {ast.unparse(handler.type) if handler.type else "Exception" for handler in block.handlers}
    return next((kind for kind in ("dag", "task") if kind in walker.built), None), bool(
        {"Exception", "BaseException"} & caught
    )


def _spans(block: list[ast.stmt], line: int) -> bool:
    return block[0].lineno <= line <= (block[-1].end_lineno or 0)
