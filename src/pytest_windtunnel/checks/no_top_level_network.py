"""No connection is opened while a file is imported."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_windtunnel.checks import no_top_level_io
from pytest_windtunnel.parsing.lookups.placeholder_values import holds_placeholder
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.records import Finding

_IO = "test_no_top_level_io"


def check_file(file: ParsedFile) -> Iterator[Finding]:
    firsts = {(place, attempt.host): attempt for place, attempt in reversed(file.attempts) if attempt.host}
    runs_too = firsts and any(check.name == _IO for check in file.job.checks)
    calls = {finding.location for finding in no_top_level_io.check_file(file)} if runs_too else set()
    for (place, host), attempt in firsts.items():
        is_named = not holds_placeholder(host) and file.masker.text(host) == host
        action = "connects to" if attempt.kind == "connect" else "asks DNS for"
        yield Finding(
            place,
            f"the import {action} {host if is_named else 'a host from a Variable or Connection'} on every parse",
            "Connect inside a task. If the answer shapes the Dag, deploy it as a file or use `.expand()`.",
            # The port may be another one in each run.
            detail=f"address: {host}:{attempt.port}" if is_named and attempt.port else "",
            subject=(host if is_named else "***",),
            echoes=_IO if (place.via or place) in calls else "",
        )
