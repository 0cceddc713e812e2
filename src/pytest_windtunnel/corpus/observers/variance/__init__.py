"""Why a file could give other Dags in another parse: the clock, chance, the order of a set, or an address."""

from __future__ import annotations

import os
import random
import re
import sys
import zipimport
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from types import CodeType, FrameType
from typing import Any

from pytest_windtunnel.compat.patching import wrapped
from pytest_windtunnel.compat.probing import library, operators, versions
from pytest_windtunnel.corpus.observers.scene import Observer, Scene
from pytest_windtunnel.corpus.observers.variance import taps
from pytest_windtunnel.corpus.records import Location, Observation
from pytest_windtunnel.corpus.source import bytecode

_ADDRESS = re.compile(r" at 0x[0-9a-f]{6,}")
# Airflow's core reads the clock for its own bookkeeping, except in these.
_CLOCK_HELPERS = ("timezone", "utils.dates", "macros")
_BYSTANDERS = ("airflow", "logging", "structlog", "importlib", "_frozen_importlib", "pytest_windtunnel")


@contextmanager
def watch(scene: Scene) -> Iterator[None]:
    codes = scene.shared(_module_codes)
    seen: dict[str, Location] = {}

    def note(kind: str, frame: FrameType) -> None:
        if kind not in seen and _for_the_user(frame, scene):
            seen[kind] = scene.locator.here()

    def get_code(real: Callable[..., Any], *args: Any) -> Any:
        __tracebackhide__ = True
        code = real(*args)
        if code and code.co_filename in scene.locator.user_code:
            codes.append(code)
        return code

    dice = random.getstate()
    with (
        taps.tapped(note, scene.job.arguments.get("stability", {}).get("shift", 0)),
        wrapped(SourceFileLoader, "get_code", get_code),
        wrapped(zipimport, "_get_module_code", lambda real, *args: _zipped(real(*args), codes)),
    ):
        yield
    if random.getstate() != dice:
        seen.setdefault("chance", Location(scene.job.path))
    scene.observations += [Observation("variance", kind, place) for kind, place in seen.items()]


def _module_codes(scene: Scene) -> list[CodeType]:
    return []


def _zipped(found: tuple[CodeType, bool, str], codes: list[CodeType]) -> tuple[CodeType, bool, str]:
    codes.append(found[0])
    return found


def _for_the_user(frame: FrameType | None, scene: Scene) -> bool:
    while frame:
        if frame.f_code.co_filename in scene.locator.user_code:
            return True
        module = str(frame.f_globals.get("__name__"))
        if frame.f_code.co_name == "<module>":
            return False
        if module.startswith("airflow.providers."):
            return frame.f_code.co_name == "__init__" or _for_the_user(frame.f_back, scene)
        if module.startswith(_BYSTANDERS) and not module.endswith(_CLOCK_HELPERS):
            return False
        frame = frame.f_back
    return False


def inspect(scene: Scene) -> Iterator[Observation]:
    if not scene.dags:
        return
    codes = scene.shared(_module_codes)
    found = bytecode.accidents(codes, lambda: _task_codes(scene))
    for kind, (path, line) in found.items():
        yield Observation("variance", kind, scene.locator.locate([(path, line)]))
    for members in sorted(_small_sets(scene, codes)) if "order" in found else ():
        yield Observation("small sets", "set", Location(scene.job.path), quotes=members)
    for dag in scene.dags:
        text = scene.serialized.get(dag.dag_id) or _as_text(dag)
        if "address" not in found and _ADDRESS.search(versions.without_own_addresses(text)):
            yield Observation("variance", "address", scene.origin(dag), dag.dag_id)
        # Files often log their process id, so only one that reaches the Dag counts.
        if any("getpid" in code.co_names for module in codes for code in bytecode.within(module)) and (
            str(os.getpid()) in text
        ):
            yield Observation("variance", "chance", scene.origin(dag), dag.dag_id)


def _small_sets(scene: Scene, codes: list[CodeType]) -> set[tuple[str, ...]]:
    """Sets so small that a few hash seeds may all give them the same order."""
    kept = [each for name in scene.modules for each in vars(sys.modules[name]).values()]
    groups = [*bytecode.literal_sets(codes), *(each for each in kept if type(each) in (set, frozenset))]
    return {tuple(sorted(each)) for each in groups if 1 < len(each) < 4 and set(map(type, each)) == {str}}


def _task_codes(scene: Scene) -> set[CodeType]:
    functions = [
        function
        for dag in scene.dags
        for task in dag.tasks
        for function in (
            *operators.values_of(task, "python_callable"),
            *(callback for _, callback, _ in operators.callbacks(task)),
        )
    ]
    modules = [vars(sys.modules[name]) for name in scene.modules]
    functions += [
        each.function for names in modules for each in names.values() if library.is_task_function(each)
    ]
    return {function.__code__ for function in functions if hasattr(function, "__code__")}


def _as_text(dag: Any) -> str:
    """Stands in for the serialized Dag, which is not made on this topic's account."""
    values = [dag.description, dag.doc_md, dag.params.dump()]
    for task in dag.tasks:
        given = operators.given(task).items()
        shown = {*task.template_fields, "executor_config"}
        values += [each for name, each in given if name in shown or isinstance(each, str)]
        values.append(operators.expansions(task))
    values += [each for name, each in dag.default_args.items() if "callback" not in name]
    return str(values)


OBSERVER = Observer(watch=watch, inspect=inspect)
