"""No connection is opened while a file is imported."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.placeholder_values import holds_placeholder
from pytest_windtunnel.parsing.records import Finding


def check_file(file: ParsedFile) -> Iterator[Finding]:
    firsts = {(place, attempt.host): attempt for place, attempt in reversed(file.attempts) if attempt.host}
    for (place, host), attempt in firsts.items():
        is_named = not holds_placeholder(host) and file.masker.text(host) == host
        action = "connects to" if attempt.kind == "connect" else "asks DNS for"
        yield Finding(
            place,
            f"the import {action} {host if is_named else 'a host from a Variable or Connection'} on every parse",
            "Connect inside a task. If the answer shapes the Dag, deploy it as a file or use `.expand()`.",
            # The port may be another one in each run.
            detail=f"address: {host}:{attempt.port}" if is_named and attempt.port else "",
        )
