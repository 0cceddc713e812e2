"""Read every export file that the settings name. A later file overrides an earlier one."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pytest

from pytest_windtunnel.sandbox.seeds import astro, entries
from pytest_windtunnel.sandbox.seeds.formats import read_table
from pytest_windtunnel.sandbox.seeds.tables import Malformed, Table
from pytest_windtunnel.settings import OPTIONS, Settings

# What has been read so far: for "Variable", "Connection" and "pool", the values by key.
Collected = Mapping[str, dict[str, Any]]

# The kind of entry in each option's files, in the order of reading. Astro's file has all three.
_KINDS = {
    "astro_files": None,
    "variables_files": "Variable",
    "connections_files": "Connection",
    "pools_files": "pool",
}
_CONVERTERS: dict[str, Callable[[object], object]] = {
    "Variable": entries.variable,
    "Connection": entries.connection,
    "pool": entries.pool,
}


def read_files(settings: Settings, into: Collected) -> None:
    root = os.path.join(settings.root, "")
    for option, kind in _KINDS.items():
        for path in getattr(settings, option):
            shown_as = f"{OPTIONS[option].key}: {str(path).removeprefix(root)}"
            _read_file(path, kind, into, shown_as)


def _read_file(path: Path, kind: str | None, into: Collected, shown_as: str) -> None:
    try:
        for kind_of_table, table in _tables(path, kind).items():
            _add(kind_of_table, table, into[kind_of_table])
    except OSError as error:
        raise pytest.UsageError(f"{shown_as} cannot be read: {error.strerror}") from None
    except RecursionError:
        raise pytest.UsageError(f"{shown_as}:1: is nested too deeply") from None
    except Malformed as error:
        raise pytest.UsageError(f"{shown_as}:{error}") from None


def _tables(path: Path, kind: str | None) -> dict[str, Table]:
    table = read_table(path, as_written=kind != "Variable")
    if kind is None:
        return astro.split(table)
    if _is_astros_format(table):
        raise Malformed(table.line("airflow"), "is Astro's format; name it in airflow_astro_files")
    return {kind: table}


def _is_astros_format(table: Table) -> bool:
    inner = table.get("airflow")
    if len(table) != 1 or not isinstance(inner, Table):
        return False
    return any(isinstance(inner.get(section), list) for section in ("variables", "connections", "pools"))


def _add(kind: str, table: Table, values: dict[str, Any]) -> None:
    # No environment variable sets a pool.
    prefix = getattr(values, "prefix", None)
    for key in table:
        if not table.is_environment:
            values[key] = _converted(kind, table, key)
        elif prefix and key.startswith(prefix):
            value = _converted(kind, table, key)
            # The variable overrides an earlier entry, whichever case that is in.
            for earlier in list(values):
                if prefix + earlier.upper() == key:
                    del values[earlier]
            values[key] = value


def _converted(kind: str, table: Table, key: str) -> object:
    try:
        return _CONVERTERS[kind](table[key])
    except entries.Invalid as error:
        raise Malformed(table.line(key), f"{_entry_name(kind, key)} {error}") from None


def _entry_name(kind: str, key: str) -> str:
    """In a broken .env file, what stands in a name's place may be the start of a secret."""
    if key.replace("-", "_").replace(".", "_").isidentifier():
        return f"{kind} {key!r}"
    return f"this {kind}"
