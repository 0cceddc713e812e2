"""Having Airflow create its tables."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from pytest_windtunnel.compat import running as airflow
from pytest_windtunnel.errors import WindtunnelError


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
            [sys.executable, "-m", airflow.schema.__name__],
            cwd=home,
            env=inherited | airflow.schema.environment() | own,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
    if finished.returncode:
        output = "\n".join((finished.stdout + finished.stderr).splitlines()[-15:]).replace(url, "***")
        output = output.replace(secret, "***") if secret else output
        raise WindtunnelError(f"Airflow could not create its tables:\n{output}")
