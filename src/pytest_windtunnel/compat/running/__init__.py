"""What running a Dag needs from Airflow, the same on every version.

The modules import Airflow, so each is loaded when first named: `running.dags.store(...)`.
`worker` and `standalone` name the module written for the installed major version.
"""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from pytest_windtunnel.compat.version import AIRFLOW

if TYPE_CHECKING:
    from . import clock, dags, logs, orm, rehoming, runs, scheduler, schema, secrets, triggers
    from . import standalone3 as standalone
    from . import worker3 as worker

__all__ = [
    "clock",
    "dags",
    "logs",
    "orm",
    "rehoming",
    "runs",
    "scheduler",
    "schema",
    "secrets",
    "standalone",
    "triggers",
    "worker",
]


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(name)
    # First and whole: the sandbox reacts to this import by using these very modules.
    importlib.import_module("airflow")
    if name in ("worker", "standalone"):
        name += "3" if AIRFLOW >= (3, 0) else "2"
    return importlib.import_module(f"{__name__}.{name}")
