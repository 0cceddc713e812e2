"""The process that imports Airflow once, so that each file costs only a fork.

pytest ── reaper ── fork server ─┬─ the scout
                                 ├─ one child a file
                                 └─ a branch: a fork server with more libraries ─ ...

A server only does as pytest asks. It runs no Dag file, and keeps no clock.
"""

from __future__ import annotations

import abc
import contextlib
import faulthandler
import gc
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from pytest_windtunnel.compat import names, package_metadata, patching, processor
from pytest_windtunnel.compat.listing import list_files
from pytest_windtunnel.errors import MissingNameError, WindtunnelError
from pytest_windtunnel.parsing import codec
from pytest_windtunnel.parsing.jobs import FileCheck, Job, StartState
from pytest_windtunnel.parsing.processes import conftest_replay, messages, new_interpreter, reset_process
from pytest_windtunnel.parsing.processes.huge_pages import gather_pages
from pytest_windtunnel.parsing.processes.messages import Channel, Word
from pytest_windtunnel.parsing.processes.preload import Preloaded
from pytest_windtunnel.parsing.processes.reaper import fork
from pytest_windtunnel.parsing.records import Listing, ServerStart
from pytest_windtunnel.parsing.spies.input_tracing import InputTrace
from pytest_windtunnel.parsing.spies.library_spies import names_read
from pytest_windtunnel.parsing.stopwatch import PATIENCE
from pytest_windtunnel.parsing.user_code import UserCode, read_source

# From this many files on, it pays to rehearse again after loading libraries.
_FILES_WORTH_A_REHEARSAL = 8
_FILES_WORTH_WARMING_UP = 3


def serve(state: StartState, fd: int) -> None:
    """Idles until the first request, starts Airflow, and then answers requests until pytest hangs up."""
    reset_process.shed_pytest(state)
    channel = Channel(fd)
    with contextlib.suppress(EOFError, ConnectionError):
        channel.receive()
        server = _ForkServer(state, channel)
        # Plugins and local settings run here, and one that hangs must say where.
        faulthandler.dump_traceback_later(PATIENCE, exit=True, file=2)
        try:
            channel.send(server.start())
        except MissingNameError as error:
            channel.send(error)
        faulthandler.cancel_dump_traceback_later()
        server.answer_requests()
    os._exit(0)


def after_conftests(state: StartState, main: Callable[..., None], fd: int) -> Callable[[], None]:
    """What a new interpreter runs in place of `main(state, fd)`."""
    return partial(conftest_replay.run_after_conftests, replace(state, wrap_hooks=()), partial(main, fd=fd))


class _ForkServer:
    """The modules that need Airflow are imported within its methods, since pytest imports this one too."""

    def __init__(self, state: StartState, channel: Channel) -> None:
        self._state = state
        self._channel = channel
        self._user_code = UserCode(state.folders)
        self._preloaded = Preloaded()
        self._plugin_errors: dict[str, str] = {}
        self._exit_statuses: dict[int, int] = {}
        # For each kind of work, the state of the abstract base classes when it was rehearsed.
        self._rehearsed: dict[object, object] = {}
        self._checks: tuple[FileCheck, ...] = ()

    def start(self) -> ServerStart:
        from pytest_windtunnel.parsing.spies.clock_spies import watch_clock

        def note_clock(kind: str) -> int:
            # Local settings or a plugin that look at the clock may judge a Dag differently tomorrow.
            trace.note_today()
            return 0

        with self._tracing() as trace, watch_clock(self._user_code, note_clock):
            self._plugin_errors = reset_process.start_airflow(self._state, self._user_code)
        from pytest_windtunnel.compat import shortcuts

        patching.keep_installed()
        shortcuts.install(reset_process.lasting_patches)
        reset_process.save_coverage()
        gc.freeze()
        return ServerStart(processor.import_timeout(""), trace.checkable)

    def answer_requests(self) -> None:
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                request, fds = self._channel.receive()
                self._collect_exit_statuses()
                self._do(request, fds)
                for fd in fds:
                    os.close(fd)

    def _do(self, request: messages.Request, fds: list[int]) -> None:
        match request:
            case messages.ListFolder():
                self._channel.send(self._list_folder(request.folder))
            case messages.GetExitStatus():
                self._channel.send(self._exit_statuses.pop(request.pid, None))
            case messages.ListModules():
                self._channel.send(frozenset(sys.modules))
            case messages.ForgetFolders():
                self._forget_folders()
            case messages.CompileHelpers():
                _compile_helpers(request.paths, self._checks)
            case messages.ParsePackageMetadata():
                package_metadata.parse_all()
            case messages.GatherPages():
                gather_pages()
            case messages.Rehearse():
                self._prepare(request.job, request.files)
            case messages.ForkChildren():
                for channel, output in zip(fds[::2], fds[1::2], strict=True):
                    pid = fork(partial(self._be_child, request, channel, output, fds))
                    # An earlier process may have had the same id.
                    self._exit_statuses.pop(pid, None)
            case messages.ForkBranch():
                fork(partial(self._be_branch, request, *fds))
            case messages.ForkScout():
                fork(partial(self._be_scout, request, *fds))

    def _collect_exit_statuses(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    return
                self._exit_statuses[pid] = os.waitstatus_to_exitcode(status)

    def _list_folder(self, folder: Path) -> Listing | str:
        try:
            with self._tracing() as trace:
                found = list_files(folder)
        except WindtunnelError as error:
            return str(error)
        return Listing(
            files=tuple(sorted([*found.imported, *found.foreign])),
            skipped=tuple(found.skipped),
            foreign=tuple(found.foreign),
            plugin_errors=self._plugin_errors,
            inputs=trace.checkable,
        )

    def _forget_folders(self) -> None:
        """The import system remembers which folders of `sys.path` are missing, and what the others hold."""
        for folder in list(sys.path_importer_cache):
            if folder in self._user_code:
                del sys.path_importer_cache[folder]

    def _prepare(self, job: Job, files: int) -> None:
        self._checks = job.checks
        if files >= _FILES_WORTH_WARMING_UP:
            _warm_up(job.checks)
        work = (job.checks, job.serialize)
        # Registering with any ABC empties the caches of all, and each child would walk every class to refill them.
        has_lost_caches = self._rehearsed.get(work) != abc.get_cache_token()
        if work not in self._rehearsed or (has_lost_caches and files >= _FILES_WORTH_A_REHEARSAL):
            # The user's settings may reject the sample, which costs only speed.
            with contextlib.suppress(Exception):
                self._parse_sample(job)
            for name in [name for name in sys.modules if name.startswith(processor.GENERATED)]:
                del sys.modules[name]
            self._rehearsed[work] = abc.get_cache_token()
        # A collection in a child would otherwise copy every page that holds an object.
        gc.freeze()

    def _parse_sample(self, job: Job) -> None:
        """Fills Airflow's lazy imports and caches once for all children."""
        from pytest_windtunnel.parsing.parsed_file import ParsedFile
        from pytest_windtunnel.parsing.processes import child

        spec = importlib.util.find_spec("pytest_windtunnel.compat.sample_dag")
        assert spec
        sample = Path(str(spec.origin))
        job = Job(str(sample), str(sample.parent), job.checks, job.serialize)
        with contextlib.ExitStack() as patches:
            # The user's policies and hooks must not see the sample.
            for name in ("dag_policy", "task_policy", "get_dagbag_import_timeout"):
                patches.enter_context(patching.wrapped(names.settings, name, lambda *args, **kwargs: 0))
            child.import_ahead(job.path)
            file = ParsedFile(job, replace(self._state, wrap_hooks=()), UserCode([job.path]))
            patches.enter_context(file.lookups.without_database())
            file.load(processor.empty_bag(sample, sample.parent))
            codec.dumps(file.record())

    def _be_child(self, request: messages.ForkChildren, channel: int, output: int, fds: list[int]) -> None:
        from pytest_windtunnel.parsing.processes import child

        os.setpgid(0, 0)
        reset_process.redirect_output(output)
        # At once: while any process holds these, pytest cannot tell that their owner has died.
        for fd in {*fds, self._channel.fd} - {channel}:
            os.close(fd)
        with contextlib.suppress(ConnectionError):
            os.write(channel, f"{Word.PID.value} {os.getpid()}\n".encode())
        if request.in_new_interpreter:
            main = after_conftests(self._state, _parse_unforked, channel)
            new_interpreter.become(main, self._state, [channel])
        child.run(self._state, self._user_code, self._preloaded, channel)

    def _be_branch(self, request: messages.ForkBranch, fd: int) -> None:
        self._take_over_line(fd, request.root)
        answer = self._preloaded.load(request.libraries, self._state, self._user_code)
        gc.freeze()
        self._channel.send(answer)
        self.answer_requests()

    def _be_scout(self, request: messages.ForkScout, fd: int) -> None:
        from pytest_windtunnel.parsing.processes import scout

        reset_process.discard_output()
        self._take_over_line(fd, request.root)
        scout.run(request, self._state, self._user_code, self._channel)

    def _take_over_line(self, fd: int, root: str) -> None:
        """For a fork that talks to pytest on a line of its own, and imports as a child would."""
        self._channel.close()
        self._channel = Channel(fd)
        self._channel.send(messages.Hello(os.getpid()))
        if root not in sys.path:
            sys.path.append(root)

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[InputTrace]:
        trace = InputTrace(self._user_code, self._state.environ)
        with contextlib.ExitStack() as stack:
            if self._state.caching:
                stack.enter_context(trace.watching())
            yield trace


def _warm_up(checks: tuple[FileCheck, ...]) -> None:
    for check in checks:
        # A child meets the same error, and reports it.
        with contextlib.suppress(Exception):
            warm_up = check.hook("warm_up")
            if warm_up:
                warm_up()


def _compile_helpers(paths: tuple[str, ...], checks: tuple[FileCheck, ...]) -> None:
    for path in paths:
        source = read_source(path)
        with contextlib.suppress(SyntaxError, ValueError, RecursionError):
            reset_process.compiled(source, path)
            names_read(source)
            for check in checks:
                read_helper = check.hook("read_helper")
                if read_helper:
                    read_helper(source)


def _parse_unforked(state: StartState, fd: int) -> None:
    """The life of a child that is a new interpreter."""
    reset_process.shed_pytest(state)
    user_code = UserCode(state.folders)
    # What Airflow says as it starts is not the file's output.
    output = os.dup(1)
    reset_process.discard_output()
    reset_process.start_airflow(state, user_code)
    from pytest_windtunnel.parsing.processes import child

    reset_process.redirect_output(output)
    child.run(state, user_code, Preloaded(), fd)
