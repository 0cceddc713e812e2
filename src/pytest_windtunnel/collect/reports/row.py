"""A finding as plain text and numbers, which can travel in a test report."""

from __future__ import annotations

import os
from typing import NamedTuple

from pytest_windtunnel.checks.finding import Finding
from pytest_windtunnel.collect import text
from pytest_windtunnel.settings import Settings


class Row(NamedTuple):
    # "error" or "warning", which is also the order in which they are reported.
    level: str
    # From pytest's root. Empty when the check itself could not run.
    path: str
    # 0 for the whole file.
    line: int
    check: str
    message: str
    fix: str = ""
    detail: str = ""


def row_for(finding: Finding, settings: Settings) -> Row:
    def clean(words: str) -> str:
        return text.printable(text.relative(words, settings))

    return Row(
        "warning" if finding.warning else "error",
        os.path.relpath(finding.location.path or settings.root, settings.root)
        .encode(errors="replace")
        .decode(),
        finding.location.line or 0,
        finding.check,
        clean(text.sentence(finding, settings)),
        clean(finding.fix),
        clean("\n".join(text.detail_lines(finding, settings))),
    )
