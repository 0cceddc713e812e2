"""The parses that one file gets: after a crash, with placeholders, with fewer libraries, and as a check's trials."""

from __future__ import annotations

import builtins
import re
from collections.abc import Generator
from dataclasses import replace
from typing import NamedTuple, TypeVar

from pytest_windtunnel.parsing import masking
from pytest_windtunnel.parsing.jobs import FileCheck, Job, StartState
from pytest_windtunnel.parsing.lookups.placeholders import furthest
from pytest_windtunnel.parsing.processes import new_interpreter
from pytest_windtunnel.parsing.records import Failure, FileRecord, Finding
from pytest_windtunnel.parsing.secret_parts import Secrets
from pytest_windtunnel.parsing.spies.input_tracing import joined
from pytest_windtunnel.parsing.spies.library_spies import Sighting

# Python's and Airflow's words for an argument that the callee does not take.
MISFIT = re.compile("unexpected keyword argument|Invalid arguments were passed")


class Try(NamedTuple):
    job: Job
    # The libraries that its server may have loaded.
    libraries: tuple[str, ...]
    in_new_interpreter: bool


class TryResult(NamedTuple):
    # With true values.
    record: FileRecord
    secrets: Secrets
    # The libraries that its server had loaded.
    given: frozenset[str]
    # None if the child died before the import ended.
    sighting: Sighting | None
    fatal_signal: str | None

    @property
    def asked(self) -> tuple[str, ...]:
        if not self.sighting:
            return ()
        return self.sighting.libraries

    @property
    def unasked(self) -> frozenset[str]:
        """The libraries that the file was given, and would not have loaded that way by itself."""
        return self.given.difference(self.asked)


class _Parse(NamedTuple):
    job: Job
    result: TryResult


T = TypeVar("T")
Steps = Generator[Try, TryResult, T]


class Tries:
    """`run` yields each try, is sent its result, and returns the file's masked record."""

    def __init__(self, state: StartState, libraries: tuple[str, ...]) -> None:
        # What the file is expected to load. Each try corrects it.
        self.libraries = libraries
        self._state = state
        self._inputs: dict[str, str] | None = {}
        self._secrets: Secrets = {}
        # The libraries that it was once given wrongly, and is not given again.
        self._barred: set[str] = set()
        self._may_preload = True
        self._in_new_interpreter = False

    def run(self, job: Job) -> Steps[FileRecord]:
        job, result = yield from self._settle(job)
        record = result.record
        if not record.failures:
            record = replace(record, excused=job.placeholders.excused)
        for check in job.checks:
            findings = yield from self._trials(check, job, record)
            if findings:
                record = replace(record, findings=(*record.findings, *findings))
        return masking.mask_record(replace(record, inputs=self._inputs), self._secrets, self._state.environ)

    def _settle(self, job: Job) -> Steps[_Parse]:
        """The parse that got furthest with placeholders, made on libraries that cannot have changed its outcome."""
        known_failures: tuple[Failure, ...] = ()
        while True:
            best = yield from self._with_placeholders(job, known_failures)
            if not self._prepare_to_confirm(best.result):
                return best
            job = best.job
            known_failures = best.result.record.failures

    def _with_placeholders(self, job: Job, known_failures: tuple[Failure, ...]) -> Steps[_Parse]:
        """The parse that got furthest. Placeholders are known to be no cure for `known_failures`."""
        best = None
        while True:
            result = yield from self._once(job)
            record = result.record
            if not best or furthest(best.result.record, record) is record:
                best = _Parse(job, result)
            if self._state.settings.parse_secrets == "off":
                return best
            if known_failures and record.failures == known_failures:
                return best
            policy = job.placeholders.after(record)
            if not policy:
                return best
            job = replace(job, placeholders=policy)

    def _trials(self, check: FileCheck, job: Job, record: FileRecord) -> Steps[list[Finding]]:
        hook = check.hook("trials")
        if not hook:
            return []
        trials = hook(record, lambda text: masking.masker_for(record, self._secrets).text(text))
        answer = None
        while True:
            try:
                argument = trials.send(answer)
            except StopIteration as done:
                return done.value
            trial = Job(job.path, job.root, (check,), placeholders=job.placeholders, argument=argument)
            result = yield from self._once(trial)
            while self._prepare_to_confirm(result):
                result = yield from self._once(trial)
            answer = result.record

    def _once(self, job: Job) -> Steps[TryResult]:
        """One parse, repeated if the fork spoilt it, or if the file imported well on libraries that are not its own."""
        while True:
            result = yield Try(job, self._allowed_libraries(), self._in_new_interpreter)
            self._secrets |= result.secrets
            if not self._in_new_interpreter and _may_be_the_forks_fault(result):
                self._may_preload = False
                self._in_new_interpreter = True
            elif result.unasked and not result.record.failures:
                self._expect_only_what_it_asked(result)
            else:
                self._expect((*self.libraries, *result.asked))
                # Each try decides what comes next, so the outcome rests on what all of them read.
                self._inputs = joined(self._inputs, result.record.inputs)
                return result

    def _prepare_to_confirm(self, result: TryResult) -> bool:
        """Returns whether preloading may have decided the result. If so, the next try gets fewer libraries."""
        if not result.given:
            return False
        record = result.record
        is_slow = record.is_slow(self._state.settings.slowpoke_ratio)
        if is_slow or any(map(_may_be_preloadings_fault, record.failures)):
            self._may_preload = False
            return True
        if result.unasked:
            self._expect_only_what_it_asked(result)
            return True
        return False

    def _expect_only_what_it_asked(self, result: TryResult) -> None:
        self._barred |= result.unasked
        self._expect(result.asked)

    def _expect(self, libraries: tuple[str, ...]) -> None:
        self.libraries = tuple(name for name in dict.fromkeys(libraries) if name not in self._barred)

    def _allowed_libraries(self) -> tuple[str, ...]:
        if self._may_preload:
            return self.libraries
        return ()


def _may_be_the_forks_fault(result: TryResult) -> bool:
    """Some libraries do not survive a fork. Where forks are unsafe, that may also show as a hang."""
    if result.fatal_signal:
        return True
    has_hung = any(failure.kind == "timeout" for failure in result.record.failures)
    return has_hung and not new_interpreter.forks_are_safe()


def _may_be_preloadings_fault(failure: Failure) -> bool:
    """Whether libraries that came earlier, or in another order, could show as this failure.

    They take away no module, name, parameter, file or service, and spoil no syntax. An error of a class that a
    library or Airflow defines is raised on purpose, for a cause that it has checked.
    """
    if failure.kind in ("timeout", "crash", "exit"):
        return True
    if failure.missing_module or (failure.kind == "TypeError" and MISFIT.search(failure.message)):
        return False
    error_class = vars(builtins).get(failure.kind)
    return isinstance(error_class, type) and not issubclass(error_class, SyntaxError | NameError | OSError)
