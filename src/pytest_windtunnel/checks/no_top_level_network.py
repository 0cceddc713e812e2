"""No connection is opened while a file is imported."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from pytest_windtunnel.checks import no_top_level_io
from pytest_windtunnel.parsing.lookups.placeholder_values import holds_placeholder
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.records import Finding, Location
from pytest_windtunnel.parsing.spies.network_spies import Attempt

_IO_CHECK = "test_no_top_level_io"


def check_file(file: ParsedFile) -> Iterator[Finding]:
    # The first attempt of each line at each host.
    first_attempts: dict[tuple[Location, str], Attempt] = {}
    for place, attempt in reversed(file.attempts):
        if attempt.host:
            first_attempts[place, attempt.host] = attempt
    for (place, _), attempt in first_attempts.items():
        finding = _finding(file, place, attempt)
        if (place.via or place) in file.shared(_places_of_io_findings):
            finding = replace(finding, echoes=_IO_CHECK)
        yield finding


def _places_of_io_findings(file: ParsedFile) -> set[Location]:
    """The calls that the check of I/O reports from the source, if it runs too."""
    if not any(check.name == _IO_CHECK for check in file.job.checks):
        return set()
    return {finding.location for finding in no_top_level_io.check_file(file)}


def _finding(file: ParsedFile, place: Location, attempt: Attempt) -> Finding:
    action = "asks DNS for"
    if attempt.kind == "connect":
        action = "connects to"
    host = subject = attempt.host
    detail = ""
    # So that the finding is the same whether the key is seeded or not.
    if holds_placeholder(host) or file.masker.text(host) != host:
        host = "a host from a Variable or Connection"
        subject = "***"
    elif attempt.port:
        # Not in the message, since the port may be another one in each run.
        detail = f"address: {host}:{attempt.port}"
    return Finding(
        place,
        f"the import {action} {host} on every parse",
        "Connect inside a task. If the answer shapes the Dag, deploy it as a file or use `.expand()`.",
        detail=detail,
        subject=(subject,),
        subject_at_helper=(subject,),
    )
