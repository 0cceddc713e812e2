"""A Dag serializes the same in every parse.

The first parse notes why its file could vary. Only such files are parsed again, in trials: a control that holds the
clock, chance and the order of sets still, and others that move them. Where several places could be the cause of a
difference, each is then moved alone.
"""

from __future__ import annotations

import ctypes
import json
import mmap
import os
import random
import re
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from pytest_windtunnel.analysis.at_import import walk_import
from pytest_windtunnel.checks.shared import dag_diff
from pytest_windtunnel.checks.shared.wording import subject
from pytest_windtunnel.compat import names, operators, processor
from pytest_windtunnel.compat.version import AIRFLOW
from pytest_windtunnel.parsing import codec
from pytest_windtunnel.parsing.processes import reset_process
from pytest_windtunnel.parsing.records import FileRecord, Finding, Location
from pytest_windtunnel.parsing.spies import clock_spies
from pytest_windtunnel.parsing.spies.network_spies import watch_network
from pytest_windtunnel.parsing.spies.order_spies import watch_order

if TYPE_CHECKING:
    from pytest_windtunnel.parsing.parsed_file import ParsedFile

_NAME = "test_dag_version_is_stable"
_VARYING = "test_no_runtime_varying_dag_args"
_CAUSES = {
    "clock": "reads the clock",
    "chance": "draws a random value",
    "order": "depends on the hash seed",
    "address": "uses a memory address",
}
_FIX = (
    "Use a fixed value, or compute it when the task runs. Sort a set before you walk it, "
    "and pass plain data in place of objects that hold functions."
)
_EFFECT = "makes a new Dag version" if AIRFLOW >= (3, 0) else "on Airflow 3 would make a new Dag version"
_ADDRESS = re.compile(r" at (0x[0-9a-f]{6,16})\b")
# Older versions serialize some of Airflow's own objects by their address, and no Dag author can help it.
_OWN_OBJECT = re.compile(r"(<airflow\.[\w.]+ object) at 0x\w+>")
_DAY = 86_400
# The next day; and another year, quarter and weekday.
_SHIFTS = (0, _DAY + 3661.25, 492 * _DAY + 13 * 3661.25)
_AROUND = 30
# Each costs a parse.
_MOST_MOVED = 12


@dataclass(frozen=True)
class Cause:
    kind: str
    # The innermost place in the user's code. It has no line for `random`'s own generator, or an address in a text.
    location: Location


class Trial(NamedTuple):
    """The argument of a further parse."""

    # Where the clock starts.
    start: int
    # Rigging sets means compiling the user's modules again.
    rigs_order: bool
    moved: tuple[Cause, ...] = ()
    # Which of the shifts moves the clock. It is also the seed of `random`.
    step: int = 1


@dataclass(frozen=True)
class Suspicion:
    """What the first parse notes."""

    draws: tuple[Cause, ...] = ()
    # The control then tells where.
    may_follow_process: bool = False


@dataclass(frozen=True)
class Version:
    dag_id: str
    # Airflow's own hash, where it has Dag versions.
    hash: str | None
    text: str


@dataclass(frozen=True)
class Outcome:
    """What a trial notes."""

    versions: tuple[Version, ...]
    accidents: tuple[Cause, ...]


class Difference(NamedTuple):
    # Both empty where the Dags' ids differ.
    dag_id: str
    field: str
    task_id: str
    values: tuple[str, str]


def _accidents(file: ParsedFile) -> dict[Cause, None]:
    """The sets, hashes and addresses that a trial has met."""
    return {}


def _is_moved(file: ParsedFile, kind: str, place: Location) -> bool:
    file.shared(_accidents)[cause := Cause(kind, place)] = None
    return cause in file.job.argument.moved


@contextmanager
def watch(file: ParsedFile) -> Iterator[None]:
    trial = file.job.argument
    if not isinstance(trial, Trial):
        yield
        return

    def refuse(attempt: Any) -> None:
        if attempt.host:
            raise ConnectionRefusedError

    places = {cause.location for cause in trial.moved if cause.kind in ("clock", "chance")}
    random.seed(trial.step if Location(file.path) in places else 0)
    file.clock_shift = lambda place: _SHIFTS[trial.step] if (place.via or place) in places else 0
    # A conftest's copy of a helper was made before the trial began.
    reset_process.prefer_fresh_helpers()
    order = watch_order(file.user_code, partial(_is_moved, file)) if trial.rigs_order else nullcontext()
    with clock_spies.rigged(trial.start), order, watch_network(refuse):
        yield


def describe_file(file: ParsedFile) -> Suspicion | Outcome:
    if isinstance(file.job.argument, Trial):
        versions = []
        for dag in file.dags:
            # A Dag that cannot be serialized is the round trip's finding.
            with suppress(Exception):
                versions.append(_version(file, dag))
        return Outcome(tuple(versions), tuple(file.shared(_accidents)))
    # A file that connects to something is not made to do so again, and under a false clock.
    if file.failures or not file.dags or any(attempt.host for _, attempt in file.attempts):
        return Suspicion()
    draws = [Cause(kind, place.via or place) for kind, place in file.unsteady]
    walker = file.shared(walk_import)
    walker.follow_loose_ends(_task_functions(file))
    may_follow_process = walker.may_follow_process
    for dag in file.dags:
        text = _fields_as_text(dag)
        if _ADDRESS.search(text) and _ADDRESS.search(_OWN_OBJECT.sub("", file.round_trip(dag).text or "")):
            may_follow_process = True
        # Files often log their process id, so only one that reaches the Dag counts.
        if "getpid" in walker.used_imports and str(os.getpid()) in text:
            draws.append(Cause("chance", Location(file.path)))
    return Suspicion(tuple(dict.fromkeys(draws)), may_follow_process)


def _version(file: ParsedFile, dag: Any) -> Version:
    def fixed(match: re.Match[str]) -> str:
        if not _is_mapped(int(match[1], 16)):
            return match[0]
        return f" at 0x7f00000{1 + _is_moved(file, 'address', Location(file.path))}0000"

    text = _ADDRESS.sub(fixed, _OWN_OBJECT.sub(r"\1>", processor.serialize(dag)))
    return Version(dag.dag_id, names.version_hash(json.loads(text)) if names.version_hash else None, text)


def _is_mapped(address: int) -> bool:
    """Whether it is one of this process, and not just text that quotes an address."""
    page = ctypes.c_void_p(address - address % mmap.PAGESIZE)
    return ctypes.CDLL(None).msync(page, ctypes.c_size_t(1), 1) == 0


def _task_functions(file: ParsedFile) -> set[tuple[str, int]]:
    """Where the functions start that only a run calls."""
    owners: list[Any] = [owner for dag in file.dags for owner in (dag, *dag.tasks)]
    functions = [callback for owner in owners for _, callback, _ in operators.callbacks(owner)]
    functions += [
        f for dag in file.dags for task in dag.tasks for f in operators.values_of(task, "python_callable")
    ]
    codes = (getattr(function, "__code__", None) for function in functions)
    return {(code.co_filename, code.co_firstlineno) for code in codes if code}


def _fields_as_text(dag: Any) -> str:
    """Stands in for the serialized Dag, which a run without the round trip should not have to make."""
    values = [dag.description, dag.doc_md, dag.params.dump()]
    for task in dag.tasks:
        shown = {*task.template_fields, "executor_config"}
        values += [
            value for name, value in operators.given(task).items() if name in shown or isinstance(value, str)
        ]
        values.append(operators.expansions(task))
    values += [value for name, value in dag.default_args.items() if "callback" not in name]
    return str(values)


def trials(record: FileRecord, mask: Callable[[str], str]) -> Generator[Trial, FileRecord, list[Finding]]:
    suspicion = codec.decode(Suspicion, record.facts[_NAME]) if _NAME in record.facts else Suspicion()
    still = Trial(int(time.time()), suspicion.may_follow_process)
    if suspicion == Suspicion() or not (control := _outcome((yield still))):
        return []
    findings: dict[tuple[str, str], Finding] = {}
    for causes, steps in ((suspicion.draws, (1, 2)), (control.accidents, (1,))):
        for step in steps if causes else ():
            trial = still._replace(moved=causes, step=step)
            if differences := list(_differences(control, _outcome((yield trial)))):
                blamed = yield from _blame(control, trial)
                for difference in differences:
                    own = blamed.get(difference[:2], []) if causes[1:] else list(causes)
                    findings.setdefault(difference[:2], _finding(record, difference, own, mask))
                break
    return list(findings.values())


def _outcome(trial: FileRecord) -> Outcome | None:
    has_imported = not trial.failures and _NAME in trial.facts
    return codec.decode(Outcome, trial.facts[_NAME]) if has_imported else None


def _differences(control: Outcome, moved: Outcome | None) -> Iterator[Difference]:
    ours, theirs = (
        {version.dag_id: version for version in side.versions} for side in (control, moved or control)
    )
    if ours.keys() != theirs.keys():
        ids = ", ".join(sorted(ours.keys() - theirs.keys())), ", ".join(sorted(theirs.keys() - ours.keys()))
        yield Difference("", "", "", ids)
    for dag_id in sorted(ours.keys() & theirs.keys()):
        one, other = ours[dag_id], theirs[dag_id]
        if (one.hash or one.text) != (other.hash or other.text):
            for task_id, field, values in _changed_fields(
                *(json.loads(side.text)["dag"] for side in (one, other))
            ):
                yield Difference(dag_id, field, task_id, values)


def _blame(
    control: Outcome, trial: Trial
) -> Generator[Trial, FileRecord, dict[tuple[str, str], list[Cause]]]:
    """By Dag and field: the places that change it when they alone are moved."""
    blamed: dict[tuple[str, str], list[Cause]] = {}
    # The latest first, since helpers are imported before the file does its own work.
    for cause in trial.moved[::-1][:_MOST_MOVED] if trial.moved[1:] else ():
        for difference in _differences(control, _outcome((yield trial._replace(moved=(cause,))))):
            blamed.setdefault(difference[:2], []).append(cause)
    # What changes whichever place is moved has a cause that cannot be held still.
    return {field: causes for field, causes in blamed.items() if len(causes) < len(trial.moved)}


def _finding(
    record: FileRecord, difference: Difference, causes: list[Cause], mask: Callable[[str], str]
) -> Finding:
    dag_id, field, task_id, values = difference
    if dag := next((dag for dag in record.dags if dag.dag_id == dag_id), None):
        task = next((task for task in dag.tasks if task.task_id == task_id), None)
        place, about = (task or dag).location, (dag_id, field)
        message = (
            f"{field} of {subject(dag_id, task_id if task else None)} differs between parses, which {_EFFECT}"
        )
    else:
        place, about = record.dags[0].location, ("ids", "Dags")
        message = "the ids of this file's Dags differ between parses, so Dags come and go"
    blame = sorted(
        f"The import {_CAUSES[cause.kind]}"
        + (f" at {at.path}:{at.line}" if (at := cause.location).line else "")
        for cause in causes
    )
    places = {cause.location for cause in causes if cause.location.line}
    one, other = _excerpts(mask, *values)
    finding = Finding(
        place,
        message,
        _FIX,
        warning=AIRFLOW < (3, 0) and bool(dag),
        cause=f"{bool(dag)} {blame if places else (record.path, field)}",
        detail="\n".join([f"one parse: {one!r}", f"another:   {other!r}", *blame]),
        check=_NAME,
        subject=about,
    )
    told = {
        Location(at.path, at.line)
        for earlier in record.findings
        if earlier.check == _VARYING and (at := earlier.location.via or earlier.location)
    }
    if places and places <= told:
        finding = replace(finding, fix=f"{_VARYING} has the cause and the fix.", detail="", echoes=_VARYING)
    return finding


def _changed_fields(
    first: dict[str, Any], second: dict[str, Any]
) -> Iterator[tuple[str, str, tuple[str, str]]]:
    """Each field once: what tasks inherit from their Dag, or share with each other, has one cause."""
    diff = dag_diff.diff(_as_hashed(first), _as_hashed(second))
    if diff.added_tasks or diff.removed_tasks:
        yield "", "the set of task ids", (", ".join(diff.removed_tasks), ", ".join(diff.added_tasks))
        return
    seen = set()
    for change in sorted(diff.changes, key=lambda change: change[:2]):
        field = change.path[: 2 if change.path[0] in ("params", "default_args") else 1]
        if field[-1] not in seen:
            seen.add(field[-1])
            yield change.task_id, ".".join(filter(None, field)), (_text(change.before), _text(change.after))


def _as_hashed(value: Any, key: str = "") -> Any:
    """Airflow sorts lists of text before it hashes them, and keeps the order of params."""
    if isinstance(value, dict):
        return {name: _as_hashed(member, name) for name, member in value.items()}
    if not isinstance(value, list):
        return value
    if key == "params" and value:
        return {
            "": ", ".join(str(name) for name, _ in value),
            **{name: _as_hashed(param) for name, param in value},
        }
    return sorted(value) if all(isinstance(member, str) for member in value) else list(map(_as_hashed, value))


def _text(value: Any) -> str:
    return "(not set)" if value is None else value.isoformat() if isinstance(value, datetime) else str(value)


def _excerpts(mask: Callable[[str], str], *values: str) -> tuple[str, str]:
    """Only the part around the first difference, since the rest may be long or private."""
    # Masked first, since the end of a secret would not be recognised.
    first, second = map(mask, values)
    at = len(os.path.commonprefix([first, second]))
    start, end = max(0, at - _AROUND), at + 2 * _AROUND
    one, other = (
        "..." * bool(start) + text[start:end] + "..." * (len(text) > end) for text in (first, second)
    )
    return one, other
