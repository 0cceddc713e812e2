"""Gather what the items made of the baseline; report it, and write the file once at the end."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

import pytest

from pytest_windtunnel.collect import scope
from pytest_windtunnel.collect.accepting.baseline import Entry, baseline_of, path_of
from pytest_windtunnel.collect.text import count, for_terminal, relative
from pytest_windtunnel.corpus.files import write_atomically
from pytest_windtunnel.settings import Settings

_STALE_SHOWN = 5


class LedgerPlugin:
    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self._config, self._settings = config, settings
        self._baseline = baseline_of(config, settings)
        self._name = relative(str(path_of(settings)), settings)
        # Joined by their maximum, since the catalog and a file's own item can find the same fault.
        self._accepted: Counter[Entry] = Counter()
        self._checked: Counter[Entry] = Counter()
        self._excepted: set[str] = set()
        self._acceptable = self._ran = False
        self._known: set[str] = set()
        self._error = ""

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if results := getattr(report, "windtunnel", {}).get("baseline"):
            self._ran = True
            self._known.update(getattr(report, "windtunnel", {}).get("known", ()))
            self._accepted |= Counter(Entry(*parts) for parts in results["accepted"])
            self._checked |= Counter(Entry(*parts) for parts in results["checked"])
            self._excepted.update(results["excepted"])
            self._acceptable |= results["acceptable"]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._checked |= self._of_removed_checks()
        if not (self._settings.accept and self._ran):
            return
        entries = (self._baseline.entries - self._checked) | self._accepted
        path = path_of(self._settings).resolve()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if entries != self._baseline.entries or not path.exists():
                write_atomically(path, str(replace(self._baseline, entries=entries)).encode())
        except OSError as error:
            self._error = f"The baseline {self._name} cannot be written: {error.strerror}"
            session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for line in self._lines():
            terminalreporter.line(for_terminal(line), red=bool(self._error))

    def _lines(self) -> list[str]:
        stale, total = self._checked - self._accepted, self._accepted.total()
        lines = [f"{count(len(self._excepted), 'finding')} excepted by comments"] if self._excepted else []
        if self._error:
            return [*lines, self._error]
        if self._settings.accept and not self._ran:
            return [f"{self._name} is unchanged, because no check ran"]
        if self._settings.accept:
            added = (self._accepted - self._baseline.entries).total()
            changes = f"{added:,} added, {stale.total():,} pruned"
            return [*lines, f"{count(total, 'finding')} accepted in {self._name} ({changes})"]
        if total:
            lines.append(f"{count(total, 'finding')} accepted by {self._name}")
        elif self._acceptable and not self._baseline.entries:
            lines.append(
                "To accept today's findings and fail only on new ones, run with --airflow-smoke-accept."
            )
        if stale:
            amount = "1 entry" if stale.total() == 1 else f"{stale.total():,} entries"
            verb = "matches" if stale.total() == 1 else "match"
            lines.append(f"{amount} of {self._name} no longer {verb}; --airflow-smoke-accept prunes:")
            shown = sorted(stale)[: None if self._settings.verbose else _STALE_SHOWN]
            lines += [f"    {entry}" for entry in shown]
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
