"""The present state of an input, in a form that a later run can compare.

An input is named `kind:subject`, where the subject is an absolute path, a variable's name or a question about the
machine. A path keeps its links and its `..`, so that the system resolves it as it did for the parse.
"""

from __future__ import annotations

import contextlib
import datetime
import functools
import hashlib
import importlib.machinery
import os
import posix
import re
import stat
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from pytest_windtunnel.sandbox.copies import TOOL_FOLDERS, TOOL_MARKS
from pytest_windtunnel.sandbox.environment import RANDOM_OPTIONS, variable_name

# Every data file of the project. Only pytest's process takes this fingerprint, once for all parses.
DATA = "data:"
# In a subject, the sandbox's home, which is new on every run.
HOME = "<home>"
# The fingerprint of a variable that has no value, and what a snapshot holds for an input that has no fingerprint.
UNSET = "unset"
UNKNOWABLE = "unknowable"
# The folder of installed packages that a path lies in.
SITE = re.compile(r".*/(?:site|dist)-packages(?=/|$)")

# A parse that reads a larger file or tree is not cached: checking it would cost more than parsing.
_LARGEST_FILE = 64 << 20
_LARGEST_TREE = 20_000
# A larger member of a tree counts by its time stamps.
_LARGEST_MEMBER = 4 << 20
_MODULE_ENDINGS = ("", "/__init__.py", *importlib.machinery.all_suffixes())
_LEFT_BY_A_RUN = ("__pycache__", ".pytest_cache")
# These differ between any two runs, and say nothing about the project.
_VOLATILE = (
    "PYTEST_CURRENT_TEST",
    "PYTEST_XDIST_",
    "PYTEST_WINDTUNNEL_",
    "COV_CORE_",
    "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN",
    *(variable_name(*option) for option in RANDOM_OPTIONS),
)


class Unknowable(Exception):
    """The input has no state that a later run could compare."""


class Input(NamedTuple):
    """The two parts of an input's name."""

    kind: str
    subject: str

    @classmethod
    def named(cls, name: str) -> Input:
        kind, _, subject = name.partition(":")
        return cls(kind, subject)


def digest(content: bytes | str) -> str:
    if isinstance(content, str):
        content = content.encode(errors="surrogatepass")
    return hashlib.sha256(content).hexdigest()[:32]


class Fingerprints:
    """Takes the fingerprint of any input. The method that is named after a kind says what counts for it."""

    def __init__(
        self, environ: Mapping[str, str], project: Sequence[str] = (), outputs: Sequence[str] = ()
    ) -> None:
        """`project` holds the folders with data files, and `outputs` what the run itself writes there."""
        self.home = environ["AIRFLOW_HOME"]
        self.environ: dict[str, str] = {}
        for name, value in environ.items():
            if not name.startswith(_VOLATILE):
                self.environ[name] = value.replace(self.home, HOME)
        self._project = project
        self._outputs = outputs

    def of(self, name: str) -> str:
        kind, _, subject = name.partition(":")
        take = getattr(self, f"_{kind}")
        try:
            return take(subject.replace(HOME, self.home, 1))
        except (OSError, ValueError) as error:
            return type(error).__name__

    def _day(self, subject: str) -> str:
        """The date, here and in UTC, which is Airflow's."""
        return f"{datetime.date.today()} {time.gmtime().tm_yday}"

    def _machine(self, question: str) -> str:
        """Something that differs between machines, and so counts only for code that asks."""
        system = posix.uname()
        if question == "name":
            return digest(system.nodename)
        if question == "release":
            return digest(f"{system.release} {system.version}")
        if question == "temporary folder":
            return digest(tempfile.gettempdir())
        if hasattr(posix, "sched_getaffinity"):
            return f"{posix.cpu_count()} {len(posix.sched_getaffinity(0))}"
        return str(posix.cpu_count())

    def _env(self, name: str) -> str:
        """One variable's value."""
        if name not in self.environ:
            return UNSET
        return digest(f"{name}={self.environ[name]}")

    def _environ(self, part: str) -> str:
        """Every variable whose name holds the part."""
        matching = [(name, value) for name, value in self.environ.items() if part in name.upper()]
        return digest(repr(sorted(matching)))

    def _file(self, path: str) -> str:
        """A file's content."""
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            # Whoever has a folder open reaches its members by names that no trace can place.
            return _Tree().digest_of([path])
        if not stat.S_ISREG(status.st_mode) or status.st_size > _LARGEST_FILE:
            raise Unknowable(path)
        return _content(path)

    def _tree(self, path: str) -> str:
        """The time stamps below a folder outside the project. No checkout resets them, and it may be vast."""
        return _Tree(largest_member=-1).digest_of([path])

    def _data(self, subject: str) -> str:
        """Every file of the project but Python source and what this run writes."""
        outputs = self._output_identities()

        def is_data(path: str, status: os.stat_result) -> bool:
            return not path.endswith(".py") and _identity(status) not in outputs

        return _Tree(is_data).digest_of(self._project)

    def _output_identities(self) -> set[tuple[int, int]]:
        outputs = list(self._outputs)
        if os.path.isdir("/dev/fd"):
            # The files that pytest has open include the one that its output is sent to.
            outputs += [f"/dev/fd/{number}" for number in os.listdir("/dev/fd")]
        identities = set()
        for output in outputs:
            with contextlib.suppress(OSError):
                identities.add(_identity(os.stat(output)))
        return identities

    def _names(self, path: str) -> str:
        """A listing in its order, since a Dag that is built from it gets its tasks in that order."""
        return digest(repr(_listing(path)))

    def _members(self, path: str) -> str:
        """A listing in any order."""
        return digest(repr(sorted(_listing(path))))

    def _probe(self, path: str) -> str:
        """Whether the path exists, what it is, and where it leads if it is a link."""
        link = ""
        if os.path.islink(path):
            link = digest(os.readlink(path).replace(self.home, HOME))
            if not os.path.exists(path):
                return link
        status = os.stat(path)
        # The rights of the group and of others differ between checkouts.
        return f"{status.st_mode & ~0o7077:o} {status.st_uid == os.geteuid()} {link}"

    def _size(self, path: str) -> str:
        """The same as a probe, with the size of a file."""
        if os.path.isfile(path):
            return f"{self._probe(path)} {os.path.getsize(path)}"
        return self._probe(path)

    def _stat(self, path: str) -> str:
        """A path's status with its time stamps, which a fresh checkout changes."""
        status = os.stat(path)
        return f"{status.st_mode:o} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"

    def _write(self, path: str) -> str:
        """Whether a file can be written there. That the parse has made the file must not count."""
        if os.path.isdir(path):
            return "folder"
        if os.path.exists(path):
            return str(os.access(path, os.W_OK))
        if os.path.islink(path):
            path = os.path.realpath(path)
        folder = os.path.dirname(path)
        # This raises if the folder is missing, or is a file.
        os.stat(os.path.join(folder, ""))
        return str(os.access(folder, os.W_OK | os.X_OK))

    def _module(self, stem: str) -> str:
        """Which of the files exist that an import could take for this module."""
        return repr([ending for ending in _MODULE_ENDINGS if os.path.exists(stem + ending)])

    def _edits(self, path: str) -> str:
        """What was done by hand to an installed file or package. The run's key covers what installers did."""
        if not os.path.isdir(path):
            return _edited_content(path)
        members = []
        with os.scandir(path) as entries:
            for entry in entries:
                if entry.is_file():
                    members.append((entry.name, _edited_content(entry.path)))
                elif entry.name not in _LEFT_BY_A_RUN:
                    members.append((entry.name, ""))
        return digest(repr(sorted(members)))


class Snapshot(dict[str, str]):
    """The fingerprint of each input, taken when it is first asked for."""

    def __init__(self, prints: Fingerprints) -> None:
        self.prints = prints

    def __missing__(self, name: str) -> str:
        try:
            self[name] = self.prints.of(name)
        except Unknowable:
            self[name] = UNKNOWABLE
        return self[name]

    def of(self, names: Iterable[str]) -> dict[str, str]:
        return {name: self[name] for name in names}

    def changed(self, inputs: Mapping[str, str]) -> set[str]:
        return {name for name, was in inputs.items() if self[name] != was}


def _edited_content(path: str) -> str:
    """The content of an installed file that was written after the last install, and nothing for any other."""
    if os.stat(path).st_mtime > _last_install_beside(os.path.dirname(path)):
        return _content(path)
    return ""


@functools.cache
def _last_install_beside(folder: str) -> float:
    site = SITE.match(folder)
    if not site:
        return 0
    if site[0] != folder:
        return _last_install_beside(site[0])
    records = [
        os.path.join(folder, name, "RECORD") for name in os.listdir(folder) if name.endswith(".dist-info")
    ]
    return max(map(os.path.getmtime, filter(os.path.exists, records)), default=0)


def _content(path: str) -> str:
    with open(path, "rb") as file:
        return digest(file.read())


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _listing(folder: str) -> list[tuple[str, bool, bool, bool]]:
    """Each member's name, and whether it is a link, a folder and a file."""
    members = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name in _LEFT_BY_A_RUN:
                continue
            if entry.is_symlink():
                # An entry's own methods raise for a link that leads in a circle.
                members.append((entry.name, True, os.path.isdir(entry), os.path.isfile(entry)))
            else:
                members.append((entry.name, False, entry.is_dir(), entry.is_file()))
    return members


class _Tree:
    """The files below some folders, through links, without the folders of tools."""

    def __init__(
        self,
        counts: Callable[[str, os.stat_result], bool] = lambda path, status: True,
        largest_member: int = _LARGEST_MEMBER,
    ) -> None:
        """`counts` chooses among files and folders alike."""
        self._counts = counts
        self._largest_member = largest_member
        self._files: list[tuple[str, str]] = []
        self._folders_seen: set[tuple[int, int]] = set()
        self._visited = 0

    def digest_of(self, folders: Iterable[str]) -> str:
        for number, folder in enumerate(folders):
            self._visit(folder, str(number))
        return digest(repr(self._files))

    def _visit(self, path: str, name: str) -> None:
        self._visited += 1
        if self._visited > _LARGEST_TREE:
            raise Unknowable(path)
        # What cannot be read here could not be read by the parse either.
        with contextlib.suppress(OSError):
            status = os.stat(path)
            if not self._counts(path, status):
                return
            if stat.S_ISREG(status.st_mode):
                self._add_file(path, name, status)
            elif stat.S_ISDIR(status.st_mode) and _identity(status) not in self._folders_seen:
                self._folders_seen.add(_identity(status))
                self._add_folder(path, name)

    def _add_file(self, path: str, name: str, status: os.stat_result) -> None:
        if status.st_size > self._largest_member:
            self._files.append((name, f"{status.st_size} {status.st_ctime_ns}"))
        else:
            self._files.append((name, _content(path)))

    def _add_folder(self, path: str, name: str) -> None:
        members = set(os.listdir(path))
        if members.isdisjoint(TOOL_MARKS):
            for member in sorted(members.difference(TOOL_FOLDERS)):
                self._visit(os.path.join(path, member), f"{name}/{member}")
