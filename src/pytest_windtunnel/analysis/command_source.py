"""What the Python source shows of how a command was put together."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from pytest_windtunnel.analysis.values import Place
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.user_code import read_source, shared_tree

# Two string literals that are joined, by `+` or by standing side by side, with no space at the seam.
_SEAM = re.compile(r"""(?<=[\w}/*])["'](?:[\s+]|\\\n|#[^\n]*\n)+[rRfF]{0,2}["'](?P<head>[\w-][^\s"'{\\]*)""")
# A word, in which a template or a field of an f-string may have spaces.
_WORD = re.compile(r"""(?:\{[^{}]*\}|[^\s"'])+""")
_FLAG = re.compile(r"--?[A-Za-z]")
_LONG_FLAG = re.compile(r"--[A-Za-z]")
_LONGEST_UNBROKEN = 40
_SCOPES = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


@dataclass(frozen=True)
class Seam:
    """A place where two string literals are joined with no space between."""

    # The last word of the first literal, and the first word of the second.
    tail: str
    head: str
    place: Place
    # Whether a `+` joins them, so that no comma can be missing.
    is_sum: bool

    def is_whole_member(self, member: str) -> bool:
        """Whether it makes this member of a list from two words, which is too short to have been broken up."""
        if member != self.tail + self.head or len(member) > _LONGEST_UNBROKEN or self.is_sum:
            return False
        # A flag of one letter takes its value with or without a space.
        return self.tail[-1].isalnum() and not _FLAG.fullmatch(self.tail)

    def stands_in(self, command: str) -> bool:
        """Whether the rendered command has the joined word."""
        # What precedes the last brace was a template, or a field of an f-string.
        written = re.escape(self.tail.rpartition("}")[2]) or r"\w"
        return re.search(written + re.escape(self.head), command) is not None


class CommandSource:
    """The user's modules that a Dag file imported. Use it through `file.shared`."""

    def __init__(self, file: ParsedFile) -> None:
        self._paths = [path for path in file.sources if path.endswith(".py")]

    @cached_property
    def _texts(self) -> dict[str, str]:
        return {
            path: read_source(path).decode(errors="replace").replace("\r\n", "\n") for path in self._paths
        }

    def seams_in(self, command: str, *, is_member: bool) -> list[Seam]:
        """The seams that lack a space in this command, or a comma in this member of a list."""
        found = []
        for seam in self._seams:
            lacks_space = _needs_space(seam.tail, seam.head) and seam.stands_in(command)
            if lacks_space or (is_member and seam.is_whole_member(command)):
                found.append(seam)
        return found

    @cached_property
    def _seams(self) -> list[Seam]:
        seams = []
        for path, text in self._texts.items():
            for match in _SEAM.finditer(text):
                line_start = text.rfind("\n", 0, match.start()) + 1
                tail = _last_word(text[line_start : match.start()])
                line = text.count("\n", 0, match.start()) + 1
                seams.append(Seam(tail, match["head"], Place(path, line), is_sum="+" in match[0]))
        return seams

    def unformatted(self, field: str, name: str, command: str) -> Place | None:
        """The plain string of the command that holds a field such as `{name}`, where Python has a variable so named."""
        for path, text in self._texts.items():
            if field not in text:
                continue
            for string, variables in _plain_strings(shared_tree(read_source(path)), frozenset()):
                value = str(string.value)
                if name in variables and field in value and value.strip() in command:
                    return Place(path, string.lineno)
        return None


def _needs_space(tail: str, head: str) -> bool:
    """Whether two pieces are two words. A path or a name may well be broken across lines."""
    if _LONG_FLAG.match(head):
        return True
    if not _FLAG.match(tail) or tail.endswith(("/", "_")) or re.match(r"[\d_]", head):
        return False
    # A flag of one letter takes its value with or without a space.
    return not _FLAG.fullmatch(tail) or head.startswith("-")


def _last_word(text: str) -> str:
    return _WORD.findall(text)[-1]


def _plain_strings(node: ast.AST, outer: frozenset[str]) -> Iterator[tuple[ast.Constant, frozenset[str]]]:
    """Each string that is no f-string, with the variables that an f-string in its place could read."""
    variables = outer
    if isinstance(node, ast.Module | _SCOPES):
        variables = outer.union(_variables_of(node))
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Constant) and isinstance(child.value, str):
            yield child, variables
        elif not isinstance(child, ast.JoinedStr):
            yield from _plain_strings(child, variables)


def _variables_of(scope: ast.AST) -> Iterator[str]:
    """The names that a module or a function assigns, takes as arguments, or imports as constants."""
    for child in ast.iter_child_nodes(scope):
        if isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store):
            yield child.id
        elif isinstance(child, ast.arg):
            yield child.arg
        elif isinstance(child, ast.alias) and (child.asname or child.name).isupper():
            yield child.asname or child.name
        elif not isinstance(child, _SCOPES | ast.ClassDef):
            yield from _variables_of(child)
