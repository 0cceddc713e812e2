"""No scheduled Dag enables catchup."""

from collections.abc import Iterator

from pytest_windtunnel.analysis.at_import import walk_import
from pytest_windtunnel.analysis.values import is_scalar, only
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.records import Basis, Finding


def check_file(file: ParsedFile) -> Iterator[Finding]:
    for dag in file.dags:
        if dag.catchup and dag.timetable.can_be_scheduled:
            yield Finding(
                file.origin(dag),
                f"Dag {dag.dag_id!r} enables catchup",
                "Pass catchup=False, or unpausing it starts a run for every interval since start_date.",
                subject=(dag.dag_id,),
                rests_on=Basis(
                    inputs=dag.catchup, structure=True, plain_value=file.shared(_computes_catchup)
                ),
            )


def _computes_catchup(file: ParsedFile) -> bool:
    """Whether any `catchup` is not written out. Only the source tells a placeholder's True from the user's own."""
    for call in file.shared(walk_import).seen_calls.values():
        for argument in call.arguments:
            if argument.label == "catchup" and not is_scalar(only(argument.value)):
                return True
    return False
