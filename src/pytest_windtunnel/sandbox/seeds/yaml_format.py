"""Read a YAML export file into a table. No message here quotes a value."""

from __future__ import annotations

import json

import yaml

from pytest_windtunnel.sandbox.seeds.tables import Malformed, Table, require_mapping

_YAML_TAG = "tag:yaml.org,2002:"


class _TableLoader(yaml.SafeLoader):
    """Makes a table of each mapping, and leaves dates as text."""

    def construct_table(self, node: yaml.MappingNode) -> Table:
        self.flatten_mapping(node)
        table = Table()
        for key, value in node.value:
            name = str(self.construct_scalar(key))
            line = key.start_mark.line + 1
            try:
                table.add(name, self.construct_object(value, deep=True), line)
            except (ValueError, KeyError, IndexError):
                raise Malformed(line, "has a value that YAML cannot read; put it in quotes") from None
        return table


class _LiteralLoader(_TableLoader):
    """Also leaves a number or a flag as text, unless JSON would spell it the same way."""

    def construct_as_written(self, node: yaml.ScalarNode) -> object:
        value = yaml.SafeLoader.yaml_constructors[node.tag](self, node)
        if json.dumps(value) == node.value.lower():
            return value
        return node.value


_TableLoader.add_constructor(f"{_YAML_TAG}map", _TableLoader.construct_table)
for _tag in ("timestamp", "value"):
    _TableLoader.add_constructor(_YAML_TAG + _tag, _TableLoader.construct_scalar)
for _tag in ("bool", "int", "float"):
    _LiteralLoader.add_constructor(_YAML_TAG + _tag, _LiteralLoader.construct_as_written)


def parse_yaml(text: str, as_written: bool = False) -> Table:
    loader = _TableLoader
    if as_written:
        loader = _LiteralLoader
    try:
        data = yaml.load(text, loader)
    except (yaml.YAMLError, ValueError, KeyError) as error:
        raise _yaml_problem(error, text) from None
    if data is None:
        return Table()
    require_mapping(data)
    return data


def _yaml_problem(error: Exception, text: str) -> Malformed:
    """The error in words of our own, since PyYAML's quote the file."""
    problem = getattr(error, "problem_mark", None)
    if problem:
        line = problem.line + 1
    else:
        line = text.count("\n", 0, getattr(error, "position", 0)) + 1
    since = ""
    context = getattr(error, "context_mark", None)
    if context and context.line + 1 != line:
        since = f", in what begins on line {context.line + 1}"
    return Malformed(line, f"is not valid YAML{since}; check the indentation and the quotes")
