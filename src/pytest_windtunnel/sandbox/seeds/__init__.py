"""Variables, Connections and pools from the team's export files.

`reader` goes through the files. `formats` and `yaml_format` read one into `tables`, `astro` recasts the Astro CLI's,
and `entries` checks each value. This package may use the rest of the sandbox only to log lookups.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pytest_windtunnel.sandbox.secret_lookups import LookupLog
from pytest_windtunnel.settings import Settings

PREFIXES = {"variable": "AIRFLOW_VAR_", "connection": "AIRFLOW_CONN_"}


def variable_for(kind: str, key: str) -> str:
    """The environment variable that sets a "variable" or a "connection"."""
    return PREFIXES[kind] + key.upper()


class SeededValues(dict[str, str]):
    """The Variables or the Connections of the export files. Each read is logged, so that its value can be masked.

    An entry that is named like an environment variable answers to its key in any case, as in Airflow.
    """

    def __init__(self, kind: str, lookups: LookupLog) -> None:
        super().__init__()
        self.prefix = PREFIXES[kind]
        self._kind = kind
        self._lookups = lookups

    def __getitem__(self, key: str) -> str:
        value = super().__getitem__(key)
        self._lookups.note(self._kind, key, value)
        return value

    def __missing__(self, key: str) -> str:
        value = super().get(self.prefix + str(key).upper())
        if value is None:
            raise KeyError(key)
        return value

    def __contains__(self, key: object) -> bool:
        return self.get(key) is not None

    def get(self, key: Any, default: Any = None) -> Any:
        try:
            return self[key]
        except KeyError:
            return default


@dataclass(frozen=True, repr=False)
class Seeds:
    """All that the export files hold."""

    variables: Mapping[str, str] = field(default_factory=dict)
    # Each a URI or JSON text, as in AIRFLOW_CONN_*.
    connections: Mapping[str, str] = field(default_factory=dict)
    # -1 slots means no limit.
    pools: Mapping[str, int] = field(default_factory=dict)


def read_seeds(settings: Settings, lookups: LookupLog | None = None) -> Seeds:
    """`lookups` is told of each value that is read."""
    files = (settings.astro_files, settings.variables_files, settings.connections_files, settings.pools_files)
    if not any(files):
        return Seeds()
    from pytest_windtunnel.sandbox.seeds.reader import read_files

    lookups = lookups or LookupLog()
    variables = SeededValues("variable", lookups)
    connections = SeededValues("connection", lookups)
    pools: dict[str, int] = {}
    read_files(settings, {"Variable": variables, "Connection": connections, "pool": pools})
    return Seeds(variables, connections, pools)
