"""The plan's own parses, which are the same for both sides."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime

from pytest_windtunnel.parsing.corpus import CorpusProvider
from pytest_windtunnel.parsing.jobs import FileCheck, Job
from pytest_windtunnel.parsing.records import FileRecord
from pytest_windtunnel.sandbox.layout import bundle_root


def files_by_name(provider: CorpusProvider, paths: Iterable[str]) -> dict[str, str]:
    """The paths by their part within the Dag folder, which both sides share."""
    root = bundle_root(provider.folder)
    return {os.path.relpath(path, root): path for path in paths}


def parse_for_plan(
    provider: CorpusProvider, checks: tuple[FileCheck, ...], moment: datetime, arguments: Mapping[str, object]
) -> Iterator[FileRecord]:
    """`arguments` has that of each file's job, by its path. Nothing is cached, since the moment is new in each run."""
    root = str(bundle_root(provider.folder))

    def make_job(path: str) -> Job:
        return Job(path, root, checks, moment=moment, argument=arguments[path])

    return provider.pool.parse(sorted(arguments), make_job)
