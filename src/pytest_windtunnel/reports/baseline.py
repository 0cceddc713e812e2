"""The baseline's file: its entries, and how they are read and written."""

from __future__ import annotations

import os
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, unquote

import pytest

from pytest_windtunnel.checks.catalog import is_habit
from pytest_windtunnel.checks.shared.stable_form import without_accidents
from pytest_windtunnel.parsing.records import Finding
from pytest_windtunnel.reports import terminal
from pytest_windtunnel.settings import Settings

VERSION = 2
_HEADING = (
    "# Findings that pytest-windtunnel accepts. `pytest --airflow-smoke-accept` brings them up to date."
)
_BREAKS = "[breaks]"
_HABITS = "[habits]"
# It holds the entries of version 1 that no run has yet been able to rewrite.
_SENTENCES = "[version 1]"
_SECTIONS = (_BREAKS, _HABITS, _SENTENCES)
_VERSION_LINE = re.compile(r"version:\s*(?P<number>[1-9][0-9]{0,8})\s*(#.*)?")
_ENTRY_LINE = re.compile(r"(?P<path>[^\s:]+):\s+(?P<check>[^\s:]+):(?:\s+(?P<text>.*))?")
# What would split a word, start a comment, or not survive an editor.
_UNSAFE_IN_A_WORD = re.compile(r"[\s%:#\x00-\x1f\x7f-\x9f\ufeff\udc80-\udcff]")
_BASELINE = pytest.StashKey["Baseline"]()


@dataclass(frozen=True, order=True)
class Entry:
    """One line of the baseline, with each part spelt as it stands in the file."""

    path: str
    check: str
    # The names of the subject, or else the whole message, as in version 1.
    text: str
    is_sentence: bool = False

    def __str__(self) -> str:
        return f"{self.path}: {self.check}: {self.text}".rstrip()

    @property
    def is_break(self) -> bool:
        return not is_habit(unquote(self.check))

    @property
    def section(self) -> str:
        if self.is_sentence:
            return _SENTENCES
        if self.is_break:
            return _BREAKS
        return _HABITS

    def file(self, settings: Settings) -> str:
        """The absolute path of the file that the entry is about."""
        return os.path.normpath(settings.root / unquote(self.path, errors="surrogateescape"))


def entry_for(finding: Finding, settings: Settings) -> Entry:
    """The entry that accepts this finding. A finding without a subject is known by the words of its message."""
    names = [steady(name, settings) for name in finding.subject]
    if not names:
        names = steady(finding.message, settings).split()
    # The subject is the line's last part, so a colon in it splits nothing.
    words = [word(name).replace("%3A", ":") for name in names if name]
    return Entry(path_word(finding.location.path, settings), word(finding.check), " ".join(words))


def steady(text: str, settings: Settings) -> str:
    """The text on one line, without what differs from run to run or from checkout to checkout."""
    return _one_line(without_accidents(terminal.relative(text, settings)))


def path_word(path: str, settings: Settings) -> str:
    """The path as an entry spells it: from pytest's root, and as one word."""
    return word(os.path.relpath(path or settings.root, settings.root))


def word(name: str) -> str:
    """The name as one word of an entry, with its spaces and special characters escaped as in a URL."""
    return _UNSAFE_IN_A_WORD.sub(_percent_escape, unicodedata.normalize("NFC", name))


def _percent_escape(match: re.Match[str]) -> str:
    return quote(match.group(), errors="surrogateescape")


def _one_line(text: str) -> str:
    line = " ".join(text.split())
    return unicodedata.normalize("NFC", terminal.printable(line))


@dataclass
class Baseline:
    """The contents of a baseline's file. `str` gives the file."""

    # An entry stands once for each finding that it accepts.
    entries: Counter[Entry] = field(default_factory=Counter)
    version: int = VERSION
    # For the reader: the message at the end of each of an entry's lines.
    messages: dict[Entry, list[str]] = field(default_factory=dict)
    # People's comments: those above each entry, those above the version, and those at the end.
    notes: dict[Entry, list[str]] = field(default_factory=dict)
    heading: list[str] = field(default_factory=lambda: [_HEADING])
    ending: list[str] = field(default_factory=list)

    def lines_of(self, entry: Entry) -> list[str]:
        """A line for each time that the entry stands in the file. Those with a message come first."""
        times = self.entries[entry]
        messages = sorted(message for message in self.messages.get(entry, ()) if message)
        lines = [f"{entry}  # {message}" for message in messages[:times]]
        while len(lines) < times:
            lines.append(str(entry))
        return lines

    def __str__(self) -> str:
        lines = [*self.heading, f"version: {VERSION}"]
        present = sorted(set(self.entries.elements()))
        for section in _SECTIONS:
            entries = [entry for entry in present if entry.section == section]
            if entries:
                lines.extend(["", section])
            for entry in entries:
                lines.extend(self.notes.get(entry, ()))
                lines.extend(self.lines_of(entry))
        lines.extend(self.ending)
        return "\n".join(lines) + "\n"


def parse(content: str) -> Baseline:
    """The baseline that this text holds. A `ValueError` starts with the number of the line that is wrong."""
    reader = _BaselineReader()
    for number, line in enumerate(re.split(r"\r\n?|\n", content), start=1):
        try:
            reader.read(line.strip())
        except ValueError as error:
            raise ValueError(f"{number}: {error}") from None
    return reader.finish()


class _BaselineReader:
    """Reads a file line by line: first its version, and then sections of entries, with comments anywhere."""

    def __init__(self) -> None:
        self._baseline = Baseline()
        self._has_version = False
        self._section = ""
        # The comments that wait for the line that they stand above.
        self._comments: list[str] = []

    def read(self, line: str) -> None:
        if not line:
            return
        before_comment, _, _ = line.partition("#")
        if not before_comment:
            self._comments.append(line)
        elif line.startswith(("<<<<<<< ", ">>>>>>> ")):
            raise ValueError("is a merge conflict; keep the lines of both sides")
        elif not self._has_version:
            self._read_version(line)
        elif self._baseline.version > 1 and before_comment.rstrip() in _SECTIONS:
            self._section = before_comment.rstrip()
        else:
            self._read_entry(line)

    def finish(self) -> Baseline:
        self._baseline.ending = self._take_comments()
        return self._baseline

    def _read_version(self, line: str) -> None:
        parts = _VERSION_LINE.fullmatch(line)
        if parts is None:
            raise ValueError(f"must be `version: {VERSION}`; is this file a baseline?")
        version = int(parts["number"])
        if version > VERSION:
            raise ValueError(
                f"has format version {version}, and this release reads up to version {VERSION}; "
                "upgrade pytest-windtunnel"
            )
        self._baseline.version = version
        self._baseline.heading = self._take_comments()
        self._has_version = True

    def _read_entry(self, line: str) -> None:
        baseline = self._baseline
        parts = _ENTRY_LINE.fullmatch(line)
        if parts is None and baseline.version == 1:
            raise ValueError("is not of the form `path: check: message`")
        if parts is None:
            raise ValueError("is not of the form `path: check: subject`")
        path = unicodedata.normalize("NFC", parts["path"])
        text = _one_line(parts["text"] or "")
        if baseline.version == 1 or self._section == _SENTENCES:
            entry = Entry(path, parts["check"], text, is_sentence=True)
        else:
            subject, _, message = text.partition("#")
            entry = Entry(path, parts["check"], subject.strip())
            baseline.messages.setdefault(entry, []).append(message.strip())
        baseline.entries[entry] += 1
        if self._comments:
            baseline.notes.setdefault(entry, []).extend(self._take_comments())

    def _take_comments(self) -> list[str]:
        comments = self._comments
        self._comments = []
        return comments


def path_of(settings: Settings) -> Path:
    """Where the baseline's file is, or would be."""
    return settings.baseline or settings.root / "airflow-baseline.txt"


def name_of(settings: Settings) -> str:
    """The baseline's file as messages name it."""
    return terminal.relative(str(path_of(settings)), settings)


def baseline_of(config: pytest.Config, settings: Settings) -> Baseline:
    """The run's baseline, which is read once. Without a file it is empty."""
    if _BASELINE not in config.stash:
        config.stash[_BASELINE] = _read(settings)
    return config.stash[_BASELINE]


def _read(settings: Settings) -> Baseline:
    name = name_of(settings)
    try:
        return parse(path_of(settings).read_bytes().decode("utf-8-sig"))
    except FileNotFoundError:
        return Baseline()
    except OSError as error:
        raise pytest.UsageError(f"The baseline {name} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise pytest.UsageError(f"{name}:{line}: is not UTF-8; save it as that") from None
    except ValueError as error:
        raise pytest.UsageError(f"{name}:{error}") from None
