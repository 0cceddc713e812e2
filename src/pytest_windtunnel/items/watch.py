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
from typing import NamedTuple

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


class _Save(NamedTuple):
    """The inputs that have changed, and the project as it is afterwards."""

    inputs: set[str]
    now: Snapshot


def refuse_misuse(config: pytest.Config, settings: Settings) -> None:
    problem = _misuse(config, settings)
    if problem:
        raise pytest.UsageError(f"--airflow-watch {problem}")


def _misuse(config: pytest.Config, settings: Settings) -> str | None:
    if not settings.dag_folder:
        return "needs a Dag folder: add --dag-folder or set airflow_dags_folder"
    if not Path(settings.dag_folder).exists():
        return f"needs a Dag folder, and {settings.dag_folder} does not exist"
    if getattr(config.option, "tx", None):
        return "cannot run under xdist: add -n0"
    if settings.accept:
        return "would accept each new finding unseen: drop --airflow-smoke-accept"
    if settings.update_snapshots:
        return "would rewrite the snapshots on each save: drop --airflow-smoke-update"
    if not importlib.util.find_spec("watchfiles"):
        return "needs the watchfiles package: pip install watchfiles"
    return None


class WatchPlugin:
    """Takes over pytest's loop. In each round this process parses, and a fork of it runs the items and reports.

    The fork takes with it whatever the items and the reporting plugins have gathered, so each round starts clean.
    """

    def __init__(self, config: pytest.Config, restart: RestartPlugin) -> None:
        self._config = config
        self._restart = restart
        self._provider = provider_of(config)
        self._settings = self._provider.settings
        self._sandbox = self._provider.sandbox
        # What pytest and the fork server read as they started. A change to any of it needs a new pytest.
        self._start: dict[str, str] = {}
        self._is_start_known = False
        # For each input, the rounds in a row during which it changed.
        self._streaks: Counter[str] = Counter()
        self._status: int = pytest.ExitCode.OK

    @pytest.hookimpl(tryfirst=True)
    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        """Folders are still walked, since a conftest there may add house rules."""
        if collection_path.is_file():
            return True
        return None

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
        run_items = partial(self._run_items, session, self._take_finish_of_a_round())
        self._status = pytest.ExitCode.INTERRUPTED
        with contextlib.suppress(KeyboardInterrupt):
            signal.signal(signal.SIGINT, interrupt_once)
            self._watch(session, run_items)
            self._restart.inputs = [name for name in self._start if os.path.isabs(_subject_of(name))]
            self._status = AFRESH
        return True

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.exitstatus == pytest.ExitCode.OK and self._status:
            session.exitstatus = self._status

    def _take_finish_of_a_round(self) -> Callable[..., object]:
        """Splits `pytest_sessionfinish` in two, and returns the part that ends each round.

        That part calls the plugins that gather reports. Any other may tear down what the next round needs.
        """
        plugins = self._config.pluginmanager
        gatherers = set(filter(_gathers_reports, plugins.get_plugins()))
        others = plugins.get_plugins() - gatherers
        finish_round = plugins.subset_hook_caller(_FINISH, remove_plugins=others)
        finish_watch = plugins.subset_hook_caller(_FINISH, remove_plugins=gatherers)
        setattr(self._config.hook, _FINISH, finish_watch)
        return finish_round

    def _watch(self, session: pytest.Session, run_items: Callable[[], None]) -> None:
        """Runs rounds until a change calls for a new pytest."""
        self._note_start(self._provider.snapshot())
        self._round(self._provider.snapshot(), run_items)
        while True:
            change = self._wait()
            changed_settings = change.now.changed(self._start)
            if changed_settings or not self._is_start_known:
                cause = self._describe(changed_settings or change.inputs)
                self._say(f"\n{cause} changed. Starting afresh.", bold=True)
                return
            self._say(f"\n{self._describe(change.inputs)} changed.", bold=True)
            self._begin_report(session)
            self._round(change.now, run_items)

    def _note_start(self, before: Snapshot) -> None:
        self._start = before.of([*self._provider.conftest_inputs(), *self._setting_inputs()])
        # Like every fingerprint, it must be taken before the server reads anything.
        data = before[DATA]
        try:
            traced = self._provider.pool.started.inputs
        except WindtunnelError:
            return
        if traced is None:
            return
        if DATA in traced:
            traced = traced | {DATA: data}
        self._start |= traced
        # Only the plugins themselves can have changed the sandbox.
        self._start |= self._provider.snapshot().of(name for name in traced if ":<home>" in name)
        self._is_start_known = UNKNOWABLE not in traced.values() and self._provider.are_conftests_traced()

    def _setting_inputs(self) -> Iterable[str]:
        """The inputs that decide how pytest and the sandbox start."""
        config = self._config
        settings = self._settings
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
            packages = list(Path(folder).glob("*.dist-info"))
            if packages:
                yield f"names:{folder}"
                # A new build of the same version keeps its name.
                yield from (f"stat:{package}" for package in packages)

    def _round(self, now: Snapshot, run_items: Callable[[], None]) -> None:
        self._provider.parse_anew(now)
        self._flush()
        pid = fork(run_items)
        try:
            _, wait_status = os.waitpid(pid, 0)
        except KeyboardInterrupt:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
            raise
        status = os.waitstatus_to_exitcode(wait_status)
        if status:
            self._say(f"The checks did not finish: their process ended with status {status}.", red=True)

    def _run_items(self, session: pytest.Session, finish: Callable[..., object]) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        for item, following in zip(session.items, [*session.items[1:], None], strict=True):
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
            if session.shouldfail or session.shouldstop:
                break
        session.exitstatus = pytest.ExitCode.OK
        if session.testsfailed:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        finish(session=session, exitstatus=session.exitstatus)
        self._flush()

    def _wait(self) -> _Save:
        read = list(self._provider.inputs())
        names = set(self._start).union(*read)
        project = self._project_folders()
        folders = project | folders_of(names)
        if DATA in names or not self._is_start_known:
            folders |= self._folders_around_the_project()

        with contextlib.closing(changes_in(folders)) as changes:
            # From here on no save is missed. One during the round shows in the fingerprints.
            next(changes)
            self._say("Watching for changes. Ctrl-C ends.")
            # The wait lets those words reach a log in the project, where they must not count as a change.
            paths = next(changes)
            now = self._provider.snapshot()
            seen = now.of(names)
            changed = self._changed_during_the_round(now, read) | self._as_inputs(paths, project)
            while not changed:
                if self._restart.is_abandoned:
                    raise KeyboardInterrupt
                paths = next(changes)
                if paths:
                    now = self._provider.snapshot()
                    changed = now.changed(seen) | self._as_inputs(paths, project)
        return _Save(changed, now)

    def _project_folders(self) -> set[str]:
        """Any file in these may matter to a parse whose inputs are unknown, or to a check of the whole folder."""
        state = self._provider.pool.state
        tops = [*state.folders, *self._sandbox.copies.originals, self._settings.snapshot_dir]
        return folders_below(str(top) for top in tops if top)

    def _folders_around_the_project(self) -> set[str]:
        above_dags = os.path.dirname(self._provider.pool.state.folders[0])
        return folders_below([str(self._settings.root), above_dags])

    def _as_inputs(self, paths: set[str], project: set[str]) -> set[str]:
        """Those of the changed files that start a round even if nothing is known to have read them."""
        inputs = set()
        for path in paths:
            may_be_a_setting = path.endswith(".py") and not self._is_start_known
            if may_be_a_setting or os.path.dirname(path) in project:
                inputs.add(f"file:{path}")
        return inputs

    def _changed_during_the_round(self, now: Snapshot, read: Iterable[Mapping[str, str]]) -> set[str]:
        """The inputs that call for another round at once.

        Dag files and plugins may write what they have read. Following that would never end, so it is given up.
        """
        changed: set[str] = set()
        for inputs in read:
            changed |= now.changed(inputs)
        self._streaks = Counter({name: self._streaks[name] + 1 for name in changed if not _is_source(name)})
        just_given_up = {name for name in changed if self._streaks[name] == _MOST_FOLLOW_UPS + 1}
        if just_given_up:
            cause = self._describe(just_given_up)
            self._say(f"{cause} changed during each round. The next save checks again.")
        followed = {name for name in changed if self._streaks[name] <= _MOST_FOLLOW_UPS}
        settings = {*self._setting_inputs(), *filter(_is_source, self._start)}
        return followed | (now.changed(self._start) & settings)

    def _describe(self, inputs: set[str]) -> str:
        """Names the inputs. Files come first, since their folders and their copies say less."""
        subjects = set(map(_subject_of, inputs)) - {""}
        paths = sorted(filter(os.path.isabs, subjects))
        files = [path for path in paths if not os.path.isdir(path)]
        named = files or paths or sorted(subjects)
        if not named and DATA in inputs:
            return "A data file"
        if not named:
            return "The date"
        first = terminal.relative(named[0], self._settings)
        if len(named) == 1:
            return first
        return f"{first} and {len(named) - 1:,} more"

    def _begin_report(self, session: pytest.Session) -> None:
        """Restarts the clock of pytest's last line."""
        reporter = self._config.pluginmanager.get_plugin("terminalreporter")
        if reporter:
            self._config.option.no_header = True
            reporter.pytest_sessionstart(session)

    def _say(self, line: str, **markup: bool) -> None:
        reporter = self._config.pluginmanager.get_plugin("terminalreporter")
        if reporter:
            reporter.line(terminal.for_terminal(line), **markup)
        self._flush()

    def _flush(self) -> None:
        reporter = self._config.pluginmanager.get_plugin("terminalreporter")
        if reporter:
            reporter.flush()
        sys.stdout.flush()


def _subject_of(name: str) -> str:
    """The path or the variable in an input's name, such as `file:/dags/orders.py`."""
    _, _, subject = name.partition(":")
    return subject


def _is_source(name: str) -> bool:
    return name.startswith("file:") and name.endswith(".py")


def _gathers_reports(plugin: object) -> bool:
    return hasattr(plugin, "pytest_runtest_logreport") and hasattr(plugin, _FINISH)
