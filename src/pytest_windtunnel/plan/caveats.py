"""What the plan could not compare, and why."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from pytest_windtunnel.parsing.records import FileRecord
from pytest_windtunnel.plan.notes import BEHAVIOUR, USAGE
from pytest_windtunnel.plan.outline import Phrases, PlanItem
from pytest_windtunnel.plan.sides import Pairing
from pytest_windtunnel.plan.unshown_code import UnshownChange


def doubt_about(record: FileRecord) -> str:
    """Why the file's Dags may not all be known, as the end of a sentence about the file. Empty if they are."""
    if record.failures:
        first_line, _, _ = record.failures[0].message.partition("\n")
        return f"does not import ({first_line})"
    if BEHAVIOUR.name not in record.facts:
        return "could not be described, which is a fault of pytest-windtunnel"
    return ""


def broken_and_mended_files(pairing: Pairing, phrases: Phrases) -> Iterator[PlanItem]:
    """The files that import on one side only."""
    for name, doubt in sorted(pairing.head.doubts.items()):
        if name not in pairing.base.doubts:
            path = phrases.path(pairing.head.records[name].path)
            yield PlanItem(f"{path} {doubt}", _dags_hidden_by(name, pairing, phrases))
    for name in _mended(pairing):
        path = phrases.path(pairing.head.records[name].path)
        sentence = f"{path} imports again: at the base it {pairing.base.doubts[name]}"
        yield PlanItem(sentence, _dags_hidden_by(name, pairing, phrases))


def _mended(pairing: Pairing) -> list[str]:
    sound = pairing.head.records.keys() - pairing.head.doubts.keys()
    return sorted(name for name in sound & pairing.base.doubts.keys() if name not in pairing.strays)


def uncompared_dags(
    pairing: Pairing, folder: Mapping[str, FileRecord], phrases: Phrases
) -> Iterator[PlanItem]:
    """`folder` has the catalog's records."""
    for name in sorted(pairing.base.doubts.keys() - _mended(pairing)):
        doubt = pairing.base.doubts[name]
        path = name
        if name in folder:
            path = phrases.path(folder[name].path)
        sentence = f"At the base, {path} {doubt}"
        if pairing.head.doubts.get(name) == doubt:
            sentence = f"On both sides, {path} {doubt}"
        elif name in pairing.head.doubts:
            sentence += f", and now it {pairing.head.doubts[name]}"
        yield PlanItem(sentence, _dags_hidden_by(name, pairing, phrases))
    for dag_id, problem in pairing.problems.items():
        yield PlanItem(f"Dag {dag_id!r}: {problem}")


def unshown_changes(changes: Sequence[UnshownChange], phrases: Phrases) -> Iterator[PlanItem]:
    if changes:
        yield PlanItem(
            "Changes whose effect no Dag shows here. Production may take another branch, or build other tasks",
            tuple(_unshown_in_words(change, phrases) for change in changes),
        )


def files_left_out(
    pairing: Pairing,
    folder: Mapping[str, FileRecord],
    unused: list[str],
    submodules: list[str],
    phrases: Phrases,
) -> Iterator[PlanItem]:
    others = [record for name, record in folder.items() if name not in pairing.head.records]
    failing = [record.path for record in others if record.failures]
    crashed = [record.path for record in folder.values() if _has_crash_of_usage(record)]
    lists = {
        "Files whose keys and links to other Dags may be missing here, by a fault of pytest-windtunnel": crashed,
        "Files that the change does not reach, and that do not import": failing,
        "Files that are not checked": [record.path for record in others if record.is_left_out],
        "Changed files that no Dag is seen to use": unused,
        "Changed submodules, which serve both sides as they are now": submodules,
    }
    for heading, paths in lists.items():
        if paths:
            yield PlanItem(f"{heading}: {phrases.names([phrases.path(path) for path in paths])}")


def _unshown_in_words(change: UnshownChange, phrases: Phrases) -> str:
    words = phrases.place(change.location)
    if change.is_removed:
        words += " at the base"
    if change.name:
        words += f" ({change.name})"
    return words


def _has_crash_of_usage(record: FileRecord) -> bool:
    return any(finding.check == USAGE.name for finding in record.findings)


def _dags_hidden_by(name: str, pairing: Pairing, phrases: Phrases) -> tuple[str, ...]:
    if name in pairing.hidden:
        return (f"Not compared: {phrases.dags(pairing.hidden[name])}",)
    return ()
