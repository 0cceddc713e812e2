"""How two texts differ, told so that the difference is never the part that is cut off."""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterable

# Stands for the unchanged lines between two changes.
GAP = "  …"
_CONTEXT_LINES = 2
_CONTEXT_CHARACTERS = 30
_LONGEST_LINE = 200


def changed_lines(before: str, after: str) -> tuple[str, ...]:
    """The lines that went, with `- `, and those that came, with `+ `, among a few that stayed."""
    old = before.splitlines()
    new = after.splitlines()
    lines: list[str] = []
    for hunk in difflib.SequenceMatcher(None, old, new).get_grouped_opcodes(_CONTEXT_LINES):
        if lines:
            lines.append(GAP)
        pieces = [
            (tag, old[start:end], new[new_start:new_end]) for tag, start, end, new_start, new_end in hunk
        ]
        margin = _margin_of(line for _, went, came in pieces for line in (*went, *came))
        for tag, went, came in pieces:
            went = [line[margin:] for line in went]
            if tag == "equal":
                lines += [f"  {_cut(line)}" for line in went if line.strip()]
            else:
                lines += _replacement(went, [line[margin:] for line in came])
    return tuple(line.rstrip() for line in lines)


def _margin_of(lines: Iterable[str]) -> int:
    """How far all the lines are indented."""
    return min((len(line) - len(line.lstrip()) for line in lines if line.strip()), default=0)


def _replacement(went: list[str], came: list[str]) -> list[str]:
    for index in range(min(len(went), len(came))):
        # A space at the end can matter: after a backslash, it ends a shell's command.
        if went[index].rstrip() == came[index].rstrip():
            went[index] = _with_visible_end(went[index])
            came[index] = _with_visible_end(came[index])
        went[index], came[index] = around_difference(went[index], came[index], _LONGEST_LINE)
    return [*(f"- {line}" for line in went), *(f"+ {line}" for line in came)]


def _with_visible_end(line: str) -> str:
    return line.rstrip().ljust(len(line), "␣")


def _cut(line: str) -> str:
    if len(line) > _LONGEST_LINE:
        return f"{line[:_LONGEST_LINE]}…"
    return line


def around_difference(before: str, after: str, longest: int) -> tuple[str, str]:
    """The two texts. If one is longer than `longest`, both lose most of the beginning and the end that they share."""
    if max(len(before), len(after)) <= longest:
        return before, after
    start = len(os.path.commonprefix([before, after]))
    end = len(os.path.commonprefix([before[start:][::-1], after[start:][::-1]]))
    return _middle(before, start, end), _middle(after, start, end)


def _middle(text: str, shared_start: int, shared_end: int) -> str:
    if shared_end > _CONTEXT_CHARACTERS:
        text = f"{text[: _CONTEXT_CHARACTERS - shared_end]}…"
    if shared_start > _CONTEXT_CHARACTERS:
        text = f"…{text[shared_start - _CONTEXT_CHARACTERS :]}"
    return text
