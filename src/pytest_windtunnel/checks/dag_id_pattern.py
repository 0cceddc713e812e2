"""Every Dag id matches airflow_dag_id_pattern."""

from collections.abc import Iterator

from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.records import Basis, Finding


def check_file(file: ParsedFile) -> Iterator[Finding]:
    pattern = file.settings.dag_id_pattern
    for dag in file.dags:
        if pattern and not pattern.search(dag.dag_id):
            yield Finding(
                file.origin(dag),
                f"Dag id {dag.dag_id!r} does not match {pattern.pattern}",
                "Rename the Dag, or widen airflow_dag_id_pattern.",
                subject=(dag.dag_id,),
                rests_on=Basis(about=dag.dag_id, structure=True),
            )
