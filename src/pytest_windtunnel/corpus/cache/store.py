"""Entries on disk. Anything odd about one makes it a miss."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from pytest_windtunnel.corpus import codec
from pytest_windtunnel.corpus.files import write_atomically
from pytest_windtunnel.corpus.fingerprints import Fingerprints, Unknowable, digest

T = TypeVar("T")
SIZE_LIMIT = 256 << 20
_HOME = "\0home\0"


class Store:
    def __init__(self, folder: Path, prints: Fingerprints) -> None:
        self._folder, self._prints = folder, prints
        self._has_grown = False
        self._now: dict[str, str] = {}
        # As they stand in JSON. A Dag may hold the sandbox's path, which is new on every run.
        self._home, self._token = (json.dumps(text)[1:-1] for text in (prints.home, _HOME))

    def get(self, name: str, key: str, kind: type[T]) -> tuple[T, dict[str, str]] | None:
        """`name` says which entry, and `key` what must be true of the run for it to count."""
        path = self._folder / digest(name)
        try:
            checksum, _, body = path.read_text(encoding="ascii").partition("\n")
            if checksum != digest(name + key + body):
                return None
            inputs_text, _, value = body.partition("\n")
            inputs = json.loads(inputs_text)
            if any(self._current(each) != was for each, was in inputs.items()):
                return None
            found = codec.loads(kind, value.replace(self._token, self._home))
        except (OSError, ValueError, KeyError, Unknowable):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return found, inputs

    def put(self, name: str, key: str, value: object, inputs: Mapping[str, str]) -> None:
        body = f"{json.dumps(inputs)}\n{codec.dumps(value).replace(self._home, self._token)}"
        self._has_grown = True
        # A full or read-only disk costs the next run some time, and this one nothing.
        with contextlib.suppress(OSError):
            write_atomically(self._folder / digest(name), f"{digest(name + key + body)}\n{body}".encode())

    def prune(self, limit: int = SIZE_LIMIT) -> None:
        """Drops the entries that were used longest ago."""
        if not self._has_grown:
            return
        with contextlib.suppress(OSError):
            entries = [(entry.stat(), entry.path) for entry in os.scandir(self._folder)]
            for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
                limit -= status.st_size
                if limit < 0:
                    os.unlink(path)

    def _current(self, name: str) -> str:
        if name not in self._now:
            self._now[name] = self._prints.of(name)
        return self._now[name]
