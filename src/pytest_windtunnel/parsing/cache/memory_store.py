"""The records of a watch, held in memory between its rounds."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from pytest_windtunnel.parsing.cache.disk_store import reason_not_to_keep
from pytest_windtunnel.parsing.jobs import Job
from pytest_windtunnel.parsing.processes.pool import Pool
from pytest_windtunnel.parsing.records import FileRecord, Listing, Miss
from pytest_windtunnel.parsing.spies.fingerprints import DATA, Fingerprints, Unknowable

UNKNOWABLE = "unknowable"


class Snapshot(dict[str, str]):
    """The fingerprint of each input, taken when it is first asked for."""

    def __init__(self, prints: Fingerprints) -> None:
        self._prints = prints

    def __missing__(self, name: str) -> str:
        try:
            self[name] = self._prints.of(name)
        except Unknowable:
            self[name] = UNKNOWABLE
        return self[name]

    def of(self, names: Iterable[str]) -> dict[str, str]:
        return {name: self[name] for name in names}

    def changed(self, inputs: Mapping[str, str]) -> set[str]:
        return {name for name, was in inputs.items() if self[name] != was}


class ParseMemory:
    """Takes the place of the cache, and judges by the same inputs. Nothing is stored, so a record may hold secrets."""

    def __init__(self, pool: Pool, prints: Fingerprints, conftest_inputs: Mapping[str, str]) -> None:
        self._pool = pool
        self._now = self._before = Snapshot(prints)
        # Native code that a conftest has loaded is there for every file to use.
        self._shared = {DATA: ""} if DATA in conftest_inputs else {}
        self._listing = Listing()
        # By path, since all jobs of a watch ask for the same.
        self._records: dict[str, FileRecord] = {}
        self._last_round: dict[str, FileRecord] = {}
        # The sources of the records whose inputs are unknown.
        self._sources: dict[str, str] = {}

    def begin_round(self, now: Snapshot) -> None:
        # Like every fingerprint, it must be taken before the parse.
        now.of([DATA])
        self._before, self._now, self._sources = self._now, now, {}
        self._last_round, self._records = self._records, {}
        if not self._is_current(self._listing.inputs):
            self._listing = Listing()
        self._pool.refresh(self._is_current)

    def inputs(self) -> Iterator[Mapping[str, str]]:
        """All that this round is known to have read."""
        traced = (self._listing.inputs, *(record.inputs for record in self._records.values()))
        yield self._sources
        yield from (self._with_data(inputs, self._now) for inputs in traced if inputs is not None)

    def list_folder(self, folder: Path) -> Listing:
        if self._listing.inputs is None:
            self._listing = self._pool.list_folder(folder)
        return replace(self._listing, inputs=None)

    def get(self, job: Job) -> FileRecord | None:
        record = self._last_round.get(job.path)
        if record and self._is_current(record.inputs) and not self._reason_to_repeat(record):
            return self._records.setdefault(job.path, record)
        return None

    def put(self, job: Job, record: FileRecord) -> None:
        self._records[job.path] = record
        if record.inputs is None:
            self._sources |= self._now.of(f"file:{path}" for path in (record.path, *record.sources))

    def miss(self, job: Job) -> Miss | None:
        """Why a job that has since been `put` will be parsed in every round, if it will."""
        reason = self._reason_to_repeat(self._records[job.path])
        return reason and replace(reason, path=job.path)

    def _reason_to_repeat(self, record: FileRecord) -> Miss | None:
        if record.is_slow(self._pool.state.settings.slowpoke_ratio):
            return Miss("was slow")
        return reason_not_to_keep(replace(record, secrets={}) if record.secrets else record)

    def _is_current(self, inputs: Mapping[str, str] | None) -> bool:
        """For inputs that were current in the last round."""
        if inputs is None:
            return False
        inputs = self._with_data(inputs, self._before)
        return not self._now.changed(inputs) and UNKNOWABLE not in inputs.values()

    def _with_data(self, inputs: Mapping[str, str], snapshot: Snapshot) -> Mapping[str, str]:
        return {**inputs, DATA: snapshot[DATA]} if DATA in inputs or self._shared else inputs
