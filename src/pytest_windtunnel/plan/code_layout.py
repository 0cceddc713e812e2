"""Lays out the one-line statements of `ast.unparse` so that a diff by lines points at what changed."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import pairwise

STRING = re.compile(r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\"""")
_PIECE = re.compile(rf"{STRING.pattern}|[(\[{{]|[)\]}}]|, ")
_ESCAPE = re.compile(r"\\(.)")
_UNESCAPED = {"n": "\n", "'": "'", '"': '"'}
_SPACES = {"n": " ", "t": " "}
_LONGEST_LINE = 100
# A shorter string with a line break in it is a separator or a message, and no query.
_LONGEST_PLAIN_STRING = 60


def laid_out(code: str) -> str:
    lines = [part for line in code.split("\n") for part in _broken_up(line)]
    return STRING.sub(_on_its_own_lines, "\n".join(lines))


def without_spacing(code: str) -> str:
    """The code, with one space for each run of spaces, tabs and line breaks in its strings."""
    return STRING.sub(_without_spacing, code)


def _without_spacing(string: re.Match[str]) -> str:
    text = _ESCAPE.sub(lambda escape: _SPACES.get(escape[1], escape[0]), string[0][1:-1])
    return repr(" ".join(text.split()))


def _on_its_own_lines(string: re.Match[str]) -> str:
    text = string[0][1:-1]
    if len(text) <= _LONGEST_PLAIN_STRING or "\\n" not in text:
        return string[0]
    text = _ESCAPE.sub(lambda escape: _UNESCAPED.get(escape[1], escape[0]), text)
    return f'"""{text}"""'


def _broken_up(line: str) -> Iterator[str]:
    """A long line with each member of its longest pair of brackets on a line of its own."""
    cuts = []
    if len(line) > _LONGEST_LINE:
        cuts = max(_brackets_in(line), key=lambda cuts: cuts[-1] - cuts[0], default=[])
    if not cuts or cuts[0] == cuts[-1]:
        yield line
        return
    indent = line[: len(line) - len(line.lstrip())]
    yield line[: cuts[0]]
    members = [line[start:end].removesuffix(", ") for start, end in pairwise(cuts)]
    if len(members) > 1:
        # The last too, so that one more member is one more line.
        members = [f"{member}," for member in members]
    for member in members:
        yield from _broken_up(f"{indent}    {member}")
    yield indent + line[cuts[-1] :]


def _brackets_in(line: str) -> Iterator[list[int]]:
    """For each outermost pair: the positions at which its members start, and that of the closing bracket."""
    depth = 0
    cuts: list[int] = []
    for piece in _PIECE.finditer(line):
        if piece[0] in "([{":
            depth += 1
            if depth == 1:
                cuts = [piece.end()]
        elif piece[0] in ")]}" and depth:
            depth -= 1
            if depth == 0:
                yield [*cuts, piece.start()]
        elif piece[0] == ", " and depth == 1:
            cuts.append(piece.end())
