"""Reuse the parse of a file when nothing that it read has changed."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from pytest_windtunnel.parsing import codec
from pytest_windtunnel.parsing.input_tracing import Fingerprints, Unknowable, digest
from pytest_windtunnel.parsing.jobs import Job, StartState
from pytest_windtunnel.parsing.pool import Pool
from pytest_windtunnel.parsing.records import FileRecord, Listing, ServerStart
from pytest_windtunnel.parsing.user_code import UserCode
from pytest_windtunnel.settings import OPTIONS, Settings

T = TypeVar("T")
_SIZE_LIMIT = 256 << 20
_HOME = "\0home\0"
# Read by C code or by the interpreter itself, where no tracing reaches.
_UNTRACED = ("TZ", "LANG", "LC_", "PYTHON", "LD_", "AIRFLOW__", "_AIRFLOW")
# The options that no child reads.
_NOT_FOR_CHILDREN = (
    *("smoke", "disabled", "accept", "report", "baseline", "fanout", "retention", "home_parent", "db_url"),
    *(
        "pools",
        "external_",
        "sample_",
        "slowpoke_ratio",
        "dag_folder",
        "collect_folder",
        "strict",
        "skip_files",
    ),
)


class ParseCache:
    """Entries hold the key of the run that wrote them and the inputs that their parse read. Both must be unchanged."""

    def __init__(self, folder: Path, pool: Pool, conftest_inputs: Mapping[str, str]) -> None:
        self.store = Store(folder, Fingerprints(pool.state.environ))
        self._pool = pool
        self._run_key = _run_key(pool.state, conftest_inputs)

    @cached_property
    def _key(self) -> str | None:
        """The run's key, and what local settings and plugins read. None if they did something opaque."""
        if found := self.store.get("start", self._run_key, ServerStart):
            inputs = found[1]
        elif (traced := self._pool.started.inputs) is not None:
            inputs = traced
            self.store.put("start", self._run_key, ServerStart(), inputs)
        else:
            return None
        return digest(repr((self._run_key, sorted(inputs.items()))))

    def list_folder(self, folder: Path) -> Listing:
        if self._key and (found := self.store.get(f"list {folder}", self._key, Listing)):
            return found[0]
        listing = self._pool.list_folder(folder)
        inputs, listing = listing.inputs, replace(listing, inputs=None)
        if self._key and inputs is not None:
            self.store.put(f"list {folder}", self._key, listing, inputs)
        return listing

    def get(self, job: Job) -> FileRecord | None:
        found = self.store.get(repr(job), self._key, FileRecord) if self._key else None
        return found[0] if found and not is_slow(found[0], self._pool.state.settings) else None

    def put(self, job: Job, record: FileRecord) -> None:
        if self._key and record.inputs is not None and may_recur(record) and not record.secrets:
            self.store.put(repr(job), self._key, replace(record, inputs=None), record.inputs)


def may_recur(record: FileRecord) -> bool:
    """False if the machine may have had a hand in it."""
    deaths = ("timeout", "crash", "exit", "MemoryError")
    return not (record.notes or any(failure.kind in deaths for failure in record.failures))


def is_slow(record: FileRecord, settings: Settings) -> bool:
    """Slowness may be the machine's, and must be measured again."""
    return 0 < record.timeout * settings.slowpoke_ratio < record.seconds


def _run_key(state: StartState, conftest_inputs: Mapping[str, str]) -> str:
    """Everything that all parses of a run share. A change to any of it starts the cache afresh."""
    prints = Fingerprints(state.environ)
    loaded = UserCode(state.folders).modules(list(sys.modules))
    parts = (
        (sys.version, sys.executable, state.cwd, state.settings.root, state.settings.configured_dag_folder),
        [path.replace(prints.home, "<home>") for path in state.path],
        [_distributions(path) for path in state.path],
        sorted((name, value) for name, value in prints.environ.items() if name.startswith(_UNTRACED)),
        Path(prints.home, "airflow.cfg").read_bytes(),
        [getattr(state.settings, name) for name in OPTIONS if not name.startswith(_NOT_FOR_CHILDREN)],
        (sorted(state.seeds.variables.items()), sorted(state.seeds.connections.items())),
        # conftest files, local pytest plugins, and whatever they have imported and read.
        sorted((file, prints.of(f"file:{file}")) for file in {*loaded.values(), *state.conftests}),
        sorted(conftest_inputs.items()),
    )
    return digest(repr(parts))


def _distributions(folder: str) -> list[tuple[str, str]]:
    if not os.path.isdir(folder):
        return []
    found = sorted(name for name in os.listdir(folder) if name.endswith((".dist-info", ".egg-info", ".pth")))
    return [(name, _record_digest(Path(folder, name))) for name in found]


def _record_digest(path: Path) -> str:
    # RECORD holds the hash of every installed file, so a new build of the same version counts too.
    record = path / "RECORD" if path.is_dir() else path
    return digest(record.read_bytes()) if record.is_file() else ""


class Store:
    """Entries on disk. Anything odd about one makes it a miss."""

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
            if any(self._current(name) != was for name, was in inputs.items()):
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
            codec.write_atomically(
                self._folder / digest(name), f"{digest(name + key + body)}\n{body}".encode()
            )

    def prune(self, limit: int = _SIZE_LIMIT) -> None:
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
