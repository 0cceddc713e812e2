"""Reads a query, a command or a template: what it is without comments and layout, and which files it names."""

from __future__ import annotations

import re
import textwrap

from pytest_windtunnel.parsing.masking import LABEL

# Quoted text, a hint for the planner, a comment, or any other word or sign.
_SQL_TOKEN = re.compile(
    r"""'(?:[^'\\]|\\.)*'|"[^"]*"|`[^`]*`|\$(\w*)\$.*?\$\1\$|/\*[+!].*?\*/|(?P<comment>--[^\n]*|/\*.*?\*/)|\w+|[<>=!|:]+|\S""",
    re.DOTALL,
)
_QUOTED_OR_MARK = re.compile(
    rf"""--[^\n]*|'(?:[^'\\«]|\\.|«[^»]*»)*'|"[^"]*"|`[^`]*`|(?P<mark>«[^»]*»|{LABEL.pattern}|<environment \w+>)"""
)
_FILE_NAME = re.compile(r"(?:(?<![\w}»>.-])[\w.-]+/)?(?<![\w.-])[\w-]+(?:\.[\w-]+)+(?![\w/-])")
_JINJA_COMMENT = re.compile(r"\{#.*?#\}", re.DOTALL)
_JINJA_TAG = re.compile(r"\{\{.*?\}\}|\{%.*?%\}", re.DOTALL)
_QUOTED_OR_SPACE = re.compile(r"""('[^']*'|"[^"]*")|\s+""")
_SHELL_PIECE = re.compile(
    r"""'[^']*'|"(?:[^"\\]|\\.)*"|\\.|(?P<comment>(?<!\S)#(?!!)[^\n]*)|\n|[^\s'"\\]+|\S""", re.DOTALL
)


def essence(text: str, kind: str) -> object:
    """A value that is equal for two texts that do the same. `kind` is that of a `RenderedField`."""
    if kind == "sql":
        return [token[0] for token in _SQL_TOKEN.finditer(text) if not token["comment"]]
    if kind == "command":
        return _essence_of_command(text)
    return text


def _essence_of_command(text: str) -> object:
    # The text of a here-document is data.
    if "<<" in text:
        return textwrap.dedent(text).strip()
    lines: list[list[str]] = [[]]
    end = 0
    for piece in _SHELL_PIECE.finditer(text):
        if piece[0] == "\n":
            lines.append([])
        elif piece["comment"] or piece[0] == "\\\n":
            continue
        elif lines[-1] and piece.start() == end:
            lines[-1][-1] += piece[0]
        else:
            lines[-1].append(piece[0])
        end = piece.end()
    return [words for words in lines if words]


def file_names_in(text: str) -> tuple[str, ...]:
    """The words that look like a file's name, each with the folder before it if that is spelt out."""
    return tuple(dict.fromkeys(_FILE_NAME.findall(text)))


def as_plain_sql(text: str) -> str:
    """The query with a name in place of each `«var.value.schema»` or label that stands outside quotes."""
    return _QUOTED_OR_MARK.sub(_as_name, text)


def _as_name(match: re.Match[str]) -> str:
    if not match["mark"]:
        return match[0]
    return "_".join(re.findall(r"\w+", match["mark"]))


def essence_of_template(value: object, kind: str) -> object:
    """The same for a field as it is written, which may hold its texts in lists and dicts."""
    if isinstance(value, dict):
        return {key: essence_of_template(member, kind) for key, member in value.items()}
    if isinstance(value, list):
        return [essence_of_template(member, kind) for member in value]
    if not isinstance(value, str):
        return value
    text = _JINJA_COMMENT.sub("", value)
    text = _JINJA_TAG.sub(lambda tag: _QUOTED_OR_SPACE.sub(_in_single_quotes, tag[0]), text)
    return essence(text, kind)


def _in_single_quotes(match: re.Match[str]) -> str:
    if match[1]:
        return f"'{match[1][1:-1]}'"
    return ""
