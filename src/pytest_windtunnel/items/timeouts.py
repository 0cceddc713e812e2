"""The `timeout` marker, for runs in the sandbox that lack pytest-timeout."""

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
        in_main_thread = threading.current_thread() is threading.main_thread()
        if not (seconds and in_main_thread and _is_ours(item.config)):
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


def _is_ours(config: pytest.Config) -> bool:
    return not (
        hasattr(config.hook, "pytest_timeout_set_timer") or config.pluginmanager.has_plugin("timeout")
    )


def declare(config: pytest.Config) -> None:
    if _is_ours(config):
        config.addinivalue_line("markers", "timeout(seconds): fail the test if it runs for longer than this")
