"""No Variable or Connection is looked up while a file is imported."""

import json
import re
from collections.abc import Iterator

from pytest_windtunnel.analysis.at_import import own_calls
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.records import Finding, Location, SecretsLookup

_LOOKUP = re.compile(
    r"airflow\..*(Variable\.(get|get_variable_from_secrets)|Connection\.get|Hook(\(\))?\.get_connection)"
    r"|.*\.get_connection_from_secrets"
)
_VARIABLE_FIX = 'Read it inside the task, or use "{{{{ var.value{} }}}}" in a templated field.'
_CONNECTION_FIX = 'Get it inside the task, or use "{{{{ conn{}.host }}}}" in a templated field.'


def check_file(file: ParsedFile) -> Iterator[Finding]:
    intercepted = {(lookup.location, lookup.kind, lookup.key): lookup for lookup in file.lookups.seen}
    yield from (_intercepted(lookup) for lookup in intercepted.values() if not lookup.by_library)
    places = {(at.path, at.line) for location, _, _ in intercepted for at in (location, location.via) if at}
    # The source also shows lookups on a branch that this parse did not take, or after an error.
    for call in own_calls(file):
        path, first = call.places[0]
        lines = range(first, (call.node.end_lineno or first) + 1)
        if _LOOKUP.fullmatch(call.name) and not any((path, line) in places for line in lines):
            fix = _VARIABLE_FIX if "Variable" in call.name else _CONNECTION_FIX
            message, about = f"{call.text} runs on every parse", call.literal or call.spelling
            access = _access(call.literal) if isinstance(call.literal, str) else ".<name>"
            yield Finding(Location(path, first), message, fix.format(access), subject=(about,))


def _access(key: str) -> str:
    return f".{key}" if key.isidentifier() else f".get({key!r})"


def _intercepted(lookup: SecretsLookup) -> Finding:
    key = json.dumps(lookup.key, ensure_ascii=False)
    is_variable = lookup.kind == "variable"
    return Finding(
        lookup.location,
        f"{'Variable.get' if is_variable else 'get_connection'}({key}) runs on every parse",
        (_VARIABLE_FIX if is_variable else _CONNECTION_FIX).format(_access(lookup.key)),
        cause=f"{lookup.kind} {key}",
        subject=(lookup.key,),
    )
