"""Which of the baseline's entries a run has checked. Only those can be called stale, and be pruned."""

from __future__ import annotations

import os
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from pytest_windtunnel.analysis.dag_files import is_whole_folder
from pytest_windtunnel.checks.catalog import BUILT_IN, CROSS_DAG, INTEGRITY, PLUGINS, is_by_helper
from pytest_windtunnel.parsing.lookups import placeholders
from pytest_windtunnel.parsing.records import DagCorpus, FileRecord
from pytest_windtunnel.reports.baseline import Entry, word
from pytest_windtunnel.settings import Settings


def checked_entries(
    entries: Counter[Entry], checks: Mapping[str, bool], corpus: DagCorpus, settings: Settings
) -> Counter[Entry]:
    """The entries that an item would have matched, had their faults still been there.

    `checks` says of each check that the item ran whether it sees only the sampled Dags.
    """
    reach = _RunReach(corpus, settings)
    checked: Counter[Entry] = Counter()
    for check, sees_only_sample in checks.items():
        if check == CROSS_DAG and not reach.saw_every_dag(entries):
            continue
        check_word = word(check)
        by_file: dict[str, list[Entry]] = {}
        for entry in entries:
            if entry.check == check_word:
                by_file.setdefault(entry.file(settings), []).append(entry)
        for path, of_file in by_file.items():
            if reach.has_checked(path, check, sees_only_sample=sees_only_sample):
                checked.update({entry: entries[entry] for entry in of_file})
    return checked


class _RunReach:
    """The files that one run has looked at, and how fully."""

    def __init__(self, corpus: DagCorpus, settings: Settings) -> None:
        self._folder = corpus.folder
        self._settings = settings
        self._records = {_normalized(record.path): record for record in self._folder.files}
        self._is_a_folder = bool(self._folder.listing.files) and not self._folder.is_one_file

    def saw_every_dag(self, entries: Iterable[Entry]) -> bool:
        """Whether the run saw all Dags of the project, as far as its files and the baseline's paths show."""
        if not self._is_a_folder or any(record.may_hide_dags for record in self._folder.files):
            return False
        paths = {entry.file(self._settings) for entry in entries if entry.check not in (INTEGRITY, PLUGINS)}
        return not any(self._is_elsewhere(path) for path in paths)

    def has_checked(self, path: str, check: str, *, sees_only_sample: bool) -> bool:
        """Whether the check would have found any fault of its kind in that file."""
        record = self._record_of(path)
        is_dag_file = record is not None and bool(record.dags or record.may_hide_dags)
        is_helper = is_by_helper(check) and not is_dag_file and _exists(path)
        if is_helper and not self._is_whole_folder:
            return False
        for source in self._records_that_lead_to(path, is_helper=is_helper):
            if source.may_hide_dags or _is_unsure(check, source):
                return False
            if sees_only_sample and not all(dag.sampled for dag in source.dags):
                return False
        # The plugins are the same whichever Dags a run looks at.
        if record or check == PLUGINS:
            return True
        return self._is_a_folder and not self._is_elsewhere(path)

    def _records_that_lead_to(self, path: str, *, is_helper: bool) -> Sequence[FileRecord]:
        """The records in which a finding in that file could arise."""
        record = self._record_of(path)
        if record and not is_helper:
            return [record]
        # Any Dag file may lead to a finding in a file that is not one.
        if _exists(path):
            return self._folder.files
        return []

    def _record_of(self, path: str) -> FileRecord | None:
        """The record of the file itself, or of the zip that holds it."""
        for candidate in (path, *Path(path).parents):
            if str(candidate) in self._records:
                return self._records[str(candidate)]
        return None

    def _is_elsewhere(self, path: str) -> bool:
        """Whether the path may be that of a Dag file in a folder that this run did not look at."""
        if not path.endswith((".py", ".zip")) or Path(path).is_relative_to(self._folder.path):
            return False
        if not _exists(path):
            return False
        return not (path in self._helpers and self._is_whole_folder)

    @cached_property
    def _helpers(self) -> set[str]:
        return {_normalized(path) for record in self._folder.files for path in record.sources}

    @cached_property
    def _is_whole_folder(self) -> bool:
        """Whether the run covered the project's whole Dag folder, and not only a part."""
        if not self._is_a_folder:
            return False
        checked = Path(self._folder.path)
        configured = self._settings.configured_dag_folder
        if configured:
            return configured.is_relative_to(checked)
        return is_whole_folder(checked, self._settings)


def _is_unsure(check: str, record: FileRecord) -> bool:
    """Whether the check may have more to say of this file where its Variables have values, or if it had not crashed."""
    if check in record.unsure or placeholders.chose_a_branch(record):
        return True
    judges_records = check not in BUILT_IN or BUILT_IN[check].in_folder or BUILT_IN[check].serializes
    return judges_records and check != INTEGRITY and placeholders.fields_rest_on_placeholders(record)


def _normalized(path: str) -> str:
    return unicodedata.normalize("NFC", path)


def _exists(path: str) -> bool:
    # A member of a zip exists as long as the zip does.
    return os.path.exists(path) or any(parent.is_file() for parent in Path(path).parents)
