"""Read every export file that the settings name. A later file overrides an earlier one."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pytest

from pytest_windtunnel.sandbox.seeds import astro, entries
from pytest_windtunnel.sandbox.seeds.formats import Malformed, Table, read_table
from pytest_windtunnel.settings import OPTIONS, Settings

_KINDS = {
    "astro_files": None,
    "variables_files": "Variable",
    "connections_files": "Connection",
    "pools_files": "pool",
}
_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "Variable": entries.variable,
    "Connection": entries.connection,
    "pool": entries.pool,
}


def read_files(settings: Settings, into: Mapping[str, dict[str, Any]]) -> None:
    for option, kind in _KINDS.items():
        for path in getattr(settings, option):
            name = f"{OPTIONS[option].key}: {str(path).removeprefix(os.path.join(settings.root, ''))}"
            try:
                for section, table in _tables(path, kind).items():
                    _add(section, table, into[section])
            except OSError as error:
                raise pytest.UsageError(f"{name} cannot be read: {error.strerror}") from None
            except RecursionError:
                raise pytest.UsageError(f"{name}:1: is nested too deeply") from None
            except Malformed as error:
                raise pytest.UsageError(f"{name}:{error}") from None


def _tables(path: Path, kind: str | None) -> dict[str, Table]:
    table = read_table(path, as_written=kind != "Variable")
    if kind is None:
        return astro.split(table)
    if isinstance(inner := table.get("airflow"), Table) and len(table) == 1:
        sections = inner.keys() & {"variables", "connections", "pools"}
        if any(isinstance(inner[section], list) for section in sections):
            raise Malformed(table.line("airflow"), "is Astro's format; name it in airflow_astro_files")
    return {kind: table}


def _add(kind: str, table: Table, values: dict[str, Any]) -> None:
    prefix = getattr(values, "prefix", None)
    for key, value in table.items():
        if table.is_environment and not (prefix and key.startswith(prefix)):
            continue
        try:
            converted = _CONVERTERS[kind](value)
        except entries.Invalid as error:
            # In a broken .env file, what looks like a name may be the start of a secret.
            entry = (
                f"{kind} {key!r}"
                if key.replace("-", "_").replace(".", "_").isidentifier()
                else f"this {kind}"
            )
            raise Malformed(table.line(key), f"{entry} {error}") from None
        if table.is_environment:
            for earlier in [name for name in values if f"{prefix}{name.upper()}" == key]:
                del values[earlier]
        values[key] = converted
