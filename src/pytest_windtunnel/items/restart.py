"""Start a watch afresh, in a new pytest. The first pytest stays above it, so that a broken conftest ends nothing."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Generator
from typing import Any

import pytest

from pytest_windtunnel.items.changes import changes_in, folders_of
from pytest_windtunnel.parsing.spies.fingerprints import Fingerprints, Snapshot

# The exit status with which a watch asks for a new pytest.
AFRESH = 75
_SUPERVISOR = "PYTEST_WINDTUNNEL_WATCH"


class RestartPlugin:
    """The first pytest becomes the supervisor of the later ones when its watch asks for a new pytest.

    It is made before the conftest files load, so that each new pytest gets the environment that they found.
    """

    def __init__(self) -> None:
        self._supervisor = int(os.environ.pop(_SUPERVISOR, 0))
        self._environ = {**os.environ, _SUPERVISOR: str(os.getpid())}
        self._cwd = os.getcwd()
        if self._supervisor:
            signal.signal(signal.SIGINT, interrupt_once)
        # What to wait on if the new pytest cannot start.
        self.inputs: list[str] = []

    @property
    def is_abandoned(self) -> bool:
        """Whether this pytest had a supervisor, which has died."""
        return self._supervisor not in (0, os.getppid())

    @pytest.hookimpl(hookwrapper=True)
    def pytest_cmdline_main(self) -> Generator[None, Any]:
        outcome = yield
        if not outcome.excinfo and outcome.get_result() == AFRESH and not self._supervisor:
            with contextlib.suppress(KeyboardInterrupt):
                self._supervise()
            outcome.force_result(pytest.ExitCode.INTERRUPTED)

    def _supervise(self) -> None:
        while True:
            before = self._fingerprints()
            if self._run() != AFRESH:
                self._wait_for_a_mend(before)

    def _wait_for_a_mend(self, before: dict[str, str]) -> None:
        print("pytest has stopped. A change to its settings starts it again; Ctrl-C ends.", flush=True)
        with contextlib.closing(changes_in(folders_of(self.inputs))) as changes:
            next(changes)
            while self._fingerprints() == before:
                paths = next(filter(None, changes))
                # A conftest may have begun to import another module, and that one may be at fault.
                if any(path.endswith(".py") for path in paths):
                    return

    def _fingerprints(self) -> dict[str, str]:
        return Snapshot(Fingerprints({"AIRFLOW_HOME": os.devnull})).of(self.inputs)

    def _run(self) -> int:
        process = subprocess.Popen([sys.executable, *sys.orig_argv[1:]], env=self._environ, cwd=self._cwd)
        try:
            return process.wait()
        except KeyboardInterrupt:
            # A terminal has told it already, but `kill` has not.
            process.send_signal(signal.SIGINT)
            process.wait()
            raise


def interrupt_once(*args: object) -> None:
    """Handles Ctrl-C, and ignores any further one, which would cut the cleaning up short."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    raise KeyboardInterrupt
