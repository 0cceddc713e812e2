"""`# windtunnel: ignore[check]` comments."""

from __future__ import annotations

import ast
import io
import re
import tokenize
from collections import defaultdict
from collections.abc import Iterator
from importlib.util import decode_source
from pathlib import Path

from pytest_windtunnel.parsing.records import Finding
from pytest_windtunnel.parsing.user_code import parse_source

_COMMENT = re.compile(r"#\s*windtunnel:\s*ignore\s*\[([^]]*)\]")
WHOLE_FILE = 0


class Comments:
    def __init__(self) -> None:
        self._files: dict[str, dict[int, set[str]]] = {}

    def cover(self, finding: Finding) -> bool:
        """A comment counts at the finding's place, and at the place in a helper that it leads to."""
        name = _short(finding.check.partition("[")[0])
        for place in filter(None, (finding.location, finding.location.via)):
            if place.path not in self._files:
                self._files[place.path] = _read(Path(place.path))
            if any(name in self._files[place.path].get(line, ()) for line in (WHOLE_FILE, place.line or 0)):
                return True
        return False


def _short(name: str) -> str:
    return name.removeprefix("test_")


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
    covered: dict[int, set[str]] = defaultdict(set)
    for comment, lines in _python_comments(text) if python else _other_comments(text):
        for names in _COMMENT.findall(comment):
            for line in lines:
                covered[line].update(map(_short, re.findall(r"[\w-]+", names)))
    return dict(covered)


def _other_comments(text: str) -> Iterator[tuple[str, set[int]]]:
    top = True
    for number, line in enumerate(text.split("\n"), 1):
        top = top and line.strip()[:1] in ("", "#")
        yield line, {WHOLE_FILE if top else number}


def _python_comments(text: str) -> Iterator[tuple[str, set[int]]]:
    tree = parse_source(text)
    code = tree.body[ast.get_docstring(tree) is not None :]
    first = min(_starts(code[0])) if code else len(text) + 1
    lines = text.split("\n")
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        if token.type != tokenize.COMMENT or not _COMMENT.search(token.string):
            continue
        line = token.start[0]
        if line < first:
            yield token.string, {WHOLE_FILE}
            continue
        # A comment that stands alone is about the code below it.
        while line < len(lines) and lines[line - 1].strip()[:1] in ("", "#"):
            line += 1
        yield token.string, {line, *_openings(tree, line)}


def _openings(tree: ast.AST, line: int) -> Iterator[int]:
    """The first lines of the calls and the statement that `line` is part of, where findings are placed."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call | ast.stmt):
            body = getattr(node, "body", None) or [case.pattern for case in getattr(node, "cases", ())]
            last = max(node.lineno, min(_starts(body[0])) - 1) if body else node.end_lineno or node.lineno
            if min(_starts(node)) <= line <= last:
                yield from _starts(node)


def _starts(node: ast.stmt | ast.expr) -> list[int]:
    return [node.lineno, *(decorator.lineno for decorator in getattr(node, "decorator_list", ()))]
