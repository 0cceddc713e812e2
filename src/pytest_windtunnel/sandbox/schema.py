"""Having Airflow create its tables. Run as a script, this creates them in the configured database."""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import sqlalchemy

from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.version import AIRFLOW
from pytest_windtunnel.errors import WindtunnelError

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
    variables = {}
    for section, key in _OPTIONS:
        value = names.conf.get(section, key, fallback="")
        if value:
            variables[f"AIRFLOW__{section}__{key}".upper()] = value
    return variables


def ingredients() -> list[str]:
    """Everything that decides what a new database holds."""
    migrations = Path(names.package.__file__).parent.glob("migrations/versions/*.py")
    found = [names.package.__version__, sqlalchemy.__version__, *_airflow_distributions()]
    found += sorted(path.name for path in migrations)
    found += [f"{name}={value}" for name, value in environment().items()]
    managers = names.conf.get("database", "external_db_managers", fallback="")
    for manager in map(str.strip, managers.split(",")):
        if manager and not manager.startswith("airflow."):
            found.append(_source_of_class(manager))
    return found


def _airflow_distributions() -> list[str]:
    """Providers bring tables of their own. The names of folders are far quicker to read than metadata."""
    found: set[str] = set()
    for entry in sys.path:
        found.update(path.name for path in Path(entry).glob("apache_airflow*-info"))
    return sorted(found)


def _source_of_class(dotted: str) -> str:
    """The text of the module that a class is in."""
    spec = importlib.util.find_spec(dotted.rpartition(".")[0])
    if not spec or not spec.origin:
        return ""
    return Path(spec.origin).read_text("utf-8")


def create_tables(url: str, scratch: Path, secret: str | None = None) -> None:
    """Creates the tables in another process, which sees only the options that the template is keyed by.

    Creating them here would also reconfigure logging and set alarms in the middle of a test.
    """
    __tracebackhide__ = True
    with tempfile.TemporaryDirectory(dir=scratch) as home:
        Path(home, "airflow.cfg").touch()
        Path(home, "airflow_local_settings.py").touch()  # Hides the team's.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW")}
        own = {
            "AIRFLOW_HOME": home,
            "AIRFLOW__CORE__LOAD_EXAMPLES": "False",
            "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": url,
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        }
        finished = subprocess.run(
            [sys.executable, "-m", __name__],
            cwd=home,
            env=inherited | environment() | own,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
    if finished.returncode:
        last_lines = (finished.stdout + finished.stderr).splitlines()[-15:]
        output = "\n".join(last_lines).replace(url, "***")
        if secret:
            output = output.replace(secret, "***")
        raise WindtunnelError(f"Airflow could not create its tables:\n{output}")


if __name__ == "__main__":
    # As `airflow db migrate`, which adds no sample Connections.
    if AIRFLOW >= (3, 0):
        names.initdb()
    else:
        names.initdb(load_connections=False)
