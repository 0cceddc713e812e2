"""Creating Airflow's tables. Run as a script, it creates them in the configured database."""

from __future__ import annotations

import sys
from pathlib import Path

import airflow
import sqlalchemy
from airflow.configuration import conf

from pytest_windtunnel.compat.version import AIRFLOW

# Every option that decides the tables or their first rows.
_OPTIONS = (
    ("core", "auth_manager"),
    ("core", "default_pool_task_slot_count"),
    ("database", "external_db_managers"),
    ("database", "sql_engine_collation_for_ids"),
    ("logging", "log_filename_template"),
)


def environment() -> dict[str, str]:
    """The user's options that matter, as variables for a process that has no others."""
    values = {(section, key): conf.get(section, key, fallback="") for section, key in _OPTIONS}
    return {f"AIRFLOW__{s}__{k}".upper(): value for (s, k), value in values.items() if value}


def ingredients() -> list[str]:
    """Everything that decides what a new database holds."""
    import importlib.util

    # Providers bring tables of their own. Folder names are far quicker to read than metadata.
    packages = {p.name for entry in sys.path for p in Path(entry).glob("apache_airflow*-info")}
    migrations = Path(airflow.__file__).parent.glob("migrations/versions/*.py")
    found = [airflow.__version__, sqlalchemy.__version__, *sorted(packages)]
    found += sorted(path.name for path in migrations)
    found += [f"{name}={value}" for name, value in environment().items()]
    for manager in conf.get("database", "external_db_managers", fallback="").split(","):
        if manager.strip() and not manager.strip().startswith("airflow."):
            spec = importlib.util.find_spec(manager.strip().rpartition(".")[0])
            found.append(Path(spec.origin).read_text("utf-8") if spec and spec.origin else "")
    return found


def _create() -> None:
    from airflow.utils.db import initdb

    # As `airflow db migrate`, which adds no sample Connections.
    initdb(**({} if AIRFLOW >= (3, 0) else {"load_connections": False}))


if __name__ == "__main__":
    _create()
