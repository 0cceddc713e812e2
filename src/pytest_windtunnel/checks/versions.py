"""A Dag serializes the same in every parse.

The first parse notes why its file could vary. Only such files are parsed again, in trials under other clocks and
seeds. Trials are compared with each other and never with the first parse, which began in another state.
"""

from __future__ import annotations

import functools
import json
import os
import random
import re
import subprocess
import sys
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from pytest_windtunnel.analysis.at_import import walk_import
from pytest_windtunnel.checks import dag_diff
from pytest_windtunnel.checks.wording import subject
from pytest_windtunnel.compat import names, operators
from pytest_windtunnel.compat.version import AIRFLOW
from pytest_windtunnel.parsing import codec
from pytest_windtunnel.parsing.jobs import Job
from pytest_windtunnel.parsing.masking import Masker, field_maskers
from pytest_windtunnel.parsing.pool import Pool
from pytest_windtunnel.parsing.records import FileRecord, Finding, Location

if TYPE_CHECKING:
    from pytest_windtunnel.parsing.parsed_file import ParsedFile

_NAME = "test_dag_version_is_stable"
_CAUSES = {
    "clock": "reads the clock",
    "chance": "draws a random value",
    "order": "depends on the hash seed",
    "address": "uses a memory address",
}
# Forks share their hash seed and their addresses, so the last two take new interpreters.
_IN_FORKS, _IN_INTERPRETERS = ("clock", "chance"), ("order", "address")
_FIX = (
    "Use a fixed value, or compute it when the task runs. Sort a set before you walk it, "
    "and pass plain data in place of objects that hold functions."
)
_EFFECT = "makes a new Dag version" if AIRFLOW >= (3, 0) else "on Airflow 3 would make a new Dag version"
_ADDRESS = re.compile(r" at 0x[0-9a-f]{6,}")
# Older versions serialize some of Airflow's own objects by their address, and no Dag author can help it.
_OWN_OBJECT = re.compile(r"(<airflow\.[\w.]+ object) at 0x\w+>")
_DAY = 86_400
# Now; the next day; and another year, quarter and weekday.
_SHIFTS = (0, _DAY + 3661, 492 * _DAY + 13 * 3661)
_USUAL_SEEDS, _LAST_SEED = (1, 2, 3), 16
_ORDER_SETS = "import json, sys; print(json.dumps([list(set(members)) for members in json.load(sys.stdin)]))"
_AROUND = 30


class Trial(NamedTuple):
    """The argument of a further parse. A fixed seed gives the same verdict on every run."""

    clock_shift: int = 0
    random_seed: int = 0


@dataclass(frozen=True)
class Cause:
    kind: str
    location: Location


@dataclass(frozen=True)
class Suspicion:
    """What the first parse notes."""

    causes: tuple[Cause, ...] = ()
    # Sets so small that a few hash seeds may all give them the same order.
    small_sets: tuple[tuple[str, ...], ...] = ()


@dataclass(frozen=True)
class Version:
    """What a trial notes of each Dag."""

    location: Location
    # Airflow's own hash, where it has Dag versions.
    hash: str | None
    serialized: dict[str, Any]


@contextmanager
def watch(file: ParsedFile) -> Iterator[None]:
    if isinstance(trial := file.job.argument, Trial):
        random.seed(trial.random_seed)
        file.clock_shift = lambda place: trial.clock_shift
    yield


def describe_file(file: ParsedFile) -> Suspicion | dict[str, Version]:
    if isinstance(file.job.argument, Trial):
        # A Dag that cannot be serialized is the round trip's finding.
        return {
            dag.dag_id: _version(file, dag, text) for dag in file.dags if (text := _serialized(file, dag))
        }
    # A file that connects to something is not made to do so again, and under a false clock.
    if file.failures or not file.dags or any(attempt.host for _, attempt in file.attempts):
        return Suspicion()
    causes = [Cause(kind, place) for kind, place in file.unsteady]
    walker = file.shared(walk_import)
    walker.follow_loose_ends(_task_functions(file))
    causes += [Cause(kind, file.locator.locate(places)) for places, (kind, _) in walker.accidents.items()]
    for dag in file.dags:
        text = _fields_as_text(dag)
        if _ADDRESS.search(text) and _ADDRESS.search(_serialized(file, dag)):
            causes.append(Cause("address", file.origin(dag)))
        # Files often log their process id, so only one that reaches the Dag counts.
        if "getpid" in walker.used_imports and str(os.getpid()) in text:
            causes.append(Cause("chance", file.origin(dag)))
    kept = (member for name in file.modules for member in vars(sys.modules[name]).values())
    sets = [
        *(members for _, members in walker.accidents.values()),
        *(s for s in kept if type(s) in (set, frozenset)),
    ]
    small = {
        tuple(sorted(members))
        for members in sets
        if 1 < len(members) < 4 and set(map(type, members)) == {str}
    }
    return Suspicion(tuple(causes), tuple(sorted(small)) if walker.accidents else ())


def _serialized(file: ParsedFile, dag: Any) -> str:
    return _OWN_OBJECT.sub(r"\1>", file.round_trip(dag).text or "")


def _version(file: ParsedFile, dag: Any, text: str) -> Version:
    digest = names.version_hash(json.loads(text)) if names.version_hash else None
    return Version(file.origin(dag), digest, json.loads(text)["dag"])


def _task_functions(file: ParsedFile) -> set[tuple[str, int]]:
    """Where the functions start that only a run calls."""
    owners = [owner for dag in file.dags for owner in (dag, *dag.tasks)]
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


def parse_again(records: Sequence[FileRecord], pool: Pool, job: Job) -> list[FileRecord]:
    noted = {record.path: record for record in records if _NAME in record.facts}
    suspicions = {path: codec.decode(Suspicion, record.facts[_NAME]) for path, record in noted.items()}
    found: dict[str, list[Finding]] = {path: [] for path in noted}

    def run(paths: Iterable[str], kinds: tuple[str, ...], trials: Iterator[tuple[Pool, Trial]]) -> None:
        causes = {path: [cause for cause in suspicions[path].causes if cause.kind in kinds] for path in paths}
        firsts: dict[str, FileRecord] = {}
        while (todo := [path for path in causes if causes[path] and not found[path]]) and (
            step := next(trials, None)
        ):
            trial_job = Job("", job.root, job.checks, argument=step[1])
            for trial in step[0].parse(todo, lambda path, trial_job=trial_job: replace(trial_job, path=path)):  # type: ignore[misc]
                if not trial.failures and _NAME in trial.facts:
                    first = firsts.setdefault(trial.path, trial)
                    found[trial.path] += _differences(noted[trial.path], first, trial, causes[trial.path])

    run(noted, _IN_FORKS, ((pool, Trial(shift, seed)) for seed, shift in enumerate(_SHIFTS)))
    with closing(_new_interpreters(pool, _USUAL_SEEDS)) as interpreters:
        run(noted, _IN_INTERPRETERS, interpreters)
    small = {path: suspicions[path].small_sets for path in noted if not found[path]}
    further = further_seeds({members for sets in small.values() for members in sets})
    for seed in sorted(set(further.values())):
        with closing(_new_interpreters(pool, (_USUAL_SEEDS[0], seed))) as interpreters:
            run(
                (path for path, sets in small.items() if seed in map(further.get, sets)),
                _IN_INTERPRETERS,
                interpreters,
            )
    return [replace(record, findings=(*record.findings, *found.get(record.path, ()))) for record in records]


def _new_interpreters(pool: Pool, seeds: Sequence[int]) -> Generator[tuple[Pool, Trial]]:
    # All start at once, since most of their time goes into importing Airflow.
    pools = [pool.with_environment({"PYTHONHASHSEED": str(seed)}) for seed in seeds]
    try:
        for new in pools:
            new.start()
        yield from ((new, Trial()) for new in pools)
    finally:
        for new in pools:
            new.close()


def further_seeds(sets: set[tuple[str, ...]]) -> dict[tuple[str, ...], int]:
    """For each set that the usual hash seeds all order alike, the first seed that does not."""
    listed = sorted(sets)

    @functools.cache
    def orders(seed: int) -> list[list[str]]:
        # A bare interpreter starts in milliseconds, and one with Airflow in a second or more.
        command, environment = (
            [sys.executable, "-S", "-c", _ORDER_SETS],
            {**os.environ, "PYTHONHASHSEED": str(seed)},
        )
        return json.loads(
            subprocess.check_output(command, input=json.dumps(listed).encode(), env=environment)
        )

    firsts = {
        members: next((seed for seed in range(2, _LAST_SEED) if orders(seed)[index] != orders(1)[index]), 1)
        for index, members in enumerate(listed)
    }
    return {members: seed for members, seed in firsts.items() if seed not in _USUAL_SEEDS}


def _differences(
    record: FileRecord, first: FileRecord, second: FileRecord, causes: list[Cause]
) -> Iterator[Finding]:
    ours, theirs = (
        {dag_id: codec.decode(Version, version) for dag_id, version in trial.facts[_NAME].items()}
        for trial in (first, second)
    )
    masker, blame = field_maskers([first, second])(record.path), list(_blame(causes))

    def finding(place: Location, message: str, field: str, values: tuple[str, str]) -> Finding:
        one, other = _excerpts(masker, *values)
        detail = "\n".join([f"one parse: {one!r}", f"another:   {other!r}", *blame])
        is_warning = AIRFLOW < (3, 0) and bool(field)
        return Finding(
            place, masker.text(message), _FIX, is_warning, f"{field} {blame}", detail=detail, check=_NAME
        )

    if ours.keys() != theirs.keys():
        place = next(version.location for version in (*theirs.values(), *ours.values()))
        ids = ", ".join(sorted(ours.keys() - theirs.keys())), ", ".join(sorted(theirs.keys() - ours.keys()))
        yield finding(
            place, "the ids of this file's Dags differ between parses, so Dags come and go", "", ids
        )
    for dag in record.dags:
        one, other = ours.get(dag.dag_id), theirs.get(dag.dag_id)
        if one and other and (one.hash != other.hash or not one.hash):
            places = {task.task_id: task.location for task in dag.tasks}
            for task_id, field, values in _changed_fields(one.serialized, other.serialized):
                who = subject(dag.dag_id, task_id if task_id in places else None)
                message = f"{field} of {who} differs between parses, which {_EFFECT}"
                yield finding(places.get(task_id, dag.location), message, masker.text(field), values)


def _blame(causes: list[Cause]) -> Iterator[str]:
    for kind, words in _CAUSES.items():
        if place := next(
            (cause.location.via or cause.location for cause in causes if cause.kind == kind), None
        ):
            yield f"The import {words}" + (f" at {place.path}:{place.line}" if place.line else "")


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


def _excerpts(masker: Masker, *values: str) -> tuple[str, str]:
    """Only the part around the first difference, since the rest may be long or private."""
    # Masked first, since the end of a secret would not be recognised.
    first, second = map(masker.text, values)
    at = len(os.path.commonprefix([first, second]))
    start, end = max(0, at - _AROUND), at + 2 * _AROUND
    one, other = (
        "..." * bool(start) + text[start:end] + "..." * (len(text) > end) for text in (first, second)
    )
    return one, other
