"""The live DagBag, and single Dags by their id, parsed in pytest's own process so that tests get real objects.

The corpus never uses these parses: an earlier import in this process may have changed what a file does.
"""

from __future__ import annotations

import difflib
import os
import re
import sys
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple
from weakref import WeakValueDictionary

from pytest_windtunnel.compat import names, processor
from pytest_windtunnel.compat.alarm import alarm_kept
from pytest_windtunnel.compat.dag_protocols import Dag, DagBag
from pytest_windtunnel.compat.listing import list_files
from pytest_windtunnel.compat.patching import wrapped
from pytest_windtunnel.errors import WindtunnelError
from pytest_windtunnel.parsing.corpus import CorpusProvider
from pytest_windtunnel.parsing.declared_ids import declared_ids
from pytest_windtunnel.parsing.jobs import Job
from pytest_windtunnel.parsing.lookups.placeholders import furthest
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.records import FileRecord
from pytest_windtunnel.parsing.user_code import forget_module, read_source
from pytest_windtunnel.sandbox.layout import bundle_root

# A file that mentions one of these could end pytest, so a child tries it first. Trying all would double the time.
_RISKY = re.compile(rb"\b(ctypes|cffi|faulthandler|_exit|abort|kill|killpg|raise_signal|execv\w*)\b")
_MOST_ERRORS = 5


def fill_bag(provider: CorpusProvider) -> DagBag:
    paths = _list_files(provider)
    bag = _bag_of(provider, paths)
    if not bag.dags and not bag.import_errors:
        raise provider.emptiness(len(paths))
    return bag


class DagFinder:
    """Imports the one file that holds a Dag. Where the files' text does not say which, child processes find out."""

    def __init__(self, provider: CorpusProvider) -> None:
        provider.sandbox.copies.mend()
        self._provider = provider
        # The file of each Dag that was asked for, or None if no file makes it.
        self._paths: dict[str, str | None] = {}
        self._given: WeakValueDictionary[int, Dag] = WeakValueDictionary()

    def require(self, dag_id: str) -> Dag:
        __tracebackhide__ = True
        dag = self.find(dag_id)
        if dag is None:
            raise WindtunnelError(self._why_missing(dag_id))
        return dag

    def find(self, dag_id: str) -> Dag | None:
        """The Dag of that id, as a new object at each call."""
        __tracebackhide__ = True
        if dag_id not in self._paths:
            self._paths[dag_id] = self._file_that_declares(dag_id) or self._file_that_makes(dag_id)
        dag = self._import(dag_id)
        if dag is not None or not self._paths[dag_id]:
            return dag
        # The file may only have looked as if it made the Dag.
        path = self._file_that_makes(dag_id)
        if path == self._paths[dag_id]:
            return None
        self._paths[dag_id] = path
        return self._import(dag_id)

    def has_given(self, dag: Dag) -> bool:
        return id(dag) in self._given

    def started_by_assets(self) -> list[Dag]:
        """Every Dag that assets can start. A record names only a timetable's class, and not which assets."""
        __tracebackhide__ = True
        wanted = set()
        paths = set()
        for described in self._provider.corpus().dags.values():
            if re.search("Asset|Dataset", described.schedule or ""):
                wanted.add(described.dag_id)
                paths.add(self._listed_file(described.fileloc))
        bag = _bag_of(self._provider, sorted(paths))
        return [self._give(dag) for dag_id, dag in bag.dags.items() if dag_id in wanted]

    def _why_missing(self, dag_id: str) -> str:
        __tracebackhide__ = True
        corpus = self._provider.nonempty_corpus()
        nearest = ", ".join(difflib.get_close_matches(dag_id, corpus.dags, cutoff=0)) or "none"
        lines = [f"No Dag {dag_id!r} is in {self._provider.folder}. The nearest ids: {nearest}."]
        for path, error in list(corpus.import_errors.items())[:_MOST_ERRORS]:
            lines.append(f"{path} does not import: {error.splitlines()[-1]}")
        return "\n".join(lines)

    def _import(self, dag_id: str) -> Dag | None:
        __tracebackhide__ = True
        path = self._paths[dag_id]
        if path is None:
            return None
        # As on a worker, where a factory may build only the Dag that is asked for.
        with names.parsing_context(dag_id=dag_id):
            bag = _bag_of(self._provider, [path])
        if dag_id in bag.dags:
            return self._give(bag.dags[dag_id])
        if bag.import_errors:
            errors = "\n".join(bag.import_errors.values())
            raise WindtunnelError(f"{path}, the file of Dag {dag_id!r}, does not import:\n{errors}")
        return None

    def _give(self, dag: Dag) -> Dag:
        self._given[id(dag)] = dag
        return dag

    @cached_property
    def _sources(self) -> dict[str, bytes]:
        return {path: read_source(path) for path in _list_files(self._provider)}

    def _files_that_spell(self, dag_id: str) -> list[str]:
        text = dag_id.encode()
        word = re.compile(rb"(?<![\w.-])%s(?![\w.-])" % re.escape(text))
        return [path for path, source in self._sources.items() if text in source and word.search(source)]

    def _file_that_declares(self, dag_id: str) -> str | None:
        """The file whose source gives a Dag this id, if just one does."""
        found = [
            path for path in self._files_that_spell(dag_id) if dag_id in declared_ids(self._sources[path])
        ]
        if len(found) == 1:
            return found[0]
        return None

    def _file_that_makes(self, dag_id: str) -> str | None:
        """The file whose parse gives the Dag. Those that spell the id are tried before the whole folder."""
        __tracebackhide__ = True
        found = []
        for record in _parse_in_children(self._provider, self._files_that_spell(dag_id)):
            if any(dag.dag_id == dag_id for dag in record.dags):
                found.append(record.path)
        if len(found) > 1:
            raise WindtunnelError(f"Dag {dag_id!r} is defined in each of {', '.join(sorted(found))}.")
        if found:
            return found[0]
        described = self._provider.corpus().dags.get(dag_id)
        if described:
            return self._listed_file(described.fileloc)
        return None

    def _listed_file(self, fileloc: str) -> str:
        """The file that was parsed to make a Dag with this location, which may be a zip or a factory's caller."""
        records = self._provider.corpus().folder.files
        return next(record.path for record in records if fileloc in (dag.fileloc for dag in record.dags))


def _list_files(provider: CorpusProvider) -> list[str]:
    provider.require_folder()
    paths = list_files(provider.folder).imported
    return [path for path in paths if not provider.settings.reason_to_skip(path)]


def _parse_in_children(provider: CorpusProvider, paths: list[str]) -> list[FileRecord]:
    root = str(bundle_root(provider.folder))
    return list(provider.pool.parse(paths, lambda path: Job(path, root)))


def _bag_of(provider: CorpusProvider, paths: list[str]) -> DagBag:
    root = str(bundle_root(provider.folder))
    bag = processor.empty_bag(provider.folder)
    if root not in sys.path:
        sys.path.append(root)
    bag.import_errors.update(_fatal_errors(provider, paths))
    safe_paths = [path for path in paths if path not in bag.import_errors]
    stats = []
    refuse_to_exit = partial(_refuse_to_exit, os.getpid())
    with warnings.catch_warnings(), wrapped(os, "_exit", refuse_to_exit), alarm_kept():
        # As in production, a deprecation must not become an import error through pytest's `filterwarnings`.
        warnings.simplefilter("ignore")
        for path in safe_paths:
            file = _add_file(provider, bag, Job(path, root))
            stats.append((path.removeprefix(f"{root}/"), file.seconds, file.dags))
    processor.set_stats(bag, stats)
    return bag


def _fatal_errors(provider: CorpusProvider, paths: list[str]) -> dict[str, str]:
    """The errors, by path, of those files whose import would end pytest or hang it."""
    risky = [path for path in paths if path.endswith(".py") and _RISKY.search(read_source(path))]
    errors = {}
    for record in _parse_in_children(provider, risky):
        for failure in record.failures:
            if failure.is_fatal:
                errors[record.path] = str(failure)
    return errors


def _refuse_to_exit(pid: int, real: Callable[[int], None], status: int) -> None:
    """Takes the place of `os._exit`, which a helper may call although the Dag file's text does not show it."""
    if os.getpid() == pid:
        raise SystemExit(status)
    real(status)


class _LiveTry(NamedTuple):
    """One import of a file, with as much of a record as the choice of placeholders needs."""

    file: ParsedFile
    record: FileRecord


def _add_file(provider: CorpusProvider, bag: DagBag, job: Job) -> ParsedFile:
    earlier_errors = set(bag.import_errors)
    loaded = _import_into(bag, provider, job)
    if provider.settings.parse_secrets != "off":
        loaded = _with_placeholders(loaded, provider, bag)
    if loaded.record.placeholders:
        provider.on_placeholders.append(loaded.record)
    for name in bag.import_errors.keys() - earlier_errors:
        bag.import_errors[name] = loaded.file.masker.message(bag.import_errors[name])
    return loaded.file


def _with_placeholders(first: _LiveTry, provider: CorpusProvider, bag: DagBag) -> _LiveTry:
    """Tries placeholders for as long as they may help, and leaves the try that got furthest in the bag."""
    best = latest = first
    while True:
        job = latest.file.job
        policy = job.placeholders.after(latest.record)
        if not policy:
            break
        _undo(latest.file, bag)
        latest = _import_into(bag, provider, replace(job, placeholders=policy))
        if furthest(best.record, latest.record) is latest.record:
            best = latest
    if best is latest:
        return latest
    _undo(latest.file, bag)
    return _import_into(bag, provider, best.file.job)


def _import_into(bag: DagBag, provider: CorpusProvider, job: Job) -> _LiveTry:
    file = ParsedFile(job, provider.pool.state, provider.pool.user_code)
    file.load(bag, in_pytest=True)
    record = FileRecord(job.path, failures=tuple(file.failures), lookups=file.lookups.seen)
    return _LiveTry(file, record)


def _undo(file: ParsedFile, bag: DagBag) -> None:
    """Takes a try out of the bag, and forgets the helpers that it imported, which hold its values."""
    bag.import_errors.pop(file.path, None)
    for dag in file.dags:
        bag.dags.pop(dag.dag_id, None)
    for name in sorted(file.modules.keys() & sys.modules.keys(), reverse=True):
        forget_module(name)
