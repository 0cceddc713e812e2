"""The run as SARIF 2.1.0, with all that GitHub's code scanning requires."""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import quote

from pytest_windtunnel import __version__
from pytest_windtunnel.checks.catalog import BUILT_IN, is_habit
from pytest_windtunnel.parsing.user_code import read_source
from pytest_windtunnel.reports.rows import Row

JsonObject = dict[str, object]
_MEANINGS = {"break": "What it finds fails, or is lost, in production.", "habit": "What it finds only costs."}


def log(
    rows: Sequence[Row],
    descriptions: Mapping[str, str],
    left_out: Sequence[str],
    top: Path,
    *,
    finished: bool,
) -> JsonObject:
    """The whole SARIF document. `descriptions` has each check that ran, and the rows' paths start at `top`."""
    checks = sorted({*descriptions, *(row.check for row in rows)})
    rules = [_rule(check, descriptions.get(check, "")) for check in checks]
    # Code scanning refuses a result without a place.
    placed = [row for row in rows if row.path]
    placeless = [row for row in rows if not row.path]
    run = {
        "tool": {"driver": {"name": "pytest-windtunnel", "version": __version__, "rules": rules}},
        "invocations": [_invocation(placeless, left_out, finished=finished)],
        "columnKind": "unicodeCodePoints",
        "results": _results(placed, checks, top),
    }
    return {"$schema": "https://json.schemastore.org/sarif-2.1.0.json", "version": "2.1.0", "runs": [run]}


def _invocation(placeless: Sequence[Row], left_out: Sequence[str], *, finished: bool) -> JsonObject:
    """How the run went: the checks that could not run, and the files that were not checked."""
    notifications = []
    for row in placeless:
        notifications.append({"level": row.level, "message": _message(row.message)})
    for line in left_out:
        notifications.append({"level": "note", "message": _message(f"Not checked: {line}")})
    return {"executionSuccessful": finished and not placeless, "toolExecutionNotifications": notifications}


def _results(rows: Sequence[Row], checks: list[str], top: Path) -> list[JsonObject]:
    paths = {row.path for row in rows}
    lines_by_path = {path: read_source(str(top / path)).splitlines() for path in paths}
    seen: Counter[str] = Counter()
    results: list[JsonObject] = []
    for row in rows:
        identity = _identity(row)
        seen[identity] += 1
        place = {
            "artifactLocation": {"uri": quote(row.path)},
            "region": _region(lines_by_path[row.path], row.line or 1),
        }
        result: JsonObject = {
            "ruleId": row.check,
            "ruleIndex": checks.index(row.check),
            "level": row.level,
            "message": _message(row.message, row.detail, row.fix),
            "locations": [{"physicalLocation": place}],
            # GitHub's action computes `primaryLocationLineHash` itself, and warns of one that differs.
            "partialFingerprints": {"windtunnelFinding/v1": f"{identity}:{seen[identity]}"},
        }
        results.append(result)
    return results


def _identity(row: Row) -> str:
    """A digest of what the baseline knows a finding by, which stays the same when its line or its words change."""
    text = "\n".join((row.path, row.check, row.subject))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _region(lines: Sequence[bytes], number: int) -> dict[str, int]:
    """The line of that number, without its indent."""
    line = ""
    if number <= len(lines):
        line = lines[number - 1].decode("utf-8-sig", errors="replace").rstrip()
    indent = len(line) - len(line.lstrip())
    return {"startLine": number, "startColumn": indent + 1, "endLine": number, "endColumn": len(line) + 1}


def _rule(check: str, description: str) -> JsonObject:
    description = description or _usual_description(check)
    kind = "break"
    if is_habit(check):
        kind = "habit"
    advice = f"Each finding ends with its fix. To see them again, run pytest -v -k '{check}'."
    return {
        "id": check,
        "shortDescription": _message(description),
        "fullDescription": _message(f"{description} {_MEANINGS[kind]}"),
        "help": _message(f"{description} {advice}"),
        "properties": {"tags": [kind]},
    }


def _usual_description(check: str) -> str:
    if check in BUILT_IN:
        return BUILT_IN[check].summary
    return f"The file passes its item {check}."


def _message(*paragraphs: str) -> dict[str, str]:
    text = "\n".join(paragraph for paragraph in paragraphs if paragraph)
    # In SARIF's plain text, {0} is a placeholder and [words](target) is a link.
    text = text.replace("{", "{{").replace("}", "}}")
    return {"text": re.sub(r"\[([^][]*)\](?=\()", r"\\[\1\\]", text)}
