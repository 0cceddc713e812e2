"""No Variable or Connection is looked up while a file is imported."""

import json
import re
from collections.abc import Iterator

from pytest_windtunnel.checks.finding import Finding
from pytest_windtunnel.corpus.records import DagCorpus, SecretsLookup
from pytest_windtunnel.settings import Settings

_LOOKUP = re.compile(
    r"airflow\..*(Variable\.(get|get_variable_from_secrets)|Connection\.get|Hook(\(\))?\.get_connection)"
    r"|.*\.get_connection_from_secrets"
)
_VARIABLE_FIX = 'Read it inside the task, or use "{{{{ var.value{} }}}}" in a templated field.'
_CONNECTION_FIX = 'Get it inside the task, or use "{{{{ conn{}.host }}}}" in a templated field.'


def find(corpus: DagCorpus, settings: Settings) -> Iterator[Finding]:
    for record in corpus.survey.files:
        intercepted = {(each.location, each.kind, each.key): each for each in record.lookups}
        yield from map(_intercepted, intercepted.values())
        places = {
            (at.path, at.line) for location, _, _ in intercepted for at in (location, location.via) if at
        }
        # The source also shows lookups on a branch that this parse did not take, or after an error.
        for call in record.observations:
            if call.kind == "call" and call.topic == "source" and _LOOKUP.fullmatch(call.data["name"]):
                lines = range(call.location.line or 0, call.data["last_line"] + 1)
                if not any((call.location.path, line) in places for line in lines):
                    fix = _VARIABLE_FIX if "Variable" in call.data["name"] else _CONNECTION_FIX
                    yield Finding(
                        call.location, f"{call.quotes[0]} runs on every parse", fix.format(".<name>")
                    )


def _intercepted(lookup: SecretsLookup) -> Finding:
    key = json.dumps(lookup.key, ensure_ascii=False)
    is_variable = lookup.kind == "variable"
    access = f".{lookup.key}" if lookup.key.isidentifier() else f".get({lookup.key!r})"
    return Finding(
        lookup.location,
        f"{'Variable.get' if is_variable else 'get_connection'}({key}) runs on every parse",
        (_VARIABLE_FIX if is_variable else _CONNECTION_FIX).format(access),
        cause=f"{lookup.kind} {key}",
    )
