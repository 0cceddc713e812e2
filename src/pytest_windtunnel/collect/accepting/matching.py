"""Hold one item's findings against the baseline."""

from __future__ import annotations

import os
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from pytest_windtunnel.checks.catalog import INTEGRITY
from pytest_windtunnel.checks.doubt import is_in_doubt
from pytest_windtunnel.checks.finding import Finding
from pytest_windtunnel.collect import text
from pytest_windtunnel.collect.accepting.baseline import Entry, entry_for, word
from pytest_windtunnel.corpus.records import DagCorpus
from pytest_windtunnel.settings import Settings

# Its findings in one file depend on the Dags of the others.
_ACROSS_FILES = "test_cross_dag_references"


def is_import_error(finding: Finding) -> bool:
    """Neither a comment nor the baseline can accept one."""
    return finding.check == INTEGRITY and not finding.warning


@dataclass
class Match:
    new: list[Finding] = field(default_factory=list)
    accepted: Counter[Entry] = field(default_factory=Counter)


def match(findings: Iterable[Finding], entries: Counter[Entry], settings: Settings) -> Match:
    result = Match()
    lines: dict[Entry, list[str]] = {}
    for finding in findings:
        # Whether a parse is slow changes from run to run, and so would the file.
        never = is_import_error(finding) or finding.category == "SlowDagParseWarning"
        if never or not (entries or settings.accept):
            result.new.append(finding)
        elif result.accepted[entry := entry_for(finding, settings)] < entries[entry] or settings.accept:
            result.accepted[entry] += 1
            lines.setdefault(entry, []).append(str(finding.location.line))
        elif entries[entry]:
            note = (
                f"The baseline accepts this {text.count(entries[entry], 'time')} in the file, "
                f"so the new one may be on line {' or '.join(lines[entry])}."
            )
            result.new.append(replace(finding, detail=f"{finding.detail}\n{note}".strip()))
        else:
            result.new.append(finding)
    return result


def checked_entries(
    entries: Counter[Entry], checks: Mapping[str, bool], corpus: DagCorpus, settings: Settings
) -> Counter[Entry]:
    """The entries that this item would have matched, had their faults still been there.

    `checks` says of each check that ran whether it sees only the sampled Dags.
    """
    names = {word(name): name for name in checks}
    survey = corpus.survey
    records = {_plain(record.path): record for record in survey.files}
    is_folder = bool(survey.listing.files) and survey.folder not in survey.listing.files

    def is_elsewhere(path: str) -> bool:
        """Perhaps a Dag file of a folder that this run did not look at."""
        return (
            path.endswith((".py", ".zip")) and not Path(path).is_relative_to(survey.folder) and _exists(path)
        )

    def was_checked(path: str, check: str) -> bool:
        if check == _ACROSS_FILES and not saw_every_dag:
            return False
        # The file itself, or the zip that holds it.
        record = next(filter(None, (records.get(str(at)) for at in (path, *Path(path).parents))), None)
        # Any Dag file may lead to a finding in a file that is not one.
        makers = [record] if record else survey.files if _exists(path) else []
        if any(each.failures or is_in_doubt(check, each) for each in makers):
            return False
        if checks[check] and not all(dag.sampled for each in makers for dag in each.dags):
            return False
        return bool(record) or (is_folder and not is_elsewhere(path))

    saw_every_dag = (
        _ACROSS_FILES in checks
        and is_folder
        and not any(record.failures for record in survey.files)
        and not any(is_elsewhere(entry.file(settings)) for entry in entries if entry.check != INTEGRITY)
    )
    return Counter(
        {
            entry: times
            for entry, times in entries.items()
            if entry.check in names and was_checked(entry.file(settings), names[entry.check])
        }
    )


def _plain(path: str) -> str:
    return unicodedata.normalize("NFC", path)


def _exists(path: str) -> bool:
    # A member of a zip exists as long as the zip does.
    return os.path.exists(path) or any(parent.is_file() for parent in Path(path).parents)
