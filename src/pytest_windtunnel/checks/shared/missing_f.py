"""Finds `{name}` in what a task sends, where a string in Python lacks its `f`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from pytest_windtunnel.analysis.command_source import CommandSource
from pytest_windtunnel.analysis.sent_values import SentText
from pytest_windtunnel.analysis.values import Place
from pytest_windtunnel.parsing.parsed_file import ParsedFile

FIX = "Put an f before the string, and double any other braces in it."
_FORMAT_FIELD = re.compile(r"(?<![{$%@\\])\{(?P<name>[A-Za-z_]\w*)(\.\w+|\[['\"]?\w+['\"]?\])*\}(?!\})")


class Unfilled(NamedTuple):
    """A field such as `{table.name}`, the variable that it names, and the string that holds it."""

    braces: str
    name: str
    place: Place

    @property
    def problem(self) -> str:
        return f"holds {self.braces!r}, which Python did not fill in"


def unfilled_in(file: ParsedFile, text: str) -> Iterator[Unfilled]:
    written = text
    if isinstance(text, SentText) and text.path:
        return
    if isinstance(text, SentText) and text.template:
        written = text.template.text
    fields = {match[0]: match["name"] for match in _FORMAT_FIELD.finditer(text)}
    for braces, name in fields.items():
        if _is_filled_in_by_receiver(braces, name, text):
            continue
        place = file.shared(CommandSource).unformatted(braces, name, written)
        if place:
            yield Unfilled(braces, name, place)


def _is_filled_in_by_receiver(braces: str, name: str, text: str) -> bool:
    """Whether the braces are for `xargs -I`, or for Python code within the text."""
    if re.search(rf"-I\s*['\"]?{re.escape(braces)}", text):
        return True
    return re.search(rf"\bf['\"][^'\"]*{re.escape(braces)}|\.format\([^)]*\b{name}=", text) is not None
