"""The state of one input, as a short text that holds none of its content."""

from __future__ import annotations

import hashlib
import importlib.machinery
import os
import stat
from collections.abc import Mapping

from pytest_windtunnel.sandbox.environment import RANDOM_OPTIONS, variable_name

# A parse that reads a larger file is not cached: checking it would cost more than parsing.
LARGEST_FILE = 64 << 20
_MODULE_ENDINGS = ("", "/__init__.py", *importlib.machinery.all_suffixes())
# These differ between any two runs, and say nothing about the project.
_VOLATILE = (
    "PYTEST_",
    "COV_CORE_",
    "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN",
    *(variable_name(*o) for o in RANDOM_OPTIONS),
)


class Unknowable(Exception):
    """The input has no state that a later run could compare."""


def digest(content: bytes | str) -> str:
    data = content if isinstance(content, bytes) else content.encode(errors="surrogatepass")
    return hashlib.sha256(data).hexdigest()[:32]


class Fingerprints:
    """An input is named `kind:subject`, where the subject is an absolute path or a variable's name."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self.home = environ["AIRFLOW_HOME"]
        self.environ = {
            name: value.replace(self.home, "<home>")
            for name, value in environ.items()
            if not name.startswith(_VOLATILE)
        }

    def of(self, name: str) -> str:
        kind, _, subject = name.partition(":")
        try:
            return getattr(self, f"_{kind}")(subject.replace("<home>", self.home, 1))
        except (OSError, ValueError) as error:
            return type(error).__name__

    def _env(self, name: str) -> str:
        value = self.environ.get(name)
        return "unset" if value is None else digest(f"{name}={value}")

    def _environ(self, part: str) -> str:
        return digest(repr(sorted(pair for pair in self.environ.items() if part in pair[0])))

    def _file(self, path: str) -> str:
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            return "directory"
        if not stat.S_ISREG(status.st_mode) or status.st_size > LARGEST_FILE:
            raise Unknowable(path)
        with open(path, "rb") as file:
            return digest(file.read())

    def _names(self, path: str) -> str:
        with os.scandir(path) as entries:
            # Unsorted: a Dag built from a listing gets its tasks in this order.
            return digest(
                repr([(entry.name, entry.is_dir()) for entry in entries if entry.name != "__pycache__"])
            )

    def _probe(self, path: str) -> str:
        link = os.readlink(path) if os.path.islink(path) else ""
        return f"{os.stat(path).st_mode:o}{link and digest(link)}"

    def _stat(self, path: str) -> str:
        status = os.stat(path)
        return f"{status.st_mode:o} {status.st_size} {status.st_mtime_ns}"

    def _module(self, stem: str) -> str:
        return "".join("y" if os.path.exists(stem + ending) else "n" for ending in _MODULE_ENDINGS)
