"""What one item makes of the baseline: the findings that it accepts, and the entries that it could check."""

from __future__ import annotations

import functools
import os
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from pytest_windtunnel.checks.catalog import BUILT_IN, CROSS_DAG, INTEGRITY, is_by_helper
from pytest_windtunnel.checks.dag_bag_integrity import SLOW
from pytest_windtunnel.checks.dag_serialization_snapshot import is_whole_folder
from pytest_windtunnel.parsing.lookups import placeholders
from pytest_windtunnel.parsing.records import DagCorpus, FileRecord, Finding
from pytest_windtunnel.reports import sentences, terminal
from pytest_windtunnel.reports.baseline import Entry, entry_for, word
from pytest_windtunnel.settings import Settings


def is_import_error(finding: Finding) -> bool:
    """Neither a comment nor the baseline can accept one."""
    return finding.check == INTEGRITY and not finding.warning


def is_acceptable(finding: Finding) -> bool:
    """Whether a parse is slow changes from run to run, and so would the file."""
    return not is_import_error(finding) and finding.category != SLOW


class Accepted(NamedTuple):
    finding: Finding
    # What accepting writes for it, and the stored entries that it uses up.
    entry: Entry
    used: list[Entry]


@dataclass
class Match:
    new: list[Finding] = field(default_factory=list)
    accepted: list[Accepted] = field(default_factory=list)


def match(findings: Sequence[Finding], entries: Counter[Entry], settings: Settings) -> Match:
    if not (entries or settings.accept):
        return Match(list(findings))
    wanted = {finding: entry_for(finding, settings) for finding in findings if is_acceptable(finding)}
    unused = entries.copy()
    used: dict[Finding, list[Entry]] = {}
    for finding, entry in wanted.items():
        if unused[entry]:
            unused[entry] -= 1
            used[finding] = [entry]
    used |= sentences.match([finding for finding in wanted if finding not in used], entries, settings)
    result = Match()
    lines: dict[Entry | None, list[str]] = {}
    for finding, entry in wanted.items():
        if finding in used or settings.accept:
            result.accepted.append(Accepted(finding, entry, used.get(finding, [])))
            lines.setdefault(entry, []).append(str(finding.location.line))
    for finding in findings:
        if finding in wanted and (finding in used or settings.accept):
            continue
        if alike := lines.get(wanted.get(finding)):
            note = (
                f"The baseline accepts this {terminal.count(len(alike), 'time')} in the file, "
                f"so the new one may be on line {' or '.join(alike)}."
            )
            finding = replace(finding, detail=f"{finding.detail}\n{note}".strip())
        result.new.append(finding)
    return result


def checked_entries(
    entries: Counter[Entry], checks: Mapping[str, bool], corpus: DagCorpus, settings: Settings
) -> Counter[Entry]:
    """The entries that this item would have matched, had their faults still been there.

    `checks` says of each check that ran whether it sees only the sampled Dags.
    """
    names = {word(name): name for name in checks}
    folder = corpus.folder
    records = {_plain(record.path): record for record in folder.files}
    is_folder = bool(folder.listing.files) and not folder.is_one_file

    helpers = {_plain(path) for record in folder.files for path in record.sources}

    @functools.cache
    def is_whole() -> bool:
        configured, checked = settings.configured_dag_folder, Path(folder.path)
        return is_folder and (
            configured.is_relative_to(checked) if configured else is_whole_folder(checked, settings)
        )

    def is_elsewhere(path: str) -> bool:
        """Perhaps a Dag file of a folder that this run did not look at."""
        is_outside = path.endswith((".py", ".zip")) and not Path(path).is_relative_to(folder.path)
        return is_outside and _exists(path) and not (path in helpers and is_whole())

    @functools.cache
    def was_checked(path: str, check: str) -> bool:
        if check == CROSS_DAG and not saw_every_dag:
            return False
        # The file itself, or the zip that holds it.
        record = next(filter(None, (records.get(str(at)) for at in (path, *Path(path).parents))), None)
        is_helper = (
            is_by_helper(check) and not (record and (record.dags or record.may_hide_dags)) and _exists(path)
        )
        if is_helper and not is_whole():
            return False
        # Any Dag file may lead to a finding in a file that is not one.
        makers = [record] if record and not is_helper else folder.files if _exists(path) else []
        if any(maker.may_hide_dags or _is_unsure(check, maker) for maker in makers):
            return False
        if checks[check] and not all(dag.sampled for maker in makers for dag in maker.dags):
            return False
        return bool(record) or (is_folder and not is_elsewhere(path))

    saw_every_dag = (
        CROSS_DAG in checks
        and is_folder
        and not any(record.may_hide_dags for record in folder.files)
        and not any(
            map(is_elsewhere, {entry.file(settings) for entry in entries if entry.check != INTEGRITY})
        )
    )
    return Counter(
        {
            entry: times
            for entry, times in entries.items()
            if entry.check in names and was_checked(entry.file(settings), names[entry.check])
        }
    )


def _is_unsure(check: str, record: FileRecord) -> bool:
    """Whether the check may have more to say of this file where its Variables have values, or if it had not crashed."""
    if check in record.unsure or "branch" in placeholders.guesses(record.lookups):
        return True
    judges_records = check not in BUILT_IN or BUILT_IN[check].in_folder or BUILT_IN[check].serializes
    return judges_records and check != INTEGRITY and placeholders.fields_rest_on_placeholders(record)


def _plain(path: str) -> str:
    return unicodedata.normalize("NFC", path)


def _exists(path: str) -> bool:
    # A member of a zip exists as long as the zip does.
    return os.path.exists(path) or any(parent.is_file() for parent in Path(path).parents)
