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
from pytest_windtunnel.parsing.records import OWN_FAILURE, FileRecord, Location, Miss
from pytest_windtunnel.parsing.spies.input_tracing import InputTrace, joined
from pytest_windtunnel.parsing.stopwatch import Stopwatch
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
        return _with_inputs(record, file, trace, preloaded) if trace else record


def _with_inputs(record: FileRecord, file: ParsedFile, trace: InputTrace, preloaded: Preloaded) -> FileRecord:
    """With what the parse read, or else with the reason why the same inputs may give another record."""
    if file.is_dated or file.unsteady:
        trace.note_today()
    trace.note_native_reads(record.sources, file.lookups.secrets, preloaded.inputs or {})
    inputs, read_at = joined(preloaded.inputs, trace.checkable), preloaded.read_at | trace.read_at
    reasons = [
        trace.unrepeatable,
        *(Miss("uses the network", location=place.via or place) for place, _ in file.attempts),
        *_unjudged_draws(file),
        *(
            Miss(
                "seeks something by a secret", location=Location(*read_at[name]) if name in read_at else None
            )
            for name in (inputs or {} if file.lookups.secrets else ())
            if _shows_secret(name.partition(":")[2], file)
        ),
    ]
    if reason := next(filter(None, reasons), None):
        return replace(record, unrepeatable=reason)
    return replace(record, inputs=inputs, read_at=read_at)


def _unjudged_draws(file: ParsedFile) -> Iterator[Miss]:
    """A check that parses again, under other clocks and seeds, makes a finding of each draw that reaches a Dag."""
    is_judged = any(check.hook("trials") for check in file.job.checks)
    # It passes over a file that fails, and any failure but these may be the clock's doing.
    is_steady = all(failure.missing_module or failure.kind == "SyntaxError" for failure in file.failures)
    if not is_steady or (file.dags and (file.failures or not is_judged)):
        for kind, place in file.unsteady:
            reason = "reads the clock" if kind == "clock" else "draws a random value"
            yield Miss(reason, location=place.via or place)


def _shows_secret(subject: str, file: ParsedFile) -> bool:
    """As far as a path exists, it is no secret."""
    existing = subject
    while not os.path.lexists(existing) and existing != os.path.dirname(existing):
        existing = os.path.dirname(existing)
    return file.masker.text(subject) != file.masker.text(existing) + subject.removeprefix(existing)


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
