"""The entries of `--airflow-cache`, as sealed files in pytest's cache folder."""

from __future__ import annotations

import contextlib
import json
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import pytest

from pytest_windtunnel.parsing import codec
from pytest_windtunnel.parsing.cache.sealing import DAMAGED, LOCKED, Places, Sealer
from pytest_windtunnel.parsing.records import Miss
from pytest_windtunnel.parsing.spies.fingerprints import DATA, UNKNOWABLE, Snapshot, digest

T = TypeVar("T")
_SIZE_LIMIT = 256 << 20
_ENDING = ".sealed"
_PRIVATE = 0o600
_IGNORE_FILE = ".gitignore"
# A Dag may hold the sandbox's path, which is new on every run. This stands for it in a record's JSON.
_HOME_IN_JSON = "\\u0000home\\u0000"
# The names of the entries for the run's key, and for what Airflow read as it started.
_RUN = "run"
_START = "start"


def private_folder(cache: pytest.Cache) -> Path | None:
    """The folder for entries, which only the user can read and git ignores. None in a read-only checkout."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if not cache.get("windtunnel/sealed", False):
            # pytest 7 writes its own .gitignore only if a value is the first thing to be stored.
            cache.set("windtunnel/sealed", True)
    try:
        folder = cache.mkdir("windtunnel")
    except OSError:
        return None
    # A cache that CI has restored may have lost its modes, or be read-only.
    with contextlib.suppress(OSError):
        folder.chmod(0o700)
        if not (folder / _IGNORE_FILE).exists():
            codec.write_atomically(folder / _IGNORE_FILE, b"*\n", _PRIVATE)
    return folder


class DiskStore:
    """An entry opens only under the same run's key, the same inputs of Airflow's start, and its own inputs."""

    def __init__(
        self,
        folder: Path,
        now: Snapshot,
        run_key: Mapping[str, str],
        trace_start: Callable[[], Mapping[str, str] | None],
        blind_spot: Miss | None = None,
    ) -> None:
        """`trace_start` starts Airflow and gives what it read. With a `blind_spot`, nothing is kept."""
        self.now = now
        self._folder = folder
        self._run_key = {f"run:{part}": fingerprint for part, fingerprint in run_key.items()}
        self._trace_start = trace_start
        self._blind_spot = blind_spot
        # Why the entries of the last run are locked, if they are.
        self._run_change = LOCKED
        self._has_grown = False
        self._home_in_json = json.dumps(now.prints.home)[1:-1]

    def get(self, name: str, kind: type[T]) -> T | Miss:
        sealer = self._sealer
        if isinstance(sealer, Miss):
            return sealer
        value = self._read(name, sealer)
        if value is LOCKED:
            return self._run_change
        if isinstance(value, Miss):
            return value
        try:
            return codec.loads(kind, value.decode().replace(_HOME_IN_JSON, self._home_in_json))
        except ValueError:
            # Another version of this package wrote it.
            return DAMAGED

    def put(self, name: str, value: object, inputs: Mapping[str, str], read_at: Places) -> None:
        sealer = self._sealer
        if not isinstance(sealer, Miss):
            text = codec.dumps(value).replace(self._home_in_json, _HOME_IN_JSON)
            self._write(name, sealer.seal(name, text.encode(), inputs, read_at))

    def pass_over(self, inputs: Mapping[str, str]) -> None:
        """The next run parses the file again, whatever has changed."""

    def prune(self, limit: int = _SIZE_LIMIT) -> None:
        """Drops the entries that were used longest ago, and the unsealed ones that 0.2.0 wrote."""
        with contextlib.suppress(OSError):
            sealed = []
            for entry in list(os.scandir(self._folder)):
                if entry.name.endswith(_ENDING):
                    sealed.append(entry)
                elif not entry.name.startswith("."):
                    os.unlink(entry)
            if self._has_grown:
                _drop_oldest(sealed, limit)

    @cached_property
    def _sealer(self) -> Sealer | Miss:
        """The sealer of this run's entries, or the reason why it can have none."""
        if self._blind_spot:
            return self._blind_spot
        run_secret = digest(repr(self._run_key))
        start = self._start_digest(Sealer(run_secret, self.now))
        if isinstance(start, Miss):
            return start
        return Sealer(run_secret + start, self.now)

    def _start_digest(self, sealer: Sealer) -> str | Miss:
        """A digest of all that Airflow, the plugins and the local settings read. Only a change starts Airflow."""
        found = self._read(_START, sealer)
        if not isinstance(found, Miss):
            return found.decode()
        if found is LOCKED:
            self._run_change = self._changed_part()
        elif found is not DAMAGED:
            self._run_change = replace(found, reason="plugins or local settings changed")

        # Like every fingerprint, it must be taken before the code that may read it.
        data = self.now[DATA]
        traced = self._trace_start()
        if traced is None or (DATA in traced and data == UNKNOWABLE):
            return Miss("a plugin or the local settings cannot be traced")
        if DATA in traced:
            traced = {**traced, DATA: data}
        start = digest(repr(sorted(traced.items())))
        self._write(_START, sealer.seal(_START, start.encode(), traced, {}))
        self._write(_RUN, self._key_sealer().seal(_RUN, b"", self._run_key, {}))
        return start

    def _changed_part(self) -> Miss:
        """The first part of the run's key that differs from the last run's."""
        found = self._read(_RUN, self._key_sealer())
        if isinstance(found, Miss):
            return found
        return LOCKED

    def _key_sealer(self) -> Sealer:
        """A sealer for which the parts of the run's key are inputs."""
        parts = Snapshot(self.now.prints)
        parts.update(self._run_key)
        return Sealer(digest(repr(list(parts))), parts)

    def _read(self, name: str, sealer: Sealer) -> bytes | Miss:
        path = self._path(name)
        try:
            with open(path, "rb") as file:
                value = sealer.open(name, file.read())
        except OSError:
            return DAMAGED
        if not isinstance(value, Miss):
            with contextlib.suppress(OSError):
                os.utime(path)
        return value

    def _write(self, name: str, entry: bytes) -> None:
        self._has_grown = True
        # A full or read-only disk costs the next run some time, and this one nothing.
        with contextlib.suppress(OSError):
            codec.write_atomically(Path(self._path(name)), entry, _PRIVATE)

    def _path(self, name: str) -> str:
        return f"{self._folder}/{digest(name)}{_ENDING}"


def _drop_oldest(entries: list[os.DirEntry[str]], limit: int) -> None:
    size = 0
    for entry in sorted(entries, key=lambda entry: entry.stat().st_mtime_ns, reverse=True):
        size += entry.stat().st_size
        if size > limit:
            os.unlink(entry)
