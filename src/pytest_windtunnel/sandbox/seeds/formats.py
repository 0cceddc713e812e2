"""Read a JSON, YAML or .env file into a table that knows its lines. No message here quotes a value."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_JSON_COMMENT = re.compile(rf"({_STRING})|//.*|#.*|/\*[\s\S]*?\*/")
_JSON_TOKEN = re.compile(rf"({_STRING})(?=\s*:)|{_STRING}|[][{{}}\n]")
_SHELL_NAME = re.compile(r"^\s*(export\s+)?AIRFLOW_(VAR|CONN)_", re.MULTILINE)
_SHELL_LINE = re.compile(
    r"""[ \t]*(?:(?:export[ \t]+)?(?P<key>[^\s=#]+)[ \t]*(?:=[ \t]*
        (?:'(?P<single>[^']*)' | "(?P<double>(?:[^"\\]|\\[\s\S])*)" | (?!['"\ \t])(?P<bare>.*?))
    )?)?(?:(?:^|(?<=[ \t'"])|[ \t]+)\#.*|[ \t]*)(?:\n|\Z)""",
    re.VERBOSE | re.MULTILINE,
)


class Malformed(Exception):
    def __init__(self, line: int, reason: str) -> None:
        super().__init__(f"{line}: {reason}")


class Table(dict[Any, Any]):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.lines: dict[Any, int] = {}
        # Whether the keys are names of environment variables.
        self.is_environment = False

    def line(self, key: object) -> int:
        return self.lines.get(key, 1)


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
            return parse_yaml(text, as_written)
    raise Malformed(1, "has no known format; its name must end in .json, .yaml, .yml or .env")


def parse_json(text: str) -> Table:
    text = _JSON_COMMENT.sub(lambda match: match[1] or re.sub(".", " ", match[0]), text)
    try:
        data = json.loads(text) if text.strip() else None
    except json.JSONDecodeError as error:
        raise Malformed(error.lineno, f"is not valid JSON: {error.msg} (column {error.colno})") from None
    table = _table(Table(data) if isinstance(data, dict) else data)
    line, depth = 1, 0
    for token in _JSON_TOKEN.finditer(text):
        line += token[0] == "\n"
        depth += (token[0] in "[{") - (token[0] in "]}")
        if token[1] and depth == 1:
            table.lines[json.loads(token[1])] = line
    return table


def parse_yaml(text: str, as_written: bool = False) -> Table:
    import yaml

    class Loader(yaml.SafeLoader):
        pass

    def mapping(loader: Any, node: Any) -> Table:
        loader.flatten_mapping(node)
        table = Table()
        for key, value in node.value:
            name = loader.construct_scalar(key)
            table.lines[name] = key.start_mark.line + 1
            try:
                table[name] = loader.construct_object(value, deep=True)
            except (ValueError, KeyError, IndexError):
                raise Malformed(
                    table.line(name), "has a value that YAML cannot read; put it in quotes"
                ) from None
        return table

    def scalar(loader: Any, node: Any) -> Any:
        value = yaml.SafeLoader.yaml_constructors[node.tag](loader, node)
        return value if json.dumps(value) == node.value.lower() else node.value

    Loader.add_constructor("tag:yaml.org,2002:map", mapping)
    for tag in ("timestamp", "value"):
        Loader.add_constructor(f"tag:yaml.org,2002:{tag}", Loader.construct_scalar)
    for tag in ("bool", "int", "float") if as_written else ():
        Loader.add_constructor(f"tag:yaml.org,2002:{tag}", scalar)
    try:
        return _table(yaml.load(text, Loader))
    except (yaml.YAMLError, ValueError, KeyError) as error:
        # PyYAML's own words quote the file.
        mark = getattr(error, "problem_mark", None)
        line = mark.line if mark else text.count("\n", 0, getattr(error, "position", 0))
        start = getattr(error, "context_mark", None)
        since = f", in what begins on line {start.line + 1}" if start and start.line != line else ""
        raise Malformed(line + 1, f"is not valid YAML{since}; check the indentation and the quotes") from None


def _table(data: Any) -> Table:
    if data is not None and not isinstance(data, Table):
        raise Malformed(1, "must hold a mapping by name, as Airflow's export commands write it")
    return Table() if data is None else data


def parse_env(text: str) -> Table:
    """Airflow's dialect, one `name=value` a line, unless the names are a shell's."""
    if _SHELL_NAME.search(text):
        return _parse_shell(text)
    table = Table()
    for number, line in enumerate(text.split("\n"), 1):
        key, equals, value = (part.strip() for part in line.partition("="))
        if key.startswith("#") or not line.strip():
            continue
        if not (key and equals):
            raise Malformed(number, "is not of the form name=value")
        if key in table:
            raise Malformed(number, f"repeats the name on line {table.line(key)}")
        table[key], table.lines[key] = _bare(value), number
    return table


def _bare(value: str) -> str:
    """Without the quotes around it and the comment after it."""
    if quoted := re.fullmatch(r"""(["'])(.*?)\1(\s+#.*)?""", value):
        return quoted[2]
    # A # within JSON's own strings starts no comment.
    strings = f"({_STRING})" if value.startswith(("{", "[")) else "(^)"
    return re.sub(rf"{strings}|\s+#.*", lambda match: match[1] or "", value)


def _parse_shell(text: str) -> Table:
    table = Table()
    table.is_environment = True
    position, number = 0, 1
    while position < len(text):
        match = _SHELL_LINE.match(text, position)
        if not match:
            raise Malformed(number, "is not of the form NAME=value, or leaves a quote open")
        if match["double"] is not None:
            table[match["key"]] = re.sub(r'\\([n"\\$])', lambda m: m[1].replace("n", "\n"), match["double"])
        elif match["single"] is not None or match["bare"] is not None:
            table[match["key"]] = match["single"] or match["bare"] or ""
        elif _SHELL_NAME.match(match["key"] or ""):
            raise Malformed(number, "is not of the form NAME=value")
        table.lines[match["key"]] = number
        position, number = match.end(), number + match[0].count("\n")
    return table
