"""The Astro CLI's airflow_settings.yaml, recast as the three tables that Airflow exports."""

from __future__ import annotations

import json
from collections.abc import Callable
from urllib.parse import urlencode

from pytest_windtunnel.sandbox.seeds.tables import Malformed, Table

_CONNECTION_FIELDS = ("host", "schema", "login", "password", "port", "extra")


def split(settings: Table) -> dict[str, Table]:
    root = settings.get("airflow") or Table()
    is_another_file = bool(settings) and "airflow" not in settings
    if is_another_file or not isinstance(root, Table):
        reason = "needs the key `airflow`, with variables, connections and pools"
        raise Malformed(settings.line("airflow"), reason)
    return {
        "Variable": _section(root, "variables", "variable_name", _variable),
        "Connection": _section(root, "connections", "conn_id", _connection),
        "pool": _section(root, "pools", "pool_name", _pool),
    }


def _section(root: Table, section: str, name_field: str, value_of: Callable[[Table], object]) -> Table:
    entries = root.get(section) or []
    if not isinstance(entries, list) or not all(isinstance(entry, Table | None) for entry in entries):
        raise Malformed(root.line(section), f"`{section}` must be a list of entries, each with {name_field}")
    table = Table()
    for entry in filter(None, entries):
        if name_field not in entry:
            raise Malformed(min(entry.lines.values()), f"this entry of `{section}` lacks {name_field}")
        # The CLI passes over blank entries, which a new project is full of.
        if _is_blank(entry[name_field]):
            continue
        value = value_of(entry)
        if not _is_blank(value):
            table.add(str(entry[name_field]), value, entry.line(name_field))
    return table


def _is_blank(value: object) -> bool:
    return value is None or value == ""


def _variable(entry: Table) -> object:
    return entry.get("variable_value")


def _pool(entry: Table) -> object:
    return entry.get("pool_slot") or None


def _connection(entry: Table) -> object:
    """Its fields, or else its URI."""
    fields = {}
    for name in _CONNECTION_FIELDS:
        value = entry.get(f"conn_{name}")
        if not _is_blank(value):
            fields[name] = value
    # The CLI's export writes 0 for no port.
    if fields.get("port") == 0:
        del fields["port"]
    if entry.get("conn_type"):
        return {"conn_type": entry["conn_type"], **fields}
    uri = entry.get("conn_uri")
    if isinstance(uri, str) and uri and fields.get("extra"):
        return _with_extra(uri, fields["extra"])
    return uri


def _with_extra(uri: str, extra: object) -> str:
    """The CLI passes both on, and Airflow puts the extra in the place of the URI's query."""
    if not isinstance(extra, str):
        extra = json.dumps(extra, default=str)
    address = uri.partition("?")[0]
    return f"{address}?{urlencode({'__extra__': extra})}"
