"""`# windtunnel: ignore[check]` comments, and the findings that they cover."""

from __future__ import annotations

import ast
import io
import re
import tokenize
from collections import defaultdict
from collections.abc import Iterator
from importlib.util import decode_source
from pathlib import Path
from typing import NamedTuple

from pytest_windtunnel.parsing.records import Finding, Location
from pytest_windtunnel.parsing.user_code import parse_source

_IGNORE = re.compile(r"#\s*windtunnel:\s*ignore\s*\[([^]]*)\]")
# In place of a line's number, for a comment at the top of the file.
WHOLE_FILE = 0


class Comments:
    """The ignore comments of the user's files. Each file is read when a finding first leads to it."""

    def __init__(self) -> None:
        self._files: dict[str, dict[int, set[str]]] = {}

    def cover(self, finding: Finding) -> bool:
        """Whether a comment names the finding's check, at its place or at the place in a helper that it leads to."""
        # An item such as `dag-params[small]` is ignored by the name before the bracket.
        check, _, _ = finding.check.partition("[")
        for place in (finding.location, finding.location.via):
            if place and _short_name(check) in self._ignored_at(place):
                return True
        return False

    def _ignored_at(self, place: Location) -> set[str]:
        if place.path not in self._files:
            self._files[place.path] = _read(Path(place.path))
        by_line = self._files[place.path]
        return by_line.get(WHOLE_FILE, set()) | by_line.get(place.line or WHOLE_FILE, set())


class _Comment(NamedTuple):
    text: str
    # The lines whose findings it covers.
    lines: set[int]


def _short_name(check: str) -> str:
    return check.removeprefix("test_")


def _read(path: Path) -> dict[int, set[str]]:
    try:
        data = path.read_bytes()
        if b"windtunnel:" not in data:
            return {}
        return names_by_line(decode_source(data), python=path.suffix == ".py")
    except (OSError, SyntaxError, ValueError, tokenize.TokenError):
        # A folder, a member of a zip, or a file that does not compile, which is a finding of its own.
        return {}


def names_by_line(text: str, *, python: bool = True) -> dict[int, set[str]]:
    """The checks that the comments of this text ignore, by the number of each line that they cover."""
    comments = _other_comments(text)
    if python:
        comments = _python_comments(text)
    covered: dict[int, set[str]] = defaultdict(set)
    for comment in comments:
        for listed in _IGNORE.findall(comment.text):
            names = {_short_name(name) for name in re.findall(r"[\w-]+", listed)}
            for line in comment.lines:
                covered[line].update(names)
    return dict(covered)


def _other_comments(text: str) -> Iterator[_Comment]:
    """Each line of a file such as YAML, where a comment covers its own line."""
    is_at_top = True
    for number, line in enumerate(text.split("\n"), start=1):
        if _holds_code(line):
            is_at_top = False
        if is_at_top:
            yield _Comment(line, {WHOLE_FILE})
        else:
            yield _Comment(line, {number})


def _python_comments(text: str) -> Iterator[_Comment]:
    tree = parse_source(text)
    first_code_line = _first_code_line(tree)
    lines = text.split("\n")
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        if token.type != tokenize.COMMENT or not _IGNORE.search(token.string):
            continue
        number, _ = token.start
        if first_code_line is None or number < first_code_line:
            yield _Comment(token.string, {WHOLE_FILE})
            continue
        # A comment that stands alone is about the code below it.
        while number < len(lines) and not _holds_code(lines[number - 1]):
            number += 1
        yield _Comment(token.string, {number, *_openings(tree, number)})


def _holds_code(line: str) -> bool:
    text = line.strip()
    return bool(text) and not text.startswith("#")


def _first_code_line(tree: ast.Module) -> int | None:
    """The line of the module's first statement after its docstring."""
    statements = tree.body
    if ast.get_docstring(tree) is not None:
        statements = statements[1:]
    if not statements:
        return None
    return min(_starts(statements[0]))


def _openings(tree: ast.AST, line: int) -> Iterator[int]:
    """The first lines of the calls and the statement that `line` is part of, where findings are placed."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call | ast.stmt) and min(_starts(node)) <= line <= _last_own_line(node):
            yield from _starts(node)


def _last_own_line(node: ast.Call | ast.stmt) -> int:
    """The last line of a call or a simple statement, and of a block the last line before its body."""
    body = getattr(node, "body", None)
    if isinstance(node, ast.Match):
        body = [case.pattern for case in node.cases]
    if not body:
        return node.end_lineno or node.lineno
    return max(node.lineno, min(_starts(body[0])) - 1)


def _starts(node: ast.stmt | ast.expr) -> list[int]:
    """The line of the node itself, and that of each of its decorators."""
    decorators = getattr(node, "decorator_list", ())
    return [node.lineno, *(decorator.lineno for decorator in decorators)]
