"""Keep a placeholder from failing a check, and a real value from showing in a finding."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from pytest_windtunnel.checks.catalog import CATALOG, INTEGRITY, SNAPSHOT
from pytest_windtunnel.checks.finding import Finding
from pytest_windtunnel.corpus.masking import Masker, leaves, secrets_in
from pytest_windtunnel.corpus.placeholders import quotes_placeholder
from pytest_windtunnel.corpus.records import FileRecord
from pytest_windtunnel.sandbox.seeds import PREFIXES, Seeds

# About what a file does at import, whichever values it gets.
_ALWAYS_SURE = {
    INTEGRITY,
    "test_no_top_level_variable_access",
    "test_dag_version_is_stable",
    "test_no_top_level_io",
    "test_no_top_level_network",
    "test_no_runtime_varying_dag_args",
}
# These judge numbers, dates and schedules, in which a placeholder cannot be seen.
_JUDGE_VALUES = {"test_schedule_sanity", SNAPSHOT}
_BUILT_IN = {check.name for check in CATALOG}


def allow_for_placeholders(finding: Finding, record: FileRecord | None) -> Finding | None:
    """None for a finding about a placeholder, and a warning for one that may be."""
    if _is_about_a_placeholder(finding, record):
        return None
    if finding.warning or not record or not is_in_doubt(finding.check, record):
        return finding
    keys = ", ".join(f"{each.kind.capitalize()} {each.key!r}" for each in record.placeholders)
    return replace(finding, warning=True, fix=f"A placeholder may be the cause. Seed {keys} to be sure.")


def _is_about_a_placeholder(finding: Finding, record: FileRecord | None) -> bool:
    # A snapshot's difference leaves placeholders out, and nothing is known of a house rule's words.
    if finding.check in (*_ALWAYS_SURE, SNAPSHOT) or not _is_built_in(finding.check):
        return False
    words = finding.message + (finding.detail if finding.check == "test_schedule_sanity" else "")
    if record and quotes_placeholder(words) and finding.check != "test_dag_id_pattern":
        # An id that only says whose fault it is does not count.
        for dag in record.dags:
            for subject in (f"Dag {dag.dag_id!r}", *(f"task {task.task_id!r}" for task in dag.tasks)):
                words = words.replace(subject, "", 1)
    return quotes_placeholder(words)


def _is_built_in(check: str) -> bool:
    return check in _BUILT_IN or check.startswith("dag-")


def is_in_doubt(check: str, record: FileRecord) -> bool:
    """Whether real values could change what `check` says of this file."""
    if not record.lookups or not record.placeholders or check in _ALWAYS_SURE:
        return False
    guesses = {each.guess for each in record.placeholders}
    if "branch" in guesses:
        return True
    if check == "test_required_dag_tags":
        return any(quotes_placeholder(tag) for dag in record.dags for tag in dag.tags)
    if check == "test_forbid_catchup":
        # Airflow takes any placeholder for True.
        path = Path(record.path)
        return path.suffix == ".py" and bool(re.search(rb"catchup\s*=(?!\s*(True|False))", path.read_bytes()))
    if _is_built_in(check):
        return check in _JUDGE_VALUES and "value" in guesses
    # A house rule may have read any field.
    ids = (name for dag in record.dags for name in (dag.dag_id, *(task.task_id for task in dag.tasks)))
    return "value" in guesses or any(map(quotes_placeholder, (*ids, *_settings_of(record))))


def masker_for(record: FileRecord, seeds: Seeds) -> Masker:
    """For the values in fields that checks need whole, such as a pool. Other text was masked in the parse."""
    secrets: set[str] = set()
    for each in record.lookups:
        seeded = seeds.variables if each.kind == "variable" else seeds.connections
        if value := os.environ.get(PREFIXES[each.kind] + each.key.upper()) or seeded.get(each.key):
            secrets |= secrets_in(each.kind, value)
    if not secrets:
        return Masker(())
    ids = {name for dag in record.dags for name in (dag.dag_id, *(task.task_id for task in dag.tasks))}
    # Observers note the names that a task refers to, and those may be made from a value too.
    noted = set(leaves([each.data for each in record.observations if each.topic != "source"])) - ids
    fields = "\n".join({*_settings_of(record), *noted})
    return Masker(secret for secret in secrets if secret in fields)


def _settings_of(record: FileRecord) -> Iterator[str]:
    for dag in record.dags:
        yield from (*dag.tags, dag.schedule or "", dag.description)
        for task in dag.tasks:
            yield from (task.owner, task.pool, task.queue, *task.email)
