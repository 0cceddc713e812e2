"""No connection is opened while a file is imported."""

from collections.abc import Iterator

from pytest_windtunnel.checks.finding import Finding
from pytest_windtunnel.corpus.masking import MASK
from pytest_windtunnel.corpus.records import DagCorpus
from pytest_windtunnel.settings import Settings


def find(corpus: DagCorpus, settings: Settings) -> Iterator[Finding]:
    for attempt in corpus.observations("network"):
        host, port = attempt.quotes
        is_named = host and MASK not in host
        action = "connects to" if attempt.kind == "connect" else "asks DNS for"
        yield Finding(
            attempt.location,
            f"the import {action} {host if is_named else 'a host from a Variable or Connection'} on every parse",
            "Connect inside a task. If the answer shapes the Dag, deploy it as a file or use `.expand()`.",
            # The port may be another one in each run.
            detail=f"address: {host}:{port}" if is_named and port else "",
        )
