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
    values = {(section, key): names.conf.get(section, key, fallback="") for section, key in _OPTIONS}
    return {f"AIRFLOW__{s}__{k}".upper(): value for (s, k), value in values.items() if value}


def ingredients() -> list[str]:
    """Everything that decides what a new database holds."""
    # Providers bring tables of their own. Folder names are far quicker to read than metadata.
    packages = {p.name for entry in sys.path for p in Path(entry).glob("apache_airflow*-info")}
    migrations = Path(names.package.__file__).parent.glob("migrations/versions/*.py")
    found = [names.package.__version__, sqlalchemy.__version__, *sorted(packages)]
    found += sorted(path.name for path in migrations)
    found += [f"{name}={value}" for name, value in environment().items()]
    for manager in names.conf.get("database", "external_db_managers", fallback="").split(","):
        if manager.strip() and not manager.strip().startswith("airflow."):
            spec = importlib.util.find_spec(manager.strip().rpartition(".")[0])
            found.append(Path(spec.origin).read_text("utf-8") if spec and spec.origin else "")
    return found


def create_tables(url: str, scratch: Path, secret: str | None = None) -> None:
    """In another process, which sees only the options that the template is keyed by.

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
        output = "\n".join((finished.stdout + finished.stderr).splitlines()[-15:]).replace(url, "***")
        output = output.replace(secret, "***") if secret else output
        raise WindtunnelError(f"Airflow could not create its tables:\n{output}")


if __name__ == "__main__":
    # As `airflow db migrate`, which adds no sample Connections.
    names.initdb(**({} if AIRFLOW >= (3, 0) else {"load_connections": False}))
