"""pytest's side of the parsing processes: it starts the fork server, and replaces it if it is lost."""

from __future__ import annotations

import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from pytest_windtunnel.errors import MissingNameError, WindtunnelError
from pytest_windtunnel.parsing import masking
from pytest_windtunnel.parsing.jobs import FileCheck, Job, StartState
from pytest_windtunnel.parsing.processes import forkserver, new_interpreter
from pytest_windtunnel.parsing.processes.batch import Batch, BatchSetup
from pytest_windtunnel.parsing.processes.branch_plan import LibraryKnowledge
from pytest_windtunnel.parsing.processes.messages import ForgetFolders, ListFolder, StartAirflow
from pytest_windtunnel.parsing.processes.reaper import Reaper
from pytest_windtunnel.parsing.processes.server_handle import ServerHandle, ServerLost
from pytest_windtunnel.parsing.records import Failure, FileRecord, Listing, Location, ServerStart
from pytest_windtunnel.parsing.secret_parts import environment_secrets, seeded_secrets
from pytest_windtunnel.parsing.stopwatch import PATIENCE
from pytest_windtunnel.parsing.user_code import UserCode

# Each child holds its libraries in memory, so more than this takes the fan-out options.
_USUAL_WIDTH = 4
_LAST_BYTES_OF_OUTPUT = 20_000


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class Pool:
    """Forks a server at once, to freeze this moment's state. The server imports Airflow when first needed.

    If it is lost, a new interpreter takes its place, since another fork of pytest would no longer be clean.
    Where forks are unsafe, the server is a new interpreter from the start.
    """

    def __init__(self, state: StartState, *, keeps_servers: bool = False) -> None:
        """With `keeps_servers`, branches last from one parse to the next."""
        self.state = state
        self.user_code = UserCode(state.folders)
        self.knowledge = LibraryKnowledge()
        # Why the parse had to fall back to one file at a time.
        self.notes: list[str] = []
        self._keeps_servers = keeps_servers
        self._has_refreshed = False
        self._reaper: Reaper | None = None
        self._started: ServerStart | None = None
        self._is_starting = False
        self._expected_checks: tuple[FileCheck, ...] = ()
        if new_interpreter.forks_are_safe():
            self._open(in_new_interpreter=False)

    def start(self) -> None:
        """Has the server import Airflow, without waiting for it."""
        if not self._reaper:
            self._open(in_new_interpreter=True)
        if not self._is_starting:
            self._is_starting = True
            with contextlib.suppress(ServerLost):
                self._server.line.tell(StartAirflow())

    def expect(self, job: Job) -> None:
        """Has pytest load the job's checks while it waits for Airflow, should it have to wait."""
        self._expected_checks = job.checks

    @property
    def started(self) -> ServerStart:
        """The server's first answer. Reading it waits until Airflow is up."""
        self.start()
        if self._started:
            return self._started
        began = time.monotonic()
        try:
            with self._closing_on_error():
                for check in self._expected_checks:
                    check.hook("trials")
                started: ServerStart | MissingNameError = self._server.line.hear()
                if isinstance(started, MissingNameError):
                    raise started
        except ServerLost:
            # Some libraries do not survive a fork, which is no fault of the project.
            if self._is_a_fork and time.monotonic() - began < PATIENCE / 2:
                return self.started
            problem = "Airflow cannot start with this project's settings and plugins"
            raise WindtunnelError(f"{problem}:\n{self._last_words()}") from None
        self._started = started
        return started

    def refresh(self, is_current: Callable[[dict[str, str] | None], bool]) -> None:
        """After a save: gives up the servers that have died, or whose libraries read a changed file."""
        self.notes.clear()
        self.knowledge.reconsider_refusals()
        if not (self._reaper and self._started):
            return
        # An idle server has nothing to say, unless its line has closed.
        if self._server.line.channel.has_message():
            self.close()
            return
        for branch in self._server.branches_below():
            if branch.line.channel.has_message() or not is_current(branch.inputs):
                branch.close()
        for server in (self._server, *self._server.branches_below()):
            with contextlib.suppress(ServerLost):
                server.line.tell(ForgetFolders())
        self._has_refreshed = True

    def import_folders(self, root: str) -> list[str]:
        """The folders of the user's that a Dag file below `root` can import from."""
        folders = dict.fromkeys((*self.state.path, root))
        return [folder for folder in folders if folder in self.user_code]

    def list_folder(self, folder: Path) -> Listing:
        self.started  # noqa: B018
        with self._closing_on_error():
            listing = self._server.line.ask(ListFolder(folder))
        if isinstance(listing, str):
            raise WindtunnelError(listing)
        return listing

    def parse(
        self,
        paths: Sequence[str],
        make_job: Callable[[str], Job],
        *,
        width: int | None = None,
        seconds: float | None = None,
    ) -> Iterator[FileRecord]:
        """Yields one masked record for each path, in no particular order.

        Jobs are made as late as possible, so that each can use what the earlier ones found.
        """
        todo = dict.fromkeys(paths)
        while todo:
            batch = self._new_batch(make_job, width)
            chosen = list(todo)
            if self.notes:
                # After a fallback, only the file in flight can be to blame for another loss.
                chosen = chosen[:1]
            try:
                with self._closing_on_error(), contextlib.closing(batch):
                    for record in batch.run(chosen, seconds):
                        del todo[record.path]
                        yield record
            except ServerLost as error:
                seconds = None
                if self.notes or len(todo) == 1:
                    path = next(iter(todo))
                    del todo[path]
                    failure = Failure(Location(path), "crash", "killed the process that it was forked from")
                    yield FileRecord(path, failures=(failure,))
                else:
                    self.notes.append(
                        f"The parallel parse failed ({error}), so the rest went one file at a time."
                    )

    def close(self) -> None:
        if not self._reaper:
            return
        self._reaper.close()
        self._reaper = None
        self._server.close()
        size = self._log.seek(0, os.SEEK_END)
        self._log.seek(max(0, size - _LAST_BYTES_OF_OUTPUT))
        self._output = self._log.read().decode(errors="replace")
        self._log.close()

    def _new_batch(self, make_job: Callable[[str], Job], width: int | None) -> Batch:
        import_limit = self.started.import_timeout
        if import_limit <= 0:
            import_limit = PATIENCE
        setup = BatchSetup(
            state=self.state,
            user_code=self.user_code,
            root_server=self._server,
            knowledge=self.knowledge,
            make_job=make_job,
            width=width or min(usable_cores(), _USUAL_WIDTH),
            import_limit=import_limit,
            keeps_branches=self._keeps_servers,
            follows_a_save=self._has_refreshed,
        )
        return Batch(setup)

    def _open(self, *, in_new_interpreter: bool) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._server = ServerHandle()
        self._server.open()
        self._is_a_fork = not in_new_interpreter
        self._is_starting = False
        self._started = None
        line = self._server.line
        main: Callable[[], None] = partial(forkserver.serve, self.state, line.theirs)
        if in_new_interpreter:
            main = forkserver.after_conftests(self.state, forkserver.serve, line.theirs)
        self._reaper = Reaper(
            main,
            self.state,
            output=self._log.fileno(),
            ours=line.channel.fd,
            theirs=line.theirs,
            in_new_interpreter=in_new_interpreter,
        )

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        """An answer that nobody waits for would be taken for that of the next request."""
        try:
            yield
        except BaseException:
            self.close()
            raise

    def _last_words(self) -> str:
        """The end of the server's output, without the frames of libraries."""
        lines = []
        is_librarys_frame = False
        for line in self._output.rpartition("Traceback (most recent call last):")[2].splitlines():
            if line.startswith('  File "'):
                is_librarys_frame = line.split('"')[1] not in self.user_code
            if line.strip() and not (is_librarys_frame and line.startswith("  ")):
                lines.append(line)
        secrets = environment_secrets(self.state.environ) | seeded_secrets(self.state.seeds)
        masker = masking.Masker(secrets, lambda: "\n".join(line for line in lines if line.startswith("  ")))
        return masker.text("\n".join(lines[-20:])) or "It ended without a word."
