"""No Variable or Connection is looked up while a file is imported."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace

from pytest_windtunnel.analysis.at_import import ImportCall, own_calls
from pytest_windtunnel.analysis.parse_time_uses import parse_time_use
from pytest_windtunnel.analysis.syntax import lines_of
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.records import Finding, Location, SecretsLookup

# The dotted name of a function that looks a key up.
_LOOKUP = re.compile(
    r"airflow\..*(Variable\.(get|get_variable_from_secrets)|Connection\.get|Hook(\(\))?\.get_connection)"
    r"|.*\.get_connection_from_secrets"
)


def check_file(file: ParsedFile) -> Iterator[Finding]:
    made = {(lookup.location, lookup.kind, lookup.key): lookup for lookup in file.lookups.seen}
    lines_with_lookup = set()
    for lookup in made.values():
        lines_with_lookup.add(Location(lookup.location.path, lookup.location.line))
        if lookup.location.via:
            lines_with_lookup.add(lookup.location.via)
        if not lookup.by_library:
            yield _with_followable_fix(file, _lookup_that_ran(lookup))
    # The source also shows the lookups on a branch that this parse did not take, or after an error.
    for call in own_calls(file):
        if _LOOKUP.fullmatch(call.name):
            lines = [Location(call.place.path, line) for line in lines_of(call.node)]
            if lines_with_lookup.isdisjoint(lines):
                yield _with_followable_fix(file, _lookup_in_source(call))


def _lookup_that_ran(lookup: SecretsLookup) -> Finding:
    is_variable = lookup.kind == "variable"
    function = "get_connection"
    if is_variable:
        function = "Variable.get"
    quoted_key = json.dumps(lookup.key, ensure_ascii=False)
    return Finding(
        lookup.location,
        f"{function}({quoted_key}) runs on every parse",
        _fix(lookup.key, is_variable=is_variable),
        cause=f"{lookup.kind} {quoted_key}",
        subject=(lookup.key,),
        subject_at_helper=(lookup.key,),
    )


def _lookup_in_source(call: ImportCall) -> Finding:
    key = str(call.literal or call.spelling)
    return Finding(
        Location(call.place.path, call.place.line),
        f"{call.text} runs on every parse",
        _fix(call.literal, is_variable="Variable" in call.name),
        subject=(key,),
        subject_at_helper=(key,),
    )


def _with_followable_fix(file: ParsedFile, finding: Finding) -> Finding:
    """The finding, with other advice if neither a task nor a template could stand in for the lookup."""
    use = parse_time_use(file, finding.location)
    if not use:
        return finding
    fix = (
        f"It decides {use}, which Airflow needs as it parses. "
        "Take it from an environment variable, or from a file that is deployed with the Dags."
    )
    return replace(finding, fix=fix)


def _fix(key: object, *, is_variable: bool) -> str:
    access = _access_in_template(key)
    if is_variable:
        return 'Read it inside the task, or use "{{ var.value' + access + ' }}" in a templated field.'
    return 'Get it inside the task, or use "{{ conn' + access + '.host }}" in a templated field.'


def _access_in_template(key: object) -> str:
    if not isinstance(key, str):
        return ".<name>"
    if key.isidentifier():
        return f".{key}"
    return f".get({key!r})"
