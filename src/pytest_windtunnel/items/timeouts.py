"""The `timeout` marker, for projects without pytest-timeout."""

from __future__ import annotations

import signal
import threading
from collections.abc import Generator

import pytest


class TimeoutPlugin:
    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        marker = item.get_closest_marker("timeout")
        seconds = marker and (marker.args[0] if marker.args else marker.kwargs.get("timeout"))
        if not seconds or threading.current_thread() is not threading.main_thread():
            yield
            return

        def expire(*args: object) -> None:
            __tracebackhide__ = True
            pytest.fail(f"Timeout: still running after {seconds} s")

        previous = signal.signal(signal.SIGALRM, expire)
        signal.setitimer(signal.ITIMER_REAL, float(seconds))
        yield
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def register(config: pytest.Config) -> None:
    if not hasattr(config.hook, "pytest_timeout_set_timer") and not config.pluginmanager.has_plugin(
        "timeout"
    ):
        config.addinivalue_line("markers", "timeout(seconds): fail the test if it runs for longer than this")
        config.pluginmanager.register(TimeoutPlugin())
