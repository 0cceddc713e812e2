"""Reuse the listing of a folder, or the parse of a file, when nothing that it read has changed."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Protocol, TypeVar

from pytest_windtunnel.parsing.jobs import Job
from pytest_windtunnel.parsing.masking import Masker
from pytest_windtunnel.parsing.processes.branch_plan import Routes
from pytest_windtunnel.parsing.processes.pool import Pool
from pytest_windtunnel.parsing.records import FileRecord, Listing, Miss
from pytest_windtunnel.parsing.secret_parts import environment_secrets, seeded_secrets
from pytest_windtunnel.parsing.spies.fingerprints import DATA, UNKNOWABLE, Snapshot

T = TypeVar("T")
_ROUTES = "routes"


class Store(Protocol):
    """Holds values by name, each with the inputs that it rests on."""

    # The inputs as they are in this run, or in this round of a watch.
    now: Snapshot

    def get(self, name: str, kind: type[T]) -> T | Miss:
        """The value, if all its inputs are unchanged."""

    def put(
        self, name: str, value: object, inputs: Mapping[str, str], read_at: Mapping[str, tuple[str, int]]
    ) -> None:
        """`inputs` are in the order in which they were read."""

    def pass_over(self, inputs: Mapping[str, str]) -> None:
        """Is told the known inputs of a value that cannot be kept."""


class ParseCache:
    """Decides what may be kept, and remembers why each file had to be parsed."""

    def __init__(self, store: Store, pool: Pool, conftest_inputs: Collection[str]) -> None:
        self._store = store
        self._pool = pool
        # Native code that a conftest has loaded is there for every file to use.
        self._all_use_native_code = DATA in conftest_inputs
        self._misses: dict[str, Miss] = {}

    def list_folder(self, folder: Path) -> Listing:
        name = f"list {folder}"
        found = self._store.get(name, Listing)
        if not isinstance(found, Miss):
            return found
        traced = self._pool.list_folder(folder)
        listing = replace(traced, inputs=None)
        if traced.inputs is not None:
            self._store.put(name, listing, self._with_data(traced.inputs), {})
        return listing

    def recall_routes(self) -> None:
        """Tells the pool which libraries each file shared in the last run, which spares it the scout."""
        found = self._store.get(_ROUTES, Routes)
        if not isinstance(found, Miss):
            self._pool.knowledge.recall(found)

    def keep_routes(self) -> None:
        if self._pool.knowledge.routes:
            self._store.put(_ROUTES, Routes(self._pool.knowledge.routes), {}, {})

    def get(self, job: Job) -> FileRecord | None:
        found = self._store.get(repr(job), FileRecord)
        if isinstance(found, Miss):
            self._misses[job.path] = found
        elif self._is_slow(found):
            self._misses[job.path] = Miss("was slow")
        else:
            return found
        # Like every fingerprint, it must be taken before the parse.
        self._store.now.of([DATA])
        return None

    def put(self, job: Job, record: FileRecord) -> None:
        inputs = self._inputs_of(record)
        reason = self._reason_not_to_keep(record, inputs)
        if reason:
            self._misses[job.path] = reason
            self._store.pass_over(inputs)
            return
        bare = record.without_inputs()
        if not record.failures:
            # Only a failure shows what the file printed.
            bare = replace(bare, output="")
        self._store.put(repr(job), bare, inputs, record.read_at)

    def miss(self, job: Job) -> Miss | None:
        """Why a job that has since been `put` had to be parsed, if that is worth telling."""
        miss = self._misses.get(job.path)
        if not miss or not miss.reason:
            return None
        if miss.subject:
            # It may be a path that the file made from a Variable's value.
            miss = replace(miss, subject=self._masker.text(miss.subject))
        return replace(miss, path=job.path)

    @cached_property
    def _masker(self) -> Masker:
        state = self._pool.state
        secrets = environment_secrets(state.environ) | seeded_secrets(state.seeds)
        return Masker(secrets, lambda: "\n".join(self._misses))

    def _inputs_of(self, record: FileRecord) -> Mapping[str, str]:
        """Its traced inputs, or else its source files, which are known in any case."""
        if record.inputs is None:
            return self._store.now.of(f"file:{path}" for path in (record.path, *record.sources))
        if self._all_use_native_code:
            return self._with_data({DATA: "", **record.inputs})
        return self._with_data(record.inputs)

    def _with_data(self, inputs: Mapping[str, str]) -> Mapping[str, str]:
        if DATA in inputs:
            return {**inputs, DATA: self._store.now[DATA]}
        return inputs

    def _reason_not_to_keep(self, record: FileRecord, inputs: Mapping[str, str]) -> Miss | None:
        if any(failure.is_fatal for failure in record.failures):
            return Miss("crashed or timed out")
        if record.inputs is None:
            return record.unrepeatable or Miss("a library or an earlier try cannot be traced")
        if inputs.get(DATA) == UNKNOWABLE:
            return Miss("uses native code, and the project has too many files to compare")
        if self._is_slow(record):
            return Miss("was slow")
        return None

    def _is_slow(self, record: FileRecord) -> bool:
        """Slowness may be the machine's doing, and must be measured again."""
        return record.is_slow(self._pool.state.settings.slowpoke_ratio)
