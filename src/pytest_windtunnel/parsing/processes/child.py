"""The life of the process that parses one file."""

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
from functools import partial
from pathlib import Path
from types import FrameType
from typing import NoReturn

from pytest_windtunnel.compat import names, processor
from pytest_windtunnel.compat.patching import replaced, wrapped
from pytest_windtunnel.parsing import codec
from pytest_windtunnel.parsing.jobs import FileCheck, Job, StartState
from pytest_windtunnel.parsing.parsed_file import ParsedFile, ParseTimeout, WrapParseError
from pytest_windtunnel.parsing.processes import reset_process
from pytest_windtunnel.parsing.processes.child_handle import WHERE_ARE_YOU
from pytest_windtunnel.parsing.processes.messages import Word
from pytest_windtunnel.parsing.processes.preload import Preloaded, Surroundings
from pytest_windtunnel.parsing.records import OWN_FAILURE, FileRecord, Finding
from pytest_windtunnel.parsing.spies.input_tracing import InputTrace
from pytest_windtunnel.parsing.spies.library_spies import LibrarySpy
from pytest_windtunnel.parsing.stopwatch import Stopwatch
from pytest_windtunnel.parsing.traced_record import with_inputs
from pytest_windtunnel.parsing.user_code import Locator, UserCode, read_source, shared_tree


def run(state: StartState, user_code: UserCode, preloaded: Preloaded, channel: int) -> NoReturn:
    """Waits for a job, so that the child can be forked ahead. It then does the job, reports and exits."""
    try:
        with open(channel, "rb", closefd=False) as stream:
            job: Job = pickle.load(stream)
    except (EOFError, ConnectionError):
        posix._exit(0)
    reporter = _Reporter(channel)
    faulthandler.enable(channel, all_threads=False)
    faulthandler.register(WHERE_ARE_YOU, channel, all_threads=False)
    Stopwatch.on_excuse = partial(reporter.say, Word.EXCUSE)
    collect_garbage_rarely()
    if job.root not in sys.path:
        sys.path.append(job.root)
    try:
        with (
            replaced(os, "_exit", reporter.exit_aloud),
            # Deprecations are no part of a verdict, and would crowd out what the file itself printed.
            replaced(warnings, "showwarning", lambda *args, **kwargs: None),
        ):
            _Parser(job, state, user_code, preloaded, reporter).parse()
    except BaseException as error:
        failure = Locator(job.path, user_code).failure(error)
        if isinstance(error, Exception) and not isinstance(error, WrapParseError):
            # Airflow catches what the file raises, so this came from our own work.
            failure = replace(failure, kind=OWN_FAILURE)
        reporter.send_record(FileRecord(job.path, failures=(failure,)))
    reporter.say(Word.DONE, None)
    posix._exit(0)


def collect_garbage_rarely() -> None:
    """Rarely enough to leave the fork server's pages shared, and still at all, for a file that makes garbage."""
    gc.set_threshold(200_000)
    gc.enable()


def import_ahead(path: str) -> list[str]:
    """Imports the modules that production imports before it starts the file's clock, and returns their names."""
    if not path.endswith(".py"):
        return []
    modules = processor.imported_ahead(shared_tree(read_source(path)))
    for module in modules:
        with contextlib.suppress(Exception):
            importlib.import_module(module)
    return modules


@contextlib.contextmanager
def own_alarm(ring: Callable[[int, FrameType | None], None], every: float) -> Iterator[None]:
    """Takes the place of Airflow's alarm, which counts the wait for a core. With 0 it never rings."""
    signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, every, every)
    try:
        with wrapped(names.settings, "get_dagbag_import_timeout", lambda *args, **kwargs: 0):
            yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


class _Reporter:
    """The child's voice. A file may fork, and then only the first process speaks."""

    def __init__(self, channel: int) -> None:
        self._channel = channel
        self._pid = os.getpid()

    def say(self, word: Word, value: object) -> None:
        if os.getpid() == self._pid:
            with open(self._channel, "wb", closefd=False) as stream:
                stream.write(f"\n{word.value} {codec.dumps(value)}\n".encode())

    def send_record(self, record: FileRecord) -> None:
        for output in (sys.__stdout__, sys.__stderr__):
            if output and not output.closed:
                output.flush()
        reset_process.save_coverage()
        self.say(Word.RECORD, record)

    def exit_aloud(self, status: int) -> NoReturn:
        """Stands in for `os._exit`, and first says where it was called."""
        if os.getpid() == self._pid:
            with contextlib.suppress(OSError):
                faulthandler.dump_traceback(self._channel, all_threads=False)
        posix._exit(status)


class _Parser:
    """Imports the file, checks that the preloaded libraries were its own, runs the checks and sends the record."""

    def __init__(
        self, job: Job, state: StartState, user_code: UserCode, preloaded: Preloaded, reporter: _Reporter
    ) -> None:
        self._job = job
        self._state = state
        self._user_code = user_code
        self._preloaded = preloaded
        self._reporter = reporter
        self._surroundings = Surroundings(preloaded)
        self._trace: InputTrace | None = None

    def parse(self) -> None:
        with contextlib.ExitStack() as stack:
            if self._state.caching:
                self._trace = InputTrace(self._user_code, self._state.environ)
                stack.enter_context(self._trace.watching())
            spy = LibrarySpy(self._preloaded.graph, self._user_code)
            spy.on_ask = self._surroundings.note_ask
            with spy.watching():
                ahead = import_ahead(self._job.path)
                file = self._import(self._job, stack)
            file.seconds += self._seconds_saved(ahead)
            self._reporter.say(Word.INSPECTING, max(file.timeout, processor.processor_timeout()))
            if self._report_libraries(spy, file) or file.failures:
                self._inspect(file)
            else:
                # pytest will have it parsed again, with fewer libraries.
                self._reporter.send_record(FileRecord(file.path))

    def _import(self, job: Job, stack: contextlib.ExitStack) -> ParsedFile:
        file = ParsedFile(job, self._state, self._user_code)
        file.lookups.on_secrets = partial(self._reporter.say, Word.SECRETS)
        bag = processor.empty_bag(Path(job.path), Path(job.root))
        stack.enter_context(file.lookups.without_database())
        self._reporter.say(Word.IMPORTING, file.timeout)
        with _timing_out(file.timeout):
            file.load(bag)
        return file

    def _seconds_saved(self, ahead: list[str]) -> float:
        """The time of the preloaded libraries that production would import within the file's time."""
        seconds = 0.0
        outside_its_time = self._preloaded.brought_by(ahead)
        for name, library in self._preloaded.libraries.items():
            if name not in outside_its_time:
                seconds += library.seconds
        return seconds

    def _report_libraries(self, spy: LibrarySpy, file: ParsedFile) -> bool:
        """Says what the file loaded, and returns whether that includes all that was preloaded."""
        sighting = spy.sighting(has_failed=bool(file.failures))
        asked = (*sighting.libraries, *self._preloaded.brought_by(sighting.libraries))
        fitting = [name for name in dict.fromkeys(asked) if name not in self._surroundings.misfits]
        self._reporter.say(Word.SIGHTING, replace(sighting, libraries=tuple(fitting)))
        return self._preloaded.libraries.keys() <= set(fitting)

    def _inspect(self, file: ParsedFile) -> None:
        record = file.record()
        self._send(record, file)
        # The record is safe with pytest now, whatever a further import does to this process.
        for check in self._job.checks:
            findings = self._follow_up(check, file, record)
            if findings is not None:
                facts = {name: fact for name, fact in record.facts.items() if name != check.name}
                record = replace(record, facts=facts, findings=(*record.findings, *findings))
                self._send(record, file)

    def _send(self, record: FileRecord, file: ParsedFile) -> None:
        if self._trace:
            record = with_inputs(record, file, self._trace, self._preloaded.inputs, self._preloaded.read_at)
        self._reporter.send_record(record)

    def _follow_up(self, check: FileCheck, file: ParsedFile, record: FileRecord) -> list[Finding] | None:
        """The findings that take the place of what the check has noted of the file, if it has settled that."""
        follow_up = check.hook("follow_up")
        if not follow_up or check.name not in record.facts:
            return None
        latest = file

        def import_again(argument: object) -> ParsedFile:
            nonlocal latest
            reset_process.discard_output()
            self._surroundings.restore()
            reset_process.forget_helpers(latest.modules)
            job = replace(self._job, checks=(check,), argument=argument)
            latest = self._import(job, stack)
            return latest

        with contextlib.suppress(BaseException), contextlib.ExitStack() as stack:
            return follow_up(file, record, import_again)
        return None


@contextlib.contextmanager
def _timing_out(seconds: float) -> Iterator[None]:
    """Raises in the file once its time is up, which gives a fuller record than the supervisor's kill."""
    stopwatch = Stopwatch()

    def ring(number: int, frame: FrameType | None) -> None:
        __tracebackhide__ = True
        left = seconds - stopwatch.seconds
        if left <= 0:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise ParseTimeout
        signal.setitimer(signal.ITIMER_REAL, max(left, 0.01))

    with own_alarm(ring, every=max(seconds, 0)):
        yield
