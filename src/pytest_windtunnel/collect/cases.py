"""Read PYTEST_DAG_CASES from a file's source, without importing it."""

from __future__ import annotations

import ast
from typing import Any

NAME = "PYTEST_DAG_CASES"


class MalformedCases(ValueError):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(
            f'{line}: {NAME} {problem}\n    Write it as {NAME} = {{"name": {{"param": "value"}}}}.'
        )


def read_cases(source: bytes) -> dict[str, dict[str, Any]]:
    if NAME.encode() not in source:
        return {}
    try:
        statements = ast.parse(source).body
    except (SyntaxError, ValueError):
        return {}  # The file's dag-import item reports this.
    declared = [
        node.value
        for node in statements
        if isinstance(node, ast.Assign | ast.AnnAssign)
        and node.value
        and NAME
        in (
            getattr(name, "id", "")
            for name in (node.targets if isinstance(node, ast.Assign) else [node.target])
        )
    ]
    if not declared:
        return {}
    line = declared[-1].lineno
    try:
        cases = ast.literal_eval(declared[-1])
    except (ValueError, TypeError):
        raise MalformedCases(
            line, "must be a literal, since the file is not imported to collect it"
        ) from None
    if not isinstance(cases, dict):
        raise MalformedCases(line, "must be a dict")
    for name, params in cases.items():
        if not isinstance(name, str) or not name:
            raise MalformedCases(line, f"has the name {name!r}, which is empty or not a string")
        if not isinstance(params, dict) or not all(isinstance(key, str) for key in params):
            raise MalformedCases(line, f"must give {name!r} a dict whose keys are strings")
    return cases
