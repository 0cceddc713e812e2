"""One of a file's PYTEST_DAG_CASES is accepted by every Dag of that file. Only per-file items run it."""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from pytest_windtunnel.parsing.records import Finding
from pytest_windtunnel.parsing.user_code import parse_source

if TYPE_CHECKING:
    from pytest_windtunnel.parsing.parsed_file import ParsedFile

NAME = "PYTEST_DAG_CASES"


class MalformedCases(ValueError):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(
            f'{line}: {NAME} {problem}\n    Write it as {NAME} = {{"name": {{"param": "value"}}}}.'
        )


def read_cases(source: bytes) -> dict[str, dict[str, Any]]:
    """From the source, without importing it. A syntax error is left to the file's dag-import item."""
    statements = parse_source(source).body if NAME.encode() in source else []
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


def check_file(file: ParsedFile) -> Iterator[Finding]:
    for dag in file.dags:
        for name, problem in _problems(dag, file.job.argument):
            fix = f"Correct the case in {NAME}, or the Dag's params."
            if not file.is_placeholder(problem):
                yield file.unless_guessed(
                    Finding(
                        file.origin(dag), f"Dag {dag.dag_id!r} {problem}", fix, subject=(dag.dag_id, name)
                    ),
                    "members",
                )


def _problems(dag: Any, values: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Each param for which a run of `dag` with this conf would be refused, and why."""
    declared = sorted(dag.params)
    yield from (
        (name, f"has no param {name!r} (it has {', '.join(declared) or 'none'})")
        for name in values
        if name not in declared
    )
    params = copy.deepcopy(dag.params)
    for name in declared:
        param = params.get_param(name)
        try:
            param.resolve(values[name]) if name in values else param.resolve()
        except Exception as error:
            yield name, f"rejects param {name!r}: {str(error).splitlines()[0]}"
