"""Loading Airflow before the test's body, and quickly."""

from __future__ import annotations

import functools
import warnings

from pytest_windtunnel.compat import running as airflow
from pytest_windtunnel.compat.onimport import lasting_objects

# The fixtures load these ahead, since a test's body may run under a frozen clock or a mock.
TO_RUN_DAGS = ("orm", "runs", "scheduler", "triggers", "worker")


@functools.cache
def load(*parts: str) -> None:
    """Import these parts of `compat.running`."""
    # Airflow's warnings about its own imports are not the test's, even under `-W error`.
    with lasting_objects(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for part in parts:
            getattr(getattr(airflow, part), "prepare", lambda: None)()
