"""What an item tells the summary, the baseline and the reports.

It travels as JSON on the item's test report, because under xdist they are written by another process.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field

import pytest

from pytest_windtunnel.parsing import codec
from pytest_windtunnel.parsing.lookups.placeholders import unseeded_lookups
from pytest_windtunnel.parsing.records import DagCorpus, FileRecord, Gap, Miss
from pytest_windtunnel.reports.baseline import Entry
from pytest_windtunnel.reports.rows import Row
from pytest_windtunnel.reports.terminal import printable

_ATTRIBUTE = "windtunnel"


@dataclass(frozen=True)
class FolderSummary:
    """The size of the Dag folder, and how its parse went."""

    files: int
    dags: int
    tasks: int
    seconds: float
    reused: int
    misses: tuple[Miss, ...]
    # The files that define Dags in another language.
    foreign: tuple[str, ...]
    gaps: tuple[Gap, ...]


@dataclass(frozen=True)
class AcceptedFinding:
    """A finding that the baseline accepts, or is about to."""

    # What accepting writes for it, and the message that it puts beside that.
    entry: Entry
    message: str
    headline: str
    # The stored entries that it uses up. A new finding has none.
    used: tuple[Entry, ...]


@dataclass(frozen=True)
class BaselineUse:
    """What one item made of the baseline and of ignore comments."""

    accepted: tuple[AcceptedFinding, ...]
    # The entries that the item would have matched, had their faults still been there.
    checked: tuple[Entry, ...]
    # A text for each finding that a comment excepts, by which two items know it for the same one.
    excepted: tuple[str, ...]
    has_acceptable_failure: bool


@dataclass
class ItemResults:
    """All that one item has to tell. The item fills it in as it runs."""

    checks: tuple[str, ...] = ()
    rows: tuple[Row, ...] = ()
    # The failure as the terminal shows it, which JUnit gets in full.
    shortened: str | None = None
    baseline: BaselineUse | None = None
    summary: FolderSummary | None = None
    has_no_dags: bool = False
    # The keys that nobody seeded, by the path of each file that asked for some.
    unseeded: dict[str, list[str]] = field(default_factory=dict)
    # The names of all checks and house rules that exist, switched on or not.
    known_checks: tuple[str, ...] = ()
    # A sentence about each of its checks.
    descriptions: dict[str, str] = field(default_factory=dict)


def attach(report: pytest.TestReport, results: ItemResults) -> None:
    """Put the results on the test report."""
    setattr(report, _ATTRIBUTE, codec.dumps(results))


def results_of(report: pytest.TestReport) -> ItemResults:
    """The results on a test report. They are empty for a test of the user's."""
    text = getattr(report, _ATTRIBUTE, None)
    if text is None:
        return ItemResults()
    return _decoded(text)


# Three plugins read each report in turn.
@functools.lru_cache(maxsize=1)
def _decoded(text: str) -> ItemResults:
    return codec.loads(ItemResults, text)


def summary_of(corpus: DagCorpus) -> FolderSummary:
    folder = corpus.folder
    return FolderSummary(
        files=len(corpus.dagbag_stats),
        dags=len(corpus.dags),
        tasks=sum(len(dag.tasks) for dag in corpus.dags.values()),
        seconds=folder.seconds,
        reused=folder.reused,
        misses=folder.misses,
        foreign=folder.listing.foreign,
        gaps=tuple(gap for record in folder.files for gap in record.gaps),
    )


def unseeded_keys(records: Iterable[FileRecord]) -> dict[str, list[str]]:
    """Keys such as `Variable region`, for each file that ran on placeholders or failed for lack of a value."""
    keys: dict[str, list[str]] = {}
    for record in records:
        if not record.lookups:
            continue
        for lookup in unseeded_lookups(record):
            key = printable(f"{lookup.kind.capitalize()} {lookup.key}")
            keys.setdefault(printable(record.path), []).append(key)
    return keys
