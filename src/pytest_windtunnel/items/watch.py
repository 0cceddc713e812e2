"""`--airflow-watch`: run the catalog again whenever something that it read has changed."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import signal
import sys
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Mapping
from functools import partial
from pathlib import Path

import pytest

from pytest_windtunnel.errors import WindtunnelError
from pytest_windtunnel.items import scope
from pytest_windtunnel.items.catalog_items import CatalogItem
from pytest_windtunnel.items.changes import changes_in, folders_below, folders_of
from pytest_windtunnel.items.restart import AFRESH, RestartPlugin, interrupt_once
from pytest_windtunnel.parsing.corpus import provider_of
from pytest_windtunnel.parsing.processes.reaper import fork
from pytest_windtunnel.parsing.spies.fingerprints import DATA, UNKNOWABLE, Snapshot
from pytest_windtunnel.reports import baseline, terminal
from pytest_windtunnel.settings import Settings

_FINISH = "pytest_sessionfinish"
_PYTEST_FILES = ("pytest.ini", ".pytest.ini", "pytest.toml", "pyproject.toml", "tox.ini", "setup.cfg")
_PROJECT_PARTS = ("plugins", "config", "include")
# An input that changes during more rounds in a row than this is taken to be written by the parse itself.
_MOST_FOLLOW_UPS = 3


def refuse_misuse(config: pytest.Config, settings: Settings) -> None:
    problems = {
        "needs a Dag folder: add --dag-folder or set airflow_dags_folder": not settings.dag_folder,
        f"needs a Dag folder, and {settings.dag_folder} does not exist": not Path(settings.dag_folder or "").exists(),
        "cannot run under xdist: add -n0": getattr(config.option, "tx", None),
        "would accept each new finding unseen: drop --airflow-smoke-accept": settings.accept,
        "would rewrite the snapshots on each save: drop --airflow-smoke-update": settings.update_snapshots,
        "needs the watchfiles package: pip install watchfiles": not importlib.util.find_spec("watchfiles"),
    }  # fmt: skip
    for problem, applies in problems.items():
        if applies:
            raise pytest.UsageError(f"--airflow-watch {problem}")


class WatchPlugin:
    """Takes over pytest's loop. In each round this process parses, and a fork of it runs the items and reports.

    The fork takes with it whatever the items and the reporting plugins have gathered, so each round starts clean.
    """

    def __init__(self, config: pytest.Config, restart: RestartPlugin) -> None:
        self._config, self._restart = config, restart
        self._provider = provider_of(config)
        self._settings, self._sandbox = self._provider.settings, self._provider.sandbox
        # What pytest and the fork server read as they started. A change to any of it needs a new pytest.
        self._start: dict[str, str] = {}
        self._is_start_known = False
        # For each input, the rounds in a row during which it changed.
        self._streaks: Counter[str] = Counter()
        self._status: int = pytest.ExitCode.OK

    @pytest.hookimpl(tryfirst=True)
    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        """Folders are still walked, since a conftest there may add house rules."""
        return True if collection_path.is_file() else None

    @pytest.hookimpl(hookwrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        yield
        items[:] = [item for item in items if isinstance(item, CatalogItem)]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        if self._config.option.collectonly or session.testsfailed:
            return None
        if not session.items:
            raise pytest.UsageError("--airflow-watch runs the smoke catalog, and none of it is selected")
        # A plugin that gathers reports finishes with each round. Any other may tear down what the next round needs.
        plugins = self._config.pluginmanager
        gatherers = set(filter(_gathers_reports, plugins.get_plugins()))
        finish_round = plugins.subset_hook_caller(_FINISH, plugins.get_plugins() - gatherers)
        setattr(self._config.hook, _FINISH, plugins.subset_hook_caller(_FINISH, gatherers))
        run_items = partial(self._run_items, session, finish_round)
        self._status = pytest.ExitCode.INTERRUPTED
        with contextlib.suppress(KeyboardInterrupt):
            signal.signal(signal.SIGINT, interrupt_once)
            self._note_start(self._provider.snapshot())
            self._round(self._provider.snapshot(), run_items)
            while (now := self._wait()) is not None:
                self._begin_report(session)
                self._round(now, run_items)
            self._restart.inputs = [name for name in self._start if os.path.isabs(name.partition(":")[2])]
            self._status = AFRESH
        return True

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.exitstatus == pytest.ExitCode.OK and self._status:
            session.exitstatus = self._status

    def _note_start(self, before: Snapshot) -> None:
        self._start = before.of([*self._provider.conftest_inputs(), *self._setting_inputs()])
        data = before[DATA]
        with contextlib.suppress(WindtunnelError):
            if (traced := self._provider.pool.started.inputs) is not None:
                traced = traced | {DATA: data} if DATA in traced else traced
                # Only the plugins themselves can have changed the sandbox.
                own = self._provider.snapshot().of(name for name in traced if ":<home>" in name)
                self._start |= traced | own
                self._is_start_known = (
                    UNKNOWABLE not in traced.values() and self._provider.are_conftests_traced()
                )

    def _setting_inputs(self) -> Iterable[str]:
        config, settings = self._config, self._settings
        project = (self._sandbox.layout.dags or settings.root).parent
        test_folders = [settings.root, *settings.root.glob("test*/"), *scope.positional_paths(config)]
        files = [
            config.inipath,
            *(settings.root / name for name in _PYTEST_FILES),
            *(folder / "conftest.py" for folder in test_folders),
            baseline.path_of(settings),
            self._sandbox.layout.airflow_cfg,
            project / "airflow.cfg",
            *settings.variables_files,
            *settings.connections_files,
            *settings.pools_files,
            *settings.astro_files,
        ]
        yield from (f"file:{file}" for file in files if file)
        yield f"probe:{settings.dag_folder}"
        yield from (f"probe:{project / name}" for name in _PROJECT_PARTS)
        for folder in self._provider.pool.state.path:
            if packages := list(Path(folder).glob("*.dist-info")):
                yield f"names:{folder}"
                # A new build of the same version keeps its name.
                yield from (f"stat:{package}" for package in packages)

    def _round(self, now: Snapshot, run_items: Callable[[], None]) -> None:
        self._provider.parse_anew(now)
        self._flush()
        pid = fork(run_items)
        try:
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        except KeyboardInterrupt:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
            raise
        if status:
            self._say(f"The checks did not finish: their process ended with status {status}.", red=True)

    def _run_items(self, session: pytest.Session, finish: Callable[..., object]) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        for item, following in zip(session.items, [*session.items[1:], None], strict=True):
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
            if session.shouldfail or session.shouldstop:
                break
        session.exitstatus = pytest.ExitCode.TESTS_FAILED if session.testsfailed else pytest.ExitCode.OK
        finish(session=session, exitstatus=session.exitstatus)
        self._flush()

    def _wait(self) -> Snapshot | None:
        """Until a change. Returns the project as it then is, or None if the change calls for a new pytest."""
        read, state = list(self._provider.inputs()), self._provider.pool.state
        names = {name for inputs in (self._start, *read) for name in inputs}
        # Any file here may matter to a parse whose inputs are unknown, or to a check of the whole folder.
        tops = [*state.folders, *self._sandbox.copies.originals, self._settings.snapshot_dir]
        project = folders_below(str(top) for top in tops if top)
        is_wide = DATA in names or not self._is_start_known
        around = folders_below(
            [str(self._settings.root), os.path.dirname(state.folders[0])] if is_wide else []
        )

        def in_project(paths: set[str]) -> set[str]:
            return {
                f"file:{path}"
                for path in paths
                if os.path.dirname(path) in project or (path.endswith(".py") and not self._is_start_known)
            }

        with contextlib.closing(changes_in(project | around | folders_of(names))) as changes:
            # From here on no save is missed. One during the round shows in the fingerprints.
            next(changes)
            self._say("Watching for changes. Ctrl-C ends.")
            # The wait lets those words reach a log in the project, where they must not count as a change.
            paths = next(changes)
            now = self._provider.snapshot()
            seen = now.of(names)
            changed = self._changed_meanwhile(now, read) | in_project(paths)
            while not changed:
                if self._restart.is_abandoned:
                    raise KeyboardInterrupt
                if paths := next(changes):
                    now = self._provider.snapshot()
                    changed = now.changed(seen) | in_project(paths)
        if (settings := now.changed(self._start)) or not self._is_start_known:
            self._say(f"\n{self._describe(settings or changed)} changed. Starting afresh.", bold=True)
            return None
        self._say(f"\n{self._describe(changed)} changed.", bold=True)
        return now

    def _changed_meanwhile(self, now: Snapshot, read: Iterable[Mapping[str, str]]) -> set[str]:
        """Dag files and plugins may write what they have read, and following that would never end."""
        changed = {name for inputs in read for name in now.changed(inputs)}
        self._streaks = Counter({name: self._streaks[name] + 1 for name in changed if not _is_source(name)})
        if restless := {name for name in changed if self._streaks[name] == _MOST_FOLLOW_UPS + 1}:
            self._say(f"{self._describe(restless)} changed during each round. The next save checks again.")
        settings = {*self._setting_inputs(), *(name for name in self._start if _is_source(name))}
        return {name for name in changed if self._streaks[name] <= _MOST_FOLLOW_UPS} | (
            now.changed(self._start) & settings
        )

    def _describe(self, inputs: set[str]) -> str:
        """By the files, where there are any, since their folders and their copies say less."""
        subjects = {name.partition(":")[2] for name in inputs} - {""}
        paths = sorted(filter(os.path.isabs, subjects))
        if not (named := [path for path in paths if not os.path.isdir(path)] or paths or sorted(subjects)):
            return "A data file" if DATA in inputs else "The date"
        first = terminal.relative(named[0], self._settings)
        return f"{first} and {len(named) - 1:,} more" if named[1:] else first

    def _begin_report(self, session: pytest.Session) -> None:
        # It restarts the clock of the last line.
        if reporter := self._config.pluginmanager.get_plugin("terminalreporter"):
            self._config.option.no_header = True
            reporter.pytest_sessionstart(session)

    def _say(self, line: str, **markup: bool) -> None:
        if reporter := self._config.pluginmanager.get_plugin("terminalreporter"):
            reporter.line(terminal.for_terminal(line), **markup)
        self._flush()

    def _flush(self) -> None:
        if reporter := self._config.pluginmanager.get_plugin("terminalreporter"):
            reporter.flush()
        sys.stdout.flush()


def _is_source(name: str) -> bool:
    return name.startswith("file:") and name.endswith(".py")


def _gathers_reports(plugin: object) -> bool:
    return hasattr(plugin, "pytest_runtest_logreport") and hasattr(plugin, _FINISH)
