"""The sandbox's metadata database."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from pytest_windtunnel.settings import Settings


def database_url(settings: Settings, home: Path) -> str:
    return f"sqlite:///{home / 'airflow.db'}"


def on_airflow_import(sandbox: Any) -> None:
    pass


def stored_pools(sandbox: Any) -> dict[str, int]:
    return {}
