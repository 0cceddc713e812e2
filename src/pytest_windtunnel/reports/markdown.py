"""The run as Markdown, for GitHub's step summary and for a comment on a merge request."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable, Sequence
from itertools import accumulate, takewhile

from pytest_windtunnel.reports import terminal
from pytest_windtunnel.reports.rows import Row, by_cause, counts

# The characters that each part may take. GitHub refuses a comment of over 65,536.
_ROOM_FOR_TABLE, _ROOM_FOR_GRAPHS, _ROOM_FOR_LEFT_OUT = 30_000, 30_000, 4_000
_LONGEST_CELL = 300
_CHANGES_SHOWN = 10
_MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")
# A mention, a reference, an emoji or an address. No backslash stops these, and `@daily` would notify someone.
_LIVE = re.compile(r"((?:@[\w./-]*\w|[#!]\d+|:[a-z_]+:|(?:\b\w+://|\bwww\.)[^\s`|'\"]+)+)")


def page(rows: Sequence[Row], left_out: Sequence[str], accepted_breaks: int, *, finished: bool) -> str:
    blocks = [f"### Airflow Dags: {counts(rows)}"]
    if not finished:
        blocks.append("The run did not finish its checks, so findings may be missing.")
    if causes := by_cause(rows):
        head = "| Kind | Level | Place | Check | Finding | Fix |\n|---|---|---|---|---|---|\n"
        blocks.append(head + _as_many_as_fit(list(map(_table_row, causes)), _ROOM_FOR_TABLE, "finding"))
    if accepted_breaks:
        blocks.append(f"The baseline accepts {terminal.count(accepted_breaks, 'break')}.")
    if left_out:
        lines = [f"- File {text(line)}" for line in left_out]
        blocks += ["Not checked:", _as_many_as_fit(lines, _ROOM_FOR_LEFT_OUT, "file")]
    if graphs := [_changed_dag(row) for row in rows if row.graph]:
        blocks.append(_as_many_as_fit(graphs, _ROOM_FOR_GRAPHS, "changed Dag"))
    return "\n\n".join(block.strip("\n") for block in blocks) + "\n"


def _table_row(row: Row) -> str:
    place = f"{row.path}:{row.line}" if row.line else row.path
    cells = "habit" if row.is_habit else "break", row.level, place, row.check, row.message, row.fix
    return f"| {' | '.join(map(text, cells))} |"


def _changed_dag(row: Row) -> str:
    words: Iterable[str] = takewhile(lambda line: not line.startswith("--- "), row.detail.splitlines())
    changes = [f"- {text(line)}" for line in words]
    if len(changes) > _CHANGES_SHOWN:
        changes[_CHANGES_SHOWN:] = ["- and more"]
    return "\n".join([f"#### {text(row.message)}", "", *changes, "", "```mermaid", row.graph, "```", ""])


def _as_many_as_fit(parts: Sequence[str], room: int, noun: str) -> str:
    fitting = sum(size <= room for size in accumulate(len(part) + 1 for part in parts))
    more = terminal.count(len(parts) - fitting, f"more {noun}")
    return "\n".join(
        [*parts[:fitting], *([f"\n{more} had no room; `pytest -v` lists all."] if parts[fitting:] else [])]
    )


def text(words: str) -> str:
    """On one line, and with nothing that Markdown, HTML or the site would act on."""
    words = terminal.printable(" ".join(words.split()))
    words = words if len(words) <= _LONGEST_CELL else f"{words[:_LONGEST_CELL]}…"
    return "".join(
        f"`{piece}`" if index % 2 else html.escape(_MARKUP.sub(r"\\\g<0>", piece), quote=False)
        for index, piece in enumerate(_LIVE.split(words))
    )
