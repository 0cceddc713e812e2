"""The project's house rules: each function that `pytest_airflow_rules` returns becomes a check of the catalog."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import pytest

from pytest_windtunnel.checks.catalog import Check
from pytest_windtunnel.errors import WindtunnelError
from pytest_windtunnel.parsing.records import Basis, DagCorpus, Finding
from pytest_windtunnel.settings import Settings

_Rule = Callable[..., object]


def house_rules(config: pytest.Config) -> list[Check]:
    """A check for each rule, in the order in which the plugins and conftests were loaded."""
    rules: list[_Rule] = []
    try:
        for answer in reversed(config.hook.pytest_airflow_rules()):
            if callable(answer):
                rules.append(answer)
            else:
                rules.extend(answer)
    except Exception as error:
        raise pytest.UsageError(
            f"pytest_airflow_rules must return a list of functions, and raised {type(error).__name__}: {error}"
        ) from None
    return [_as_check(rule) for rule in dict.fromkeys(rules)]


def _as_check(rule: _Rule) -> Check:
    name = getattr(rule, "__name__", "")
    if not callable(rule) or not name.isidentifier():
        raise pytest.UsageError(f"pytest_airflow_rules must return named functions, and {rule!r} is not one")
    try:
        inspect.signature(rule).bind(None, **_keywords_for(rule, None))
    except TypeError:
        raise pytest.UsageError(f"The house rule {name} must take one argument, the corpus") from None
    item = f"test_{name.removeprefix('test_')}"

    def check_folder(corpus: DagCorpus, settings: Settings) -> Iterator[Finding]:
        result = rule(corpus, **_keywords_for(rule, settings))
        for finding in _as_iterable(result):
            if not isinstance(finding, Finding):
                raise WindtunnelError(f"{item} must yield pytest_windtunnel.Finding objects, not {finding!r}")
            # A rule may give a path from the root.
            path = os.path.join(settings.root, finding.location.path)
            location = replace(finding.location, path=path)
            yield replace(finding, location=location, rests_on=Basis(any_field=True))

    check_folder.__doc__ = rule.__doc__
    return Check(item, in_files=False, in_folder=True, rule=check_folder, habit=True)


def _keywords_for(rule: _Rule, settings: Settings | None) -> dict[str, Settings | None]:
    """What a rule gets besides the corpus: the settings, if it has a parameter of that name."""
    after_corpus = list(inspect.signature(rule).parameters)[1:]
    if "settings" in after_corpus:
        return {"settings": settings}
    return {}


def _as_iterable(result: object) -> Iterable[object]:
    """A rule's findings. It may yield them, or return a list, a single one or None."""
    if result is None:
        return []
    if isinstance(result, Iterable) and not isinstance(result, str):
        return result
    return [result]
