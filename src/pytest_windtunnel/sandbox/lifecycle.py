"""When the sandbox opens and closes. This loads on every run, so the rest is imported on first use."""

from __future__ import annotations

import json
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from pytest_windtunnel.compat.onimport import ImportWatch, lasting_objects
from pytest_windtunnel.settings import OPTIONS, Settings

if TYPE_CHECKING:
    from pytest_windtunnel.sandbox.home import Sandbox

# How a controller tells its local workers, whose conftests load before xdist's own channel is open.
_HANDOVER = "PYTEST_WINDTUNNEL_RUN"
# For `run_trigger` and its kin, which a test calls without a fixture.
running_test: pytest.Item | None = None


class Lifecycle:
    """One pytest process's sandbox.

    It opens before the conftests if an option is set, else before the first test if a selected test uses a
    fixture or marker of ours, else when a test asks for such a fixture by name. Until then nothing is changed.
    An Airflow that is imported later finds the sandbox; one that was imported earlier is moved into it.
    """

    def __init__(self, settings: Settings, on_open: Callable[[Sandbox], None]) -> None:
        self.settings = settings
        self.failed = True
        # Why the run needs the sandbox, as the end of a sentence. None while it is not known to.
        self.reason: str | None = None
        self.opened: Sandbox | None = None
        self._on_open = on_open
        self._pid = os.getpid()
        self._own_directory: Path | None = None
        self._run_root: Path | None = None
        self._take_handover()

    @property
    def run_root(self) -> Path:
        """The directory that all processes of the run on this machine share."""
        if self._run_root is None:
            from pytest_windtunnel.sandbox.directory import make_run_directory

            self._run_root = self._own_directory = make_run_directory(self.settings)
        return self._run_root

    @property
    def kept_directory(self) -> Path | None:
        """The run's directory, if this process made it and is to leave it behind."""
        policy = self.settings.retention
        if policy == "all" or (policy == "failed" and self.failed):
            return self._own_directory
        return None

    def sandbox(self) -> Sandbox:
        if self.opened is None:
            # Airflow's warnings about its own imports are not the test's, even under `-W error`.
            with lasting_objects(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self.opened = self._open()
            self._on_open(self.opened)
        return self.opened

    def _open(self) -> Sandbox:
        self._refuse_if_unsafe()
        if "airflow" in sys.modules:
            return self._open_around_airflow()
        return self._open_ahead_of_airflow()

    def _open_ahead_of_airflow(self) -> Sandbox:
        sandbox = self._new_sandbox({})
        before = partial(_before_airflow, sandbox)
        after = partial(_after_airflow, sandbox)
        with _closed_on_error(sandbox):
            sandbox.open()
            sandbox.on_close(ImportWatch("airflow", before=before, after=after).cancel)
        return sandbox

    def _open_around_airflow(self) -> Sandbox:
        """Opens the sandbox, and moves the Airflow that is already imported into it."""
        from pytest_windtunnel.sandbox import environment, rehoming
        from pytest_windtunnel.sandbox.leftovers import refuse_leftovers

        old_handlers = rehoming.log_handlers()
        sandbox = self._new_sandbox(rehoming.locations())
        with _closed_on_error(sandbox):
            sandbox.open()
            rehoming.move(environment.is_guarded, old_handlers)
            refuse_leftovers(sandbox.home, sandbox.database_url)
            _after_airflow(sandbox)
        return sandbox

    def _new_sandbox(self, imported: Mapping[str, str]) -> Sandbox:
        import tempfile

        from pytest_windtunnel.sandbox.database import database_url
        from pytest_windtunnel.sandbox.home import Sandbox

        home = self.run_root
        if self.run_root != self._own_directory:
            # Each of xdist's workers has a home of its own in the controller's directory.
            worker = os.environ.get("PYTEST_XDIST_WORKER")
            home = Path(tempfile.mkdtemp(prefix=f"{worker}-", dir=self.run_root))
        return Sandbox(self.settings, home, self.run_root, database_url(self.settings, home), imported)

    def hand_over(self) -> None:
        """Tells xdist's local workers the run's directory, and the environment as it was before the sandbox."""
        replaced = {}
        if self.opened:
            replaced = self.opened.replaced
        os.environ[_HANDOVER] = json.dumps({"root": str(self.run_root), "environ": replaced})

    def join(self, run_root: Path) -> None:
        """Share the controller's directory, if this worker's machine has it."""
        if run_root.is_dir():
            self._run_root = run_root
            if self.opened:
                self.opened.run_root = run_root

    def close(self) -> None:
        if os.getpid() != self._pid:
            # This is a fork, and the sandbox is still its parent's.
            return
        os.environ.pop(_HANDOVER, None)
        try:
            if self.opened:
                self.opened.close()
        finally:
            self.dispose_of_directory()

    def dispose_of_directory(self) -> None:
        if not self._own_directory:
            return
        from pytest_windtunnel.sandbox import directory

        if self.kept_directory:
            directory.keep(self._own_directory, self.settings.retention_count)
        else:
            directory.remove(self._own_directory)

    def _take_handover(self) -> None:
        text = os.environ.pop(_HANDOVER, None)
        if text:
            from pytest_windtunnel.sandbox.home import set_environment

            handover = json.loads(text)
            set_environment(handover["environ"])
            self.join(Path(handover["root"]))

    def _refuse_if_unsafe(self) -> None:
        from pytest_windtunnel.compat.version import AIRFLOW, OLDEST, VERSION

        if AIRFLOW < OLDEST:
            oldest = ".".join(map(str, OLDEST))
            raise pytest.UsageError(
                f"pytest-windtunnel needs Airflow {oldest} or later, and {VERSION} is installed."
            )
        # Options such as the local settings act only while Airflow loads.
        if self.settings.given and "airflow" in sys.modules:
            raise pytest.UsageError(
                "Airflow was imported before pytest-windtunnel could apply its options. "
                "Import it inside a function in the plugin or script that loads first, or in conftest.py."
            )


def _before_airflow(sandbox: Sandbox) -> None:
    sandbox.guard()
    sys.path[:] = sandbox.import_path(sys.path)


def _after_airflow(sandbox: Sandbox) -> None:
    from pytest_windtunnel.sandbox import database

    sandbox.extend_import_path()
    database.on_airflow_import(sandbox)


@contextmanager
def _closed_on_error(sandbox: Sandbox) -> Iterator[None]:
    try:
        yield
    except BaseException:
        sandbox.close()
        raise


_LIFECYCLE = pytest.StashKey[Lifecycle]()


def begin(config: pytest.Config, settings: Settings, on_open: Callable[[Sandbox], None]) -> None:
    lifecycle = Lifecycle(settings, on_open)
    config.stash[_LIFECYCLE] = lifecycle
    config.add_cleanup(lifecycle.close)
    if settings.given:
        option = next(OPTIONS[name] for name in OPTIONS if name in settings.given)
        spellings = [spelling for spelling in (option.key, option.flag) if spelling]
        lifecycle.reason = f"{' or '.join(spellings)} is set"
        lifecycle.sandbox()


def has_begun(config: pytest.Config) -> bool:
    return _LIFECYCLE in config.stash


def lifecycle_of(config: pytest.Config) -> Lifecycle:
    return config.stash[_LIFECYCLE]


def sandbox_of(config: pytest.Config) -> Sandbox:
    return lifecycle_of(config).sandbox()
