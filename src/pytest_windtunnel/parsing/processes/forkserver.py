"""The process that imports Airflow once, so that each file costs only a fork.

pytest ── reaper ── fork server ─┬─ one child a file
                                 └─ a branch: a fork server with more libraries ─ ...

A server only does as pytest asks. It runs no Dag file, and keeps no clock.
"""

from __future__ import annotations

import abc
import contextlib
import ctypes
import faulthandler
import gc
import importlib.util
import os
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from pytest_windtunnel.compat import names, patching, processor
from pytest_windtunnel.compat.listing import list_files
from pytest_windtunnel.errors import WindtunnelError
from pytest_windtunnel.parsing import codec
from pytest_windtunnel.parsing.jobs import Job, StartState
from pytest_windtunnel.parsing.processes import conftest_replay, new_interpreter, preload, reset_process
from pytest_windtunnel.parsing.processes.reaper import fork
from pytest_windtunnel.parsing.records import Listing, ServerStart
from pytest_windtunnel.parsing.spies.input_tracing import InputTrace
from pytest_windtunnel.parsing.stopwatch import PATIENCE
from pytest_windtunnel.parsing.user_code import UserCode, read_source, shared_tree

_MADV_COLLAPSE = 25
_HUGE_PAGE = 2 << 20
# From this many files on, it pays to rehearse again after a preload, and to tidy the server's memory.
_SEVERAL, _MANY = 8, 40


class Channel:
    """One end of the line between pytest and a server. A message may carry file descriptors."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._connection: Connection = Connection(fd)

    def send(self, message: object, fds: Sequence[int] = ()) -> None:
        self._connection.send((message, len(fds)))
        if fds:
            with self._socket() as line:
                socket.send_fds(line, [b"."], fds)

    def receive(self) -> tuple[Any, list[int]]:
        message, count = self._connection.recv()
        if not count:
            return message, []
        with self._socket() as line:
            return message, socket.recv_fds(line, 1, count)[1]

    def has_message(self) -> bool:
        return self._connection.poll()

    def close(self) -> None:
        self._connection.close()

    def hang_up(self) -> None:
        """The other end notices, even while a fork of this process holds this one."""
        with contextlib.suppress(OSError), self._socket() as line:
            line.shutdown(socket.SHUT_RDWR)
        self.close()

    def _socket(self) -> socket.socket:
        # The class in C: a plugin such as pytest-socket may have replaced the one in the module.
        line: Any = socket.SocketType(fileno=os.dup(self.fd))
        line.setblocking(True)
        return contextlib.closing(line)  # type: ignore[return-value]


def serve(state: StartState, fd: int) -> None:
    """Idles until the first message, and then answers with a ServerStart."""
    reset_process.shed_pytest(state)
    channel = Channel(fd)
    with contextlib.suppress(EOFError, ConnectionError):
        channel.receive()
        server = _ForkServer(state, channel)
        # Plugins and local settings run here, and one that hangs must say where.
        faulthandler.dump_traceback_later(PATIENCE, exit=True, file=2)
        started = server.start()
        faulthandler.cancel_dump_traceback_later()
        channel.send(started)
        server.answer_requests()
    os._exit(0)


class _ForkServer:
    """Each request names one of the public methods, and gets an answer if that returns a tuple of one."""

    def __init__(self, state: StartState, channel: Channel) -> None:
        self._state, self._channel = state, channel
        self._user_code = UserCode(state.folders)
        self._preloaded = preload.Preloaded()
        self._plugin_errors: dict[str, str] = {}
        self._statuses: dict[int, int] = {}
        # For each kind of work, the state of the ABCs when it was rehearsed.
        self._rehearsed: dict[object, object] = {}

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
        return ServerStart(processor.import_timeout(""), trace.checkable)

    def answer_requests(self) -> None:
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                (name, *arguments), fds = self._channel.receive()
                with contextlib.suppress(ChildProcessError):
                    while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                        self._statuses[ended[0]] = os.waitstatus_to_exitcode(ended[1])
                if answer := getattr(self, name)(*arguments, *([fds] if fds else [])):
                    self._channel.send(*answer)
                for fd in fds:
                    os.close(fd)

    def list_folder(self, folder: Path) -> tuple[Listing | str]:
        try:
            with self._tracing() as trace:
                found = list_files(folder)
        except WindtunnelError as error:
            return (str(error),)
        listing = Listing(
            files=tuple(sorted([*found.imported, *found.foreign])),
            skipped=tuple(found.skipped),
            foreign=tuple(found.foreign),
            plugin_errors=self._plugin_errors,
            inputs=trace.checkable,
        )
        return (listing,)

    def exit_status(self, pid: int) -> tuple[int | None]:
        return (self._statuses.pop(pid, None),)

    def still_missing(self, libraries: set[str]) -> tuple[set[str]]:
        return (preload.still_missing(libraries),)

    def preloaded_inputs(self) -> tuple[dict[str, str] | None]:
        return (self._preloaded.inputs,)

    def forget_folders(self) -> None:
        """The import system remembers which folders of `sys.path` are missing, and what the others hold."""
        for folder in list(sys.path_importer_cache):
            if folder in self._user_code:
                del sys.path_importer_cache[folder]

    def compile_helpers(self, paths: list[str]) -> None:
        for path in paths:
            with contextlib.suppress(SyntaxError, ValueError, RecursionError):
                reset_process.compiled(source := read_source(path), path)
                shared_tree(source)

    def rehearse(self, job: Job, files: int) -> None:
        """Parse a sample, which fills Airflow's lazy imports and caches once for all children."""
        from pytest_windtunnel.parsing.processes import child

        # Registering with any ABC empties the caches of all, and each child would walk every class to refill them.
        work, token = (job.checks, job.serialize), abc.get_cache_token()
        if work not in self._rehearsed or (token != self._rehearsed[work] and files >= _SEVERAL):
            spec = importlib.util.find_spec("pytest_windtunnel.compat.sample_dag")
            sample = (spec and spec.origin) or ""
            job = Job(sample, os.path.dirname(sample), job.checks, job.serialize)
            state = replace(self._state, wrap_hooks=())
            # The user's settings may reject the sample, which costs only speed. Their policies must not see it.
            with contextlib.suppress(Exception), contextlib.ExitStack() as patches:
                for name in ("dag_policy", "task_policy", "get_dagbag_import_timeout"):
                    patches.enter_context(patching.wrapped(names.settings, name, lambda *args, **kwargs: 30))
                codec.dumps(
                    child.parse(job, state, UserCode([sample]), preload.Preloaded(), lambda *said: None)
                )
            for name in [name for name in sys.modules if name.startswith(processor.GENERATED)]:
                del sys.modules[name]
            self._rehearsed[work] = abc.get_cache_token()
        # A collection in a child would otherwise copy every page that holds an object.
        gc.freeze()
        if files >= _MANY:
            _gather_pages()

    def fork_children(self, in_new_interpreter: bool, fds: list[int]) -> None:
        """Two descriptors for each: its channel and its output."""
        for channel, output in zip(fds[::2], fds[1::2], strict=True):
            fork(partial(self._be_child, in_new_interpreter, channel, output, fds))

    def fork_branch(self, libraries: list[str], root: str, fds: list[int]) -> None:
        """The branch answers on its own channel: with its process id, and then with a BranchResult."""
        fork(partial(self._be_branch, libraries, root, *fds))

    def _be_child(self, in_new_interpreter: bool, channel: int, output: int, fds: list[int]) -> None:
        from pytest_windtunnel.parsing.processes import child

        os.setpgid(0, 0)
        os.dup2(output, 1)
        os.dup2(output, 2)
        # At once: while any process holds these, pytest cannot tell that their owner has died.
        for fd in {*fds, self._channel.fd} - {channel}:
            os.close(fd)
        with contextlib.suppress(ConnectionError):
            os.write(channel, b"pid %d\n" % os.getpid())
        if in_new_interpreter:
            new_interpreter.become(
                after_conftests(self._state, _parse_unforked, channel), self._state, [channel]
            )
        child.run(self._state, self._user_code, self._preloaded, channel)

    def _be_branch(self, libraries: list[str], root: str, fd: int) -> None:
        self._channel.close()
        self._channel = Channel(fd)
        self._channel.send(os.getpid())
        if root not in sys.path:
            # A library may look for a module of the user's, and must find what it would find in a child.
            sys.path.append(root)
        self._preloaded, result = preload.preload(libraries, self._preloaded, self._state, self._user_code)
        gc.freeze()
        self._channel.send(result)
        self.answer_requests()

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[InputTrace]:
        trace = InputTrace(self._user_code, self._state.environ)
        with trace.watching() if self._state.caching else contextlib.nullcontext():
            yield trace


def after_conftests(state: StartState, main: Callable[..., None], fd: int) -> Callable[[], None]:
    """What a new interpreter runs in place of `main(state, fd)`."""
    return partial(conftest_replay.run_after_conftests, replace(state, wrap_hooks=()), partial(main, fd=fd))


def _parse_unforked(state: StartState, fd: int) -> None:
    reset_process.shed_pytest(state)
    user_code = UserCode(state.folders)
    # What Airflow says as it starts is not the file's output.
    output = os.dup(1)
    _redirect_output(os.open(os.devnull, os.O_WRONLY))
    reset_process.start_airflow(state, user_code)
    from pytest_windtunnel.parsing.processes import child

    _redirect_output(output)
    child.run(state, user_code, preload.Preloaded(), fd)


def _redirect_output(fd: int) -> None:
    os.dup2(fd, 1)
    os.dup2(fd, 2)


def _gather_pages() -> None:
    """Move the heap onto huge pages, which Linux 6.1 and later forks and frees in half the time."""
    if sys.platform != "linux":
        return
    madvise = ctypes.CDLL(None).madvise
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        span, mode, _, _, _, *name = line.split()
        start, end = (int(address, 16) for address in span.split("-"))
        start, end = -(-start // _HUGE_PAGE) * _HUGE_PAGE, end // _HUGE_PAGE * _HUGE_PAGE
        if mode == "rw-p" and name in ([], ["[heap]"]) and start < end:
            madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_COLLAPSE)
