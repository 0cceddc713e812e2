"""The Astro CLI's airflow_settings.yaml, recast as the three tables that Airflow exports."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any
from urllib.parse import urlencode

from pytest_windtunnel.sandbox.seeds.formats import Malformed, Table


def split(settings: Table) -> dict[str, Table]:
    root = settings.get("airflow") or Table()
    if (settings and "airflow" not in settings) or not isinstance(root, Table):
        raise Malformed(
            settings.line("airflow"), "needs the key `airflow`, with variables, connections and pools"
        )
    return {
        "Variable": _section(root, "variables", "variable_name", lambda entry: entry.get("variable_value")),
        "Connection": _section(root, "connections", "conn_id", _connection),
        "pool": _section(root, "pools", "pool_name", lambda entry: entry.get("pool_slot") or None),
    }


def _section(root: Table, section: str, name: str, value_of: Callable[[Table], Any]) -> Table:
    entries = root.get(section) or []
    if not isinstance(entries, list) or not all(isinstance(entry, Table | None) for entry in entries):
        raise Malformed(root.line(section), f"`{section}` must be a list of entries, each with {name}")
    table = Table()
    for entry in filter(None, entries):
        if name not in entry:
            raise Malformed(min(entry.lines.values()), f"this entry of `{section}` lacks {name}")
        # The CLI passes over blank entries, which a new project is full of.
        if entry[name] not in (None, "") and (value := value_of(entry)) not in (None, ""):
            table[str(entry[name])], table.lines[str(entry[name])] = value, entry.line(name)
    return table


def _connection(entry: Table) -> Any:
    names = ("host", "schema", "login", "password", "port", "extra")
    fields = {
        name: entry.get(f"conn_{name}") for name in names if entry.get(f"conn_{name}") not in (None, "")
    }
    # Its export writes 0 for no port.
    if fields.get("port") == 0:
        del fields["port"]
    if entry.get("conn_type"):
        return {"conn_type": entry["conn_type"], **fields}
    uri, extra = entry.get("conn_uri"), fields.get("extra")
    if not (isinstance(uri, str) and uri and extra):
        return uri
    # The CLI passes both on, and Airflow puts the extra in the place of the URI's query.
    text = extra if isinstance(extra, str) else json.dumps(extra, default=str)
    return f"{uri.partition('?')[0]}?{urlencode({'__extra__': text})}"
