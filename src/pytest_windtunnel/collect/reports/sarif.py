"""SARIF 2.1.0."""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any
from urllib.parse import quote

from pytest_windtunnel import __version__
from pytest_windtunnel.collect.reports.row import Row


def log(rows: Sequence[Row], checks: Iterable[str], *, finished: bool) -> dict[str, Any]:
    rules = sorted({*checks, *(row.check for row in rows)})
    # Code scanning refuses a result without a place.
    placeless = [row for row in rows if not row.path]
    seen: Counter[str] = Counter()
    results = []
    for row in (row for row in rows if row.path):
        # Without line numbers, so that a reader follows the finding when its line moves.
        identity = "\n".join((row.path, row.check, re.sub(r":\d+\)$", ")", row.message)))
        seen[identity] += 1
        place = {"artifactLocation": {"uri": quote(row.path)}, "region": {"startLine": row.line or 1}}
        digest = hashlib.sha256(identity.encode()).hexdigest()[:16]
        results.append(
            {
                "ruleId": row.check,
                "ruleIndex": rules.index(row.check),
                "level": row.level,
                "message": _message(row),
                "locations": [{"physicalLocation": place}],
                "partialFingerprints": {"windtunnel/v1": f"{digest}:{seen[identity]}"},
            }
        )
    driver = {"name": "pytest-windtunnel", "version": __version__, "rules": [{"id": name} for name in rules]}
    invocation = {
        "executionSuccessful": finished and not placeless,
        "toolExecutionNotifications": [{"level": row.level, "message": _message(row)} for row in placeless],
    }
    return {
        "$schema": "https://json.schemastore.org/sarif-2.1.0.json",
        "version": "2.1.0",
        "runs": [{"tool": {"driver": driver}, "invocations": [invocation], "results": results}],
    }


def _message(row: Row) -> dict[str, str]:
    text = "\n".join(filter(None, (row.message, row.detail, row.fix)))
    # In SARIF's plain text, [words](target) is a link.
    return {"text": re.sub(r"\[([^][]*)\](?=\()", r"\\[\1\\]", text)}
