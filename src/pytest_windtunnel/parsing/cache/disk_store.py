"""Reuse the parse of a file when nothing that it read has changed."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from pytest_windtunnel.parsing import codec
from pytest_windtunnel.parsing.jobs import Job, StartState
from pytest_windtunnel.parsing.processes.pool import Pool
from pytest_windtunnel.parsing.records import FileRecord, Listing, Location, Miss, ServerStart
from pytest_windtunnel.parsing.spies.fingerprints import DATA, Fingerprints, Unknowable, digest
from pytest_windtunnel.parsing.spies.input_tracing import InputTrace
from pytest_windtunnel.parsing.user_code import UserCode
from pytest_windtunnel.settings import OPTIONS

T = TypeVar("T")
_SIZE_LIMIT = 256 << 20
_HOME = "\0home\0"
# Read by C code or by the interpreter itself, where no tracing reaches.
_UNTRACED = ("TZ", "LANG", "LC_", "PYTHON", "LD_", "AIRFLOW__", "_AIRFLOW")
# The options that no child reads.
_NOT_FOR_CHILDREN = (
    *("smoke", "disabled", "accept", "report", "baseline", "fanout", "retention", "home_parent", "db_url"),
    *("pools", "external_", "sample_", "slowpoke_ratio", "dag_folder", "collect_folder", "strict", "skip_"),
)
_CHANGED = {
    "day": "the day changed",
    "env": "a variable changed",
    "environ": "the environment changed",
    "data": "a data file changed that native code may read",
    "names": "a folder changed",
    "members": "a folder changed",
    "tree": "a folder changed that native code may read",
    "edits": "an installed file was edited",
    "module": "a module came or went",
}
_NO_ENTRY = Miss("no entry")
# What must be true of the run for an entry to count: a digest for each part, by the part's name.
Key = dict[str, str]


class ParseCache:
    """Entries hold the key of the run that wrote them and the inputs that their parse read. Both must be unchanged."""

    def __init__(
        self, folder: Path, pool: Pool, conftests: InputTrace, reports: Sequence[str | None] = ()
    ) -> None:
        """`reports` are files that the run writes, which are no data of the project's."""
        state, conftest_inputs = pool.state, conftests.inputs
        self.store = Store(folder, project_prints(state, [str(folder.parents[1]), *reports]))
        self._pool = pool
        self._run_key = _run_key(state, conftest_inputs)
        # Native code that a conftest has loaded is there for every file to use.
        self._shared = {DATA: ""} if DATA in conftest_inputs else {}
        self._misses: dict[str, Miss] = {}
        # What a conftest has learnt in a way that cannot be checked may decide what it patches.
        self._blind_spot = (reason := conftests.unrepeatable) and replace(
            reason, reason=f"a conftest {reason.reason}"
        )

    @cached_property
    def _key(self) -> Key | None:
        """The run's key, and what local settings and plugins read. None if they did something opaque."""
        if self._blind_spot:
            return None
        if not isinstance(found := self.store.get("start", self._run_key, ServerStart), Miss):
            inputs = found[1]
        elif (traced := self._pool.started.inputs) is not None:
            inputs = self.store.put("start", self._run_key, ServerStart(), traced)
        else:
            return None
        return self._run_key | {"plugins or local settings": digest(repr(sorted(inputs.items())))}

    def list_folder(self, folder: Path) -> Listing:
        if self._key and not isinstance(found := self.store.get(f"list {folder}", self._key, Listing), Miss):
            return found[0]
        listing = self._pool.list_folder(folder)
        inputs, listing = listing.inputs, replace(listing, inputs=None)
        if self._key and inputs is not None:
            self.store.put(f"list {folder}", self._key, listing, inputs)
        return listing

    def get(self, job: Job) -> FileRecord | None:
        if not self._key:
            self._misses[job.path] = self._blind_spot or Miss(
                "a plugin or the local settings cannot be traced"
            )
        elif isinstance(found := self.store.get(repr(job), self._key, FileRecord), Miss):
            self._misses[job.path] = found
        elif found[0].is_slow(self._pool.state.settings.slowpoke_ratio):
            # That may be the machine's doing, and must be measured again.
            self._misses[job.path] = Miss("was slow")
        else:
            return found[0]
        # Like every fingerprint, it must be taken before the parse.
        self.store.current(DATA)
        return None

    def put(self, job: Job, record: FileRecord) -> None:
        if not self._key:
            return
        if reason := reason_not_to_keep(record):
            self._misses[job.path] = reason
        elif DATA in (inputs := self._shared | (record.inputs or {})) and not self.store.current(DATA):
            self._misses[job.path] = Miss("uses native code, and the project has too many files to compare")
        else:
            bare = replace(record, inputs=None, read_at={})
            self.store.put(repr(job), self._key, bare, inputs, record.read_at)

    def miss(self, job: Job) -> Miss:
        """Why a job that has since been `put` had to be parsed."""
        return replace(self._misses.get(job.path, _NO_ENTRY), path=job.path)


def project_prints(state: StartState, written: Sequence[str | None]) -> Fingerprints:
    project = [str(state.settings.root), *map(os.path.dirname, state.folders[:1]), *state.folders]
    outputs = (state.environ["AIRFLOW_HOME"], state.scratch, state.settings.report, *written)
    return Fingerprints(state.environ, project, [str(path) for path in outputs if path])


def reason_not_to_keep(record: FileRecord) -> Miss | None:
    if any(f.kind in ("timeout", "crash", "exit", "MemoryError") for f in record.failures):
        return Miss("crashed or timed out")
    if record.secrets:
        return Miss("holds a secret in a Dag", ", ".join(sorted(set(record.secrets.values()))))
    if record.inputs is None:
        return record.unrepeatable or Miss("a library or an earlier try cannot be traced")
    return None


def _run_key(state: StartState, conftest_inputs: Mapping[str, str]) -> Key:
    """Everything that all parses of a run share. A change to any of it starts the cache afresh."""
    prints, settings = Fingerprints(state.environ), state.settings
    loaded = UserCode(state.folders).modules(list(sys.modules))
    untraced = sorted((name, value) for name, value in prints.environ.items() if name.startswith(_UNTRACED))
    parts = {
        "Python": (sys.version, sys.executable, [pair for pair in untraced if "AIRFLOW" not in pair[0]]),
        "the project's place": (state.cwd, settings.root, settings.configured_dag_folder),
        "the import path": [path.replace(prints.home, "<home>") for path in state.path],
        "installed packages": [_distributions(path) for path in state.path],
        "Airflow's settings": (untraced, Path(prints.home, "airflow.cfg").read_bytes()),
        "an option": [getattr(settings, name) for name in OPTIONS if not name.startswith(_NOT_FOR_CHILDREN)],
        "seeds": (sorted(state.seeds.variables.items()), sorted(state.seeds.connections.items())),
        # conftest files, local pytest plugins, and whatever they have imported and read.
        "a conftest or its input": (
            sorted((file, prints.of(f"file:{file}")) for file in {*loaded.values(), *state.conftests}),
            sorted(conftest_inputs.items()),
        ),
    }
    return {name: digest(repr(part)) for name, part in parts.items()}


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
        self._now: dict[str, str | None] = {}
        # As they stand in JSON. A Dag may hold the sandbox's path, which is new on every run.
        self._home, self._token = (json.dumps(text)[1:-1] for text in (prints.home, _HOME))

    def get(self, name: str, key: Key, kind: type[T]) -> tuple[T, dict[str, str]] | Miss:
        """The value and its inputs. `name` says which entry, and `key` what must be true of the run."""
        path = self._folder / digest(name)
        try:
            checksum, _, body = path.read_text(encoding="ascii").partition("\n")
            if checksum != digest(name + body):
                return _NO_ENTRY
            key_text, inputs_text, places_text, value = body.split("\n")
            old_key, inputs = json.loads(key_text), json.loads(inputs_text)
            if part := next((part for part in key if key[part] != old_key.get(part)), None):
                return Miss(f"{part} changed")
            if changed := next((name for name, was in inputs.items() if self.current(name) != was), None):
                sort, _, subject = changed.partition(":")
                place = json.loads(places_text).get(changed)
                return Miss(
                    _CHANGED.get(sort, "a file changed"), subject, Location(*place) if place else None
                )
            found = codec.loads(kind, value.replace(self._token, self._home))
        except (OSError, ValueError, KeyError):
            return _NO_ENTRY
        with contextlib.suppress(OSError):
            os.utime(path)
        return found, inputs

    def put(
        self,
        name: str,
        key: Key,
        value: object,
        inputs: Mapping[str, str],
        read_at: Mapping[str, tuple[str, int]] | None = None,
    ) -> dict[str, str]:
        """Returns the inputs as they are stored."""
        # Data files that cannot be compared never count as unchanged.
        stored = {**inputs, **({DATA: self.current(DATA) or os.urandom(8).hex()} if DATA in inputs else {})}
        text = codec.dumps(value).replace(self._home, self._token)
        body = "\n".join([json.dumps(key), json.dumps(stored), json.dumps(read_at or {}), text])
        self._has_grown = True
        # A full or read-only disk costs the next run some time, and this one nothing.
        with contextlib.suppress(OSError):
            codec.write_atomically(self._folder / digest(name), f"{digest(name + body)}\n{body}".encode())
        return stored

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

    def current(self, name: str) -> str | None:
        """The input's fingerprint in this run, if it has one."""
        if name not in self._now:
            self._now[name] = None
            with contextlib.suppress(Unknowable):
                self._now[name] = self._prints.of(name)
        return self._now[name]
