"""The hooks that gather what the items made of the baseline, report it, and rewrite the file at the end of a run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import pytest

from pytest_windtunnel.checks.shared.wording import count
from pytest_windtunnel.items import scope
from pytest_windtunnel.parsing.codec import write_atomically
from pytest_windtunnel.reports.baseline import VERSION, Baseline, Entry, baseline_of, name_of, path_of
from pytest_windtunnel.reports.item_results import AcceptedFinding, results_of
from pytest_windtunnel.reports.terminal import for_terminal
from pytest_windtunnel.settings import Settings

_STALE_SHOWN = 5


class LedgerPlugin:
    """Adds up the items' use of the baseline. With `--airflow-smoke-accept` it writes the new file, once."""

    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self._config = config
        self._settings = settings
        self._baseline = baseline_of(config, settings)
        self._name = name_of(settings)
        # Items join these by their maximum, since the catalog and a file's own item can find the same fault.
        self._accepted: Counter[Entry] = Counter()
        self._added: Counter[Entry] = Counter()
        self._used: Counter[Entry] = Counter()
        self._checked: Counter[Entry] = Counter()
        self._messages: dict[Entry, list[str]] = {}
        self._accepted_breaks: set[str] = set()
        # The entry that takes the place of each stored one, and inherits its comments.
        self._successors: dict[Entry, Entry] = {}
        self._excepted: set[str] = set()
        self._known_checks: set[str] = set()
        self._has_acceptable_failure = False
        self._has_run_a_check = False
        self._error = ""

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        results = results_of(report)
        use = results.baseline
        if use is None:
            return
        self._has_run_a_check = True
        self._known_checks.update(results.known_checks)
        self._add_accepted(use.accepted)
        self._checked |= Counter(use.checked)
        self._excepted.update(use.excepted)
        if use.has_acceptable_failure:
            self._has_acceptable_failure = True

    def _add_accepted(self, findings: Sequence[AcceptedFinding]) -> None:
        self._accepted |= Counter(finding.entry for finding in findings)
        self._added |= Counter(finding.entry for finding in findings if not finding.used)
        used: Counter[Entry] = Counter()
        messages: dict[Entry, list[str]] = {}
        for finding in findings:
            used.update(finding.used)
            messages.setdefault(finding.entry, []).append(finding.message)
            for stored in finding.used:
                self._successors[stored] = finding.entry
            if finding.entry.is_break:
                self._accepted_breaks.add(finding.headline)
        self._used |= used
        self._messages.update(messages)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._checked |= self._entries_of_removed_checks()
        if not self._settings.accept or not self._has_run_a_check:
            return
        try:
            self._write(self._updated())
        except OSError as error:
            self._error = f"The baseline {self._name} cannot be written: {error.strerror}"
            session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    def _entries_of_removed_checks(self) -> Counter[Entry]:
        """The entries of checks and house rules that no longer exist."""
        removed: Counter[Entry] = Counter()
        option = self._config.option
        # Only a run of everything is sure to have loaded every conftest that adds a rule.
        is_narrowed = scope.positional_paths(self._config) or option.keyword or option.deselect
        if is_narrowed or not self._known_checks:
            return removed
        for entry, times in self._baseline.entries.items():
            if entry.check.startswith("test_") and entry.check not in self._known_checks:
                removed[entry] = times
        return removed

    def _updated(self) -> Baseline:
        """The baseline with today's findings in place of all entries that the run has checked."""
        old = self._baseline
        rewritten = Counter(entry for entry in self._used.elements() if entry.is_sentence)
        kept = old.entries - (self._checked | rewritten)
        notes: dict[Entry, list[str]] = {}
        for entry, comments in old.notes.items():
            successor = self._successors.get(entry, entry)
            notes.setdefault(successor, []).extend(comments)
        return replace(
            old, entries=kept | self._accepted, messages=old.messages | self._messages, notes=notes
        )

    def _write(self, updated: Baseline) -> None:
        path = path_of(self._settings).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        content = str(updated)
        is_current = content == str(self._baseline) and self._baseline.version == VERSION
        if not is_current or not path.exists():
            write_atomically(path, content.encode())

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for line in self._lines():
            terminalreporter.line(for_terminal(line), red=bool(self._error))

    def _lines(self) -> Iterator[str]:
        if self._excepted:
            yield f"{count(len(self._excepted), 'finding')} excepted by comments"
        if self._error:
            yield self._error
        elif self._settings.accept:
            yield from self._lines_after_accepting()
        else:
            yield from self._lines_after_checking()
            yield from self._stale_lines()

    def _lines_after_accepting(self) -> Iterator[str]:
        if not self._has_run_a_check:
            yield f"{self._name} is unchanged, because no check ran"
            return
        findings = count(self._accepted.total(), "finding")
        changes = f"{self._added.total():,} added, {self._stale().total():,} pruned"
        yield f"{findings} accepted in {self._name} ({changes}): {self._accepted_kinds()}"
        if self._accepted_breaks:
            yield "These breaks are accepted, and production still has them:"
        for headline in sorted(self._accepted_breaks):
            yield f"    {headline}"

    def _lines_after_checking(self) -> Iterator[str]:
        if self._accepted:
            yield f"{count(self._accepted.total(), 'finding')} accepted by {self._name}: {self._accepted_kinds()}"
        elif self._has_acceptable_failure and not self._baseline.entries:
            yield "To accept today's findings and fail only on new ones, run with --airflow-smoke-accept."

    def _stale_lines(self) -> Iterator[str]:
        stale = self._stale()
        if not stale:
            return
        if stale.total() == 1:
            yield f"1 entry of {self._name} no longer matches; --airflow-smoke-accept prunes:"
        else:
            yield f"{stale.total():,} entries of {self._name} no longer match; --airflow-smoke-accept prunes:"
        shown = sorted(stale)
        if not self._settings.verbose:
            shown = shown[:_STALE_SHOWN]
        for entry in shown:
            yield f"    {self._baseline.lines_of(entry)[0]}"
        if len(stale) > len(shown):
            yield f"    and {len(stale) - len(shown):,} more (-v lists each)"

    def _stale(self) -> Counter[Entry]:
        """The entries that were checked, and that no finding used."""
        return self._checked - self._used

    def _accepted_kinds(self) -> str:
        breaks = sum(times for entry, times in self._accepted.items() if entry.is_break)
        habits = self._accepted.total() - breaks
        return f"{count(breaks, 'break')}, {count(habits, 'habit')}"
