"""The present state of an input, in a form that a later run can compare."""

from __future__ import annotations

import contextlib
import datetime
import functools
import hashlib
import importlib.machinery
import os
import re
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from pytest_windtunnel.sandbox.copies import TOOL_FOLDERS, TOOL_MARKS
from pytest_windtunnel.sandbox.environment import RANDOM_OPTIONS, variable_name

# Every data file of the project. Only pytest's process takes this fingerprint, once for all parses.
DATA = "data:"
# The folder of installed packages that a path lies in.
SITE = re.compile(r".*/(?:site|dist)-packages(?=/|$)")
# A parse that reads a larger file or tree is not cached: checking it would cost more than parsing.
_LARGEST_FILE, _LARGEST_TREE = 64 << 20, 20_000
# A larger member of a tree counts by its time stamps.
_LARGEST_MEMBER = 4 << 20
_MODULE_ENDINGS = ("", "/__init__.py", *importlib.machinery.all_suffixes())
# These differ between any two runs, and say nothing about the project.
_VOLATILE = (
    *("PYTEST_CURRENT_TEST", "PYTEST_XDIST_", "PYTEST_WINDTUNNEL_", "COV_CORE_"),
    "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN",
    *(variable_name(*option) for option in RANDOM_OPTIONS),
)


class Unknowable(Exception):
    """The input has no state that a later run could compare."""


def digest(content: bytes | str) -> str:
    data = content if isinstance(content, bytes) else content.encode(errors="surrogatepass")
    return hashlib.sha256(data).hexdigest()[:32]


class Fingerprints:
    """An input is named `kind:subject`, where the subject is an absolute path or a variable's name.

    A path keeps its links and its `..`, so that the system resolves it as it did for the parse.
    """

    def __init__(
        self, environ: Mapping[str, str], project: Sequence[str] = (), outputs: Sequence[str] = ()
    ) -> None:
        """`project` holds the folders with data files, and `outputs` what the run itself writes there."""
        self.home = environ["AIRFLOW_HOME"]
        self.environ = {
            name: value.replace(self.home, "<home>")
            for name, value in environ.items()
            if not name.startswith(_VOLATILE)
        }
        self._project, self._outputs = project, outputs

    def of(self, name: str) -> str:
        kind, _, subject = name.partition(":")
        try:
            return getattr(self, f"_{kind}")(subject.replace("<home>", self.home, 1))
        except (OSError, ValueError) as error:
            return type(error).__name__

    def _day(self, subject: str) -> str:
        # Airflow's day is UTC's.
        return f"{datetime.date.today()} {time.gmtime().tm_yday}"

    def _env(self, name: str) -> str:
        value = self.environ.get(name)
        return "unset" if value is None else digest(f"{name}={value}")

    def _environ(self, part: str) -> str:
        return digest(repr(sorted(pair for pair in self.environ.items() if part.upper() in pair[0].upper())))

    def _file(self, path: str) -> str:
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            # Whoever has a folder open reaches its members by names that no trace can place.
            return _tree([path], lambda member, status: True)
        if not stat.S_ISREG(status.st_mode) or status.st_size > _LARGEST_FILE:
            raise Unknowable(path)
        return _content(path)

    def _tree(self, path: str) -> str:
        # It is no part of a checkout, so its time stamps last, and it may be vast.
        return _tree([path], lambda member, status: True, largest=-1)

    def _data(self, subject: str) -> str:
        outputs = set()
        # The files that pytest has open include the one that its output is sent to.
        descriptors = os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else []
        for output in (*self._outputs, *(f"/dev/fd/{number}" for number in descriptors)):
            with contextlib.suppress(OSError):
                outputs.add(_identity(os.stat(output)))
        return _tree(
            self._project, lambda path, status: not path.endswith(".py") and _identity(status) not in outputs
        )

    def _names(self, path: str) -> str:
        # Unsorted: a Dag built from a listing gets its tasks in this order.
        return digest(repr(_entries(path)))

    def _members(self, path: str) -> str:
        return digest(repr(sorted(_entries(path))))

    def _probe(self, path: str) -> str:
        link = digest(os.readlink(path).replace(self.home, "<home>")) if os.path.islink(path) else ""
        if link and not os.path.exists(path):
            return link
        # The rights of the group and of others differ between checkouts.
        return f"{os.stat(path).st_mode & ~0o7077:o}{link}"

    def _size(self, path: str) -> str:
        return f"{self._probe(path)} {os.path.isfile(path) and os.path.getsize(path)}"

    def _stat(self, path: str) -> str:
        status = os.stat(path)
        return f"{status.st_mode:o} {status.st_size} {status.st_mtime_ns}"

    def _write(self, path: str) -> str:
        """Whether a file can be written there. That the parse has made the file must not count."""
        if os.path.exists(path):
            return "folder" if os.path.isdir(path) else str(os.access(path, os.W_OK))
        folder = os.path.dirname(os.path.realpath(path) if os.path.islink(path) else path)
        os.stat(os.path.join(folder, ""))
        return str(os.access(folder, os.W_OK | os.X_OK))

    def _module(self, stem: str) -> str:
        return "".join("y" if os.path.exists(stem + ending) else "n" for ending in _MODULE_ENDINGS)

    def _edits(self, path: str) -> str:
        """A module, or the files of a package, if written after the last install. The key covers the rest."""
        installed = _last_install(site[0]) if (site := SITE.match(path)) else 0
        if path.endswith(".py"):
            return _content(path) if os.stat(path).st_mtime > installed else ""
        with os.scandir(path) as entries:
            edited = [entry for entry in entries if entry.is_file() and entry.stat().st_mtime > installed]
        return digest(repr(sorted((entry.name, _content(entry.path)) for entry in edited))) if edited else ""


@functools.cache
def _last_install(site: str) -> float:
    records = [os.path.join(site, name, "RECORD") for name in os.listdir(site) if name.endswith(".dist-info")]
    return max(map(os.path.getmtime, filter(os.path.exists, records)), default=0)


def _content(path: str) -> str:
    with open(path, "rb") as file:
        return digest(file.read())


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _entries(folder: str) -> list[tuple[str, bool, bool, bool]]:
    with os.scandir(folder) as entries:
        return [
            # An entry's own methods raise for a link that leads in a circle.
            (entry.name, True, os.path.isdir(entry), os.path.isfile(entry))
            if entry.is_symlink()
            else (entry.name, False, entry.is_dir(), entry.is_file())
            for entry in entries
            if entry.name not in ("__pycache__", ".pytest_cache")
        ]


def _tree(
    folders: Iterable[str], counts: Callable[[str, os.stat_result], bool], largest: int = _LARGEST_MEMBER
) -> str:
    """The files below the folders, through links. `counts` chooses among files and folders alike."""
    seen: set[tuple[int, int]] = set()
    visited = 0

    def members(path: str, name: str) -> Iterator[tuple[str, object]]:
        nonlocal visited
        if (visited := visited + 1) > _LARGEST_TREE:
            raise Unknowable(path)
        # What cannot be read here could not be read by the parse either.
        with contextlib.suppress(OSError):
            if not counts(path, status := os.stat(path)):
                return
            if stat.S_ISREG(status.st_mode):
                is_large = status.st_size > largest
                yield name, (status.st_size, status.st_ctime_ns) if is_large else _content(path)
            elif stat.S_ISDIR(status.st_mode) and _identity(status) not in seen:
                seen.add(_identity(status))
                if TOOL_MARKS.isdisjoint(inner := os.listdir(path)):
                    for member in sorted(set(inner).difference(TOOL_FOLDERS)):
                        yield from members(os.path.join(path, member), f"{name}/{member}")

    return digest(repr([list(members(folder, "")) for folder in folders]))
