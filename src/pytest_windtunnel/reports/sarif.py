"""The run as SARIF 2.1.0, with all that GitHub's code scanning requires."""

from __future__ import annotations

import functools
import hashlib
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from pytest_windtunnel import __version__
from pytest_windtunnel.checks.catalog import BUILT_IN, is_habit
from pytest_windtunnel.parsing.user_code import read_source
from pytest_windtunnel.reports.rows import Row

_BREAK = "What it finds fails, or is lost, in production."
_HABIT = "What it finds only costs."


def log(
    rows: Sequence[Row], summaries: Mapping[str, str], left_out: Sequence[str], top: Path, *, finished: bool
) -> dict[str, Any]:
    """`summaries` has each check that ran, and the rows' paths start at `top`."""
    rules = sorted({*summaries, *(row.check for row in rows)})
    lines_of = functools.cache(lambda path: read_source(str(top / path)).splitlines())
    # Code scanning refuses a result without a place.
    placeless = [row for row in rows if not row.path]
    seen: Counter[str] = Counter()
    results = []
    for row in (row for row in rows if row.path):
        # As in the baseline, so that a reader follows the finding when its line moves or its words change.
        identity = "\n".join((row.path, row.check, row.subject))
        seen[identity] += 1
        digest = hashlib.sha256(identity.encode()).hexdigest()[:16]
        place = {
            "artifactLocation": {"uri": quote(row.path)},
            "region": _region(lines_of(row.path), row.line or 1),
        }
        results.append(
            {
                "ruleId": row.check,
                "ruleIndex": rules.index(row.check),
                "level": row.level,
                "message": _message(row.message, row.detail, row.fix),
                "locations": [{"physicalLocation": place}],
                "partialFingerprints": {"primaryLocationLineHash": f"{digest}:{seen[identity]}"},
            }
        )
    described = [_rule(name, summaries.get(name, "")) for name in rules]
    driver = {"name": "pytest-windtunnel", "version": __version__, "rules": described}
    notifications = [{"level": row.level, "message": _message(row.message)} for row in placeless]
    notifications += [{"level": "note", "message": _message(f"Not checked: {line}")} for line in left_out]
    invocation = {
        "executionSuccessful": finished and not placeless,
        "toolExecutionNotifications": notifications,
    }
    run = {
        "tool": {"driver": driver},
        "invocations": [invocation],
        "columnKind": "unicodeCodePoints",
        "results": results,
    }
    return {"$schema": "https://json.schemastore.org/sarif-2.1.0.json", "version": "2.1.0", "runs": [run]}


def _region(lines: Sequence[bytes], number: int) -> dict[str, int]:
    line = b"".join(lines[number - 1 : number]).decode("utf-8-sig", errors="replace").rstrip()
    return {
        "startLine": number,
        "startColumn": len(line) - len(line.lstrip()) + 1,
        "endLine": number,
        "endColumn": len(line) + 1,
    }


def _rule(name: str, summary: str) -> dict[str, Any]:
    summary = summary or (BUILT_IN[name].summary if name in BUILT_IN else f"The file passes its item {name}.")
    return {
        "id": name,
        "shortDescription": _message(summary),
        "fullDescription": _message(f"{summary} {_HABIT if is_habit(name) else _BREAK}"),
        "help": _message(
            f"{summary} Each finding ends with its fix. To see them again, run pytest -v -k '{name}'."
        ),
        "properties": {"tags": ["habit" if is_habit(name) else "break"]},
    }


def _message(*paragraphs: str) -> dict[str, str]:
    # In SARIF's plain text, {0} is a placeholder and [words](target) is a link.
    text = re.sub("[{}]", r"\g<0>\g<0>", "\n".join(filter(None, paragraphs)))
    return {"text": re.sub(r"\[([^][]*)\](?=\()", r"\\[\1\\]", text)}
