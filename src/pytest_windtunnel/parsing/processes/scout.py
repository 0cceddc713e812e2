"""The scout: a throwaway process that imports the waiting files one after another, to see which libraries they load.

Nothing that it sees is a verdict, so its files may share helpers and disturb each other.
`scout_guard` keeps them from acting outside it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import FrameType

from pytest_windtunnel.compat import processor
from pytest_windtunnel.parsing.jobs import Job, StartState
from pytest_windtunnel.parsing.lookups.placeholders import PlaceholderPolicy
from pytest_windtunnel.parsing.parsed_file import ParsedFile, ParseTimeout
from pytest_windtunnel.parsing.processes import child
from pytest_windtunnel.parsing.processes.messages import Channel, ForkScout, SlowLibraries
from pytest_windtunnel.parsing.processes.scout_guard import leaving_no_trace
from pytest_windtunnel.parsing.spies.library_spies import ImportGraph, LibrarySpy, Sighting
from pytest_windtunnel.parsing.stopwatch import Stopwatch
from pytest_windtunnel.parsing.user_code import Locator, UserCode

# A file loads its libraries early, so the scout leaves it after this much work outside imports.
_SECONDS_A_FILE = 0.1
# The second file that needs more may take this long, since a library may do slow work once and remember it.
_SECONDS_ONCE = 0.6


def run(request: ForkScout, state: StartState, user_code: UserCode, channel: Channel) -> None:
    spy = LibrarySpy(ImportGraph(), user_code)
    job = Job("", request.root)
    if state.settings.parse_secrets != "off":
        # A file that lacks a Variable gets a placeholder in the end, and goes on to its other imports.
        job = replace(job, placeholders=PlaceholderPolicy(tries=1))
    child.collect_garbage_rarely()
    patience = _Patience(spy)
    with leaving_no_trace(user_code, channel.fd):
        for path in request.paths:
            file = ParsedFile(replace(job, path=path), state, user_code)
            spy.on_load = partial(_tell_of_a_slow_library, spy, [], channel)
            channel.send(_look_at(file, spy, patience))


def _tell_of_a_slow_library(spy: LibrarySpy, told: list[str], channel: Channel) -> None:
    """An idle core can then load the library for the real parse, while the scout is still loading it."""
    library = spy.slow_library()
    if library and library not in told:
        told.append(library)
        channel.send(SlowLibraries(tuple(told), spy.asked_so_far()))


def _look_at(file: ParsedFile, spy: LibrarySpy, patience: _Patience) -> Sighting:
    bag = processor.empty_bag(Path(file.path), Path(file.job.root))
    has_failed = True
    with contextlib.suppress(BaseException), spy.watching(), file.lookups.without_database():
        child.import_ahead(file.path)
        with patience.running_out(file.locator):
            file.load(bag)
        has_failed = any(failure.kind != "timeout" for failure in file.failures)
    is_long = any(failure.kind == "timeout" for failure in file.failures)
    return replace(spy.sighting(has_failed=has_failed), is_long=is_long)


class _Patience:
    """Interrupts a file that has worked for a while without importing anything."""

    def __init__(self, spy: LibrarySpy) -> None:
        self._spy = spy
        self._interrupted: set[str] = set()
        self._has_waited_long = False

    @contextlib.contextmanager
    def running_out(self, locator: Locator) -> Iterator[None]:
        self._locator = locator
        self._limit = _SECONDS_A_FILE
        self._note_progress()
        with child.own_alarm(self._look, every=_SECONDS_A_FILE / 4):
            yield

    def _note_progress(self) -> None:
        self._stopwatch = Stopwatch()
        self._asks = self._spy.asks

    def _look(self, number: int, frame: FrameType | None) -> None:
        if self._spy.is_importing or self._spy.asks > self._asks:
            self._note_progress()
        elif self._stopwatch.seconds > self._limit and self._locator.stack():
            self._interrupt()

    def _interrupt(self) -> None:
        self._interrupted.add(self._locator.path)
        if len(self._interrupted) > 1 and not self._has_waited_long:
            self._has_waited_long = True
            self._limit = _SECONDS_ONCE
            return
        raise ParseTimeout
