"""Turn what `pytest_airflow_rules` returns into checks."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import pytest

from pytest_windtunnel.checks.catalog import Check
from pytest_windtunnel.errors import WindtunnelError
from pytest_windtunnel.parsing.lookups.placeholders import fields_rest_on_placeholders, in_doubt
from pytest_windtunnel.parsing.records import DagCorpus, Finding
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

    item = f"test_{name.removeprefix('test_')}"

    def check_folder(corpus: DagCorpus, settings: Settings) -> Iterator[Finding]:
        found = rule(corpus, **dict.fromkeys(extra, settings))
        if isinstance(found, str) or not isinstance(found, Iterable):
            found = () if found is None else [found]
        # Nothing tells which fields a rule has read.
        unsure = [record for record in corpus.folder.files if fields_rest_on_placeholders(record)]
        records = {
            path: record for record in unsure for path in (record.path, *(dag.fileloc for dag in record.dags))
        }
        for finding in found:
            if not isinstance(finding, Finding):
                raise WindtunnelError(f"{item} must yield pytest_windtunnel.Finding objects, not {finding!r}")
            # It may give a path from the root.
            path = os.path.join(settings.root, finding.location.path)
            finding = replace(finding, location=replace(finding.location, path=path))
            yield in_doubt(finding, records[path].lookups) if path in records else finding

    check_folder.__doc__ = rule.__doc__
    return Check(item, in_files=False, in_folder=True, rule=check_folder, habit=True)
