"""Errors that were logged during the parse, after which the import went on."""

from __future__ import annotations

import ast
import builtins
import logging
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any

from pytest_windtunnel.compat.patching import wrapped
from pytest_windtunnel.compat.probing import operators
from pytest_windtunnel.corpus.observers.scene import Scene
from pytest_windtunnel.corpus.observers.tasks.bodies import program_of
from pytest_windtunnel.corpus.records import Location, Observation
from pytest_windtunnel.corpus.source.flow.building import Building
from pytest_windtunnel.corpus.source.flow.program import statements
from pytest_windtunnel.corpus.source.flow.values import Scope

_PLUMBING = (
    "logging",
    "structlog",
    "traceback",
    "pytest_windtunnel",
    "airflow._shared.logging",
    "airflow.sdk._shared.logging",
)
_ERRORS = ("error", "exception", "critical", "fatal")
_MOST = 200
_LONGEST = 300


@dataclass
class _Logged:
    place: Location
    text: str
    is_error: bool
    # It comes from an installed library that builds Dags.
    by_factory: bool
    error: BaseException | None
    # The variables of the frame that caught the error, as they were then.
    variables: dict[str, Any]


def _logged(scene: Scene) -> list[_Logged]:
    return []


@contextmanager
def watch(scene: Scene) -> Iterator[None]:
    logged = scene.shared(_logged)

    def note(text: Callable[[], object], is_error: bool, error: BaseException | None = None) -> None:
        error = error or sys.exc_info()[1]
        if not (is_error or error) or len(logged) >= _MOST or not (frames := scene.locator.stack()):
            return
        caller = next(
            each
            for each in frames
            if not str(each.f_globals.get("__name__")).startswith(_PLUMBING) or each is frames[-1]
        )
        is_the_users = caller.f_code.co_filename in scene.locator.user_code
        if is_the_users or (is_error and _is_factory(caller)):
            with suppress(Exception):
                variables = (
                    dict(error.__traceback__.tb_frame.f_locals) if error and error.__traceback__ else {}
                )
                place = scene.locator.here()
                logged.append(_Logged(place, str(text()), is_error, not is_the_users, error, variables))

    def handle(real: Callable[..., Any], self: logging.Logger, record: logging.LogRecord) -> Any:
        note(
            record.getMessage,
            record.levelno >= logging.ERROR,
            record.exc_info[1] if record.exc_info else None,
        )
        return real(self, record)

    def structured(
        real: Callable[..., Any], self: Any, level: str, event: Any = None, *args: Any, **kw: Any
    ) -> Any:
        note(lambda: event, level in _ERRORS)
        return real(self, level, event, *args, **kw)

    def printed(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        note(lambda: " ".join(map(str, args)) if real.__name__ == "print" else "a traceback", False)
        return real(*args, **kwargs)

    with ExitStack() as patches:
        patches.enter_context(wrapped(logging.Logger, "handle", handle))
        patches.enter_context(wrapped(traceback, "print_exc", printed))
        if structlog := sys.modules.get("structlog"):
            patches.enter_context(wrapped(structlog.BoundLoggerBase, "_proxy_to_logger", structured))
        if scene.job.path.endswith(".py") and all(
            word in scene.sources[scene.job.path] for word in (b"except", b"print(")
        ):
            patches.enter_context(wrapped(builtins, "print", printed))
        yield


def _is_factory(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == package]
    members = (each for module in modules for each in list(getattr(module, "__dict__", {}).values()))
    return package != "airflow" and any(map(operators.is_dag_class, members))


def observe(scene: Scene) -> Iterator[Observation]:
    told: list[BaseException] = []
    # One error may be logged at several levels, and the highest says most.
    for each in sorted(scene.shared(_logged), key=lambda each: not each.is_error):
        if each.error and any(each.error is earlier for earlier in told):
            continue
        told += [each.error] if each.error else []
        lost, is_broad = _loss(scene, each)
        if each.is_error or lost:
            reason = scene.locator.failure(each.error).message if each.error else ""
            text = next(iter(each.text.strip().splitlines()), "")
            # Cut between words, since half of a secret would not be masked.
            text = text if len(text) <= _LONGEST else text[:_LONGEST].rpartition(" ")[0]
            data = {"lost": lost, "meant": not (each.is_error or is_broad)}
            yield Observation("lost", "swallowed", each.place, data=data, quotes=(text, reason))


def _loss(scene: Scene, logged: _Logged) -> tuple[str | None, bool]:
    """What the error kept from being built, "dag" or "task", and whether its handler catches everything."""
    if not logged.error or not (start := logged.error.__traceback__):
        return None, False
    if logged.by_factory:
        return "dag", True
    program, path = scene.shared(program_of), start.tb_frame.f_code.co_filename
    tree = program.tree(path) if path in program.user_code else None
    nodes = [node for node in statements(tree.body if tree else ()) if isinstance(node, ast.stmt)]
    around = [node for node in nodes if node.lineno <= start.tb_lineno <= (node.end_lineno or 0)]
    tries = [
        node
        for node in around
        if isinstance(node, ast.Try) and start.tb_lineno <= (node.body[-1].end_lineno or 0)
    ]
    if not tree or not (tries := [node for node in tries if node.handlers]):
        return None, False
    block = tries[-1]
    skipped = [node for node in block.body if (node.end_lineno or 0) >= start.tb_lineno] + block.orelse
    if all(isinstance(handler.body[-1], ast.Continue | ast.Return | ast.Break) for handler in block.handlers):
        bodies = (getattr(each, "body", []) for each in (tree, *around))
        siblings = next((body for body in bodies if block in body), [block])
        skipped += siblings[siblings.index(block) + 1 :]
    walker = Building(program)
    walker.trusts_conditions = False
    scope = start.tb_frame.f_globals
    walker.walk(
        skipped, Scope(path, live=scope, package=scope.get("__package__") or "").child(live=logged.variables)
    )
    caught = [ast.unparse(handler.type) if handler.type else "Exception" for handler in block.handlers]
    return next((kind for kind in ("dag", "task") if kind in walker.found), None), bool(
        {"Exception", "BaseException"} & {*caught}
    )
