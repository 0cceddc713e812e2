"""The corpus of one pytest process: built at most once, with the checks that the surviving items need."""

from __future__ import annotations

import logging
import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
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
from pytest_windtunnel.parsing.jobs import FileCheck, Job, StartState, sample_rank
from pytest_windtunnel.parsing.processes.conftest_replay import describe_call
from pytest_windtunnel.parsing.processes.pool import Pool, usable_cores
from pytest_windtunnel.parsing.processes.reset_process import WRAP_HOOK
from pytest_windtunnel.parsing.records import (
    CorpusDag,
    CorpusDagFileStat,
    DagCorpus,
    FileRecord,
    Listing,
    ParsedFolder,
)
from pytest_windtunnel.parsing.spies.fingerprints import DATA, Fingerprints, Snapshot, digest
from pytest_windtunnel.parsing.spies.input_tracing import InputTrace
from pytest_windtunnel.parsing.spies.placeholder_paths import remove_made_paths
from pytest_windtunnel.parsing.user_code import UserCode
from pytest_windtunnel.sandbox.layout import bundle_root
from pytest_windtunnel.sandbox.lifecycle import sandbox_of
from pytest_windtunnel.sandbox.seeds import Seeds
from pytest_windtunnel.settings import Settings

log = logging.getLogger("pytest_windtunnel")
_ADVICE = "Set --dag-folder or airflow_dags_folder to the folder that holds your Dags."


class NoDagsError(WindtunnelError):
    """The Dag folder is unset, missing or empty."""


@dataclass
class _BeforeConftests:
    modules: frozenset[str]
    # What a conftest reads may decide what it patches. Only a run that caches has a trace.
    trace: InputTrace | None
    tracing: ExitStack


_BEFORE_CONFTESTS = pytest.StashKey[_BeforeConftests]()
_PROVIDER = pytest.StashKey["CorpusProvider"]()


def before_conftests(config: pytest.Config, settings: Settings) -> None:
    tracing = ExitStack()
    config.add_cleanup(tracing.close)
    is_traced = settings.cache or settings.watch
    trace = InputTrace(UserCode(()), os.environ, only_user=True) if is_traced else None
    config.stash[_BEFORE_CONFTESTS] = _BeforeConftests(frozenset(sys.modules), trace, tracing)
    if trace:
        tracing.enter_context(trace.watching())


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
        self.on_progress: list[Callable[[FileRecord, int, int], None]] = [_log_progress]
        self._config = config
        self._job = Job("", str(bundle_root(self.folder)))
        self._sample_size = self.settings.sample_size
        self._cache: ParseCache | None = None
        self._memory: MemoryStore | None = None
        self._built: DagCorpus | WindtunnelError | None = None

    @cached_property
    def pool(self) -> Pool:
        """Its first use fixes the state in which all files are parsed."""
        config = self._config
        early = config.stash.get(_BEFORE_CONFTESTS, _BeforeConftests(frozenset(), None, ExitStack()))
        early.tracing.close()
        # Coverage counts only the lines that run.
        is_measuring = "coverage" in sys.modules and sys.modules["coverage"].Coverage.current()
        trace = None if is_measuring or not hasattr(config, "cache") else early.trace
        watch, folder = self.settings.watch, None
        if trace and not watch:
            folder = private_folder(config.cache)
        state = replace(self._start_state(), caching=bool(folder) or watch, pytest_modules=early.modules)
        pool = Pool(state, keeps_servers=watch)
        self.sandbox.on_close(lambda: remove_made_paths(self.sandbox.home))
        self.sandbox.on_close(pool.close)
        if watch and early.trace:
            self._memory = MemoryStore(Snapshot(self._prints(state)))
            self._cache = ParseCache(self._memory, pool, early.trace.inputs)
        elif trace and folder:
            self._cache = ParseCache(self._disk_store(folder, pool, trace), pool, trace.inputs)
        return pool

    def _disk_store(self, folder: Path, pool: Pool, conftests: InputTrace) -> DiskStore:
        # What a conftest has learnt in a way that cannot be checked may decide what it patches.
        blind_spot = conftests.unrepeatable
        if blind_spot:
            blind_spot = replace(blind_spot, reason=f"a conftest {blind_spot.reason}")
        now = Snapshot(self._prints(pool.state, folder.parents[1]))
        key = run_key(self._config, pool.state, conftests.inputs)
        store = DiskStore(folder, now, key, lambda: pool.started.inputs, blind_spot)
        # A full cache is pruned after the run that filled it, when nobody is reading.
        self._config.add_cleanup(store.prune)
        return store

    def want(self, checks: Iterable[FileCheck], *, serialize: bool, keep_serialized: bool = False) -> None:
        self._job = replace(
            self._job,
            checks=tuple(sorted({*self._job.checks, *checks})),
            serialize=self._job.serialize or serialize,
            keep_serialized=self._job.keep_serialized or keep_serialized,
        )

    def want_everything(self) -> None:
        """A test may read any field of any Dag."""
        if self._sample_size or not self._job.keep_serialized:
            self.want((), serialize=True, keep_serialized=True)
            self._sample_size, self._built = 0, None

    def corpus(self) -> DagCorpus:
        __tracebackhide__ = True
        if self._built is None:
            try:
                is_worker = hasattr(self._config, "workerinput")
                self._built = assemble(self._shared_folder() if is_worker else self._parse_folder({}))
                _log_timings(self._built)
                self.on_placeholders += (record for record in self._built.folder.files if record.placeholders)
            except WindtunnelError as error:
                self._built = error
        if isinstance(self._built, WindtunnelError):
            raise self._built.with_traceback(None)
        return self._built

    def snapshot(self) -> Snapshot:
        """For a watch: the project as it is now. The sandbox's copies follow, since a Dag file may read those."""
        self.sandbox.copies.refresh()
        return Snapshot(self._prints(self.pool.state))

    def parse_anew(self, now: Snapshot) -> None:
        """For a watch: the corpus of the files as they are now. An error is kept for the items."""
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
        return self._memory.inputs() if self._memory else ()

    def are_conftests_traced(self) -> bool:
        """For a watch: whether all that the conftest files read is known."""
        trace = self._config.stash[_BEFORE_CONFTESTS].trace
        return bool(trace and not trace.unrepeatable)

    def conftest_inputs(self) -> set[str]:
        """The names of the conftest files and local plugins, and of what they have imported and read."""
        trace = self._config.stash[_BEFORE_CONFTESTS].trace
        # Several conftest files may share one module name.
        plugins = [getattr(plugin, "__file__", "") for plugin in self._config.pluginmanager.get_plugins()]
        files = {*self.pool.user_code.modules(list(sys.modules)).values(), *plugins}
        own = (file for file in files if isinstance(file, str) and file in self.pool.user_code)
        return {*(trace.inputs if trace else ()), *(f"file:{file}" for file in own)} - {DATA}

    def nonempty_corpus(self) -> DagCorpus:
        """Never green on nothing. A folder of broken files is left to the caller, which can say more."""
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
        unset = "" if self.settings.dag_folder else "No Dag folder is set. "
        why = f"Airflow imported {files} of its files" if files else "Airflow finds no file to import there"
        return NoDagsError(f"{unset}No Dag was found in {self.folder}: {why}. {_ADVICE}")

    def list_folder(self, folder: Path) -> Listing:
        pool = self.pool
        return (self._cache or pool).list_folder(folder)

    def parse_file(self, job: Job) -> FileRecord:
        pool = self.pool
        if self._cache and (record := self._cache.get(job)):
            return record
        (record,) = pool.parse([job.path], lambda path: job)
        if self._cache:
            self._cache.put(job, record)
        self._progress(record, 1, 1)
        return record

    def _prints(self, state: StartState, *outputs: Path) -> Fingerprints:
        """`outputs` are folders that the run writes, and that hold no data of the project's."""
        settings = self.settings
        project = [str(settings.root), *map(os.path.dirname, state.folders[:1]), *state.folders]
        junit = getattr(self._config.option, "xmlpath", None)
        written = (state.environ["AIRFLOW_HOME"], state.scratch, settings.report, junit, *outputs)
        return Fingerprints(state.environ, project, [str(path) for path in written if path])

    def _progress(self, record: FileRecord, done: int, total: int) -> None:
        for listener in self.on_progress:
            listener(record, done, total)

    def _start_state(self) -> StartState:
        config, sandbox, settings = self._config, self.sandbox, self.settings
        sandbox.guard()
        hooks = getattr(config.hook, WRAP_HOOK).get_hookimpls()
        files = [
            str(getattr(plugin, "__file__", "")) for _, plugin in config.pluginmanager.list_name_plugin()
        ]
        conftests = [file for file in files if os.path.basename(file) == "conftest.py"]
        roots = [str(bundle_root(folder)) for folder in (self.folder, settings.collect_folder) if folder]
        environ = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
        is_kept = settings.retention != "none" or hasattr(config, "workerinput")
        return StartState(
            settings=settings,
            path=tuple(sandbox.import_path(_production_path(config, conftests))),
            environ=environ | sandbox.parsing_options(),
            cwd=os.getcwd(),
            folders=(*roots, *sandbox.project_paths()),
            seeds=Seeds() if settings.parse_secrets == "off" else sandbox.seeds,
            scratch=None if is_kept else str(sandbox.run_root),
            conftests=tuple(
                dict.fromkeys([*conftests, *(hook.function.__code__.co_filename for hook in hooks)])
            ),
            wrap_hooks=tuple(hook.function for hook in reversed(hooks)),
            pytest_call=describe_call(config, conftests),
        )

    def _shared_folder(self) -> ParsedFolder:
        """The first of xdist's workers to ask parses the folder, and the others read its records."""
        import filelock

        artifact = (
            self.sandbox.run_root / f"corpus-{digest(repr((self.folder, self._job, self._sample_size)))}.json"
        )
        # The kernel frees the lock of a producer that is killed, and the next worker builds.
        with filelock.FileLock(f"{artifact}.lock"):
            if not artifact.exists():
                folder = self._parse_folder({})
                storable = tuple(record for record in folder.files if not record.secrets)
                codec.write_atomically(artifact, codec.dumps(replace(folder, files=storable)).encode())
                return folder
        folder = codec.loads(ParsedFolder, artifact.read_bytes())
        if len(folder.files) < len(folder.listing.files):
            return replace(folder, files=self._parse_folder({file.path: file for file in folder.files}).files)
        return folder

    def _parse_folder(self, known: Mapping[str, FileRecord]) -> ParsedFolder:
        """`known` holds the records that need no second parse."""
        started, pool = time.perf_counter(), self.pool
        pool.expect(self.folder, self._job)
        listing = self.list_folder(self.folder) if self.folder.exists() else Listing()
        cache, jobs = self._cache, {path: replace(self._job, path=path) for path in listing.files}
        unchecked = [path for path in jobs if path in listing.foreign or self.settings.reason_to_skip(path)]
        left_out = [FileRecord(path, is_left_out=True) for path in unchecked]
        for left in left_out:
            del jobs[left.path]
        with lasting_objects() if cache and not self._memory else nullcontext():
            reused = {
                path: record
                for path in jobs
                if (record := known.get(path) or (cache and cache.get(jobs[path])))
            }
        sample = _Sample(self._sample_size, self.settings)
        for record in reused.values():
            sample.add(record)

        def make_job(path: str) -> Job:
            # A cached record must be whole, since another run may draw another sample.
            return jobs[path] if cache else replace(jobs[path], cutoff=sample.cutoff)

        # The largest first, so that no core idles at the end while one slow file finishes.
        paths = sorted((path for path in jobs if path not in reused), key=_size, reverse=True)
        log.info("Parsing %d files in %s", len(paths), self.folder)
        width = _fan_out_width(self.settings, len(jobs))
        parsed: list[FileRecord] = []
        for record in pool.parse(
            paths, make_job, width=width, seconds=width and self.settings.fanout_timeout
        ):
            sample.add(record)
            parsed.append(record)
            self._progress(record, len(reused) + len(parsed), len(jobs))
        if cache:
            for record in parsed:
                cache.put(jobs[record.path], record)
        return ParsedFolder(
            path=str(self.folder),
            listing=listing,
            files=tuple(
                sample.trimmed(replace(record, inputs=None, read_at={}))
                for record in (*reused.values(), *parsed, *left_out)
            ),
            import_folders=tuple(pool.import_folders(self._job.root)),
            producer_pid=os.getpid(),
            producer_worker=os.environ.get("PYTEST_XDIST_WORKER", "master"),
            seconds=time.perf_counter() - started,
            reused=len(reused),
            misses=tuple(filter(None, (cache.miss(jobs[record.path]) for record in parsed))) if cache else (),
            notes=tuple(pool.notes),
        )


def _production_path(config: pytest.Config, conftests: list[str]) -> list[str]:
    """`sys.path` without what pytest and `python -m` put there unasked, which production will not have."""
    if any(b"sys.path" in Path(conftest).read_bytes() for conftest in conftests):
        return list(sys.path)
    unasked = {str(config.invocation_params.dir), *map(_import_root, conftests)}
    asked: Iterable[object] = (
        *config.getini("pythonpath"),
        *os.environ.get("PYTHONPATH", "").split(os.pathsep),
    )
    unasked -= {os.path.abspath(str(path)) for path in asked if path}
    # Whatever follows the standard library was appended, by an editable install for one.
    start = sys.path.index(stdlib) if (stdlib := os.path.dirname(os.__file__)) in sys.path else 0
    return [path for path in sys.path[:start] if os.path.abspath(path) not in unasked] + sys.path[start:]


def _import_root(conftest: str) -> str:
    return str(next(folder for folder in Path(conftest).parents if not (folder / "__init__.py").exists()))


def _size(path: str) -> int:
    return os.path.getsize(path) if os.path.exists(path) else 0


def _fan_out_width(settings: Settings, files: int) -> int | None:
    if not settings.fanout or files < max(1, settings.fanout_min_files):
        return None
    width = min(settings.fanout_workers or usable_cores(), files)
    log.info("Fanning out to %d processes", width)
    return width


class _Sample:
    """The best ranks seen so far. A child that is told the worst of them can skip every Dag beyond it."""

    def __init__(self, size: int, settings: Settings) -> None:
        self._size, self._settings = size, settings
        self._best: list[str] = []

    @property
    def cutoff(self) -> str | None:
        return self._best[-1] if self._size and len(self._best) == self._size else None

    def add(self, record: FileRecord) -> None:
        if self._size:
            ranks = {sample_rank(dag.dag_id, self._settings) for dag in record.dags}
            self._best = sorted({*self._best, *ranks})[: self._size]

    def trimmed(self, record: FileRecord) -> FileRecord:
        """Without what was serialized only because better ranks had not turned up yet."""
        if not (cutoff := self.cutoff):
            return record
        out = {dag.dag_id for dag in record.dags if sample_rank(dag.dag_id, self._settings) > cutoff}

        def unsampled(dag: CorpusDag) -> CorpusDag:
            return replace(
                dag, sampled=False, serialized=None, serialization_error=None, serialization_seconds=0.0
            )

        return replace(
            record,
            dags=tuple(unsampled(dag) if dag.dag_id in out else dag for dag in record.dags),
            findings=tuple(finding for finding in record.findings if finding.sampled_dag not in out),
        )


def assemble(folder: ParsedFolder) -> DagCorpus:
    """Merges the records of single files. The order in which they arrived plays no part."""
    files = tuple(sorted(folder.files, key=lambda record: record.path))
    dags: dict[str, CorpusDag] = {}
    errors: dict[str, list[str]] = {}
    for record in files:
        for failure in record.failures:
            errors.setdefault(failure.location.path, []).append(str(failure))
        for dag in record.dags:
            if (first := dags.setdefault(dag.dag_id, dag)) is not dag:
                errors.setdefault(dag.fileloc, []).append(
                    f"AirflowDagDuplicatedIdException: Dag {dag.dag_id!r} is also defined in {first.fileloc}"
                )
    base = os.path.dirname(folder.path) if folder.is_one_file else folder.path
    stats = (
        CorpusDagFileStat(
            file=record.path.removeprefix(base + os.sep),
            duration=timedelta(seconds=record.seconds),
            dag_num=len(record.dags),
            task_num=sum(len(dag.tasks) for dag in record.dags),
        )
        for record in files
        if not record.is_left_out
    )
    return DagCorpus(
        dags=MappingProxyType(dict(sorted(dags.items()))),
        import_errors=MappingProxyType({path: "\n\n".join(texts) for path, texts in errors.items()}),
        dagbag_stats=tuple(sorted(stats, key=lambda stat: stat.duration, reverse=True)),
        runtime_lookups=tuple(lookup for record in files for lookup in record.lookups),
        producer_pid=folder.producer_pid,
        producer_worker=folder.producer_worker,
        folder=replace(folder, files=files),
    )


def _log_progress(record: FileRecord, done: int, total: int) -> None:
    log.info("[%d/%d] Parsed %s in %.3f s", done, total, record.path, record.seconds)
    for dag in record.dags:
        if dag.sampled:
            log.info("Serialized Dag %s in %.3f s", dag.dag_id, dag.serialization_seconds)


def _log_timings(corpus: DagCorpus) -> None:
    if log.isEnabledFor(logging.INFO):
        rows = (
            f"{stat.duration.total_seconds():8.3f} s {stat.dag_num:4} Dags {stat.task_num:5} tasks  {stat.file}"
            for stat in corpus.dagbag_stats
        )
        log.info("Parse times, slowest first:\n%s", "\n".join(rows))
