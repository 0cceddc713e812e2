"""What pytest and the parsing processes say to each other, and the channel that carries it."""

from __future__ import annotations

import contextlib
import enum
import os
import socket
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from pytest_windtunnel.parsing.jobs import Job
from pytest_windtunnel.parsing.spies.library_spies import LoadedModules


class StartAirflow(NamedTuple):
    """The first request to a fork server. The answer is a `ServerStart`, or a `MissingNameError`."""


class ListFolder(NamedTuple):
    """The answer is a `Listing`, or the text of an error."""

    folder: Path


class GetExitStatus(NamedTuple):
    """The answer is the child's status as `subprocess` would give it, or None while the child lives."""

    pid: int


class ListModules(NamedTuple):
    """The answer is the names of the modules that the server has loaded."""


class ForgetFolders(NamedTuple):
    """Has the import system look at the user's folders afresh."""


class CompileHelpers(NamedTuple):
    """Has the server compile modules that several children will import."""

    paths: tuple[str, ...]


class ParsePackageMetadata(NamedTuple):
    """Has the server parse the metadata of the installed packages, since children will go through it."""


class GatherPages(NamedTuple):
    """Has the server move its memory onto huge pages, before it forks many children."""


class Rehearse(NamedTuple):
    """Has the server parse a sample with the job's checks, before it forks children for so many files."""

    job: Job
    files: int


class ForkChildren(NamedTuple):
    """It carries two descriptors for each child: its channel and its output."""

    in_new_interpreter: bool


class ForkBranch(NamedTuple):
    """It carries the branch's channel. The branch says `Hello` there, and then `BranchReady` or `BranchRefused`."""

    libraries: tuple[str, ...]
    root: str


class ForkScout(NamedTuple):
    """It carries the scout's channel. The scout says `Hello` there, and then a `Sighting` for each path in turn.

    While it looks at a file, it may also say `SlowLibraries`.
    """

    paths: tuple[str, ...]
    root: str


Request = (
    StartAirflow
    | ListFolder
    | GetExitStatus
    | ListModules
    | ForgetFolders
    | CompileHelpers
    | ParsePackageMetadata
    | GatherPages
    | Rehearse
    | ForkChildren
    | ForkBranch
    | ForkScout
)


class Hello(NamedTuple):
    pid: int


class SlowLibraries(NamedTuple):
    """What the file in the scout has had to wait for. The last of them is still loading."""

    names: tuple[str, ...]
    # All the libraries that the file has loaded so far.
    asked: tuple[str, ...]


class BranchReady(NamedTuple):
    loaded: LoadedModules
    # What the imports of all its libraries read, or None if that cannot be checked later.
    inputs: dict[str, str] | None


class BranchRefused(NamedTuple):
    """These libraries failed, or did what each file must be seen to do, such as a lookup or a connection."""

    libraries: tuple[str, ...]
    # Whether no save in a watch can change that.
    is_for_good: bool = False


class Word(str, enum.Enum):
    """A child reports in lines of a word, a space and JSON. Any other line is part of a stack dump."""

    PID = "pid"
    # Values to mask, told at once in case the child dies.
    SECRETS = "secrets"
    # The two phases, each with the seconds that it may take.
    IMPORTING = "importing"
    INSPECTING = "inspecting"
    # Seconds to add to the deadline.
    EXCUSE = "excuse"
    SIGHTING = "sighting"
    # The latest record counts, even if the child then dies.
    RECORD = "record"
    DONE = "done"


class Received(NamedTuple):
    message: Any
    fds: list[int]


class Channel:
    """One end of the line between pytest and a server or scout. A message may carry file descriptors."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._connection: Connection = Connection(fd)

    def send(self, message: object, fds: Sequence[int] = ()) -> None:
        self._connection.send((message, len(fds)))
        if fds:
            with self._socket() as line:
                socket.send_fds(line, [b"."], fds)

    def receive(self) -> Received:
        message, count = self._connection.recv()
        if not count:
            return Received(message, [])
        with self._socket() as line:
            _, fds, _, _ = socket.recv_fds(line, 1, count)
        return Received(message, fds)

    def has_message(self) -> bool:
        return self._connection.poll()

    def close(self) -> None:
        self._connection.close()

    def hang_up(self) -> None:
        """Closes so that the other end notices, even while a fork of this process holds this end."""
        with contextlib.suppress(OSError), self._socket() as line:
            line.shutdown(socket.SHUT_RDWR)
        self.close()

    def _socket(self) -> contextlib.closing[socket.socket]:
        # The class in C: a plugin such as pytest-socket may have replaced the one in the module.
        line: Any = socket.SocketType(fileno=os.dup(self.fd))
        line.setblocking(True)
        return contextlib.closing(line)
