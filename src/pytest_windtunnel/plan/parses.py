"""The plan's own parses, which are the same for both sides."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace

from pytest_windtunnel.parsing.corpus import CorpusProvider
from pytest_windtunnel.parsing.jobs import FileCheck, Job
from pytest_windtunnel.parsing.records import FileRecord
from pytest_windtunnel.plan.facts import Viewpoint
from pytest_windtunnel.sandbox.layout import bundle_root


def files_by_name(provider: CorpusProvider, paths: Iterable[str]) -> dict[str, str]:
    """The paths by their part within the Dag folder, which both sides share."""
    root = bundle_root(provider.folder)
    return {os.path.relpath(path, root): path for path in paths}


def parse_for_plan(
    provider: CorpusProvider, paths: Iterable[str], checks: tuple[FileCheck, ...], viewpoint: Viewpoint
) -> Iterator[FileRecord]:
    """They are not cached, since the moment is new in each run."""
    job = Job("", str(bundle_root(provider.folder)), checks, moment=viewpoint.moment, argument=viewpoint)
    return provider.pool.parse(sorted(paths), lambda path: replace(job, path=path))
