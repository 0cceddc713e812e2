"""No scheduled Dag enables catchup."""

from collections.abc import Iterator

from pytest_windtunnel.checks.finding import Finding
from pytest_windtunnel.corpus.records import DagCorpus
from pytest_windtunnel.settings import Settings


def find(corpus: DagCorpus, settings: Settings) -> Iterator[Finding]:
    for dag in corpus.dags.values():
        if dag.catchup and dag.can_be_scheduled:
            fix = "Pass catchup=False, or unpausing it starts a run for every interval since start_date."
            yield Finding(dag.location, f"Dag {dag.dag_id!r} enables catchup", fix)
