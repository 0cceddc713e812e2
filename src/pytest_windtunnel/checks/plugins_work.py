"""Airflow can call the project's own listeners, timetables and cluster policies.

Each file's child has the same plugins and finds the same faults in them, which the item then shows once.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from pytest_windtunnel.analysis.signatures import bind_error
from pytest_windtunnel.checks.catalog import PLUGINS
from pytest_windtunnel.checks.shared import wording
from pytest_windtunnel.checks.shared.facts import facts_of
from pytest_windtunnel.compat import extensions, timetables
from pytest_windtunnel.compat.dag_protocols import Dag
from pytest_windtunnel.compat.extensions import ListenerFunction
from pytest_windtunnel.parsing.records import Basis, DagCorpus, Finding, Location
from pytest_windtunnel.settings import Settings

if TYPE_CHECKING:
    from pytest_windtunnel.parsing.parsed_file import ParsedFile

_WITHOUT_THE_METHOD = {
    "next_dagrun_info": "The scheduler only logs the error, and never starts a run.",
    "infer_manual_data_interval": "No run can be started by hand for a date.",
}


@dataclass(frozen=True)
class FileTimetables:
    """What this check notes of one file."""

    # The faults in the classes that plugins register, each with the class's name first in its subject.
    faults: tuple[Finding, ...]
    # The names of the classes that the file's Dags use.
    used: tuple[str, ...]


def check_file(file: ParsedFile) -> Iterator[Finding]:
    for plugin in extensions.plugins():
        for listener in plugin.listeners:
            with file.guarded():
                yield from _check_listener(file, listener)
    with file.guarded():
        yield from _check_policies(file)
    for dag in file.dags:
        with file.guarded():
            yield from _check_schedule(file, dag)


def _place_of(file: ParsedFile, function: Any) -> Location | None:
    """The first line of a function, if it is the user's."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code and code.co_filename in file.user_code:
        return Location(code.co_filename, code.co_firstlineno)
    return None


# Listeners.


def _check_listener(file: ParsedFile, listener: object) -> Iterator[Finding]:
    own = {}
    for function in extensions.functions_of(listener):
        place = _place_of(file, function.function)
        if place:
            own[function.hook] = (function, place)
    if not own:
        return
    hooks = extensions.listener_hooks()
    for name, (function, place) in own.items():
        if function.options is None:
            finding = _unmarked_hook(name, place, hooks)
        elif name not in hooks:
            finding = _unknown_hook(function, place, hooks, set(own))
        else:
            finding = _uncallable_hook(function, place, hooks[name], is_class=inspect.isclass(listener))
        if finding:
            yield finding


def _unmarked_hook(name: str, place: Location, hooks: dict[str, list[str]]) -> Finding | None:
    if name not in hooks:
        return None
    return Finding(
        place,
        f"the listener's {name}() is never called, because it lacks Airflow's @hookimpl",
        "Put @hookimpl, from airflow.listeners, above it.",
        warning=True,
        subject=("listener", name),
    )


def _unknown_hook(
    function: ListenerFunction, place: Location, hooks: dict[str, list[str]], beside: set[str]
) -> Finding | None:
    name = function.hook
    # A listener for both major versions has the hook under each name.
    renamed = {name.replace("dataset", "asset"), name.replace("asset", "dataset")} & hooks.keys()
    if renamed & beside or (function.options and function.options["optionalhook"]):
        return None
    fix = wording.suggestion(name, renamed or hooks.keys() - beside)
    return Finding(
        place,
        f"the listener's {name}() is never called, because this Airflow has no such hook",
        f"{fix}A hook that only another version has can be marked @hookimpl(optionalhook=True).",
        subject=("listener", name),
    )


def _uncallable_hook(
    function: ListenerFunction, place: Location, offered: list[str], *, is_class: bool
) -> Finding | None:
    passed = extensions.arguments_passed_to(function)
    unknown = [argument for argument in passed if argument not in offered]
    error = bind_error(inspect.signature(function.function), len(passed), ())
    fix = f"It may take any of ({', '.join(offered)}), by position."
    if unknown:
        problem = f"takes {unknown[0]!r}, which Airflow does not pass, so it refuses the listener"
        fix += " Until then, whatever loads the listeners raises, the scheduler too."
    elif error:
        problem = f"cannot be called: {error}"
        if is_class:
            fix = "Put an instance of the class in the plugin's `listeners`, and not the class."
    elif inspect.iscoroutinefunction(function.function):
        problem = "is async, and Airflow does not await it"
        fix = "Make it a plain function."
    else:
        return None
    return Finding(
        place, f"the listener's {function.hook}() {problem}", fix, subject=("listener", function.hook)
    )


# Cluster policies.


def _check_policies(file: ParsedFile) -> Iterator[Finding]:
    settings = extensions.local_settings()
    functions = {name: member for name, member in settings.items() if inspect.isfunction(member)}
    if not functions:
        return
    hooks = extensions.policy_hooks()
    for name, function in functions.items():
        place = _place_of(file, function)
        if not place:
            continue
        if name in hooks:
            error = extensions.policy_call_error(name, function)
            if error:
                yield Finding(
                    place,
                    f"the cluster policy {name}() cannot be called: {error}",
                    f"Airflow calls {name}({', '.join(hooks[name])}).",
                    subject=("policy", name),
                )
            continue
        meant = wording.nearest(name, hooks.keys() - settings.keys(), likeness=0.85)
        if meant and not name.startswith("_"):
            yield Finding(
                place,
                f"{name}() in the local settings is no cluster policy, so Airflow never calls it",
                f"Did you mean {meant!r}?",
                warning=True,
                subject=("policy", name),
            )


# Timetables.


def _check_schedule(file: ParsedFile, dag: Dag) -> Iterator[Finding]:
    timetable = timetables.by_time(dag.timetable)
    if not _place_of_class(file, type(timetable)):
        return
    faults = list(_missing_methods(file, type(timetable)))
    yield from faults
    if faults or not file.described[dag.dag_id].sampled:
        return
    # A Dag that does not reach the scheduler at all is reported by the check of the round trip.
    stored_dag = file.round_trip(dag).scheduler_dag
    if stored_dag:
        yield from _lost_state(file, dag, stored_dag)


def _place_of_class(file: ParsedFile, cls: type) -> Location | None:
    """The first method of a class of the user's. Its module may have been forgotten, so its own line is not known."""
    places = []
    for base in cls.__mro__:
        for member in vars(base).values():
            function = getattr(member, "__func__", getattr(member, "fget", member))
            if inspect.isfunction(function):
                places.append(_place_of(file, function))
    return next(filter(None, places), None)


def _missing_methods(file: ParsedFile, cls: type) -> Iterator[Finding]:
    class_place = _place_of_class(file, cls)
    if not class_place:
        return
    for name, keywords in extensions.timetable_methods(cls).items():
        fix = f"Define {name}(self, *, {', '.join(keywords)}). {_WITHOUT_THE_METHOD[name]}"
        subject = (cls.__qualname__, name)
        if extensions.is_left_to_base(cls, name):
            yield Finding(
                class_place, f"the timetable {cls.__qualname__} has no {name}()", fix, subject=subject
            )
            continue
        method = inspect.getattr_static(cls, name)
        place = inspect.isfunction(method) and _place_of(file, method)
        if place:
            error = bind_error(inspect.signature(method), 1, keywords)
            if error:
                message = f"{name}() of the timetable {cls.__qualname__} cannot be called: {error}"
                yield Finding(place, message, fix, subject=subject)


def _lost_state(file: ParsedFile, dag: Dag, stored_dag: Dag) -> Iterator[Finding]:
    written = timetables.by_time(dag.timetable)
    stored = timetables.by_time(stored_dag.timetable)
    given = _attributes_of(written)
    kept = {name: getattr(stored, name, None) for name in given}
    changed = [name for name in given if not _is_same(given[name], kept[name])]
    if not changed:
        return
    is_sure = timetables.give_different_runs(written, stored, stored_dag)
    # Where the first runs agree, a value of another type is likely the same one in another form.
    lost = [name for name in changed if is_sure or _is_other_value(given[name], kept[name])]
    if not lost:
        return
    effect = "which may move later runs"
    if is_sure:
        effect = "so its runs get other dates"
    class_name = type(written).__qualname__
    yield Finding(
        replace(file.origin(dag), via=_place_of_class(file, type(written))),
        f"the timetable {class_name} of Dag {dag.dag_id!r} loses {', '.join(map(repr, lost))} "
        f"on its way to the scheduler, {effect}",
        "Have serialize() return every argument of the timetable, and deserialize() pass each back.",
        warning=not is_sure,
        cause=f"{class_name} {lost}",
        sampled_dag=dag.dag_id,
        subject=(dag.dag_id, class_name),
        rests_on=Basis(plain_value=True),
    )


def _attributes_of(thing: object) -> dict[str, object]:
    """Those in its `__dict__`, and those in slots, where attrs puts them."""
    attributes = dict(getattr(thing, "__dict__", {}))
    for cls in type(thing).__mro__:
        for name, member in vars(cls).items():
            if inspect.ismemberdescriptor(member) and hasattr(thing, name):
                attributes[name] = getattr(thing, name)
    return attributes


def _is_same(one: object, other: object) -> bool:
    """Whether two attributes agree, as far as it shows. JSON turns a tuple or a set into a list."""
    if isinstance(one, list | tuple | set) and isinstance(other, list | tuple | set):
        return sorted(map(_shown, one)) == sorted(map(_shown, other))
    return one == other or _shown(one) == _shown(other)


def _shown(value: object) -> str:
    """The value as text, with the attributes of an object that does not show them itself."""
    if type(value).__repr__ is object.__repr__:
        value = _attributes_of(value)
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def _is_other_value(written: object, stored: object) -> bool:
    is_empty = stored is None or stored in ([], (), set(), {})
    return is_empty or type(written) is type(stored)


# Timetables that no Dag uses.


def describe_file(file: ParsedFile) -> FileTimetables:
    faults: list[Finding] = []
    for plugin in extensions.plugins():
        for cls in filter(inspect.isclass, plugin.timetables):
            faults += _missing_methods(file, cls)
    if not faults:
        return FileTimetables((), ())
    used: set[str] = set()
    for dag in file.dags:
        used.update(cls.__qualname__ for cls in type(timetables.by_time(dag.timetable)).__mro__)
    return FileTimetables(tuple(faults), tuple(sorted(used)))


def check_folder(corpus: DagCorpus, settings: Settings) -> Iterator[Finding]:
    files = facts_of(corpus, PLUGINS, FileTimetables)
    used = {name for file in files for name in file.used}
    for fault in {fault for file in files for fault in file.faults}:
        class_name, _ = fault.subject
        if class_name not in used:
            yield replace(fault, warning=True, detail="No Dag here uses it yet.")
