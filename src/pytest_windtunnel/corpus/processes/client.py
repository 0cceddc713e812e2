"""pytest's handle on one template."""

from __future__ import annotations

import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from pytest_windtunnel.corpus.jobs import Job, Setup
from pytest_windtunnel.corpus.masking import Masker, secrets_in
from pytest_windtunnel.corpus.processes import pristine, spawn, template
from pytest_windtunnel.corpus.processes.keeper import Keeper
from pytest_windtunnel.corpus.processes.outcome import to_record
from pytest_windtunnel.corpus.records import FileRecord, Listing
from pytest_windtunnel.corpus.usercode import UserCode
from pytest_windtunnel.errors import WindtunnelError

_TIME_TO_START = 120.0


class TemplateLost(WindtunnelError):
    """The machinery failed, which says nothing yet about any file."""


class Template:
    def __init__(self, setup: Setup, *, fresh: bool = False, environ: dict[str, str] | None = None) -> None:
        """Forks now, to freeze this moment's state; `fresh` starts a new interpreter with `environ` added."""
        self._setup = setup = replace(setup, environ={**setup.environ, **(environ or {})})
        self._user_code = UserCode(setup.folders)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        ours, theirs = (end.detach() for end in socket.socketpair())

        def main() -> None:
            if fresh:
                spawn.execute(setup, theirs)
            pristine.shed_pytest(setup)
            template.serve(setup, theirs)

        self._control = Connection(ours)
        with Connection(theirs):
            self._keeper = Keeper(main, output=self._log.fileno(), close=(ours, theirs))
        self._started = False
        self._width: int | None = None
        self.closed = False

    def start(self) -> None:
        """Have it import Airflow, without waiting."""
        if not self._started:
            self._started = True
            self._send(_TIME_TO_START)

    @property
    def usual_width(self) -> int:
        """Airflow's `parsing_processes`."""
        self.start()
        if self._width is None:
            try:
                self._width = self._receive()
            except TemplateLost:
                raise WindtunnelError(
                    f"Airflow cannot start with this project's settings and plugins:\n{self._last_words()}"
                ) from None
        return self._width

    def list_folder(self, folder: Path) -> Listing:
        self._request("list", folder)
        if isinstance(reply := self._receive(), str):
            raise WindtunnelError(f"Airflow cannot list the Dag folder, and neither will production: {reply}")
        return reply

    def parse(
        self, next_job: Callable[[], Job | None], width: int, deadline: float | None = None
    ) -> Iterator[tuple[Job, FileRecord]]:
        """Jobs are asked for as late as possible, so that each can use what the earlier ones found."""
        self._request("width", width)
        known = _environment_secrets(self._setup.environ)
        pending = 0
        try:
            while True:
                while pending < (2 * width if width > 1 else 1) and (job := next_job()):
                    self._send(("parse", job))
                    pending += 1
                if not pending:
                    return
                outcome = self._receive(deadline)
                pending -= 1
                yield outcome.job, to_record(outcome, self._user_code, known)
        finally:
            # Answers that nobody waits for would be taken for those of the next request.
            if pending:
                self.close()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._keeper.close()
            self._control.close()
            self._log.close()

    def _request(self, request: str, argument: object) -> None:
        if self.usual_width:
            self._send((request, argument))

    def _send(self, message: object) -> None:
        try:
            self._control.send(message)
        except OSError:
            raise TemplateLost("the template process died") from None

    def _receive(self, deadline: float | None = None) -> Any:
        try:
            if deadline and (
                time.monotonic() > deadline or not self._control.poll(deadline - time.monotonic())
            ):
                raise TemplateLost("it ran past airflow_dag_bag_fanout_timeout")
            return self._control.recv()
        except (EOFError, OSError):
            raise TemplateLost("the template process died") from None
        except BaseException:
            self.close()
            raise

    def _last_words(self) -> str:
        """The end of its output, without the frames of libraries."""
        self._log.seek(max(0, self._log.seek(0, 2) - 20_000))
        text = self._log.read().decode(errors="replace").rpartition("Traceback (most recent call last):")[2]
        lines, hidden = [], False
        for line in text.splitlines():
            if line.startswith('  File "'):
                hidden = line.split('"')[1] not in self._user_code
            if line.strip() and not (hidden and line.startswith("  ")):
                lines.append(line)
        seeds = self._setup.seeds
        secrets = {*_environment_secrets(self._setup.environ)}
        for kind, values in (("variable", seeds.variables), ("connection", seeds.connections)):
            secrets.update(*(secrets_in(kind, value) for value in values.values()))
        return Masker(secrets).text("\n".join(lines[-20:])) or "It ended without a word."


def _environment_secrets(environ: dict[str, str]) -> frozenset[str]:
    """The longer ones only: these may never have been read, and a short one is too often a common word."""
    kinds = {"AIRFLOW_VAR_": "variable", "AIRFLOW_CONN_": "connection"}
    return frozenset(
        secret
        for name, value in environ.items()
        for prefix, kind in kinds.items()
        if name.startswith(prefix)
        for secret in secrets_in(kind, value)
        if len(secret) >= 8
    )
