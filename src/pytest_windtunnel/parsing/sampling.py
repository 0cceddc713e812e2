"""Choose the Dags that are serialized when only a sample of them is to be."""

from __future__ import annotations

from dataclasses import replace

from pytest_windtunnel.parsing.jobs import sample_rank
from pytest_windtunnel.parsing.records import CorpusDag, FileRecord
from pytest_windtunnel.settings import Settings


class DagSample:
    """The lowest ranks seen so far. A child that is told the highest of them can skip every Dag beyond it."""

    def __init__(self, size: int, settings: Settings) -> None:
        """A size of 0 stands for all Dags."""
        self._size = size
        self._settings = settings
        self._ranks: list[str] = []

    @property
    def cutoff(self) -> str | None:
        """The highest rank in the sample, once it is full."""
        if self._size and len(self._ranks) == self._size:
            return self._ranks[-1]
        return None

    def add(self, record: FileRecord) -> None:
        if self._size:
            ranks = {*self._ranks, *map(self._rank, record.dags)}
            self._ranks = sorted(ranks)[: self._size]

    def trimmed(self, record: FileRecord) -> FileRecord:
        """The record without what was serialized only because lower ranks had not turned up yet."""
        cutoff = self.cutoff
        if not cutoff:
            return record
        dags = []
        left_out = set()
        for dag in record.dags:
            if self._rank(dag) > cutoff:
                left_out.add(dag.dag_id)
                dag = _unsampled(dag)
            dags.append(dag)
        findings = [finding for finding in record.findings if finding.sampled_dag not in left_out]
        return replace(record, dags=tuple(dags), findings=tuple(findings))

    def _rank(self, dag: CorpusDag) -> str:
        return sample_rank(dag.dag_id, self._settings)


def _unsampled(dag: CorpusDag) -> CorpusDag:
    return replace(dag, sampled=False, serialized=None, serialization_error=None, serialization_seconds=0.0)
