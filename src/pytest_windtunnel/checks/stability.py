"""A Dag serializes the same in every parse."""

from collections.abc import Iterator

from pytest_windtunnel.checks.finding import Finding
from pytest_windtunnel.checks.wording import subject
from pytest_windtunnel.compat.version import AIRFLOW
from pytest_windtunnel.corpus.records import DagCorpus, FileRecord
from pytest_windtunnel.settings import Settings

_SUSPECTS = {
    "clock": "reads the clock",
    "chance": "draws a random value",
    "order": "depends on the hash seed",
    "address": "uses a memory address",
}
_FIX = (
    "Use a fixed value, or compute it when the task runs. Sort a set before you walk it, "
    "and pass plain data in place of objects that hold functions."
)
_EFFECT = "makes a new Dag version" if AIRFLOW >= (3, 0) else "on Airflow 3 would make a new Dag version"


def find(corpus: DagCorpus, settings: Settings) -> Iterator[Finding]:
    for record in corpus.survey.files:
        for change in record.observations:
            if change.topic == "stability" and change.kind in ("field", "dag_ids"):
                *field, first, second = change.quotes
                yield Finding(
                    change.location,
                    f"{field[0]} of {subject(change)} differs between parses, which {_EFFECT}"
                    if field
                    else "the ids of this file's Dags differ between parses, so Dags come and go",
                    _FIX,
                    warning=AIRFLOW < (3, 0) and bool(field),
                    cause=f"{field} {[*_suspects(record)]}",
                    detail="\n".join([f"one parse: {first!r}", f"another:   {second!r}", *_suspects(record)]),
                )


def _suspects(record: FileRecord) -> Iterator[str]:
    for each in record.observations:
        if each.topic == "variance":
            place = each.location.via or each.location
            yield f"The import {_SUSPECTS[each.kind]}" + (
                f" at {place.path}:{place.line}" if place.line else ""
            )
