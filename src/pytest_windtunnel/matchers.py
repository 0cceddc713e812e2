"""Expected outcomes, to compare with the results of `run_dag`, `run_task` and `dag_maker.run`."""

from __future__ import annotations

import re
from dataclasses import KW_ONLY, dataclass
from typing import Any

from pytest_windtunnel.running.outcomes import state_name

__all__ = [
    "ANY",
    "RenderedFields",
    "TaskOutcome",
    "deferred",
    "failed",
    "not_run",
    "rendered",
    "skipped",
    "succeeded",
    "upstream_failed",
]

ErrorType = type[BaseException] | tuple[type[BaseException], ...]


class _AnyValue:
    """Equal to every value."""

    def __eq__(self, other: object) -> bool:
        return True

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "ANY"


ANY: Any = _AnyValue()


@dataclass(frozen=True, eq=False, repr=False)
class TaskOutcome:
    """Equal to anything whose `state`, `xcom` and `error` fit."""

    state: Any
    _: KW_ONLY
    xcom: Any = ANY
    error_type: ErrorType | None = None
    # Searched for in the error's text, as by `pytest.raises`.
    match: str | re.Pattern[str] | None = None

    __hash__ = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        __tracebackhide__ = True
        if self.error_type is not None and not _names_exception_classes(self.error_type):
            raise TypeError(f"error_type takes an exception class, not {self.error_type!r}.")

    def __eq__(self, actual: Any) -> bool:
        if not all(hasattr(actual, name) for name in ("state", "xcom", "error")):
            return NotImplemented
        if state_name(actual.state) != state_name(self.state):
            return False
        return _are_equal(self.xcom, actual.xcom) and self._fits_error(actual.error)

    def _fits_error(self, error: BaseException | None) -> bool:
        if self.error_type is not None and not isinstance(error, self.error_type):
            return False
        if self.match is None:
            return True
        return error is not None and re.search(self.match, str(error)) is not None

    def __repr__(self) -> str:
        parts = [state_name(self.state)]
        if self.xcom is not ANY:
            parts.append(f"xcom={self.xcom!r}")
        if self.error_type is not None:
            parts.append(getattr(self.error_type, "__name__", None) or repr(self.error_type))
        if self.match is not None:
            parts.append(f"match={self.match!r}")
        return ", ".join(parts)


def _names_exception_classes(given: object) -> bool:
    """Whether it is an exception's class, or a tuple of such classes."""
    if isinstance(given, tuple):
        return all(_names_exception_classes(member) for member in given)
    return isinstance(given, type) and issubclass(given, BaseException)


def _are_equal(expected: Any, actual: Any) -> bool:
    """Whether two values are equal, also for data frames and arrays, whose `==` gives an answer for each cell."""
    if type(expected) is dict and isinstance(actual, dict):
        if expected.keys() != actual.keys():
            return False
        return all(_are_equal(expected[key], actual[key]) for key in actual)
    if type(expected) in (list, tuple) and type(actual) is type(expected):
        return len(expected) == len(actual) and all(map(_are_equal, expected, actual))
    if hasattr(type(expected), "equals"):
        return type(actual) is type(expected) and bool(expected.equals(actual))
    answer = expected == actual
    if getattr(answer, "shape", ()) != ():
        return getattr(expected, "shape", None) == getattr(actual, "shape", None) and bool(answer.all())
    return bool(answer)


def succeeded(xcom: Any = ANY) -> TaskOutcome:
    """A task that succeeded and, if `xcom` is given, returned that."""
    return TaskOutcome("success", xcom=xcom)


def failed(error_type: ErrorType | None = None, *, match: str | re.Pattern[str] | None = None) -> TaskOutcome:
    """A task that failed, with an error of that class whose text `match` is found in."""
    return TaskOutcome("failed", error_type=error_type, match=match)


def skipped() -> TaskOutcome:
    """A task that was skipped."""
    return TaskOutcome("skipped")


def deferred() -> TaskOutcome:
    """A task that waits for its trigger."""
    return TaskOutcome("deferred")


def upstream_failed() -> TaskOutcome:
    """A task that did not run, because one before it failed."""
    return TaskOutcome("upstream_failed")


def not_run() -> TaskOutcome:
    """A task that the run never reached."""
    return TaskOutcome(None)


class RenderedFields:
    """Equal to an operator with these attributes. Write it on the left of `==`."""

    __hash__ = None  # type: ignore[assignment]

    def __init__(self, **fields: Any) -> None:
        __tracebackhide__ = True
        if not fields:
            raise ValueError("rendered() needs at least one field; with none it matches anything.")
        self.fields = fields

    def __eq__(self, operator: object) -> bool:
        for name, value in self.fields.items():
            fits = hasattr(operator, name) and value == getattr(operator, name)
            if not fits:
                return False
        return True

    def __repr__(self) -> str:
        arguments = [f"{name}={value!r}" for name, value in self.fields.items()]
        return f"rendered({', '.join(arguments)})"


def rendered(**fields: Any) -> RenderedFields:
    """An operator whose templated fields have these values."""
    __tracebackhide__ = True
    return RenderedFields(**fields)
