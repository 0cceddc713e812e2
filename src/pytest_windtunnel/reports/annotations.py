"""The run as GitHub's annotations, which show each finding on its line of a pull request."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from urllib.parse import quote

from pytest_windtunnel.checks.shared.wording import count
from pytest_windtunnel.reports import terminal
from pytest_windtunnel.reports.rows import Row, one_for_each_cause

# GitHub shows this many of each level in a step.
_MOST_ANNOTATIONS = 10
_SPECIAL_IN_MESSAGE = re.compile("[%\r\n]")
_SPECIAL_IN_PROPERTY = re.compile("[%\r\n:,]")


def github_commands(rows: Sequence[Row]) -> Iterator[str]:
    """The lines to print: one for each cause that GitHub has room for, and one that counts the rest."""
    shown: Counter[str] = Counter()
    left_out = 0
    for row in one_for_each_cause(rows):
        if shown[row.level] < _MOST_ANNOTATIONS:
            shown[row.level] += 1
            yield _command(row)
        else:
            left_out += 1
    if left_out:
        yield f"::notice::{count(left_out, 'more finding')} had no room; see the step's summary."


def _command(row: Row) -> str:
    properties = []
    if row.path:
        properties.append(f"file={_escaped(terminal.printable(row.path), _SPECIAL_IN_PROPERTY)}")
        properties.append(f"line={row.line or 1}")
    properties.append(f"title={_escaped(row.check, _SPECIAL_IN_PROPERTY)}")
    message = "\n".join(part for part in (row.message, row.detail, row.fix) if part)
    return f"::{row.level} {','.join(properties)}::{_escaped(message, _SPECIAL_IN_MESSAGE)}"


def _escaped(text: str, special: re.Pattern[str]) -> str:
    return special.sub(lambda match: quote(match.group()), text)
