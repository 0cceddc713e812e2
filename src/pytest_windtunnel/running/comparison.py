"""Explaining a failed comparison with a result."""

from __future__ import annotations

import traceback
from collections.abc import Mapping
from typing import Any

from pytest_windtunnel.running.matchers import RenderedFields, TaskOutcome
from pytest_windtunnel.running.results import DagRunResult, describe, key_of

_MACHINERY = ("airflow.", "pytest_windtunnel.", "contextlib", "opentelemetry.")


def explain(left: Any, right: Any) -> list[str] | None:
    for ours, other in ((left, right), (right, left)):
        if isinstance(ours, DagRunResult) and isinstance(other, Mapping):
            return _explain_run(ours, other)
        if isinstance(ours, TaskOutcome) and hasattr(other, "error") and hasattr(other, "xcom"):
            name = getattr(other, "key", "the task")
            rows = [("!", name, repr(ours), describe(other))]
            return [f"{name} did not end as expected", *_table(rows), *_trace(name, other.error)]
        if isinstance(ours, RenderedFields):
            return _explain_fields(ours, other)
    return None


def _explain_run(result: DagRunResult, expected: Mapping[Any, Any]) -> list[str]:
    matchers = {key_of(key): matcher for key, matcher in expected.items()}
    rows = []
    for key in dict.fromkeys([*result, *matchers]):
        fits = key in result and key in matchers and matchers[key] == result[key]
        wanted = repr(matchers[key]) if key in matchers else "(not listed)"
        actual = describe(result[key]) if key in result else "(no such task)"
        rows.append((" " if fits else "!", str(key), wanted, actual))
    # Differences first: pytest may cut the explanation short.
    rows.sort(key=lambda row: row[0] != "!")
    lines = [f"Dag {result.dag_id!r} did not end as expected", *_table(rows)]
    for key, error in result.errors.items():
        lines += _trace(key, error)
    return lines


def _explain_fields(expected: RenderedFields, operator: Any) -> list[str]:
    rows = []
    for name, value in expected.fields.items():
        fits = RenderedFields(**{name: value}) == operator
        actual = repr(getattr(operator, name)) if hasattr(operator, name) else "(no such field)"
        rows.append((" " if fits else "!", name, repr(value), actual))
    return ["the rendered fields differ", *_table(rows, subject="field")]


def _table(rows: list[tuple[str, str, str, str]], subject: str = "task") -> list[str]:
    rows = [(" ", subject, "expected", "actual"), *rows]
    first, second = (max(len(row[column]) for row in rows) for column in (1, 2))
    return [f"{m} {name:{first}}  {wanted:{second}}  {actual}" for m, name, wanted, actual in rows]


def _trace(name: str, error: BaseException | None) -> list[str]:
    """The error's traceback from where the task's own code, or its operator's, begins."""
    if error is None:
        return []
    frame = error.__traceback__
    while frame and frame.tb_next and _is_machinery(frame.tb_frame):
        frame = frame.tb_next
    text = "".join(traceback.format_exception(type(error), error, frame))
    return ["", f"{name} raised:", *text.splitlines()]


def _is_machinery(frame: Any) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(_MACHINERY)
