"""The process that imports Airflow once, so that each file costs only a fork."""

from __future__ import annotations

import contextlib
import faulthandler
import os
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from pytest_windtunnel.corpus.jobs import Setup
from pytest_windtunnel.corpus.preload.guess import shared_imports
from pytest_windtunnel.corpus.processes import pristine
from pytest_windtunnel.corpus.processes.keeper import fork
from pytest_windtunnel.corpus.records import Listing, Start
from pytest_windtunnel.corpus.tracing import Trace, traced
from pytest_windtunnel.corpus.usercode import UserCode

SPARE_IS_READY = "spare"
# Below this many files, tidying the template's memory costs more than it saves.
_MANY = 50


def serve(setup: Setup, channel: int, spare_channel: int) -> None:
    """Idles until the first message, and then answers with a Start."""
    control = Connection(channel)
    with contextlib.suppress(EOFError, ConnectionError):
        patience = control.recv()
        user_code = UserCode(setup.folders)
        # Plugins and local settings run here, and one that hangs must say where.
        faulthandler.dump_traceback_later(patience, exit=True, file=2)
        with traced(setup, user_code) as trace:
            plugin_errors = pristine.start_airflow(setup, user_code)
        faulthandler.cancel_dump_traceback_later()
        _Server(control, spare_channel, setup, user_code, plugin_errors).run(trace)


class _Server:
    """Answers "list" with a Listing and each "parse" with an Outcome. "width" and "expect" need no answer."""

    def __init__(
        self,
        control: Connection,
        spare_channel: int,
        setup: Setup,
        user_code: UserCode,
        plugin_errors: dict[str, str],
    ) -> None:
        from pytest_windtunnel.corpus.processes.supervisor import Supervisor
        from pytest_windtunnel.corpus.processes.warming import Warmer

        self._control, self._setup, self._user_code = control, setup, user_code
        self._spare_channel: int | None = spare_channel
        self._is_spare = False
        self._plugin_errors = plugin_errors
        self._warmer = Warmer(setup, user_code, self._leave_spare)
        self._supervisor = Supervisor(setup, user_code, self._warmer.stash, [control.fileno(), spare_channel])

    def run(self, trace: Trace) -> None:
        from pytest_windtunnel.compat.parsing import processor
        from pytest_windtunnel.corpus.processes.child import save_coverage

        save_coverage()
        self._control.send(Start(processor.parsing_processes(), trace.checkable))
        self._loop()

    def _loop(self) -> None:
        from pytest_windtunnel.corpus.processes.warming import gather_pages

        supervisor, warmer = self._supervisor, self._warmer
        while True:
            while self._control.poll():
                self._answer(*self._control.recv())
            if supervisor.queue and supervisor.is_idle:
                job = supervisor.queue[0]
                if not warmer.is_ready_for(job):
                    supervisor.dismiss_waiting()
                    warmer.prepare(job)
                    if supervisor.expected >= _MANY:
                        gather_pages()
            # Nobody would watch the children's clocks during an import, so they finish first.
            supervisor.paused = bool(warmer.due)
            for outcome in supervisor.step():
                if not self._is_spare:
                    warmer.hear(outcome.libraries)
                self._control.send(outcome)

    def _answer(self, request: str, argument: Any) -> None:
        if request == "parse":
            self._supervisor.queue.append(argument)
        elif request == "width":
            self._supervisor.width = argument
        elif request == "list":
            self._control.send(self._list(argument))
        elif not self._is_spare:
            paths, root = argument
            self._warmer.expect(*shared_imports(paths, root, self._user_code))
            self._supervisor.expected = len(paths)

    def _list(self, folder: Path) -> Listing | str:
        from pytest_windtunnel.compat.parsing import processor

        try:
            with traced(self._setup, self._user_code) as trace:
                files, skipped = processor.list_files(folder)
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        return Listing(tuple(files), tuple(skipped), self._plugin_errors, trace.checkable)

    def _leave_spare(self) -> None:
        """A copy from before any library was preloaded, for the files that could tell."""
        if (channel := self._spare_channel) is None:
            return
        self._spare_channel = None

        def serve_as_spare() -> None:
            self._control.close()
            self._control, self._is_spare, self._warmer.due = Connection(channel), True, []
            self._supervisor.channels = [channel]
            self._supervisor.forget()
            with contextlib.suppress(EOFError, ConnectionError):
                self._loop()

        fork(serve_as_spare)
        os.close(channel)
        self._supervisor.channels.remove(channel)
        self._control.send(SPARE_IS_READY)
