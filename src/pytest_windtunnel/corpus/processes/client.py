"""pytest's handle on one template."""

from __future__ import annotations

import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from pytest_windtunnel.corpus.jobs import NEEDS_SPARE, Job, Setup
from pytest_windtunnel.corpus.masking import Masker, secrets_in
from pytest_windtunnel.corpus.processes import pristine, spawn, template
from pytest_windtunnel.corpus.processes.keeper import Keeper
from pytest_windtunnel.corpus.processes.outcome import to_record
from pytest_windtunnel.corpus.records import FileRecord, Listing, Start
from pytest_windtunnel.corpus.usercode import UserCode
from pytest_windtunnel.errors import WindtunnelError

_TIME_TO_START = 120.0


class TemplateLost(WindtunnelError):
    """The machinery failed, which says nothing yet about any file."""


class TemplateDied(TemplateLost):
    def __str__(self) -> str:
        return "the template process died"


class SpareTookOver(TemplateDied):
    """Most likely a library hung or crashed as it was preloaded. The files in flight must be asked for again."""


class Template:
    def __init__(self, setup: Setup, *, fresh: bool = False, environ: dict[str, str] | None = None) -> None:
        """Forks now, to freeze this moment's state; `fresh` starts a new interpreter with `environ` added."""
        self._setup = setup = replace(setup, environ={**setup.environ, **(environ or {})})
        self._user_code = UserCode(setup.folders)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        pairs = [[end.detach() for end in socket.socketpair()] for _ in ("main", "spare")]
        ours, theirs = map(list, zip(*pairs, strict=True))

        def main() -> None:
            if fresh:
                spawn.execute(setup, theirs)
            pristine.shed_pytest(setup)
            template.serve(setup, *theirs)

        self._keeper = Keeper(
            main, output=self._log.fileno(), ours=ours, theirs=theirs, scratch=setup.scratch
        )
        self._main: Connection = Connection(ours[0])
        self._spare: Connection = Connection(ours[1])
        self._asked_to_start = False
        # Once libraries are preloaded, there is also a copy of the template that has none.
        self.has_spare = False
        self.closed = False

    def start(self) -> None:
        """Have it import Airflow, without waiting."""
        if not self._asked_to_start:
            self._asked_to_start = True
            with suppress(TemplateLost):
                self._send(self._main, _TIME_TO_START)

    @cached_property
    def started(self) -> Start:
        self.start()
        try:
            return self._receive(self._main)
        except TemplateLost:
            problem = "Airflow cannot start with this project's settings and plugins"
            raise WindtunnelError(f"{problem}:\n{self._last_words()}") from None

    @property
    def usual_width(self) -> int:
        return self.started.parsing_processes

    def list_folder(self, folder: Path) -> Listing:
        self._request(self._main, "list", folder)
        if isinstance(reply := self._receive(self._main), str):
            raise WindtunnelError(f"Airflow cannot list the Dag folder, and neither will production: {reply}")
        return reply

    def expect(self, paths: Sequence[str], root: str) -> None:
        """Lets it import ahead what these files share."""
        self._request(self._main, "expect", (paths, root))

    def parse(
        self,
        next_job: Callable[[], Job | None],
        width: int,
        deadline: float | None = None,
        *,
        spare: bool = False,
    ) -> Iterator[tuple[Job, FileRecord]]:
        """Jobs are asked for as late as possible, so that each can use what the earlier ones found."""
        channel = self._spare if spare else self._main
        self._request(channel, "width", width)
        known = _environment_secrets(self._setup.environ)
        pending = 0
        # Those that could tell that a library was preloaded.
        again: list[Job] = []
        try:
            while True:
                while pending < (2 * width if width > 1 else 1) and (job := next_job()):
                    self._send(channel, ("parse", job))
                    pending += 1
                if not pending and not again:
                    return
                if not pending:
                    jobs, again = iter(again), []
                    yield from self.parse(partial(next, jobs, None), width, deadline, spare=True)
                    continue
                outcome = self._receive(channel, deadline)
                pending -= 1
                record = to_record(outcome, self._user_code, known)
                if self.has_spare and not spare and _is_doubtful(record):
                    again.append(outcome.job)
                else:
                    yield outcome.job, record
        except TemplateDied:
            if self.has_spare and not spare:
                self._main.close()
                self._main, self.has_spare, pending = self._spare, False, 0
                raise SpareTookOver from None
            raise
        finally:
            # Answers that nobody waits for would be taken for those of the next request.
            if pending:
                self.close()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._keeper.close()
            for resource in (self._main, self._spare, self._log):
                resource.close()

    def _request(self, channel: Connection, request: str, argument: object) -> None:
        if self.started:
            self._send(channel, (request, argument))

    def _send(self, channel: Connection, message: object) -> None:
        try:
            channel.send(message)
        except OSError:
            raise TemplateDied from None

    def _receive(self, channel: Connection, deadline: float | None = None) -> Any:
        if deadline and (time.monotonic() > deadline or not channel.poll(deadline - time.monotonic())):
            raise TemplateLost("it ran past airflow_dag_bag_fanout_timeout")
        try:
            message = channel.recv()
        except (EOFError, OSError):
            raise TemplateDied from None
        except BaseException:
            self.close()
            raise
        if message == template.SPARE_IS_READY:
            self.has_spare = True
            return self._receive(channel, deadline)
        return message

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


def _is_doubtful(record: FileRecord) -> bool:
    """A file is not blamed for what a hidden module could cause, until it also fails with none hidden."""
    kinds = {failure.kind for failure in record.failures}
    lacks_values = any(lookup.outcome != "found" for lookup in record.lookups)
    return NEEDS_SPARE in kinds or (not lacks_values and not kinds.isdisjoint(("AttributeError", "KeyError")))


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
