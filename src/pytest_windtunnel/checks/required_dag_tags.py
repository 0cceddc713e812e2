"""Every Dag carries the tags of airflow_required_dag_tags."""

from collections.abc import Iterator

from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.records import Basis, Finding


def check_file(file: ParsedFile) -> Iterator[Finding]:
    required = dict.fromkeys(file.settings.required_tags)
    for dag in file.described.values():
        for tag in required:
            if tag not in dag.tags:
                yield Finding(
                    dag.location,
                    f"Dag {dag.dag_id!r} lacks the tag {tag!r}",
                    "Add it to the Dag's tags.",
                    subject=(dag.dag_id, tag),
                    rests_on=Basis(inputs=dag.tags, structure=True),
                )
