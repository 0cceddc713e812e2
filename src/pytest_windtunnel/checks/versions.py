"""A Dag serializes the same in every parse.

The first parse notes why its file could vary. Only such files are parsed again, in trials under other clocks and
seeds. Trials are compared with each other and never with the first parse, which began in another state.
Where several places could be the cause of a difference, each is then moved alone.
"""

from __future__ import annotations

import functools
import json
import os
import random
import re
import subprocess
import sys
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from pytest_windtunnel.analysis.at_import import walk_import
from pytest_windtunnel.checks import dag_diff
from pytest_windtunnel.checks.wording import subject
from pytest_windtunnel.compat import names, operators
from pytest_windtunnel.compat.version import AIRFLOW
from pytest_windtunnel.parsing import clock_spies, codec
from pytest_windtunnel.parsing.jobs import Job
from pytest_windtunnel.parsing.masking import Masker, field_maskers
from pytest_windtunnel.parsing.pool import Pool
from pytest_windtunnel.parsing.records import FileRecord, Finding, Location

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
_ANY = ("*", "*")
# Each costs a parse.
_MOST_MOVED = 12


class Trial(NamedTuple):
    """The argument of a further parse. A fixed seed gives the same verdict on every run."""

    clock_shift: int = 0
    random_seed: int = 0
    # Unless 0, the clock and chance are rigged from this time on, and only the place `moved` is shifted.
    rigged_at: int = 0
    moved: Location | None = None


@dataclass(frozen=True)
class Cause:
    kind: str
    # The innermost place in the user's code.
    location: Location
    # Those of a set, as far as the source shows them.
    members: tuple[str, ...] = ()


@dataclass(frozen=True)
class Suspicion:
    """What the first parse notes."""

    causes: tuple[Cause, ...] = ()
    # Sets so small that a few hash seeds may all give them the same order.
    small_sets: tuple[tuple[str, ...], ...] = ()


@dataclass(frozen=True)
class Version:
    """What a trial notes of each Dag."""

    # Airflow's own hash, where it has Dag versions.
    hash: str | None
    serialized: dict[str, Any]


class Difference(NamedTuple):
    # Both empty where the Dags' ids differ.
    dag_id: str
    field: str
    task_id: str
    values: tuple[str, str]


@contextmanager
def watch(file: ParsedFile) -> Iterator[None]:
    trial = file.job.argument
    if not isinstance(trial, Trial):
        yield
        return
    random.seed(trial.random_seed)
    file.clock_shift = lambda place: trial.clock_shift if trial.moved in (None, place.via or place) else 0
    with clock_spies.rigged(trial.rigged_at) if trial.rigged_at else nullcontext():
        yield


def describe_file(file: ParsedFile) -> Suspicion | dict[str, Version]:
    if isinstance(file.job.argument, Trial):
        # A Dag that cannot be serialized is the round trip's finding.
        return {dag.dag_id: _version(text) for dag in file.dags if (text := _serialized(file, dag))}
    # A file that connects to something is not made to do so again, and under a false clock.
    if file.failures or not file.dags or any(attempt.host for _, attempt in file.attempts):
        return Suspicion()
    causes = [Cause(kind, place.via or place) for kind, place in file.unsteady]
    walker = file.shared(walk_import)
    walker.follow_loose_ends(_task_functions(file))
    causes += [
        Cause(kind, Location(*places[0]), tuple(member for member in members if type(member) is str))
        for places, (kind, members) in walker.accidents.items()
    ]
    for dag in file.dags:
        text = _fields_as_text(dag)
        if _ADDRESS.search(text) and _ADDRESS.search(_serialized(file, dag)):
            causes.append(Cause("address", Location(file.path)))
        # Files often log their process id, so only one that reaches the Dag counts.
        if "getpid" in walker.used_imports and str(os.getpid()) in text:
            causes.append(Cause("chance", Location(file.path)))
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
    return Suspicion(tuple(dict.fromkeys(causes)), tuple(sorted(small)) if walker.accidents else ())


def _serialized(file: ParsedFile, dag: Any) -> str:
    return _OWN_OBJECT.sub(r"\1>", file.round_trip(dag).text or "")


def _version(text: str) -> Version:
    digest = names.version_hash(json.loads(text)) if names.version_hash else None
    return Version(digest, json.loads(text)["dag"])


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
    found: dict[str, list[Finding]] = {}
    # Each file's first trial of each kind, with which the later ones are compared.
    controls: dict[tuple[str, ...], dict[str, FileRecord]] = {_IN_FORKS: {}, _IN_INTERPRETERS: {}}

    def run(paths: Iterable[str], kinds: tuple[str, ...], trials: Iterator[tuple[Pool, Trial]]) -> None:
        causes = {path: [cause for cause in suspicions[path].causes if cause.kind in kinds] for path in paths}
        firsts = controls[kinds]
        while (todo := [path for path in causes if causes[path] and path not in found]) and (
            step := next(trials, None)
        ):
            seconds = _parse(step[0], job, dict.fromkeys(todo, step[1]))
            differing = {
                path: differences
                for path, second in seconds.items()
                if (differences := list(_differences(firsts.setdefault(path, second), second)))
            }
            if kinds == _IN_FORKS:
                blamed = _blame_by_moving({path: causes[path] for path in differing}, pool, job, step[1])
            for path, differences in differing.items():
                masker = field_maskers([firsts[path], seconds[path]])(path)
                found[path] = [
                    _finding(
                        noted[path],
                        difference,
                        (blamed[path].get(difference[:2]) or blamed[path].get(_ANY, []))
                        if kinds == _IN_FORKS
                        else _blame_by_values(causes[path], difference.values),
                        masker,
                    )
                    for difference in differences
                ]

    run(noted, _IN_FORKS, ((pool, Trial(shift, seed)) for seed, shift in enumerate(_SHIFTS)))
    with closing(_new_interpreters(pool, _USUAL_SEEDS)) as interpreters:
        run(noted, _IN_INTERPRETERS, interpreters)
    small = {path: suspicions[path].small_sets for path in noted if path not in found}
    further = further_seeds({members for sets in small.values() for members in sets})
    for seed in sorted(set(further.values())):
        with closing(_new_interpreters(pool, [seed])) as interpreters:
            run(
                (path for path, sets in small.items() if seed in map(further.get, sets)),
                _IN_INTERPRETERS,
                interpreters,
            )
    return [replace(record, findings=(*record.findings, *found.get(record.path, ()))) for record in records]


def _parse(pool: Pool, job: Job, trials: dict[str, Trial]) -> dict[str, FileRecord]:
    """By path, the records of the trials that imported."""
    records = pool.parse(list(trials), lambda path: Job(path, job.root, job.checks, argument=trials[path]))
    return {record.path: record for record in records if not record.failures and _NAME in record.facts}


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


def _differences(first: FileRecord, second: FileRecord) -> Iterator[Difference]:
    ours, theirs = (
        {dag_id: codec.decode(Version, version) for dag_id, version in trial.facts[_NAME].items()}
        for trial in (first, second)
    )
    if ours.keys() != theirs.keys():
        ids = ", ".join(sorted(ours.keys() - theirs.keys())), ", ".join(sorted(theirs.keys() - ours.keys()))
        yield Difference("", "", "", ids)
    for dag_id in sorted(ours.keys() & theirs.keys()):
        one, other = ours[dag_id], theirs[dag_id]
        if one.hash != other.hash or not one.hash:
            for task_id, field, values in _changed_fields(one.serialized, other.serialized):
                yield Difference(dag_id, field, task_id, values)


def _blame_by_moving(
    suspects: dict[str, list[Cause]], pool: Pool, job: Job, trial: Trial
) -> dict[str, dict[tuple[str, str], list[Cause]]]:
    """For each file, by Dag and field: the places that change it when they alone are moved."""
    blamed = {path: {} if causes[1:] else {_ANY: causes} for path, causes in suspects.items()}
    control = Trial(rigged_at=int(time.time()))
    controls = _parse(pool, job, {path: control for path in suspects if not blamed[path]})
    for turn in range(_MOST_MOVED):
        # The latest first, since helpers are imported before the file does its own work.
        moved = {path: suspects[path][-1 - turn] for path in controls if turn < len(suspects[path])}
        trials = {
            # Without a line, it is the `random` module's own generator.
            path: control._replace(
                clock_shift=trial.clock_shift, moved=cause.location, random_seed=int(not cause.location.line)
            )
            for path, cause in moved.items()
        }
        for path, record in _parse(pool, job, trials).items():
            for difference in _differences(controls[path], record):
                blamed[path].setdefault(difference[:2], []).append(moved[path])
    # What changes whichever place is moved has a cause that cannot be rigged.
    return {
        path: {
            field: causes
            for field, causes in fields.items()
            if not causes[1:] or len(causes) < len(suspects[path])
        }
        for path, fields in blamed.items()
    }


def _blame_by_values(suspects: list[Cause], values: tuple[str, str]) -> list[Cause]:
    """The order of one set cannot be changed alone, but it shows in the values."""

    def order(members: tuple[str, ...], text: str) -> list[str]:
        words = "|".join(map(re.escape, sorted(members, key=len, reverse=True)))
        return re.findall(rf"(?<![^\W_])(?:{words})(?![^\W_])", text, re.IGNORECASE)

    if all(map(_ADDRESS.search, values)):
        return [cause for cause in suspects if cause.kind == "address" and not cause.location.line]
    placed = [cause for cause in suspects if cause.location.line]
    shown = {cause: [order(cause.members, text) for text in values] for cause in placed if cause.members}
    reordered = {cause: len(set(one + other)) for cause, (one, other) in shown.items() if one != other}
    if reordered:
        # Of two sets that share members, the one that explains more.
        return [cause for cause, count in reordered.items() if count == max(reordered.values())]
    rest = [cause for cause in placed if not cause.members] or placed
    return rest if len(rest) == 1 else [Cause(kind, Location("")) for kind in {cause.kind for cause in rest}]


def _finding(record: FileRecord, difference: Difference, causes: list[Cause], masker: Masker) -> Finding:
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
    one, other = _excerpts(masker, *values)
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
    return masker.finding(finding)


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
