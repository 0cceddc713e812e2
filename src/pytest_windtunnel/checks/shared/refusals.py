"""Whether a query or a command that its parser refuses here is refused in production too."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Protocol

from pytest_windtunnel.analysis.render_limits import GivenUp
from pytest_windtunnel.analysis.sent_values import SentText
from pytest_windtunnel.checks.shared import empty_values
from pytest_windtunnel.parsing.parsed_file import ParsedFile

_IN_ONE_BRANCH = "This is so when the template's condition, which only a run knows, holds. "
# Put where an empty value may stand.
_SOME_VALUE = " x "


class ParserStop(Protocol):
    """Where a parser stopped, and why."""

    @property
    def offset(self) -> int: ...

    @property
    def problem(self) -> str: ...


# It gives None for a text that it takes, and may raise `GivenUp`.
Parser = Callable[[str], ParserStop | None]


def doubt_about(file: ParsedFile, text: str, refusal: ParserStop, parse: Parser) -> str:
    """A sentence on why the refusal is likely and not sure, if so. It raises `GivenUp` if it is not even likely."""
    doubt = ""
    if isinstance(text, SentText) and not _is_refused_both_ways(text, refusal, parse):
        # Several conditions were all taken to hold, which they may never do in one run.
        if not text.has_one_condition:
            raise GivenUp("it depends on a condition that only a run knows")
        doubt = _IN_ONE_BRANCH
    if empty_values.may_have_caused(file, text, refusal.offset):
        if _is_mended_by_a_value(file, text, refusal, parse):
            raise GivenUp("it seems built from a value that is empty here")
        doubt += empty_values.ADVICE
    return doubt


def _is_refused_both_ways(text: SentText, refusal: ParserStop, parse: Parser) -> bool:
    """Whether the same fault is there when none of the template's conditions holds."""
    if text.other_text is None:
        return True
    other = parse(text.other_text)
    if other is None or other.problem != refusal.problem:
        return False
    return _words_around(text, refusal.offset) == _words_around(text.other_text, other.offset)


def _words_around(text: str, offset: int) -> list[str]:
    """The last word or sign before the offset, and the first after it."""
    before = re.findall(r"\w+|\S", text[:offset])
    after = re.findall(r"\w+|\S", text[offset:])
    return before[-1:] + after[:1]


def _is_mended_by_a_value(file: ParsedFile, text: str, refusal: ParserStop, parse: Parser) -> bool:
    """Whether the parser gets further with a value at one place where Python put something in, or at all of them."""
    joints = empty_values.joints_before(file, text, refusal.offset)
    for offsets in [*([joint] for joint in joints), joints]:
        filled = text
        for offset in reversed(offsets):
            filled = filled[:offset] + _SOME_VALUE + filled[offset:]
        later = parse(filled)
        if later is None or later.offset > refusal.offset + len(filled) - len(text):
            return True
    return False
