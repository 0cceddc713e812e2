"""Variables, Connections and pools from the team's export files."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from pytest_windtunnel.settings import Settings


@dataclass(frozen=True, repr=False)
class Seeds:
    variables: Mapping[str, str] = field(default_factory=dict)
    # Each a URI or JSON text, as in AIRFLOW_CONN_*.
    connections: Mapping[str, str] = field(default_factory=dict)
    pools: Mapping[str, int] = field(default_factory=dict)


def read_seeds(settings: Settings) -> Seeds:
    return Seeds()
