"""Match findings with the baseline's entries of version 1, which hold a sentence and no subject.

Messages have been reworded since those entries were stored. So a finding takes an entry with its own sentence if
there is one, else one that differs only in masked values, and else one that names all that the finding is about.
"""

from __future__ import annotations

import functools
import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pytest_windtunnel.checks.catalog import SNAPSHOT
from pytest_windtunnel.parsing.masking import LABEL
from pytest_windtunnel.parsing.records import Finding
from pytest_windtunnel.reports.baseline import Entry, path_word, steady, word
from pytest_windtunnel.settings import Settings

# Version 1 showed a masked value as three stars. A message now has a label there, or for a host these words.
_STARS = "***"
_MASKED = re.compile(rf"{LABEL.pattern}|a host from a Variable or Connection")


class _Claim(NamedTuple):
    """A finding's claim to an entry of one file. One in a helper had an entry in each Dag file that leads to it."""

    finding: Finding
    path: str
    check: str
    sentence: str


def match(
    findings: Sequence[Finding], entries: Counter[Entry], settings: Settings
) -> dict[Finding, list[Entry]]:
    """The entries of version 1 that each finding uses up. A finding that has none is left out."""
    if not any(entry.is_sentence for entry in entries):
        return {}
    stored = _StoredSentences(entries)
    waiting = []
    for claim in _claims(findings, settings):
        if not stored.take(claim, claim.sentence):
            waiting.append(claim)
    waiting = stored.take_fitting(waiting, _is_same_but_for_values)
    # Only a finding that has no entry yet may take one that merely names its subject.
    waiting = [claim for claim in waiting if claim.finding not in stored.used]
    stored.take_fitting(waiting, functools.partial(_names_the_subject, settings))
    return stored.used


class _StoredSentences:
    """The entries of version 1. Each can be taken as many times as it stands in the file."""

    def __init__(self, entries: Counter[Entry]) -> None:
        self.used: dict[Finding, list[Entry]] = {}
        # By path and check.
        self._unused: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        for entry, times in entries.items():
            if entry.is_sentence:
                self._unused[entry.path, entry.check][entry.text] = times

    def take(self, claim: _Claim, text: str) -> bool:
        """Give the claim the entry with this text, and say whether one was left."""
        texts = self._unused[claim.path, claim.check]
        if text not in texts:
            return False
        texts[text] -= 1
        if not texts[text]:
            del texts[text]
        entry = Entry(claim.path, claim.check, text, is_sentence=True)
        self.used.setdefault(claim.finding, []).append(entry)
        return True

    def take_fitting(self, claims: list[_Claim], fits: Callable[[str, _Claim], bool]) -> list[_Claim]:
        """Give each claim the first entry that fits it, and return the claims that got none."""
        waiting = []
        for claim in claims:
            for text in self._unused[claim.path, claim.check]:
                if fits(text, claim):
                    self.take(claim, text)
                    break
            else:
                waiting.append(claim)
        return waiting


def _claims(findings: Sequence[Finding], settings: Settings) -> list[_Claim]:
    claims = []
    # A file's own findings choose first, since one in a helper may have entries elsewhere.
    for finding in sorted(findings, key=lambda finding: len(finding.origins)):
        singles: Sequence[Finding] = [finding]
        if finding.origins:
            singles = finding.aliases
        for single in singles:
            path = path_word(single.location.path, settings)
            claims.append(_Claim(finding, path, word(finding.check), _sentence(single, settings)))
    return claims


def _sentence(finding: Finding, settings: Settings) -> str:
    """The finding as version 1 would have stored it."""
    sentence = steady(finding.message, settings)
    if finding.check == SNAPSHOT and finding.detail:
        difference = LABEL.sub(_STARS, finding.detail)
        digest = hashlib.sha256(difference.encode(errors="replace")).hexdigest()
        return f"{sentence} [{digest[:8]}]"
    return sentence


def _is_same_but_for_values(stored: str, claim: _Claim) -> bool:
    """Whether the two sentences are the same, if a masked value in either may stand for any text in the other."""
    old = _starred(stored)
    new = _starred(claim.sentence)
    if _STARS not in old + new:
        return False
    return _fits_pattern(new, pattern=old) or _fits_pattern(old, pattern=new)


def _fits_pattern(text: str, *, pattern: str) -> bool:
    return re.fullmatch(_with_gaps(pattern.split(_STARS)), text) is not None


def _with_gaps(pieces: list[str]) -> str:
    """A regular expression for these pieces of text, with any other text between them."""
    return ".+".join(re.escape(piece) for piece in pieces)


@functools.cache
def _starred(sentence: str) -> str:
    return _MASKED.sub(_STARS, sentence)


def _names_the_subject(settings: Settings, stored: str, claim: _Claim) -> bool:
    """Whether the stored sentence holds each name that the finding is about."""
    if not claim.finding.subject:
        return False
    return all(_holds_name(stored, _steady_name(name, settings)) for name in claim.finding.subject)


# A generated file may have thousands of entries, and each is compared with the same few names.
_steady_name = functools.lru_cache(maxsize=64)(steady)


def _holds_name(sentence: str, name: str) -> bool:
    """Whether the name stands whole in the sentence: `load` does not stand in `load_all` or in `group.load`."""
    if name not in sentence and "<" not in name:
        return False
    pattern = _with_gaps(LABEL.split(name))
    return re.search(rf"(?<![\w.-]){pattern}(?![\w-]|\.\w)", sentence) is not None
