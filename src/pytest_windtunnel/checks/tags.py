"""Every Dag carries the required tags."""

from collections.abc import Iterator

from pytest_windtunnel.checks.finding import Finding
from pytest_windtunnel.corpus.records import DagCorpus
from pytest_windtunnel.settings import Settings


def find(corpus: DagCorpus, settings: Settings) -> Iterator[Finding]:
    for dag in corpus.dags.values():
        for tag in dict.fromkeys(settings.required_tags):
            if tag not in dag.tags:
                yield Finding(
                    dag.location, f"Dag {dag.dag_id!r} lacks the tag {tag!r}", "Add it to the Dag's tags."
                )
