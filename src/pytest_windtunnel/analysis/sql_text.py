"""Parses a query that has holes in it: bind parameters, and values that only a run knows.

A hole may become a name, a list, a clause or nothing. If the parser stops at one, each other filling is tried, and if
none gets it further, the query is given up. Only a fault that lies clear of every hole is the query's own.
"""

from __future__ import annotations

import bisect
import re
from dataclasses import dataclass, replace
from itertools import islice

from pytest_windtunnel.analysis.render_limits import GivenUp
from pytest_windtunnel.analysis.sql_grammars import Grammar, SqlRefusal
from pytest_windtunnel.analysis.stand_ins import UNKNOWN_WORD

_FILLINGS = ("x", "1", "'x'", "(select 1)", "", "select 1", "select 1;", "x as (select 1)")
# A wrong filling may pass for something else, such as an alias, until this many words later.
_REACH_OF_HOLE = 3
_MOST_PARSES = 200
_DEPENDS_ON_RUN = "it depends on a value that only a run knows"

_QUOTED = r"""--[^\n]*|/\*.*?\*/|'[^']*'|"[^"]*"|`[^`]*`|(?P<dollars>\$\w*\$).*?(?P=dollars)"""
# The first is a placeholder's list of one member, as Python writes a tuple.
_UNKNOWN = rf"\('{UNKNOWN_WORD.pattern}',\)|{UNKNOWN_WORD.pattern}"
_PARAMETER = r"""%\(\w+\)s|%s\b|(?<![\w:\])"]):[a-z_]\w*"""
# These are parameters only if the task gives values. Postgres has an operator `?`.
_POSSIBLE_PARAMETER = r"(?<![\w:\]\[)]):\d+|\?(?![|&])"
_QUOTED_OR_HOLE = re.compile(
    f"{_QUOTED}|(?P<unknown>{_UNKNOWN})|(?P<parameter>{_PARAMETER})|(?P<possible>{_POSSIBLE_PARAMETER})",
    re.DOTALL | re.IGNORECASE,
)
_WORD = re.compile(r"""\w+|'[^']*'|"[^"]*"|\S""")
_BEFORE_NAME_OR_VALUE = re.compile(r"([._]|([=<>]|\b(from|join|into|update|table|limit))\s*)$", re.IGNORECASE)
_COMMENT = re.compile(r"--[^\n]*|/\*.*?\*/", re.DOTALL)


@dataclass
class _Hole:
    """A part of the query, by its offsets there."""

    start: int
    end: int
    # Whether only a run knows what goes there. A bind parameter is always one value.
    is_unknown: bool
    filling: str = _FILLINGS[0]


def refusal_of(text: str, grammar: Grammar, *, has_parameters: bool) -> SqlRefusal | None:
    """Where the grammar refuses the query, whatever its holes become. It raises `GivenUp` if that cannot be told."""
    if has_parameters:
        # The driver makes one of these. The length stays, and so do the offsets.
        text = text.replace("%%", "% ")
    return _Filler(text, grammar, _holes_in(text, has_parameters)).refusal()


def word_at(text: str, offset: int) -> str:
    """The word, the quoted text or the sign that starts there. It is empty at the end of the query."""
    match = _WORD.search(text, offset)
    if match:
        return match[0]
    return ""


def _holes_in(text: str, has_parameters: bool) -> list[_Hole]:
    holes = []
    for match in _QUOTED_OR_HOLE.finditer(text):
        if match["unknown"] or match["parameter"] or (has_parameters and match["possible"]):
            holes.append(_Hole(match.start(), match.end(), is_unknown=bool(match["unknown"])))
    return holes


class _Filler:
    """Parses one query until its holes have fillings that the grammar takes."""

    def __init__(self, text: str, grammar: Grammar, holes: list[_Hole]) -> None:
        self._text = text
        self._grammar = grammar
        self._holes = holes
        self._parses = 0

    def refusal(self) -> SqlRefusal | None:
        refusal = self._parse()
        while refusal:
            near = [hole for hole in self._around(refusal) if self._may_have_caused(hole, refusal)]
            if near:
                refusal = self._get_past(near, refusal)
            elif self._may_be_mended_from_afar(refusal):
                raise GivenUp(_DEPENDS_ON_RUN)
            else:
                return refusal
        return None

    def _around(self, refusal: SqlRefusal) -> list[_Hole]:
        """The few holes on each side of it."""
        index = bisect.bisect(self._holes, refusal.offset, key=lambda hole: hole.start)
        return self._holes[max(0, index - _REACH_OF_HOLE - 1) : index + _REACH_OF_HOLE + 1]

    def _get_past(self, near: list[_Hole], refusal: SqlRefusal) -> SqlRefusal | None:
        """Gives one of the holes the filling that gets the parser furthest, and returns where that stops."""
        best = None
        furthest = refusal
        for hole in reversed(near):
            before = hole.filling
            for filling in _FILLINGS:
                hole.filling = filling
                later = self._parse()
                if later is None:
                    return None
                if later.offset > furthest.offset:
                    best = (hole, filling)
                    furthest = later
            hole.filling = before
        if best is None:
            raise GivenUp(_DEPENDS_ON_RUN)
        hole, hole.filling = best
        return furthest

    def _may_have_caused(self, hole: _Hole, refusal: SqlRefusal) -> bool:
        if refusal.offset >= hole.start:
            reach = 1
            if hole.is_unknown:
                reach = _REACH_OF_HOLE
            return _has_fewer_words(self._text[hole.end : refusal.offset], reach)
        # The parser names the start of a word, of which the hole may be a part. sqlglot may name an earlier word.
        between = self._text[refusal.offset : hole.start]
        if self._grammar.is_exact:
            return re.fullmatch(r"[\w.]*", between) is not None
        return _has_fewer_words(between, _REACH_OF_HOLE + 1)

    def _may_be_mended_from_afar(self, refusal: SqlRefusal) -> bool:
        free = [hole for hole in self._holes if hole.is_unknown and not self._is_a_name_or_value(hole)]
        # It may open or close a bracket.
        if word_at(self._text, refusal.offset) in ("", "(", ")"):
            return bool(free)
        if self._grammar.is_exact:
            return False
        # sqlglot tries other readings of a statement, and may stop anywhere in it.
        for hole in free:
            start, end = sorted([hole.start, refusal.offset])
            if ";" not in self._text[start:end]:
                return True
        return False

    def _is_a_name_or_value(self, hole: _Hole) -> bool:
        """Whether its neighbours show that the hole is no clause."""
        before = self._text[max(0, hole.start - 100) : hole.start]
        return self._text.startswith(".", hole.end) or _BEFORE_NAME_OR_VALUE.search(before) is not None

    def _parse(self) -> SqlRefusal | None:
        """What the grammar says of the query as it is filled now, with an offset in the query itself."""
        self._parses += 1
        if self._parses > _MOST_PARSES:
            raise GivenUp("too much of it is known only to a run")
        pieces = []
        done = 0
        for hole in self._holes:
            pieces += [self._text[done : hole.start], hole.filling]
            done = hole.end
        refusal = self._grammar.refusal("".join([*pieces, self._text[done:]]))
        if refusal is None:
            return None
        return replace(refusal, offset=self._offset_in_query(refusal.offset))

    def _offset_in_query(self, offset: int) -> int:
        for hole in self._holes:
            if offset < hole.start:
                break
            if offset < hole.start + len(hole.filling):
                return hole.start
            offset += hole.end - hole.start - len(hole.filling)
        return offset


def _has_fewer_words(text: str, count: int) -> bool:
    words = _WORD.finditer(_COMMENT.sub(" ", text))
    return len(list(islice(words, count))) < count
