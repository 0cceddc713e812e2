"""The scout: a throwaway process that imports the waiting files one after another, to see which libraries they load.

Nothing that it sees is a verdict, so its files may share helpers and disturb each other.
`scout_guard` keeps them from acting outside it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import FrameType

from pytest_windtunnel.compat import processor
from pytest_windtunnel.parsing.jobs import Job, StartState
from pytest_windtunnel.parsing.lookups.placeholders import PlaceholderPolicy
from pytest_windtunnel.parsing.parsed_file import ParsedFile, ParseTimeout
from pytest_windtunnel.parsing.processes import child
from pytest_windtunnel.parsing.processes.messages import Channel, ForkScout
from pytest_windtunnel.parsing.processes.scout_guard import leaving_no_trace
from pytest_windtunnel.parsing.spies.library_spies import ImportGraph, LibrarySpy, Sighting
from pytest_windtunnel.parsing.stopwatch import Stopwatch
from pytest_windtunnel.parsing.user_code import Locator, UserCode

# A file loads its libraries early, so the scout leaves it after this much work outside imports.
_SECONDS_A_FILE = 0.1


def run(request: ForkScout, state: StartState, user_code: UserCode, channel: Channel) -> None:
    spy = LibrarySpy(ImportGraph(), user_code)
    job = Job("", request.root)
    if state.settings.parse_secrets != "off":
        # A file that lacks a Variable gets a placeholder in the end, and goes on to its other imports.
        job = replace(job, placeholders=PlaceholderPolicy(tries=1))
    child.collect_garbage_rarely()
    with leaving_no_trace(user_code, channel.fd):
        for path in request.paths:
            channel.send(_look_at(replace(job, path=path), spy, state, user_code))


def _look_at(job: Job, spy: LibrarySpy, state: StartState, user_code: UserCode) -> Sighting:
    file = ParsedFile(job, state, user_code)
    bag = processor.empty_bag(Path(job.path), Path(job.root))
    has_failed = True
    with contextlib.suppress(BaseException), spy.watching(), file.lookups.without_database():
        child.import_ahead(job.path)
        with _leaving_early(file.locator, spy):
            file.load(bag)
        has_failed = any(failure.kind != "timeout" for failure in file.failures)
    return spy.sighting(has_failed=has_failed)


@contextlib.contextmanager
def _leaving_early(locator: Locator, spy: LibrarySpy) -> Iterator[None]:
    """Interrupts the file once it has worked for `_SECONDS_A_FILE` without importing anything."""
    stopwatch = Stopwatch()
    asks = 0

    def look(number: int, frame: FrameType | None) -> None:
        nonlocal stopwatch, asks
        if spy.is_importing or spy.asks > asks:
            stopwatch = Stopwatch()
            asks = spy.asks
        elif stopwatch.seconds > _SECONDS_A_FILE and locator.stack():
            raise ParseTimeout

    with child.own_alarm(look, every=_SECONDS_A_FILE / 4):
        yield
