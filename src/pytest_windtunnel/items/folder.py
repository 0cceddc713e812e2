"""The hooks of any run that has a Dag folder."""

from __future__ import annotations

import sys
import time
import warnings
from collections.abc import Generator
from contextlib import ExitStack
from functools import partial
from typing import Any

import pytest

from pytest_windtunnel.compat.version import VERSION
from pytest_windtunnel.errors import SmokeWarning
from pytest_windtunnel.items import scope
from pytest_windtunnel.items.verdict import FindingsItem
from pytest_windtunnel.parsing.corpus import log, provider_of
from pytest_windtunnel.parsing.records import FileRecord
from pytest_windtunnel.reports import terminal
from pytest_windtunnel.reports.item_results import ItemResults, attach, unseeded_keys

# The line of progress first appears after this many seconds, and is then redrawn at this interval.
_FIRST_PROGRESS = 0.6
_PROGRESS_INTERVAL = 0.1
_CLEAR_TO_END_OF_LINE = "\x1b[K"


class FolderPlugin:
    """Starts the parsing processes, writes the header, shows progress, and puts items' results on their reports."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._provider = provider_of(config)
        self._provider.on_progress.append(self._show_progress)
        self._next_progress: float | None = None
        if not _sets_a_log_level(config):
            # Airflow 2 lowers the root logger's level, which would put every timing under each failure.
            config.add_cleanup(partial(log.setLevel, log.level))
            log.setLevel("WARNING")

    def pytest_sessionstart(self) -> None:
        if scope.is_controller(self._config):
            return
        # Now is after the root conftests and before any test module: the state that files are parsed in.
        self._provider.pool  # noqa: B018
        # A test module may import a Dag file before anything has imported Airflow.
        self._provider.sandbox.extend_import_path()

    def pytest_report_header(self) -> str:
        settings = self._provider.settings
        layout = self._provider.sandbox.layout
        found = {
            "Dags": settings.dag_folder or settings.collect_folder,
            "plugins": layout.plugins,
            "config": layout.config,
            "settings": layout.airflow_cfg,
            "local settings": settings.local_settings,
        }
        parts = [f"airflow: {VERSION}"]
        for name, path in found.items():
            if path:
                parts.append(f"{name}: {terminal.relative(str(path), settings)}")
        return ", ".join(parts)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if scope.fixture_users(session.items, "dag_corpus"):
            self._provider.want_everything()
        if not scope.is_controller(self._config):
            self._warn_of_late_wrap_hooks()

    def _warn_of_late_wrap_hooks(self) -> None:
        for hook in self._config.hook.pytest_airflow_wrap_parse.get_hookimpls():
            if hook.function not in self._provider.pool.state.wrap_hooks:
                late = "was loaded too late to wrap any parse. Move it to the conftest.py in pytest's root."
                warnings.warn(
                    f"pytest_airflow_wrap_parse of {hook.plugin_name} {late}", SmokeWarning, stacklevel=1
                )

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any]:
        outcome = yield
        report = outcome.get_result()
        if isinstance(item, FindingsItem):
            if call.when == "call":
                attach(report, item.results)
        elif self._provider.on_placeholders:
            attach(report, ItemResults(unseeded=unseeded_keys(self._provider.on_placeholders)))
            self._provider.on_placeholders.clear()

    def _show_progress(self, record: FileRecord, done: int, total: int) -> None:
        if record.output and self._config.getoption("capture") == "no":
            sys.stdout.write(record.output)
        reporter = self._config.pluginmanager.get_plugin("terminalreporter")
        if not reporter or not reporter.isatty or scope.is_worker(self._config):
            return
        now = time.monotonic()
        if self._next_progress is None:
            self._next_progress = now + _FIRST_PROGRESS
        if done == total:
            self._draw("")
        elif now > self._next_progress:
            self._next_progress = now + _PROGRESS_INTERVAL
            self._draw(f" parsing Dag files: {done:,}/{total:,}")

    def _draw(self, text: str) -> None:
        """Write the text after whatever pytest has on the line, and put the cursor back before it."""
        capture = self._config.pluginmanager.get_plugin("capturemanager")
        backspaces = "\b" * len(text)
        with ExitStack() as stack:
            if capture:
                stack.enter_context(capture.global_and_fixture_disabled())
            print(f"{_CLEAR_TO_END_OF_LINE}{text}{backspaces}", end="", flush=True)


def _sets_a_log_level(config: pytest.Config) -> bool:
    if not config.pluginmanager.has_plugin("logging"):
        return False
    options = ("log_level", "log_cli_level", "log_file_level")
    return any(config.getoption(name) or config.getini(name) for name in options)
