"""The hooks of any run that has a Dag folder."""

from __future__ import annotations

import sys
import time
import warnings
from collections.abc import Generator
from contextlib import nullcontext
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
from pytest_windtunnel.reports.terminal import unseeded_keys


class FolderPlugin:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._provider = provider_of(config)
        self._provider.on_progress.append(self._show_progress)
        self._shown_at: float | None = None
        levels = ("log_level", "log_cli_level", "log_file_level")
        if not config.pluginmanager.has_plugin("logging") or not any(
            config.getoption(name) or config.getini(name) for name in levels
        ):
            # Airflow 2 lowers the root logger's level, which would put every timing under each failure.
            config.add_cleanup(partial(log.setLevel, log.level))
            log.setLevel("WARNING")

    def pytest_sessionstart(self) -> None:
        # Now is after the root conftests and before any test module: the state that files are parsed in.
        if not scope.is_controller(self._config):
            self._provider.pool  # noqa: B018
            # A test module may import a Dag file before anything has imported Airflow.
            self._provider.sandbox.extend_import_path()

    def pytest_report_header(self) -> str:
        settings, layout = self._provider.settings, self._provider.sandbox.layout
        found = {
            "Dags": settings.dag_folder or settings.collect_folder,
            "plugins": layout.plugins,
            "config": layout.config,
            "settings": layout.airflow_cfg,
            "local settings": settings.local_settings,
        }
        parts = [f"{name}: {terminal.relative(str(path), settings)}" for name, path in found.items() if path]
        return ", ".join([f"airflow: {VERSION}", *parts])

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if scope.fixture_users(session.items, "dag_corpus"):
            self._provider.want_everything()
        hooks = self._config.hook.pytest_airflow_wrap_parse.get_hookimpls()
        for hook in hooks if not scope.is_controller(self._config) else ():
            if hook.function not in self._provider.pool.state.wrap_hooks:
                late = "was loaded too late to wrap any parse. Move it to the conftest.py in pytest's root."
                warnings.warn(f"pytest_airflow_wrap_parse of {hook.plugin_name} {late}", SmokeWarning, 1)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any]:
        report = (yield).get_result()
        if self._provider.on_placeholders and not isinstance(item, FindingsItem):
            report.windtunnel = {"placeholders": unseeded_keys(self._provider.on_placeholders)}
            self._provider.on_placeholders.clear()
        if isinstance(item, FindingsItem) and call.when == "call":
            report.windtunnel = item.results

    def _show_progress(self, record: FileRecord, done: int, total: int) -> None:
        if record.output and self._config.getoption("capture") == "no":
            sys.stdout.write(record.output)
        reporter = self._config.pluginmanager.get_plugin("terminalreporter")
        if not reporter or not reporter.isatty or hasattr(self._config, "workerinput"):
            return
        now = time.monotonic()
        self._shown_at = self._shown_at or now + 0.5
        if done == total or now > self._shown_at + 0.1:
            # Drawn after whatever pytest has on the line, with the cursor put back before it.
            line = "" if done == total else f" parsing Dag files: {done:,}/{total:,}"
            self._shown_at = now
            capture = self._config.pluginmanager.get_plugin("capturemanager")
            with capture.global_and_fixture_disabled() if capture else nullcontext():
                print(f"\x1b[K{line}" + "\b" * len(line), end="", flush=True)
