"""Every Dag matches its committed snapshot.

Each file's child compares its own Dags, since only it has their true values. For an update it describes them instead,
masked, and pytest writes the files. Only pytest knows the whole folder, and so which snapshots have lost their Dag.
"""

from __future__ import annotations

import difflib
import functools
import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_windtunnel.analysis.dag_files import is_whole_folder
from pytest_windtunnel.checks.catalog import ROUNDTRIP, SNAPSHOT
from pytest_windtunnel.checks.shared import dag_diff, dag_graph
from pytest_windtunnel.checks.shared.stable_form import as_text, stable_form, text_cleaner
from pytest_windtunnel.compat.dag_protocols import Dag
from pytest_windtunnel.parsing import masking
from pytest_windtunnel.parsing.codec import write_atomically
from pytest_windtunnel.parsing.lookups import placeholder_values
from pytest_windtunnel.parsing.lookups.placeholder_values import holds_placeholder
from pytest_windtunnel.parsing.records import Basis, DagCorpus, Failure, Finding, Location, ParsedFolder
from pytest_windtunnel.settings import Settings

if TYPE_CHECKING:
    from pytest_windtunnel.parsing.parsed_file import ParsedFile

# The one key of a snapshot that is ours: the path of the Dag's file from pytest's root. It is not compared.
_SOURCE_KEY = "windtunnel_source"
_UPDATE = "If that is intended, run with --airflow-smoke-update and commit the result."
_PLACEHOLDER = f"(?i:{placeholder_values.NAME.pattern})"
# What a snapshot has in place of a Variable's value: a label, the `***` that 0.1.0 wrote, or a placeholder.
_STAND_IN = re.compile(rf"({masking.LABEL.pattern}|\*\*\*|{_PLACEHOLDER})")


# In a file's child.


def describe_file(file: ParsedFile) -> dict[str, object]:
    """For an update, the snapshot to write for each Dag, by its id."""
    if not file.settings.update_snapshots:
        return {}
    path = Path(file.path)
    snapshots = {}
    for dag_id, current in _current_forms(file).items():
        snapshot = file.masker.data(current)
        if path.is_relative_to(file.settings.root):
            snapshot[_SOURCE_KEY] = path.relative_to(file.settings.root).as_posix()
        snapshots[dag_id] = snapshot
    return snapshots


def check_file(file: ParsedFile) -> Iterator[Finding]:
    to_compare = {}
    if not file.settings.update_snapshots:
        to_compare = _current_forms(file)
    for dag in file.sampled:
        trip = file.round_trip(dag)
        finding = None
        if trip.failure and not trip.text:
            finding = _cannot_be_serialized(file, dag, trip.failure)
        elif dag.dag_id in to_compare:
            finding = _compare(file, dag, to_compare[dag.dag_id])
        if finding:
            yield replace(finding, sampled_dag=dag.dag_id)


def _current_forms(file: ParsedFile) -> dict[str, object]:
    """The stable form of each Dag that can have a snapshot, by its id. It holds true values."""
    clean_text = text_cleaner(file.settings, file.job.root)
    forms: dict[str, object] = {}
    for dag in file.sampled:
        text = file.round_trip(dag).text
        # A placeholder's name is not the id that production has.
        if not file.is_placeholder(dag.dag_id) and text:
            forms[dag.dag_id] = stable_form(json.loads(text)["dag"], clean_text)
    return forms


def _cannot_be_serialized(file: ParsedFile, dag: Dag, failure: Failure) -> Finding:
    detail = failure.message
    if any(check.name == ROUNDTRIP for check in file.job.checks):
        detail = ""
    return Finding(
        file.origin(dag),
        f"Dag {dag.dag_id!r} has no snapshot to compare, because it cannot be serialized",
        f"Make it pass {ROUNDTRIP}.",
        detail=detail,
        subject=(dag.dag_id, "serialized"),
        echoes=ROUNDTRIP,
        rests_on=Basis(about=dag.dag_id),
    )


def _compare(file: ParsedFile, dag: Dag, current: object) -> Finding | None:
    path = _path_of_snapshot(dag.dag_id, file.settings)
    try:
        committed = json.loads(path.read_bytes())
    except FileNotFoundError:
        message = f"Dag {dag.dag_id!r} has no snapshot {path}"
        return Finding(
            file.origin(dag), message, _UPDATE, cause="no snapshot", subject=(dag.dag_id, "missing")
        )
    except OSError as error:
        return _out_of_reach(path, error)
    except ValueError as error:
        return Finding(
            Location(str(path), getattr(error, "lineno", None)),
            "the snapshot is not valid JSON",
            "Restore the file, or write it anew with --airflow-smoke-update.",
            subject=("JSON",),
        )
    if isinstance(committed, dict):
        committed.pop(_SOURCE_KEY, None)
    current = _Reconciler(file).reconciled(committed, current)
    if as_text(committed) == as_text(current):
        return None
    return _differs(file, dag, path, committed, current)


def _differs(file: ParsedFile, dag: Dag, path: Path, committed: Any, current: Any) -> Finding:
    # Masked before the words are made, since those cut long values. The committed file may hold a secret too.
    committed = file.masker.data(committed)
    current = file.masker.data(current)
    try:
        words = dag_diff.diff(committed, current).in_words()
        graph = dag_graph.flowchart(committed, current)
    except (AttributeError, KeyError, TypeError):
        words = ["the committed file is not a snapshot of a Dag"]
        graph = ""
    summary = "\n".join(words) or "only the order or the spelling of values changed"
    patch = list(
        difflib.unified_diff(
            as_text(committed).splitlines(keepends=True),
            as_text(current).splitlines(keepends=True),
            fromfile=f"{path.name} (committed)",
            tofile=f"{path.name} (current)",
        )
    )
    # In the subject, so that a baseline accepts only this very difference. The first two lines name the file.
    digest = hashlib.sha256("".join(patch[2:]).encode()).hexdigest()[:8]
    return Finding(
        file.origin(dag),
        f"Dag {dag.dag_id!r} differs from its snapshot {path}",
        _UPDATE,
        detail=summary + "\n" + "".join(patch),
        subject=(dag.dag_id, digest),
        graph=graph,
        # Which tasks a placeholder makes, and in what order, says nothing about production.
        rests_on=Basis(inputs=list(dag.task_dict), plain_value=True, absence=True),
    )


class _Reconciler:
    """Takes out the differences that come only from one side having a label or a placeholder in place of a value."""

    def __init__(self, file: ParsedFile) -> None:
        self._masker = file.masker
        clean_text = text_cleaner(file.settings, file.job.root)
        # The label of each value that the file looked up.
        self._labels = {clean_text(value): label for value, label in file.lookups.secrets.items()}

    def reconciled(self, committed: object, current: object) -> object:
        """`current`, with the committed value wherever the two mean the same."""
        if isinstance(committed, dict) and isinstance(current, dict):
            return self._reconciled_dict(committed, current)
        if isinstance(committed, list) and isinstance(current, list):
            return self._reconciled_list(committed, current)
        if not isinstance(committed, dict | list | None) and self._mean_the_same(committed, current):
            return committed
        return current

    def _reconciled_dict(self, committed: dict[str, object], current: dict[str, object]) -> object:
        unmatched = [key for key in committed if key not in current]
        result = {}
        for key, value in current.items():
            if key not in committed:
                matches = (old_key for old_key in unmatched if self._mean_the_same(old_key, key))
                key = next(matches, key)
            result[key] = self.reconciled(committed.get(key), value)
        return result

    def _reconciled_list(self, committed: list[object], current: list[object]) -> object:
        if all(isinstance(member, str) for member in committed + current):
            if committed != current and self._are_same_texts(committed, current):
                return committed
            return current
        if len(committed) == len(current):
            return list(map(self.reconciled, committed, current))
        return current

    def _are_same_texts(self, committed: list[object], current: list[object]) -> bool:
        """Whether two lists of text mean the same.

        They are not compared by position: a placeholder may stand for several members, and a label sorts elsewhere
        than its value.
        """
        if not _STAND_IN.search(json.dumps([committed, self._masker.data(current)])):
            return False
        for old in committed:
            if not any(self._mean_the_same(old, new) for new in current):
                return False
        for new in current:
            if not any(self._mean_the_same(old, new) for old in committed):
                return False
        # The members that both have must still be in the same order.
        return [text for text in committed if text in current] == [
            text for text in current if text in committed
        ]

    def _mean_the_same(self, committed: object, current: object) -> bool:
        if committed == current:
            return True
        old = _as_string(committed)
        new = _as_string(current)
        masked_new = self._masker.text(new)
        if isinstance(committed, str) and old == masked_new:
            return True
        if _STAND_IN.search(old) and self._can_stand_for(old, new):
            return True
        return holds_placeholder(new) and self._can_stand_for(masked_new, old)

    def _can_stand_for(self, with_stand_ins: str, text: str) -> bool:
        pattern = ""
        # Splitting gives plain text and stand-ins by turns.
        for index, piece in enumerate(_STAND_IN.split(with_stand_ins)):
            if index % 2:
                pattern += self._pattern_of(piece)
            else:
                pattern += re.escape(piece)
        return bool(re.fullmatch(pattern, text, re.DOTALL))

    def _pattern_of(self, stand_in: str) -> str:
        """A regular expression for the texts that one label or placeholder may stand for."""
        if holds_placeholder(stand_in):
            # Itself, or anything but another key's placeholder.
            return rf"(?:{re.escape(stand_in)}|(?:(?!(?i:{placeholder_values.MARK})).)*)"
        texts = [stand_in]
        for value, label in self._labels.items():
            if stand_in in (label, "***"):
                texts.append(value)
        return f"(?:{'|'.join(map(re.escape, texts))}|{_PLACEHOLDER})"


def _as_string(value: object) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value)


# In pytest.


def check_folder(corpus: DagCorpus, settings: Settings) -> Iterator[Finding]:
    updates = {}
    # Backwards, so that of two files with one Dag id the first counts.
    for record in reversed(corpus.folder.files):
        updates.update(record.facts.get(SNAPSHOT, {}))
    for dag_id, snapshot in updates.items():
        path = _path_of_snapshot(dag_id, settings)
        try:
            _write_if_changed(path, as_text(snapshot).encode())
        except OSError as error:
            yield _out_of_reach(path, error)
    may_hide_dags = _may_hide_dags(corpus.folder)
    for path in _orphans(corpus, settings):
        if may_hide_dags:
            yield _dag_not_found(path)
        elif settings.update_snapshots:
            path.unlink()
        else:
            message = f"Dag {path.stem!r} of this snapshot no longer exists"
            yield Finding(Location(str(path)), message, _UPDATE, subject=(path.stem, "exists"))


def _path_of_snapshot(dag_id: str, settings: Settings) -> Path:
    assert settings.snapshot_dir
    return settings.snapshot_dir / f"{dag_id}.json"


def _write_if_changed(path: Path, content: bytes) -> None:
    if not path.exists() or path.read_bytes() != content:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)


def _out_of_reach(path: Path, error: OSError) -> Finding:
    message = f"the snapshot is out of reach: {error.strerror}"
    return Finding(Location(str(path)), message, cause=error.strerror, subject=("reach",))


def _dag_not_found(path: Path) -> Finding:
    return Finding(
        Location(str(path)),
        f"Dag {path.stem!r} was not found, perhaps because its file did not import",
        "The snapshot is kept.",
        warning=True,
        cause="unsure",
        subject=(path.stem, "import"),
    )


def _may_hide_dags(folder: ParsedFolder) -> bool:
    """Whether a Dag that was not found may be in a file that failed, or have a placeholder in its id."""
    for record in folder.files:
        if record.failures or holds_placeholder([dag.dag_id for dag in record.dags]):
            return True
    return False


def _orphans(corpus: DagCorpus, settings: Settings) -> Iterator[Path]:
    """The snapshots whose Dag this run would have found, and did not."""
    assert settings.snapshot_dir
    if corpus.folder.is_one_file:
        return
    checked = Path(corpus.folder.path)

    @functools.cache
    def saw_every_dag_file() -> bool:
        is_any_left_out = any(record.is_left_out for record in corpus.folder.files)
        return not is_any_left_out and is_whole_folder(checked, settings)

    for path in sorted(settings.snapshot_dir.glob("*.json")):
        if path.stem in corpus.dags:
            continue
        snapshot = _read_snapshot(path)
        if snapshot is None:
            continue
        if snapshot.get(_SOURCE_KEY):
            dag_file = settings.root / str(snapshot[_SOURCE_KEY])
            if dag_file.is_relative_to(checked) and not settings.reason_to_skip(dag_file):
                yield path
        # One that does not name its Dag file may be of any.
        elif saw_every_dag_file():
            yield path


def _read_snapshot(path: Path) -> dict[str, object] | None:
    """The content of a snapshot. None for any other file."""
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    if not isinstance(data, dict) or "tasks" not in data or "timezone" not in data:
        return None
    # Airflow 2 spells it _dag_id.
    if path.stem in (data.get("dag_id"), data.get("_dag_id")):
        return data
    return None
