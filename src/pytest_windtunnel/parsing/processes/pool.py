"""pytest's side of the parsing processes: it keeps them at work, owns their timeouts, and gives second tries."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

from pytest_windtunnel.errors import WindtunnelError
from pytest_windtunnel.parsing import masking
from pytest_windtunnel.parsing.jobs import Job, StartState
from pytest_windtunnel.parsing.processes import forkserver, new_interpreter, preload
from pytest_windtunnel.parsing.processes.child_handle import TICK, ChildHandle
from pytest_windtunnel.parsing.processes.reaper import Reaper
from pytest_windtunnel.parsing.processes.tries import Result, Steps, Tries, Try
from pytest_windtunnel.parsing.records import Failure, FileRecord, Listing, Location, ServerStart
from pytest_windtunnel.parsing.secret_parts import environment_secrets, seeded_secrets
from pytest_windtunnel.parsing.stopwatch import PATIENCE, Stopwatch
from pytest_windtunnel.parsing.user_code import UserCode

# After a fork the server faults on every page that it writes, so it pays to fork several times in a row.
_BATCH = 8
# The branches that a watch keeps. Each holds its libraries in memory.
_MOST_KEPT = 24
# Each child holds its libraries in memory, so more than this takes the fan-out options.
_USUAL_WIDTH = 4
# A file that takes this long, and is to be parsed again, has its libraries imported ahead.
_WORTH_A_BRANCH = 0.25


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class ServerLost(WindtunnelError):
    """The machinery failed, which says nothing yet about any file."""


class _ServerHandle:
    """pytest's end of one fork server."""

    def __init__(self) -> None:
        ours, self.theirs = (end.detach() for end in socket.socketpair())
        self.channel = forkserver.Channel(ours)
        self._idle_children: list[ChildHandle] = []

    def tell(self, *request: object, fds: Sequence[int] = ()) -> None:
        try:
            self.channel.send(request, fds)
        except OSError:
            raise ServerLost("the fork server died") from None
        finally:
            for fd in fds:
                os.close(fd)

    def hear(self) -> Any:
        try:
            return self.channel.receive()[0]
        except (EOFError, OSError):
            raise ServerLost("the fork server died") from None

    def ask(self, *request: object) -> Any:
        self.tell(*request)
        return self.hear()

    def child(self, expected: int, *, in_new_interpreter: bool) -> ChildHandle:
        idle = [] if in_new_interpreter else self._idle_children
        if not idle:
            count = 1 if in_new_interpreter else min(_BATCH, expected)
            idle += [ChildHandle(lambda pid: self.ask("exit_status", pid)) for _ in range(count)]
            self.tell("fork_children", in_new_interpreter, fds=[fd for child in idle for fd in child.theirs])
        return idle.pop(0)

    def close(self) -> None:
        """The server ends when its channel does."""
        self.channel.hang_up()
        while self._idle_children:
            self._idle_children.pop().close()


class Pool:
    """Forks a server at once, to freeze this moment's state. The server imports Airflow when first needed.

    If it is lost, a new interpreter takes its place, since another fork of pytest would no longer be clean.
    Where forks are unsafe, the server is a new interpreter from the start.
    """

    def __init__(self, state: StartState, *, keeps_servers: bool = False) -> None:
        """With `keeps_servers`, branches last from one parse to the next."""
        self.state = state
        self._keeps_servers = keeps_servers
        self._has_refreshed = False
        self.user_code = UserCode(state.folders)
        # Why the parse had to fall back to one file at a time.
        self.notes: list[str] = []
        self._reaper: Reaper | None = None
        self._started: ServerStart | None = None
        self._is_starting = False
        # What can be done for the first parse while Airflow loads, and the reader that it fills.
        self._chores: Iterator[object] = iter(())
        self._reader: preload.ImportReader | None = None
        if new_interpreter.forks_are_safe():
            self._open(in_new_interpreter=False)

    def refresh(self, is_current: Callable[[dict[str, str] | None], bool]) -> None:
        """After the project has changed: give up the servers that have died, or whose libraries read a changed file."""
        self.notes.clear()
        if not (self._reaper and self._started):
            return
        # An idle server has nothing to say, unless its channel has closed.
        if self._server.channel.has_message():
            self.close()
            return
        for node in self._root.branches_below():
            if node.server.channel.has_message() or not is_current(node.inputs):
                node.close()
        for node in (self._root, *self._root.branches_below()):
            with contextlib.suppress(ServerLost):
                node.server.tell("forget_folders")
        self._has_refreshed = True

    def start(self) -> None:
        """Have the server import Airflow, without waiting."""
        if not self._reaper:
            self._open(in_new_interpreter=True)
        if not self._is_starting:
            self._is_starting = True
            with contextlib.suppress(ServerLost):
                self._server.tell("start")

    def expect(self, folder: Path, job: Job) -> None:
        """The wait for Airflow is then spent on reading the folder's imports and on loading the job's checks."""
        if not self._started:
            reader = self._reader = preload.ImportReader(self.import_folders(job.root))
            paths = (os.path.join(at, name) for at, _, names in os.walk(folder) for name in names)
            hooks = (check.hook("trials") for check in job.checks)
            self._chores = chain(hooks, map(reader.read_ahead, filter(_is_small_module, paths)))

    @property
    def started(self) -> ServerStart:
        self.start()
        began = time.monotonic()
        try:
            with self._closing_on_error():
                for _ in () if self._started else self._chores:
                    if self._server.channel.has_message():
                        break
                self._started = self._started or self._server.hear()
        except ServerLost:
            # Some libraries do not survive a fork, which is no fault of the project.
            if self._is_a_fork and time.monotonic() - began < PATIENCE / 2:
                return self.started
            problem = "Airflow cannot start with this project's settings and plugins"
            raise WindtunnelError(f"{problem}:\n{self._last_words}") from None
        return self._started

    def import_folders(self, root: str) -> list[str]:
        """The folders of the user's that a Dag file below `root` can import from."""
        folders = dict.fromkeys((*self.state.path, root))
        return [folder for folder in folders if folder in self.user_code]

    def import_reader(self, root: str) -> preload.ImportReader:
        reader, self._reader, folders = self._reader, None, self.import_folders(root)
        return reader if reader and reader.folders == folders else preload.ImportReader(folders)

    def list_folder(self, folder: Path) -> Listing:
        self.started  # noqa: B018
        with self._closing_on_error():
            listing = self._server.ask("list_folder", folder)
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
            self.started  # noqa: B018
            root = self._root if self._keeps_servers else _Node(self._server)
            # A file that was saved once will be saved again.
            root.plan.repeated.update(todo if self._has_refreshed else ())
            batch = _Batch(
                self, root, make_job, width or min(usable_cores(), _USUAL_WIDTH), self._keeps_servers
            )
            try:
                with self._closing_on_error(), contextlib.closing(batch):
                    # After a fallback, only the file in flight can be to blame for another loss.
                    for record in batch.run(list(todo)[: 1 if self.notes else None], seconds):
                        del todo[record.path]
                        yield record
            except ServerLost as error:
                if self.notes or len(todo) == 1:
                    del todo[path := next(iter(todo))]
                    failure = Failure(Location(path), "crash", "killed the process that it was forked from")
                    yield FileRecord(path, failures=(failure,))
                else:
                    self.notes.append(
                        f"The parallel parse failed ({error}), so the rest went one file at a time."
                    )
                seconds = None

    def close(self) -> None:
        if self._reaper:
            self._reaper.close()
            self._reaper = None
            self._root.close()
            self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 20_000))
            self._output = self._log.read().decode(errors="replace")
            self._log.close()

    def _open(self, *, in_new_interpreter: bool) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._server = server = _ServerHandle()
        self._root = _Node(server)
        self._is_a_fork, self._is_starting = not in_new_interpreter, False
        self._started = None

        main: Callable[[], None] = partial(forkserver.serve, self.state, server.theirs)
        if in_new_interpreter:
            main = forkserver.after_conftests(self.state, forkserver.serve, server.theirs)
        self._reaper = Reaper(
            main,
            self.state,
            output=self._log.fileno(),
            ours=server.channel.fd,
            theirs=server.theirs,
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

    @property
    def _last_words(self) -> str:
        """The end of the server's output, without the frames of libraries."""
        lines, is_hidden = [], False
        for line in self._output.rpartition("Traceback (most recent call last):")[2].splitlines():
            if line.startswith('  File "'):
                is_hidden = line.split('"')[1] not in self.user_code
            if line.strip() and not (is_hidden and line.startswith("  ")):
                lines.append(line)
        secrets = environment_secrets(self.state.environ) | seeded_secrets(self.state.seeds)
        masker = masking.Masker(secrets, lambda: "\n".join(line for line in lines if line.startswith("  ")))
        return masker.text("\n".join(lines[-20:])) or "It ended without a word."


@dataclass
class _File:
    """A file between its tries."""

    path: str
    # The libraries that it still imports for itself, while a branch may yet take them over.
    imports: preload.Imports
    # Made when its turn comes.
    steps: Steps[FileRecord] = field(init=False)
    next: Try | None = None


@dataclass(eq=False)
class _Node:
    """One server of the tree, and its work."""

    server: _ServerHandle
    plan: preload.PreloadPlan = field(default_factory=lambda: preload.PreloadPlan({}))
    parent: _Node | None = None
    # Of a branch: what it added to its parent, and what the imports of all its libraries read.
    libraries: list[str] = field(default_factory=list)
    result: preload.BranchResult = field(default_factory=preload.BranchResult)
    inputs: dict[str, str] | None = None
    # In the order in which they were made, which is the order in which files chose among them.
    branches: list[_Node] = field(default_factory=list)
    used_at: float = field(default_factory=time.monotonic)
    queue: deque[_File] = field(default_factory=deque)
    # Its children and branches that are at work.
    busy: int = 0
    is_rehearsed: bool = False

    def branches_below(self) -> list[_Node]:
        """Each comes after its own branches."""
        return [node for branch in self.branches for node in (*branch.branches_below(), branch)]

    def close(self) -> None:
        for branch in list(self.branches):
            branch.close()
        self.server.close()
        if self.parent:
            self.parent.branches.remove(self)


@dataclass(eq=False)
class _Branching:
    """A new server while it imports its libraries."""

    parent: _Node
    server: _ServerHandle
    libraries: list[str]
    files: dict[str, preload.Imports]
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    pid: int = 0


class _Batch:
    """Parses a list of files. The tree of servers is walked depth first, so that few are alive at once."""

    def __init__(
        self, pool: Pool, root: _Node, make_job: Callable[[str], Job], width: int, keeps_branches: bool
    ) -> None:
        self._pool, self._make_job, self._width = pool, make_job, width
        self._root, self._keeps_branches = root, keeps_branches
        # Those that have work.
        self._nodes: list[_Node] = []
        self._branchings: list[_Branching] = []
        self._children: dict[ChildHandle, tuple[_Node, _File]] = {}
        # Those that have gone back to a plan, for a branch of their own.
        self._replanned: dict[str, _File] = {}

    def run(self, paths: list[str], seconds: float | None) -> Iterator[FileRecord]:
        deadline = time.monotonic() + (seconds or float("inf"))
        self._first_job = self._make_job(paths[0])
        self._root.server.tell("rehearse", self._first_job, len(paths))
        self._plan(paths)
        self._fill()
        while self._children or self._branchings:
            if time.monotonic() > deadline:
                raise ServerLost("it ran past airflow_dag_bag_fanout_timeout")
            self._wait()
            finished = [(child, *self._children[child]) for child in self._children if child.is_done()]
            for child, _, _ in finished:
                del self._children[child]
                child.finish()
            # The cores get their next files before the records are decoded.
            self._fill()
            records = [record for entry in finished if (record := self._conclude(*entry))]
            self._fill()
            yield from records

    def close(self) -> None:
        for child in self._children:
            child.close()
        for node in self._root.branches_below():
            if node.inputs is None:
                node.close()
        for new in self._branchings:
            new.server.close()

    def _plan(self, paths: list[str]) -> None:
        reader = self._pool.import_reader(self._first_job.root)
        files = {path: reader.imports_of(path) for path in paths}
        self._root.server.tell(
            "compile_helpers", [path for path, users in reader.helpers.items() if users > 1]
        )
        self._enter(self._root, files)

    def _enter(self, node: _Node, files: dict[str, preload.Imports]) -> None:
        self._nodes.append(node)
        node.is_rehearsed, node.used_at = False, time.monotonic()
        node.plan.files = _missing_from(node.server, files)
        for branch in node.branches:
            if taken := node.plan.take_for(branch.libraries, branch.result):
                node.busy += 1
                self._enter(branch, taken)

    def _leave(self, node: _Node, parent: _Node) -> None:
        parent.busy -= 1
        self._nodes.remove(node)
        if node.inputs is None:
            node.close()
        elif len(kept := self._root.branches_below()) > _MOST_KEPT:
            idle = [branch for branch in kept if not branch.branches and branch not in self._nodes]
            min(idle, key=lambda branch: branch.used_at).close()

    def _fill(self) -> None:
        for node in self._nodes[:0:-1]:
            if not (node.busy or node.queue or node.plan.files) and node.parent:
                self._leave(node, node.parent)
        while len(self._children) + len(self._branchings) < self._width:
            # A branch that may yet turn out light holds files that belong with the others.
            held = {new.parent for new in self._branchings if new.stopwatch.seconds < preload.HEAVY_SECONDS}
            for node in self._nodes:
                if node not in held and not node.plan.choose():
                    for path, imports in node.plan.take(node.plan.files).items():
                        if path in self._replanned:
                            node.queue.appendleft(self._replanned.pop(path))
                        else:
                            node.queue.append(_File(path, imports))
            to_parse = [node for node in self._nodes if node.queue]
            to_branch = [node for node in self._nodes if node.plan.files and node not in held]
            # Imports take longest, so one keeps ahead of the parses.
            if to_branch and (not to_parse or (not self._branchings and len(to_parse) < self._width)):
                self._branch(to_branch[-1])
            elif to_parse:
                self._parse_next(to_parse[-1])
            else:
                return

    def _branch(self, node: _Node) -> None:
        libraries, paths = node.plan.choose() or ([], [])
        server = _ServerHandle()
        self._branchings.append(_Branching(node, server, libraries, node.plan.take(paths)))
        node.busy += 1
        node.server.tell("fork_branch", libraries, self._first_job.root, fds=[server.theirs])

    def _parse_next(self, node: _Node) -> None:
        if not node.is_rehearsed:
            node.is_rehearsed = True
            node.server.tell("rehearse", self._first_job, len(node.queue))
        file = node.queue.popleft()
        if not file.next:
            file.steps = Tries(self._pool.state).run(self._make_job(file.path))
            file.next = next(file.steps)
        child = node.server.child(len(node.queue) + 1, in_new_interpreter=file.next.in_new_interpreter)
        self._children[child] = node, file
        node.busy += 1
        child.assign(file.next.job)

    def _wait(self) -> None:
        children = {fd: child for child in self._children for fd in child.open}
        branchings = {new.server.channel.fd: new for new in self._branchings}
        poll = select.poll()
        for fd in (*children, *branchings):
            poll.register(fd, select.POLLIN)
        is_closing = any(not child.open for child in self._children)
        ready = [fd for fd, _ in poll.poll(2 if is_closing else TICK * 1000)]
        for fd in ready:
            if fd in children:
                children[fd].read(fd)
        for fd, new in branchings.items():
            if fd in ready or new.stopwatch.seconds > self._preload_limit:
                self._hear_branch(new, has_timed_out=fd not in ready)

    @cached_property
    def _preload_limit(self) -> float:
        """A library that takes longer is left to each file, which then times out at its own line."""
        limit = self._pool.started.import_timeout
        return limit if limit > 0 else PATIENCE

    def _hear_branch(self, new: _Branching, *, has_timed_out: bool) -> None:
        result = preload.BranchResult(refused=tuple(new.libraries))
        with contextlib.suppress(ServerLost):
            result = result if has_timed_out else new.server.hear()
        if isinstance(result, int):
            new.pid, new.stopwatch = result, Stopwatch(result)
            return
        self._branchings.remove(new)
        plan = new.parent.plan
        if files := plan.settle(new.libraries, new.files, result):
            own_plan = preload.PreloadPlan(_missing_from(new.server, files), plan)
            node = _Node(new.server, own_plan, new.parent, new.libraries, result)
            # Only a branch whose inputs are known is kept.
            node.inputs = new.server.ask("preloaded_inputs") if self._keeps_branches else None
            new.parent.branches.append(node)
            self._nodes.append(node)
            return
        new.parent.busy -= 1
        new.server.close()
        if has_timed_out and new.pid:
            os.kill(new.pid, signal.SIGKILL)

    def _conclude(self, child: ChildHandle, node: _Node, file: _File) -> FileRecord | None:
        """The file's record, unless it gets another try."""
        node.busy -= 1
        record, was_preloaded = (
            child.record(self._pool.user_code),
            node is not self._root and child.has_borrowed,
        )
        try:
            file.next = file.steps.send(
                Result(record, child.secrets, was_preloaded, child.is_disturbed, child.fatal_signal)
            )
        except StopIteration as done:
            return done.value
        if file.next.at_root:
            self._root.queue.appendleft(file)
        elif file.imports and child.seconds >= _WORTH_A_BRANCH:
            node.plan.add_repeated(file.path, file.imports)
            self._replanned[file.path], file.imports = file, {}
        else:
            node.queue.appendleft(file)
        return None


def _is_small_module(path: str) -> bool:
    return path.endswith(".py") and os.path.isfile(path) and os.path.getsize(path) < 200_000


def _missing_from(server: _ServerHandle, files: dict[str, preload.Imports]) -> dict[str, preload.Imports]:
    libraries = {name for imports in files.values() for name in imports}
    missing = server.ask("still_missing", libraries) if libraries else set()
    return {
        path: {name: imports[name] for name in imports if name in missing} for path, imports in files.items()
    }
