"""Read a JSON, YAML or .env file into a table that knows its lines. No message here quotes a value."""

from __future__ import annotations

import json
import re
from pathlib import Path

from pytest_windtunnel.sandbox.seeds.tables import Malformed, Table, require_mapping

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_JSON_COMMENT = re.compile(rf"(?P<string>{_STRING})|//.*|#.*|/\*[\s\S]*?\*/")
_JSON_TOKEN = re.compile(rf"(?P<key>{_STRING})(?=\s*:)|{_STRING}|[][{{}}\n]")
_QUOTED_VALUE = re.compile(r"""(?P<quote>["'])(?P<value>.*?)(?P=quote)(\s+#.*)?""")
_COMMENT = re.compile(r"\s+#.*")
_COMMENT_AFTER_JSON = re.compile(rf"(?P<string>{_STRING})|\s+#.*")
_SHELL_NAME = re.compile(r"^\s*(export\s+)?AIRFLOW_(VAR|CONN)_", re.MULTILINE)
_SHELL_LINE = re.compile(
    r"""
    [ \t]*
    (?:
        (?:export[ \t]+)? (?P<key>[^\s=#]+) [ \t]*
        (?:
            = [ \t]*
            (?: '(?P<single>[^']*)' | "(?P<double>(?:[^"\\]|\\[\s\S])*)" | (?!['"\ \t])(?P<bare>.*?) )
        )?
    )?
    (?: (?:^|(?<=[ \t'"])|[ \t]+) \#.* | [ \t]* )  # A comment, or nothing.
    (?:\n|\Z)
    """,
    re.VERBOSE | re.MULTILINE,
)
_SHELL_ESCAPE = re.compile(r'\\(?P<escaped>[n"\\$])')


def read_table(path: Path, *, as_written: bool = False) -> Table:
    """`as_written` keeps a YAML scalar such as 0123 or `no` as text, which is right for a password."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise Malformed(line, "is not UTF-8; save it as that") from None
    # The last part that names a format, so that .env.test and variables.json.example work.
    for part in reversed(path.name.lower().split(".")):
        if part == "env":
            return parse_env(text)
        if part == "json":
            return parse_json(text)
        if part in ("yaml", "yml"):
            # Only such a file pays for the import of PyYAML.
            from pytest_windtunnel.sandbox.seeds.yaml_format import parse_yaml

            return parse_yaml(text, as_written)
    raise Malformed(1, "has no known format; its name must end in .json, .yaml, .yml or .env")


def parse_json(text: str) -> Table:
    table = Table()
    text = _JSON_COMMENT.sub(_blank_unless_string, text)
    if not text.strip():
        return table
    try:
        data = json.loads(text)
    except json.JSONDecodeError as error:
        raise Malformed(error.lineno, f"is not valid JSON: {error.msg} (column {error.colno})") from None
    if data is not None:
        require_mapping(data)
        table.update(data)
        table.lines = _lines_of_outer_keys(text)
    return table


def _blank_unless_string(match: re.Match[str]) -> str:
    """A comment becomes spaces, so that lines and columns stay right."""
    return match["string"] or re.sub(".", " ", match[0])


def _lines_of_outer_keys(json_text: str) -> dict[str, int]:
    lines = {}
    line = 1
    depth = 0
    for token in _JSON_TOKEN.finditer(json_text):
        if token[0] == "\n":
            line += 1
        elif token[0] in ("[", "{"):
            depth += 1
        elif token[0] in ("]", "}"):
            depth -= 1
        elif token["key"] and depth == 1:
            lines[json.loads(token["key"])] = line
    return lines


def parse_env(text: str) -> Table:
    """Airflow's dialect, one `name=value` a line, unless the names are a shell's."""
    if _SHELL_NAME.search(text):
        return _parse_shell(text)
    table = Table()
    for number, line in enumerate(text.split("\n"), 1):
        key, equals, value = map(str.strip, line.partition("="))
        if key.startswith("#") or not line.strip():
            continue
        if not key or not equals:
            raise Malformed(number, "is not of the form name=value")
        if key in table:
            raise Malformed(number, f"repeats the name on line {table.line(key)}")
        table.add(key, _bare(value), number)
    return table


def _bare(value: str) -> str:
    """The value without the quotes around it and the comment after it."""
    quoted = _QUOTED_VALUE.fullmatch(value)
    if quoted:
        return quoted["value"]
    if value.startswith(("{", "[")):
        # A # within JSON's own strings starts no comment.
        return _COMMENT_AFTER_JSON.sub(lambda match: match["string"] or "", value)
    return _COMMENT.sub("", value)


def _parse_shell(text: str) -> Table:
    table = Table()
    table.is_environment = True
    position = 0
    number = 1
    while position < len(text):
        match = _SHELL_LINE.match(text, position)
        if not match:
            raise Malformed(number, "is not of the form NAME=value, or leaves a quote open")
        value = _shell_value(match)
        if value is not None:
            table.add(match["key"], value, number)
        elif _SHELL_NAME.match(match["key"] or ""):
            raise Malformed(number, "is not of the form NAME=value")
        position = match.end()
        number += match[0].count("\n")
    return table


def _shell_value(line: re.Match[str]) -> str | None:
    """None for a line that assigns nothing."""
    if line["double"] is not None:
        return _SHELL_ESCAPE.sub(lambda match: match["escaped"].replace("n", "\n"), line["double"])
    if line["single"] is not None:
        return line["single"]
    return line["bare"]
