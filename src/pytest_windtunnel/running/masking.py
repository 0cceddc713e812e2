"""The secrets that a run's tests have been given, and text without them."""

from __future__ import annotations

import functools
import linecache
import os
import re
import sysconfig
from collections.abc import Iterable

from pytest_windtunnel.parsing.masking import Masker, Secrets, parts_of
from pytest_windtunnel.sandbox.lookups import Lookups, Secret
from pytest_windtunnel.sandbox.seeds import PREFIXES

_LIBRARIES = (
    *(os.path.join(sysconfig.get_path(name), "") for name in ("stdlib", "purelib", "platlib")),
    os.path.join(os.path.dirname(os.path.dirname(__file__)), ""),
)
_CREDENTIAL = re.compile("(?i)secret|token|pass|key")
# A frame of Python's own traceback with its line of source, or anything that may be a path.
_PLACE = re.compile(
    r'File "([^"\n]+)", line (\d+)(?:, in .*\n\W*?E?[ |]+(.+))?|(?<![\w./-])[\w.-]*[/.][\w./-]*\w'
)
_CUT = "..."
_SHORTEST_PIECE = 4


class SecretMasker:
    """Learns each Variable and Connection as it is seeded or looked up, and masks it for the rest of the run.

    A value that the team's source spells out is no secret. If it is a credential, it is still masked in the
    output of the test that uses it, as Airflow masks it in a task's log.
    """

    def __init__(self, lookups: Lookups) -> None:
        self.test_file = ""
        self._lookups = lookups
        self._lasting: Secrets = {}
        self._passing: Secrets = {}

    def end_test(self) -> None:
        self._learn()
        self._passing.clear()

    def text(self, text: str) -> str:
        """Paths, and the lines of source in a traceback, stay whole."""
        self._learn()
        secrets = self._lasting | self._passing
        if not secrets or _masked(text, secrets) == text:
            return text
        pieces, done = [], 0
        for start, end in _whole_spans(text, secrets):
            pieces += [_masked(text[done:start], secrets), text[start:end]]
            done = end
        return "".join([*pieces, _masked(text[done:], secrets)])

    def _learn(self) -> None:
        found, self._lookups.found = self._lookups.found, {}
        # Code can read these without a lookup.
        for name in os.environ:
            for kind, prefix in PREFIXES.items():
                if name.startswith(prefix):
                    secret = Secret(kind, name.removeprefix(prefix).lower(), os.environ.get(name, ""))
                    found.setdefault(secret, set())
        for secret, files in found.items():
            sources = [file for file in (*files, self.test_file) if not file.startswith(_LIBRARIES)]
            for part, label in parts_of(*secret).items():
                if part in self._lasting:
                    continue
                if not any(_spells(file, part) for file in sources):
                    self._lasting[part] = label
                elif secret.kind == "connection" or _CREDENTIAL.search(secret.key):
                    self._passing[part] = label


@functools.cache
def _spells(file: str, text: str) -> bool:
    source = "".join(linecache.getlines(file))
    return text in source and re.search(rf"(?<![^\W_]){re.escape(text)}(?![^\W_])", source) is not None


def _whole_spans(text: str, secrets: Secrets) -> Iterable[tuple[int, int]]:
    for match in _PLACE.finditer(text):
        file, line, source = match.groups()
        if file:
            yield match.span(1)
            if source and source.strip() == linecache.getline(file, int(line)).strip():
                yield match.span(3)
        # A secret may have a path within it, which must not split it in two.
        elif os.path.exists(match[0]) and not any(
            match[0] in secret and secret in text for secret in secrets
        ):
            yield match.span()


@functools.lru_cache(maxsize=4)
def _masker(secrets: tuple[tuple[str, str], ...]) -> Masker:
    return Masker(dict(secrets))


def _masked(text: str, secrets: Secrets) -> str:
    """pytest shortens a long value with three dots, which may leave a piece of a secret on either side."""
    pieces = _masker(tuple(secrets.items())).text(text).split(_CUT)
    for index in range(1, len(pieces)):
        before, after = pieces[index - 1 : index + 1]
        length, label = max((_overlap(before, secret), label) for secret, label in secrets.items())
        pieces[index - 1] = before[:-length] + label if length else before
        length, label = max((_overlap(secret, after), label) for secret, label in secrets.items())
        pieces[index] = label + after[length:] if length else after
    return _CUT.join(pieces)


def _overlap(first: str, second: str) -> int:
    """The length of the longest end of `first` that `second` starts with."""
    start = max(0, len(first) - len(second))
    while len(second) >= _SHORTEST_PIECE and (start := first.find(second[:_SHORTEST_PIECE], start)) >= 0:
        if second.startswith(first[start:]):
            return len(first) - start
        start += 1
    return 0
