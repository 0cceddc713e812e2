"""The life of the process that parses one file. It reports in lines: a word, a space and JSON."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import json
import os
import posix
import signal
import sys
import warnings
from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import NoReturn

from pytest_windtunnel.compat.parsing import loading, lookups, processor
from pytest_windtunnel.corpus import codec
from pytest_windtunnel.corpus.inspection import Inspection
from pytest_windtunnel.corpus.jobs import NEEDS_SPARE, Job, Setup
from pytest_windtunnel.corpus.preload.stash import Stash
from pytest_windtunnel.corpus.records import Failure, FileRecord, Location
from pytest_windtunnel.corpus.tracing import traced
from pytest_windtunnel.corpus.usercode import Locator, UserCode

# Asks a stuck child where it is. faulthandler answers even from inside a C call.
WHERE_ARE_YOU = signal.SIGUSR2


def run(job: Job, setup: Setup, user_code: UserCode, channel: int, stash: Stash) -> NoReturn:
    pid = os.getpid()

    def say(word: str, text: str) -> None:
        # A file may fork, and then both processes come back here.
        if os.getpid() == pid:
            with open(channel, "wb", closefd=False) as stream:
                stream.write(f"\n{word} {text}\n".encode())

    faulthandler.enable(channel, all_threads=False)
    faulthandler.register(WHERE_ARE_YOU, channel, all_threads=False)
    # Deprecations are no part of a verdict, and would crowd out what the file itself printed.
    warnings.showwarning = lambda *args, **kwargs: None
    _report_exits(channel, pid)
    # Rare enough to leave the template's pages shared, and still there for a file that makes garbage.
    gc.set_threshold(200_000)
    gc.enable()
    if job.root not in sys.path:
        sys.path.append(job.root)

    def give_up() -> None:
        say(
            "record",
            codec.dumps(FileRecord(job.path, failures=(Failure(Location(job.path), NEEDS_SPARE, ""),))),
        )
        posix._exit(0)

    stash.give_up = give_up
    newest = next(reversed(sys.modules))
    try:
        with traced(setup, user_code) as trace:
            record = _inspect(job, setup, user_code, say)
        record = replace(record, seconds=record.seconds + stash.seconds, inputs=trace.checkable)
        say("libraries", json.dumps(_libraries(newest, user_code, stash)))
    except BaseException as error:
        record = FileRecord(job.path, failures=(Locator(job.path, user_code).failure(error),))
    for stream in (sys.__stdout__, sys.__stderr__):
        if stream and not stream.closed:
            stream.flush()
    save_coverage()
    say("record", codec.dumps(record))
    posix._exit(0)


def _inspect(job: Job, setup: Setup, user_code: UserCode, say: Callable[[str, str], None]) -> FileRecord:
    inspection = Inspection(job, setup, user_code, lambda secrets: say("secrets", json.dumps([*secrets])))
    say("importing", json.dumps(inspection.timeout))
    with lookups.without_database(inspection.lookups):
        inspection.load(loading.empty_bag(Path(job.path), Path(job.root)))
        say("inspecting", json.dumps(max(inspection.timeout, processor.processor_timeout())))
        return inspection.record()


def _libraries(newest: str, user_code: UserCode, stash: Stash) -> list[str]:
    """Those imported since `newest`, last first: a module finishes after the ones that it brings in."""
    names = [name for name in takewhile(newest.__ne__, reversed(sys.modules)) if name not in stash]
    own = user_code.modules(names)
    return [
        name
        for name in names
        if name not in own and getattr(sys.modules[name], "__dict__", {}).get("__file__")
    ]


def _report_exits(channel: int, pid: int) -> None:
    def _exit(status: int) -> NoReturn:
        if os.getpid() == pid:
            with contextlib.suppress(OSError):
                faulthandler.dump_traceback(channel, all_threads=False)
        posix._exit(status)

    os._exit = _exit


def save_coverage() -> None:
    """`os._exit` skips the handler with which coverage.py would do this."""
    if "coverage" in sys.modules and (measurement := sys.modules["coverage"].Coverage.current()):
        measurement.save()
