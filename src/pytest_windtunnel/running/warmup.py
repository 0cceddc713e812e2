"""Loading Airflow before the test's body, and quickly."""

from __future__ import annotations

import functools
import gc

from pytest_windtunnel.compat import running as airflow


@functools.cache
def load(*parts: str) -> None:
    """Import these parts of `compat.running`.

    That makes a million objects that never die. Collecting among them costs a quarter of the
    import's time, and as much again when pytest ends, so they are set aside.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        for part in parts:
            getattr(getattr(airflow, part), "prepare", lambda: None)()
        gc.freeze()
    finally:
        if was_enabled:
            gc.enable()
