"""Every Dag reaches the scheduler: it serializes, passes the schema, and deserializes."""

from collections.abc import Iterator

from pytest_windtunnel.checks.finding import Finding
from pytest_windtunnel.corpus.records import DagCorpus
from pytest_windtunnel.settings import Settings


def find(corpus: DagCorpus, settings: Settings) -> Iterator[Finding]:
    for dag in corpus.dags.values():
        if failure := dag.serialize_failure or dag.deserialize_failure:
            verb = "serialized" if dag.serialize_failure else "deserialized"
            first, _, rest = failure.message.partition("\n")
            message = f"Dag {dag.dag_id!r} cannot be {verb}: {first}"
            yield Finding(
                failure.location, message, _fix(failure.message), frames=failure.frames, detail=rest
            )


def _fix(error: str) -> str:
    if "not registered" in error or "Unknown priority strategy" in error:
        return (
            "Register the class in an Airflow plugin, in `plugins` or the folder named by airflow_plugins_folder. "
            "The plugin and the Dag must import it under the same module name."
        )
    return "Give the argument a plain value of the type that Airflow documents for it."
