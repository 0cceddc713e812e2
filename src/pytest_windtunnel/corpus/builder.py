"""Survey a whole folder."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_windtunnel.corpus import stability, unimported
from pytest_windtunnel.corpus.cache.parses import FACTS, ParseCache
from pytest_windtunnel.corpus.jobs import Job
from pytest_windtunnel.corpus.parser import Parser
from pytest_windtunnel.corpus.records import FileRecord, Listing, Survey
from pytest_windtunnel.corpus.sampling import Sample
from pytest_windtunnel.sandbox.layout import bundle_root
from pytest_windtunnel.settings import Settings

log = logging.getLogger("pytest_windtunnel")
Progress = Callable[[FileRecord, int, int], None]


def survey_folder(
    folder: Path,
    parser: Parser,
    settings: Settings,
    *,
    wants: frozenset[str],
    sample_size: int,
    known: Mapping[str, FileRecord],
    cache: ParseCache | None,
    progress: Progress,
) -> Survey:
    """`known` holds records that need no second parse."""
    started = time.perf_counter()
    listing = (cache or parser).list_folder(folder) if folder.exists() else Listing()
    sample = Sample(sample_size, settings.sample_seed)
    root = str(bundle_root(folder))
    wants |= FACTS if cache else frozenset()
    cached = {path: cache.get(Job(path, root, wants)) for path in listing.files} if cache else {}
    reused = {path: record for path, record in cached.items() if record}
    known = {**known, **reused}
    records = [known[path] for path in listing.files if path in known]
    for record in records:
        sample.add(record)
    # The largest first, so that no core idles at the end while one slow file finishes.
    paths = sorted((path for path in listing.files if path not in known), key=_size, reverse=True)
    log.info("Parsing %d files in %s", len(paths), folder)

    def make_job(path: str) -> Job:
        # A cached record must be whole, since another run may draw another sample.
        return Job(path, root, wants, settings.sample_seed, None if cache else sample.cutoff)

    for record in parser.parse(paths, make_job, **_fan_out(settings, len(listing.files))):
        sample.add(record)
        records.append(record)
        progress(record, len(records), len(listing.files))
    if stability.TOPIC in wants:
        records = stability.with_second_parses(records, parser, root)
    for record in records if cache else ():
        if cache and record.path not in known:
            cache.put(Job(record.path, root, wants), record)
    return Survey(
        folder=str(folder),
        listing=listing,
        files=tuple(replace(record, inputs=None) if cache else record for record in sample.trim(records)),
        observations=tuple(unimported.observe(listing, records, parser.setup, root))
        if "lost" in wants
        else (),
        producer_pid=os.getpid(),
        producer_worker=os.environ.get("PYTEST_XDIST_WORKER", "master"),
        seconds=time.perf_counter() - started,
        reused=len(reused),
        notes=tuple(parser.notes),
    )


def _size(path: str) -> int:
    return os.path.getsize(path) if os.path.exists(path) else 0


def _fan_out(settings: Settings, files: int) -> dict[str, Any]:
    if not settings.fanout or files < max(1, settings.fanout_min_files):
        return {}
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    width = min(settings.fanout_workers or cores, files)
    log.info("Fanning out to %d processes", width)
    return {"width": width, "seconds": settings.fanout_timeout}
