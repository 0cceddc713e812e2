"""pytest's end of the line to a fork server or a scout, and the tree that the servers form."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import time
from collections.abc import Sequence
from typing import Any

from pytest_windtunnel.errors import WindtunnelError
from pytest_windtunnel.parsing.processes.branch_plan import Route
from pytest_windtunnel.parsing.processes.child_handle import ChildHandle
from pytest_windtunnel.parsing.processes.messages import Channel, ForkChildren, GetExitStatus, Request
from pytest_windtunnel.parsing.stopwatch import Stopwatch

# After a fork the server faults on every page that it writes, so it pays to fork several times in a row.
_FORKS_IN_A_ROW = 8


class ServerLost(WindtunnelError):
    """The machinery failed, which says nothing yet about any file."""


class ProcessLine:
    """The line to a process that is about to be forked, which gets the descriptor `theirs`."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        self.theirs = theirs.detach()
        self.channel = Channel(ours.detach())
        # Known once the process has said hello.
        self.pid = 0
        # How long it has been at its present task.
        self.stopwatch = Stopwatch()

    def tell(self, request: Request, fds: Sequence[int] = ()) -> None:
        """The descriptors are handed over, and closed here."""
        try:
            self.channel.send(request, fds)
        except OSError:
            raise ServerLost("the fork server died") from None
        finally:
            for fd in fds:
                os.close(fd)

    def hear(self) -> Any:
        try:
            return self.channel.receive().message
        except (EOFError, OSError):
            raise ServerLost("the fork server died") from None

    def ask(self, request: Request) -> Any:
        self.tell(request)
        return self.hear()

    def kill(self) -> None:
        """For a process that is too busy to notice the end of its line."""
        if self.pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)


class ServerHandle:
    """One fork server of the tree: the root, which has only Airflow, or a branch, which adds libraries to its parent.

    A branch is first only planned. It is opened when a core is free, loads its libraries, and is then ready.
    """

    def __init__(self, parent: ServerHandle | None = None, added: tuple[str, ...] = ()) -> None:
        self.parent = parent
        self.added = added
        self.branches: list[ServerHandle] = []
        # With those of the servers above it: its libraries, their modules, and their time to load.
        self.libraries: frozenset[str] = frozenset(added)
        self.modules: frozenset[str] = frozenset()
        self.seconds = 0.0
        self.route: Route = ()
        if parent:
            self.libraries |= parent.libraries
            self.route = (*parent.route, added)
            parent.branches.append(self)
        self.is_open = False
        self.is_ready = parent is None
        # For a watch: what the imports of its libraries read. A branch without them is not kept.
        self.inputs: dict[str, str] | None = None
        self.used_at = time.monotonic()
        self._idle_children: list[ChildHandle] = []

    def open(self) -> None:
        self.line = ProcessLine()
        self.is_open = True

    def branches_below(self) -> list[ServerHandle]:
        """All that descend from it. Each comes after its own branches."""
        below = []
        for branch in self.branches:
            below += branch.branches_below()
            below.append(branch)
        return below

    def child(self, expected: int, *, in_new_interpreter: bool) -> ChildHandle:
        """A child that waits for its job. `expected` says how many will be needed soon."""
        if in_new_interpreter:
            return self._fork_children(1, in_new_interpreter=True)[0]
        if not self._idle_children:
            self._idle_children = self._fork_children(
                min(_FORKS_IN_A_ROW, expected), in_new_interpreter=False
            )
        return self._idle_children.pop(0)

    def close(self) -> None:
        """Ends it and its branches. A server ends when its line does."""
        for branch in list(self.branches):
            branch.close()
        if self.is_open:
            self.line.channel.hang_up()
        while self._idle_children:
            self._idle_children.pop().close()
        if self.parent:
            self.parent.branches.remove(self)

    def _fork_children(self, count: int, *, in_new_interpreter: bool) -> list[ChildHandle]:
        children = [ChildHandle(self._exit_status) for _ in range(count)]
        self.line.tell(ForkChildren(in_new_interpreter), [fd for child in children for fd in child.theirs])
        return children

    def _exit_status(self, pid: int) -> int | None:
        return self.line.ask(GetExitStatus(pid))
