"""Every scheduled Dag can compute its first run."""

from collections.abc import Iterator

from pytest_windtunnel.checks.finding import Finding
from pytest_windtunnel.corpus.records import DagCorpus
from pytest_windtunnel.settings import Settings


def find(corpus: DagCorpus, settings: Settings) -> Iterator[Finding]:
    for dag in corpus.dags.values():
        if failure := dag.first_run_failure:
            yield Finding(
                failure.location,
                f"Dag {dag.dag_id!r} cannot compute its first run from {dag.schedule!r}: {failure.message}",
                "Correct the schedule. The scheduler only logs this error, and never starts a run.",
                frames=failure.frames,
            )
        elif dag.can_be_scheduled and dag.serialization_error:
            yield Finding(
                dag.location,
                f"Dag {dag.dag_id!r} has no first run, because it never reaches the scheduler",
                "Make it pass test_dag_serialization_roundtrip.",
                detail=dag.serialization_error,
            )
