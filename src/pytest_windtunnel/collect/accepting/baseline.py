"""The baseline file: one line for each accepted finding, without its line number."""

from __future__ import annotations

import hashlib
import json
import os
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

import pytest

from pytest_windtunnel.checks.catalog import SNAPSHOT
from pytest_windtunnel.checks.finding import Finding
from pytest_windtunnel.checks.snapshot.normalize import without_accidents
from pytest_windtunnel.collect import text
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
    message = without_accidents(text.relative(finding.message, settings))
    if finding.check == SNAPSHOT and finding.detail:
        # Its message is the same for any difference, and only this one is accepted.
        message += f" [{hashlib.sha256(finding.detail.encode(errors='replace')).hexdigest()[:8]}]"
    path = os.path.relpath(finding.location.path or settings.root, settings.root)
    return Entry(word(path), word(finding.check), _sentence(message))


def word(name: str) -> str:
    def escape(match: re.Match[str]) -> str:
        return quote(match[0], errors="surrogateescape")

    return re.sub(r"[\s%:#\x00-\x1f\x7f-\x9f\ufeff\udc80-\udcff]", escape, unicodedata.normalize("NFC", name))


def _sentence(message: str) -> str:
    return unicodedata.normalize("NFC", text.printable(" ".join(message.split())))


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
        config.stash[_BASELINE] = _read(path_of(settings), text.relative(str(path_of(settings)), settings))
    return config.stash[_BASELINE]


def _read(path: Path, name: str) -> Baseline:
    try:
        data = path.read_bytes()
        return parse(data.decode(json.detect_encoding(data)))
    except FileNotFoundError:
        return Baseline()
    except OSError as error:
        raise pytest.UsageError(f"The baseline {name} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise pytest.UsageError(f"{name}:{line}: is not UTF-8; save it as that") from None
    except ValueError as error:
        raise pytest.UsageError(f"{name}:{error}") from None
