"""No Dag or task argument comes from the clock or from chance."""

from collections.abc import Iterator

from pytest_windtunnel.checks.finding import Finding
from pytest_windtunnel.corpus.records import DagCorpus, Location
from pytest_windtunnel.settings import Settings


def find(corpus: DagCorpus, settings: Settings) -> Iterator[Finding]:
    for use in corpus.observations("source"):
        if use.kind == "varying":
            argument, owner, name, line = (use.data[key] for key in ("argument", "owner", "name", "line"))
            source = Location(use.location.path, line) if line != use.location.line else None
            yield Finding(
                Location(use.location.path, use.location.line, source),
                f"{argument} of a {owner} comes from {name}(), which differs from parse to parse",
                "Use a fixed value, or compute it when the task runs, for example with a template.",
            )
