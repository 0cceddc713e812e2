"""Workflow commands and the step summary."""

from __future__ import annotations

import html
import re
from collections.abc import Iterator, Sequence
from urllib.parse import quote

from pytest_windtunnel.collect.reports.row import Row
from pytest_windtunnel.collect.text import count, printable

# GitHub shows far fewer annotations than this, and drops a whole summary that is over 1 MiB.
_MOST_ANNOTATIONS = 100
_MOST_ROWS = 200
_LONGEST_CELL = 300
_MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")


def commands(rows: Sequence[Row]) -> Iterator[str]:
    for row in rows[:_MOST_ANNOTATIONS]:
        place = {"file": printable(row.path), "line": row.line or 1} if row.path else {}
        properties = ",".join(
            f"{name}={_escaped(str(value), ':,')}" for name, value in {**place, "title": row.check}.items()
        )
        message = "\n".join(filter(None, (row.message, row.detail, row.fix)))
        yield f"::{row.level} {properties}::{_escaped(message)}"
    if len(rows) > _MOST_ANNOTATIONS:
        yield f"::notice::{count(len(rows) - _MOST_ANNOTATIONS, 'more finding')} had no room; pytest -v lists all."


def _escaped(text: str, more: str = "") -> str:
    return re.sub(f"[%\r\n{more}]", lambda match: quote(match[0]), text)


def table(rows: Sequence[Row]) -> str:
    errors = sum(row.level == "error" for row in rows)
    lines = ["", f"### Airflow Dags: {count(errors, 'error')}, {count(len(rows) - errors, 'warning')}", ""]
    if rows:
        lines += ["| Level | Place | Check | Finding | Fix |", "|---|---|---|---|---|"]
    for row in rows[:_MOST_ROWS]:
        place = f"{row.path}:{row.line}" if row.line else row.path
        lines.append(f"| {' | '.join(map(_cell, (row.level, place, row.check, row.message, row.fix)))} |")
    if len(rows) > _MOST_ROWS:
        lines += ["", f"{count(len(rows) - _MOST_ROWS, 'more finding')} had no room; `pytest -v` lists all."]
    return "\n".join(lines) + "\n"


def _cell(text: str) -> str:
    text = printable(" ".join(text.split()))
    text = text if len(text) <= _LONGEST_CELL else f"{text[:_LONGEST_CELL]}…"
    return html.escape(_MARKUP.sub(r"\\\g<0>", text), quote=False)
