"""The life of the process that parses one file. It reports in lines: a word, a space and JSON."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import importlib
import os
import pickle
import posix
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from pytest_windtunnel.compat import names, processor
from pytest_windtunnel.compat.patching import replaced, wrapped
from pytest_windtunnel.parsing import codec
from pytest_windtunnel.parsing.jobs import Job, StartState
from pytest_windtunnel.parsing.parsed_file import ParsedFile, ParseTimeout, WrapParseError
from pytest_windtunnel.parsing.processes.child_handle import WHERE_ARE_YOU
from pytest_windtunnel.parsing.processes.preload import Preloaded
from pytest_windtunnel.parsing.processes.reset_process import save_coverage
from pytest_windtunnel.parsing.records import OWN_FAILURE, FileRecord
from pytest_windtunnel.parsing.spies.input_tracing import InputTrace
from pytest_windtunnel.parsing.stopwatch import Stopwatch
from pytest_windtunnel.parsing.traced_record import with_inputs
from pytest_windtunnel.parsing.user_code import Locator, UserCode, read_source, shared_tree

Say = Callable[[str, object], None]


def run(state: StartState, user_code: UserCode, preloaded: Preloaded, channel: int) -> NoReturn:
    """Waits for its job, so that it can be forked ahead."""
    pid = os.getpid()

    def say(word: str, value: object) -> None:
        # A file may fork, and then both processes come back here.
        if os.getpid() == pid:
            with open(channel, "wb", closefd=False) as stream:
                stream.write(f"\n{word} {codec.dumps(value)}\n".encode())

    def exit_aloud(status: int) -> NoReturn:
        if os.getpid() == pid:
            with contextlib.suppress(OSError):
                faulthandler.dump_traceback(channel, all_threads=False)
        posix._exit(status)

    try:
        with open(channel, "rb", closefd=False) as stream:
            job: Job = pickle.load(stream)
    except (EOFError, ConnectionError):
        posix._exit(0)
    faulthandler.enable(channel, all_threads=False)
    faulthandler.register(WHERE_ARE_YOU, channel, all_threads=False)
    Stopwatch.on_excuse = lambda seconds: say("excuse", seconds)
    # Rare enough to leave the fork server's pages shared, and still there for a file that makes garbage.
    gc.set_threshold(200_000)
    gc.enable()
    if job.root not in sys.path:
        sys.path.append(job.root)
    trace = InputTrace(user_code, state.environ) if state.caching else None
    try:
        with (
            replaced(os, "_exit", exit_aloud),
            # Deprecations are no part of a verdict, and would crowd out what the file itself printed.
            replaced(warnings, "showwarning", lambda *args, **kwargs: None),
            trace.watching() if trace else contextlib.nullcontext(),
        ):
            record = parse(job, state, user_code, preloaded, say, trace)
    except BaseException as error:
        failure = Locator(job.path, user_code).failure(error)
        if isinstance(error, Exception) and not isinstance(error, WrapParseError):
            # Airflow catches what the file raises, so this came from our own work.
            failure = replace(failure, kind=OWN_FAILURE)
        record = FileRecord(job.path, failures=(failure,))
    for output in (sys.__stdout__, sys.__stderr__):
        if output and not output.closed:
            output.flush()
    save_coverage()
    say("record", record)
    posix._exit(0)


def parse(
    job: Job,
    state: StartState,
    user_code: UserCode,
    preloaded: Preloaded,
    say: Say,
    trace: InputTrace | None = None,
) -> FileRecord:
    ahead = processor.imported_ahead(shared_tree(read_source(job.path))) if job.path.endswith(".py") else []
    for module in ahead:
        with contextlib.suppress(Exception):
            importlib.import_module(module)
    # Production would import these within the file's time, and in the file's order.
    borrowed = {name: took for name, took in preloaded.seconds.items() if name.partition(":")[0] not in ahead}
    say("borrowed", bool(borrowed))
    before = preloaded.surroundings() if borrowed else None

    file = ParsedFile(job, state, user_code)
    file.lookups.on_secrets = lambda secrets: say("secrets", secrets)
    bag = processor.empty_bag(Path(job.path), Path(job.root))
    with file.lookups.without_database():
        say("importing", file.timeout)
        with _alarm(file.timeout):
            file.load(bag)
        file.seconds += sum(borrowed.values())
        if before and before != preloaded.surroundings():
            say("disturbed", True)
        say("inspecting", max(file.timeout, processor.processor_timeout()))
        record = file.record()
        if trace:
            return with_inputs(record, file, trace, preloaded.inputs, preloaded.read_at)
        return record


@contextlib.contextmanager
def _alarm(seconds: float) -> Iterator[None]:
    """In place of Airflow's, which counts the wait for a core. It gives a fuller record than the supervisor's kill."""
    stopwatch = Stopwatch()

    def ring(*args: Any) -> None:
        __tracebackhide__ = True
        if (left := seconds - stopwatch.seconds) <= 0:
            raise ParseTimeout
        signal.setitimer(signal.ITIMER_REAL, max(left, 0.01))

    signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, max(seconds, 0))
    try:
        with wrapped(names.settings, "get_dagbag_import_timeout", lambda *args, **kwargs: 0):
            yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
