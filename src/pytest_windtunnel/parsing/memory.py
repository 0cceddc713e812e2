"""The records of a watch, held in memory between its rounds."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from pytest_windtunnel.parsing.cache import is_slow, may_recur
from pytest_windtunnel.parsing.input_tracing import Fingerprints, Unknowable
from pytest_windtunnel.parsing.jobs import Job
from pytest_windtunnel.parsing.pool import Pool
from pytest_windtunnel.parsing.records import FileRecord, Listing


class Snapshot(dict[str, str]):
    """The fingerprint of each input, taken when it is first asked for."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._prints = Fingerprints(environ)

    def __missing__(self, name: str) -> str:
        try:
            self[name] = self._prints.of(name)
        except Unknowable:
            self[name] = "unknowable"
        return self[name]

    def of(self, names: Iterable[str]) -> dict[str, str]:
        return {name: self[name] for name in names}

    def changed(self, inputs: Mapping[str, str]) -> set[str]:
        return {name for name, was in inputs.items() if self[name] != was}

    def confirms(self, inputs: Mapping[str, str] | None) -> bool:
        return inputs is not None and not self.changed(inputs)


class ParseMemory:
    """Takes the place of the cache, and judges by the same inputs. Nothing is stored, so a record may hold secrets."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._now = Snapshot(pool.state.environ)
        self._listing = Listing()
        # By path, since all jobs of a watch ask for the same.
        self._records: dict[str, FileRecord] = {}
        self._last_round: dict[str, FileRecord] = {}
        # The sources of the records whose inputs are unknown.
        self._sources: dict[str, str] = {}

    def begin_round(self, now: Snapshot) -> None:
        self._now, self._sources = now, {}
        self._last_round, self._records = self._records, {}
        self._pool.refresh(now.confirms)

    def inputs(self) -> Iterator[Mapping[str, str]]:
        """All that this round is known to have read."""
        yield self._listing.inputs or {}
        yield self._sources
        yield from (record.inputs for record in self._records.values() if record.inputs)

    def list_folder(self, folder: Path) -> Listing:
        if not self._now.confirms(self._listing.inputs):
            self._listing = self._pool.list_folder(folder)
        return replace(self._listing, inputs=None)

    def get(self, job: Job) -> FileRecord | None:
        record = self._last_round.get(job.path)
        if not record or not may_recur(record) or is_slow(record, self._pool.state.settings):
            return None
        return self._records.setdefault(job.path, record) if self._now.confirms(record.inputs) else None

    def put(self, job: Job, record: FileRecord) -> None:
        self._records[job.path] = record
        if record.inputs is None:
            self._sources |= self._now.of(f"file:{path}" for path in (record.path, *record.sources))
