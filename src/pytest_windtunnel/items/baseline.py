"""The baseline: its file, what one item makes of it, and the ledger that rewrites it at the end of a run."""

from __future__ import annotations

import hashlib
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

import pytest

from pytest_windtunnel.checks.catalog import BUILT_IN, CROSS_DAG, INTEGRITY, SNAPSHOT
from pytest_windtunnel.checks.snapshot import without_accidents
from pytest_windtunnel.items import scope, terminal
from pytest_windtunnel.parsing import placeholders
from pytest_windtunnel.parsing.codec import write_atomically
from pytest_windtunnel.parsing.masking import LABEL
from pytest_windtunnel.parsing.records import DagCorpus, FileRecord, Finding
from pytest_windtunnel.settings import Settings

VERSION = 1
_HEADING = (
    "# Findings that pytest-windtunnel accepts. `pytest --airflow-smoke-accept` brings them up to date."
)
_ENTRY = re.compile(r"([^\s:]+):\s+([^\s:]+):(?:\s+(.*))?")
_BASELINE = pytest.StashKey["Baseline"]()


class Entry(NamedTuple):
    """Each part is as it stands in the file."""

    path: str
    check: str
    message: str

    def __str__(self) -> str:
        return f"{self.path}: {self.check}: {self.message}".rstrip()

    def file(self, settings: Settings) -> str:
        return os.path.normpath(settings.root / unquote(self.path, errors="surrogateescape"))


def entry_for(finding: Finding, settings: Settings) -> Entry:
    message = without_accidents(terminal.relative(finding.message, settings))
    if finding.check == SNAPSHOT and finding.detail:
        # Its message is the same for any difference, and only this one is accepted.
        message += (
            f" [{hashlib.sha256(LABEL.sub('***', finding.detail).encode(errors='replace')).hexdigest()[:8]}]"
        )
    path = os.path.relpath(finding.location.path or settings.root, settings.root)
    return Entry(word(path), word(finding.check), _sentence(message))


def word(name: str) -> str:
    def escape(match: re.Match[str]) -> str:
        return quote(match[0], errors="surrogateescape")

    return re.sub(r"[\s%:#\x00-\x1f\x7f-\x9f\ufeff\udc80-\udcff]", escape, unicodedata.normalize("NFC", name))


def _sentence(message: str) -> str:
    return unicodedata.normalize("NFC", terminal.printable(" ".join(message.split())))


@dataclass
class Baseline:
    entries: Counter[Entry] = field(default_factory=Counter)
    # People's comments: those above each entry, the rest above the version, and those at the end.
    notes: dict[Entry, list[str]] = field(default_factory=dict)
    heading: list[str] = field(default_factory=lambda: [_HEADING])
    ending: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [*self.heading, f"version: {VERSION}", ""]
        for entry, times in sorted((+self.entries).items()):
            lines += [*self.notes.get(entry, ()), *[str(entry)] * times]
        return "\n".join([*lines, *self.ending]).rstrip("\n") + "\n"


def parse(content: str) -> Baseline:
    """A ValueError's message starts with the line's number."""
    baseline, has_version = Baseline(), False
    comments: list[str] = []
    for number, line in enumerate(map(str.strip, re.split(r"\r\n?|\n", content)), 1):
        if not line or line.startswith("#"):
            comments += [line] if line else []
        elif line.startswith(("<<<<<<< ", ">>>>>>> ")):
            raise ValueError(f"{number}: is a merge conflict; keep the lines of both sides")
        elif not has_version:
            if not (version := re.fullmatch(r"version:\s*([1-9][0-9]{0,8})\s*(#.*)?", line)):
                raise ValueError(f"{number}: must be `version: {VERSION}`; is this file a baseline?")
            if int(version[1]) > VERSION:
                raise ValueError(
                    f"{number}: has format version {version[1]}, and this release reads version {VERSION}; "
                    "upgrade pytest-windtunnel"
                )
            baseline.heading, comments, has_version = comments, [], True
        elif match := _ENTRY.fullmatch(line):
            entry = Entry(unicodedata.normalize("NFC", match[1]), match[2], _sentence(match[3] or ""))
            baseline.entries[entry] += 1
            if comments:
                baseline.notes[entry], comments = [*baseline.notes.get(entry, ()), *comments], []
        else:
            raise ValueError(f"{number}: is not of the form `path: check: message`")
    baseline.ending = comments
    return baseline


def path_of(settings: Settings) -> Path:
    return settings.baseline or settings.root / "airflow-baseline.txt"


def baseline_of(config: pytest.Config, settings: Settings) -> Baseline:
    if _BASELINE not in config.stash:
        config.stash[_BASELINE] = _read(
            path_of(settings), terminal.relative(str(path_of(settings)), settings)
        )
    return config.stash[_BASELINE]


def _read(path: Path, name: str) -> Baseline:
    try:
        return parse(path.read_bytes().decode("utf-8-sig"))
    except FileNotFoundError:
        return Baseline()
    except OSError as error:
        raise pytest.UsageError(f"The baseline {name} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise pytest.UsageError(f"{name}:{line}: is not UTF-8; save it as that") from None
    except ValueError as error:
        raise pytest.UsageError(f"{name}:{error}") from None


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
        elif (
            result.accepted[entry := _as_stored(entry_for(finding, settings), entries)] < entries[entry]
            or settings.accept
        ):
            result.accepted[entry] += 1
            lines.setdefault(entry, []).append(str(finding.location.line))
        elif entries[entry]:
            note = (
                f"The baseline accepts this {terminal.count(entries[entry], 'time')} in the file, "
                f"so the new one may be on line {' or '.join(lines[entry])}."
            )
            result.new.append(replace(finding, detail=f"{finding.detail}\n{note}".strip()))
        else:
            result.new.append(finding)
    return result


def _as_stored(entry: Entry, entries: Counter[Entry]) -> Entry:
    """0.1.0 wrote `***` for a value, also where the source has it, and left some values whole."""
    if entry in entries:
        return entry
    alike = (stored for stored in entries if stored[:2] == entry[:2])
    masked = LABEL.sub("***", entry.message)
    return next(
        (stored for stored in alike if _covers(stored.message, masked) or _covers(masked, stored.message)),
        entry,
    )


def _covers(masked: str, text: str) -> bool:
    return bool(re.fullmatch(".+".join(map(re.escape, masked.split("***"))), text))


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

    def is_elsewhere(path: str) -> bool:
        """Perhaps a Dag file of a folder that this run did not look at."""
        return path.endswith((".py", ".zip")) and not Path(path).is_relative_to(folder.path) and _exists(path)

    def was_checked(path: str, check: str) -> bool:
        if check == CROSS_DAG and not saw_every_dag:
            return False
        # The file itself, or the zip that holds it.
        record = next(filter(None, (records.get(str(at)) for at in (path, *Path(path).parents))), None)
        # Any Dag file may lead to a finding in a file that is not one.
        makers = [record] if record else folder.files if _exists(path) else []
        if any(maker.failures or _is_unsure(check, maker) for maker in makers):
            return False
        if checks[check] and not all(dag.sampled for maker in makers for dag in maker.dags):
            return False
        return bool(record) or (is_folder and not is_elsewhere(path))

    saw_every_dag = (
        CROSS_DAG in checks
        and is_folder
        and not any(record.failures for record in folder.files)
        and not any(is_elsewhere(entry.file(settings)) for entry in entries if entry.check != INTEGRITY)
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


_STALE_SHOWN = 5


class LedgerPlugin:
    """Gathers what the items made of the baseline, reports it, and writes the file once at the end."""

    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self._config, self._settings = config, settings
        self._baseline = baseline_of(config, settings)
        self._name = terminal.relative(str(path_of(settings)), settings)
        # Joined by their maximum, since the catalog and a file's own item can find the same fault.
        self._accepted: Counter[Entry] = Counter()
        self._checked: Counter[Entry] = Counter()
        self._excepted: set[str] = set()
        self._acceptable = self._ran = False
        self._known: set[str] = set()
        self._error = ""

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if results := getattr(report, "windtunnel", {}).get("baseline"):
            self._ran = True
            self._known.update(getattr(report, "windtunnel", {}).get("known", ()))
            self._accepted |= Counter(Entry(*parts) for parts in results["accepted"])
            self._checked |= Counter(Entry(*parts) for parts in results["checked"])
            self._excepted.update(results["excepted"])
            self._acceptable |= results["acceptable"]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._checked |= self._of_removed_checks()
        if not (self._settings.accept and self._ran):
            return
        entries = (self._baseline.entries - self._checked) | self._accepted
        path = path_of(self._settings).resolve()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if entries != self._baseline.entries or not path.exists():
                write_atomically(path, str(replace(self._baseline, entries=entries)).encode())
        except OSError as error:
            self._error = f"The baseline {self._name} cannot be written: {error.strerror}"
            session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for line in self._lines():
            terminalreporter.line(terminal.for_terminal(line), red=bool(self._error))

    def _lines(self) -> list[str]:
        stale, total = self._checked - self._accepted, self._accepted.total()
        lines = (
            [f"{terminal.count(len(self._excepted), 'finding')} excepted by comments"]
            if self._excepted
            else []
        )
        if self._error:
            return [*lines, self._error]
        if self._settings.accept and not self._ran:
            return [f"{self._name} is unchanged, because no check ran"]
        if self._settings.accept:
            added = (self._accepted - self._baseline.entries).total()
            changes = f"{added:,} added, {stale.total():,} pruned"
            return [*lines, f"{terminal.count(total, 'finding')} accepted in {self._name} ({changes})"]
        if total:
            lines.append(f"{terminal.count(total, 'finding')} accepted by {self._name}")
        elif self._acceptable and not self._baseline.entries:
            lines.append(
                "To accept today's findings and fail only on new ones, run with --airflow-smoke-accept."
            )
        if stale:
            amount = "1 entry" if stale.total() == 1 else f"{stale.total():,} entries"
            verb = "matches" if stale.total() == 1 else "match"
            lines.append(f"{amount} of {self._name} no longer {verb}; --airflow-smoke-accept prunes:")
            shown = sorted(stale)[: None if self._settings.verbose else _STALE_SHOWN]
            lines += [f"    {entry}" for entry in shown]
            lines += (
                [f"    and {len(stale) - len(shown):,} more (-v lists each)"]
                if len(stale) > len(shown)
                else []
            )
        return lines

    def _of_removed_checks(self) -> Counter[Entry]:
        """Only a run of everything is sure to have loaded every conftest that adds a rule."""
        option = self._config.option
        narrowed = scope.positional_paths(self._config) or option.keyword or option.deselect
        if narrowed or not self._known:
            return Counter()
        return Counter(
            {
                entry: times
                for entry, times in self._baseline.entries.items()
                if entry.check.startswith("test_") and entry.check not in self._known
            }
        )
