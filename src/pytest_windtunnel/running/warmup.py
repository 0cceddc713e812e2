"""Loading Airflow before the test's body, and quickly."""

from __future__ import annotations

import functools
import gc
import warnings

from pytest_windtunnel.compat import running as airflow

# The fixtures load these ahead, since a test's body may run under a frozen clock or a mock.
TO_RUN_DAGS = ("orm", "runs", "scheduler", "triggers", "worker")


@functools.cache
def load(*parts: str) -> None:
    """Import these parts of `compat.running`.

    That makes a million objects that never die. Collecting among them costs a quarter of the
    import's time, and as much again when pytest ends, so they are set aside.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        # Airflow's warnings about its own imports are not the test's, even under `-W error`.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for part in parts:
                getattr(getattr(airflow, part), "prepare", lambda: None)()
        gc.freeze()
    finally:
        if was_enabled:
            gc.enable()
