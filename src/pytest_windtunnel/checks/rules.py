"""Turn what `pytest_airflow_rules` returns into checks."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import pytest

from pytest_windtunnel.checks.finding import Check, Finding
from pytest_windtunnel.corpus.records import DagCorpus
from pytest_windtunnel.settings import Settings


def house_rules(config: pytest.Config) -> list[Check]:
    try:
        answers = reversed(config.hook.pytest_airflow_rules())
        rules = [rule for answer in answers for rule in ([answer] if callable(answer) else answer)]
    except Exception as error:
        raise pytest.UsageError(
            f"pytest_airflow_rules must return a list of functions, and raised {type(error).__name__}: {error}"
        ) from None
    return [_check(rule) for rule in dict.fromkeys(rules)]


def _check(rule: Callable[..., Any]) -> Check:
    name = getattr(rule, "__name__", "")
    if not callable(rule) or not name.isidentifier():
        raise pytest.UsageError(f"pytest_airflow_rules must return named functions, and {rule!r} is not one")
    signature = inspect.signature(rule)
    extra = ["settings"] if "settings" in list(signature.parameters)[1:] else []
    try:
        signature.bind(None, **dict.fromkeys(extra))
    except TypeError:
        raise pytest.UsageError(f"The house rule {name} must take one argument, the corpus") from None

    def find(corpus: DagCorpus, settings: Settings) -> Iterable[Finding]:
        found = rule(corpus, **dict.fromkeys(extra, settings))
        if isinstance(found, str) or not isinstance(found, Iterable):
            return () if found is None else [found]  # type: ignore[list-item]
        return found

    return Check(f"test_{name.removeprefix('test_')}", find)
