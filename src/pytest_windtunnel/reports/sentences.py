"""Match findings with the baseline's entries of version 1, which hold a sentence and no subject."""

from __future__ import annotations

import functools
import hashlib
import re
from collections import Counter
from collections.abc import Sequence

from pytest_windtunnel.checks.catalog import SNAPSHOT
from pytest_windtunnel.parsing.masking import LABEL
from pytest_windtunnel.parsing.records import Finding
from pytest_windtunnel.reports.baseline import Entry, path_word, steady, word
from pytest_windtunnel.settings import Settings

# What shows for a value: a label now, `***` then, and for a host these words.
_HIDDEN = re.compile(rf"{LABEL.pattern}|a host from a Variable or Connection")


def match(
    findings: Sequence[Finding], entries: Counter[Entry], settings: Settings
) -> dict[Finding, list[Entry]]:
    """The entries that each finding uses up. One in a helper had an entry in each Dag file that leads to it."""
    unused: dict[tuple[str, str], Counter[str]] = {}
    for entry, times in entries.items():
        if entry.is_sentence:
            unused.setdefault(entry[:2], Counter())[entry.text] = times
    # A file's own findings choose first, since one in a helper may have entries elsewhere.
    wanting = [
        (finding, (path_word(place.path, settings), word(finding.check)), _sentence(finding, settings))
        for finding in (sorted(findings, key=lambda finding: len(finding.origins)) if unused else ())
        for place in finding.origins or [finding.location]
    ]
    used: dict[Finding, list[Entry]] = {}
    for fits in (_is_same, _is_same_but_for_values, _names_the_subject):
        waiting = []
        for finding, key, sentence in wanting:
            names = [steady(name, settings) for name in finding.subject] if fits is _names_the_subject else []
            texts = unused.get(key, Counter())
            # A generated file may have thousands, of which most stand word for word.
            candidates = [sentence] if fits is _is_same else texts
            text = next((text for text in candidates if text in texts and fits(text, sentence, names)), None)
            if text is None:
                waiting.append((finding, key, sentence))
            else:
                texts[text] -= 1
                if not texts[text]:
                    del texts[text]
                used.setdefault(finding, []).append(Entry(*key, text, is_sentence=True))
        # Only a finding that has no entry yet may take one that is merely like it.
        wanting = [wish for wish in waiting if fits is _is_same or wish[0] not in used]
    return used


def _sentence(finding: Finding, settings: Settings) -> str:
    sentence = steady(finding.message, settings)
    if finding.check == SNAPSHOT and finding.detail:
        digest = hashlib.sha256(LABEL.sub("***", finding.detail).encode(errors="replace")).hexdigest()
        return f"{sentence} [{digest[:8]}]"
    return sentence


def _is_same(stored: str, sentence: str, names: list[str]) -> bool:
    return stored == sentence


def _is_same_but_for_values(stored: str, sentence: str, names: list[str]) -> bool:
    """0.1.0 hid a value also where the source has it, and left some values whole."""
    stored, sentence = _starred(stored), _starred(sentence)
    return "***" in stored + sentence and any(
        re.fullmatch(".+".join(map(re.escape, pattern.split("***"))), text)
        for pattern, text in ((stored, sentence), (sentence, stored))
    )


@functools.cache
def _starred(sentence: str) -> str:
    return _HIDDEN.sub("***", sentence)


def _names_the_subject(stored: str, sentence: str, names: list[str]) -> bool:
    """Each as a whole name: `load` does not stand in `load_all` or in `group.load`."""
    if not all(name in stored or "<" in name for name in names):
        return False
    patterns = (".+".join(map(re.escape, LABEL.split(name))) for name in names)
    return bool(names) and all(
        re.search(rf"(?<![\w.-]){pattern}(?![\w-]|\.\w)", stored) for pattern in patterns
    )
