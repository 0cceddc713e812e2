"""The run as Markdown, for GitHub's step summary and for a comment on a merge request."""

from __future__ import annotations

import html
import re
from collections.abc import Sequence

from pytest_windtunnel.checks.shared.wording import count
from pytest_windtunnel.plan.outline import Plan, PlanItem
from pytest_windtunnel.reports import plan_text, terminal
from pytest_windtunnel.reports.rows import Row, counts, one_for_each_cause

# The characters that each part may take. GitHub refuses a comment of over 65,536.
_ROOM_FOR_ALL = 64_000
_ROOM_FOR_TABLE = 30_000
_ROOM_FOR_GRAPHS = 30_000
_ROOM_FOR_LEFT_OUT = 4_000
_LONGEST_CELL = 300
_LONGEST_SENTENCE = 2_000
_CHANGES_SHOWN = 10
# GitHub is slow to draw many charts, and then gives up.
_MOST_CHARTS = 10
_TABLE_HEAD = "| Kind | Level | Place | Check | Finding | Fix |\n|---|---|---|---|---|---|\n"
_MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")
# A mention, a reference, an emoji or an address. No backslash stops these, and `@daily` would notify someone.
_LIVE = re.compile(r"(?:@[\w./-]*\w|[#!]\d+|:[a-z_]+:|(?:\b\w+://|\bwww\.)[^\s`|'\"]+)+")


def page(
    rows: Sequence[Row],
    left_out: Sequence[str],
    accepted_breaks: int,
    plan: Plan | None = None,
    *,
    finished: bool,
) -> str:
    """The whole report. `left_out` has a line for each file that was not checked."""
    room_for_table = _ROOM_FOR_TABLE
    room_for_graphs = _ROOM_FOR_GRAPHS
    if plan:
        room_for_table //= 2
        room_for_graphs //= 4
    blocks = [f"### Airflow Dags: {counts(rows)}"]
    if not finished:
        blocks.append("The run did not finish its checks, so findings may be missing.")
    table_rows = [_table_row(row) for row in one_for_each_cause(rows)]
    if table_rows:
        blocks.append(_TABLE_HEAD + _as_many_as_fit(table_rows, room_for_table, "finding"))
    if accepted_breaks:
        blocks.append(f"The baseline accepts {count(accepted_breaks, 'break')}.")
    if left_out:
        bullets = [f"- File {text(line)}" for line in left_out]
        blocks.append("Not checked:")
        blocks.append(_as_many_as_fit(bullets, _ROOM_FOR_LEFT_OUT, "file"))
    graphs = [_changed_dag(row) for row in rows if row.graph]
    if graphs:
        blocks.append(_as_many_as_fit(graphs, room_for_graphs, "changed Dag"))
    if plan:
        blocks += _plan_blocks(plan, _ROOM_FOR_ALL - sum(map(len, blocks)))
    return "\n\n".join(block.strip("\n") for block in blocks) + "\n"


def _table_row(row: Row) -> str:
    kind = "break"
    if row.is_habit:
        kind = "habit"
    place = row.path
    if row.line:
        place += f":{row.line}"
    cells = [text(cell) for cell in (kind, row.level, place, row.check, row.message, row.fix)]
    return f"| {' | '.join(cells)} |"


def _changed_dag(row: Row) -> str:
    """A section for a Dag that differs from its snapshot: the changes in words, and then the chart."""
    changes = []
    for line in row.detail.splitlines():
        # Here the words end, and the diff begins.
        if line.startswith("--- "):
            break
        # The lines of a long value are left to the terminal.
        if not line.startswith(" "):
            changes.append(f"- {text(line)}")
    if len(changes) > _CHANGES_SHOWN:
        changes[_CHANGES_SHOWN:] = ["- and more"]
    heading = f"#### {text(row.message)}"
    return "\n".join([heading, "", *changes, "", "```mermaid", row.graph, "```", ""])


def _plan_blocks(plan: Plan, room: int) -> list[str]:
    """The consequences and the caveats get their room first, then the Dags in turn, and last the charts."""
    sections = [plan_text.shortened(section) for section in plan.sections]
    texts: dict[int, str] = {}
    for index, section in sorted(enumerate(sections), key=lambda entry: not entry[1].is_essential):
        heading = f"#### {text(section.title)}\n\n"
        if room > len(heading) + _LONGEST_SENTENCE:
            items = [_plan_item(item) for item in section.items]
            texts[index] = heading + _as_many_as_fit(items, room // 2, "item")
            room -= len(texts[index]) + 2
    with_charts = [index for index in sorted(texts) if sections[index].graph]
    for index in with_charts[:_MOST_CHARTS]:
        chart = f"\n\n```mermaid\n{sections[index].graph}\n```"
        if len(chart) < room:
            texts[index] += chart
            room -= len(chart)
    blocks = [f"### {text(plan_text.title_of(plan))}", *(texts[index] for index in sorted(texts))]
    if len(texts) < len(sections):
        blocks.append(f"{count(len(sections) - len(texts), 'more Dag')} had no room; the job's log has all.")
    return [*blocks, f"**{text(plan.last_line)}**"]


def _plan_item(item: PlanItem) -> str:
    lines = [f"- {_at_start_of_line(item.sentence)}"]
    lines += [f"  - {_at_start_of_line(note)}" for note in item.notes]
    if item.diff:
        diff = [terminal.printable(line) for line in item.diff]
        # Longer than any run of backticks in the diff, so that none can close it.
        fence = "```" + max(re.findall("`+", "\n".join(diff)), key=len, default="")
        lines += ["", *(f"  {line}" for line in (f"{fence}diff", *diff, fence)), ""]
    return "\n".join(lines)


def _at_start_of_line(words: str) -> str:
    """A path may start with what would make a heading or a list there."""
    return re.sub(r"^(\d*)([#+=-]|(?<=\d)[.)](?= ))", r"\1\\\2", text(words, _LONGEST_SENTENCE))


def _as_many_as_fit(parts: Sequence[str], room: int, noun: str) -> str:
    """The first parts, one below the other, and a count of those that had no room."""
    lines: list[str] = []
    for part in parts:
        room -= len(part) + 1
        if room < 0:
            more = count(len(parts) - len(lines), f"more {noun}")
            lines.append(f"\n{more} had no room; `pytest -v` lists all.")
            break
        lines.append(part)
    return "\n".join(lines)


def text(words: str, longest: int = _LONGEST_CELL) -> str:
    """The words on one line, with nothing in them that Markdown, HTML or the site would act on."""
    words = terminal.printable(" ".join(words.split()))
    if len(words) > longest:
        words = f"{words[:longest]}…"
    pieces = []
    position = 0
    for live in _LIVE.finditer(words):
        pieces.append(_without_markup(words[position : live.start()]))
        pieces.append(f"`{live.group()}`")
        position = live.end()
    pieces.append(_without_markup(words[position:]))
    return "".join(pieces)


def _without_markup(words: str) -> str:
    return html.escape(_MARKUP.sub(r"\\\g<0>", words), quote=False)
