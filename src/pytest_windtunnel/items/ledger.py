"""Gathers what the items made of the baseline, reports it, and rewrites the file once at the end of a run."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

import pytest

from pytest_windtunnel.items import scope
from pytest_windtunnel.parsing.codec import write_atomically
from pytest_windtunnel.reports import terminal
from pytest_windtunnel.reports.baseline import VERSION, Baseline, Entry, baseline_of, path_of
from pytest_windtunnel.settings import Settings

_STALE_SHOWN = 5


class LedgerPlugin:
    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self._config, self._settings = config, settings
        self._baseline = baseline_of(config, settings)
        self._name = terminal.relative(str(path_of(settings)), settings)
        # Joined by their maximum, since the catalog and a file's own item can find the same fault.
        self._accepted: Counter[Entry] = Counter()
        self._added: Counter[Entry] = Counter()
        self._used: Counter[Entry] = Counter()
        self._checked: Counter[Entry] = Counter()
        # Of the accepted findings: their messages by entry, the headlines of the breaks, and each old entry's new form.
        self._messages: dict[Entry, list[str]] = {}
        self._breaks: set[str] = set()
        self._successors: dict[Entry, Entry] = {}
        self._excepted: set[str] = set()
        self._acceptable = self._ran = False
        self._known: set[str] = set()
        self._error = ""

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not (results := getattr(report, "windtunnel", {}).get("baseline")):
            return
        self._ran = True
        self._known.update(getattr(report, "windtunnel", {}).get("known", ()))
        messages: dict[Entry, list[str]] = {}
        added: Counter[Entry] = Counter()
        used: Counter[Entry] = Counter()
        for parts, message, headline, stored in results["accepted"]:
            entry, olds = Entry(*parts), [Entry(*old) for old in stored]
            messages.setdefault(entry, []).append(message)
            added[entry] += not olds
            used.update(olds)
            self._successors |= dict.fromkeys(olds, entry)
            self._breaks.update([headline] if entry.is_break else [])
        self._accepted |= Counter({entry: len(texts) for entry, texts in messages.items()})
        self._added |= added
        self._used |= used
        self._messages |= messages
        self._checked |= Counter(Entry(*parts) for parts in results["checked"])
        self._excepted.update(results["excepted"])
        self._acceptable |= results["acceptable"]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._checked |= self._of_removed_checks()
        if not (self._settings.accept and self._ran):
            return
        content, path = str(self._updated()), path_of(self._settings).resolve()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if content != str(self._baseline) or self._baseline.version < VERSION or not path.exists():
                write_atomically(path, content.encode())
        except OSError as error:
            self._error = f"The baseline {self._name} cannot be written: {error.strerror}"
            session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    def _updated(self) -> Baseline:
        old = self._baseline
        rewritten = Counter({entry: times for entry, times in self._used.items() if entry.is_sentence})
        entries = (old.entries - (self._checked | rewritten)) | self._accepted
        notes: dict[Entry, list[str]] = {}
        for entry, comments in old.notes.items():
            notes.setdefault(self._successors.get(entry, entry), []).extend(comments)
        return replace(old, entries=entries, messages=old.messages | self._messages, notes=notes)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for line in self._lines():
            terminalreporter.line(terminal.for_terminal(line), red=bool(self._error))

    def _lines(self) -> list[str]:
        stale, total = self._checked - self._used, self._accepted.total()
        breaks = sum(times for entry, times in self._accepted.items() if entry.is_break)
        kinds = f"{terminal.count(breaks, 'break')}, {terminal.count(total - breaks, 'habit')}"
        lines = (
            [f"{terminal.count(len(self._excepted), 'finding')} excepted by comments"]
            if self._excepted
            else []
        )
        if self._error:
            return [*lines, self._error]
        if self._settings.accept and not self._ran:
            return [f"{self._name} is unchanged, because no check ran"]
        if self._settings.accept:
            changes = f"{self._added.total():,} added, {stale.total():,} pruned"
            lines.append(f"{terminal.count(total, 'finding')} accepted in {self._name} ({changes}): {kinds}")
            lines += ["These breaks are accepted, and production still has them:"] if breaks else []
            return [*lines, *(f"    {headline}" for headline in sorted(self._breaks))]
        if total:
            lines.append(f"{terminal.count(total, 'finding')} accepted by {self._name}: {kinds}")
        elif self._acceptable and not self._baseline.entries:
            lines.append(
                "To accept today's findings and fail only on new ones, run with --airflow-smoke-accept."
            )
        if stale:
            amount = "1 entry" if stale.total() == 1 else f"{stale.total():,} entries"
            verb = "matches" if stale.total() == 1 else "match"
            lines.append(f"{amount} of {self._name} no longer {verb}; --airflow-smoke-accept prunes:")
            shown = sorted(stale)[: None if self._settings.verbose else _STALE_SHOWN]
            lines += [f"    {self._baseline.lines_of(entry)[0]}" for entry in shown]
            lines += (
                [f"    and {len(stale) - len(shown):,} more (-v lists each)"]
                if len(stale) > len(shown)
                else []
            )
        return lines

    def _of_removed_checks(self) -> Counter[Entry]:
        """Only a run of everything is sure to have loaded every conftest that adds a rule."""
        option = self._config.option
        narrowed = scope.positional_paths(self._config) or option.keyword or option.deselect
        if narrowed or not self._known:
            return Counter()
        return Counter(
            {
                entry: times
                for entry, times in self._baseline.entries.items()
                if entry.check.startswith("test_") and entry.check not in self._known
            }
        )
