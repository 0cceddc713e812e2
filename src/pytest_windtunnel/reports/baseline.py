"""The baseline's file: its entries, and how they are read and written."""

from __future__ import annotations

import os
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

import pytest

from pytest_windtunnel.checks.catalog import is_habit
from pytest_windtunnel.checks.dag_serialization_snapshot import without_accidents
from pytest_windtunnel.parsing.records import Finding
from pytest_windtunnel.reports import terminal
from pytest_windtunnel.settings import Settings

VERSION = 2
_HEADING = (
    "# Findings that pytest-windtunnel accepts. `pytest --airflow-smoke-accept` brings them up to date."
)
# The last holds the entries of version 1 that no run has yet been able to rewrite.
_BREAKS, _HABITS, _SENTENCES = _SECTIONS = ("[breaks]", "[habits]", "[version 1]")
_ENTRY = re.compile(r"([^\s:]+):\s+([^\s:]+):(?:\s+(.*))?")
_BASELINE = pytest.StashKey["Baseline"]()


class Entry(NamedTuple):
    """Each part is as it stands in the file."""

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
        return _SENTENCES if self.is_sentence else _BREAKS if self.is_break else _HABITS

    def file(self, settings: Settings) -> str:
        return os.path.normpath(settings.root / unquote(self.path, errors="surrogateescape"))


def entry_for(finding: Finding, settings: Settings) -> Entry:
    names = [steady(name, settings) for name in finding.subject] or steady(finding.message, settings).split()
    subject = " ".join(word(name).replace("%3A", ":") for name in names if name)
    return Entry(path_word(finding.location.path, settings), word(finding.check), subject)


def steady(text: str, settings: Settings) -> str:
    """On one line, and the same in every run and checkout."""
    return _one_line(without_accidents(terminal.relative(text, settings)))


def path_word(path: str, settings: Settings) -> str:
    return word(os.path.relpath(path or settings.root, settings.root))


def word(name: str) -> str:
    def escape(match: re.Match[str]) -> str:
        return quote(match[0], errors="surrogateescape")

    return re.sub(r"[\s%:#\x00-\x1f\x7f-\x9f\ufeff\udc80-\udcff]", escape, unicodedata.normalize("NFC", name))


def _one_line(text: str) -> str:
    return unicodedata.normalize("NFC", terminal.printable(" ".join(text.split())))


@dataclass
class Baseline:
    entries: Counter[Entry] = field(default_factory=Counter)
    version: int = VERSION
    # For the reader: the message at the end of each of an entry's lines.
    messages: dict[Entry, list[str]] = field(default_factory=dict)
    # People's comments: those above each entry, the rest above the version, and those at the end.
    notes: dict[Entry, list[str]] = field(default_factory=dict)
    heading: list[str] = field(default_factory=lambda: [_HEADING])
    ending: list[str] = field(default_factory=list)

    def lines_of(self, entry: Entry) -> list[str]:
        messages = [
            *sorted(self.messages.get(entry, ()), key=lambda text: (not text, text)),
            *[""] * self.entries[entry],
        ]
        return [f"{entry}  # {text}" if text else str(entry) for text in messages[: self.entries[entry]]]

    def __str__(self) -> str:
        lines = [*self.heading, f"version: {VERSION}"]
        for section in _SECTIONS:
            entries = sorted(entry for entry in +self.entries if entry.section == section)
            lines += ["", section] if entries else []
            for entry in entries:
                lines += [*self.notes.get(entry, ()), *self.lines_of(entry)]
        return "\n".join([*lines, *self.ending]) + "\n"


def parse(content: str) -> Baseline:
    """A ValueError's message starts with the line's number."""
    baseline, has_version, section = Baseline(), False, ""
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
                    f"{number}: has format version {version[1]}, and this release reads up to version {VERSION}; "
                    "upgrade pytest-windtunnel"
                )
            baseline.heading, baseline.version, comments, has_version = comments, int(version[1]), [], True
        elif baseline.version > 1 and (name := line.partition("#")[0].rstrip()) in _SECTIONS:
            section = name
        elif match := _ENTRY.fullmatch(line):
            path, text = unicodedata.normalize("NFC", match[1]), _one_line(match[3] or "")
            if baseline.version == 1 or section == _SENTENCES:
                entry = Entry(path, match[2], text, is_sentence=True)
            else:
                subject, _, message = text.partition("#")
                entry = Entry(path, match[2], subject.strip())
                baseline.messages.setdefault(entry, []).append(message.strip())
            baseline.entries[entry] += 1
            if comments:
                baseline.notes[entry], comments = [*baseline.notes.get(entry, ()), *comments], []
        else:
            last = "message" if baseline.version == 1 else "subject"
            raise ValueError(f"{number}: is not of the form `path: check: {last}`")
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
