"""The `timeout` marker, for runs in the sandbox that lack pytest-timeout."""

from __future__ import annotations

import signal
import threading
from collections.abc import Generator

import pytest


class TimeoutPlugin:
    """Fails a test that runs for longer than its `timeout` marker allows."""

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        seconds = _marked_seconds(item)
        is_main_thread = threading.current_thread() is threading.main_thread()
        if not seconds or not is_main_thread or _has_pytest_timeout(item.config):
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


def _marked_seconds(item: pytest.Item) -> float | None:
    marker = item.get_closest_marker("timeout")
    if marker is None:
        return None
    if marker.args:
        return marker.args[0]
    return marker.kwargs.get("timeout")


def _has_pytest_timeout(config: pytest.Config) -> bool:
    return hasattr(config.hook, "pytest_timeout_set_timer") or config.pluginmanager.has_plugin("timeout")


def declare(config: pytest.Config) -> None:
    """Declare the marker, unless pytest-timeout does."""
    if not _has_pytest_timeout(config):
        config.addinivalue_line("markers", "timeout(seconds): fail the test if it runs for longer than this")
