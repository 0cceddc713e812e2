"""Every Dag reaches the scheduler: it serializes, passes the schema, and deserializes."""

from collections.abc import Iterator

from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.records import Finding


def check_file(file: ParsedFile) -> Iterator[Finding]:
    for dag in file.sampled:
        trip = file.round_trip(dag)
        # Airflow's error quotes the value that it refused, and the Dag's id whatever the cause.
        if (failure := trip.failure) and not file.is_placeholder(failure.message.replace(dag.dag_id, "")):
            first, _, rest = failure.message.partition("\n")
            message = f"Dag {dag.dag_id!r} cannot be {'deserialized' if trip.text else 'serialized'}: {first}"
            yield Finding(
                failure.location,
                message,
                _fix(failure.message),
                frames=failure.frames,
                detail=rest,
                sampled_dag=dag.dag_id,
            )


def _fix(error: str) -> str:
    if "not registered" in error or "Unknown priority strategy" in error:
        return (
            "Register the class in an Airflow plugin, in `plugins` or the folder named by airflow_plugins_folder. "
            "The plugin and the Dag must import it under the same module name."
        )
    return "Give the argument a plain value of the type that Airflow documents for it."
