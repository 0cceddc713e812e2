"""The lines at the end of a run. Under xdist they are made from the workers' reports."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pytest

from pytest_windtunnel.checks.shared.wording import count
from pytest_windtunnel.parsing.records import Gap, Miss
from pytest_windtunnel.reports.item_results import FolderSummary, results_of
from pytest_windtunnel.reports.rows import Tally, counts
from pytest_windtunnel.reports.terminal import for_terminal, place, relative
from pytest_windtunnel.settings import Settings

_FILES_NAMED = 10


class _LongFailure(NamedTuple):
    """The report of a failed item, and the shorter text that the terminal is to show for it."""

    report: pytest.TestReport
    shortened: str


class SummaryPlugin:
    """Gathers what each item has to tell, and prints it below pytest's own account of the run."""

    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self._config = config
        self._settings = settings
        self._failures: list[_LongFailure] = []
        self._summary: FolderSummary | None = None
        self._unseeded: dict[str, list[str]] = {}
        self._has_no_dags = False
        self._tally = Tally()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        results = results_of(report)
        self._tally.add(results.checks, results.rows)
        if results.summary:
            self._summary = results.summary
        if self._settings.parse_secrets != "off":
            self._unseeded.update(results.unseeded)
        if results.has_no_dags:
            self._has_no_dags = True
        if results.shortened is not None:
            self._failures.append(_LongFailure(report, results.shortened))

    def pytest_sessionfinish(self) -> None:
        # By now JUnit has taken every finding, and the terminal has yet to print them.
        for failure in self._failures:
            traceback = getattr(failure.report.longrepr, "reprtraceback", None)
            if traceback:
                traceback.reprentries[-1].lines = failure.shortened.splitlines()

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._summary:
            terminalreporter.line(self._folder_line(self._summary))
            for line in self._miss_lines(self._summary.misses):
                terminalreporter.line(for_terminal(line))
        for line in (*self._unchecked_lines(), *self._placeholder_lines(), *self._ini_lines()):
            terminalreporter.line(for_terminal(line), yellow=True)
        if self._tally.checks and not self._has_no_dags:
            terminalreporter.line(f"Findings: {counts(self._tally.rows)}", bold=True)

    def _folder_line(self, summary: FolderSummary) -> str:
        sizes = [count(summary.files, "file"), count(summary.dags, "Dag"), count(summary.tasks, "task")]
        line = f"Dag folder: {', '.join(sizes)} in {summary.seconds:.1f} s"
        if self._settings.cache:
            line += f" ({summary.reused:,} reused from the cache)"
        return line

    def _miss_lines(self, misses: Sequence[Miss]) -> Iterator[str]:
        """Why the cache did not have some files: a count for each reason, and with -v a line for each file."""
        if not misses:
            return
        reasons = Counter(sorted(miss.reason for miss in misses))
        counted = [f"{reason} ({files:,})" for reason, files in reasons.most_common()]
        yield f"Not reused: {', '.join(counted)}"
        if not self._settings.verbose:
            return
        for miss in sorted(misses, key=lambda miss: miss.path):
            line = f"    {miss.path} - {miss.reason}"
            if miss.subject:
                line += f": {miss.subject}"
            if miss.location:
                line += f" (at {place(miss.location, self._settings)})"
            yield relative(line, self._settings)

    def _unchecked_lines(self) -> Iterator[str]:
        for name, reason in self._settings.skip_files.items():
            yield f"Not checked: {name}: {reason}"
        if self._summary and self._summary.foreign:
            paths = [relative(path, self._settings) for path in self._summary.foreign]
            yield f"Not checked: {count(len(paths), 'file')} of Dags in other languages: {', '.join(paths)}"
        if self._summary:
            yield from self._gap_lines(self._summary.gaps)

    def _gap_lines(self, gaps: Sequence[Gap]) -> Iterator[str]:
        """A count of the tasks for each kind of gap, and with -v a line for each task with the reason."""
        by_kind: dict[str, list[Gap]] = {}
        for gap in gaps:
            by_kind.setdefault(gap.kind, []).append(gap)
        for kind, of_kind in sorted(by_kind.items()):
            tasks = {gap.subject for gap in of_kind}
            heading = f"Checked in part: {count(len(tasks), 'task')} {kind}"
            if not self._settings.verbose:
                yield f"{heading} (-v names each)"
                continue
            yield heading
            for gap in of_kind:
                line = f"    {place(gap.location, self._settings)}: {gap.subject}: {gap.reason}"
                yield relative(line, self._settings)

    def _placeholder_lines(self) -> Iterator[str]:
        """The files that ran on placeholders, and the keys that nobody seeded."""
        if not self._unseeded:
            return
        paths = sorted(self._unseeded)
        heading = f"{count(len(paths), 'file')} ran on placeholders:"
        if self._settings.verbose:
            yield heading
            for path in paths:
                yield f"    {relative(path, self._settings)}: {', '.join(self._unseeded[path])}"
        else:
            yield f"{heading} {self._first_files(paths)}"
        yield f"    Not seeded: {', '.join(sorted(self._unseeded_keys()))}"

    def _first_files(self, paths: list[str]) -> str:
        named = ", ".join(relative(path, self._settings) for path in paths[:_FILES_NAMED])
        if len(paths) > _FILES_NAMED:
            named += f" and {len(paths) - _FILES_NAMED:,} more (-v lists each)"
        return named

    def _ini_lines(self) -> list[str]:
        """The settings that would supply what this run lacked."""
        pools = {row.unknown_pool for row in self._tally.rows if row.unknown_pool}
        if not self._unseeded and not self._has_no_dags and not pools:
            return []
        from pytest_windtunnel.reports import ini_advice

        keys = self._unseeded_keys() | {f"Pool {name}" for name in pools}
        return ini_advice.lines(self._config.inipath, self._settings, keys, lacks_folder=self._has_no_dags)

    def _unseeded_keys(self) -> set[str]:
        return {key for keys in self._unseeded.values() for key in keys}
