"""Every dag_id follows the team's pattern."""

from collections.abc import Iterator

from pytest_windtunnel.checks.finding import Finding
from pytest_windtunnel.corpus.records import DagCorpus
from pytest_windtunnel.settings import Settings


def find(corpus: DagCorpus, settings: Settings) -> Iterator[Finding]:
    for dag in corpus.dags.values():
        if (pattern := settings.dag_id_pattern) and not pattern.search(dag.dag_id):
            message = f"Dag id {dag.dag_id!r} does not match {pattern.pattern}"
            yield Finding(dag.location, message, "Rename the Dag, or widen airflow_dag_id_pattern.")
