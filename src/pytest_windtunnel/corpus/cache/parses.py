"""Which parses may be kept, and under what key."""

from __future__ import annotations

import re
from dataclasses import replace
from datetime import date
from functools import cached_property
from pathlib import Path

from pytest_windtunnel.corpus.cache.store import Store
from pytest_windtunnel.corpus.fingerprints import digest
from pytest_windtunnel.corpus.jobs import Job
from pytest_windtunnel.corpus.parser import Parser
from pytest_windtunnel.corpus.records import FileRecord, Listing, Start
from pytest_windtunnel.settings import Settings

# Wanted on every cached parse, since they see what tracing cannot: the clock, chance, and native sockets.
FACTS = frozenset({"variance", "network"})
_CLOCK = re.compile(rb"(now|today|time)\(")


class ParseCache:
    def __init__(self, store: Store, parser: Parser, settings: Settings, run_key: str) -> None:
        self._store, self._parser, self._settings, self._run_key = store, parser, settings, run_key

    @cached_property
    def _key(self) -> str | None:
        """The run's key, and what local settings and plugins read. None if they did something opaque."""
        if found := self._store.get("start", self._run_key, Start):
            inputs = found[1]
        elif (traced := self._parser.template.started.inputs) is not None:
            inputs = traced
            self._store.put("start", self._run_key, Start(), inputs)
        else:
            return None
        code = [Path(name[5:]) for name in inputs if name.startswith("file:") and name.endswith(".py")]
        # A policy or a timetable that looks at the clock may judge a Dag differently tomorrow.
        dated = any(_CLOCK.search(path.read_bytes()) for path in code if path.is_file())
        return digest(repr((self._run_key, sorted(inputs.items()), dated and date.today())))

    def list_folder(self, folder: Path) -> Listing:
        if self._key and (found := self._store.get(f"list {folder}", self._key, Listing)):
            return found[0]
        listing = self._parser.list_folder(folder)
        inputs, listing = listing.inputs, replace(listing, inputs=None)
        if self._key and inputs is not None:
            self._store.put(f"list {folder}", self._key, listing, inputs)
        return listing

    def get(self, job: Job) -> FileRecord | None:
        found = self._store.get(_name(job), self._key, FileRecord) if self._key else None
        return found[0] if found else None

    def put(self, job: Job, record: FileRecord) -> None:
        if self._key and record.inputs is not None and self._is_repeatable(record):
            self._store.put(_name(job), self._key, replace(record, inputs=None), record.inputs)

    def _is_repeatable(self, record: FileRecord) -> bool:
        return not (
            record.notes
            or any(failure.kind in ("timeout", "crash", "exit", "MemoryError") for failure in record.failures)
            # Slowness may be the machine's, and must be measured again.
            or 0 < record.timeout * self._settings.slowpoke_ratio < record.seconds
            or any(
                each.topic == "network" or (each.topic == "variance" and each.kind in ("clock", "chance"))
                for each in record.observations
            )
        )


def _name(job: Job) -> str:
    return repr((job.path, job.root, sorted(job.wants), job.arguments))
