"""Every Dag matches its committed snapshot."""

from __future__ import annotations

import difflib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pytest_windtunnel.checks.finding import Finding
from pytest_windtunnel.checks.snapshot.changes import in_words
from pytest_windtunnel.checks.snapshot.normalize import normalize, render
from pytest_windtunnel.corpus.files import write_atomically
from pytest_windtunnel.corpus.placeholders import quotes_placeholder
from pytest_windtunnel.corpus.records import CorpusDag, DagCorpus, Location
from pytest_windtunnel.settings import Settings

_UPDATE = "If that is intended, run with --airflow-smoke-update and commit the result."


def find(corpus: DagCorpus, settings: Settings) -> Iterator[Finding]:
    folder = settings.snapshot_dir
    assert folder
    places = {corpus.survey.folder: "<dags>", str(settings.root): "<root>"}
    for dag in corpus.dags.values():
        if not dag.sampled or quotes_placeholder(dag.dag_id):
            continue
        path = folder / f"{dag.dag_id}.json"
        if dag.serialized is None:
            message = f"Dag {dag.dag_id!r} has no snapshot to compare, because it cannot be serialized"
            fix = "Make it pass test_dag_serialization_roundtrip."
            yield Finding(dag.location, message, fix, detail=dag.serialization_error or "")
            continue
        current = normalize(dag.serialized, places)
        try:
            yield from (
                _update(path, render(current)) if settings.update_snapshots else _compare(dag, path, current)
            )
        except OSError as error:
            yield Finding(
                Location(str(path)), f"the snapshot is out of reach: {error.strerror}", cause=error.strerror
            )
    yield from _orphans(corpus, folder, settings)


def _update(path: Path, current: str) -> list[Finding]:
    if not path.exists() or path.read_bytes() != current.encode():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, current.encode())
    return []


def _compare(dag: CorpusDag, path: Path, current: Any) -> Iterator[Finding]:
    if not path.exists():
        yield Finding(
            dag.location, f"Dag {dag.dag_id!r} has no snapshot {path}", _UPDATE, cause="no snapshot"
        )
        return
    try:
        committed = json.loads(path.read_bytes())
    except ValueError as error:
        fix = "Restore the file, or write it anew with --airflow-smoke-update."
        yield Finding(
            Location(str(path), getattr(error, "lineno", None)), "the snapshot is not valid JSON", fix
        )
        return
    current = _trusting(committed, current)
    if (before := render(committed)) != (after := render(current)):
        sides = f"{path.name} (committed)", f"{path.name} (current)"
        diff = "".join(difflib.unified_diff(before.splitlines(True), after.splitlines(True), *sides))
        words = in_words(committed, current) or ["only the order or the spelling of values changed"]
        # Which tasks a placeholder makes, and in what order, says nothing about production.
        unsure = any(quotes_placeholder(task.task_id) for task in dag.tasks)
        message = f"Dag {dag.dag_id!r} differs from its snapshot {path}"
        fix = "A placeholder may be the cause. Seed the file's Variables to be sure." if unsure else _UPDATE
        yield Finding(dag.location, message, fix, unsure, detail="\n".join([*words, diff]))


def _trusting(committed: Any, current: Any) -> Any:
    """`current`, with the committed value wherever either has a placeholder: the true one is unknown there."""
    if isinstance(committed, dict) and isinstance(current, dict):
        return {key: _trusting(committed.get(key), value) for key, value in current.items()}
    if isinstance(committed, list) and isinstance(current, list):
        if len(committed) == len(current) and any(isinstance(each, dict | list) for each in current):
            return list(map(_trusting, committed, current))
        if any(isinstance(each, dict | list) for each in current):
            return current
    elif committed is None or isinstance(current, dict | list):
        return current
    return committed if quotes_placeholder(render([committed, current])) else current


def _orphans(corpus: DagCorpus, folder: Path, settings: Settings) -> Iterator[Finding]:
    survey = corpus.survey
    if survey.folder in survey.listing.files:
        return  # One file says nothing about the Dags of the others.
    # A snapshot does not name its file, so any file that went wrong may be the one that makes its Dag.
    unsure = any(
        record.failures or any(quotes_placeholder(dag.dag_id) for dag in record.dags)
        for record in survey.files
    )
    for path in sorted(folder.glob("*.json")):
        if path.stem in corpus.dags or not _is_snapshot(path):
            continue
        if unsure:
            message = f"Dag {path.stem!r} was not found, perhaps because its file did not import"
            yield Finding(Location(str(path)), message, "The snapshot is kept.", warning=True, cause="unsure")
        elif settings.update_snapshots:
            path.unlink()
        else:
            yield Finding(
                Location(str(path)), f"Dag {path.stem!r} of this snapshot no longer exists", _UPDATE
            )


def _is_snapshot(path: Path) -> bool:
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return False
    # Airflow 2 spells it _dag_id.
    return (
        isinstance(data, dict)
        and "tasks" in data
        and "timezone" in data
        and path.stem in (data.get("dag_id"), data.get("_dag_id"))
    )
