"""Which findings the baseline accepts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from pytest_windtunnel.checks.catalog import INTEGRITY
from pytest_windtunnel.checks.dag_bag_integrity import SLOW
from pytest_windtunnel.checks.shared.wording import count
from pytest_windtunnel.parsing.records import Finding
from pytest_windtunnel.reports import sentences, terminal
from pytest_windtunnel.reports.baseline import Entry, entry_for, steady
from pytest_windtunnel.reports.item_results import AcceptedFinding
from pytest_windtunnel.settings import Settings


def is_import_error(finding: Finding) -> bool:
    """Whether the finding is a file's failure to import, which neither a comment nor the baseline can accept."""
    return finding.check == INTEGRITY and not finding.warning


def is_acceptable(finding: Finding) -> bool:
    """Whether the baseline can hold the finding. A slow parse comes and goes, and would keep changing the file."""
    return not is_import_error(finding) and finding.category != SLOW


@dataclass
class Acceptance:
    """An item's findings, divided into those that the baseline accepts and the new ones."""

    new: list[Finding] = field(default_factory=list)
    accepted: list[AcceptedFinding] = field(default_factory=list)


def match(findings: Sequence[Finding], entries: Counter[Entry], settings: Settings) -> Acceptance:
    """Divide the findings by the stored entries. With `--airflow-smoke-accept`, each acceptable one is accepted."""
    if not entries and not settings.accept:
        return Acceptance(new=list(findings))
    entry_of = {finding: entry_for(finding, settings) for finding in findings if is_acceptable(finding)}
    used = _entries_used(entry_of, entries, settings)
    result = Acceptance()
    accepted_lines: dict[Entry, list[str]] = {}
    for finding in findings:
        if finding in used or (settings.accept and finding in entry_of):
            entry = entry_of[finding]
            result.accepted.append(_accepted(finding, entry, used.get(finding, []), settings))
            accepted_lines.setdefault(entry, []).append(str(finding.location.line))
        else:
            result.new.append(finding)
    for index, finding in enumerate(result.new):
        if finding in entry_of and entry_of[finding] in accepted_lines:
            result.new[index] = _with_note_of_twins(finding, accepted_lines[entry_of[finding]])
    return result


def _entries_used(
    entry_of: dict[Finding, Entry], entries: Counter[Entry], settings: Settings
) -> dict[Finding, list[Entry]]:
    """The stored entries that each finding uses up. A finding that has none is left out."""
    unused = entries.copy()
    used = {}
    unmatched = []
    for finding, entry in entry_of.items():
        if unused[entry]:
            unused[entry] -= 1
            used[finding] = [entry]
        else:
            unmatched.append(finding)
    for finding in unmatched:
        taken = _take_entries_of_aliases(finding, unused, settings)
        if taken:
            used[finding] = taken
    used.update(sentences.match([finding for finding in unmatched if finding not in used], entries, settings))
    return used


def _take_entries_of_aliases(finding: Finding, unused: Counter[Entry], settings: Settings) -> list[Entry]:
    taken = []
    for alias in finding.aliases:
        entry = entry_for(alias, settings)
        if unused[entry]:
            unused[entry] -= 1
            taken.append(entry)
    return taken


def _accepted(finding: Finding, entry: Entry, used: list[Entry], settings: Settings) -> AcceptedFinding:
    # An entry without a subject consists of the message already.
    message = ""
    if finding.subject:
        message = steady(finding.message, settings)
    headline = terminal.printable(terminal.headline(finding, settings))
    return AcceptedFinding(entry=entry, message=message, headline=headline, used=tuple(used))


def _with_note_of_twins(finding: Finding, lines: list[str]) -> Finding:
    """The finding, with a note that the baseline accepts others like it. Entries hold no line to tell them by."""
    note = (
        f"The baseline accepts this {count(len(lines), 'time')} in the file, "
        f"so the new one may be on line {' or '.join(lines)}."
    )
    return replace(finding, detail=f"{finding.detail}\n{note}".strip())
