"""The corpus of one pytest process: built at most once, with the facts that the surviving items need."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import pytest

from pytest_windtunnel.corpus import startstate
from pytest_windtunnel.corpus.assemble import assemble
from pytest_windtunnel.corpus.builder import survey_folder
from pytest_windtunnel.corpus.cache import opening
from pytest_windtunnel.corpus.cache.parses import FACTS, ParseCache
from pytest_windtunnel.corpus.jobs import EVERY_CALL, PAYLOAD, SERIALIZE, Job
from pytest_windtunnel.corpus.parser import Parser
from pytest_windtunnel.corpus.records import DagCorpus, FileRecord, Listing, Survey
from pytest_windtunnel.errors import WindtunnelError
from pytest_windtunnel.sandbox.lifecycle import sandbox_of

log = logging.getLogger("pytest_windtunnel")
_ADVICE = "Set --dag-folder or airflow_dags_folder to the folder that holds your Dags."
_PROVIDER = pytest.StashKey["Provider"]()


class Provider:
    def __init__(self, config: pytest.Config) -> None:
        self.sandbox = sandbox_of(config)
        self.settings = self.sandbox.settings
        self.folder: Path = self.sandbox.dag_folder
        # Whether a surviving item will ask for the corpus, and the facts that those items need.
        self.is_wanted = False
        self.wants = frozenset({EVERY_CALL} if self.settings.io_modules else ())
        self.sample_size = self.settings.sample_size
        # Records that the live dag_bag has produced already.
        self.known: dict[str, FileRecord] = {}
        # Files that were loaded on placeholders, until a test report has carried the news.
        self.on_placeholders: list[FileRecord] = []
        self.on_progress: list[Callable[[FileRecord, int, int], None]] = [_log_progress]
        self._config = config
        self._cache: ParseCache | None = None
        self._built: DagCorpus | WindtunnelError | None = None

    @cached_property
    def parser(self) -> Parser:
        """Its first use fixes the state in which all files are parsed."""
        conftests = opening.stop_watching(self._config)
        setup = startstate.capture(self._config, self.sandbox, caching=conftests is not None)
        parser = Parser(setup, use_placeholders=self.settings.parse_secrets != "off")
        self.sandbox.on_close(parser.close)
        if conftests:
            self._cache = opening.open_cache(self._config, parser, self.settings, conftests)
        return parser

    @property
    def cache(self) -> ParseCache | None:
        return self._cache if self.parser else None

    def list_folder(self, folder: Path) -> Listing:
        return (self.cache or self.parser).list_folder(folder)

    def parse_file(self, job: Job) -> FileRecord:
        if self.cache:
            job = replace(job, wants=job.wants | FACTS)
            if record := self.cache.get(job):
                return record
        (record,) = self.parser.parse([job.path], lambda path: job)
        if self.cache:
            self.cache.put(job, record)
        self.progress(record, 1, 1)
        return record

    @property
    def is_built(self) -> bool:
        return self._built is not None

    def want(self, facts: Iterable[str]) -> None:
        self.is_wanted = True
        self.wants |= set(facts)

    def want_everything(self) -> None:
        """A test may read any field of any Dag."""
        if self.sample_size or not self.wants >= {SERIALIZE, PAYLOAD}:
            self.want({SERIALIZE, PAYLOAD})
            self.sample_size, self._built, self.known = 0, None, {}

    def corpus(self) -> DagCorpus:
        __tracebackhide__ = True
        if self._built is None:
            try:
                self._built = assemble(
                    self._shared() if hasattr(self._config, "workerinput") else self._survey()
                )
                _log_timings(self._built)
                self.on_placeholders += (each for each in self._built.survey.files if each.placeholders)
            except WindtunnelError as error:
                self._built = error
        if isinstance(self._built, WindtunnelError):
            raise self._built.with_traceback(None)
        return self._built

    def nonempty_corpus(self) -> DagCorpus:
        """Never green on nothing. A folder of broken files is left to the caller, which can say more."""
        __tracebackhide__ = True
        self.require_folder()
        corpus = self.corpus()
        if not corpus.dags and not corpus.import_errors:
            raise self.emptiness(len(corpus.survey.files))
        return corpus

    def require_folder(self) -> None:
        if not self.folder.exists():
            raise WindtunnelError(f"The Dag folder {self.folder} does not exist. {_ADVICE}")

    def emptiness(self, files: int) -> WindtunnelError:
        unset = "" if self.settings.dag_folder else "No Dag folder is set. "
        why = f"Airflow imported {files} of its files" if files else "Airflow finds no file to import there"
        return WindtunnelError(f"{unset}No Dag was found in {self.folder}: {why}. {_ADVICE}")

    def progress(self, record: FileRecord, done: int, total: int) -> None:
        for listener in self.on_progress:
            listener(record, done, total)

    def _shared(self) -> Survey:
        from pytest_windtunnel.corpus import artifact

        identity = repr((self.sandbox.run_root.name, str(self.folder), sorted(self.wants), self.sample_size))
        name = f"corpus-{hashlib.sha256(identity.encode()).hexdigest()[:12]}.json"
        return artifact.shared(self.sandbox.run_root / name, identity, self._survey)

    def _survey(self) -> Survey:
        return survey_folder(
            self.folder,
            self.parser,
            self.settings,
            wants=self.wants,
            sample_size=self.sample_size,
            known=self.known,
            cache=self.cache,
            progress=self.progress,
        )


def provider_of(config: pytest.Config) -> Provider:
    if _PROVIDER not in config.stash:
        config.stash[_PROVIDER] = Provider(config)
    return config.stash[_PROVIDER]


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
