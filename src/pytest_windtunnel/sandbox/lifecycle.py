"""When the sandbox opens and closes. This loads on every run, so the rest is imported on first use."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from pytest_windtunnel.compat.onimport import ImportWatch
from pytest_windtunnel.settings import Settings

if TYPE_CHECKING:
    from pytest_windtunnel.sandbox.home import Sandbox

# How a controller tells its local workers, whose conftests load before xdist's own channel is open.
_HANDOVER = "PYTEST_WINDTUNNEL_RUN"


class Lifecycle:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.failed = True
        self._pid = os.getpid()
        self._sandbox: Sandbox | None = None
        self._own_directory: Path | None = None
        self._run_root: Path | None = None
        self._too_late = "airflow" in sys.modules
        self._take_handover()
        # Test modules import Airflow before anyone knows which fixtures they want.
        self.watch = ImportWatch("airflow", before=self._before_airflow, after=self._after_airflow)

    @property
    def run_root(self) -> Path:
        """The directory that all processes of the run on this machine share."""
        if self._run_root is None:
            from pytest_windtunnel.sandbox.directory import make_run_directory

            self._run_root = self._own_directory = make_run_directory(self.settings)
        return self._run_root

    @property
    def kept_directory(self) -> Path | None:
        policy = self.settings.retention
        return self._own_directory if policy == "all" or (policy == "failed" and self.failed) else None

    def sandbox(self) -> Sandbox:
        if self._sandbox is None:
            self._refuse_if_unsafe()
            import tempfile

            from pytest_windtunnel.sandbox.database import database_url
            from pytest_windtunnel.sandbox.home import Sandbox

            home = root = self.run_root
            if root != self._own_directory:
                home = Path(tempfile.mkdtemp(prefix=f"{os.environ.get('PYTEST_XDIST_WORKER')}-", dir=root))
            self._sandbox = Sandbox(self.settings, home, root, database_url(self.settings, home))
            self._sandbox.open()
        return self._sandbox

    def hand_over(self) -> None:
        replaced = self._sandbox.replaced if self._sandbox else {}
        os.environ[_HANDOVER] = json.dumps({"root": str(self.run_root), "environ": replaced})

    def join(self, run_root: Path) -> None:
        """Share the controller's directory, if this worker's machine has it."""
        if run_root.is_dir():
            self._run_root = run_root
            if self._sandbox:
                self._sandbox.run_root = run_root

    def close(self) -> None:
        self.watch.cancel()
        if os.getpid() != self._pid:
            return
        os.environ.pop(_HANDOVER, None)
        try:
            if self._sandbox:
                self._sandbox.close()
        finally:
            self.dispose_of_directory()

    def dispose_of_directory(self) -> None:
        if self._own_directory:
            from pytest_windtunnel.sandbox import directory

            if self.kept_directory:
                directory.keep(self._own_directory, self.settings.retention_count)
            else:
                directory.remove(self._own_directory)

    def _take_handover(self) -> None:
        if text := os.environ.pop(_HANDOVER, None):
            from pytest_windtunnel.sandbox.home import set_environment

            handover = json.loads(text)
            set_environment(handover["environ"])
            self.join(Path(handover["root"]))

    def _refuse_if_unsafe(self) -> None:
        from pytest_windtunnel.compat.version import AIRFLOW, OLDEST, VERSION

        if AIRFLOW < OLDEST:
            raise pytest.UsageError(
                f"pytest-windtunnel needs Airflow {OLDEST[0]}.{OLDEST[1]} or later, and {VERSION} is installed."
            )
        if self._too_late:
            raise pytest.UsageError(
                "Airflow was imported before pytest-windtunnel could point it away from your real Airflow "
                "home. Import it inside a function in the plugin or script that loads first, or in conftest.py."
            )

    def _before_airflow(self) -> None:
        from pytest_windtunnel.compat.version import AIRFLOW, OLDEST

        # On an Airflow that we refuse, tests that use none of our features run as they always did.
        if AIRFLOW >= OLDEST:
            sandbox = self.sandbox()
            sandbox.guard()
            sys.path[:] = sandbox.import_path(sys.path)

    def _after_airflow(self) -> None:
        if self._sandbox:
            from pytest_windtunnel.sandbox import database

            self._sandbox.extend_import_path()
            database.on_airflow_import(self._sandbox)


_LIFECYCLE = pytest.StashKey[Lifecycle]()


def begin(config: pytest.Config, settings: Settings) -> None:
    lifecycle = config.stash[_LIFECYCLE] = Lifecycle(settings)
    config.add_cleanup(lifecycle.close)
    if settings.given:
        lifecycle.sandbox()


def has_begun(config: pytest.Config) -> bool:
    return _LIFECYCLE in config.stash


def lifecycle_of(config: pytest.Config) -> Lifecycle:
    return config.stash[_LIFECYCLE]


def sandbox_of(config: pytest.Config) -> Sandbox:
    return lifecycle_of(config).sandbox()
