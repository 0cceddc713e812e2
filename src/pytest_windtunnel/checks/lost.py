"""No Dag goes missing without an import error."""

from collections.abc import Iterator

from pytest_windtunnel.checks import wording
from pytest_windtunnel.checks.finding import Finding
from pytest_windtunnel.compat.version import AIRFLOW
from pytest_windtunnel.corpus.records import DagCorpus, FileRecord, Location, Observation
from pytest_windtunnel.settings import Settings

_WORDS = '"airflow" and "dag"' + (' (or "asset")' if AIRFLOW >= (3, 0) else "")


def find(corpus: DagCorpus, settings: Settings) -> Iterator[Finding]:
    noted = list(corpus.observations("lost"))
    used = {each.location for each in noted if each.kind == "borrowed"}
    used |= {Location(*place) for each in noted if each.kind == "ran" for place in each.data["places"]}
    libraries = {path for each in noted if each.kind == "imports" for path in each.data["paths"]}
    for each in noted:
        if each.kind == "uncalled" and each.location not in used:
            name = each.data["name"]
            yield Finding(
                each.location,
                f"the @dag function {name!r} is never called, so its Dag does not exist",
                'Call it when the file is imported, and not only under `if __name__ == "__main__"`.',
                # In a module that others import it may be a spare part.
                warning=each.location.path in libraries,
            )
        elif each.kind == "skipped":
            yield Finding(
                each.location,
                f"this file {'builds' if each.data['sure'] else 'seems to build'} a Dag, but Airflow never imports it",
                f'Safe mode skips a file without the words {_WORDS}. Add a comment such as "# Airflow Dag".',
                warning=not each.data["sure"],
            )
    for record in corpus.survey.files:
        yield from (_swallowed(each, record) for each in record.observations if each.kind == "swallowed")


def _swallowed(logged: Observation, record: FileRecord) -> Finding:
    (text, reason), lost = logged.quotes, logged.data["lost"]
    # Production has the Variables and the network that this parse may have lacked.
    may_differ = wording.depends_on_lookups(record) or any(
        each.topic == "network" for each in record.observations
    )
    effect = {"dag": "a Dag is missing", "task": "a task is missing", None: "the import went on"}[lost]
    return Finding(
        logged.location,
        f"an error was only logged, and {effect}: {text}",
        "Correct the cause. An error that is raised shows as an import error; one that is logged shows nowhere.",
        warning=not lost or logged.data["meant"] or may_differ,
        detail=reason,
    )
