"""Every Dag of a file accepts one of the file's PYTEST_DAG_CASES as the conf of a run.

It is the check of the per-file items `dag-params[name]`, and is not in the catalog. The job's `argument` is the case.
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pytest_windtunnel.analysis.syntax import is_name, targets_of
from pytest_windtunnel.compat.dag_protocols import Dag
from pytest_windtunnel.parsing.records import Basis, Finding
from pytest_windtunnel.parsing.user_code import parse_source

if TYPE_CHECKING:
    from pytest_windtunnel.parsing.parsed_file import ParsedFile

_VARIABLE = "PYTEST_DAG_CASES"


class MalformedCases(ValueError):
    """A file declares its cases in a way that cannot be read."""

    def __init__(self, line: int, problem: str) -> None:
        advice = f'Write it as {_VARIABLE} = {{"name": {{"param": "value"}}}}.'
        super().__init__(f"{line}: {_VARIABLE} {problem}\n    {advice}")


def read_cases(source: bytes) -> dict[str, dict[str, object]]:
    """The cases that a file declares, by name, read without importing it."""
    node = _declaration_in(source)
    if node is None:
        return {}
    line = node.lineno
    try:
        cases = ast.literal_eval(node)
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


def _declaration_in(source: bytes) -> ast.expr | None:
    """The last value that the top of the file assigns. A syntax error is left to the file's `dag-import` item."""
    if _VARIABLE.encode() not in source:
        return None
    for node in reversed(parse_source(source).body):
        if not isinstance(node, ast.Assign | ast.AnnAssign) or not node.value:
            continue
        if any(is_name(target, _VARIABLE) for target in targets_of(node)):
            return node.value
    return None


def check_file(file: ParsedFile) -> Iterator[Finding]:
    conf = file.job.argument
    for dag in file.dags:
        declared = sorted(dag.params)
        for name in conf:
            if name not in declared:
                yield _finding(
                    file, dag, name, f"has no param {name!r} (it has {', '.join(declared) or 'none'})"
                )
        yield from _rejected_params(file, dag, conf)


def _rejected_params(file: ParsedFile, dag: Dag, conf: dict[str, object]) -> Iterator[Finding]:
    # A param keeps the value that it has resolved.
    params = copy.deepcopy(dag.params)
    for name in sorted(params):
        param = params.get_param(name)
        try:
            if name in conf:
                param.resolve(conf[name])
            else:
                param.resolve()
        except Exception as error:
            reason = str(error).splitlines()[0]
            yield _finding(file, dag, name, f"rejects param {name!r}: {reason}")


def _finding(file: ParsedFile, dag: Dag, param: str, problem: str) -> Finding:
    return Finding(
        file.origin(dag),
        f"Dag {dag.dag_id!r} {problem}",
        f"Correct the case in {_VARIABLE}, or the Dag's params.",
        subject=(dag.dag_id, param),
        rests_on=Basis(about=problem, absence=True),
    )
