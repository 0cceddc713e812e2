"""The corpus of one pytest process: built at most once, with the checks that the surviving items need."""

from __future__ import annotations

import logging
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import cached_property
from pathlib import Path
from types import MappingProxyType

import pytest

from pytest_windtunnel.compat.onimport import lasting_objects
from pytest_windtunnel.errors import WindtunnelError
from pytest_windtunnel.parsing import codec
from pytest_windtunnel.parsing.cache.disk_store import DiskStore, private_folder
from pytest_windtunnel.parsing.cache.memory_store import MemoryStore
from pytest_windtunnel.parsing.cache.parse_cache import ParseCache
from pytest_windtunnel.parsing.cache.run_key import run_key
from pytest_windtunnel.parsing.jobs import FileCheck, Job, StartState
from pytest_windtunnel.parsing.processes.pool import Pool, usable_cores
from pytest_windtunnel.parsing.records import (
    CorpusDag,
    CorpusDagFileStat,
    DagCorpus,
    FileRecord,
    Listing,
    Miss,
    ParsedFolder,
    SecretsLookup,
)
from pytest_windtunnel.parsing.sampling import DagSample
from pytest_windtunnel.parsing.spies.fingerprints import DATA, Fingerprints, Snapshot, digest
from pytest_windtunnel.parsing.spies.input_tracing import InputTrace
from pytest_windtunnel.parsing.spies.placeholder_paths import remove_made_paths
from pytest_windtunnel.parsing.start_state import take_start_state
from pytest_windtunnel.parsing.user_code import UserCode
from pytest_windtunnel.sandbox.layout import bundle_root
from pytest_windtunnel.sandbox.lifecycle import sandbox_of
from pytest_windtunnel.settings import Settings

log = logging.getLogger("pytest_windtunnel")
_ADVICE = "Set --dag-folder or airflow_dags_folder to the folder that holds your Dags."


class NoDagsError(WindtunnelError):
    """The Dag folder is unset, missing or empty."""


@dataclass
class _BeforeConftests:
    """What is noted before pytest loads the conftest files. It stays empty if this plugin loads after them."""

    modules: frozenset[str] = frozenset()
    # What a conftest reads may decide what it patches. Only a run that caches has a trace.
    trace: InputTrace | None = None
    tracing: ExitStack = field(default_factory=ExitStack)


_BEFORE_CONFTESTS = pytest.StashKey[_BeforeConftests]()
_PROVIDER = pytest.StashKey["CorpusProvider"]()


def before_conftests(config: pytest.Config, settings: Settings) -> None:
    early = _BeforeConftests(frozenset(sys.modules))
    config.stash[_BEFORE_CONFTESTS] = early
    config.add_cleanup(early.tracing.close)
    if settings.cache or settings.watch:
        early.trace = InputTrace(UserCode(()), os.environ, only_user=True)
        early.tracing.enter_context(early.trace.watching())


def provider_of(config: pytest.Config) -> CorpusProvider:
    if _PROVIDER not in config.stash:
        config.stash[_PROVIDER] = CorpusProvider(config)
    return config.stash[_PROVIDER]


class CorpusProvider:
    """Items say what they `want` during collection. The first that asks for the `corpus` has the folder parsed."""

    def __init__(self, config: pytest.Config) -> None:
        self.sandbox = sandbox_of(config)
        self.settings = self.sandbox.settings
        self.folder: Path = self.sandbox.dag_folder
        # Files that were loaded on placeholders, until a test report has carried the news.
        self.on_placeholders: list[FileRecord] = []
        # Each is called with a new record, the number of files that are done, and the number of all.
        self.on_progress: list[Callable[[FileRecord, int, int], None]] = [_log_progress]
        self._config = config
        self._early = config.stash.get(_BEFORE_CONFTESTS, _BeforeConftests())
        # What every file's job asks for. It has no path yet.
        self._job = Job("", str(bundle_root(self.folder)))
        self._sample_size = self.settings.sample_size
        self._cache: ParseCache | None = None
        # The cache's store, in a watch.
        self._memory: MemoryStore | None = None
        self._built: DagCorpus | WindtunnelError | None = None

    @cached_property
    def pool(self) -> Pool:
        """The parsing processes. The first use fixes the state in which all files are parsed."""
        self._early.tracing.close()
        is_watching = self.settings.watch
        cache_folder = self._cache_folder()
        state = take_start_state(self._config, self.sandbox, self.folder)
        state = replace(state, caching=is_watching or bool(cache_folder), pytest_modules=self._early.modules)
        pool = Pool(state, keeps_servers=is_watching)
        self.sandbox.on_close(lambda: remove_made_paths(self.sandbox.home))
        self.sandbox.on_close(pool.close)

        conftests = self._early.trace
        if conftests and is_watching:
            self._memory = MemoryStore(self._snapshot_of(state))
            self._cache = ParseCache(self._memory, pool, conftests.inputs)
        elif conftests and cache_folder:
            store = self._disk_store(cache_folder, pool, conftests)
            self._cache = ParseCache(store, pool, conftests.inputs)
        return pool

    def _cache_folder(self) -> Path | None:
        """The folder for the cache's entries, if this run is to use them."""
        if self.settings.watch or not self._early.trace or not hasattr(self._config, "cache"):
            return None
        # Coverage counts only the lines that run.
        if "coverage" in sys.modules and sys.modules["coverage"].Coverage.current():
            return None
        return private_folder(self._config.cache)

    def _disk_store(self, folder: Path, pool: Pool, conftests: InputTrace) -> DiskStore:
        # What a conftest has learnt in a way that cannot be checked may decide what it patches.
        blind_spot = conftests.unrepeatable
        if blind_spot:
            blind_spot = replace(blind_spot, reason=f"a conftest {blind_spot.reason}")
        pytests_cache = folder.parents[1]
        now = self._snapshot_of(pool.state, pytests_cache)
        key = run_key(self._config, pool.state, conftests.inputs)
        store = DiskStore(folder, now, key, lambda: pool.started.inputs, blind_spot)
        # A full cache is pruned after the run that filled it, when nobody is reading.
        self._config.add_cleanup(store.prune)
        return store

    def _snapshot_of(self, state: StartState, *outputs: Path) -> Snapshot:
        """`outputs` are further folders that the run writes, and that hold no data of the project's."""
        project = [str(self.settings.root), os.path.dirname(state.folders[0]), *state.folders]
        junit = getattr(self._config.option, "xmlpath", None)
        written = (state.environ["AIRFLOW_HOME"], state.scratch, self.settings.report, junit, *outputs)
        return Snapshot(Fingerprints(state.environ, project, [str(path) for path in written if path]))

    def want(self, checks: Iterable[FileCheck], *, serialize: bool, keep_serialized: bool = False) -> None:
        self._job = replace(
            self._job,
            checks=tuple(sorted({*self._job.checks, *checks})),
            serialize=self._job.serialize or serialize,
            keep_serialized=self._job.keep_serialized or keep_serialized,
        )

    def render_for(self, moment: datetime) -> None:
        """Has templates rendered for each Dag's first run after the moment, which needs a time zone."""
        self._job = replace(self._job, moment=moment)

    def want_everything(self) -> None:
        """Asks for every field of every Dag, since a test may read any."""
        if self._sample_size or not self._job.keep_serialized:
            self.want((), serialize=True, keep_serialized=True)
            self._sample_size = 0
            self._built = None

    def corpus(self) -> DagCorpus:
        __tracebackhide__ = True
        if self._built is None:
            try:
                self._built = self._build()
            except WindtunnelError as error:
                self._built = error
        if isinstance(self._built, WindtunnelError):
            raise self._built.with_traceback(None)
        return self._built

    def nonempty_corpus(self) -> DagCorpus:
        """The corpus, or an error if it has no Dag. Broken files are left to the caller, which can say more."""
        __tracebackhide__ = True
        self.require_folder()
        corpus = self.corpus()
        if not corpus.dags and not corpus.import_errors:
            raise self.emptiness(len(corpus.dagbag_stats))
        return corpus

    def require_folder(self) -> None:
        if not self.folder.exists():
            raise NoDagsError(f"The Dag folder {self.folder} does not exist. {_ADVICE}")

    def emptiness(self, files: int) -> WindtunnelError:
        """The error for a folder in which so many files were imported, and no Dag was found."""
        why = "Airflow finds no file to import there"
        if files:
            why = f"Airflow imported {files} of its files"
        message = f"No Dag was found in {self.folder}: {why}. {_ADVICE}"
        if not self.settings.dag_folder:
            message = f"No Dag folder is set. {message}"
        return NoDagsError(message)

    def list_folder(self, folder: Path) -> Listing:
        # Making the pool also makes the cache.
        pool = self.pool
        if self._cache:
            return self._cache.list_folder(folder)
        return pool.list_folder(folder)

    def parse_file(self, job: Job) -> FileRecord:
        pool = self.pool
        if self._cache:
            cached = self._cache.get(job)
            if cached:
                return cached
        (record,) = pool.parse([job.path], lambda path: job)
        if self._cache:
            self._cache.put(job, record)
        self._report_progress(record, 1, 1)
        return record

    def snapshot(self) -> Snapshot:
        """For a watch: the project as it is now. The sandbox's copies follow, since a Dag file may read those."""
        self.sandbox.copies.refresh()
        return self._snapshot_of(self.pool.state)

    def parse_anew(self, now: Snapshot) -> None:
        """For a watch: builds the corpus of the files as they are now. An error is kept for the items."""
        self._built = None
        self.on_placeholders.clear()
        if self._memory:
            self._memory.begin_round(now)
            self.pool.refresh(self._memory.is_current)
        with suppress(WindtunnelError):
            self.corpus()
        remove_made_paths(self.sandbox.home)

    def inputs(self) -> Iterable[Mapping[str, str]]:
        """For a watch: what the corpus rests on."""
        if self._memory:
            return self._memory.inputs()
        return ()

    def are_conftests_traced(self) -> bool:
        """For a watch: whether all that the conftest files read is known."""
        return self._early.trace is not None and not self._early.trace.unrepeatable

    def conftest_inputs(self) -> set[str]:
        """For a watch: the inputs that are conftest files and local plugins, or that those imported and read."""
        user_code = self.pool.user_code
        files = set(user_code.modules(list(sys.modules)).values())
        # Several conftest files may share one module name.
        for plugin in self._config.pluginmanager.get_plugins():
            file = getattr(plugin, "__file__", None)
            if isinstance(file, str) and file in user_code:
                files.add(file)
        names = {f"file:{file}" for file in files}
        if self._early.trace:
            names.update(self._early.trace.inputs)
        return names - {DATA}

    def _build(self) -> DagCorpus:
        if hasattr(self._config, "workerinput"):
            folder = self._shared_folder()
        else:
            folder = self._parse_folder({})
        corpus = assemble(folder)
        _log_timings(corpus)
        self.on_placeholders += [record for record in corpus.folder.files if record.placeholders]
        return corpus

    def _shared_folder(self) -> ParsedFolder:
        """The first of xdist's workers to ask parses the folder, and the others read its records."""
        import filelock

        request = digest(repr((self.folder, self._job, self._sample_size)))
        artifact = self.sandbox.run_root / f"corpus-{request}.json"
        # The kernel frees the lock of a producer that is killed, and the next worker builds.
        with filelock.FileLock(f"{artifact}.lock"):
            if not artifact.exists():
                folder = self._parse_folder({})
                storable = tuple(record for record in folder.files if not record.secrets)
                codec.write_atomically(artifact, codec.dumps(replace(folder, files=storable)).encode())
                return folder
        shared = codec.loads(ParsedFolder, artifact.read_bytes())
        if len(shared.files) >= len(shared.listing.files):
            return shared
        # The records that hold a secret were not shared.
        whole = self._parse_folder({record.path: record for record in shared.files})
        return replace(shared, files=whole.files)

    def _parse_folder(self, known: Mapping[str, FileRecord]) -> ParsedFolder:
        """`known` holds the records that need no second parse."""
        started = time.perf_counter()
        self.pool.expect(self._job)
        listing = Listing()
        if self.folder.exists():
            listing = self.list_folder(self.folder)
        jobs = {}
        left_out = []
        for path in listing.files:
            if path in listing.foreign or self.settings.reason_to_skip(path):
                left_out.append(FileRecord(path, is_left_out=True))
            else:
                jobs[path] = replace(self._job, path=path)

        sample = DagSample(self._sample_size, self.settings)
        reused = self._reusable(jobs, known)
        for record in reused.values():
            sample.add(record)
        parsed = list(self._parse_the_rest(jobs, reused, sample))
        misses = self._keep(jobs, parsed)

        records = (*reused.values(), *parsed, *left_out)
        return ParsedFolder(
            path=str(self.folder),
            listing=listing,
            files=tuple(sample.trimmed(record.without_inputs()) for record in records),
            import_folders=tuple(self.pool.import_folders(self._job.root)),
            producer_pid=os.getpid(),
            producer_worker=os.environ.get("PYTEST_XDIST_WORKER", "master"),
            seconds=time.perf_counter() - started,
            reused=len(reused),
            misses=tuple(misses),
            notes=tuple(self.pool.notes),
        )

    def _reusable(self, jobs: Mapping[str, Job], known: Mapping[str, FileRecord]) -> dict[str, FileRecord]:
        """The records that are known already, or that the cache has, by path."""
        records = {}
        with ExitStack() as stack:
            if self._cache and not self._memory:
                stack.enter_context(lasting_objects())
            for path, job in jobs.items():
                record = known.get(path)
                if not record and self._cache:
                    record = self._cache.get(job)
                if record:
                    records[path] = record
        return records

    def _parse_the_rest(
        self, jobs: Mapping[str, Job], reused: Mapping[str, FileRecord], sample: DagSample
    ) -> Iterator[FileRecord]:
        def make_job(path: str) -> Job:
            if self._cache:
                # A cached record must be whole, since another run may draw another sample.
                return jobs[path]
            return replace(jobs[path], cutoff=sample.cutoff)

        paths = [path for path in jobs if path not in reused]
        # The largest first, so that no core idles at the end while one slow file finishes.
        paths.sort(key=_size, reverse=True)
        log.info("Parsing %d files in %s", len(paths), self.folder)
        width = _fan_out_width(self.settings, len(jobs))
        seconds = None
        if width:
            seconds = self.settings.fanout_timeout
        if self._cache and len(paths) > 1:
            self._cache.recall_routes()
        records = self.pool.parse(paths, make_job, width=width, seconds=seconds)
        for done, record in enumerate(records, len(reused) + 1):
            sample.add(record)
            self._report_progress(record, done, len(jobs))
            yield record

    def _keep(self, jobs: Mapping[str, Job], parsed: Iterable[FileRecord]) -> list[Miss]:
        """Gives the records to the cache. Returns why it did not have them."""
        if not self._cache:
            return []
        self._cache.keep_routes()
        misses = []
        for record in parsed:
            self._cache.put(jobs[record.path], record)
            miss = self._cache.miss(jobs[record.path])
            if miss:
                misses.append(miss)
        return misses

    def _report_progress(self, record: FileRecord, done: int, total: int) -> None:
        for listener in self.on_progress:
            listener(record, done, total)


def _size(path: str) -> int:
    if os.path.exists(path):
        return os.path.getsize(path)
    return 0


def _fan_out_width(settings: Settings, files: int) -> int | None:
    """How many files to parse at once, or None for the pool's usual number."""
    if not settings.fanout or files < max(1, settings.fanout_min_files):
        return None
    width = min(settings.fanout_workers or usable_cores(), files)
    log.info("Fanning out to %d processes", width)
    return width


def assemble(folder: ParsedFolder) -> DagCorpus:
    """Merges the records of single files. The order in which they arrived plays no part."""
    folder = replace(folder, files=tuple(sorted(folder.files, key=lambda record: record.path)))
    dags: dict[str, CorpusDag] = {}
    errors: dict[str, list[str]] = {}
    lookups: list[SecretsLookup] = []
    for record in folder.files:
        lookups += record.lookups
        for failure in record.failures:
            errors.setdefault(failure.location.path, []).append(str(failure))
        for dag in record.dags:
            first = dags.setdefault(dag.dag_id, dag)
            if first is not dag:
                error = (
                    f"AirflowDagDuplicatedIdException: Dag {dag.dag_id!r} is also defined in {first.fileloc}"
                )
                errors.setdefault(dag.fileloc, []).append(error)
    return DagCorpus(
        dags=MappingProxyType(dict(sorted(dags.items()))),
        import_errors=MappingProxyType({path: "\n\n".join(texts) for path, texts in errors.items()}),
        dagbag_stats=_file_stats(folder),
        runtime_lookups=tuple(lookups),
        producer_pid=folder.producer_pid,
        producer_worker=folder.producer_worker,
        folder=folder,
    )


def _file_stats(folder: ParsedFolder) -> tuple[CorpusDagFileStat, ...]:
    """The slowest file first."""
    base = folder.path
    if folder.is_one_file:
        base = os.path.dirname(base)
    stats = []
    for record in folder.files:
        if record.is_left_out:
            continue
        stat = CorpusDagFileStat(
            file=record.path.removeprefix(base + os.sep),
            duration=timedelta(seconds=record.seconds),
            dag_num=len(record.dags),
            task_num=sum(len(dag.tasks) for dag in record.dags),
        )
        stats.append(stat)
    return tuple(sorted(stats, key=lambda stat: stat.duration, reverse=True))


def _log_progress(record: FileRecord, done: int, total: int) -> None:
    log.info("[%d/%d] Parsed %s in %.3f s", done, total, record.path, record.seconds)
    for dag in record.dags:
        if dag.sampled:
            log.info("Serialized Dag %s in %.3f s", dag.dag_id, dag.serialization_seconds)


def _log_timings(corpus: DagCorpus) -> None:
    if not log.isEnabledFor(logging.INFO):
        return
    rows = []
    for stat in corpus.dagbag_stats:
        seconds = stat.duration.total_seconds()
        rows.append(f"{seconds:8.3f} s {stat.dag_num:4} Dags {stat.task_num:5} tasks  {stat.file}")
    log.info("Parse times, slowest first:\n%s", "\n".join(rows))
