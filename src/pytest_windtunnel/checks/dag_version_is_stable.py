"""A Dag serializes the same in every parse.

The first parse notes why its file could vary: it read the clock, drew a random value, or may iterate over a set. Such a
file is imported again, in trials. The control holds the clock, chance and the order of sets still. The others "move"
them, which means that they give them other values. Where several places could be the cause of a difference, each is
then moved alone.

The trials are made in the child of the first parse, which is quick. If that parse may have left a mark on the process
that shows in the Dags, they are made again, each in a child of its own.
"""

from __future__ import annotations

import ctypes
import json
import mmap
import os
import random
import re
import tempfile
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from pytest_windtunnel.analysis.at_import import walk_import
from pytest_windtunnel.checks.shared import dag_diff
from pytest_windtunnel.checks.shared.wording import subject
from pytest_windtunnel.compat import names, operators, processor
from pytest_windtunnel.compat.dag_protocols import Dag
from pytest_windtunnel.compat.patching import replaced, wrapped
from pytest_windtunnel.compat.version import AIRFLOW
from pytest_windtunnel.parsing import codec, masking
from pytest_windtunnel.parsing.processes import reset_process
from pytest_windtunnel.parsing.records import FileRecord, Finding, Location
from pytest_windtunnel.parsing.spies import clock_spies
from pytest_windtunnel.parsing.spies.network_spies import Attempt, watch_network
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
_ADDRESS = re.compile(r" at (0x[0-9a-f]{6,16})\b")
# Older versions serialize some of Airflow's own objects by their address, and no Dag author can help it.
_OWN_OBJECT = re.compile(r"(<airflow\.[\w.]+ object) at 0x\w+>")
_RANDOM_ID = re.compile(r"(?<![0-9a-f])[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}(?![0-9a-f])")
_TIMESTAMP = re.compile(r"(?<![0-9])[0-9]{10}")
_DAY = 86_400
_RECENT = 45 * _DAY
# By a trial's step: no shift; the next day; and another year, quarter and weekday.
_CLOCK_SHIFTS = (0, _DAY + 3661.25, 492 * _DAY + 13 * 3661.25)
# The characters that are shown before the first difference. Twice as many are shown after it.
_EXCERPT_MARGIN = 30
# Each costs a parse.
_MOST_MOVED_ALONE = 12

Mask = Callable[[str], str]
ImportAgain = Callable[["VersionTrial"], "ParsedFile"]


@dataclass(frozen=True)
class VaryingSource:
    """A place at which an import gets something that another parse may get differently."""

    # A key of `_CAUSES`.
    kind: str
    # The innermost place in the user's code. It has no line for `random`'s own generator, or an address in a text.
    location: Location


@dataclass(frozen=True)
class VersionTrial:
    """The conditions of a further import."""

    clock_start: int
    # Whether to control the order of sets, which means compiling the user's modules again.
    rigs_order: bool
    moved: tuple[VaryingSource, ...] = ()
    # Which of the shifts moves the clock. It is also the seed of `random`.
    step: int = 1


@dataclass(frozen=True)
class Suspicion:
    """What the first parse notes. An empty one means that the file cannot vary."""

    # Its readings of the clock and its random values.
    draws: tuple[VaryingSource, ...] = ()
    # Whether a set, a hash or an address may show. The control then tells where.
    may_differ_by_process: bool = False
    # A process id is the same for all imports in one child.
    needs_other_processes: bool = False


@dataclass(frozen=True)
class DagVersion:
    dag_id: str
    # Airflow's own hash where it has Dag versions, and else the text.
    identity: str
    text: str


@dataclass(frozen=True)
class TrialOutcome:
    versions: tuple[DagVersion, ...]
    # The sets, hashes and addresses that the import met.
    orders: tuple[VaryingSource, ...]


class _DagField(NamedTuple):
    # Both are empty where the ids of the Dags differ.
    dag_id: str
    name: str


class _Variation(NamedTuple):
    """A field that differs between two trials."""

    field: _DagField
    task_id: str
    one: str
    other: str


# In the child


@contextmanager
def watch(file: ParsedFile) -> Iterator[None]:
    trial = file.job.argument
    with ExitStack() as rigging:
        if isinstance(trial, VersionTrial):
            _rig(file, trial, rigging)
        yield


def _rig(file: ParsedFile, trial: VersionTrial, rigging: ExitStack) -> None:
    moved_draws = {source.location for source in trial.moved if source.kind in ("clock", "chance")}

    def shift_at(place: Location) -> float:
        if (place.via or place) in moved_draws:
            return _CLOCK_SHIFTS[trial.step]
        return 0

    def refuse(attempt: Attempt) -> None:
        if attempt.host:
            raise ConnectionRefusedError

    random.seed(0)
    if Location(file.path) in moved_draws:
        random.seed(trial.step)
    # `tempfile` seeds its generators of names anew only when the process id has changed.
    forgotten = property(lambda sequence: None, lambda sequence, pid: None)
    rigging.enter_context(replaced(vars(tempfile)["_RandomNameSequence"], "_rng_pid", forgotten))
    file.clock_shift = shift_at
    # A helper that a conftest imported has not met the trial's conditions, so it is imported again.
    reset_process.prefer_fresh_helpers()
    rigging.enter_context(clock_spies.rigged(trial.clock_start))
    if trial.rigs_order:
        rigging.enter_context(watch_order(file.user_code, partial(_is_order_moved, file)))
    rigging.enter_context(watch_network(refuse))


def _orders_met(file: ParsedFile) -> dict[VaryingSource, None]:
    """The sets, hashes and addresses that a trial has met, in that order. Use it through `file.shared`."""
    return {}


def _is_order_moved(file: ParsedFile, kind: str, place: Location) -> bool:
    source = VaryingSource(kind, place)
    file.shared(_orders_met)[source] = None
    trial = file.job.argument
    return isinstance(trial, VersionTrial) and source in trial.moved


def describe_file(file: ParsedFile) -> Suspicion | TrialOutcome:
    if not isinstance(file.job.argument, VersionTrial):
        return _suspicion(file)
    return _outcome_of_import(file, _texts(file))


def _outcome_of_import(file: ParsedFile, texts: dict[str, str]) -> TrialOutcome:
    versions = [DagVersion(dag_id, _identity(text), text) for dag_id, text in texts.items()]
    return TrialOutcome(tuple(versions), tuple(file.shared(_orders_met)))


def _suspicion(file: ParsedFile) -> Suspicion:
    # A file that connects to something is not made to do so again, and under a false clock.
    has_connected = any(attempt.host for _, attempt in file.attempts)
    if file.failures or not file.dags or has_connected:
        return Suspicion()
    draws = _draws(file)
    walker = file.shared(walk_import)
    walker.follow_loose_ends(_task_functions(file))
    may_differ_by_process = walker.may_follow_process
    reads_pid = "getpid" in walker.used_imports
    for dag in file.dags:
        text = _fields_as_text(dag)
        if _ADDRESS.search(text) and _ADDRESS.search(_OWN_OBJECT.sub("", file.round_trip(dag).text or "")):
            may_differ_by_process = True
        # Files often log their process id, so only one that reaches the Dag counts.
        if reads_pid and str(os.getpid()) in text:
            draws.append(VaryingSource("chance", Location(file.path)))
    if not draws and not may_differ_by_process:
        return Suspicion()
    return Suspicion(tuple(dict.fromkeys(draws)), may_differ_by_process, reads_pid)


def _draws(file: ParsedFile) -> list[VaryingSource]:
    return [VaryingSource(kind, place.via or place) for kind, place in file.unsteady]


def _task_functions(file: ParsedFile) -> set[tuple[str, int]]:
    """The files and first lines of the functions that only a run calls."""
    functions: list[object] = []
    for dag in file.dags:
        functions += [callback.callback for callback in operators.callbacks(dag)]
        for task in dag.tasks:
            functions += [callback.callback for callback in operators.callbacks(task)]
            functions += operators.values_of(task, "python_callable")
    codes = [getattr(function, "__code__", None) for function in functions]
    return {(code.co_filename, code.co_firstlineno) for code in codes if code}


def _fields_as_text(dag: Dag) -> str:
    """Stands in for the serialized Dag, which a run without the round trip should not have to make."""
    values: list[object] = [dag.description, dag.doc_md, dag.params.dump()]
    for task in dag.tasks:
        shown = {*task.template_fields, "executor_config"}
        for name, value in operators.given(task).items():
            if name in shown or isinstance(value, str):
                values.append(value)
        values.append(operators.expansions(task))
    values += [value for name, value in dag.default_args.items() if "callback" not in name]
    return str(values)


def follow_up(file: ParsedFile, record: FileRecord, import_again: ImportAgain) -> list[Finding] | None:
    """The findings of trials in this process, or None if only new processes can tell."""
    suspicion = record.facts[_NAME]
    if not isinstance(suspicion, Suspicion) or suspicion == Suspicion() or suspicion.needs_other_processes:
        return None
    with suppress(_MarkedProcess):
        return _TrialsInPlace(file, suspicion, import_again).findings(record)
    return None


class _MarkedProcess(Exception):
    """An earlier import may have changed what a later one in the same process gives."""


class _TrialsInPlace:
    """Makes each trial once, in the process of the first parse. It raises `_MarkedProcess` at any doubt."""

    def __init__(self, file: ParsedFile, suspicion: Suspicion, import_again: ImportAgain) -> None:
        self._suspicion = suspicion
        self._import_again = import_again
        self._still = _control_for(suspicion)
        self._imports = [file]
        self._outcomes: dict[VersionTrial, TrialOutcome] = {}
        texts = {}
        for dag in file.dags:
            text = file.round_trip(dag).text
            if text:
                texts[dag.dag_id] = _with_fixed_addresses(text, file)
        self._first = _outcome_of_import(file, texts)

    def findings(self, record: FileRecord) -> list[Finding]:
        findings = []
        if not self._stays_the_same():
            findings = self._run_search(record)
            if not self._is_control_sound(findings):
                raise _MarkedProcess
        if self._may_keep_a_draw():
            raise _MarkedProcess
        return findings

    def _stays_the_same(self) -> bool:
        """Most suspects are harmless. These few trials and the first parse meet every condition of the search."""
        draws = self._suspicion.draws
        next_day = self._outcome_of(replace(self._still, moved=draws))
        if _variations(self._first, next_day):
            return False
        trials = []
        if draws:
            trials.append(replace(self._still, moved=(*draws, *next_day.orders), step=2))
        elif next_day.orders:
            trials.append(replace(self._still, moved=next_day.orders))
        # The first parse had the control's clock, but not its seed.
        if any(source.kind == "chance" for source in draws):
            trials.append(self._still)
        return not any(_variations(self._first, self._outcome_of(trial)) for trial in trials)

    def _run_search(self, record: FileRecord) -> list[Finding]:
        search = _search(record, self._suspicion, self._still, self._masked)
        try:
            trial = next(search)
            while True:
                trial = search.send(self._outcome_of(trial))
        except StopIteration as done:
            return done.value

    def _is_control_sound(self, findings: list[Finding]) -> bool:
        """Whether it differs from the first parse only in fields that vary, and gives the same a second time."""
        control = self._outcome_of(self._still)
        differing = {variation.field for variation in _variations(control, self._first)}
        if not differing:
            return True
        if not differing <= {finding.subject for finding in findings}:
            return False
        return not _variations(control, self._import(self._still))

    def _may_keep_a_draw(self) -> bool:
        """Whether a time close to now, or a random id, stands in every import's Dags. A library may have kept it."""
        kinds = {source.kind for source in self._suspicion.draws}
        kept = _likely_draws(self._first, kinds)
        for outcome in self._outcomes.values():
            if kept:
                kept &= _likely_draws(outcome, kinds)
        if kept:
            # Today's date is also tomorrow's yesterday.
            next_year = replace(self._still, moved=self._suspicion.draws, step=2)
            kept &= _likely_draws(self._outcome_of(next_year), kinds)
        return bool(kept)

    def _outcome_of(self, trial: VersionTrial) -> TrialOutcome:
        if trial not in self._outcomes:
            self._outcomes[trial] = self._import(trial)
        return self._outcomes[trial]

    def _import(self, trial: VersionTrial) -> TrialOutcome:
        again = self._import_again(trial)
        self._imports.append(again)
        # A reading that is not made again was cached somewhere, so this import did not vary it.
        if again.failures or not set(self._suspicion.draws) <= set(_draws(again)):
            raise _MarkedProcess
        return _outcome_of_import(again, _texts(again))

    def _masked(self, text: str) -> str:
        secrets: dict[str, str] = {}
        for file in self._imports:
            secrets |= file.lookups.secrets
        first = self._imports[0]
        return masking.Masker(secrets, lambda: masking.public_text(first.sources, first.dags)).text(text)


def _likely_draws(outcome: TrialOutcome, kinds: set[str]) -> set[str]:
    """The random ids and the recent times in the Dags, if the file has drawn on chance or read the clock."""
    text = "\n".join(version.text for version in outcome.versions)
    found = set()
    if "chance" in kinds:
        found.update(_RANDOM_ID.findall(text))
    if "clock" in kinds:
        now = time.time()
        found.update(re.findall(rf"(?<![0-9a-f]){time.gmtime(now).tm_year}[0-9T:./_ -]*", text))
        found.update(seconds for seconds in _TIMESTAMP.findall(text) if abs(int(seconds) - now) < _RECENT)
    return found


def _texts(file: ParsedFile) -> dict[str, str]:
    """The serialized Dags of a further import, by id."""
    texts = {}
    # Checking the schema takes longer than the rest, and the round trip has done it.
    with wrapped(names.DagSerialization, "validate_schema", lambda *args, **kwargs: None):
        for dag in file.dags:
            # A Dag that cannot be serialized is the round trip's finding.
            with suppress(Exception):
                texts[dag.dag_id] = _with_fixed_addresses(processor.serialize(dag), file)
    return texts


def _identity(text: str) -> str:
    if names.version_hash:
        return names.version_hash(json.loads(text))
    return text


def _with_fixed_addresses(text: str, file: ParsedFile) -> str:
    """The text with one constant in place of each memory address, or another constant if addresses are moved."""

    def fixed(match: re.Match[str]) -> str:
        if not _is_live_address(int(match[1], 16)):
            return match[0]
        if _is_order_moved(file, "address", Location(file.path)):
            return " at 0x7f0000020000"
        return " at 0x7f0000010000"

    return _ADDRESS.sub(fixed, _OWN_OBJECT.sub(r"\1>", text))


def _is_live_address(address: int) -> bool:
    """Whether the address is one of this process, and not just text that quotes an address."""
    page = ctypes.c_void_p(address - address % mmap.PAGESIZE)
    return ctypes.CDLL(None).msync(page, ctypes.c_size_t(1), 1) == 0


# In pytest


def trials(record: FileRecord, mask: Mask) -> Generator[VersionTrial, FileRecord, list[Finding]]:
    if _NAME not in record.facts:
        return []
    suspicion = codec.decode(Suspicion, record.facts[_NAME])
    if suspicion == Suspicion():
        return []
    search = _search(record, suspicion, _control_for(suspicion), mask)
    try:
        trial = next(search)
        while True:
            trial = search.send(_outcome((yield trial)))
    except StopIteration as done:
        return done.value


def _outcome(trial: FileRecord) -> TrialOutcome | None:
    if trial.failures or _NAME not in trial.facts:
        return None
    return codec.decode(TrialOutcome, trial.facts[_NAME])


# In either place


def _control_for(suspicion: Suspicion) -> VersionTrial:
    return VersionTrial(int(time.time()), suspicion.may_differ_by_process)


def _search(
    record: FileRecord, suspicion: Suspicion, still: VersionTrial, mask: Mask
) -> Generator[VersionTrial, TrialOutcome | None, list[Finding]]:
    """Yields each trial that it needs, is sent its outcome, and returns the findings."""
    control = yield still
    if not control:
        return []
    refused = {dag.dag_id for dag in record.dags if dag.serialization_error}
    findings: dict[_DagField, Finding] = {}
    for series in (_series(still, suspicion.draws, (1, 2)), _series(still, control.orders, (1,))):
        for trial in series:
            variations = _variations(control, (yield trial))
            variations = [variation for variation in variations if variation.field.dag_id not in refused]
            if variations:
                blamed = yield from _blame(control, trial, variations)
                for variation in variations:
                    finding = _finding(record, variation, blamed[variation.field], mask)
                    findings.setdefault(variation.field, finding)
                break
    return list(findings.values())


def _series(
    still: VersionTrial, sources: tuple[VaryingSource, ...], steps: tuple[int, ...]
) -> list[VersionTrial]:
    """The trials that move these sources together. The first that shows a difference is the last to be made."""
    if not sources:
        return []
    return [replace(still, moved=sources, step=step) for step in steps]


def _variations(control: TrialOutcome, moved: TrialOutcome | None) -> list[_Variation]:
    if not moved:
        return []
    before = {version.dag_id: version for version in control.versions}
    after = {version.dag_id: version for version in moved.versions}
    variations = []
    if before.keys() != after.keys():
        gone = ", ".join(sorted(before.keys() - after.keys()))
        new = ", ".join(sorted(after.keys() - before.keys()))
        variations.append(_Variation(_DagField("", ""), "", gone, new))
    for dag_id in sorted(before.keys() & after.keys()):
        if before[dag_id].identity != after[dag_id].identity:
            variations += _changed_fields(before[dag_id], after[dag_id])
    return variations


def _blame(
    control: TrialOutcome, trial: VersionTrial, variations: list[_Variation]
) -> Generator[VersionTrial, TrialOutcome | None, dict[_DagField, list[VaryingSource]]]:
    """For each field that varies, the sources that change it when they alone are moved."""
    if len(trial.moved) == 1:
        return {variation.field: list(trial.moved) for variation in variations}
    blamed: dict[_DagField, list[VaryingSource]] = {variation.field: [] for variation in variations}
    unexplained = set(variations)
    # The latest first, since helpers are imported before the file does its own work.
    for source in list(reversed(trial.moved))[:_MOST_MOVED_ALONE]:
        outcome = yield replace(trial, moved=(source,))
        for variation in _variations(control, outcome):
            if variation.field in blamed:
                blamed[variation.field].append(source)
            # Where one source gives the same value as all together, the others add nothing.
            unexplained.discard(variation)
        if not unexplained:
            return blamed
    for sources in blamed.values():
        # A field that changed in every trial has a cause that we do not control, so no line is blamed.
        if len(sources) >= len(trial.moved):
            sources.clear()
    return blamed


def _changed_fields(first: DagVersion, second: DagVersion) -> list[_Variation]:
    """One variation for each field, since what tasks inherit from their Dag or share has one cause."""
    diff = dag_diff.diff(
        _as_hashed(json.loads(first.text)["dag"]), _as_hashed(json.loads(second.text)["dag"])
    )
    if diff.added_tasks or diff.removed_tasks:
        field = _DagField(first.dag_id, "the set of task ids")
        return [_Variation(field, "", ", ".join(diff.removed_tasks), ", ".join(diff.added_tasks))]
    variations: dict[str, _Variation] = {}
    for change in sorted(diff.changes, key=lambda change: (change.task_id, change.path)):
        path = change.path[:1]
        if change.path[0] in ("params", "default_args"):
            path = change.path[:2]
        field = _DagField(first.dag_id, ".".join(filter(None, path)))
        variations.setdefault(
            path[-1], _Variation(field, change.task_id, _shown(change.before), _shown(change.after))
        )
    return list(variations.values())


def _as_hashed(value: Any, key: str = "") -> Any:
    """The JSON value as Airflow hashes it: lists of text are sorted, and the order of params counts."""
    if isinstance(value, dict):
        return {name: _as_hashed(member, name) for name, member in value.items()}
    if not isinstance(value, list):
        return value
    if key == "params" and value:
        order = ", ".join(str(name) for name, _ in value)
        return {"": order} | {name: _as_hashed(param) for name, param in value}
    if all(isinstance(member, str) for member in value):
        return sorted(value)
    return [_as_hashed(member) for member in value]


def _shown(value: object) -> str:
    if value is None:
        return "(not set)"
    if isinstance(value, datetime):
        return value.isoformat()
    return str(value)


def _finding(record: FileRecord, variation: _Variation, sources: list[VaryingSource], mask: Mask) -> Finding:
    finding = _bare_finding(record, variation)
    blame = sorted(map(_blaming_sentence, sources))
    one, other = _excerpts(mask(variation.one), mask(variation.other))
    lines = {source.location for source in sources if source.location.line}
    is_about_a_dag = finding.subject != ("ids", "Dags")
    cause = f"{is_about_a_dag} {(record.path, variation.field.name)}"
    if lines:
        cause = f"{is_about_a_dag} {blame}"
    if lines and lines <= _lines_told_by_the_other_check(record):
        return replace(finding, cause=cause, fix=f"{_VARYING} has the cause and the fix.", echoes=_VARYING)
    detail = "\n".join([f"one parse: {one!r}", f"another:   {other!r}", *blame])
    return replace(finding, cause=cause, detail=detail)


def _bare_finding(record: FileRecord, variation: _Variation) -> Finding:
    field = variation.field
    dag = next((dag for dag in record.dags if dag.dag_id == field.dag_id), None)
    if not dag:
        message = "the ids of this file's Dags differ between parses, so Dags come and go"
        return Finding(record.dags[0].location, message, _FIX, check=_NAME, subject=("ids", "Dags"))
    place = dag.location
    owner = subject(dag.dag_id, None)
    for task in dag.tasks:
        if task.task_id == variation.task_id:
            place = task.location
            owner = subject(dag.dag_id, task.task_id)
    has_versions = AIRFLOW >= (3, 0)
    effect = "on Airflow 3 would make a new Dag version"
    if has_versions:
        effect = "makes a new Dag version"
    message = f"{field.name} of {owner} differs between parses, which {effect}"
    return Finding(place, message, _FIX, warning=not has_versions, check=_NAME, subject=field)


def _blaming_sentence(source: VaryingSource) -> str:
    sentence = f"The import {_CAUSES[source.kind]}"
    if source.location.line:
        sentence += f" at {source.location.path}:{source.location.line}"
    return sentence


def _lines_told_by_the_other_check(record: FileRecord) -> set[Location]:
    lines = set()
    for finding in record.findings:
        if finding.check == _VARYING:
            place = finding.location.via or finding.location
            lines.add(Location(place.path, place.line))
    return lines


def _excerpts(one: str, other: str) -> tuple[str, str]:
    """The part of each text around the first difference, since the rest may be long or private.

    The texts must be masked already, since the end of a secret would not be recognised.
    """
    first_difference = len(os.path.commonprefix([one, other]))
    start = max(0, first_difference - _EXCERPT_MARGIN)
    end = first_difference + 2 * _EXCERPT_MARGIN

    def excerpt(text: str) -> str:
        shown = text[start:end]
        if start:
            shown = f"...{shown}"
        if len(text) > end:
            shown += "..."
        return shown

    return excerpt(one), excerpt(other)
