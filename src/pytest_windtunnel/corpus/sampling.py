"""Choose the Dags to serialize, the same ones on every run."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from dataclasses import replace

from pytest_windtunnel.corpus.records import CorpusDag, FileRecord


def rank(seed: str, dag_id: str) -> str:
    return hashlib.sha256(f"{seed}:{dag_id}".encode(errors="replace")).hexdigest()


class Sample:
    """The best ranks seen so far. A child that is told the worst of them can skip every Dag beyond it."""

    def __init__(self, size: int, seed: str) -> None:
        self._size, self._seed = size, seed
        self._best: list[str] = []

    @property
    def cutoff(self) -> str | None:
        return self._best[-1] if self._size and len(self._best) == self._size else None

    def add(self, record: FileRecord) -> None:
        if self._size:
            ranks = {rank(self._seed, dag.dag_id) for dag in record.dags}
            self._best = sorted({*self._best, *ranks})[: self._size]

    def holds(self, dag_id: str) -> bool:
        return self.cutoff is None or rank(self._seed, dag_id) <= self.cutoff

    def trim(self, records: Iterable[FileRecord]) -> list[FileRecord]:
        """Forget what was serialized only because better ranks had not turned up yet."""
        if self.cutoff is None:
            return list(records)
        return [replace(record, dags=tuple(map(self._trimmed, record.dags))) for record in records]

    def _trimmed(self, dag: CorpusDag) -> CorpusDag:
        if self.holds(dag.dag_id):
            return dag
        return replace(
            dag,
            sampled=False,
            serialized=None,
            serialization_error=None,
            serialization_seconds=0.0,
            serialize_failure=None,
            deserialize_failure=None,
            first_run_failure=None,
        )
